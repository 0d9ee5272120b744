"""Opening the main database and the audit database. Only a server migrates them."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from standoff_server.errors import SetupError
from standoff_server.settings import Settings
from standoff_server.store.audit import chain
from standoff_server.store.data_directory import (
    RESTORE_MARKER_FILE,
    get_database_locations,
    lock_data_directory,
    lock_out_unsafe_writers,
)
from standoff_server.store.db import metadata
from standoff_server.store.db.database import Database
from standoff_server.store.db.migrations import format_1_data
from standoff_server.store.db.migrations.runner import migrate_schema, require_current_format
from standoff_server.store.db.schema import FORMAT_VERSION

_INCOMPLETE_RESTORE_MESSAGE = (
    "a restore into this database did not finish; run it again, or use a new database"
)


def _require_finished_restore(database: Database) -> None:
    if metadata.get_value(database.lookups, metadata.RESTORE_IN_PROGRESS):
        raise SetupError(_INCOMPLETE_RESTORE_MESSAGE)


def _require_no_restore_marker(data_directory: Path) -> None:
    if (data_directory / RESTORE_MARKER_FILE).exists():
        raise SetupError(_INCOMPLETE_RESTORE_MESSAGE)


@contextmanager
def open_read_only_databases(settings: Settings) -> Iterator[tuple[Database, Database | None, str]]:
    """Yield the main database, the audit database unless it is lost, and their format version."""
    main_location, audit_location = get_database_locations(settings)
    missing_message = "--database-url does not refer to a Standoff database"
    if isinstance(main_location, Path):
        _require_no_restore_marker(settings.data)
        missing_message = f"{settings.data} contains no Standoff database"
        if not main_location.exists():
            raise SetupError(missing_message)
    with ExitStack() as stack:
        database = stack.enter_context(closing(Database(main_location, read_only=True)))
        if not (format_version := database.get_format_version()):
            raise SetupError(missing_message)
        _require_finished_restore(database)
        audit_database = database if database.shared else None
        if isinstance(audit_location, Path) and audit_location.exists():
            audit_database = stack.enter_context(closing(Database(audit_location, read_only=True)))
        has_audit_log = audit_database and audit_database.get_format_version()
        yield database, audit_database if has_audit_log else None, format_version


@contextmanager
def open_databases(settings: Settings, *, serving: bool) -> Iterator[tuple[Database, Database]]:
    """Yield the main database and the audit database, in the current format.

    If `serving`, create or migrate them and, on SQLite, hold the data directory's lock. Otherwise
    raise `SetupError` if they are missing or have another format.
    """
    if not serving:
        with open_read_only_databases(settings) as (_, _, format_version):
            require_current_format(format_version)
    main_location, audit_location = get_database_locations(settings)
    if isinstance(main_location, str):
        with closing(Database(main_location)) as database:
            migrate_schema(database)
            _require_finished_restore(database)
            yield database, database
        return
    with ExitStack() as stack:
        if serving:
            stack.callback(lock_data_directory(settings.data).release)
        stack.enter_context(lock_out_unsafe_writers(settings.data, serving=serving))
        _require_no_restore_marker(settings.data)
        database = stack.enter_context(closing(Database(main_location)))
        audit_database = stack.enter_context(closing(Database(audit_location)))
        main_version = database.get_format_version()
        audit_version = audit_database.get_format_version()
        if (main_version, audit_version) != (FORMAT_VERSION, FORMAT_VERSION):
            if not serving:
                raise SetupError(
                    f"the audit log {audit_location} is missing or has another format; "
                    "start standoff serve on this directory first"
                )
            format_1_data.remove_temporary_copies(settings.data)
            # Audit first, so that a main database without an audit log must have lost it.
            migrate_schema(audit_database)
            if main_version and not audit_version:
                chain.skip_lost_sequences(audit_database, 1)
            migrate_schema(database)
        chain.skip_lost_sequences(audit_database, chain.get_anchor(database.lookups).sequence)
        yield database, audit_database
