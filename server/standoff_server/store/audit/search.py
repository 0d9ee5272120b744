"""Paginated queries over the audit log, using its index."""

from collections.abc import Collection, Generator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice

from sqlalchemy import ColumnElement, Connection, or_

from standoff_models.errors import InputError
from standoff_server.store.audit import index
from standoff_server.store.audit.entries import AuditRecord, sanitize_text
from standoff_server.store.audit.rows import stream_records
from standoff_server.store.db.schema import audit, audit_runs
from standoff_server.store.db.text_folding import fold_text

MAX_PAGE_SIZE = 1000
_MAX_FILTER_VALUES = 5000
_MAX_PAGE_PSEUDONYM_BYTES = 500_000  # about 20,000 subjects; the entry that reaches it ends a page


@dataclass(frozen=True)
class AuditQuery:
    """Filters and pagination for the audit log. An empty filter matches every entry."""

    gallery: str = ""
    key: str = ""
    action: str = ""
    outcome: str = ""
    camera: str = ""
    partial_match: bool = False  # Match those fields, except `gallery`, as folded substrings.
    pseudonyms: Collection[str] = ()  # An entry must involve at least one.
    first_sequence: int = 0
    end_sequence: int | None = None  # exclusive
    since: float | None = None
    until: float | None = None  # exclusive
    after: int = 0  # the previous page's token
    newest_first: bool = False
    size: int = MAX_PAGE_SIZE


def _resolve_filters(connection: Connection, query: AuditQuery) -> dict[str, list[str]]:
    """Return the accepted values of each indexed field that `query` filters."""
    filters = {}
    for name in index.INDEXED_FIELDS:
        if not (text := sanitize_text(getattr(query, name))):
            continue
        filters[name] = [text]
        if query.partial_match and name != "gallery":
            substring, values = fold_text(text).strip(), index.list_field_values(connection, name)
            filters[name] = [value for value in values if substring in fold_text(value)]
            if len(filters[name]) > _MAX_FILTER_VALUES:
                raise InputError(
                    f"{name} must match at most {_MAX_FILTER_VALUES:,} values, "
                    f"got {len(filters[name]):,}; enter more of it"
                )
    return filters


def _build_range_conditions(
    query: AuditQuery,
) -> tuple[list[ColumnElement[bool]], list[ColumnElement[bool]]]:
    """Return the time and sequence bounds of `query` as conditions on entries and on runs."""
    pairs = []
    if query.since is not None:
        pairs.append((audit.c.time >= query.since, audit_runs.c.latest >= query.since))
    if query.until is not None:
        pairs.append((audit.c.time < query.until, audit_runs.c.earliest < query.until))
    after, before = query.first_sequence - 1, query.end_sequence
    if query.after and query.newest_first:
        before = min(query.after, before or query.after)
    elif query.after:
        after = max(query.after, after)
    if before:
        pairs.append((audit.c.sequence < before, audit_runs.c.first < before))
    if after > 0:
        pairs.append((audit.c.sequence > after, audit_runs.c.last > after))
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def _find_records(connection: Connection, query: AuditQuery) -> Generator[AuditRecord]:
    """Yield the matching records in order, from the index and a scan of the unindexed tail."""
    entry_conditions, run_conditions = _build_range_conditions(query)
    filters = _resolve_filters(connection, query)
    last_indexed = index.get_last_indexed_sequence(connection)

    def read_records(*conditions: ColumnElement[bool]) -> Generator[AuditRecord]:
        return stream_records(
            connection,
            *entry_conditions,
            *conditions,
            limit=query.size,
            newest_first=query.newest_first,
        )

    tail_conditions = [
        audit.c.sequence > last_indexed,
        *(audit.c[name].in_(values) for name, values in filters.items()),
    ]
    if query.pseudonyms:
        tail_conditions.append(or_(*map(audit.c.pseudonyms.contains, query.pseudonyms)))
    if query.newest_first:
        yield from read_records(*tail_conditions)
    run_conditions.append(audit_runs.c.last <= last_indexed)
    sequences = chain.from_iterable(
        index.find_matching_sequences(
            connection, filters, query.pseudonyms, run_conditions, query.newest_first
        )
    )
    while chunk := list(islice(sequences, query.size)):
        yield from read_records(audit.c.sequence.in_(chunk))
    if not query.newest_first:
        yield from read_records(*tail_conditions)


def read_page(connection: Connection, query: AuditQuery) -> tuple[list[AuditRecord], int]:
    """Return one page of matching records, and the next page token (0 at the end)."""
    page, page_bytes = [], 0
    with closing(_find_records(connection, query)) as records:
        for record in records:
            page.append(record)
            page_bytes += len(record.fields.people)
            if len(page) == query.size or page_bytes >= _MAX_PAGE_PSEUDONYM_BYTES:
                return page, record.sequence
    return page, 0
