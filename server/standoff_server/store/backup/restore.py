"""Restore of a backup into SQLite or PostgreSQL, replaying the erasures made since."""

import shutil
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path

from sqlalchemy import Connection, delete, exc, select, update

from standoff_server.errors import SetupError
from standoff_server.settings import Settings
from standoff_server.store.atomic_files import open_temporary_database, publish_file
from standoff_server.store.audit import PendingAuditEntry
from standoff_server.store.backup import copying
from standoff_server.store.data_directory import (
    INDEX_SNAPSHOT_DIRECTORY,
    RESTORE_MARKER_FILE,
    get_database_locations,
    lock_data_directory,
)
from standoff_server.store.db import metadata, schema
from standoff_server.store.db.bulk import split_into_chunks
from standoff_server.store.db.counters import get_counter, set_counter
from standoff_server.store.db.database import Database, extend_idle_timeout
from standoff_server.store.db.migrations import format_1_data
from standoff_server.store.db.migrations.runner import migrate_schema, require_current_format
from standoff_server.store.db.schema import api_keys, photos, subjects
from standoff_server.store.erasure import operations
from standoff_server.store.erasure.log import ErasureLog
from standoff_server.store.repositories.galleries import list_stored_galleries

_SourceOpener = Callable[[], AbstractContextManager[Connection]]


def _replay_erasures(connection: Connection, log_lines: set[str]) -> None:
    """Apply the erasures and key revocations in `log_lines`, and finish gallery deletions."""
    identifiers: dict[str, set[str]] = defaultdict(set)
    for entity_type, identifier in (line.split(" ", 1) for line in log_lines):
        identifiers[entity_type].add(identifier)
    # Never written: the audit log already has these erasures, or they were lost with it.
    entry = PendingAuditEntry("Restore")
    for gallery in list_stored_galleries(connection):
        if gallery.deleted_by or gallery.pseudonym in identifiers["gallery"]:
            tombstone_name = operations.delete_gallery(connection, gallery, entry)
            while operations.purge_gallery_batch(connection, tombstone_name, entry):
                pass
            continue
        in_gallery = subjects.c.gallery_id == gallery.id
        subject_query = select(subjects.c.id, subjects.c.pseudonym).where(in_gallery)
        subject_ids = [
            subject_id
            for subject_id, pseudonym in connection.execute(subject_query)
            if pseudonym in identifiers["subject"]
        ]
        for chunk in split_into_chunks(subject_ids, operations.BATCH_SIZE):
            operations.erase_subjects(connection, gallery, subjects.c.id.in_(chunk), entry)
        photo_query = select(photos.c.id, subjects.c.pseudonym).where(
            photos.c.subject_id == subjects.c.id, in_gallery
        )
        photo_ids = [
            photo_id
            for photo_id, pseudonym in connection.execute(photo_query)
            if f"{pseudonym} {photo_id}" in identifiers["photo"]
        ]
        for chunk in split_into_chunks(photo_ids, operations.BATCH_SIZE):
            operations.erase_photos(connection, gallery, photos.c.id.in_(chunk), entry)
    for handles in split_into_chunks(list(identifiers["key"])):
        statement = update(api_keys).where(api_keys.c.handle.in_(handles))
        connection.execute(statement.values(revoked=True))


