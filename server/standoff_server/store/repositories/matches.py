"""Retained matches. One row serves as a review, as a sighting, or as both.

Each use has its own retention period. Queries exclude an expired use immediately, and
`erase_expired_matches` erases its data later. The picture and the details are stored in slots.
"""

import json
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Self

from sqlalchemy import (
    BigInteger,
    Column,
    ColumnElement,
    Connection,
    Double,
    LargeBinary,
    Row,
    Select,
    bindparam,
    delete,
    exists,
    func,
    literal_column,
    select,
    union,
    update,
)

from standoff_server.store.db import slots
from standoff_server.store.db.bulk import insert_rows
from standoff_server.store.db.counters import advance_counter
from standoff_server.store.db.lookups import QueryExecutor
from standoff_server.store.db.schema import galleries, reviews, subjects
from standoff_server.store.db.schema import slots as slot_table
from standoff_server.store.db.vault import Vault
from standoff_server.store.repositories import subject_search
from standoff_server.store.repositories.galleries import GalleryRecord, build_unexpired_filter

SORT_KEYS_PER_SECOND = 2**20
_MAX_TIME = 253_402_300_799  # the end of the year 9999
_ERASURE_BATCH_SIZE = 5000  # blocks other writers for well under a second
_MAX_SUBJECT_INDEX_LOOKUPS = 50  # With more subjects, an ordered scan fills a page sooner.
_UPDATE_MATCH = update(reviews).where(reviews.c.id == bindparam("match_id"))
MATCHES_WITH_DETAILS = select(reviews, slot_table.c.data).join(
    slot_table, slot_table.c.id == reviews.c.record_id
)


class ReviewState(StrEnum):
    WAITING = "waiting"
    CONFIRMED = "confirmed"
    REJECTED = "rejected"


@dataclass(frozen=True)
class SightingSpan:
    """When a subject was in view: Unix times, or offsets in seconds if `recording` is set."""

    start: float
    end: float
    recording: bool = False
    recorded_at: float | None = None  # the Unix time of offset 0

    def get_unix_times(self) -> tuple[float, float] | None:
        """Return the start and end, or None if they are unknown or are not valid dates."""
        origin = self.recorded_at if self.recording else 0
        if origin is None:
            return None
        start, end = origin + self.start, origin + self.end
        return (start, end) if 0 <= start <= end <= _MAX_TIME else None


@dataclass(frozen=True)
class MatchDetails:
    """The fields of a match that are stored as JSON, under these names.

    Those after `span` are erased when the review expires.
    """

    camera: str
    span: SightingSpan | None = None  # None for a single call, which has only the row's time
    modality: str = ""
    photo_id: int = 0
    score: float = 0
    false_match_probability: float = 0
    extrapolated: bool = False
    reviewer: str = ""
    note: str = ""
    decided_at: float | None = None

    def to_bytes(self) -> bytes:
        fields = vars(self) | {"span": self.span and list(vars(self.span).values())}
        nonempty = {name: value for name, value in fields.items() if value or name == "camera"}
        return json.dumps(nonempty, ensure_ascii=False, separators=(",", ":")).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        fields = json.loads(data.decode())
        if "span" in fields:
            fields["span"] = SightingSpan(*fields["span"])
        return cls(**fields)

    def drop_review_fields(self) -> MatchDetails:
        return MatchDetails(self.camera, self.span)


@dataclass(frozen=True)
class NewMatch:
    subject_id: int
    picture: bytes  # empty if the match is not to be reviewed
    details: MatchDetails


@dataclass(frozen=True)
class MatchQuery:
    """Filters and pagination for reviews and sightings. An empty filter matches every row."""

    subject: str = ""
    subject_query: str = ""  # words in the subject's name or metadata
    camera: str = ""
    since: float | None = None
    until: float | None = None  # exclusive
    oldest_first: bool = False
    page_token: int = 0
    page_size: int = 100


@dataclass(frozen=True, eq=False)
class Retention:
    """One use of a match. If the gallery's setting is reduced, it ends before its expiry time."""

    expiry_column: Column[float]  # 0 in the rows that do not have this use
    setting_name: str

    @property
    def predicate(self) -> ColumnElement[bool]:
        """The condition of this use's partial indexes, which need a literal."""
        return self.expiry_column > literal_column("0")

    def build_filter(
        self, gallery: GalleryRecord, now: float, *, use_gallery_index: bool = True
    ) -> ColumnElement[bool]:
        """Return a condition for the rows within the gallery's current retention period."""
        is_recent: ColumnElement[bool] = reviews.c.time > now - getattr(gallery, self.setting_name)
        # Adding zero stops the planner from using a column's indexes.
        gallery_id = reviews.c.gallery_id if use_gallery_index else reviews.c.gallery_id + 0
        return (gallery_id == gallery.id) & self.predicate & is_recent

    def select_unexpired(
        self, gallery: GalleryRecord, *, use_gallery_index: bool = True
    ) -> Select[Any]:
        """Select the visible rows of `gallery`, with their details."""
        now = time.time()
        return MATCHES_WITH_DETAILS.join(subjects, subjects.c.id == reviews.c.subject_id).where(
            self.build_filter(gallery, now, use_gallery_index=use_gallery_index),
            self.expiry_column + 0 > now,
            build_unexpired_filter(subjects, now),
        )


