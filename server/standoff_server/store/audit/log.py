"""The audit log writer. Concurrent entries share one transaction (group commit)."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

from standoff_server.errors import DatabaseUnavailableError, ServiceError
from standoff_server.store.audit.entries import AuditFields, AuditRecord, PendingAuditEntry
from standoff_server.store.audit.rows import RECORD_COLUMNS
from standoff_server.store.audit.search import AuditQuery, read_page
from standoff_server.store.db.database import Database
from standoff_server.store.db.engine import STALL_TIMEOUT_SECONDS, format_transaction_timeouts
from standoff_server.store.db.errors import LockTimeoutError, translate_storage_errors

# Unauthenticated failures get at most one entry per action and outcome in this interval.
AGGREGATION_INTERVAL_SECONDS = 60.0
_MAX_BACKLOG_ENTRIES = 100_000
_LINGER_SECONDS = 0.003  # A commit costs more than ten entries, and this is less than one search.
log = logging.getLogger(__name__)


class _QueuedEntry(NamedTuple):
    fields: AuditFields
    change_id: str | None = None  # set if the entry comes from the outbox


def _create_shared_future() -> Future[None]:
    """Return a future that cannot be cancelled, because other requests also wait on it."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    return future


_COMPLETED_FUTURE = _create_shared_future()
_COMPLETED_FUTURE.set_result(None)


