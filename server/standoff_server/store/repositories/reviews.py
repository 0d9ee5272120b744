"""Matches retained for human review."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import Connection, Row, case, func, select

from standoff_server.errors import ResourceNotFoundError
from standoff_server.store.db import schema, slots
from standoff_server.store.db.schema import reviews
from standoff_server.store.db.vault import Vault
from standoff_server.store.repositories.galleries import GalleryRecord
from standoff_server.store.repositories.matches import (
    MATCHES_WITH_DETAILS,
    REVIEW,
    SORT_KEYS_PER_SECOND,
    MatchDetails,
    MatchQuery,
    MatchRepository,
    ReviewState,
)
from standoff_server.store.repositories.subjects import SubjectRecord, SubjectRepository

_MAX_ID = 2**63 - 1  # Database integers are signed, but request ids are unsigned.
_MATCH_TIME = case(
    (reviews.c.recording, reviews.c.sort_key // SORT_KEYS_PER_SECOND), else_=reviews.c.time
)


@dataclass(frozen=True)
class ReviewRecord:
    id: int
    gallery_name: str
    subject: SubjectRecord
    state: ReviewState
    time: float  # in a dated recording, when it was recorded; otherwise when it was searched
    expires_at: float
    details: MatchDetails


@dataclass
class CameraReviewCounts:
    camera: str
    by_state: dict[ReviewState, int]
    last_match_at: float


class ReviewRepository:
    def __init__(self, vault: Vault, matches: MatchRepository, subjects: SubjectRepository) -> None:
        self._vault, self._matches, self._subjects = vault, matches, subjects

    def _parse_rows(
        self, connection: Connection, galleries: Sequence[GalleryRecord], rows: Sequence[Row[Any]]
    ) -> list[ReviewRecord]:
        galleries_by_id = {gallery.id: gallery for gallery in galleries}
        subject_ids = list({row.subject_id for row in rows})
        subjects_by_id = {
            subject.id: subject
            for subject in self._subjects.get_subjects_by_id(connection, subject_ids)
        }
        records = []
        for row in rows:
            if subject := subjects_by_id.get(row.subject_id):
                gallery, details = (
                    galleries_by_id[row.gallery_id],
                    self._matches.decode_details(row),
                )
                recorded_times = row.recording and details.span and details.span.get_unix_times()
                records.append(
                    ReviewRecord(
                        row.id,
                        gallery.name,
                        subject,
                        ReviewState(row.state),
                        recorded_times[0] if recorded_times else row.time,
                        min(row.expires_at, row.time + gallery.review_seconds),
                        details,
                    )
                )
        return records

    def get_review(
        self, connection: Connection, gallery: GalleryRecord, review_id: int
    ) -> ReviewRecord:
        """Return the unexpired review `review_id`, or raise `ResourceNotFoundError`."""
        query = REVIEW.select_unexpired(gallery).where(reviews.c.id == min(review_id, _MAX_ID))
        if records := self._parse_rows(connection, [gallery], connection.execute(query).all()):
            return records[0]
        message = f"gallery {gallery.name!r} has no review {review_id}; it may have expired"
        raise ResourceNotFoundError(message, "REVIEW_NOT_FOUND")

    def get_picture(self, connection: Connection, review: ReviewRecord) -> bytes:
        """Return the probe's crop, or empty bytes if it has been erased."""
        is_picture = schema.slots.c.id == reviews.c.picture_id
        query = select(schema.slots).where(is_picture, reviews.c.id == review.id)
        row = connection.execute(query).first()
        return slots.decode_slot(self._vault, row.id, row.data) if row else b""

    def list_reviews(
        self,
        connection: Connection,
        galleries: Sequence[GalleryRecord],
        query: MatchQuery,
        state: ReviewState | None,
    ) -> tuple[list[ReviewRecord], int]:
        """Return one page of the reviews of `galleries`, and the next page token (0 at the end)."""
        conditions = [reviews.c.state == state.value] if state else []
        if query.since is not None:
            conditions.append(query.since <= _MATCH_TIME)
        if query.until is not None:
            conditions.append(query.until > _MATCH_TIME)
        rows: list[Row[Any]] = []
        for gallery in galleries:
            statement = self._matches.select_page(connection, REVIEW, gallery, query, reviews.c.id)
            rows += connection.execute(statement.where(*conditions))
            rows.sort(key=lambda row: row.id, reverse=not query.oldest_first)
            del rows[query.page_size + 1 :]
        page = rows[: query.page_size]
        next_page_token = page[-1].id if len(rows) > len(page) else 0
        return self._parse_rows(connection, galleries, page), next_page_token

    def record_decision(
        self,
        connection: Connection,
        review: ReviewRecord,
        state: ReviewState,
        reviewer: str,
        note: str,
    ) -> ReviewRecord:
        """Store the decision and return the updated review. A rejection erases the picture."""
        details = replace(review.details, reviewer=reviewer, note=note, decided_at=time.time())
        row = connection.execute(MATCHES_WITH_DETAILS.where(reviews.c.id == review.id)).one()
        picture = {"picture_id": None} if state is ReviewState.REJECTED else {}
        self._matches.update_matches(connection, [(row, details)], state=state.value, **picture)
        return replace(review, state=state, details=details)

    def count_reviews_by_camera(
        self, connection: Connection, gallery: GalleryRecord
    ) -> list[CameraReviewCounts]:
        """Return each camera's review counts by state, ordered by camera name."""
        groups = (
            select(
                func.count().label("review_count"),
                func.max(reviews.c.time).label("last_time"),
                func.max(reviews.c.id).label("last_id"),
            )
            .where(REVIEW.build_filter(gallery, time.time()))
            .group_by(reviews.c.state, reviews.c.camera)
            .subquery()
        )
        # The camera name is stored only in the details, so read those of each group's last review.
        query = MATCHES_WITH_DETAILS.add_columns(groups).join(
            groups, groups.c.last_id == reviews.c.id
        )
        counts_by_camera: dict[str, CameraReviewCounts] = {}
        for row in connection.execute(query):
            camera = self._matches.decode_details(row).camera
            counts = counts_by_camera.setdefault(
                camera, CameraReviewCounts(camera, dict.fromkeys(ReviewState, 0), 0)
            )
            counts.by_state[ReviewState(row.state)] = row.review_count
            counts.last_match_at = max(counts.last_match_at, row.last_time)
        return [counts_by_camera[camera] for camera in sorted(counts_by_camera)]
