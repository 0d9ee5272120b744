"""The audit log's inverted index. SQL indexes would cost every search a dozen more page writes.

The log is indexed in the background, in runs of consecutive entries. A run is identified by its
last sequence number. For each term, such as "camera=gate", a run has a bitmap in which bit N
represents the entry with sequence number `last - N`, so filters combine by bitwise AND. Subjects
are too numerous for a term each, so a run buckets them by the first two digits of the pseudonym.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing

from sqlalchemy import ColumnElement, Connection, func, select

from standoff_server.store.audit.entries import AuditRecord
from standoff_server.store.audit.rows import stream_records
from standoff_server.store.db.bulk import insert_rows, split_into_chunks
from standoff_server.store.db.counters import get_counter
from standoff_server.store.db.database import Database
from standoff_server.store.db.schema import audit, audit_runs, audit_terms

INDEXED_FIELDS = ("gallery", "key", "action", "outcome", "camera")
# A run ends at either limit. Queries scan the entries after the last run.
MAX_RUN_ENTRIES = 2048
_MAX_RUN_PSEUDONYM_BYTES = 1_000_000
_RUN_BATCH_SIZE = 32


def _get_pseudonym_term(pseudonym: str) -> str:
    return f"people={pseudonym[:2]}"


def get_last_indexed_sequence(connection: Connection) -> int:
    return connection.scalar(select(func.max(audit_runs.c.last))) or 0


def _read_next_run(connection: Connection) -> list[AuditRecord]:
    """Return the records of the next run, or an empty list if too few entries are unindexed."""
    last_indexed = get_last_indexed_sequence(connection)
    is_unindexed = audit.c.sequence > last_indexed
    if get_counter(connection, "audit") - last_indexed < MAX_RUN_ENTRIES:
        size_query = select(func.sum(func.length(audit.c.pseudonyms))).where(is_unindexed)
        if (connection.scalar(size_query) or 0) < _MAX_RUN_PSEUDONYM_BYTES:
            return []
    run: list[AuditRecord] = []
    run_bytes = 0
    with closing(stream_records(connection, is_unindexed, limit=MAX_RUN_ENTRIES)) as records:
        for record in records:
            follows_gap = bool(run) and record.sequence != run[-1].sequence + 1
            if run_bytes >= _MAX_RUN_PSEUDONYM_BYTES or follows_gap:
                break
            run.append(record)
            run_bytes += len(record.fields.people)
    return run


def _build_postings(run: list[AuditRecord]) -> dict[str, bytes]:
    """Return each term's bitmap, and each pseudonym bucket's "PSEUDONYM:OFFSET" list."""
    bitmaps: dict[str, int] = defaultdict(int)
    buckets: dict[str, list[str]] = defaultdict(list)
    for offset, record in enumerate(reversed(run)):
        for name in INDEXED_FIELDS:
            if value := getattr(record.fields, name):
                bitmaps[f"{name}={value}"] |= 1 << offset
        for token in record.fields.people.split():
            pseudonym = token.rpartition(":")[2]
            buckets[_get_pseudonym_term(pseudonym)].append(f"{pseudonym}:{offset}")
    postings = {term: bits.to_bytes((bits.bit_length() + 7) // 8) for term, bits in bitmaps.items()}
    return postings | {term: " ".join(tokens).encode() for term, tokens in buckets.items()}


def index_next_run(database: Database) -> bool:
    """Index one run. Return False if there are too few unindexed entries for one."""
    with database.begin_read() as connection:
        if not (run := _read_next_run(connection)):
            return False
    first, last = run[0].sequence, run[-1].sequence
    timestamps = [record.fields.time for record in run]
    rows = [(term, last, data) for term, data in _build_postings(run).items()]
    with database.begin_write("audit_index") as connection:
        if get_last_indexed_sequence(connection) < first:  # Another replica may have indexed it.
            insert_rows(connection, audit_runs, [(last, first, min(timestamps), max(timestamps))])
            insert_rows(connection, audit_terms, rows)
    return True


def list_field_values(connection: Connection, name: str) -> set[str]:
    """Return the distinct values of an indexed field, in the whole log."""
    # A loose index scan, which visits each distinct term once.
    term = audit_terms.c.term
    terms = select(func.min(term).label("term")).cte("terms", recursive=True)
    next_term = select(func.min(term)).where(term > terms.c.term).scalar_subquery()
    terms = terms.union_all(select(next_term).where(terms.c.term.is_not(None)))
    is_unindexed = audit.c.sequence > get_last_indexed_sequence(connection)
    indexed_terms = connection.scalars(select(terms).where(terms.c.term.startswith(f"{name}=")))
    values = {indexed_term.partition("=")[2] for indexed_term in indexed_terms}
    values.update(connection.scalars(select(audit.c[name]).where(is_unindexed).distinct()))
    return set(filter(None, values))


def _read_postings(
    connection: Connection, terms: Collection[str], run_ids: Sequence[int]
) -> dict[int, list[bytes]]:
    """Return the postings of `terms`, by run."""
    postings = defaultdict(list)
    query = select(audit_terms.c.run, audit_terms.c.data).where(
        audit_terms.c.term.in_(terms), audit_terms.c.run.between(min(run_ids), max(run_ids))
    )
    for run_id, data in connection.execute(query):
        postings[run_id].append(data)
    return postings


def _list_set_bits(bits: int) -> list[int]:
    return [match.start() for match in re.finditer("1", f"{bits:b}"[::-1])]


def find_matching_sequences(
    connection: Connection,
    filters: Mapping[str, Collection[str]],
    pseudonyms: Collection[str],
    run_conditions: list[ColumnElement[bool]],
    newest_first: bool,
) -> Iterator[list[int]]:
    """Yield, for each run, the sorted sequence numbers of the matching entries.

    An entry must have one of the values of each filter, and one of `pseudonyms` if there are any.
    """
    query = select(audit_runs.c.last, audit_runs.c.first).where(*run_conditions)
    first_sequences = {row.last: row.first for row in connection.execute(query)}
    offset_pattern = re.compile(rf"(?:{'|'.join(map(re.escape, pseudonyms))}):(\d+)".encode())
    pseudonym_terms = set(map(_get_pseudonym_term, pseudonyms))
    sorted_run_ids = sorted(first_sequences, reverse=newest_first)
    for run_ids in split_into_chunks(sorted_run_ids, _RUN_BATCH_SIZE):
        filter_bitmaps = [
            _read_postings(connection, [f"{name}={value}" for value in values], run_ids)
            for name, values in filters.items()
        ]
        buckets = _read_postings(connection, pseudonym_terms, run_ids) if pseudonyms else {}
        for run_id in run_ids:
            bits = (1 << (run_id - first_sequences[run_id] + 1)) - 1
            for bitmaps in filter_bitmaps:  # An entry has one value, so the bitmaps are disjoint.
                bits &= sum(map(int.from_bytes, bitmaps.get(run_id, ())))
            if pseudonyms and bits:
                offsets = set(offset_pattern.findall(b" ".join(buckets.get(run_id, ()))))
                bits &= sum(1 << int(offset) for offset in offsets)
            yield sorted((run_id - offset for offset in _list_set_bits(bits)), reverse=newest_first)
