"""Applies the Alembic schema migrations in `versions`."""

import time
from pathlib import Path

from sqlalchemy import Connection, text

from standoff_server.errors import SetupError
from standoff_server.store.db.database import Database, extend_idle_timeout, read_format_version
from standoff_server.store.db.schema import FORMAT_VERSION

_ADVISORY_LOCK_ID = 50051  # arbitrary; other programs on the database are unlikely to use it
_RELEASED_VERSIONS = [str(number) for number in range(1, int(FORMAT_VERSION) + 1)]
# Behind a transaction pooler, a replica is visible only after its next poll, once a second.
_REPLICA_POLL_WAIT_SECONDS = 2.0
# Servers of format 1 set no application name, and those of format 2 set one without a format.
_APPLICATION_NAMES = {"1": ["", "standoff"], "2": ["standoff"]}
_COUNT_SESSIONS = text(
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() "
    "AND usename IS NOT NULL AND application_name = ANY(:names)"
)


def _require_known_format(version: str) -> None:
    if version not in _RELEASED_VERSIONS:
        raise SetupError(
            f"a newer Standoff wrote this database: it has format {version}, "
            f"expected at most {FORMAT_VERSION}"
        )


def require_current_format(version: str) -> None:
    """Raise `SetupError` unless `version` is the format that this release writes."""
    _require_known_format(version)
    if version != FORMAT_VERSION:
        raise SetupError(
            f"the database has format {version}, expected {FORMAT_VERSION}; back it up, stop its "
            "servers, and start this version's standoff serve, which upgrades it"
        )


def _require_no_older_replica(connection: Connection, version: str) -> None:
    time.sleep(_REPLICA_POLL_WAIT_SECONDS)
    if session_count := connection.scalar(_COUNT_SESSIONS, {"names": _APPLICATION_NAMES[version]}):
        raise SetupError(
            f"cannot upgrade the database from format {version} to {FORMAT_VERSION} while an older "
            f"Standoff is connected to it ({session_count} sessions); stop every older server, "
            "and close any idle connections that a pooler keeps for it"
        )


def migrate_schema(database: Database, target_version: str = FORMAT_VERSION) -> None:
    """Create or upgrade the schema in one transaction, locking out concurrent migrations.

    On PostgreSQL, raise `SetupError` if a server of the older format is connected.
    """
    _require_known_format(target_version)
    if database.get_format_version() == target_version:
        return
    with database.begin_setup() as connection:
        if database.shared:
            extend_idle_timeout(connection)
            connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK_ID})")
        else:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        if version := read_format_version(connection):  # Another replica may have migrated it.
            _require_known_format(version)
            if database.shared and version != target_version:
                _require_no_older_replica(connection, version)
        _run_alembic(connection, target_version)


def _run_alembic(connection: Connection, target_version: str) -> None:
    # Imported lazily: Alembic is large, and most starts do not need it.
    from alembic import command
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    config.attributes["connection"] = connection
    command.upgrade(config, target_version)
