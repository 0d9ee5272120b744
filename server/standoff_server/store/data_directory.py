"""The layout and locking of a data directory."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from standoff_server.errors import SetupError
from standoff_server.settings import Settings
from standoff_server.store.db.engine import DatabaseLocation

DATABASE_FILE, AUDIT_FILE = "standoff.db", "audit.db"
INDEX_SNAPSHOT_DIRECTORY = "index-snapshot"
RESTORE_MARKER_FILE = "restoring"  # exists from the start of a restore until it succeeds
_SERVER_LOCK_FILE, _SINGLE_WRITER_LOCK_FILE = "lock", "single-writer.lock"


def get_database_locations(settings: Settings) -> tuple[DatabaseLocation, DatabaseLocation]:
    """Return the locations of the main database and the audit database.

    On SQLite they are separate files, so that a long write does not delay auditing a search.
    """
    if settings.database_url:
        url = settings.database_url.get_secret_value()
        return url, url
    return settings.data / DATABASE_FILE, settings.data / AUDIT_FILE


def lock_data_directory(data_directory: Path) -> FileLock:
    """Create `data_directory` with mode 0700 and acquire its exclusive lock."""
    data_directory.mkdir(0o700, parents=True, exist_ok=True)
    data_directory.chmod(0o700)
    lock = FileLock(data_directory / _SERVER_LOCK_FILE, mode=0o600, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise SetupError(f"another Standoff server is using {data_directory}") from None
    return lock


def has_wal_reset_bug(version: tuple[int, ...]) -> bool:
    """Return whether this SQLite version can lose a commit that races with a checkpoint.

    See https://sqlite.org/wal.html#walresetbug.
    """
    return version < (3, 51, 3)


@contextmanager
def lock_out_unsafe_writers(data_directory: Path, *, serving: bool) -> Iterator[None]:
    """Allow only one writing process while any of them has a SQLite with the WAL reset bug.

    An affected process creates the lock file, which also binds unaffected tools.
    """
    path = data_directory / _SINGLE_WRITER_LOCK_FILE
    is_affected = has_wal_reset_bug(sqlite3.sqlite_version_info)
    if not (is_affected or path.exists()):
        yield
        return
    with ExitStack() as stack:
        try:
            for lock_path in [path] if serving else [data_directory / _SERVER_LOCK_FILE, path]:
                stack.enter_context(
                    FileLock(lock_path, mode=0o600, thread_local=False, blocking=False)
                )
        except Timeout:
            raise SetupError(
                f"another Standoff process is writing to {data_directory}, and SQLite before "
                f"3.51.3 can then lose a commit (this process has {sqlite3.sqlite_version}); "
                "stop the other process, or upgrade SQLite for both"
            ) from None
        if serving and not is_affected:
            stack.close()
            path.unlink(missing_ok=True)
        yield
