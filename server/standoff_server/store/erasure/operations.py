"""Erasure. Each function runs in the caller's transaction and records its erasures in `entry`."""

import json
from collections.abc import Sequence

from sqlalchemy import ColumnElement, Connection, delete, func, select

from standoff_server.store.audit import Involvement, PendingAuditEntry
from standoff_server.store.db import schema
from standoff_server.store.db.bulk import insert_rows, split_into_chunks
from standoff_server.store.db.schema import (
    aliases,
    cameras,
    history,
    photos,
    removals,
    reviews,
    spaces,
    subjects,
    templates,
)
from standoff_server.store.db.vault import Vault
from standoff_server.store.repositories import api_keys, galleries
from standoff_server.store.repositories.galleries import GalleryRecord
from standoff_server.store.repositories.matches import REVIEW, SIGHTING, erase_matches
from standoff_server.store.repositories.subjects import list_aliases

BATCH_SIZE = 2000  # subjects or photos per transaction, so that other writes can interleave
_MATCH_BATCH_SIZE = 10_000


def delete_templates(
    connection: Connection, gallery: GalleryRecord, photo_ids: Sequence[int]
) -> None:
    """Erase the photos' templates in every space, and remove them from the indexes."""
    for chunk in split_into_chunks(photo_ids):
        statement = delete(templates).where(templates.c.photo_id.in_(chunk))
        rows = connection.execute(statement.returning(templates.c.space_id, templates.c.id)).all()
        if not gallery.deleted_by:  # A deleted gallery has no index to update.
            removal_ids = galleries.allocate_ids(connection, gallery, len(rows))
            tombstones = [
                (removal_id, *row) for removal_id, row in zip(removal_ids, rows, strict=True)
            ]
            insert_rows(connection, removals, tombstones)
        Vault.erase_values(connection, [row.id for row in rows])


def _delete_photos(
    connection: Connection, gallery: GalleryRecord, photo_ids: Sequence[int]
) -> None:
    delete_templates(connection, gallery, photo_ids)
    for chunk in split_into_chunks(photo_ids):
        connection.execute(delete(photos).where(photos.c.id.in_(chunk)))
    Vault.erase_values(connection, photo_ids)


def _delete_subjects(
    connection: Connection, gallery: GalleryRecord, condition: ColumnElement[bool]
) -> list[str]:
    """Delete up to `BATCH_SIZE` subjects that match `condition`, and return their pseudonyms.

    The result includes their aliases, because a backup can predate a merge.
    """
    query = select(subjects.c.id, subjects.c.record_id, subjects.c.pseudonym).where(condition)
    rows = connection.execute(query.limit(BATCH_SIZE)).all()
    pseudonyms = [row.pseudonym for row in rows]
    if subject_ids := [row.id for row in rows]:
        photo_query = select(photos.c.id).where(photos.c.subject_id.in_(subject_ids))
        _delete_photos(connection, gallery, connection.scalars(photo_query).all())
        erase_matches(connection, reviews.c.subject_id.in_(subject_ids))
        statement = delete(aliases).where(aliases.c.subject_id.in_(subject_ids))
        pseudonyms += connection.scalars(statement.returning(aliases.c.pseudonym))
        connection.execute(delete(subjects).where(subjects.c.id.in_(subject_ids)))
        Vault.erase_values(connection, [row.record_id for row in rows])
    return pseudonyms


def _build_gallery_filter(gallery: GalleryRecord) -> ColumnElement[bool]:
    # Adding zero stops the planner from choosing the index on gallery_id.
    return subjects.c.gallery_id + 0 == gallery.id


def erase_subjects(
    connection: Connection,
    gallery: GalleryRecord,
    condition: ColumnElement[bool],
    entry: PendingAuditEntry,
) -> None:
    """Erase up to `BATCH_SIZE` subjects of `gallery` that match `condition`."""
    pseudonyms = _delete_subjects(connection, gallery, condition & _build_gallery_filter(gallery))
    entry.add_subjects(Involvement.ERASED, pseudonyms)
    entry.erasures += [f"subject {pseudonym}" for pseudonym in pseudonyms]


def erase_photos(
    connection: Connection,
    gallery: GalleryRecord,
    condition: ColumnElement[bool],
    entry: PendingAuditEntry,
) -> None:
    """Erase up to `BATCH_SIZE` photos of `gallery` that match `condition`."""
    query = select(subjects.c.pseudonym, photos.c.id, photos.c.subject_id).where(
        subjects.c.id == photos.c.subject_id, condition, _build_gallery_filter(gallery)
    )
    rows = connection.execute(query.limit(BATCH_SIZE)).all()
    _delete_photos(connection, gallery, [row.id for row in rows])
    entry.add_subjects(Involvement.CHANGED, (row.pseudonym for row in rows))
    entry.erasures += [f"photo {row.pseudonym} {row.id}" for row in rows]
    # A backup that predates a merge has the photo under an alias.
    for subject_id, alias in list_aliases(connection, [row.subject_id for row in rows]):
        entry.erasures += [
            f"photo {alias} {row.id}" for row in rows if row.subject_id == subject_id
        ]


