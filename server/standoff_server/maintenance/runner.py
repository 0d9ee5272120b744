"""The periodic loops that run the maintenance tasks."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from standoff_server.maintenance.backfills import BackfillTasks
from standoff_server.maintenance.expiry import ExpiryTasks
from standoff_server.services.galleries import GalleryService
from standoff_server.store.store import Store

INTERVAL_SECONDS = 1.0
log = logging.getLogger(__name__)


async def wait_for_event(event: asyncio.Event, timeout: float) -> bool:
    """Wait up to `timeout` seconds for `event`, and return whether it is set."""
    with suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), timeout)
    return event.is_set()


class MaintenanceRunner:
    """Runs storage and encoding tasks in separate loops, so busy workers never delay erasure."""

    def __init__(
        self,
        store: Store,
        gallery_service: GalleryService,
        expiry: ExpiryTasks,
        backfills: BackfillTasks,
    ) -> None:
        self._store, self._gallery_service = store, gallery_service
        self._expiry, self._backfills = expiry, backfills
        self._failing_tasks: set[Callable[[], object]] = set()

    @property
    def is_storage_failing(self) -> bool:
        """Whether the latest periodic run of `run_storage_tasks` raised an error."""
        return self.run_storage_tasks in self._failing_tasks

    def run_storage_tasks(self) -> None:
        """Erase expired data, sync the indexes, and complete writes that an outage interrupted."""
        try:
            self._expiry.erase_expired_galleries()
            self._gallery_service.sync_all_indexes()
            self._expiry.erase_expired_reviews()
        finally:
            self._store.run_maintenance()

    def run_encoding_tasks(self) -> bool:
        """Run the backfills, and return whether more work may be pending."""
        self._backfills.backfill_templates()
        return self._backfills.backfill_quality_flags()

    def start_loops(self, stop_event: asyncio.Event) -> list[asyncio.Task[None]]:
        """Start both loops. They end after `stop_event` is set."""
        return [
            asyncio.create_task(self._repeat_task(self.run_storage_tasks, stop_event)),
            asyncio.create_task(self._repeat_task(self.run_encoding_tasks, stop_event)),
        ]

    async def _repeat_task(self, task: Callable[[], object], stop_event: asyncio.Event) -> None:
        """Run `task` in a thread every `INTERVAL_SECONDS`, or immediately after it returns True."""
        has_more_work = False
        while not await wait_for_event(stop_event, 0 if has_more_work else INTERVAL_SECONDS):
            try:
                has_more_work = bool(await asyncio.to_thread(task))
                self._failing_tasks.discard(task)
            except Exception as error:
                if task not in self._failing_tasks and not stop_event.is_set():
                    log.error("maintenance failed: %s", error)
                self._failing_tasks.add(task)
                has_more_work = False
