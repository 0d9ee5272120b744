"""Archiving of the oldest audit entries to JSON Lines files, which preserve the hash chain."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from sqlalchemy import delete, func, insert, select

from standoff_server.errors import SetupError
from standoff_server.store.atomic_files import open_temporary_file, publish_file, require_new_path
from standoff_server.store.audit import chain
from standoff_server.store.audit.chain import ChainLink
from standoff_server.store.audit.entries import AuditFields, AuditRecord, PendingAuditEntry
from standoff_server.store.audit.log import AuditLog
from standoff_server.store.db.counters import get_counter
from standoff_server.store.db.database import Database
from standoff_server.store.db.schema import audit, audit_archives, audit_runs, audit_terms

_DELETE_BATCH_SIZE = 2000  # On SQLite, each batch blocks searches.


def archive_entries(audit_log: AuditLog, archive_path: Path, before: float) -> int:
    """Move the entries older than the timestamp `before` to `archive_path`; return their count.

    The file is durable before any entry is deleted.
    """
    require_new_path(archive_path)
    database = audit_log.database
    with database.begin_snapshot() as connection:
        start = chain.get_last_archived_link(connection)
        last_sequence = get_counter(connection, "audit")
    end = start
    with open_temporary_file(archive_path.parent) as temporary_file:
        for record in chain.iterate_records(database, start.sequence, last_sequence):
            if record.fields.time >= before:
                break
            if not end.is_predecessor_of(record):
                raise SetupError(f"the audit log's chain is broken at entry {end.sequence + 1}")
            line = {"sequence": record.sequence, **record.fields._asdict(), "hash": record.hash}
            temporary_file.write(f"{json.dumps(line)}\n".encode())
            end = ChainLink(record.sequence, record.hash)
        if end != start:
            publish_file(temporary_file, archive_path)
    if end != start:
        entry = PendingAuditEntry(chain.ARCHIVE_ACTION, outcome=f"to {end}")
        audit_log.append_entry(entry).result()
        with database.begin_write("audit_index") as connection:
            if chain.get_last_archived_link(connection) != start:
                raise SetupError(f"another archive was created concurrently; delete {archive_path}")
            connection.execute(insert(audit_archives).values(**end._asdict()))
    _delete_archived_entries(database, end.sequence)  # also completes an interrupted deletion
    return end.sequence - start.sequence


def _delete_archived_entries(database: Database, last_sequence: int) -> None:
    with database.begin_read() as connection:
        first_sequence = connection.scalar(select(func.min(audit.c.sequence))) or 1
    for batch_start in range(first_sequence, last_sequence + 1, _DELETE_BATCH_SIZE):
        batch_end = min(batch_start + _DELETE_BATCH_SIZE - 1, last_sequence)
        with database.begin_write("audit_index") as connection:
            connection.execute(delete(audit).where(audit.c.sequence <= batch_end))
    with database.begin_write("audit_index") as connection:
        connection.execute(delete(audit_terms).where(audit_terms.c.run <= last_sequence))
        connection.execute(delete(audit_runs).where(audit_runs.c.last <= last_sequence))


def _read_archive(path: Path) -> Iterator[AuditRecord]:
    with path.open("rb") as lines:
        for line_number, line in enumerate(lines, 1):
            if line.isspace():
                continue
            try:
                values = json.loads(line)
                sequence, entry_hash = int(values.pop("sequence")), values.pop("hash")
                yield AuditRecord(sequence, AuditFields(**values), entry_hash)
            except ValueError, TypeError, KeyError, AttributeError:
                raise SetupError(f"line {line_number} of {path} is not an audit entry") from None


def _read_first_sequence(path: Path) -> int:
    return next((record.sequence for record in _read_archive(path)), 0)


def verify_archives(database: Database, archive_paths: Sequence[Path]) -> int:
    """Verify that `archive_paths`, in any order, form the complete chain up to the live log.

    Return the number of archived entries, or raise `SetupError`.
    """
    head = ChainLink()
    for path in sorted(archive_paths, key=_read_first_sequence):
        for record in _read_archive(path):
            if not head.is_predecessor_of(record):
                raise SetupError(f"entry {head.sequence + 1} is missing or altered, at {path}")
            head = ChainLink(record.sequence, record.hash)
    with database.begin_read() as connection:
        end = chain.get_last_archived_link(connection)
    if head.sequence < end.sequence:
        raise SetupError(f"entries {head.sequence + 1} to {end.sequence} are in none of the files")
    if head != end:
        raise SetupError(
            f"the files are not this log's archives: they end at link '{head}', expected '{end}'"
        )
    return head.sequence
