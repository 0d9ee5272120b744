"""Backfills that need the models: missing templates, and missing quality flags."""

from contextlib import suppress

from standoff_server.errors import ResourceNotFoundError
from standoff_server.jobs.quality_flags import compute_quality_flags
from standoff_server.maintenance.reindexing import Reindexer
from standoff_server.services.galleries import GalleryService
from standoff_server.store.db.database import Database
from standoff_server.store.db.migrations import format_1_data
from standoff_server.store.repositories import quality_flags
from standoff_server.workers.scheduler import Scheduler

_PHOTOS_PER_JOB = 8  # Jobs are not preempted, so a long one would delay requests.
_PHOTOS_PER_COMMIT = 64


class BackfillTasks:
    def __init__(
        self,
        database: Database,
        gallery_service: GalleryService,
        reindexer: Reindexer,
        scheduler: Scheduler,
    ) -> None:
        self._database, self._gallery_service = database, gallery_service
        self._reindexer, self._scheduler = reindexer, scheduler

    def backfill_templates(self) -> None:
        """Encode and index the photos that servers with other models enrolled."""
        for gallery in self._gallery_service.list_galleries():
            with suppress(ResourceNotFoundError):
                if self._reindexer.backfill_templates(gallery):
                    updated_gallery = self._gallery_service.get_gallery(gallery.name)
                    self._gallery_service.sync_index(updated_gallery)

    def backfill_quality_flags(self) -> bool:
        """Flag one batch of photos that have no quality flag. Return whether there were any."""
        quality_flags.reset_orphaned_flags(self._database)
        photos = format_1_data.list_unchecked_photos(self._database.lookups, _PHOTOS_PER_COMMIT)
        flags: dict[int, quality_flags.QualityFlag] = {}
        for start in range(0, len(photos), _PHOTOS_PER_JOB):
            chunk = photos[start : start + _PHOTOS_PER_JOB]
            flags |= self._scheduler.submit_from_thread(compute_quality_flags, chunk)
        if flags:
            with self._database.begin_write() as connection:
                quality_flags.set_quality_flags(connection, flags)
        return bool(flags)
