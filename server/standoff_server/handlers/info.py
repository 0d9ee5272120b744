"""GetInfo and GetStatus."""

from collections.abc import Collection
from contextlib import suppress

from standoff.v1 import reviews_pb2, watch_pb2
from standoff.v1 import standoff_pb2 as pb
from standoff_server.converters import responses
from standoff_server.errors import AuthorizationError
from standoff_server.handlers.watch import ConnectedCamera
from standoff_server.index.manager import IndexManager
from standoff_server.inference.pool import InferencePool
from standoff_server.jobs.models import describe_models
from standoff_server.middleware.admission import AdmissionController
from standoff_server.middleware.authorization import authorize_key
from standoff_server.middleware.context import RequestContext
from standoff_server.services.cameras import get_camera_states
from standoff_server.store.store import Store
from standoff_server.workers.fair_queue import WorkloadClass
from standoff_server.workers.scheduler import Scheduler


class InfoHandlers:
    def __init__(
        self,
        store: Store,
        scheduler: Scheduler,
        indexes: IndexManager,
        inference: InferencePool,
        admission: AdmissionController,
        connected_cameras: Collection[ConnectedCamera],
    ) -> None:
        self._store, self._scheduler, self._indexes = store, scheduler, indexes
        self._inference = inference
        self._admission, self._connected_cameras = admission, connected_cameras

    async def describe_server(self) -> pb.GetInfoResponse:
        """Describe the models and devices. Only a worker knows what actually loaded."""
        info = await self._scheduler.submit(WorkloadClass.ADMIN, describe_models)
        uses_gpu = "cuda" in self._indexes.list_gallery_devices().values()
        info.index_device = "cuda" if uses_gpu else "cpu"
        info.device_fallback = self._inference.fallback_reason
        return info

    async def get_info(
        self, request: pb.GetInfoRequest, context: RequestContext
    ) -> pb.GetInfoResponse:
        """Describe the server, and the device of each gallery that the key may access."""
        info = await self.describe_server()
        for name, device in self._indexes.list_gallery_devices().items():
            with suppress(AuthorizationError):
                authorize_key(context.key, None, name)
                info.gallery_devices[name] = device
        return info

    async def get_status(
        self, request: reviews_pb2.GetStatusRequest, context: RequestContext
    ) -> reviews_pb2.GetStatusResponse:
        """Report this replica's load, and the cameras of the galleries that the key may access."""
        cameras = {
            (camera.gallery_name, camera.camera): reviews_pb2.WatchedCamera(
                connected_at=responses.build_timestamp(camera.connected_at),
                frames=camera.frame_count,
                state=watch_pb2.CAMERA_STATE_UP,
            )
            for camera in self._connected_cameras
        }
        for names, report in (await context.run_in_thread(get_camera_states, self._store)).items():
            cameras.setdefault(names, reviews_pb2.WatchedCamera()).MergeFrom(
                reviews_pb2.WatchedCamera(
                    state=watch_pb2.CameraState.Value(f"CAMERA_STATE_{report.state.upper()}"),
                    state_detail=report.detail,
                    last_frame_at=responses.build_timestamp(report.last_frame_at),
                )
            )
        for names, message in cameras.items():
            message.gallery, message.camera = names
        return reviews_pb2.GetStatusResponse(
            workers=self._scheduler.healthy_worker_count,
            calls=self._admission.admitted_count - 1,  # excludes this request
            call_limit=self._admission.capacities[WorkloadClass.SINGLE],
            cameras=[
                cameras[names] for names in sorted(cameras) if context.key.can_access(names[0])
            ],
        )
