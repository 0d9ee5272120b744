"""Atomic file creation from unlinked temporary files, of which a killed process leaves nothing."""

import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO

from sqlalchemy import StaticPool, create_engine

from standoff_server.errors import SetupError
from standoff_server.store.db.database import Database

_HEADER_BYTES = 16  # SQLite's signature, or enough of any other file to make it unreadable
_SQLITE_JOURNAL_MODE_OFFSET, _SQLITE_ROLLBACK_JOURNAL = 18, b"\1\1"  # in the file header


def require_new_path(path: Path) -> None:
    """Raise SetupError if `path` exists or its parent directory does not."""
    if path.exists():
        raise SetupError(f"{path} already exists")
    if not path.parent.is_dir():
        raise SetupError(f"directory {path.parent} does not exist")


def open_temporary_file(directory: Path) -> IO[bytes]:
    return tempfile.TemporaryFile(dir=directory)


@contextmanager
def open_temporary_database(
    directory: Path, source_path: Path | None = None
) -> Iterator[tuple[Database, IO[bytes]]]:
    """Yield an unmigrated SQLite database and its unlinked file: empty, or a copy of `source_path`.

    The database has no journal, so it cannot roll back a transaction.
    """
    descriptor, name = tempfile.mkstemp(dir=directory)
    temporary_path = Path(name)
    try:
        with (
            os.fdopen(descriptor, "r+b") as file,
            closing(sqlite3.connect(temporary_path, check_same_thread=False)) as driver,
        ):
            with suppress(PermissionError):  # Windows cannot unlink an open file.
                temporary_path.unlink()
            if source_path:
                with source_path.open("rb") as source:
                    shutil.copyfileobj(source, file)
                if file.tell():
                    file.seek(_SQLITE_JOURNAL_MODE_OFFSET)
                    file.write(_SQLITE_ROLLBACK_JOURNAL)
                file.flush()
            for pragma in ("journal_mode = OFF", "synchronous = OFF", "temp_store = MEMORY"):
                driver.execute(f"PRAGMA {pragma}")
            engine = create_engine(
                "sqlite://", creator=lambda: driver, poolclass=StaticPool, hide_parameters=True
            )
            yield Database(temporary_path, engine), file
    finally:
        temporary_path.unlink(missing_ok=True)


def _copy_and_sync(source: IO[bytes], descriptor: int) -> None:
    """Copy `source` to `descriptor` durably, header last, so that a partial copy is unreadable."""
    with os.fdopen(descriptor, "wb", closefd=False) as target:
        source.seek(0)
        header = source.read(_HEADER_BYTES)
        target.seek(len(header))
        shutil.copyfileobj(source, target)
        for data in (b"", header):
            target.seek(0)
            target.write(data)
            target.flush()
            os.fsync(descriptor)


def publish_file(source: IO[bytes], path: Path) -> None:
    """Copy `source` to a new file at `path`, atomically on Linux's local file systems."""
    try:
        descriptor, is_unlinked = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o600), True
    except AttributeError, OSError:
        path.touch(0o600, exist_ok=False)
        descriptor, is_unlinked = os.open(path, os.O_WRONLY | getattr(os, "O_BINARY", 0)), False
    try:
        _copy_and_sync(source, descriptor)
        if is_unlinked:
            _link_descriptor(descriptor, path)
    except BaseException:
        if not is_unlinked:
            path.unlink()
        raise
    finally:
        os.close(descriptor)


def _link_descriptor(descriptor: int, path: Path) -> None:
    directory_descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        os.link(f"/proc/self/fd/{descriptor}", path.name, dst_dir_fd=directory_descriptor)
        os.fsync(directory_descriptor)
    finally:
        os.close(directory_descriptor)
