"""The CSV report of rows that were refused, have expired or are flagged for review."""

import csv
from collections.abc import Sequence
from pathlib import Path

from standoff.watchlist.upload import RowResult

COLUMNS = ("where", "id", "image", "status", "reason")
_HEADER_BYTES = f"{','.join(COLUMNS)}\r\n".encode("utf-8-sig")


def format_note(row_result: RowResult) -> dict[str, str]:
    row = row_result.row
    status = row_result.status if row_result.status in ("refused", "expired") else "flagged"
    cells = (row.location, row.subject_id, row.image, status, row_result.reason)
    return dict(zip(COLUMNS, cells, strict=True))


def _escape_formula(cell: str) -> str:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{cell}" if cell.startswith(tuple("=+-@\t\r")) else cell


def write_report(path: Path, notes: Sequence[dict[str, str]]) -> None:
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(COLUMNS)
        writer.writerows(map(_escape_formula, note.values()) for note in notes)


def remove_stale_report(path: Path) -> bool:
    """Delete `path` only if it has the report's header; return whether it was deleted."""
    if not path.is_file() or not path.read_bytes().startswith(_HEADER_BYTES):
        return False
    path.unlink()
    return True
