"""Readers for tabular watchlists: CSV files and workbooks."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path, PureWindowsPath

from standoff.errors import InvalidArgumentError
from standoff.inputs import read_file
from standoff.watchlist import records
from standoff.watchlist.columns import ColumnMapping, parse_header
from standoff.watchlist.dates import parse_expiry
from standoff.watchlist.records import TableRecord
from standoff.watchlist.rows import Watchlist, WatchlistOptions, WatchlistRow, is_photo_name

_HEADER_SEARCH_LINES = 30
_ROUNDED_ID_PATTERN = re.compile(r"\d([.,]\d+)?E\+\d+", re.IGNORECASE)
_FORMULA_ERROR_PATTERN = re.compile(r"#(N/A|NAME\?|(REF|VALUE|NUM|NULL|DIV/0)!|#+)")


@dataclass(frozen=True)
class _HeaderRow:
    line: int
    columns: ColumnMapping


def read_csv(path: Path, options: WatchlistOptions) -> Watchlist:
    text = records.read_text(path, options.encoding)
    for delimiter in records.DELIMITERS:
        if header := _find_header(records.parse_csv_records(text, delimiter), options):
            return _build_watchlist(
                path, records.parse_csv_records(text, delimiter), header, options
            )
    raise _create_missing_header_error(
        path,
        (records.parse_csv_records(text, delimiter) for delimiter in records.DELIMITERS),
        options,
    )


def read_workbook(path: Path, options: WatchlistOptions) -> Watchlist:
    sheets = records.read_workbook_records(path)
    if options.sheet is not None:
        if options.sheet not in sheets:
            raise InvalidArgumentError(
                f"--sheet must be one of {[*sheets]} in {path}, got {options.sheet!r}"
            )
        sheets = {options.sheet: sheets[options.sheet]}
    headers = {
        name: header for name, sheet in sheets.items() if (header := _find_header(sheet, options))
    }
    if not headers:
        raise _create_missing_header_error(path, sheets.values(), options)
    if len(headers) > 1:
        raise InvalidArgumentError(
            f"{path} has tables in sheets {[*headers]}; choose one with --sheet"
        )
    ((name, header),) = headers.items()
    watchlist = _build_watchlist(path, sheets.pop(name), header, options)
    for other_name, sheet in sheets.items():
        cells = (cell for record in sheet for cell in record.cells)
        watchlist.mentions |= dict.fromkeys(
            cells, f"the sheet {other_name}, which --sheet leaves out"
        )
    return watchlist


def _find_header(table: Iterable[TableRecord], options: WatchlistOptions) -> _HeaderRow | None:
    for record in islice(table, _HEADER_SEARCH_LINES):
        if columns := parse_header(record.cells, options):
            return _HeaderRow(record.line, columns)
    return None


def _create_missing_header_error(
    path: Path, tables: Iterable[Iterable[TableRecord]], options: WatchlistOptions
) -> InvalidArgumentError:
    lines = (record.cells for table in tables for record in islice(table, _HEADER_SEARCH_LINES))
    widest_row = max(
        ([cell[:40] for cell in cells if cell] for cells in lines), key=len, default=[]
    )
    if not widest_row:
        return InvalidArgumentError(f"{path} is empty")
    images = " and ".join(options.image_columns) or "image"
    return InvalidArgumentError(
        f"{path} has no header row with columns named {options.id_column or 'id'} and {images}. "
        f"Its columns are {', '.join(map(repr, widest_row))}: "
        "choose among them with --id-column and --image-column"
    )


def _build_watchlist(
    path: Path, table: Iterable[TableRecord], header: _HeaderRow, options: WatchlistOptions
) -> Watchlist:
    columns = header.columns
    watchlist = Watchlist([], str(columns))
    for record in table:
        nonempty_cells = [cell for cell in record.cells if cell]
        if not nonempty_cells or nonempty_cells == [name for name in columns.names if name]:
            continue
        location = f"line {record.line}"
        rows = (
            list(_parse_record(path, record, columns, options)) if record.line > header.line else []
        )
        watchlist.rows += rows
        is_parsed = rows and not rows[0].error
        for cell in nonempty_cells:
            if not is_parsed or "\n" in cell:
                parts = [cell, *re.split(f'[\n"{records.DELIMITERS}]', cell)]
                watchlist.mentions |= dict.fromkeys(parts, location)
    unused_photo_columns = {
        name for row in watchlist.rows for name, text in row.metadata.items() if is_photo_name(text)
    }
    for name in sorted(unused_photo_columns):
        watchlist.summary += f". {name} seems to hold photos: to enrol them, pass --image-column"
    return watchlist


def _parse_record(
    path: Path, record: TableRecord, columns: ColumnMapping, options: WatchlistOptions
) -> Iterator[WatchlistRow]:
    """Yield one row per photo in `record`, or a single row with its parse error."""
    cells = record.cells + [""] * (len(columns.names) - len(record.cells))
    images = [column for column in columns.images if cells[column]] or [*columns.images][:1]
    subject_id = unicodedata.normalize("NFC", cells[columns.subject])
    base_row = WatchlistRow(f"line {record.line}", subject_id, cells[images[0]])
    if id_error := _find_id_error(record, subject_id):
        yield replace(base_row, error=id_error, has_unknown_id=True)
        return
    if any(cells[len(columns.names) :]):
        message = "it has more cells than the header; put quotes around text with separators"
        yield replace(base_row, error=message)
        return
    metadata = {
        columns.names[index] or f"column {index + 1}": cells[index]
        for index in columns.metadata
        if columns.names[index] or cells[index]
    }
    try:
        if columns.expiry is not None:
            base_row = replace(
                base_row, expires_at=parse_expiry(cells[columns.expiry], options.date_order)
            )
        boxes = [
            _parse_box([cells[index] for index in columns.images[column]]) for column in images
        ]
    except ValueError as error:
        yield replace(base_row, error=str(error))
        return
    for column, box in zip(images, boxes, strict=True):
        read_image = partial(_read_image, path.parent, cells[column])
        yield replace(
            base_row, image=cells[column], read_image=read_image, metadata=metadata, box=box
        )


def _find_id_error(record: TableRecord, subject_id: str) -> str:
    """Return why the record's subject ID is unreadable, or "" if it is valid."""
    if record.has_unclosed_quote or "\n" in subject_id:
        return "a quote is not closed"
    if not subject_id:
        return "it has no id"
    if _ROUNDED_ID_PATTERN.fullmatch(subject_id):
        return "a spreadsheet has rounded its id; format that column as text"
    if _FORMULA_ERROR_PATTERN.fullmatch(subject_id):
        return "its id is a formula's error"
    return ""


