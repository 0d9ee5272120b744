"""Substring search over subject ids and metadata.

Both are stored only in the vault, possibly encrypted, and a text index would be a second copy to
erase. A search therefore scans the gallery's records.
"""

import json
import time
from collections.abc import Iterator
from typing import Any

from sqlalchemy import ColumnElement, Connection, bindparam, select

from standoff_server.store.db import schema
from standoff_server.store.db.schema import subjects
from standoff_server.store.db.text_folding import fold_text
from standoff_server.store.db.vault import Vault
from standoff_server.store.repositories.galleries import GalleryRecord

_BATCH_SIZE = 1000  # 64 MiB at the maximum metadata size
_TIME_LIMIT_SECONDS = 1.0  # A search then returns a partial page, so it cannot monopolize a thread.
_RECORD_BATCH = (
    select(subjects.c.id, subjects.c.record_id, schema.vault.c.data)
    .join(schema.vault, schema.vault.c.id == subjects.c.record_id)
    .where(subjects.c.gallery_id == bindparam("gallery_id"), subjects.c.id >= bindparam("start_id"))
    .order_by(subjects.c.id)
    .limit(_BATCH_SIZE)
)


def _iterate_string_values(metadata: Any) -> Iterator[str]:
    stack = [metadata]
    while stack:
        value = stack.pop()
        if isinstance(value, dict):
            stack += value.values()
        elif isinstance(value, list):
            stack += value
        elif isinstance(value, str):
            yield value


def _may_contain_term(records: bytes, term: str) -> bool:
    """Prefilter `records` without parsing them. A JSON escape could encode any character."""
    return b"\\" in records or term in fold_text(records.decode())


def _matches_all_terms(record: bytes, terms: list[str]) -> bool:
    """Return whether each term occurs in the subject's name or metadata values.

    Keys are ignored: a search for "Nam" must not match every record with a "name" key.
    """
    name, _, metadata = record.decode().partition("\n")
    values = _iterate_string_values(json.loads(metadata or "{}", parse_int=str, parse_float=str))
    text = fold_text("\n".join((name, *values)))
    return all(term in text for term in terms)


def _scan_batches(
    connection: Connection,
    vault: Vault,
    gallery: GalleryRecord,
    query: str,
    start_id: int,
    *conditions: ColumnElement[bool],
    names_only: bool = False,
) -> Iterator[tuple[list[int], int]]:
    """Yield each batch's matching ids, and the next batch's `start_id` (0 at the end)."""
    terms = fold_text(query).split()
    longest_term = max(terms, key=len, default="")
    statement = _RECORD_BATCH.where(*conditions)
    while True:
        rows = connection.execute(statement, {"gallery_id": gallery.id, "start_id": start_id}).all()
        records = [vault.decrypt_value(record_id, data) for _, record_id, data in rows]
        if names_only:
            records = [record.partition(b"\n")[0] for record in records]
        matching_ids = []
        if _may_contain_term(b"\n".join(records), longest_term):  # This skips most batches.
            matching_ids = [
                row.id
                for row, record in zip(rows, records, strict=True)
                if _may_contain_term(record, longest_term) and _matches_all_terms(record, terms)
            ]
        start_id = rows[-1].id + 1 if len(rows) == _BATCH_SIZE else 0
        yield matching_ids, start_id
        if not start_id:
            return


def search_subjects(
    connection: Connection,
    vault: Vault,
    gallery: GalleryRecord,
    query: str,
    start_id: int,
    limit: int,
) -> tuple[list[int], int]:
    """Return up to `limit` matching ids >= `start_id`, and the next `start_id` (0 at the end)."""
    matching_ids: list[int] = []
    deadline = time.monotonic() + _TIME_LIMIT_SECONDS
    for batch_ids, next_start_id in _scan_batches(connection, vault, gallery, query, start_id):
        matching_ids += batch_ids
        if len(matching_ids) > limit:
            return matching_ids[:limit], matching_ids[limit]
        if time.monotonic() > deadline:
            return matching_ids, next_start_id
    return matching_ids, 0


def list_matching_ids(
    connection: Connection,
    vault: Vault,
    gallery: GalleryRecord,
    query: str,
    *conditions: ColumnElement[bool],
    names_only: bool = False,
) -> list[int]:
    """Return the ids of all subjects that satisfy `conditions` and match `query`."""
    batches = _scan_batches(
        connection, vault, gallery, query, 0, *conditions, names_only=names_only
    )
    return [subject_id for batch_ids, _ in batches for subject_id in batch_ids]
