"""Enrollment of watchlist rows. The server deduplicates photos by content, so a rerun resumes."""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

from standoff.client import Client
from standoff.errors import InvalidArgumentError, NotFoundError
from standoff.inputs import NEVER
from standoff.results import Subject
from standoff.watchlist.rows import WatchlistRow
from standoff.watchlist.upload import RowResult, enroll_rows


@dataclass(frozen=True)
class SubjectLoadResult:
    """The results of all rows with one subject ID."""

    subject_id: str
    row_results: list[RowResult]
    # Enrolled photos that are absent from these rows. Empty if any row was refused.
    unlisted_photo_ids: Sequence[int] = ()


def _merge_metadata(stored: dict[str, Any], rows: Sequence[WatchlistRow]) -> dict[str, Any]:
    """Return `stored` updated with the rows' metadata. An empty value removes its field."""
    row_fields: dict[str, str] = {}
    for row in rows:
        row_fields |= {
            name: text for name, text in row.metadata.items() if text or name not in row_fields
        }
    stored_names = {name.casefold(): name for name in stored if name not in row_fields}
    merged = dict(stored)
    for name, text in row_fields.items():
        field = name if name in stored else stored_names.get(name.casefold(), name)
        if text:
            merged[field] = text
        else:
            merged.pop(field, None)
    return merged


def _resolve_expiry(rows: Sequence[WatchlistRow]) -> datetime | None:
    """Return the rows' common expiry: None without an expiry column, and NEVER if it is blank."""
    expiries = {row.expires_at for row in rows if row.expires_at is not None}
    dates = expiries - {NEVER}
    if len(dates) > 1:
        values = ", ".join(date.isoformat() for date in sorted(dates))
        raise InvalidArgumentError(f"the subject's rows have conflicting expiries: {values}")
    return next(iter(dates or expiries), None)


def _refuse_rows(rows: Sequence[WatchlistRow], reason: str) -> SubjectLoadResult:
    row_results = [RowResult(row, "refused", row.error or reason) for row in rows]
    return SubjectLoadResult(rows[0].subject_id, row_results)


@dataclass(frozen=True)
class WatchlistLoader:
    """Enrolls watchlist rows in one gallery, and applies their metadata and expiries."""

    client: Client
    gallery: str
    modality: str = "face"
    dry_run: bool = False
    insist: bool = False
    workers: int = 8
    is_new_gallery: bool = False  # The gallery is empty, so subject lookups are skipped.
    with_body: bool = False

    def load_rows(self, rows: Sequence[WatchlistRow]) -> Iterator[SubjectLoadResult]:
        """Yield one result per subject. Subjects load in parallel."""
        rows_by_subject: dict[str, list[WatchlistRow]] = {}
        for row in rows:
            rows_by_subject.setdefault(row.subject_id, []).append(row)
        pool = ThreadPoolExecutor(self.workers)
        try:
            yield from pool.map(self._load_subject, rows_by_subject.values())
        finally:
            pool.shutdown(cancel_futures=True)

    def _load_subject(self, rows: list[WatchlistRow]) -> SubjectLoadResult:
        # Refuse all of the subject's rows, because the invalid one may contain the expiry.
        if invalid_row := next((row for row in rows if row.error), None):
            return _refuse_rows(rows, f"this person's {invalid_row.location} was refused")
        subject_id = rows[0].subject_id
        try:
            stored, expiry = self._find_subject(subject_id), _resolve_expiry(rows)
            if stored is None and (nested_id := self._find_nested_subject(rows)):
                return _refuse_rows(
                    rows, f"it holds the folder of {nested_id}; is this the parent folder?"
                )
            if expiry and NEVER < expiry <= datetime.now(UTC):
                reason = self._expire_subject(stored, expiry)
                return SubjectLoadResult(
                    subject_id, [RowResult(row, "expired", reason) for row in rows]
                )
            metadata = _merge_metadata(stored.metadata if stored else {}, rows)
            if stored:
                self._update_subject(stored, metadata, expiry)
        except InvalidArgumentError as error:
            return _refuse_rows(rows, str(error))
        enroll = partial(
            self.client.enroll,
            self.gallery,
            subject_id,
            modality=self.modality,
            metadata=None if stored else metadata or None,
            expires_at=None if stored else expiry,
            dry_run=self.dry_run,
            insist=self.insist,
            with_body=self.with_body,
        )
        row_results = enroll_rows(enroll, rows)
        if stored is None or any(row_result.status == "refused" for row_result in row_results):
            return SubjectLoadResult(subject_id, row_results)
        listed_photo_ids = {id_ for row_result in row_results for id_ in row_result.photo_ids}
        stored_photo_ids = (photo.id for photo in stored.photos if photo.modality == self.modality)
        return SubjectLoadResult(
            subject_id,
            row_results,
            [photo_id for photo_id in stored_photo_ids if photo_id not in listed_photo_ids],
        )

    def _find_subject(self, subject_id: str) -> Subject | None:
        if self.is_new_gallery:
            return None
        try:
            return self.client.get_subject(self.gallery, subject_id)
        except NotFoundError:
            return None

    def _find_nested_subject(self, rows: Sequence[WatchlistRow]) -> str | None:
        """Return the ID of an enrolled subject whose name and photo are in a row's subdirectory.

        Such a match suggests that the source is the parent of the intended directory.
        """
        for row in rows:
            for subject in filter(None, map(self._find_subject, row.subdirectories)):
                if hashlib.sha256(row.read_image()).hexdigest() in (
                    photo.digest for photo in subject.photos
                ):
                    return subject.subject_id
        return None

    def _update_subject(
        self, stored: Subject, metadata: dict[str, Any], expiry: datetime | None
    ) -> None:
        is_expiry_unchanged = expiry in (None, stored.expires_at or NEVER)
        if not self.dry_run and not (is_expiry_unchanged and metadata == stored.metadata):
            self.client.update_subject(
                self.gallery, stored.subject_id, metadata=metadata, expires_at=expiry
            )

    def _expire_subject(self, stored: Subject | None, expiry: datetime) -> str:
        """Erase an expired subject if it is enrolled, and return a description for the report."""
        prefix = f"expired on {expiry.astimezone():%Y-%m-%d}"
        if stored is None:
            return f"{prefix}, so not enrolled"
        if self.dry_run:
            return f"{prefix}, so would be erased"
        try:
            # The server rejects the expiry only if it has also passed by the server's clock.
            self.client.update_subject(self.gallery, stored.subject_id, expires_at=expiry)
        except InvalidArgumentError:
            with suppress(NotFoundError):
                self.client.delete_subject(self.gallery, stored.subject_id)
            return f"{prefix}, so erased"
        return f"{prefix} by this machine's clock, but not yet by the server's"