def _parse_box(cells: Sequence[str]) -> tuple[float, ...] | None:
    if not any(cells):
        return None
    parts = re.findall(r"[^\s,;()\[\]]+", cells[0]) if len(cells) == 1 else cells
    try:
        x, y, width, height = (float(part.replace(",", ".")) for part in parts)
    except ValueError:
        raise ValueError(
            f"box must be four numbers (x, y, width, height) in pixels, got {' '.join(cells)!r}"
        ) from None
    return x, y, width, height


def _read_image(base_directory: Path, cell_text: str) -> bytes:
    """Read the file named by `cell_text`, resolving a relative path against `base_directory`."""
    if not cell_text:
        raise InvalidArgumentError("image path is empty", "BAD_FILE")
    if "://" in cell_text:
        raise InvalidArgumentError("image must be a file path, got a URL", "BAD_FILE")
    path = cell_text.replace("\\", "/")
    if PureWindowsPath(path).drive and not Path(path).is_absolute():
        raise InvalidArgumentError(
            f"image path {cell_text} has a Windows drive; make it relative to the table", "BAD_FILE"
        )
    # macOS file names are NFD, whereas spreadsheet text is NFC.
    candidates = (base_directory / unicodedata.normalize(form, path) for form in ("NFC", "NFD"))
    return read_file(
        next(
            (candidate for candidate in candidates if os.path.lexists(candidate)),
            base_directory / path,
        )
    )
