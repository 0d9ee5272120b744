"""Online backup of a store to one SQLite file."""

from pathlib import Path

from standoff_server.settings import Settings
from standoff_server.store.atomic_files import (
    open_temporary_database,
    publish_file,
    require_new_path,
)
from standoff_server.store.audit import chain
from standoff_server.store.backup import copying
from standoff_server.store.databases import open_read_only_databases
from standoff_server.store.db.migrations.runner import migrate_schema


def create_backup(settings: Settings, backup_path: Path) -> None:
    """Write a consistent copy of the store, in its own format, to the new file `backup_path`."""
    require_new_path(backup_path)
    with (
        open_read_only_databases(settings) as (database, audit_database, format_version),
        open_temporary_database(backup_path.parent) as (target, temporary_file),
    ):
        migrate_schema(target, format_version)
        with database.begin_snapshot() as source, target.begin_write() as connection:
            copying.copy_data_tables(source, connection)
        # The audit log is copied last, so that it has the entry of every copied change.
        if audit_database:
            with audit_database.begin_snapshot() as source, target.begin_write() as connection:
                copying.copy_audit_tables(source, connection)
        else:
            chain.skip_lost_sequences(target, 1)
        publish_file(temporary_file, backup_path)
