"""Gallery lookup, creation, update, expiry and deletion, with the index kept in sync."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from sqlalchemy import Connection

from standoff_models.modalities import Modality
from standoff_models.packs.registry import ModelRegistry
from standoff_server.converters import validation
from standoff_server.errors import (
    DatabaseUnavailableError,
    ResourceNotFoundError,
    RevisionMismatchError,
    ServiceError,
)
from standoff_server.index.manager import IndexManager
from standoff_server.services.revisions import require_revision
from standoff_server.store.audit import PendingAuditEntry
from standoff_server.store.erasure import operations as erasure
from standoff_server.store.repositories import cameras, galleries, idempotency_keys
from standoff_server.store.repositories.galleries import GalleryRecord
from standoff_server.store.repositories.idempotency_keys import DuplicateRequestError
from standoff_server.store.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GallerySummary:
    gallery: GalleryRecord
    subject_count: int
    template_counts: dict[str, int]  # by space name


class _NothingToEraseError(Exception):
    """Rolls back an erasure that another thread or replica completed, to omit its audit entry."""


class GalleryService:
    def __init__(self, store: Store, indexes: IndexManager, model_registry: ModelRegistry) -> None:
        self._store, self._indexes = store, indexes
        self._lookups = store.database.lookups
        self._face_space = model_registry.get_search_space(Modality.FACE)
        self._served_spaces = {model_registry.get_search_space(modality) for modality in Modality}

    def get_gallery(self, gallery_name: str) -> GalleryRecord:
        """Return the gallery, or raise `ResourceNotFoundError`."""
        validation.validate_name(gallery_name, "gallery")
        return galleries.get_gallery(self._lookups, gallery_name)

    def list_galleries(self) -> list[GalleryRecord]:
        return galleries.list_galleries(self._lookups)

    def summarize_gallery(self, gallery: GalleryRecord) -> GallerySummary:
        """Return `gallery` with its subject and template counts."""
        with self._store.database.begin_read() as connection:
            return _summarize_gallery(connection, gallery)

    @contextmanager
    def begin_change(
        self,
        gallery_name: str,
        audit_entry: PendingAuditEntry,
        *,
        erases: bool = False,
        include_expired: bool = False,
    ) -> Iterator[tuple[Connection, GalleryRecord]]:
        """Open a write transaction on a gallery.

        On exit the change is durable, audited, and visible in this server's index.
        """
        self._erase_all_expired(gallery_name)  # This makes expired subjects' names available.
        with self._store.begin_change(audit_entry, erases=erases) as connection:
            gallery = galleries.get_gallery(
                connection, gallery_name, include_expired=include_expired
            )
            yield connection, gallery
        self._sync_after_change(gallery)

    def create_gallery(
        self,
        gallery_name: str,
        settings: Mapping[str, float | None],
        audit_entry: PendingAuditEntry,
    ) -> GallerySummary:
        """Create a gallery with an empty face space. A retry returns the existing gallery."""
        self._erase_all_expired(gallery_name)  # This makes an expired gallery's name available.
        try:
            with self._store.begin_change(audit_entry) as connection:
                idempotency_keys.claim_key(connection, audit_entry, gallery_name, settings)
                gallery = galleries.create_gallery(connection, gallery_name)
                galleries.update_gallery(connection, gallery, settings)
                audit_entry.detail = _describe_changes(gallery, _find_changes(gallery, settings))
                galleries.create_space(
                    connection, gallery, self._face_space, Modality.FACE, ready=True
                )
                gallery = galleries.get_gallery(connection, gallery_name, include_expired=True)
                return _summarize_gallery(connection, gallery)
        except DuplicateRequestError:
            return self.summarize_gallery(self.get_gallery(gallery_name))

    def update_gallery(
        self,
        gallery_name: str,
        settings: Mapping[str, float | None],
        audit_entry: PendingAuditEntry,
        if_revision: int = 0,
    ) -> GallerySummary:
        """Apply `settings`. If they change nothing, as on a retry, `if_revision` is ignored."""
        with self.begin_change(gallery_name, audit_entry) as (connection, gallery):
            if changes := _find_changes(gallery, settings):
                require_revision(
                    f"gallery {gallery_name!r}", gallery.settings_revision, if_revision
                )
                galleries.update_settings(connection, gallery, changes)
            audit_entry.detail = _describe_changes(gallery, changes) or "no change"
            gallery = galleries.get_gallery(connection, gallery_name, include_expired=True)
        return self.summarize_gallery(gallery)

    def remove_camera(self, gallery_name: str, camera: str, audit_entry: PendingAuditEntry) -> None:
        """Delete a camera's stored state, or raise `ResourceNotFoundError`."""
        audit_entry.camera = validation.validate_length(camera, "camera")
        change = self.begin_change(gallery_name, audit_entry)
        with suppress(DuplicateRequestError), change as (connection, gallery):
            idempotency_keys.claim_key(connection, audit_entry, gallery_name, camera)
            if not cameras.delete_report(connection, gallery, camera):
                raise ResourceNotFoundError(
                    f"gallery {gallery_name!r} has no camera {camera!r}", "CAMERA_NOT_FOUND"
                )

    def delete_gallery(
        self,
        gallery_name: str,
        audit_entry: PendingAuditEntry,
        if_revision: int = 0,
        if_subjects: int | None = None,
    ) -> None:
        """Hide the gallery in one commit, then erase its rows in batches before returning."""
        validation.validate_name(gallery_name, "gallery")
        with suppress(DuplicateRequestError):
            with self._store.begin_change(audit_entry, erases=True) as connection:
                idempotency_keys.claim_key(connection, audit_entry, gallery_name)
                gallery = galleries.get_gallery(connection, gallery_name, include_expired=True)
                require_revision(
                    f"gallery {gallery_name!r}", gallery.settings_revision, if_revision
                )
                if if_subjects is not None:
                    _require_subject_count(connection, gallery, if_subjects)
                erasure.delete_gallery(connection, gallery, audit_entry)
            self._sync_after_change(gallery)
        try:
            for stored in galleries.list_stored_galleries(self._lookups):
                if (
                    stored.deleted_by
                    and erasure.build_deletion_entry(stored).gallery == gallery_name
                ):
                    while self.purge_batch(stored.name):
                        pass
        except ServiceError as error:
            raise DatabaseUnavailableError(
                f"gallery {gallery_name!r} is deleted, but storage failed before all of its data "
                "was overwritten; erasure continues in the background",
                "ERASURE_PENDING",
            ) from error

    def purge_batch(self, hidden_name: str) -> bool:
        """Erase one batch of a deleted gallery's rows. Return False if none remained."""
        with suppress(_NothingToEraseError):
            if gallery := galleries.find_gallery(self._lookups, hidden_name):
                audit_entry = erasure.build_deletion_entry(gallery)
                with self._store.begin_change(audit_entry, erases=True) as connection:
                    if not erasure.purge_gallery_batch(connection, hidden_name, audit_entry):
                        raise _NothingToEraseError
                return True
        return False

    def erase_expired_batch(self, gallery_name: str) -> bool:
        """Erase one batch of records expired at the confirmed time. Return False if none is due."""
        gallery = galleries.find_gallery(self._lookups, gallery_name)
        now = self._store.clock.get_confirmed_time()
        if not (gallery and gallery.is_expiry_due(now)):
            return False
        audit_entry = PendingAuditEntry("Expire", gallery=gallery_name)
        try:
            with self._store.begin_change(audit_entry, erases=True) as connection:
                if gallery := galleries.find_gallery(connection, gallery_name):
                    erasure.erase_expired_records(connection, gallery, now, audit_entry)
                if not (gallery and audit_entry.erasures):
                    raise _NothingToEraseError
        except _NothingToEraseError:  # This also happens if the earliest expiry was extended.
            with self._store.database.begin_write() as connection:
                if gallery := galleries.find_gallery(connection, gallery_name):
                    erasure.update_next_expiry(connection, gallery)
        else:
            self._sync_after_change(gallery)
        return True

    def sync_index(self, gallery: GalleryRecord) -> None:
        """Bring the indexes of the spaces that this server searches up to `gallery`'s revision."""
        self._indexes.sync_gallery(gallery, self._served_spaces)

    def sync_all_indexes(self) -> None:
        """Apply other writers' changes to every index, and drop those of removed galleries."""
        indexed_space_ids = self._indexes.list_space_ids()
        live_galleries = self.list_galleries()
        live_space_ids = {
            space.id
            for gallery in live_galleries
            for space in gallery.spaces.values()
            if space.name in self._served_spaces
        }
        self._indexes.drop_indexes(indexed_space_ids - live_space_ids)
        for gallery in live_galleries:
            with suppress(ResourceNotFoundError):
                self.sync_index(gallery)

    def _sync_after_change(self, changed_gallery: GalleryRecord) -> None:
        """Sync or drop the gallery's indexes. Failures are only logged: the change is committed."""
        try:
            gallery = galleries.find_gallery(self._lookups, changed_gallery.name)
            if gallery and gallery.id == changed_gallery.id and not gallery.deleted_by:
                self.sync_index(gallery)
            else:
                self._indexes.drop_indexes(space.id for space in changed_gallery.spaces.values())
        except ServiceError as error:
            log.warning("index sync failed after a committed change and will be retried: %s", error)

    def _erase_all_expired(self, gallery_name: str) -> None:
        validation.validate_name(gallery_name, "gallery")
        while self.erase_expired_batch(gallery_name):
            pass


