"""The transactional outbox, which makes a change, its audit entry and its erasure lines atomic.

The three are stored in separate files. The entry and the lines are committed with the change as an
`outbox` row, then delivered to their logs. After a crash or a full disk, maintenance delivers them.
"""

import json
import logging
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from sqlalchemy import Connection, delete, select

from standoff_server.errors import ServiceError
from standoff_server.store.audit import AuditLog, PendingAuditEntry
from standoff_server.store.audit.entries import AuditFields
from standoff_server.store.db.bulk import insert_rows, split_into_chunks
from standoff_server.store.db.counters import advance_counter
from standoff_server.store.db.database import Database
from standoff_server.store.db.errors import translate_storage_errors
from standoff_server.store.db.schema import outbox
from standoff_server.store.erasure.log import ErasureLog, LogReservation

log = logging.getLogger(__name__)


@dataclass
class _DeliveryState:
    """This process's progress in delivering one outbox row."""

    in_progress: bool = False
    erasures_logged: bool = False
    audited: bool = False


class Outbox:
    def __init__(self, database: Database, audit_log: AuditLog, erasure_log: ErasureLog) -> None:
        self._database, self._audit_log, self._erasure_log = database, audit_log, erasure_log
        self._states: dict[str, _DeliveryState] = {}
        self._recovery_lock = threading.Lock()

    @contextmanager
    def begin_change(self, entry: PendingAuditEntry) -> Iterator[Connection]:
        """Begin a write transaction that also commits `entry`, in its state at the block's end."""
        change_id, reservation = secrets.token_hex(8), None
        initial_involvements = list(entry.involvements)
        state = self._states[change_id] = _DeliveryState(in_progress=True)
        try:
            with self._database.begin_write() as connection:
                yield connection
                fields = entry.build_fields()
                row = (change_id, json.dumps(fields), "\n".join(entry.erasures))
                insert_rows(connection, outbox, [(*advance_counter(connection, "id", 1), *row)])
                if entry.erasures:
                    reservation = self._erasure_log.reserve_lines(entry.erasures)
        except BaseException:
            entry.involvements, entry.erasures = initial_involvements, []
            # If only the commit's acknowledgment was lost, `deliver_pending` finds the row.
            state.in_progress = False
            if reservation:
                with suppress(OSError):
                    reservation.release_space()
            raise
        entry.involvements, entry.erasures, entry.committed = [], [], True
        try:
            self._deliver_change(change_id, fields, reservation, state)
        except ServiceError as error:
            log.warning("change %s is committed; logging it will be retried: %s", change_id, error)
        finally:
            state.in_progress = False

    def _deliver_change(
        self,
        change_id: str,
        fields: AuditFields,
        reservation: LogReservation | None,
        state: _DeliveryState,
    ) -> None:
        audit_commit = self._audit_log.append_outbox_entry(fields, change_id)
        if reservation:
            with translate_storage_errors():
                reservation.write_lines()
        state.erasures_logged = True
        audit_commit.result()
        state.audited = True

    def deliver_pending(self) -> list[str]:
        """Deliver the rows left by any server, and return the change ids that can be deleted."""
        with self._recovery_lock:
            inactive_ids = {
                change_id
                for change_id, state in list(self._states.items())
                if not state.in_progress
            }
            with self._database.begin_read() as connection:
                stored_ids = connection.scalars(select(outbox.c.change).order_by(outbox.c.id)).all()
            for change_id in inactive_ids.difference(stored_ids):
                del self._states[change_id]
            delivered_ids = []
            for change_id in stored_ids:
                state = self._states.setdefault(change_id, _DeliveryState())
                if not state.in_progress:
                    if not state.audited:
                        self._retry_delivery(change_id, state)
                    delivered_ids.append(change_id)
            return delivered_ids

    def _retry_delivery(self, change_id: str, state: _DeliveryState) -> None:
        with self._database.begin_read() as connection:
            row = connection.execute(select(outbox).where(outbox.c.change == change_id)).first()
        if row:
            reservation = None
            if row.erasures and not state.erasures_logged:
                with translate_storage_errors():
                    reservation = self._erasure_log.reserve_lines(row.erasures.splitlines())
            self._deliver_change(change_id, AuditFields(*json.loads(row.entry)), reservation, state)


def delete_outbox_rows(connection: Connection, change_ids: list[str]) -> None:
    for chunk in split_into_chunks(change_ids):
        connection.execute(delete(outbox).where(outbox.c.change.in_(chunk)))
