"""The store: databases, repositories, audit log and erasure log behind one object."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from sqlalchemy import Connection

from standoff_server.errors import CapacityExceededError, DatabaseUnavailableError, ServiceError
from standoff_server.settings import Settings
from standoff_server.store.audit import AuditLog, PendingAuditEntry, chain, index
from standoff_server.store.clock import ErasureClock
from standoff_server.store.databases import open_databases
from standoff_server.store.db import metadata
from standoff_server.store.db.counters import get_counter, set_counter
from standoff_server.store.db.migrations import format_1_data
from standoff_server.store.db.vault import Vault, initialize_vault, reclaim_erased_space
from standoff_server.store.erasure.log import ErasureLog
from standoff_server.store.outbox import Outbox, delete_outbox_rows
from standoff_server.store.repositories import galleries, idempotency_keys
from standoff_server.store.repositories.matches import MatchRepository
from standoff_server.store.repositories.reviews import ReviewRepository
from standoff_server.store.repositories.sightings import SightingRepository
from standoff_server.store.repositories.subjects import SubjectRepository
from standoff_server.store.repositories.templates import TemplateRepository

_CHECKPOINT_INTERVAL_SECONDS = 60.0  # applies while no change is written
_RECLAIM_INTERVAL_SECONDS = 600.0
_MAX_AUDIT_RUNS_PER_MAINTENANCE = 8  # A large backlog is indexed incrementally.


def _get_inode(path: Path) -> int | None:
    return path.stat().st_ino if path.exists() else None


class Store:
    """Read-write access to a data directory or a PostgreSQL database.

    A server passes `serving=True`, which creates the store if necessary. A tool passes
    `serving=False`, and can run concurrently with a server.
    """

    def __init__(self, settings: Settings, *, serving: bool) -> None:
        self._serving = serving
        with ExitStack() as stack:
            self.database, audit_database = stack.enter_context(
                open_databases(settings, serving=serving)
            )
            initialize_vault(self.database, settings.encryption_key)
            self.vault = Vault(self.database.lookups, settings.encryption_key)
            format_1_data.encrypt_photo_digests(self.database, self.vault)
            self.subjects = SubjectRepository(self.vault)
            self.templates = TemplateRepository(self.vault)
            self.matches = MatchRepository(self.vault)
            self.reviews = ReviewRepository(self.vault, self.matches, self.subjects)
            self.sightings = SightingRepository(self.matches, self.subjects)
            self.audit = stack.enter_context(closing(AuditLog(audit_database)))
            audit_location = audit_database.location
            self._audit_path = audit_location if isinstance(audit_location, Path) else None
            self._audit_inode = self._audit_path and _get_inode(self._audit_path)
            erasure_log = ErasureLog(settings.erasure_log_path)
            self._outbox = Outbox(self.database, self.audit, erasure_log)
            self.clock = ErasureClock(self._get_last_known_time())
            self._last_checkpoint_time = self._last_reclaim_time = time.monotonic()
            self._wal_truncation_pending = False
            if serving:
                settings.data.mkdir(0o700, parents=True, exist_ok=True)
                erasure_log.create_file()
                self._reclaim_space(online=False)
                self.truncate_wal()  # A crash may have occurred between an erasure and this step.
            self._exit_stack = stack.pop_all()

    def _reclaim_space(self, *, online: bool) -> None:
        self._last_reclaim_time = time.monotonic()
        if isinstance(self.database.location, Path):
            with suppress(CapacityExceededError):
                reclaim_erased_space(self.database, self.database.location, online=online)

    def _get_last_known_time(self) -> float:
        with self.database.begin_read() as connection:
            if not galleries.list_stored_galleries(connection):
                return time.time()
            if saved_time := get_counter(connection, "held_time"):
                return saved_time
        return format_1_data.get_last_audit_time(self.audit.database)

    @contextmanager
    def begin_change(
        self, entry: PendingAuditEntry, *, erases: bool = False
    ) -> Iterator[Connection]:
        """Begin a write transaction that commits atomically with `entry` and its erasure lines.

        Populate `entry` inside the block. If the block raises, nothing is changed. If `erases`,
        the write-ahead log is truncated after the commit.
        """
        with self._outbox.begin_change(entry) as connection:
            yield connection
            set_counter(connection, "held_time", round(self.clock.get_confirmed_time()))
        if erases:
            self.truncate_wal()

    def truncate_wal(self) -> None:
        """Remove old pages from the write-ahead log. On failure, `run_maintenance` retries."""
        self._wal_truncation_pending = False
        truncated = False
        with suppress(ServiceError):
            truncated = self.database.truncate_wal()
        if not truncated:
            self._wal_truncation_pending = True

    def _is_audit_file_unlinked(self) -> bool:
        """Return whether the audit file was removed or replaced, which SQLite does not detect."""
        return bool(self._audit_path and _get_inode(self._audit_path) != self._audit_inode)

    def verify_audit(self) -> chain.ChainVerification:
        """Verify the audit log's hash chain and, on SQLite, its anchor."""
        if self._is_audit_file_unlinked():
            return chain.BROKEN_AT_START
        anchor = chain.get_anchor(self.database.lookups) if self._audit_path else chain.ChainLink()
        return chain.verify_chain(self.audit.database, anchor)

    def run_maintenance(self) -> None:
        """Complete work that a crash or outage interrupted, prune keys and index the audit log.

        Raise `ServiceError` while the store is unavailable.
        """
        now = self.clock.get_confirmed_time()
        if self._wal_truncation_pending:
            self.truncate_wal()
        self.audit.flush_pending()
        elapsed_seconds = time.monotonic() - self._last_checkpoint_time
        self._write_checkpoint(force=elapsed_seconds > _CHECKPOINT_INTERVAL_SECONDS)
        if self._is_audit_file_unlinked():
            raise DatabaseUnavailableError(
                f"the audit log file {self._audit_path} has been removed or replaced"
            )
        idempotency_keys.prune_expired_keys(self.database, now)
        if time.monotonic() - self._last_reclaim_time >= _RECLAIM_INTERVAL_SECONDS:
            self._reclaim_space(online=True)
        for _ in range(_MAX_AUDIT_RUNS_PER_MAINTENANCE):
            if not index.index_next_run(self.audit.database):
                break

    def _write_checkpoint(self, *, force: bool) -> None:
        """Delete delivered outbox rows, and save the audit anchor and the confirmed time.

        Unless `force` is set, write nothing if there are no delivered rows.
        """
        delivered_ids = self._outbox.deliver_pending()
        if not (delivered_ids or force):
            return
        anchor = None
        if self._audit_path and not self._is_audit_file_unlinked():
            current_anchor = chain.get_anchor(self.database.lookups)
            anchor = chain.find_newer_anchor(self.audit.database, current_anchor)
        with self.database.begin_write() as connection:
            delete_outbox_rows(connection, delivered_ids)
            set_counter(connection, "held_time", round(self.clock.get_confirmed_time()))
            if anchor:
                metadata.set_value(connection, metadata.AUDIT_ANCHOR, str(anchor).encode())
        self._last_checkpoint_time = time.monotonic()

    def close(self) -> None:
        with self._exit_stack, suppress(ServiceError):
            if self._serving:
                self._write_checkpoint(force=True)