REVIEW = Retention(reviews.c.expires_at, "review_seconds")
SIGHTING = Retention(reviews.c.sighting_expires_at, "sighting_seconds")


def _select_due_galleries(retention: Retention) -> Select[Any]:
    oldest_time = (
        select(reviews.c.time)
        .where(reviews.c.gallery_id == galleries.c.id, retention.predicate)
        .order_by(reviews.c.id)
        .limit(1)
        .scalar_subquery()
    )
    now, seconds = bindparam("now", type_=Double), galleries.c[retention.setting_name]
    expired = select(reviews.c.gallery_id).where(
        retention.predicate, retention.expiry_column <= now
    )
    return select(galleries.c.name).where(
        (oldest_time + seconds <= now) | galleries.c.id.in_(expired.limit(_ERASURE_BATCH_SIZE)),
        galleries.c.deleted_by.is_(None),
    )


_DUE_GALLERIES = {retention: _select_due_galleries(retention) for retention in (REVIEW, SIGHTING)}


def list_due_galleries(executor: QueryExecutor, retention: Retention, now: float) -> list[str]:
    """Return the names of the galleries that have rows whose `retention` has expired."""
    return [name for (name,) in executor.execute(_DUE_GALLERIES[retention], {"now": now})]


def erase_matches(connection: Connection, condition: ColumnElement[bool]) -> None:
    """Delete the rows that match `condition`, and erase their pictures and details."""
    statement = delete(reviews).where(condition)
    rows = connection.execute(statement.returning(reviews.c.record_id, reviews.c.picture_id))
    slots.erase_slots(connection, [slot_id for row in rows for slot_id in row if slot_id])


def _compute_sort_key(match_id: int, span: SightingSpan | None, stored_at: float) -> int:
    """Return a key that orders rows by start. The exact start is only in the erasable details."""
    start, _ = (span and span.get_unix_times()) or (stored_at, stored_at)
    return math.floor(start) * SORT_KEYS_PER_SECOND + match_id % SORT_KEYS_PER_SECOND


