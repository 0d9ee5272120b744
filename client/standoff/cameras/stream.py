"""The `Watch` RPC client for one camera: pipelines frames and fails over between replicas."""

import logging
import math
import queue
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING

import grpc

from standoff import errors
from standoff.cameras.deltas import DeltaEncoder
from standoff.cameras.feed import CameraLost, FrameBuffer, SourceEnded
from standoff.cameras.health import HealthMonitor
from standoff.cameras.open_sightings import OpenSightings
from standoff.cameras.sightings import Gap, HealthEvent, Sighting
from standoff.cameras.sources import TimedFrame
from standoff.connection import Connection, create_rpc_callable, serialize_request
from standoff.streams import BlockingStreamCall
from standoff.v1 import standoff_pb2 as pb
from standoff.v1 import watch_pb2

if TYPE_CHECKING:
    from standoff.cameras.annotation import Annotator

type CameraEvent = Sighting | Gap | HealthEvent

_logger = logging.getLogger("standoff.cameras")
# Pipeline depth: one frame in detection, one in encoding and one in transit.
_MAX_FRAMES_IN_FLIGHT = 3
_POLL_SECONDS = 0.2
_INITIAL_CONNECT_TIMEOUT_SECONDS = 2.0
_SERVER_OUTAGE_SECONDS = 2.0  # A failover that takes longer makes the camera's state "down".
_STATE_REPORT_SECONDS = 10.0
# Every replica would return the same error.
NON_RETRYABLE_ERRORS = (
    errors.InvalidArgumentError,
    errors.NotFoundError,
    errors.FailedPreconditionError,
    errors.UnauthenticatedError,
    errors.PermissionDeniedError,
)


class _ReplicaError(Exception):
    """Wraps the failure of an RPC, to distinguish it from errors of the source."""

    def __init__(self, error: errors.StandoffError) -> None:
        self.error = error


