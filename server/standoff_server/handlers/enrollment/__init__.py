"""Enroll: workers encode and check the photos, and a thread stores those that are accepted."""

from contextlib import suppress

from standoff.v1 import standoff_pb2 as pb
from standoff_models.packs.registry import ModelRegistry
from standoff_server.handlers.enrollment.operation import ConcurrentChangeError, EnrollOperation
from standoff_server.middleware.context import RequestContext
from standoff_server.services.galleries import GalleryService
from standoff_server.store.store import Store


class EnrollmentHandlers:
    def __init__(
        self, store: Store, gallery_service: GalleryService, model_registry: ModelRegistry
    ) -> None:
        self._store, self._gallery_service = store, gallery_service
        self._model_registry = model_registry

    async def enroll(self, request: pb.EnrollRequest, context: RequestContext) -> pb.EnrollResponse:
        """Add photos to a subject, creating the subject if necessary."""
        operation = EnrollOperation(
            self._store, self._gallery_service, self._model_registry, request, context
        )
        while True:
            with suppress(ConcurrentChangeError):
                return await operation.run_attempt()
