"""Reading of CSV and workbook cells as the text that a spreadsheet displays."""

import csv
import io
import json
import re
import warnings
from collections.abc import Iterator
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from standoff.errors import InvalidArgumentError
from standoff.inputs import read_file
from standoff.watchlist.rows import is_photo_name

DELIMITERS = ",;\t|"
_WHITESPACE = " \t\r\n\xa0\u200b\u200e\u200f\u202f\u3000\ufeff"  # common in pasted text
_EXACT_NUMBER_LIMIT = 1e15  # Spreadsheets store 15 significant digits.
_FORMAT_TOKEN_PATTERN = re.compile(r'"[^"]*"|\\.|[-0 ]')


class TableRecord(NamedTuple):
    line: int
    cells: list[str]
    has_unclosed_quote: bool = False


def read_text(path: Path, encoding: str | None) -> str:
    data = read_file(path)
    try:
        return data.decode(encoding or json.detect_encoding(data))
    except UnicodeError:
        raise InvalidArgumentError(
            f"{path} is not {encoding or 'UTF-8'} text; save it as CSV UTF-8 or .xlsx, or pass "
            "--encoding, such as cp1252"
        ) from None


def parse_csv_records(text: str, delimiter: str) -> Iterator[TableRecord]:
    """Yield the records of `text`. A line with an unclosed quote is flagged and parsed alone."""
    lines = io.StringIO(text, newline=None).readlines()
    line_index = 0
    while line_index < len(lines):
        # Append a blank sentinel line: a record that consumes it has an unclosed quote.
        remaining_lines = (
            lines[index] if index < len(lines) else "\n"
            for index in range(line_index, len(lines) + 1)
        )
        reader = csv.reader(remaining_lines, delimiter=delimiter, skipinitialspace=True)
        try:
            cells = next(reader)
            is_complete = line_index + reader.line_num <= len(lines) and not _contains_merged_rows(
                cells, delimiter
            )
        except csv.Error:  # A cell exceeds `csv.field_size_limit`.
            is_complete = False
        if not is_complete:
            cells = lines[line_index].replace('"', "").split(delimiter)
        yield TableRecord(
            line_index + 1,
            [cell.strip(_WHITESPACE) for cell in cells],
            has_unclosed_quote=not is_complete,
        )
        line_index += reader.line_num if is_complete else 1


def _contains_merged_rows(cells: list[str], delimiter: str) -> bool:
    """Return whether a cell contains other rows' photo paths, as two stray quotes would cause."""
    return any(
        is_photo_name(part.strip(_WHITESPACE + '"'))
        for cell in cells
        if "\n" in cell and delimiter in cell
        for part in re.split(f"[\n{delimiter}]", cell)
    )


def read_workbook_records(path: Path) -> dict[str, list[TableRecord]]:
    """Return the records of each sheet, by title. Formula cells give their cached values."""
    import openpyxl

    data, sheets = io.BytesIO(read_file(path)), {}
    try:
        # openpyxl warns about styles and validation rules, which do not affect cell values.
        with warnings.catch_warnings(action="ignore"):
            for sheet in openpyxl.load_workbook(data, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # Some exporters write incorrect dimensions.
                sheets[sheet.title] = [
                    TableRecord(line, [_format_cell(cell).strip(_WHITESPACE) for cell in cells])
                    for line, cells in enumerate(sheet.iter_rows(), 1)
                ]
    except Exception:  # Zip and XML parsing errors share no base class.
        raise InvalidArgumentError(
            f"{path} is not a valid .xlsx workbook, or is password-protected", "BAD_FILE"
        ) from None
    return sheets


def _format_cell(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime):
        return value.date().isoformat() if value.time() == time() else value.isoformat(" ")
    if isinstance(value, int | float):
        if abs(value) >= _EXACT_NUMBER_LIMIT:
            return f"{value:.5E}"
        return (
            _format_integer(int(value), cell.number_format)
            if value == int(value)
            else f"{value:.15g}"
        )
    return str(value)


def _format_integer(number: int, number_format: str) -> str:
    """Apply a digit format such as 0000 or "E"-000 to `number`, so that IDs match their display."""
    tokens = _FORMAT_TOKEN_PATTERN.findall(number_format)
    placeholder_count = tokens.count("0")
    if "".join(tokens) != number_format or not placeholder_count or number < 0:
        return str(number)
    text = str(number).zfill(placeholder_count)
    digits, output = iter(text), []
    for token in tokens:
        if token == "0":  # The first placeholder also takes any excess leading digits.
            output.append("".join(islice(digits, len(text) - placeholder_count + 1)))
            placeholder_count = len(text)
        else:
            output.append(token.strip('"').removeprefix("\\"))
    return "".join(output)
