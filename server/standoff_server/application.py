"""The composition root: constructs the API process's components, and starts and stops them."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from standoff_models.modalities import Modality
from standoff_models.packs.registry import ModelRegistry
from standoff_server import telemetry
from standoff_server.errors import ServiceError
from standoff_server.handlers.audit import AuditHandlers
from standoff_server.handlers.enrollment import EnrollmentHandlers
from standoff_server.handlers.galleries import GalleryHandlers
from standoff_server.handlers.identification import IdentificationHandlers
from standoff_server.handlers.info import InfoHandlers
from standoff_server.handlers.keys import KeyHandlers
from standoff_server.handlers.reviews import ReviewHandlers
from standoff_server.handlers.streams import StreamHandlers
from standoff_server.handlers.subjects import SubjectHandlers
from standoff_server.handlers.table import build_handler_table
from standoff_server.handlers.transfer import TransferHandlers
from standoff_server.handlers.verification import VerificationHandlers
from standoff_server.handlers.watch import ConnectedCamera, WatchHandlers
from standoff_server.index.manager import IndexManager
from standoff_server.inference.pool import InferencePool
from standoff_server.maintenance.backfills import BackfillTasks
from standoff_server.maintenance.expiry import ExpiryTasks
from standoff_server.maintenance.reindexing import Reindexer
from standoff_server.maintenance.runner import INTERVAL_SECONDS, MaintenanceRunner, wait_for_event
from standoff_server.middleware.admission import AdmissionController
from standoff_server.middleware.authentication import Authenticator, load_local_admin_secret
from standoff_server.middleware.dispatcher import RequestDispatcher
from standoff_server.services.api_keys import ApiKeyService
from standoff_server.services.encoding import EncodingService
from standoff_server.services.galleries import GalleryService
from standoff_server.services.model_downloads import ModelDownloader
from standoff_server.services.subjects import SubjectService
from standoff_server.services.transfer import TransferService
from standoff_server.settings import Settings
from standoff_server.store.db.migrations import format_1_data
from standoff_server.store.store import Store
from standoff_server.workers.connection import WorkerLauncher, launch_worker_process
from standoff_server.workers.scheduler import Scheduler

_ADMITTED_REQUESTS_PER_WORKER = 8
log = logging.getLogger(__name__)


class ServerApplication:
    """The API process, which owns the store, the index and the keys. Workers own the models.

    Each component receives its dependencies as arguments. None receives this object.
    """

    def __init__(
        self,
        settings: Settings,
        model_registry: ModelRegistry | None = None,
        launch_worker: WorkerLauncher = launch_worker_process,
    ) -> None:
        model_registry = model_registry or ModelRegistry(settings.pack, settings.models)
        self.model_registry = model_registry
        for model in model_registry.hub_models:
            if model.role.modality is not Modality.BODY:  # These are downloaded on first use.
                model_registry.resolve_weights(model_registry.entries[model.role])
        api_key = settings.api_key
        admin_secret = api_key.get_secret_value() if api_key else load_local_admin_secret()

        self.inference = inference = InferencePool(settings)
        self.store = store = Store(settings, serving=True)
        gpu = inference if inference.processes else None
        self.indexes = indexes = IndexManager(store, settings.data, gpu)
        self.scheduler = scheduler = Scheduler(
            settings, launch_worker, indexes.connect_reader, inference.connectors
        )
        format_1_data.rename_template_spaces(store.database, model_registry.renamed_spaces)

        self.gallery_service = gallery_service = GalleryService(store, indexes, model_registry)
        subject_service = SubjectService(store, gallery_service)
        encoding_service = EncodingService(model_registry, scheduler.submit_from_thread)

        self.expiry = ExpiryTasks(store, gallery_service)
        reindexer = Reindexer(encoding_service, store)
        self._backfills = BackfillTasks(store.database, gallery_service, reindexer, scheduler)
        self.maintenance = MaintenanceRunner(store, gallery_service, self.expiry, self._backfills)

        self.admission = AdmissionController(
            settings.queue or _ADMITTED_REQUESTS_PER_WORKER * scheduler.worker_count
        )
        connected_cameras: set[ConnectedCamera] = set()
        self.info_handlers = InfoHandlers(
            store, scheduler, indexes, inference, self.admission, connected_cameras
        )
        handlers = build_handler_table(
            audit=AuditHandlers(store, subject_service),
            enrollment=EnrollmentHandlers(store, gallery_service, model_registry),
            galleries=GalleryHandlers(gallery_service),
            identification=IdentificationHandlers(store),
            info=self.info_handlers,
            keys=KeyHandlers(ApiKeyService(store)),
            reviews=ReviewHandlers(store, gallery_service),
            streams=StreamHandlers(store),
            subjects=SubjectHandlers(store, gallery_service, subject_service),
            transfer=TransferHandlers(TransferService(store, gallery_service, encoding_service)),
            verification=VerificationHandlers(store),
            watch=WatchHandlers(store, connected_cameras),
        )
        self._authenticator = Authenticator(store.database, admin_secret)
        self._downloader = ModelDownloader(model_registry)
        self.dispatcher = RequestDispatcher(
            handlers,
            self._authenticator,
            self.admission,
            scheduler,
            store.audit,
            self._downloader.translate_error,
        )

    @property
    def is_ready(self) -> bool:
        """Whether storage, the audit log, every GPU and at least one worker are healthy."""
        if self.maintenance.is_storage_failing or self.store.audit.stalled:
            return False
        return self.inference.is_ready and self.scheduler.healthy_worker_count > 0

    @asynccontextmanager
    async def run_services(self) -> AsyncIterator[None]:
        """Run the workers and maintenance while transports serve. Close everything on exit."""
        for modality, reason in self.model_registry.stale_calibrations.items():
            log.warning("the %s calibration is stale and is not used: %s", modality, reason)
        admission, scheduler = self.admission, self.scheduler
        telemetry.ADMITTED_CALLS.set_function(lambda: admission.admitted_count)
        telemetry.OPEN_STREAMS.set_function(lambda: admission.stream_count)
        telemetry.READY_WORKERS.set_function(lambda: scheduler.healthy_worker_count)
        self.store.audit.set_linger_condition(
            lambda: admission.admitted_count > scheduler.worker_count
        )
        stop_event = asyncio.Event()
        # The first run loads the index, concurrently with worker startup.
        initial_run = asyncio.create_task(asyncio.to_thread(self.maintenance.run_storage_tasks))
        tasks = [initial_run]
        try:
            async with scheduler.run_workers():
                await initial_run
                await asyncio.to_thread(self._backfills.backfill_templates)
                tasks += self.maintenance.start_loops(stop_event)
                tasks.append(asyncio.create_task(self._poll_revoked_keys(stop_event)))
                try:
                    yield
                finally:
                    stop_event.set()
        finally:
            await asyncio.gather(*tasks, return_exceptions=True)
            await asyncio.to_thread(self._close_components)

    async def _poll_revoked_keys(self, stop_event: asyncio.Event) -> None:
        while not await wait_for_event(stop_event, INTERVAL_SECONDS):
            with suppress(ServiceError):  # Maintenance reports database outages.
                await self.dispatcher.abort_revoked_streams()

    def _close_components(self) -> None:
        self.dispatcher.close()
        self._downloader.close()
        self._authenticator.close()
        try:
            self.maintenance.run_storage_tasks()
            self.indexes.save_snapshots()
        except Exception:
            log.exception("index snapshots were not saved; the next start reads the database")
        self.indexes.close()
        self.inference.close()
        self.store.close()