class MatchRepository:
    def __init__(self, vault: Vault) -> None:
        self._vault = vault

    def _hash_camera_name(self, gallery: GalleryRecord, camera: str) -> bytes:
        # A subject name cannot contain a newline, so the two kinds of hash cannot collide.
        return self._vault.hash_name(gallery.id, f"camera\n{camera}")

    def decode_details(self, row: Row[Any]) -> MatchDetails:
        """Decode the details in a row of `MATCHES_WITH_DETAILS`."""
        return MatchDetails.from_bytes(slots.decode_slot(self._vault, row.record_id, row.data))

    def add_matches(
        self, connection: Connection, gallery: GalleryRecord, new_matches: Sequence[NewMatch]
    ) -> list[int]:
        """Insert `new_matches` and return their ids.

        The id is 0 if the gallery does not retain the match, or its subject has been erased.
        """
        is_matched = subjects.c.id.in_({match.subject_id for match in new_matches})
        enrolled_ids = set(connection.scalars(select(subjects.c.id).where(is_matched)))
        match_ids, retained, values = [], [], []
        new_ids = advance_counter(connection, "id", len(new_matches))
        for match_id, match in zip(new_ids, new_matches, strict=True):
            is_review = bool(gallery.review_seconds and match.picture)
            is_retained = match.subject_id in enrolled_ids and (
                is_review or gallery.sighting_seconds
            )
            match_ids.append(match_id if is_retained else 0)
            if is_retained:
                retained.append((match_id, match, is_review))
                details = match.details if is_review else match.details.drop_review_fields()
                values += [details.to_bytes(), match.picture] if is_review else [details.to_bytes()]
        slot_ids, now = iter(slots.write_slots(connection, self._vault, values)), time.time()
        rows = [
            (
                *(match_id, gallery.id, match.subject_id, next(slot_ids)),
                self._hash_camera_name(gallery, match.details.camera),
                *(ReviewState.WAITING.value, now),
                *((now + gallery.review_seconds, next(slot_ids)) if is_review else (0, None)),
                bool(match.details.span and match.details.span.recording),
                _compute_sort_key(match_id, match.details.span, now),
                gallery.sighting_seconds and now + gallery.sighting_seconds,
            )
            for match_id, match, is_review in retained
        ]
        insert_rows(connection, reviews, rows)
        return match_ids

    def update_matches(
        self,
        connection: Connection,
        updates: Sequence[tuple[Row[Any], MatchDetails]],
        **column_values: Any,
    ) -> None:
        """Replace each row's details, and set `column_values`. A cleared picture is erased."""
        if not updates:
            return
        erased_ids = [row.record_id for row, _ in updates]
        if "picture_id" in column_values:
            erased_ids += [row.picture_id for row, _ in updates if row.picture_id]
        slots.erase_slots(connection, erased_ids)
        values = [details.to_bytes() for _, details in updates]
        record_ids = slots.write_slots(connection, self._vault, values)
        connection.execute(
            _UPDATE_MATCH,
            [
                {"match_id": row.id, "record_id": record_id, **column_values}
                for (row, _), record_id in zip(updates, record_ids, strict=True)
            ],
        )

    def set_span(self, connection: Connection, match_id: int, span: SightingSpan) -> None:
        """Replace the span of a match, unless it has been erased."""
        if row := connection.execute(MATCHES_WITH_DETAILS.where(reviews.c.id == match_id)).first():
            details = replace(self.decode_details(row), span=span)
            sort_key = _compute_sort_key(match_id, span, row.time)
            self.update_matches(connection, [(row, details)], sort_key=sort_key)

    def erase_expired_matches(
        self, connection: Connection, gallery: GalleryRecord, retention: Retention, now: float
    ) -> list[str]:
        """End `retention` for one batch of expired rows, and return their subjects' pseudonyms."""
        retained = select(reviews.c.id, reviews.c.time).where(retention.predicate)
        oldest = retained.where(reviews.c.gallery_id == gallery.id).order_by(reviews.c.id)
        expired = retained.where(
            reviews.c.gallery_id + 0 == gallery.id, retention.expiry_column <= now
        )
        oldest_batch, expired_batch = (
            query.limit(_ERASURE_BATCH_SIZE).subquery() for query in (oldest, expired)
        )
        seconds = getattr(gallery, retention.setting_name)
        due_ids = union(
            select(oldest_batch.c.id).where(oldest_batch.c.time + seconds <= now),
            select(expired_batch.c.id),
        )
        is_due = reviews.c.id.in_(connection.scalars(due_ids).all())
        owners = select(subjects.c.pseudonym).where(subjects.c.id == reviews.c.subject_id, is_due)
        pseudonyms = sorted(connection.scalars(owners.distinct()))
        other_retention = SIGHTING if retention is REVIEW else REVIEW
        erase_matches(connection, is_due & (other_retention.expiry_column == 0))
        if retention is REVIEW:
            rows = connection.execute(MATCHES_WITH_DETAILS.where(is_due))
            updates = [(row, self.decode_details(row).drop_review_fields()) for row in rows]
            self.update_matches(connection, updates, expires_at=0, picture_id=None)
        else:
            connection.execute(update(reviews).where(is_due).values(sighting_expires_at=0))
        return pseudonyms

    def select_page(
        self,
        connection: Connection,
        retention: Retention,
        gallery: GalleryRecord,
        query: MatchQuery,
        order_column: ColumnElement[int],
    ) -> Select[Any]:
        """Select one row more than a page, filtered by all of `query` but its time range."""
        conditions, use_subject_index = [], bool(query.subject)
        if query.subject:
            conditions.append(subjects.c.digest == self._vault.hash_name(gallery.id, query.subject))
        if query.subject_query.strip():
            has_match = exists().where(reviews.c.subject_id == subjects.c.id)
            subject_ids = subject_search.list_matching_ids(
                connection, self._vault, gallery, query.subject_query, has_match
            )
            use_subject_index |= len(subject_ids) <= _MAX_SUBJECT_INDEX_LOOKUPS
            column = reviews.c.subject_id if use_subject_index else reviews.c.subject_id + 0
            inlined_ids = bindparam("subject_ids", subject_ids, BigInteger, literal_execute=True)
            conditions.append(column.in_(inlined_ids))
        if query.camera:
            # The substring is the whole hash, but stops the planner from using its index.
            camera = func.substr(reviews.c.camera, 1) if use_subject_index else reviews.c.camera
            camera_hash = self._hash_camera_name(gallery, query.camera)
            conditions.append(camera == bindparam("camera_hash", camera_hash, LargeBinary))
        has_narrower_index = use_subject_index or bool(query.camera and retention is SIGHTING)
        statement = retention.select_unexpired(gallery, use_gallery_index=not has_narrower_index)
        statement = statement.where(*conditions)
        if token := query.page_token:
            statement = statement.where(
                order_column > token if query.oldest_first else order_column < token
            )
        order = order_column if query.oldest_first else order_column.desc()
        return statement.order_by(order).limit(query.page_size + 1)
