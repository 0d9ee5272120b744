"""Generations of a gallery name, which separate a deleted gallery from its successor.

A generation starts at a successful CreateGallery entry, whose sequence number identifies it, and
lasts until the next one for that name. If that entry is archived, the generation is 1.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from heapq import merge

from standoff_server.store.audit.entries import AuditRecord
from standoff_server.store.audit.log import AuditLog
from standoff_server.store.audit.search import AuditQuery

_CREATION_ACTION = "CreateGallery"


@dataclass
class GalleryGeneration:
    name: str
    first_sequence: int = 1
    created_at: float | None = None
    deleted: bool = True
    deleted_at: float | None = None


def _iterate_successes(
    audit_log: AuditLog, action: str, gallery: str = ""
) -> Iterator[AuditRecord]:
    query = AuditQuery(gallery=gallery, action=action, outcome="ok")
    while True:
        records, page_token = audit_log.query_page(query)
        yield from records
        if not page_token:
            return
        query = replace(query, after=page_token)


def list_generations(audit_log: AuditLog, live_names: Collection[str]) -> list[GalleryGeneration]:
    """Return every generation, sorted by name and then oldest first."""
    generations: dict[str, list[GalleryGeneration]] = {}
    actions = _CREATION_ACTION, "DeleteGallery"
    for record in merge(
        *(_iterate_successes(audit_log, action) for action in actions),
        key=lambda record: record.sequence,
    ):
        name, timestamp = record.fields.gallery, record.fields.time
        if record.fields.action == _CREATION_ACTION:
            generation = GalleryGeneration(name, record.sequence, timestamp)
            generations.setdefault(name, []).append(generation)
        else:
            generation = generations.setdefault(name, [GalleryGeneration(name)])[-1]
            generation.deleted_at = generation.deleted_at or timestamp
    for name in live_names:
        latest = generations.setdefault(name, [GalleryGeneration(name)])[-1]
        latest.deleted, latest.deleted_at = False, None
    return [generation for name in sorted(generations) for generation in generations[name]]


def find_sequence_range(
    audit_log: AuditLog, gallery: str, generation: int | None
) -> tuple[int, int | None]:
    """Return the first sequence number of `generation`, and that of the next one if there is one.

    A `generation` of None selects the latest.
    """
    starts = [
        record.sequence for record in _iterate_successes(audit_log, _CREATION_ACTION, gallery)
    ]
    first_sequence = generation or max(starts, default=1)
    return first_sequence, next((start for start in starts if start > first_sequence), None)
