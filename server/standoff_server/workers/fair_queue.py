"""The queue of pending jobs, with fair sharing of worker time among workload classes."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any


class WorkloadClass(IntEnum):
    """The classes of jobs. Those with pending jobs get equal shares of worker time."""

    SINGLE = auto()
    STREAM = auto()
    BATCH = auto()
    ENROLLMENT = auto()
    ADMIN = auto()  # administration and maintenance


@dataclass(eq=False)
class Job:
    """A function call to run in a worker, and the future for its result."""

    workload: WorkloadClass
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    result: asyncio.Future[Any]
    queued_at: float
    takes_list: bool = False  # The function maps a list of items, and this job is one item.
    batchable: bool = False  # That list may also hold other requests' items.
    requeued: bool = False  # It was requeued once, after its worker died without reading it.
    worker: object = None  # If set, only this worker may run the job.
    pin_id: int | None = None  # selects the worker's `pinned_state`


class FairQueue:
    """Serves the class that has used the least time, and its requests in round-robin order."""

    def __init__(self) -> None:
        self._requests: dict[WorkloadClass, deque[deque[Job]]] = {}  # non-empty classes only
        self._used_seconds = dict.fromkeys(WorkloadClass, 0.0)
        self._virtual_time = 0.0  # the time used by the class that was served last

    def __bool__(self) -> bool:
        return bool(self._requests)

    def enqueue_jobs(
        self, workload: WorkloadClass, jobs: Iterable[Job], *, at_front: bool = False
    ) -> None:
        """Enqueue the jobs of one request, last in its class unless `at_front` is set."""
        if workload not in self._requests:  # A class accrues no credit while it is empty.
            self._used_seconds[workload] = max(self._used_seconds[workload], self._virtual_time)
            self._requests[workload] = deque()
        requests = self._requests[workload]
        requests.insert(0 if at_front else len(requests), deque(jobs))

    def remove_pinned_jobs(self, worker: object) -> list[Job]:
        """Remove and return the jobs that only `worker` may run."""
        removed: list[Job] = []
        for workload, requests in list(self._requests.items()):
            for jobs in [jobs for jobs in requests if jobs[0].worker is worker]:
                requests.remove(jobs)
                removed += jobs
            if not requests:
                del self._requests[workload]
        return removed

    def record_usage(self, workload: WorkloadClass, seconds: float) -> None:
        """Add `seconds` to the worker time that `workload` has used."""
        self._used_seconds[workload] += seconds

    def dequeue_batch(
        self, worker_count: int, max_batch_size: int, worker: object = None, running_count: int = 0
    ) -> list[Job]:
        """Dequeue the next job that `worker` may run, and those that can be batched with it.

        A batch is at most `max_batch_size` jobs, and one worker's share of the pending requests
        and the `running_count` jobs of other workers.
        """
        for workload in sorted(self._requests, key=self._used_seconds.__getitem__):
            requests = self._requests[workload]
            batch_size = min(max_batch_size, -(-(len(requests) + running_count) // worker_count))
            batch = _take_batch(requests, batch_size, worker)
            if not requests:
                del self._requests[workload]
            if batch:
                self._virtual_time = max(self._virtual_time, self._used_seconds[workload])
                return batch
        return []


def _take_batch(requests: deque[deque[Job]], batch_size: int, worker: object) -> list[Job]:
    """Take one job from each of the first `requests`. Those pinned elsewhere keep their order."""
    batch: list[Job] = []
    index = 0
    while index < len(requests) and len(batch) < batch_size:
        jobs = requests[index]
        if jobs[0].worker not in (None, worker):
            index += 1
            continue
        if batch and not _can_batch(batch[0], jobs[0]):
            break
        del requests[index]
        job = jobs.popleft()
        if jobs:
            requests.append(jobs)
        if not job.result.done():  # Skip cancelled jobs.
            batch.append(job)
    return batch


def _can_batch(first: Job, other: Job) -> bool:
    return first.batchable and other.batchable and first.function is other.function
