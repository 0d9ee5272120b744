"""Verification of the audit log's hash chain and its anchor.

On SQLite the log is a separate file, and a hash chain alone cannot reveal removal or truncation.
The main database therefore stores a recent link of the chain, called the anchor.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import Connection, select

from standoff_server.store.audit.entries import AuditRecord
from standoff_server.store.audit.rows import stream_records
from standoff_server.store.db import metadata
from standoff_server.store.db.counters import get_counter, set_counter
from standoff_server.store.db.database import Database
from standoff_server.store.db.lookups import QueryExecutor
from standoff_server.store.db.schema import audit, audit_archives

ARCHIVE_ACTION = "ArchiveAudit"
_MAX_PAGE_ENTRIES, _MAX_PAGE_BYTES = 2000, 10_000_000


class ChainLink(NamedTuple):
    """An entry's sequence number and hash. The default link precedes the first entry."""

    sequence: int = 0
    hash: str = ""

    def __str__(self) -> str:
        return f"{self.sequence} {self.hash}"

    def is_predecessor_of(self, record: AuditRecord) -> bool:
        """Return whether `record` has the next sequence number and a hash chained to this one."""
        is_next = record.sequence == self.sequence + 1
        return is_next and record.fields.compute_hash(self.hash, record.sequence) == record.hash


@dataclass(frozen=True)
class ChainVerification:
    """The result of verifying the chain, with the fields of `VerifyAuditResponse`."""

    entries: int
    head: str
    broken_at: int
    archived: int


BROKEN_AT_START = ChainVerification(entries=0, head="", broken_at=1, archived=0)


def get_last_archived_link(connection: Connection) -> ChainLink:
    query = select(audit_archives).order_by(audit_archives.c.sequence.desc()).limit(1)
    return ChainLink(*connection.execute(query).first() or ())


def _get_link(connection: Connection, sequence: int) -> ChainLink:
    entry_hash = connection.scalar(select(audit.c.hash).where(audit.c.sequence == sequence))
    return ChainLink(sequence, entry_hash or "")


def get_anchor(executor: QueryExecutor) -> ChainLink:
    stored_anchor = metadata.get_value(executor, metadata.AUDIT_ANCHOR).decode()
    sequence, _, entry_hash = stored_anchor.partition(" ")
    return ChainLink(int(sequence or 0), entry_hash)


def find_newer_anchor(database: Database, anchor: ChainLink) -> ChainLink | None:
    """Return the log's head if it is newer than `anchor`.

    Return None if the log no longer contains `anchor`, which must remain as evidence of the loss.
    """
    with database.begin_snapshot() as connection:
        is_archived = anchor.sequence <= get_last_archived_link(connection).sequence
        if not (is_archived or _get_link(connection, anchor.sequence) == anchor):
            return None
        head = _get_link(connection, get_counter(connection, "audit"))
    return head if head.hash and head.sequence > anchor.sequence else None


def skip_lost_sequences(database: Database, known_sequence: int) -> None:
    """Advance the sequence counter to `known_sequence`, so lost entries leave a permanent gap."""
    with database.begin_read() as connection:
        if get_counter(connection, "audit") >= known_sequence:
            return
    with database.begin_write("audit") as connection:
        set_counter(connection, "audit", max(known_sequence, get_counter(connection, "audit")))


def iterate_records(database: Database, after: int, until: int) -> Iterator[AuditRecord]:
    """Yield the records with `after < sequence <= until`, holding no connection between pages."""
    while True:
        page, page_bytes = [], 0
        in_range = audit.c.sequence.between(after + 1, until)
        with (
            database.begin_read() as connection,
            closing(stream_records(connection, in_range, limit=_MAX_PAGE_ENTRIES)) as records,
        ):
            for record in records:
                page.append(record)
                page_bytes += len(record.fields.people)
                if page_bytes > _MAX_PAGE_BYTES:
                    break
        if not page:
            return
        yield from page
        after = page[-1].sequence


def verify_chain(database: Database, anchor: ChainLink) -> ChainVerification:
    """Verify the hashes from the last archive to the head, and that the chain contains `anchor`."""
    with database.begin_snapshot() as connection:
        start, last_sequence = get_last_archived_link(connection), get_counter(connection, "audit")
    # An archive is trusted only if the chain records it. Otherwise anyone could delete a prefix.
    head, is_start_trusted = start, not start.sequence
    for record in iterate_records(database, start.sequence, last_sequence):
        contradicts_anchor = record.sequence == anchor.sequence and record.hash != anchor.hash
        if contradicts_anchor or not head.is_predecessor_of(record):
            break
        head = ChainLink(record.sequence, record.hash)
        if record.fields.action == ARCHIVE_ACTION and record.fields.outcome == f"to {start}":
            is_start_trusted = True
    if head.sequence < max(last_sequence, anchor.sequence):
        with database.begin_read() as connection:
            archived_concurrently = get_last_archived_link(connection) != start
        if archived_concurrently:
            return verify_chain(database, anchor)
        return ChainVerification(head.sequence, head.hash, head.sequence + 1, start.sequence)
    if not is_start_trusted:
        return BROKEN_AT_START
    return ChainVerification(head.sequence, head.hash, 0, start.sequence)
