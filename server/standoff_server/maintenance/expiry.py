"""Erasure of expired records, and of the remaining rows of deleted galleries."""

from collections.abc import Callable

from standoff_server.services.galleries import GalleryService
from standoff_server.store.audit import Involvement, PendingAuditEntry
from standoff_server.store.repositories import galleries, matches
from standoff_server.store.store import Store

_MAX_BATCHES_PER_RUN = 25  # for each gallery, so that a large erasure starves no other task
_RETENTION_BY_ACTION = {"ExpireReviews": matches.REVIEW, "ExpireSightings": matches.SIGHTING}


class ExpiryTasks:
    def __init__(self, store: Store, gallery_service: GalleryService) -> None:
        self._store, self._gallery_service = store, gallery_service

    def erase_expired_galleries(self) -> None:
        """Erase expired galleries, subjects and photos, and continue unfinished deletions."""
        erase_batch: Callable[[str], bool]
        for gallery in galleries.list_stored_galleries(self._store.database.lookups):
            if gallery.deleted_by:
                erase_batch = self._gallery_service.purge_batch
            elif gallery.is_expiry_due(self._store.clock.get_confirmed_time()):
                erase_batch = self._gallery_service.erase_expired_batch
            else:
                continue
            for _ in range(_MAX_BATCHES_PER_RUN):
                if not erase_batch(gallery.name):
                    break

    def erase_expired_reviews(self) -> None:
        """Erase the reviews and sightings that are older than their gallery's retention."""
        store, now = self._store, self._store.clock.get_confirmed_time()
        for action, retention in _RETENTION_BY_ACTION.items():
            for name in matches.list_due_galleries(store.database.lookups, retention, now):
                audit_entry = PendingAuditEntry(action, gallery=name)
                with store.begin_change(audit_entry, erases=True) as connection:
                    if gallery := galleries.find_gallery(connection, name):
                        pseudonyms = store.matches.erase_expired_matches(
                            connection, gallery, retention, now
                        )
                        audit_entry.add_subjects(Involvement.CHANGED, pseudonyms)
