"""Connection pooling and transactions."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from sqlalchemy import Connection, Engine, Table, exc, inspect, text

from standoff_server.errors import ServiceError, SetupError
from standoff_server.store.db.counters import advance_counter
from standoff_server.store.db.engine import (
    APPLICATION_NAME,
    SQLITE_BUSY_TIMEOUT_MS,
    STALL_TIMEOUT_SECONDS,
    DatabaseLocation,
    format_transaction_timeouts,
    open_engine,
)
from standoff_server.store.db.errors import LockTimeoutError, translate_storage_errors
from standoff_server.store.db.lookups import LookupExecutor

# A replica holds two pooled connections, one for lookups, one for the audit log and one for each
# worker. With five workers, ten replicas leave ten of PostgreSQL's default 100 for tools.
_POSTGRESQL_POOL_OPTIONS = {"pool_size": 2, "max_overflow": 0, "pool_pre_ping": True}
_SQLITE_POOL_OPTIONS = {"pool_size": 8, "max_overflow": 64}
_WRITE_LOCK_TIMEOUT_SECONDS = 30  # must exceed the duration of another replica's largest import
_CHECKPOINT_TIMEOUT_MS = 1000  # A checkpoint waits this long for readers, blocking all writes.
# idle_in_transaction_session_timeout does not cover a client that stalls in pipeline mode.
_TERMINATE_STALLED_SESSIONS = text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() "
    f"AND usename = current_user AND application_name = '{APPLICATION_NAME}' "
    "AND backend_xid IS NOT NULL AND wait_event IN ('ClientRead', 'ClientWrite') "
    "AND state_change < clock_timestamp() - make_interval(secs => :seconds)"
)


def extend_idle_timeout(connection: Connection) -> None:
    """Raise the current transaction's idle timeout to five minutes on PostgreSQL.

    Use it only for a transaction that waits on file I/O and whose locks block no running server.
    """
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(format_transaction_timeouts(idle_seconds=300))


def read_format_version(connection: Connection) -> str | None:
    """Return the schema's format version, or None if the database is empty."""
    if not inspect(connection).has_table("alembic_version"):
        return None
    version: str | None = connection.scalar(text("SELECT version_num FROM alembic_version"))
    return version


class _FairLock:
    """A FIFO mutex, so that a short write can run between the batches of a long job."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._tickets: deque[object] = deque()

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        ticket = object()
        try:
            with self._condition:
                self._tickets.append(ticket)
                self._condition.wait_for(lambda: self._tickets[0] is ticket)
            yield
        finally:
            with self._condition:
                self._tickets.remove(ticket)
                self._condition.notify_all()


class Database:
    """A SQLite file or a PostgreSQL database. Call `migrate_schema` on it before use.

    `shared` is true for PostgreSQL, which several replicas can share.
    """

    def __init__(
        self, location: DatabaseLocation, engine: Engine | None = None, *, read_only: bool = False
    ) -> None:
        self.location, self.shared = location, isinstance(location, str)
        if engine is None and isinstance(location, Path) and not location.exists():
            location.touch(0o600)
        self.engine = engine or open_engine(
            location,
            read_only=read_only,
            **(_POSTGRESQL_POOL_OPTIONS if self.shared else _SQLITE_POOL_OPTIONS),
        )
        self.lookups = LookupExecutor(location, read_only=read_only)
        self._write_lock = _FairLock()

    @contextmanager
    def begin_setup(self) -> Iterator[Connection]:
        """Begin a startup transaction, in which a database error raises `SetupError`."""
        try:
            with self.engine.begin() as connection:
                yield connection
        except exc.DatabaseError as error:
            raise SetupError(f"cannot open the database: {error.orig}") from None

    def get_format_version(self) -> str | None:
        """Return the schema's format version, or None if the database is empty."""
        with self.begin_setup() as connection:
            return read_format_version(connection)

    @contextmanager
    def begin_read(self) -> Iterator[Connection]:
        """Yield a connection on which each statement sees all previously committed data."""
        with translate_storage_errors(), self.engine.connect() as connection:
            extend_idle_timeout(connection)
            yield connection

    @contextmanager
    def begin_snapshot(self) -> Iterator[Connection]:
        """Begin a read transaction with snapshot isolation."""
        with self.begin_read() as connection:
            repeatable_read = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"
            connection.exec_driver_sql(repeatable_read if self.shared else "BEGIN")
            yield connection

    @contextmanager
    def begin_write(self, lock_counter: str = "id") -> Iterator[Connection]:
        """Begin a durable write transaction.

        Transactions with the same `lock_counter` are serialized across all replicas.
        """
        try:
            with (
                translate_storage_errors(),
                self._write_lock.hold_lock(),
                self.engine.begin() as connection,
            ):
                if self.shared:
                    connection.exec_driver_sql(
                        format_transaction_timeouts(lock_seconds=_WRITE_LOCK_TIMEOUT_SECONDS)
                    )
                advance_counter(connection, lock_counter, 0)
                yield connection
        except LockTimeoutError:
            self.terminate_stalled_sessions()
            raise

    def serialize_write(self) -> AbstractContextManager[None]:
        """Return a context for a write outside `begin_write`, which excludes others on SQLite.

        Otherwise its commit could race with their checkpoints: see `has_wal_reset_bug`.
        """
        return nullcontext() if self.shared else self._write_lock.hold_lock()

    def terminate_stalled_sessions(self) -> None:
        """Terminate the sessions of replicas that stalled while holding locks."""
        with suppress(ServiceError), self.begin_read() as connection:
            connection.execute(_TERMINATE_STALLED_SESSIONS, {"seconds": STALL_TIMEOUT_SECONDS})

    def truncate_wal(self) -> bool:
        """Checkpoint and truncate SQLite's write-ahead log, which holds old page versions.

        Return False if a long-running reader prevented it.
        """
        if self.shared:
            return True
        with self._write_lock.hold_lock(), self.begin_read() as connection:
            connection.exec_driver_sql(f"PRAGMA busy_timeout = {_CHECKPOINT_TIMEOUT_MS}")
            try:
                return not connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
            finally:
                connection.exec_driver_sql(f"PRAGMA busy_timeout = {SQLITE_BUSY_TIMEOUT_MS}")

    def vacuum_table(self, table: Table) -> None:
        """Rewrite the file that holds `table`, removing all remnants of its old rows."""
        with (
            translate_storage_errors(),
            self.serialize_write(),
            self.engine.connect() as connection,
        ):
            connection.execution_options(isolation_level="AUTOCOMMIT")
            if self.shared:
                connection.exec_driver_sql(f"VACUUM FULL {table.name}")
            else:
                connection.exec_driver_sql("PRAGMA temp_store = FILE")
                try:
                    connection.exec_driver_sql("VACUUM")
                finally:
                    connection.exec_driver_sql("PRAGMA temp_store = MEMORY")

    def close(self) -> None:
        self.lookups.close()
        self.engine.dispose()
