"""Watch: receives a camera's frames, and streams sightings back.

A frame goes to one worker, which detects its people. Only their crops go on to the tracking job,
which overlaps the next frame's detection, so one camera can use two workers.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, replace

from standoff.v1 import watch_pb2
from standoff_models.tracking.clock import FrameCadence, FrameClock
from standoff_server.converters.watch import WatchSpec, parse_watch_spec, validate_watch_request
from standoff_server.handlers.watch.records import CameraStateRecorder, SightingRecorder
from standoff_server.handlers.watch.view_monitor import ViewMonitor
from standoff_server.jobs.watch import (
    ScanOutput,
    check_galleries,
    scan_frame,
    track_people,
)
from standoff_server.middleware.authorization import authorize_key
from standoff_server.middleware.context import RequestContext
from standoff_server.store.store import Store
from standoff_server.workers.scheduler import PinnedWorker

_MAX_CLOCK_SKEW_SECONDS = 3600  # A live stream's times are not Unix time if they differ by more.


@dataclass(eq=False)
class ConnectedCamera:
    """A Watch stream that this replica is serving, in one of its galleries."""

    gallery_name: str
    camera: str
    connected_at: float
    frame_count: int = 0


@dataclass(frozen=True)
class _ScannedRequest:
    scan: ScanOutput
    timing: FrameCadence | None  # None for a request with no frame


type _ScanQueue = asyncio.Queue[_ScannedRequest | Exception | None]


def _authorize_galleries(context: RequestContext, spec: WatchSpec) -> None:
    """Authorize the galleries after the first, which the dispatcher has authorized."""
    for gallery_name in spec.gallery_names[1:]:
        authorize_key(context.key, "match", gallery_name)


class _ScanStage:
    """Runs the scan job on a pinned worker, and rebalances while nobody is in view."""

    def __init__(self, context: RequestContext, spec: WatchSpec) -> None:
        self._context, self._spec = context, spec
        self._pin = AsyncExitStack()
        self._worker: PinnedWorker | None = None
        self._clock, self._scan = FrameClock(), ScanOutput()

    async def scan_request(self, request: watch_pb2.WatchRequest) -> _ScannedRequest:
        content = request.WhichOneof("content")
        if content is None:
            return _ScannedRequest(ScanOutput(), None)
        timing = self._clock.time_frame(request.time, follows_drop=request.dropped_frames > 0)
        if content == "frame" or request.delta.patches or not self._scan.is_settled:
            worker = await self._get_worker(can_move=content == "frame" and not self._scan.people)
            self._scan = await worker.run_job(scan_frame, self._spec, request, timing)
        return _ScannedRequest(self._scan, timing)

    async def aclose(self) -> None:
        await self._pin.aclose()

    async def _get_worker(self, *, can_move: bool) -> PinnedWorker:
        reference_size = self._scan.reference_size
        if self._worker and can_move and reference_size and self._worker.should_rebalance():
            view = replace(self._spec.view, reference_size=reference_size)
            self._spec, self._worker = replace(self._spec, view=view), None
            await self._pin.aclose()
        if self._worker is None:
            self._worker = await self._pin.enter_async_context(self._context.pin_worker())
        return self._worker


async def _run_scan_loop(
    context: RequestContext,
    spec: WatchSpec,
    state_recorder: CameraStateRecorder,
    first_request: watch_pb2.WatchRequest,
    requests: AsyncIterator[watch_pb2.WatchRequest],
    scan_queue: _ScanQueue,
) -> None:
    """Put each request's scan on `scan_queue`, followed by None.

    An error is queued instead of raised, so that the frames before it get their responses.
    """
    request: watch_pb2.WatchRequest | None = first_request
    try:
        async with aclosing(_ScanStage(context, spec)) as stage:
            while request is not None:
                validate_watch_request(request, spec)
                _authorize_galleries(context, spec)
                await state_recorder.record_request(request)
                await scan_queue.put(await stage.scan_request(request))
                request = await anext(requests, None)
    except Exception as error:
        await scan_queue.put(error)
    else:
        await scan_queue.put(None)


class _TrackingStage:
    """Runs the tracking job on a worker that is pinned only while the camera has tracks."""

    def __init__(self, context: RequestContext, store: Store, spec: WatchSpec) -> None:
        self._context, self._spec = context, spec
        self._recorder = SightingRecorder(context, store, spec)
        self._pin = AsyncExitStack()
        self._worker: PinnedWorker | None = None
        self._frame_time = 0.0

    async def track_frame(self, scan: ScanOutput, timing: FrameCadence) -> watch_pb2.WatchResponse:
        self._frame_time = timing.time
        if scan.people and not self._worker:
            self._worker = await self._pin.enter_async_context(self._context.pin_worker())
            skew = time.time() - timing.time
            self._recorder.clock_offset = skew if abs(skew) > _MAX_CLOCK_SKEW_SECONDS else 0.0
        response = await self._run_tracker(scan, timing)
        response.small_faces, response.rotation = scan.small_face_count, scan.rotation
        if scan.error:
            response.error_reason, response.error_message = scan.error
        return response

    async def end_all_tracks(self) -> watch_pb2.WatchResponse:
        return await self._run_tracker(ScanOutput(), None)

    async def aclose(self) -> None:
        """Release the worker, and record the sightings that are still open."""
        await self._pin.aclose()
        await self._recorder.record_interrupted_sightings()

    async def _run_tracker(
        self, scan: ScanOutput, timing: FrameCadence | None
    ) -> watch_pb2.WatchResponse:
        if not self._worker:
            return watch_pb2.WatchResponse()
        output = await self._worker.run_job(
            track_people, self._spec, self._recorder.clock_offset, scan.people, timing
        )
        await self._recorder.record_output(output, self._frame_time)
        if not output.has_tracks:
            self._worker = None
            await self._pin.aclose()
        return output.response


async def _cancel_task(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])


class WatchHandlers:
    def __init__(self, store: Store, connected_cameras: set[ConnectedCamera]) -> None:
        """Each stream is listed in `connected_cameras` while it is open."""
        self._store, self._connected_cameras = store, connected_cameras

    async def watch(
        self, requests: AsyncIterator[watch_pb2.WatchRequest], context: RequestContext
    ) -> AsyncIterator[watch_pb2.WatchResponse]:
        """Yield a response for each request, and a last one that ends all sightings."""
        first_request = await anext(requests, None)
        if first_request is None:
            yield watch_pb2.WatchResponse()
            return
        spec = parse_watch_spec(first_request, context.key.name)
        context.audit_entry.camera = spec.camera
        _authorize_galleries(context, spec)
        warnings = await context.run_job(check_galleries, spec)
        cameras = [ConnectedCamera(name, spec.camera, time.time()) for name in spec.gallery_names]
        state_recorder = CameraStateRecorder(context, self._store, spec)
        tracking = _TrackingStage(context, self._store, spec)
        monitor = ViewMonitor(spec.view.min_face)
        scan_queue: _ScanQueue = asyncio.Queue(1)
        async with AsyncExitStack() as cleanup:
            cleanup.push_async_callback(state_recorder.record_stream_end)
            cleanup.push_async_callback(tracking.aclose)
            scan_task = asyncio.create_task(
                _run_scan_loop(context, spec, state_recorder, first_request, requests, scan_queue)
            )
            cleanup.push_async_callback(_cancel_task, scan_task)
            self._connected_cameras.update(cameras)
            cleanup.callback(self._connected_cameras.difference_update, cameras)
            while scanned := await scan_queue.get():
                if isinstance(scanned, Exception):
                    raise scanned
                response = watch_pb2.WatchResponse()
                if scanned.timing:
                    response = await tracking.track_frame(scanned.scan, scanned.timing)
                    warnings += monitor.check_frame(scanned.scan, scanned.timing.time)
                    for camera in cameras:
                        camera.frame_count += 1
                response.warnings.extend(warnings)
                warnings = []
                yield response
            response = await tracking.end_all_tracks()
            response.warnings.extend(monitor.check_face_sizes())
            yield response
