"""Limits on concurrent requests of each workload class, and on buffered request bytes."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from standoff.arrays import MAX_MESSAGE_BYTES
from standoff_server.errors import CapacityExceededError, ServiceError
from standoff_server.workers.fair_queue import WorkloadClass

MAX_STREAMS = 128
_MAX_ADMIN_REQUESTS = 64
# Large requests share only a part of the budget, so that they cannot delay normal ones.
_LARGE_REQUEST_BYTES = 16 * 2**20
_MAX_LARGE_BUFFERED_BYTES = 2 * MAX_MESSAGE_BYTES
MAX_BUFFERED_BYTES = _MAX_LARGE_BUFFERED_BYTES + 128 * 2**20
# A request of at most this size never waits, so revocations and erasures always get through.
_SMALL_REQUEST_BYTES = 2**16
# While other requests wait for the budget, an upload must keep this rate after a grace period.
_MIN_UPLOAD_BYTES_PER_SECOND = 2**20
_UPLOAD_GRACE_SECONDS = 10.0
_UPLOAD_CHECK_SECONDS = 1.0


@dataclass(eq=False)
class OpenStream:
    """A streaming RPC in progress."""

    secret: str
    cancel_scope: asyncio.Timeout  # has no deadline until `abort_stream` sets one
    is_idle: bool = True  # waiting for its next request
    abort_error: ServiceError | None = None

    def abort_stream(self, error: ServiceError) -> None:
        """Cancel the stream's handler, and report `error` to its caller."""
        if self.abort_error is None and not self.cancel_scope.expired():
            self.abort_error = error
            self.cancel_scope.reschedule(0)


class AdmissionController:
    """Gives each workload class its own capacity, so that overloading one blocks no other."""

    def __init__(self, capacity: int) -> None:
        self.capacities = dict.fromkeys(WorkloadClass, capacity) | {
            WorkloadClass.STREAM: MAX_STREAMS,
            WorkloadClass.ADMIN: _MAX_ADMIN_REQUESTS,
        }
        self.open_streams: set[OpenStream] = set()
        self._active_counts = dict.fromkeys(WorkloadClass, 0)

    @property
    def stream_count(self) -> int:
        return self._active_counts[WorkloadClass.STREAM]

    @property
    def admitted_count(self) -> int:
        """The number of unary requests and stream frames that are running or queued."""
        # The set is copied because the metrics and audit threads also read this property.
        frame_count = sum(not stream.is_idle for stream in list(self.open_streams))
        return sum(self._active_counts.values()) - self.stream_count + frame_count

    @contextmanager
    def admit_request(self, workload: WorkloadClass) -> Iterator[None]:
        """Hold one unit of the capacity of `workload`, or raise `CapacityExceededError`."""
        capacity = self.capacities[workload]
        if self._active_counts[workload] >= capacity:
            if workload is WorkloadClass.STREAM:
                raise CapacityExceededError(f"the server is at its limit of {capacity} streams")
            raise CapacityExceededError(
                f"the server is overloaded: {capacity} {workload.name.lower()} requests are in "
                "progress; retry later"
            )
        self._active_counts[workload] += 1
        try:
            yield
        finally:
            self._active_counts[workload] -= 1


class ByteBudget:
    """The total size of the requests that the server has buffered or is about to read."""

    def __init__(self) -> None:
        self.reserved_bytes = 0
        self.waiter_count = 0
        self._large_request_bytes = 0
        self._released = asyncio.Event()

    def has_capacity(self, byte_count: int) -> bool:
        """Return whether a request of `byte_count` fits."""
        return self.reserved_bytes + byte_count <= MAX_BUFFERED_BYTES and (
            self._large_request_bytes + _count_large_bytes(byte_count) <= _MAX_LARGE_BUFFERED_BYTES
        )

    async def wait_for_capacity(self, byte_count: int) -> None:
        """Wait until a request of `byte_count` fits."""
        self.waiter_count += 1
        try:
            while not self.has_capacity(byte_count):
                self._released.clear()
                await self._released.wait()
        finally:
            self.waiter_count -= 1

    def resize_reservation(self, old_bytes: int, new_bytes: int) -> None:
        """Account for one request whose size changes from `old_bytes` to `new_bytes`."""
        self.reserved_bytes += new_bytes - old_bytes
        self._large_request_bytes += _count_large_bytes(new_bytes) - _count_large_bytes(old_bytes)
        if new_bytes < old_bytes:
            self._released.set()


def _count_large_bytes(request_bytes: int) -> int:
    return request_bytes if request_bytes > _LARGE_REQUEST_BYTES else 0


class ByteReservation:
    """One request's share of the `ByteBudget`, held for as long as its bytes may be in memory."""

    def __init__(self, budget: ByteBudget) -> None:
        self._budget, self._reserved_bytes = budget, 0
        self.received_bytes = 0  # updated by a transport that can observe an upload's progress

    async def reserve_bytes(self, byte_count: int) -> None:
        """Wait for capacity, then reserve `byte_count` for a request that has not been read."""
        if byte_count > _SMALL_REQUEST_BYTES:
            await self.wait_for_capacity(byte_count)
            self.set_size(byte_count)

    async def wait_for_capacity(self, byte_count: int) -> None:
        """Wait until the budget has `byte_count` free, without reserving it."""
        await self._budget.wait_for_capacity(byte_count)

    def set_size(self, byte_count: int) -> None:
        """Set the reservation to the size that was read, or to 0 to release it."""
        self._budget.resize_reservation(self._reserved_bytes, byte_count)
        self._reserved_bytes = byte_count

    def grow_to(self, byte_count: int) -> None:
        """Enlarge the reservation, or raise `CapacityExceededError`. Waiting could deadlock."""
        previous_bytes = self._reserved_bytes
        self.set_size(0)
        has_capacity = self._budget.has_capacity(byte_count)
        self.set_size(byte_count if has_capacity else previous_bytes)
        if not has_capacity:
            raise CapacityExceededError("the server has no memory for this request; retry later")

    @asynccontextmanager
    async def preempt_slow_upload(self) -> AsyncIterator[None]:
        """Cancel the block, which reads the request, if it is slow while other requests wait.

        Raises:
            CapacityExceededError: The block was cancelled, so its buffer can be released.
        """
        if not self._reserved_bytes:
            yield
            return
        loop = asyncio.get_running_loop()
        grace_deadline = loop.time() + _UPLOAD_GRACE_SECONDS
        timer: asyncio.TimerHandle

        def check_progress() -> None:
            nonlocal timer
            deadline = grace_deadline + self.received_bytes / _MIN_UPLOAD_BYTES_PER_SECOND
            if self._budget.waiter_count and loop.time() >= deadline:
                cancel_scope.reschedule(0)
            else:
                timer = loop.call_later(_UPLOAD_CHECK_SECONDS, check_progress)

        timer = loop.call_at(grace_deadline, check_progress)
        try:
            async with asyncio.timeout(None) as cancel_scope:
                yield
        except TimeoutError:
            if not cancel_scope.expired():
                raise
            raise CapacityExceededError(
                "the upload is too slow while other requests wait for memory; retry later"
            ) from None
        finally:
            timer.cancel()