def _summarize_gallery(connection: Connection, gallery: GalleryRecord) -> GallerySummary:
    return GallerySummary(gallery, *galleries.count_subjects_and_templates(connection, gallery))


def _require_subject_count(connection: Connection, gallery: GalleryRecord, expected: int) -> None:
    if (subject_count := _summarize_gallery(connection, gallery).subject_count) != expected:
        raise RevisionMismatchError(
            f"gallery {gallery.name!r} has {subject_count:,} subjects, expected {expected:,}, "
            "so nothing was erased"
        )


def _find_changes(
    gallery: GalleryRecord, settings: Mapping[str, float | None]
) -> dict[str, float | None]:
    return {name: value for name, value in settings.items() if value != getattr(gallery, name)}


def _format_setting(name: str, value: float | None) -> str:
    if value is None:
        return "never"
    if name == "expires_at":
        return datetime.fromtimestamp(value, UTC).isoformat(timespec="seconds")
    return f"{value:.12g}"


def _describe_changes(gallery: GalleryRecord, changes: Mapping[str, float | None]) -> str:
    """Describe each change for the audit log, as in "review_seconds from 3600 to 0"."""
    return "; ".join(
        f"{name} from {_format_setting(name, getattr(gallery, name))} "
        f"to {_format_setting(name, value)}"
        for name, value in changes.items()
    )
