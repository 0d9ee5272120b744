"""Selection of a watchlist reader by source type."""

from pathlib import Path

from standoff.errors import InvalidArgumentError
from standoff.watchlist import tables, trees
from standoff.watchlist.rows import Watchlist, WatchlistOptions, is_photo_name


def read_watchlist(source: Path, options: WatchlistOptions) -> Watchlist:
    """Read the directory, zip, workbook or CSV file `source`, which must list a photo."""
    suffix = source.suffix.lower()
    if source.is_dir():
        watchlist = trees.read_directory(source, options)
    elif suffix == ".zip":
        watchlist = trees.read_zip(source, options)
    elif suffix in (".xlsx", ".xlsm"):
        watchlist = tables.read_workbook(source, options)
    elif suffix in (".xls", ".xlsb", ".ods", ".numbers"):
        raise InvalidArgumentError(f"cannot read {suffix} files; save {source} as .xlsx or CSV")
    elif is_photo_name(source.name):
        raise InvalidArgumentError(
            f"source {source} is one photo or clip; pass a directory that has it as <id>{suffix}"
        )
    else:
        watchlist = tables.read_csv(source, options)
    if not watchlist.rows:
        raise InvalidArgumentError(f"{source} lists no photos")
    return watchlist
