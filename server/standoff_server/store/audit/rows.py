"""Ordered, streaming reads of the audit table with bounded memory."""

from collections.abc import Generator

from sqlalchemy import ColumnElement, Connection, select

from standoff_server.store.audit.entries import AuditFields, AuditRecord
from standoff_server.store.db.schema import audit

# The sequence number, then the columns of `AuditFields` in order, then the hash.
RECORD_COLUMNS = (
    *("sequence", "time", "key", "action", "gallery", "purpose", "outcome", "pseudonyms"),
    *("request_id", "camera", "calls", "detail", "hash"),
)
_FETCH_SIZE = 32  # One entry can list 100,000 subjects.
_RECORDS = select(*(audit.c[name] for name in RECORD_COLUMNS))


def stream_records(
    connection: Connection, *conditions: ColumnElement[bool], limit: int, newest_first: bool = False
) -> Generator[AuditRecord]:
    """Yield up to `limit` records that match `conditions`. Close the generator to stop early."""
    order = audit.c.sequence.desc() if newest_first else audit.c.sequence
    query = _RECORDS.where(*conditions).order_by(order).limit(limit)
    with connection.execute(query.execution_options(yield_per=_FETCH_SIZE)) as rows:
        for row in rows:
            yield AuditRecord(row[0], AuditFields._make(row[1:-1]), row[-1])