def erase_expired_records(
    connection: Connection, gallery: GalleryRecord, now: float, entry: PendingAuditEntry
) -> None:
    """Delete `gallery` if it has expired, or else one batch of its expired subjects and photos.

    `gallery.is_expiry_due` stays true while more remain.
    """
    if gallery.has_expired(now):
        delete_gallery(connection, gallery, entry)
        return
    erase_subjects(connection, gallery, subjects.c.expires_at <= now, entry)
    erase_photos(connection, gallery, photos.c.expires_at <= now, entry)
    update_next_expiry(connection, gallery)


def update_next_expiry(connection: Connection, gallery: GalleryRecord) -> None:
    """Set the gallery's `next_expiry` to the earliest expiry of its subjects and photos."""
    subject_query = select(func.min(subjects.c.expires_at)).where(
        subjects.c.expires_at.is_not(None)
    )
    photo_query = select(func.min(photos.c.expires_at)).where(
        photos.c.expires_at.is_not(None), photos.c.subject_id == subjects.c.id
    )
    expiry_times = (
        connection.scalar(query.where(_build_gallery_filter(gallery)))
        for query in (subject_query, photo_query)
    )
    next_expiry = min(filter(None, expiry_times), default=None)
    galleries.update_gallery(connection, gallery, {"next_expiry": next_expiry})


def delete_gallery(connection: Connection, gallery: GalleryRecord, entry: PendingAuditEntry) -> str:
    """Mark `gallery` deleted, release its name and purge the first batch of its subjects.

    Return the tombstone name to pass to `purge_gallery_batch` for the remaining batches.
    """
    tombstone_name = f"\t{gallery.pseudonym}"  # Valid names contain no control characters.
    purpose = entry.build_fields().purpose
    deleted_by = json.dumps([entry.action, entry.request_id, entry.key, gallery.name, purpose])
    galleries.update_gallery(
        connection, gallery, {"name": tombstone_name, "deleted_by": deleted_by}
    )
    if key_names := api_keys.end_gallery_access(connection, gallery.name):
        entry.detail = f"ended the access of {', '.join(f'key {name!r}' for name in key_names)}"
    entry.erasures.append(f"gallery {gallery.pseudonym}")
    purge_gallery_batch(connection, tombstone_name, entry)
    return tombstone_name


def build_deletion_entry(gallery: GalleryRecord) -> PendingAuditEntry:
    """Return an audit entry for a later purge batch, attributed to the deleting request."""
    return PendingAuditEntry(*json.loads(gallery.deleted_by or ""))


def _erase_match_batch(connection: Connection, gallery: GalleryRecord) -> bool:
    """Erase one batch of the gallery's matches, and return whether more may remain."""
    for retention in (REVIEW, SIGHTING):
        query = select(reviews.c.id).where(reviews.c.gallery_id == gallery.id, retention.predicate)
        match_ids = connection.scalars(query.limit(_MATCH_BATCH_SIZE)).all()
        erase_matches(connection, reviews.c.id.in_(match_ids))
        if len(match_ids) == _MATCH_BATCH_SIZE:
            return True
    return False


def purge_gallery_batch(
    connection: Connection, tombstone_name: str, entry: PendingAuditEntry
) -> bool:
    """Erase one batch of a deleted gallery's subjects, and the gallery's row with the last batch.

    Return False if the gallery was already fully purged.
    """
    if not (gallery := galleries.find_gallery(connection, tombstone_name)):
        return False
    in_gallery = subjects.c.gallery_id == gallery.id
    if _erase_match_batch(connection, gallery):
        return True
    entry.add_subjects(Involvement.ERASED, _delete_subjects(connection, gallery, in_gallery))
    if not connection.execute(select(subjects.c.id).where(in_gallery).limit(1)).first():
        space_ids = [space.id for space in gallery.spaces.values()]
        connection.execute(delete(removals).where(removals.c.space_id.in_(space_ids)))
        for table in (spaces, history, cameras):
            connection.execute(delete(table).where(table.c.gallery_id == gallery.id))
        connection.execute(delete(schema.galleries).where(schema.galleries.c.id == gallery.id))
    return True