class _AuditAppender:
    """Appends entries on a dedicated DBAPI connection, because every request waits for it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._connection: Any = None
        placeholder = "%s" if database.shared else "?"
        self._begin_sql = (
            f"BEGIN; {format_transaction_timeouts()}" if database.shared else "BEGIN IMMEDIATE"
        )
        self._advance_sql = (
            f"UPDATE counters SET value = value + {placeholder} WHERE name = 'audit'"
        )
        self._head_sql = (
            f"SELECT value, (SELECT hash FROM audit WHERE sequence = value - {placeholder}) "
            "FROM counters WHERE name = 'audit'"
        )
        self._find_change_sql = f"SELECT 1 FROM audit WHERE change = {placeholder}"
        columns = (*RECORD_COLUMNS, "change")
        placeholders = ", ".join([placeholder] * len(columns))
        self._insert_sql = f"INSERT INTO audit ({', '.join(columns)}) VALUES ({placeholders})"

    def append_entries(self, entries: list[_QueuedEntry]) -> None:
        """Chain and commit `entries` in one transaction, skipping changes already logged."""
        lookups = self._database.lookups
        try:
            with (
                translate_storage_errors(lookups.driver_error_types),
                self._database.serialize_write(),
            ):
                self._connection = self._connection or lookups.open_connection()
                self._insert_entries(self._connection.cursor(), entries)
        except Exception as error:
            self.close()  # This also rolls back the transaction.
            if isinstance(error, LockTimeoutError):
                self._database.terminate_stalled_sessions()
            raise

    def _insert_entries(self, cursor: Any, entries: list[_QueuedEntry]) -> None:
        cursor.execute(self._begin_sql)
        cursor.execute(self._advance_sql, (len(entries),))
        ((last_sequence, head_hash),) = cursor.execute(self._head_sql, (len(entries),)).fetchall()
        sequence, entry_hash = last_sequence - len(entries), head_hash or ""
        rows, change_ids = [], set()
        for fields, change_id in entries:
            if change_id:
                if (
                    change_id in change_ids
                    or cursor.execute(self._find_change_sql, (change_id,)).fetchall()
                ):
                    continue
                change_ids.add(change_id)
            sequence += 1
            entry_hash = fields.compute_hash(entry_hash, sequence)
            rows.append((sequence, *fields, entry_hash, change_id))
        if sequence != last_sequence:  # Release the sequence numbers of skipped duplicates.
            cursor.execute(self._advance_sql, (sequence - last_sequence,))
        if len(rows) == 1:  # psycopg's executemany is much slower for one row.
            cursor.execute(self._insert_sql, rows[0])
        else:
            cursor.executemany(self._insert_sql, rows)
        cursor.execute("COMMIT")

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()


class AuditLog:
    """Queues entries for a writer thread, and queries the stored ones."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._appender = _AuditAppender(database)
        self._should_linger: Callable[[], bool] = lambda: False
        self._lock = threading.Lock()
        self._queued_entries: list[_QueuedEntry] = []
        self._next_commit: Future[None] | None = None
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._backlog: list[_QueuedEntry] = []  # entries whose commit failed
        self._unauthenticated_counts: dict[tuple[str, str], int] = {}  # by (action, outcome)
        self._aggregation_start = time.monotonic()
        self._commit_start: float | None = None
        self._failing = self._closed = False
        self._thread = threading.Thread(target=self._run_writer, name="audit", daemon=True)
        self._thread.start()

    def append_entry(self, entry: PendingAuditEntry) -> Future[None]:
        """Queue `entry` and return a future, possibly shared, that resolves once it is durable."""
        fields = entry.build_fields()
        if entry.committed:
            return self._append_post_commit_entry(fields)
        if fields.is_failure and not entry.key:
            group = fields.action, fields.outcome
            with self._lock:
                if group in self._unauthenticated_counts:
                    self._unauthenticated_counts[group] += 1
                    return _COMPLETED_FUTURE
                self._unauthenticated_counts[group] = 0
        return self._enqueue_entries([_QueuedEntry(fields)])

    def _append_post_commit_entry(self, fields: AuditFields) -> Future[None]:
        """Queue a second entry if the request failed or involved subjects after its commit."""
        if not (fields.people or fields.is_failure):
            return _COMPLETED_FUTURE
        result = _create_shared_future()

        def resolve_result(commit: Future[None]) -> None:
            if commit.exception():  # STORAGE_FULL would wrongly imply that nothing was changed.
                message = "the change was committed, but its response cannot be audited; retry"
                result.set_exception(DatabaseUnavailableError(message))
            else:
                result.set_result(None)

        self._enqueue_entries([_QueuedEntry(fields)]).add_done_callback(resolve_result)
        return result

    def append_outbox_entry(self, fields: AuditFields, change_id: str) -> Future[None]:
        """Queue the entry of a committed change. This is idempotent for each `change_id`."""
        return self._enqueue_entries([_QueuedEntry(fields, change_id)])

    def set_linger_condition(self, should_linger: Callable[[], bool]) -> None:
        """Delay each commit by `_LINGER_SECONDS` while `should_linger()`, to batch more entries."""
        self._should_linger = should_linger

    @property
    def stalled(self) -> bool:
        """Whether writes are failing or blocked, in which case no search can return."""
        start = self._commit_start
        is_blocked = start is not None and time.monotonic() - start > STALL_TIMEOUT_SECONDS
        return self._failing or is_blocked

    def flush_pending(self) -> None:
        """Commit the backlog, and the unauthenticated failure counts if their interval ended."""
        is_due = time.monotonic() - self._aggregation_start >= AGGREGATION_INTERVAL_SECONDS
        self._enqueue_entries(self._drain_unauthenticated_counts() if is_due else []).result()

    def _drain_unauthenticated_counts(self) -> list[_QueuedEntry]:
        with self._lock:
            counts = {
                group: count for group, count in self._unauthenticated_counts.items() if count
            }
            self._unauthenticated_counts = dict.fromkeys(counts, 0)
            self._aggregation_start = time.monotonic()
        return [
            _QueuedEntry(
                PendingAuditEntry(action, outcome=outcome).build_fields()._replace(calls=count)
            )
            for (action, outcome), count in counts.items()
        ]

    def _enqueue_entries(self, entries: list[_QueuedEntry]) -> Future[None]:
        with self._lock:
            if self._closed:
                failure = _create_shared_future()
                failure.set_exception(DatabaseUnavailableError("the server has shut down"))
                return failure
            self._queued_entries += entries
            if self._next_commit is None:
                self._next_commit = _create_shared_future()
                self._wakeups.put(None)
            return self._next_commit

    def _run_writer(self) -> None:
        closed = False
        while not closed:
            self._wakeups.get()
            if self._should_linger():
                time.sleep(_LINGER_SECONDS)
            with self._lock:
                entries, commit, closed = self._queued_entries, self._next_commit, self._closed
                self._queued_entries, self._next_commit = [], None
            if commit:
                self._commit_entries(entries, commit)
        self._appender.close()

    def _commit_entries(self, entries: list[_QueuedEntry], commit: Future[None]) -> None:
        self._commit_start = time.monotonic()
        try:
            if batch := self._backlog + entries:
                try:
                    self._appender.append_entries(batch)
                except DatabaseUnavailableError:  # A connection that died while idle fails once.
                    self._appender.append_entries(batch)
                self._backlog, self._failing = [], False
        except Exception as error:
            self._failing, self._commit_start = True, None
            self._add_to_backlog(entries, error)
            commit.set_exception(error)
        else:
            self._commit_start = None
            commit.set_result(None)

    def _add_to_backlog(self, entries: list[_QueuedEntry], error: Exception) -> None:
        """Keep `entries` for a retry, marked as failures because their responses were not sent."""
        reason = error.reason if isinstance(error, ServiceError) else ServiceError.reason
        for fields, change_id in entries:
            if not change_id:  # The outbox retries its own entries.
                failed = fields if fields.is_failure else fields._replace(outcome=reason, people="")
                self._backlog.append(_QueuedEntry(failed))
        if (excess_count := len(self._backlog) - _MAX_BACKLOG_ENTRIES) > 0:
            log.error(
                "dropped %d audit entries: the database is unavailable and the backlog is full",
                excess_count,
            )
            del self._backlog[_MAX_BACKLOG_ENTRIES:]
        self._failing = bool(self._backlog)

    def query_page(self, query: AuditQuery) -> tuple[list[AuditRecord], int]:
        """Return one page of matching records, and the next page token (0 at the end)."""
        with self.database.begin_read() as connection:
            return read_page(connection, query)

    def close(self) -> None:
        with suppress(ServiceError):
            self._enqueue_entries(self._drain_unauthenticated_counts()).result()
        with self._lock:
            self._closed = True
            self._wakeups.put(None)
        self._thread.join()