class CameraStream:
    """Streams one camera's frames to a replica, and emits its sightings, gaps and health."""

    def __init__(
        self,
        connection: Connection,
        base_request: watch_pb2.WatchRequest,
        buffer: FrameBuffer,
        emit_event: Callable[[CameraEvent], None],
        annotator: Annotator | None,
    ) -> None:
        """Create the stream. `base_request` holds the gallery and the settings."""
        self.status, self._ledger = buffer.status, buffer.ledger
        self._connection, self._base_request, self._buffer = connection, base_request, buffer
        self._settings = base_request.settings
        self._is_thermal = self._settings.modality == pb.MODALITY_THERMAL
        self._emit_event, self._annotator = emit_event, annotator
        self._sightings = OpenSightings(emit_event)
        self._health = HealthMonitor(self.status, emit_event)
        self._deltas = DeltaEncoder()
        self._replica_counter = next(connection.round_robin_counter)
        self._pending_frames = deque[TimedFrame]()
        self._boundary: CameraLost | SourceEnded | None = None  # follows the pending frames
        self._failure_count, self._first_failure_time = 0, 0.0
        self._first_frame_error: errors.StandoffError | None = None
        self._has_response = False
        self._reported_drop_count = 0
        self._reported_state: str | None = None
        self._next_report_time = -math.inf
        self._call: BlockingStreamCall | None = None
        self._stopping, self._cancelled = threading.Event(), threading.Event()

    def stop(self) -> None:
        """Stop gracefully, as if the source had ended."""
        self._stopping.set()
        self._buffer.stop()

    def cancel(self) -> None:
        """Stop immediately, cancelling the RPC in progress."""
        self._cancelled.set()
        self.stop()
        if call := self._call:
            call.close()

    def check_settings(self) -> bool:
        """Send the settings and the state with no frame; return whether a replica answered.

        Raises:
            StandoffError: The server rejected the settings, a gallery or the key.
        """
        try:
            with self._open_call() as call:
                call.send(self._serialize_request(None))
                call.send(None)
                self._receive_response(call)
                self._receive_response(call)
        except _ReplicaError as failure:
            if isinstance(failure.error, NON_RETRYABLE_ERRORS):
                raise failure.error from None
            self._replica_counter += 1
            return False
        return True

    def run(self) -> None:
        """Stream frames until the source ends; raise the error if it ends abnormally."""
        self._buffer.start()
        is_complete = False
        try:
            while not self._cancelled.is_set():
                boundary = self._run_to_boundary()
                if isinstance(boundary, CameraLost):
                    self._sightings.finalize_all()
                    self._ledger.record_interruption("camera", boundary.cause)
                    self._health.record_outage(boundary.cause)
                elif isinstance(boundary, SourceEnded):
                    if boundary.error:
                        raise boundary.error
                    is_complete = not self._stopping.is_set()
                    if self._first_frame_error and not self.status.frames:
                        raise self._first_frame_error
                    return
        except Exception as error:
            if not self._stopping.is_set():
                self._health.record_outage(str(error))
            raise
        finally:
            self._buffer.stop()
            self._sightings.finalize_all()
            if gap := self._ledger.close(self._get_end_time(), is_complete):
                self._emit_event(gap)
            if self._annotator:
                self._annotator.close()

    def _get_end_time(self) -> float:
        """Return the time up to which the source should have been examined."""
        status = self.status
        if status.live and (status.lost or status.state == "down"):
            return time.time()
        if status.live or self._stopping.is_set() or not status.frames:
            return status.position or 0.0
        return max(status.duration or 0.0, status.position or 0.0)

    def _run_to_boundary(self) -> CameraLost | SourceEnded | None:
        """Stream frames up to the next boundary and return it, or None if the replica failed."""
        if not (self._pending_frames or self._boundary):
            self._take_frame(self._report_state_change)
        if self._pending_frames:
            try:
                self._stream_frames()
            except _ReplicaError as failure:
                self._fail_over(failure.error)
                return None
        boundary, self._boundary = self._boundary, None
        return boundary

    def _take_frame(self, while_idle: Callable[[], None] | None) -> TimedFrame | None:
        """Move the next buffered frame to `_pending_frames` and return it, or record a boundary.

        With `while_idle`, wait for the next item, and call that function periodically meanwhile.
        """
        item = self._buffer.get_item(0)
        while item is None and while_idle:
            self._require_open_client()
            self._health.update_state()
            while_idle()
            item = self._buffer.get_item(_POLL_SECONDS)
        if isinstance(item, TimedFrame):
            self._ledger.set_start(item.time)
            self._pending_frames.append(item)
            return item
        self._boundary = item
        return None

    def _report_state_change(self) -> None:
        """While no RPC is open, tell the server of a new state, such as why the camera is down."""
        state = self.status.state
        if state != self._reported_state and time.monotonic() >= self._next_report_time:
            if self.check_settings():
                self._reported_state = state
            else:
                self._next_report_time = time.monotonic() + _STATE_REPORT_SECONDS

    def _require_open_client(self) -> None:
        if self._connection.closed:
            raise errors.StandoffError("the client is closed", "CLOSED")

    @contextmanager
    def _open_call(self) -> Iterator[BlockingStreamCall]:
        """Open an RPC to the current replica, and raise its failure as `_ReplicaError`."""
        replica_index = self._replica_counter % len(self._connection.addresses)
        address = self._connection.addresses[replica_index]
        self._settings.recording = not self.status.live
        self._deltas.reset_reference()
        try:
            with self._connection.open_blocking_channel(replica_index) as channel:
                rpc = create_rpc_callable(channel, watch_pb2.WatchRequest)
                with closing(BlockingStreamCall(rpc, self._connection.build_metadata())) as call:
                    self._call = call
                    yield call
        except grpc.RpcError as error:
            raise _ReplicaError(errors.convert_rpc_error(error, address)) from None
        except EOFError:
            raise _ReplicaError(errors.UnavailableError(f"{address} stopped responding")) from None

    def _stream_frames(self) -> None:
        """Run one RPC: send frames up to the next boundary, then receive the final sightings."""
        self._reported_state = None
        with self._open_call() as call:
            last_request_time = time.monotonic()

            def keep_alive() -> None:
                nonlocal last_request_time
                if time.monotonic() - last_request_time > _STATE_REPORT_SECONDS:
                    last_request_time = time.monotonic()
                    call.send(self._serialize_request(None))
                    self._process_sightings(self._receive_response(call))

            for frame in self._pending_frames:
                call.send(self._serialize_request(frame))
            while self._pending_frames or not self._boundary:
                while not self._boundary and len(self._pending_frames) < _MAX_FRAMES_IN_FLIGHT:
                    next_frame = self._take_frame(None if self._pending_frames else keep_alive)
                    if not next_frame:
                        break
                    call.send(self._serialize_request(next_frame))
                    last_request_time = time.monotonic()
                if self._pending_frames:
                    response = self._receive_response(call)
                    self._handle_frame_response(self._pending_frames.popleft(), response)
            call.send(None)
            self._process_sightings(self._receive_response(call))

    def _serialize_request(self, frame: TimedFrame | None) -> bytes:
        """Serialize the request for `frame`, or with None a report of the camera's state."""
        request = watch_pb2.WatchRequest(time=frame.time if frame else self.status.position or 0.0)
        state = self.status.state or ("up" if frame and self.status.live else None)
        if state:
            request.state = watch_pb2.CameraState.Value(f"CAMERA_STATE_{state.upper()}")
            request.state_detail = self._health.detail
        if frame:
            drop_count = self.status.skipped["overload"]
            request.dropped_frames = drop_count - self._reported_drop_count
            self._reported_drop_count = drop_count
            self._set_content(request, frame)
        request.MergeFrom(self._base_request)
        return serialize_request(request)

    def _set_content(self, request: watch_pb2.WatchRequest, frame: TimedFrame) -> None:
        if isinstance(frame.image, pb.Image):
            request.frame.CopyFrom(frame.image)
            return
        if not self._settings.reference_width:  # It outlasts reconnections at another resolution.
            self._settings.reference_width, self._settings.reference_height = frame.image.size
        if self._is_thermal:  # The server stretches the contrast, so no change is too small.
            self._deltas.reset_reference()
        self._deltas.set_content(request, frame.image)

    def _receive_response(self, call: BlockingStreamCall) -> watch_pb2.WatchResponse:
        deadline, response = time.monotonic() + self._connection.timeout, None
        while not self._cancelled.is_set() and time.monotonic() < deadline:
            with suppress(queue.Empty):
                response = call.receive(min(_POLL_SECONDS, self._connection.timeout))
                break
            self._health.update_state()
        if isinstance(response, grpc.RpcError):
            raise response
        if not isinstance(response, watch_pb2.WatchResponse):
            raise EOFError
        self._has_response = True
        for warning in response.warnings:
            if warning.message not in self.status.warnings:
                self.status.warnings.append(warning.message)
                _logger.warning("%s: %s", self.status.name, warning.message)
        return response

    def _process_sightings(self, response: watch_pb2.WatchResponse) -> None:
        self._sightings.process_response(response, self._settings, self.status.position or 0.0)

    def _handle_frame_response(self, frame: TimedFrame, response: watch_pb2.WatchResponse) -> None:
        self._require_open_client()
        self._failure_count = 0
        if response.faces or response.error_reason:
            # A tracked person's template gains from every frame, however little it changed.
            self._deltas.reset_reference()
        if response.error_reason:
            self._record_unusable_frame(frame, response)
            self._process_sightings(response)
            return
        if gap := self._ledger.record_examined(frame.time):
            self._emit_event(gap)
        self.status.small_faces += response.small_faces
        luma = None if isinstance(frame.image, pb.Image) else frame.image.luma
        if self.status.live:
            self._health.record_frame(luma, not self._is_thermal, bool(response.faces))
        self._process_sightings(response)
        if self._annotator:
            people = [(face, self._sightings.find_match(face.sighting)) for face in response.faces]
            self._annotator.write_frame(frame, people)

    def _record_unusable_frame(self, frame: TimedFrame, response: watch_pb2.WatchResponse) -> None:
        self._ledger.count_skipped("unusable", timestamp=frame.time)
        if self._first_frame_error is None:
            self._first_frame_error = errors.InvalidArgumentError(
                response.error_message, response.error_reason
            )
            _logger.warning("%s: unusable frame: %s", self.status.name, self._first_frame_error)

    def _fail_over(self, error: errors.StandoffError) -> None:
        """Select the next replica and back off; raise `error` if it must not be retried."""
        if self._cancelled.is_set():
            return
        if isinstance(error, NON_RETRYABLE_ERRORS):
            raise error from None
        self._sightings.interrupt()
        if not self._failure_count:
            self._first_failure_time = time.monotonic()
        self._failure_count += 1
        self._replica_counter += 1
        round_count, round_position = divmod(self._failure_count, len(self._connection.addresses))
        elapsed = time.monotonic() - self._first_failure_time
        retry_timeout = self._get_retry_timeout(error)
        if round_count and elapsed > retry_timeout:
            raise error from None
        if self._has_response or retry_timeout == math.inf:
            if self._failure_count == 1:
                _logger.warning("%s: %s; retrying", self.status.name, error)
            self._ledger.record_interruption("server", str(error))
        if elapsed > _SERVER_OUTAGE_SECONDS:
            self._health.record_outage(str(error))
        while self.status.live and self._failure_count > 1 and self._pending_frames:
            self._ledger.count_skipped("server_lost", timestamp=self._pending_frames.popleft().time)
        if not round_position:
            self._cancelled.wait(random.uniform(0.5, 1) * 0.05 * 2 ** min(round_count, 5))

    def _get_retry_timeout(self, error: errors.StandoffError) -> float:
        """Return for how many seconds to retry while every replica fails."""
        if self._stopping.is_set():
            return 0
        if self.status.live and (self._has_response or self._buffer.retries_first_connection):
            return math.inf
        if not self._has_response and isinstance(error, errors.UnavailableError):
            return _INITIAL_CONNECT_TIMEOUT_SECONDS
        return self._connection.timeout
