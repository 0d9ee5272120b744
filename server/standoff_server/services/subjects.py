"""Subject lookup, update, renaming, merging and erasure."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from standoff_models.errors import InputError
from standoff_server.converters import validation
from standoff_server.errors import ResourceNotFoundError
from standoff_server.services.galleries import GalleryService
from standoff_server.services.revisions import require_revision
from standoff_server.store.audit import Involvement, PendingAuditEntry
from standoff_server.store.db import schema
from standoff_server.store.erasure import merging
from standoff_server.store.erasure import operations as erasure
from standoff_server.store.repositories import idempotency_keys, subject_search
from standoff_server.store.repositories.idempotency_keys import DuplicateRequestError
from standoff_server.store.repositories.subjects import SubjectRecord, list_aliases
from standoff_server.store.store import Store

_MAX_TRACED_SUBJECTS = 100


@dataclass(frozen=True)
class SubjectUpdate:
    """The fields of an UpdateSubject request. An empty string or None changes nothing."""

    metadata_json: str
    metadata_patch_json: str
    expires_at: float | None
    if_revision: int


def _require_subject_revision(subject: SubjectRecord, expected_revision: int) -> None:
    require_revision(f"subject {subject.name!r}", subject.record_id, expected_revision)


def _patch_metadata(metadata_json: str, patch: Mapping[str, Any]) -> str:
    """Set the fields of `patch` and remove those that are None. Return "" if nothing changes."""
    fields = json.loads(metadata_json or "{}")
    patched = {
        name: value
        for name, value in {**fields, **patch}.items()
        if value is not None or name not in patch
    }
    if json.dumps(patched) == json.dumps(fields):  # Unlike the objects, this tells 1 from true.
        return ""
    # A JSON escape can encode a lone surrogate, which UTF-8 cannot.
    patched_json = json.dumps(patched, ensure_ascii=False).encode(errors="backslashreplace")
    return validation.validate_metadata(patched_json.decode())


class SubjectService:
    """Deletions include expired records, which would reappear if the clock proves to be wrong."""

    def __init__(self, store: Store, gallery_service: GalleryService) -> None:
        self._database, self._subjects = store.database, store.subjects
        self._vault, self._templates = store.vault, store.templates
        self._gallery_service = gallery_service

    def get_subject(self, gallery_name: str, subject_id: str) -> SubjectRecord:
        """Return the subject, or raise `ResourceNotFoundError`."""
        gallery = self._gallery_service.get_gallery(gallery_name)
        return self._subjects.get_subject(self._database.lookups, gallery, subject_id)

    def list_subjects(self, gallery_name: str, after_id: int, limit: int) -> list[SubjectRecord]:
        gallery = self._gallery_service.get_gallery(gallery_name)
        with self._database.begin_read() as connection:
            return self._subjects.list_subjects(connection, gallery, after_id, limit)

    def update_subject(
        self,
        gallery_name: str,
        subject_id: str,
        update: SubjectUpdate,
        audit_entry: PendingAuditEntry,
    ) -> SubjectRecord:
        """Apply `update`. If it changes nothing, as on a retry, its `if_revision` is ignored."""
        if update.metadata_json and update.metadata_patch_json:
            raise InputError("metadata and metadata_patch cannot both be given")
        change = self._gallery_service.begin_change(gallery_name, audit_entry, erases=True)
        with change as (connection, gallery):
            subject = self._subjects.get_subject(connection, gallery, subject_id)
            metadata = validation.validate_metadata(update.metadata_json)
            if patch := json.loads(
                validation.validate_metadata(update.metadata_patch_json) or "{}"
            ):
                metadata = _patch_metadata(subject.metadata, patch)
            self._subjects.update_subject(connection, gallery, subject, metadata, update.expires_at)
            updated = self._subjects.get_subject(connection, gallery, subject_id)
            if changed_fields := [
                name
                for name in ("metadata", "expires_at")
                if getattr(updated, name) != getattr(subject, name)
            ]:
                _require_subject_revision(subject, update.if_revision)
            audit_entry.detail = ", ".join(changed_fields) or "no change"
            audit_entry.add_subjects(Involvement.CHANGED, [subject.pseudonym])
            return updated

    def rename_subject(
        self,
        gallery_name: str,
        subject_id: str,
        new_subject_id: str,
        if_revision: int,
        audit_entry: PendingAuditEntry,
    ) -> SubjectRecord:
        validation.validate_name(new_subject_id, "new_subject_id")
        change = self._gallery_service.begin_change(gallery_name, audit_entry, erases=True)
        with suppress(DuplicateRequestError), change as (connection, gallery):
            idempotency_keys.claim_key(
                connection, audit_entry, gallery_name, subject_id, new_subject_id
            )
            subject = self._subjects.get_subject(connection, gallery, subject_id)
            _require_subject_revision(subject, if_revision)
            if new_subject_id != subject_id:
                self._subjects.rename_subject(connection, gallery, subject, new_subject_id)
            audit_entry.add_subjects(Involvement.CHANGED, [subject.pseudonym])
        return self.get_subject(gallery_name, new_subject_id)

    def merge_subjects(
        self,
        gallery_name: str,
        subject_id: str,
        into_subject_id: str,
        audit_entry: PendingAuditEntry,
    ) -> SubjectRecord:
        """Merge `subject_id` into `into_subject_id`, whose metadata fields take precedence."""
        if subject_id == into_subject_id:
            raise InputError("subject_id and into_subject_id must differ")
        names = subject_id, into_subject_id
        change = self._gallery_service.begin_change(gallery_name, audit_entry, erases=True)
        with suppress(DuplicateRequestError), change as (connection, gallery):
            idempotency_keys.claim_key(connection, audit_entry, gallery_name, *names)
            for name in names:
                self._subjects.get_subject(connection, gallery, name)  # rejects an expired subject
            source, target = (
                self._subjects.get_subject(connection, gallery, name, include_expired=True)
                for name in names
            )
            target_fields = json.loads(target.metadata or "{}")
            missing_fields = {
                name: value
                for name, value in json.loads(source.metadata or "{}").items()
                if name not in target_fields
            }
            metadata = _patch_metadata(target.metadata, missing_fields)
            merging.merge_subject(connection, self._templates, gallery, source, target, audit_entry)
            self._subjects.update_subject(connection, gallery, target, metadata, None)
        return self.get_subject(gallery_name, into_subject_id)

    def find_pseudonyms(self, gallery_name: str, text: str, *, partial_match: bool) -> list[str]:
        """Return the pseudonyms, with aliases, of the subject whose id is `text`.

        If there is none and `partial_match` is set, use the subjects whose ids contain `text`.
        """
        gallery = self._gallery_service.get_gallery(gallery_name)
        with self._database.begin_read() as connection:
            subject_ids = []
            if partial_match and not self._subjects.find_subject(connection, gallery, text):
                subject_ids = subject_search.list_matching_ids(
                    connection, self._vault, gallery, text, names_only=True
                )
            subject_ids = subject_ids or [self._subjects.get_subject(connection, gallery, text).id]
            if len(subject_ids) > _MAX_TRACED_SUBJECTS:
                raise InputError(
                    f"subject_id must match at most {_MAX_TRACED_SUBJECTS} subjects, "
                    f"got {len(subject_ids):,}; enter more of it"
                )
            identities = self._subjects.get_identities(connection, subject_ids).values()
            aliases = [alias for _, alias in list_aliases(connection, subject_ids)]
        if not identities:  # They have expired, and an empty list would not filter at all.
            raise ResourceNotFoundError(
                f"gallery {gallery_name!r} has no subject {text!r}", "SUBJECT_NOT_FOUND"
            )
        return [identity.pseudonym for identity in identities] + aliases

    def delete_subject(
        self,
        gallery_name: str,
        subject_id: str,
        audit_entry: PendingAuditEntry,
        if_revision: int = 0,
    ) -> None:
        change = self._gallery_service.begin_change(
            gallery_name, audit_entry, erases=True, include_expired=True
        )
        with suppress(DuplicateRequestError), change as (connection, gallery):
            idempotency_keys.claim_key(connection, audit_entry, gallery_name, subject_id)
            subject = self._subjects.get_subject(
                connection, gallery, subject_id, include_expired=True
            )
            _require_subject_revision(subject, if_revision)
            condition = schema.subjects.c.id == subject.id
            erasure.erase_subjects(connection, gallery, condition, audit_entry)

    def delete_photo(
        self, gallery_name: str, subject_id: str, photo_id: int, audit_entry: PendingAuditEntry
    ) -> None:
        change = self._gallery_service.begin_change(
            gallery_name, audit_entry, erases=True, include_expired=True
        )
        with suppress(DuplicateRequestError), change as (connection, gallery):
            idempotency_keys.claim_key(connection, audit_entry, gallery_name, subject_id, photo_id)
            subject = self._subjects.get_subject(
                connection, gallery, subject_id, include_expired=True
            )
            if photo_id not in [photo.id for photo in subject.photos]:
                raise ResourceNotFoundError(
                    f"subject {subject_id!r} has no photo {photo_id}", "PHOTO_NOT_FOUND"
                )
            erasure.erase_photos(connection, gallery, schema.photos.c.id == photo_id, audit_entry)
