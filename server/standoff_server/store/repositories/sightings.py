"""The record of matched sightings."""

import math
from dataclasses import dataclass

from sqlalchemy import Connection

from standoff_server.store.db.schema import reviews
from standoff_server.store.repositories.galleries import GalleryRecord
from standoff_server.store.repositories.matches import (
    SIGHTING,
    SORT_KEYS_PER_SECOND,
    MatchQuery,
    MatchRepository,
    ReviewState,
    SightingSpan,
)
from standoff_server.store.repositories.subjects import SubjectIdentity, SubjectRepository


@dataclass(frozen=True)
class StoredSighting:
    id: int
    subject: SubjectIdentity
    camera: str
    span: SightingSpan
    rejected: bool


class SightingRepository:
    def __init__(self, matches: MatchRepository, subjects: SubjectRepository) -> None:
        self._matches, self._subjects = matches, subjects

    def list_sightings(
        self, connection: Connection, gallery: GalleryRecord, query: MatchQuery
    ) -> tuple[list[StoredSighting], int]:
        """Return one page of sightings, and the next page token (0 at the end)."""
        sort_key = reviews.c.sort_key
        statement = self._matches.select_page(connection, SIGHTING, gallery, query, sort_key)
        # A page token replaces the bound on its side, because an index scan uses only one.
        if query.since is not None and not (query.page_token and query.oldest_first):
            statement = statement.where(sort_key >= math.floor(query.since) * SORT_KEYS_PER_SECOND)
        if query.until is not None and not (query.page_token and not query.oldest_first):
            statement = statement.where(sort_key < math.ceil(query.until) * SORT_KEYS_PER_SECOND)
        since, until = query.since or 0, math.inf if query.until is None else query.until
        rows = connection.execute(statement).all()
        page = rows[: query.page_size]
        subjects_by_id = self._subjects.get_identities(connection, {row.subject_id for row in page})
        sightings = []
        for row in page:
            details = self._matches.decode_details(row)
            span = details.span or SightingSpan(row.time, row.time)
            start, _ = span.get_unix_times() or (row.time, row.time)
            # The sort key has whole seconds, and a request's times have whole microseconds.
            if since <= round(start, 6) < until and row.subject_id in subjects_by_id:
                subject, rejected = (
                    subjects_by_id[row.subject_id],
                    row.state == ReviewState.REJECTED,
                )
                sightings.append(StoredSighting(row.id, subject, details.camera, span, rejected))
        return sightings, page[-1].sort_key if len(rows) > len(page) else 0
