"""Idempotency keys, so that a creation or deletion whose response was lost can be retried."""

import hmac
import json
import time

from sqlalchemy import Connection, delete, insert, select

from standoff_server.store.audit import PendingAuditEntry
from standoff_server.store.db.database import Database
from standoff_server.store.db.schema import receipts

_RETENTION_SECONDS = 86_400


class DuplicateRequestError(Exception):
    """An earlier attempt at this request already committed its change, with `result`."""

    def __init__(self, result: int) -> None:
        self.result = result


class IdempotencyKey:
    """Identifies a request by an HMAC of its arguments, so the row holds no personal data.

    Its methods do nothing if the client sent no idempotency key.
    """

    def __init__(self, entry: PendingAuditEntry, *arguments: object) -> None:
        self._entry = entry
        message = json.dumps([entry.action, *arguments]).encode()
        self._digest = hmac.digest(entry.idempotency_key, message, "sha256")

    def reject_duplicate(self, connection: Connection) -> None:
        """Raise `DuplicateRequestError` if a result is already recorded for this request."""
        if self._entry.idempotency_key:
            query = select(receipts.c.result).where(receipts.c.digest == self._digest)
            if (result := connection.scalar(query)) is not None:
                self._entry.outcome = "repeated"
                raise DuplicateRequestError(result)

    def record_result(self, connection: Connection, result: int = 0) -> None:
        if self._entry.idempotency_key:
            row = {"digest": self._digest, "time": time.time(), "result": result}
            connection.execute(insert(receipts), row)


def claim_key(connection: Connection, entry: PendingAuditEntry, *arguments: object) -> None:
    """Reject a duplicate request, or record this one. Call it first in a change with no result."""
    key = IdempotencyKey(entry, *arguments)
    key.reject_duplicate(connection)
    key.record_result(connection)


def prune_expired_keys(database: Database, now: float) -> None:
    """Delete keys older than `_RETENTION_SECONDS`, once one is 10% overdue, to batch the writes."""
    with database.begin_read() as connection:
        overdue = receipts.c.time < now - 1.1 * _RETENTION_SECONDS
        if not connection.execute(select(receipts.c.time).where(overdue).limit(1)).first():
            return
    with database.begin_write() as connection:
        connection.execute(delete(receipts).where(receipts.c.time < now - _RETENTION_SECONDS))
