"""Grouping of requests into batches, which close at a size or a delay."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

MAX_DELAY_SECONDS = 0.0005
_ACTIVE_SECONDS = 0.05  # A caller that has been silent for longer is not waited for.


@dataclass(slots=True)
class _Queue[Caller]:
    max_row_count: int
    row_count: int = 0
    requests: deque[tuple[float, Caller, int]] = field(default_factory=deque)


class Batcher[Operation: Hashable, Caller: Hashable]:
    """Queues one request per caller, by operation.

    A batch closes when it is full, when its first request has waited `MAX_DELAY_SECONDS`, or when
    every active caller is waiting. A lone caller therefore never waits.
    """

    def __init__(self) -> None:
        self._queues: dict[Operation, _Queue[Caller]] = {}
        self._reply_times: dict[Caller, float] = {}  # of callers with no request, oldest first

    def add_request(
        self, operation: Operation, caller: Caller, row_count: int, max_row_count: int, now: float
    ) -> None:
        """Queue `row_count` rows for a batch of at most `max_row_count`."""
        if (queue := self._queues.get(operation)) is None:
            queue = self._queues[operation] = _Queue(max_row_count)
        queue.requests.append((now, caller, row_count))
        queue.row_count += row_count
        self._reply_times.pop(caller, None)

    def remove_caller(self, caller: Caller) -> None:
        """Stop waiting for `caller`, which has disconnected."""
        self._reply_times.pop(caller, None)

    def _find_next_batch(self, now: float) -> tuple[Operation, float]:
        """Return the operation to run next, and the time at which its batch closes."""
        last_reply_time = next(reversed(self._reply_times.values()), None)
        may_grow = last_reply_time is not None and now - last_reply_time < _ACTIVE_SECONDS
        candidates = []
        for operation, queue in self._queues.items():
            arrival_time = queue.requests[0][0]
            is_open = may_grow and queue.row_count < queue.max_row_count
            candidates.append((operation, arrival_time + is_open * MAX_DELAY_SECONDS))
        return min(candidates, key=lambda candidate: candidate[1])

    def get_timeout(self, now: float) -> float | None:
        """Return the seconds until a batch closes, or None if no request is queued."""
        return max(0.0, self._find_next_batch(now)[1] - now) if self._queues else None

    def take_batch(self, now: float) -> tuple[Operation, list[tuple[Caller, int]]] | None:
        """Remove a closed batch, and return its operation with each caller's row count."""
        if not self._queues:
            return None
        operation, closing_time = self._find_next_batch(now)
        if closing_time > now:
            return None
        queue, batch = self._queues[operation], []
        free_row_count = queue.max_row_count
        while queue.requests and queue.requests[0][2] <= free_row_count:
            _, caller, row_count = queue.requests.popleft()
            batch.append((caller, row_count))
            free_row_count -= row_count
            queue.row_count -= row_count
            self._reply_times[caller] = now
        if not queue.requests:
            del self._queues[operation]
        return operation, batch
