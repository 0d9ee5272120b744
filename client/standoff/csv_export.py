"""CSV export of sightings, in which a spreadsheet evaluates no user-supplied text."""

import csv
import io
import re
from collections.abc import Iterable
from dataclasses import fields
from datetime import datetime

from standoff.results import SightingRecord

_COLUMNS = [column.name for column in fields(SightingRecord)]
# Without the byte order mark, Excel decodes the file in the system's legacy encoding.
SIGHTINGS_HEADER = f"\ufeff{','.join(_COLUMNS)}\r\n"
# The characters that start a formula, and their full-width forms. A spreadsheet whose locale has
# another delimiter starts a new cell after a semicolon or tab.
_FORMULA_START = re.compile(r"""(?:^|(?<=[;\t\r\n]))(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")


def _format_cell(value: object) -> object:
    match value:
        case str():
            return _FORMULA_START.sub("'", value)
        case datetime():
            return value.isoformat(timespec="milliseconds")
        case bool():
            return str(value).lower()
        case float():
            return f"{value:.3f}"
    return value


def format_sighting_rows(sightings: Iterable[SightingRecord]) -> str:
    """Return the CSV rows that follow `SIGHTINGS_HEADER`. Encode both as UTF-8.

    An apostrophe is inserted before text that a spreadsheet would evaluate as a formula.
    """
    output = io.StringIO()
    csv.writer(output).writerows(
        [_format_cell(getattr(sighting, name)) for name in _COLUMNS] for sighting in sightings
    )
    return output.getvalue()