@contextmanager
def _open_replayed_copy(
    backup_path: Path, temporary_directory: Path, log_lines: set[str]
) -> Iterator[Connection]:
    """Yield a connection to a temporary copy of the backup with `log_lines` replayed.

    Replaying on a copy ensures that erased data never reaches the target database.
    """
    try:
        with open_temporary_database(temporary_directory, backup_path) as (database, _):
            if database.get_format_version() is None:
                raise SetupError(f"{backup_path} is not a Standoff backup")
            migrate_schema(database)
            with database.begin_write() as connection:
                if not metadata.get_value(connection, metadata.SALT):
                    raise SetupError(f"{backup_path} is not a Standoff backup")
                _replay_erasures(connection, log_lines)

                # Ids allocated after the backup may appear in erasure logs, so none may be reused.
                last_id = max(get_counter(connection, "id"), time.time_ns() // 1000)
                set_counter(connection, "id", last_id)
                yield connection
    except (sqlite3.DatabaseError, exc.DatabaseError) as error:
        cause = getattr(error, "orig", error)
        raise SetupError(f"{backup_path} is not a complete Standoff backup: {cause}") from None


def _require_empty_database(database: Database) -> None:
    with database.begin_read() as connection:
        for table in (schema.galleries, api_keys, schema.audit):
            if connection.execute(select(*table.primary_key).limit(1)).first():
                raise SetupError(
                    f"the target database is already in use (table {table.name} is not empty); "
                    "restore into a new one"
                )


def _restore_into_postgresql(url: str, open_source: _SourceOpener) -> None:
    with closing(Database(url)) as target:
        require_current_format(target.get_format_version() or schema.FORMAT_VERSION)
        migrate_schema(target)
        _require_empty_database(target)
        with target.begin_write() as connection:
            metadata.set_value(connection, metadata.RESTORE_IN_PROGRESS, b"yes")
        with open_source() as source_connection, target.begin_write() as target_connection:
            extend_idle_timeout(target_connection)
            target_connection.execute(delete(schema.facts))
            copying.copy_data_tables(source_connection, target_connection)
            copying.copy_audit_tables(source_connection, target_connection)


def _restore_into_sqlite(
    data_directory: Path, database_paths: Sequence[Path], open_source: _SourceOpener
) -> None:
    """Restore into `database_paths`: the main database, then the audit database."""
    marker_path = data_directory / RESTORE_MARKER_FILE
    for path in database_paths:
        if path.exists() and not marker_path.exists():
            with closing(Database(path, read_only=True)) as existing_database:
                if existing_database.get_format_version():
                    _require_empty_database(existing_database)
    marker_path.touch(0o600)
    for path in database_paths:
        for suffix in ("", "-wal", "-shm"):
            path.with_name(path.name + suffix).unlink(missing_ok=True)
    shutil.rmtree(data_directory / INDEX_SNAPSHOT_DIRECTORY, ignore_errors=True)
    with ExitStack() as stack:
        temporary_files = []
        with open_source() as source_connection:
            for copy_tables in (copying.copy_data_tables, copying.copy_audit_tables):
                target, file = stack.enter_context(open_temporary_database(data_directory))
                migrate_schema(target)
                with target.begin_write() as target_connection:
                    copy_tables(source_connection, target_connection)
                temporary_files.append(file)
        # The main database, which holds the personal data, is published last.
        for file, path in reversed(list(zip(temporary_files, database_paths, strict=True))):
            publish_file(file, path)
    marker_path.unlink()


def restore_backup(
    settings: Settings, backup_path: Path, erasure_log_paths: Sequence[Path]
) -> None:
    """Restore `backup_path` into the empty database of `settings`, replaying the erasure logs.

    No server can open the target from the start of the restore until it succeeds.
    """
    log_lines = {line for path in erasure_log_paths for line in ErasureLog(path).read_lines()}

    @contextmanager
    def open_source() -> Iterator[Connection]:
        with _open_replayed_copy(backup_path, settings.data, log_lines) as connection:
            target_log = ErasureLog(settings.erasure_log_path)
            target_log.create_file()
            if missing_lines := log_lines - target_log.read_lines():
                target_log.reserve_lines(sorted(missing_lines)).write_lines()
            yield connection

    main_location, audit_location = get_database_locations(settings)
    with ExitStack() as stack:
        stack.callback(lock_data_directory(settings.data).release)
        format_1_data.remove_temporary_copies(settings.data)
        if isinstance(main_location, str):
            _restore_into_postgresql(main_location, open_source)
        else:
            _restore_into_sqlite(settings.data, (main_location, Path(audit_location)), open_source)
