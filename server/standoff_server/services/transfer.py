"""Bulk import and export of templates."""

import hashlib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sqlalchemy import Connection

from standoff_models.arrays import Floats, l2_normalize
from standoff_models.errors import InputError
from standoff_models.modalities import Modality
from standoff_server.converters import validation
from standoff_server.errors import SpaceMismatchError
from standoff_server.services.encoding import EncodingService
from standoff_server.services.galleries import GalleryService
from standoff_server.store.audit import Involvement, PendingAuditEntry
from standoff_server.store.repositories import galleries
from standoff_server.store.repositories.galleries import GalleryRecord, SpaceRecord
from standoff_server.store.repositories.idempotency_keys import (
    DuplicateRequestError,
    IdempotencyKey,
)
from standoff_server.store.repositories.subjects import ImportedSubjects, SubjectIdentity
from standoff_server.store.repositories.templates import NewPhotos
from standoff_server.store.store import Store

_EXPORT_PAGE_SIZE = 10_000
_IMPORT_BATCH_SIZE = 4096  # Bounds memory: each row is copied several times before it is stored.
_MAX_TEMPLATE_ID = 2**62


@dataclass(frozen=True)
class TemplatePage:
    space_name: str
    subjects: list[SubjectIdentity]  # one for each row of `vectors`
    vectors: Floats
    next_page_token: int = 0


def _validate_import(subject_names: Sequence[str], vectors: Floats, dimension: int) -> None:
    if len(subject_names) > validation.MAX_IMPORTED_TEMPLATES:
        raise InputError(
            f"subject_ids must have at most {validation.MAX_IMPORTED_TEMPLATES:,} items, "
            f"got {len(subject_names):,}"
        )
    if vectors.shape != (expected_shape := (len(subject_names), dimension)):
        raise InputError(f"vectors must have shape {expected_shape}, got {vectors.shape}")
    is_valid = np.isfinite(vectors).all(axis=1) & vectors.any(axis=1)
    if len(invalid_rows := np.flatnonzero(~is_valid)):
        raise InputError(f"vectors[{invalid_rows[0]}] is NaN, infinite or all zero")
    for subject_name in subject_names:
        validation.validate_name(subject_name, "subject_id")


def _normalize_vectors(vectors: Floats) -> Floats:
    """L2-normalize each row, dividing by its largest magnitude first to avoid overflow."""
    max_magnitudes = np.abs(vectors.astype(np.float64)).max(axis=1, keepdims=True)
    return l2_normalize(vectors / max_magnitudes).astype(np.float32)


class TransferService:
    def __init__(
        self, store: Store, gallery_service: GalleryService, encoding_service: EncodingService
    ) -> None:
        self._store, self._gallery_service = store, gallery_service
        self._encoding_service = encoding_service

    def _get_primary_space_name(self, modality: Modality) -> str:
        return next(iter(self._encoding_service.model_registry.get_gallery_spaces(modality)))

    def import_templates(
        self,
        gallery_name: str,
        modality: Modality,
        space_name: str,
        subject_names: Sequence[str],
        vectors: Floats,
        audit_entry: PendingAuditEntry,
    ) -> int:
        """Store one template for each of `subject_names`, and return how many were new."""
        validation.validate_enrollable(modality)
        expected_space_name = self._get_primary_space_name(modality)
        if space_name and space_name != expected_space_name:
            raise SpaceMismatchError(
                f"space must be this server's, {expected_space_name}, got {space_name}"
            )
        dimension = self._encoding_service.get_template_dimension(modality)
        _validate_import(subject_names, vectors, dimension)
        idempotency_key = IdempotencyKey(
            audit_entry, gallery_name, modality, subject_names, zlib.crc32(vectors.ravel().data)
        )
        change = self._gallery_service.begin_change(gallery_name, audit_entry)
        try:
            with change as (connection, gallery):
                idempotency_key.reject_duplicate(connection)
                (space,) = galleries.ensure_writable_spaces(
                    connection, gallery, modality, [expected_space_name]
                )
                subjects = self._store.subjects.ensure_subjects(connection, gallery, subject_names)
                owner_ids = self._insert_new_templates(
                    connection, gallery, space, subjects, subject_names, vectors
                )
                pseudonyms = (subjects.pseudonyms_by_id[owner_id] for owner_id in owner_ids)
                audit_entry.add_subjects(Involvement.IMPORTED, pseudonyms)
                idempotency_key.record_result(connection, len(owner_ids))
        except DuplicateRequestError as duplicate:
            return duplicate.result
        return len(owner_ids)

    def _insert_new_templates(
        self,
        connection: Connection,
        gallery: GalleryRecord,
        space: SpaceRecord,
        subjects: ImportedSubjects,
        subject_names: Sequence[str],
        vectors: Floats,
    ) -> list[int]:
        """Insert the templates that are not duplicates, and return the subject id of each."""
        stored_photos = self._store.subjects.list_photos(connection, subjects.existing_ids)
        seen_keys = {(photo.subject_id, photo.digest) for photo in stored_photos}
        owner_ids: list[int] = []
        for start in range(0, len(subject_names), _IMPORT_BATCH_SIZE):
            batch = slice(start, start + _IMPORT_BATCH_SIZE)
            templates, row_by_key = _normalize_vectors(vectors[batch]), {}
            for row, subject_name in enumerate(subject_names[batch]):
                digest = hashlib.sha256(templates[row].data).digest()
                if (key := (subjects.ids_by_name[subject_name], digest)) not in seen_keys:
                    seen_keys.add(key)
                    row_by_key[key] = row
            new_photos = NewPhotos(
                space.kind,
                [subject_id for subject_id, _ in row_by_key],
                [digest for _, digest in row_by_key],
                {space.id: templates[list(row_by_key.values())]},
                expires_at=gallery.compute_photo_expiry(space.kind),
            )
            self._store.templates.add_photos(connection, gallery, new_photos)
            owner_ids += new_photos.subject_ids
        return owner_ids

    def export_templates(
        self, gallery_name: str, modality: Modality, after_id: int
    ) -> TemplatePage:
        """Return one page of unexpired templates whose ids are above `after_id`."""
        gallery = self._gallery_service.get_gallery(gallery_name)
        space_name = self._get_primary_space_name(validation.validate_enrollable(modality))
        dimension = self._encoding_service.get_template_dimension(modality)
        empty_vectors = np.empty((0, dimension), np.float32)
        with self._store.database.begin_snapshot() as connection:
            if not (space := galleries.get_usable_space(connection, gallery, space_name, modality)):
                return TemplatePage(space_name, [], empty_vectors)
            templates = self._store.templates.list_templates(
                connection, space, after_id, _MAX_TEMPLATE_ID, _EXPORT_PAGE_SIZE
            )
            template_ids = templates.ids.tolist()
            owners = self._store.subjects.get_template_identities(connection, template_ids)
        unexpired_rows = [
            row for row, template_id in enumerate(template_ids) if template_id in owners
        ]
        return TemplatePage(
            space_name,
            [owners[template_ids[row]] for row in unexpired_rows],
            templates.vectors[unexpired_rows] if unexpired_rows else empty_vectors,
            template_ids[-1] if len(template_ids) == _EXPORT_PAGE_SIZE else 0,
        )
