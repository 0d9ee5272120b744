"""Removal of the subjects and photos that are in a gallery but not in its watchlist.

Erasure is irreversible, even from a backup, so a subject is retained if any misparsed or unparsed
part of the source may refer to it.
"""

import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from standoff.client import Client
from standoff.errors import NotFoundError
from standoff.results import Subject
from standoff.watchlist.loader import SubjectLoadResult
from standoff.watchlist.rows import Watchlist

# Removing a larger fraction usually indicates the wrong file or gallery, and needs confirmation.
_MAX_REMOVAL_FRACTION = 1 / 5


@dataclass(frozen=True)
class SyncRemoval:
    subject_id: str
    photo_id: int | None  # None for the whole subject


@dataclass
class SyncPlan:
    removals: list[SyncRemoval] = field(default_factory=list)
    retained: dict[str, str] = field(default_factory=dict)  # unlisted subject ID -> reason
    abort_reason: str = ""  # If set, nothing may be erased.
    removed_subject_count: int = 0  # subjects that would have no photo of the modality left
    exceeds_removal_limit: bool = False


def _normalize_id(subject_id: str) -> str:
    """Normalize case, Unicode form, leading zeros and a ".0" suffix, which spreadsheets alter."""
    text = unicodedata.normalize("NFKC", subject_id).casefold().strip()
    return text.removesuffix(".0").lstrip("0")


def _find_abort_reason(subject_results: Sequence[SubjectLoadResult]) -> str:
    """Return why the load results are too unreliable for a sync, or "" if they are usable."""
    row_results = [
        row_result
        for subject_result in subject_results
        for row_result in subject_result.row_results
    ]
    for row_result in row_results:
        if row_result.row.has_unknown_id:
            return f"{row_result.row.location} may name anyone: {row_result.reason}"
    if not any(row_result.status in ("enrolled", "duplicate") for row_result in row_results):
        return "no photo of the source was usable"
    return ""


def plan_sync(
    enrolled: Sequence[Subject],
    watchlist: Watchlist,
    subject_results: Sequence[SubjectLoadResult],
    modality: str,
) -> SyncPlan:
    """Plan the removals. `enrolled` lists the gallery's subjects as they were before loading."""
    if abort_reason := _find_abort_reason(subject_results):
        return SyncPlan(abort_reason=abort_reason)
    row_results = [
        row_result
        for subject_result in subject_results
        for row_result in subject_result.row_results
    ]
    mentions = {
        _normalize_id(text): location for text, location in watchlist.mentions.items() if text
    }
    mentions |= {
        _normalize_id(row_result.row.subject_id): row_result.row.location
        for row_result in row_results
    }
    rows_by_digest = {
        row_result.digest: row_result.row for row_result in row_results if row_result.digest
    }
    refused_matches = {
        row_result.matched_subject_id: row_result.row
        for row_result in row_results
        if row_result.status == "refused" and row_result.matched_subject_id
    }
    results_by_id = {
        subject_result.subject_id: subject_result for subject_result in subject_results
    }
    plan, subject_count = SyncPlan(), 0
    for subject in enrolled:
        subject_id = subject.subject_id
        photos = [photo for photo in subject.photos if photo.modality == modality]
        if subject.photos and not photos:
            continue
        subject_count += 1
        if subject_id in results_by_id:
            plan.removals += [
                SyncRemoval(subject_id, photo_id)
                for photo_id in results_by_id[subject_id].unlisted_photo_ids
            ]
        elif location := mentions.get(_normalize_id(subject_id)):
            plan.retained[subject_id] = f"they may be named in {location}"
        elif row := next(
            (rows_by_digest[photo.digest] for photo in photos if photo.digest in rows_by_digest),
            None,
        ):
            plan.retained[subject_id] = (
                f"{row.location} has their photo, under the id {row.subject_id}"
            )
        elif row := refused_matches.get(subject_id):
            plan.retained[subject_id] = (
                f"{row.location} matches them, and was refused under the id {row.subject_id}"
            )
        else:
            plan.removed_subject_count += 1
            removes_all_photos = len(photos) == len(subject.photos)
            plan.removals += (
                [SyncRemoval(subject_id, None)]
                if removes_all_photos
                else [SyncRemoval(subject_id, photo.id) for photo in photos]
            )
    plan.exceeds_removal_limit = plan.removed_subject_count > _MAX_REMOVAL_FRACTION * subject_count
    return plan


def apply_removals(client: Client, gallery: str, removals: Sequence[SyncRemoval]) -> None:
    for removal in removals:
        with suppress(NotFoundError):  # It has expired, or was erased concurrently.
            if removal.photo_id:
                client.delete_photo(gallery, removal.subject_id, removal.photo_id)
            else:
                client.delete_subject(gallery, removal.subject_id)
