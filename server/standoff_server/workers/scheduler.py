"""The scheduler: it dispatches jobs to the workers, and restarts workers that die.

A job is a module-level function whose first argument is the `WorkerContext`. Except for
`submit_from_thread`, everything here runs on the event loop.
"""

import asyncio
import itertools
import logging
import math
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from standoff_server import telemetry
from standoff_server.errors import ServerShutdownError, WorkerDiedError
from standoff_server.settings import Settings
from standoff_server.workers import protocol
from standoff_server.workers.connection import WorkerConnection, WorkerLauncher
from standoff_server.workers.context import WorkerContext
from standoff_server.workers.fair_queue import FairQueue, Job, WorkloadClass
from standoff_server.workers.protocol import JobReply

_MAX_BATCH_SIZE = 8  # Every job in a batch waits for the whole batch.
# A job checks for cancellation between images. No valid image takes `_STUCK_SECONDS` to process,
# and no model takes `_CANCEL_TIMEOUT_SECONDS` to load.
_STUCK_SECONDS, _CANCEL_TIMEOUT_SECONDS = 5.0, 30.0
_RESTART_DELAY_SECONDS = 1.0  # between attempts, when a new worker fails to start
_LOW_LOAD_SECONDS = 0.5  # Load is low after this long without concurrent jobs.
log = logging.getLogger(__name__)


@dataclass(eq=False)
class WorkerHandle:
    """A live worker and the batch that it is running."""

    connection: WorkerConnection
    jobs: list[Job] = field(default_factory=list)
    start_time: float = 0.0
    cancel_timer: asyncio.TimerHandle | None = None  # disconnects a worker that ignores a cancel
    stuck_time: float = math.inf
    pin_count: int = 0


@dataclass(frozen=True)
class PinnedWorker:
    """One worker, selected for a stream whose state stays in `WorkerContext.pinned_state`."""

    _submit_job: Callable[[Callable[..., Any], tuple[Any, ...]], Awaitable[Any]]
    # Whether another worker has at least two pins fewer, as after a worker is replaced.
    should_rebalance: Callable[[], bool]

    async def run_job[T, *Arguments](
        self, function: Callable[[WorkerContext, *Arguments], T], *arguments: *Arguments
    ) -> T:
        """Run `function` in the pinned worker. Raises `WorkerDiedError` once that has died."""
        result: T = await self._submit_job(function, arguments)
        return result


def _clear_pinned_state(worker: WorkerContext) -> None:
    worker.pinned_state.clear()


class Scheduler:
    """A fixed-size pool of workers, fed from a `FairQueue`."""

    def __init__(
        self,
        settings: Settings,
        launch_worker: WorkerLauncher,
        open_index_connection: Callable[[], Connection],
        inference_connectors: Sequence[socket.socket] = (),
    ) -> None:
        """With `inference_connectors`, the workers are divided among those inference processes."""
        self._inference_connectors = inference_connectors
        self.worker_count = settings.worker_count
        self._settings = settings
        self._launch_worker = launch_worker
        self._open_index_connection = open_index_connection
        self._queue = FairQueue()
        self._workers: list[WorkerHandle] = []
        self._idle_workers: list[WorkerHandle] = []
        self._loop: asyncio.AbstractEventLoop
        self._last_overlap_time = 0.0
        self._stopped = False
        self._pin_ids = itertools.count()
        self._pool_changed = asyncio.Event()

    @property
    def healthy_worker_count(self) -> int:
        """The number of ready workers, excluding those stuck in a cancelled job."""
        return sum(time.monotonic() < worker.stuck_time for worker in list(self._workers))

    @asynccontextmanager
    async def run_workers(self) -> AsyncIterator[None]:
        """Start the workers and enter once all are ready. On exit, terminate them even if busy."""
        self._loop = asyncio.get_running_loop()
        ready_futures = [self._loop.create_future() for _ in range(self.worker_count)]
        connectors = itertools.cycle(self._inference_connectors)
        supervisors = [
            asyncio.create_task(self._supervise_worker(ready, next(connectors, None)))
            for ready in ready_futures
        ]
        try:
            await asyncio.gather(*ready_futures)
            yield
        finally:
            self._stopped = True
            self._pool_changed.set()
            for supervisor in supervisors:
                supervisor.cancel()
            await asyncio.wait(supervisors)
            while jobs := self._queue.dequeue_batch(1, 1):
                _fail_jobs(jobs, ServerShutdownError())

    async def submit[T, *Arguments](
        self,
        workload: WorkloadClass,
        function: Callable[[WorkerContext, *Arguments], T],
        *arguments: *Arguments,
    ) -> T:
        """Run `function` in a worker and return its result. Cancellation stops the job."""
        job = self._create_job(workload, function, arguments)
        self._enqueue_jobs([job])
        result: T = await self._await_result(job)
        return result

    async def submit_batched[Item, T](
        self,
        workload: WorkloadClass,
        function: Callable[[WorkerContext, list[Item]], Sequence[T | Exception]],
        item: Item,
    ) -> T:
        """Run `function` on `item`, possibly in one batch with other requests' items."""
        job = self._create_job(workload, function, (item,))
        job.takes_list = job.batchable = True
        self._enqueue_jobs([job])
        result: T = await self._await_result(job)
        return result

    async def submit_each[Item, T](
        self,
        workload: WorkloadClass,
        function: Callable[[WorkerContext, Item], T],
        items: Iterable[Item],
    ) -> AsyncGenerator[T]:
        """Run one job per item and yield the results in order. Closing cancels the remainder."""
        jobs = [self._create_job(workload, function, (item,)) for item in items]
        self._enqueue_jobs(jobs)
        try:
            for job in jobs:
                yield await job.result
        finally:
            self._cancel_jobs(jobs)

    @asynccontextmanager
    async def pin_worker(self, workload: WorkloadClass) -> AsyncIterator[PinnedWorker]:
        """Pin the live worker with the fewest pins. On exit, the worker drops the pin's state."""
        while not self._workers:
            if self._stopped:
                raise ServerShutdownError()
            self._pool_changed.clear()
            await self._pool_changed.wait()
        worker = min(self._workers, key=lambda worker: (worker.pin_count, len(worker.jobs)))
        pin_id = next(self._pin_ids)

        def enqueue_job(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Job:
            if worker not in self._workers and not self._stopped:
                raise WorkerDiedError
            job = self._create_job(workload, function, arguments)
            job.worker, job.pin_id = worker, pin_id
            self._enqueue_jobs([job])
            return job

        worker.pin_count += 1
        try:
            yield PinnedWorker(
                lambda function, arguments: self._await_result(enqueue_job(function, arguments)),
                lambda: any(other.pin_count < worker.pin_count - 1 for other in self._workers),
            )
        finally:
            worker.pin_count -= 1
            with suppress(WorkerDiedError, ServerShutdownError):  # The state died with the worker.
                cleared = enqueue_job(_clear_pinned_state, ()).result
                cleared.add_done_callback(lambda future: future.exception())

    def submit_from_thread[T, *Arguments](
        self, function: Callable[[WorkerContext, *Arguments], T], *arguments: *Arguments
    ) -> T:
        """Run `function` as an ADMIN job, blocking the calling thread until it returns."""
        coroutine = self.submit(WorkloadClass.ADMIN, function, *arguments)
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _create_job(
        self, workload: WorkloadClass, function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> Job:
        return Job(workload, function, arguments, self._loop.create_future(), time.monotonic())

    def _enqueue_jobs(self, jobs: list[Job]) -> None:
        if self._stopped:
            raise ServerShutdownError()
        if jobs:
            self._queue.enqueue_jobs(jobs[0].workload, jobs)
            self._dispatch_jobs()

    async def _await_result(self, job: Job) -> Any:
        try:
            return await job.result
        except asyncio.CancelledError:
            self._cancel_jobs([job])
            raise

    def _cancel_jobs(self, jobs: list[Job]) -> None:
        """Cancel `jobs`, and notify each worker whose whole batch is now cancelled."""
        for job in jobs:
            job.arguments = ()
            if not job.result.cancel() and not job.result.cancelled():
                job.result.exception()  # Marks it as retrieved, or asyncio would log it.
        for worker in self._workers:
            if (
                worker.jobs
                and not worker.cancel_timer
                and all(job.result.done() for job in worker.jobs)
            ):
                worker.connection.send_message(protocol.CANCEL_MESSAGE)
                worker.stuck_time = time.monotonic() + _STUCK_SECONDS
                worker.cancel_timer = self._loop.call_later(
                    _CANCEL_TIMEOUT_SECONDS, worker.connection.abort
                )

    def _dispatch_jobs(self) -> None:
        """Send pending batches to the idle workers."""
        if not (self._idle_workers and self._queue):
            return
        # The most recently used worker has the warmest cache, and a pinned one may be needed soon.
        for worker in sorted(
            self._idle_workers, key=lambda idle: (idle.pin_count, -idle.start_time)
        ):
            while self._queue and not worker.jobs:
                running_count = sum(len(other.jobs) for other in self._workers)
                jobs = self._queue.dequeue_batch(
                    self.worker_count, _MAX_BATCH_SIZE, worker, running_count
                )
                if not jobs:
                    break
                self._send_batch(worker, jobs)

    def _send_batch(self, worker: WorkerHandle, jobs: list[Job]) -> None:
        first_job = jobs[0]
        arguments = first_job.arguments
        if first_job.takes_list:
            arguments = ([job.arguments[0] for job in jobs],)
        try:
            message = protocol.encode_message(
                (first_job.function, arguments, self._is_low_load(), first_job.pin_id)
            )
        except Exception as error:
            _fail_jobs(jobs, error)
            return
        self._idle_workers.remove(worker)
        worker.jobs, worker.start_time = jobs, time.monotonic()
        worker.connection.send_message(message)
        for job in jobs:
            telemetry.STAGE_SECONDS.observe_duration("queue", worker.start_time - job.queued_at)

    def _is_low_load(self) -> bool:
        """Return whether no jobs have overlapped recently, so a job may use the idle cores."""
        now = time.monotonic()
        if len(self._idle_workers) < len(self._workers) or self._queue:
            self._last_overlap_time = now
        return now - self._last_overlap_time > _LOW_LOAD_SECONDS

    async def _supervise_worker(
        self, ready: asyncio.Future[None], inference_connector: socket.socket | None
    ) -> None:
        """Keep one worker running, restarting it when it dies. Sets `ready` on the first start."""
        while True:
            try:
                connection = await WorkerConnection.connect_to_new_worker(
                    self._launch_worker,
                    self._open_index_connection(),
                    self._settings,
                    inference_connector,
                )
            except Exception as error:
                if not ready.done():
                    ready.set_exception(error)
                    return
                log.error("a replacement worker failed to start: %s", error)
                await asyncio.sleep(_RESTART_DELAY_SECONDS)
                continue
            if not ready.done():
                ready.set_result(None)
            await self._serve_worker(WorkerHandle(connection))

    async def _serve_worker(self, worker: WorkerHandle) -> None:
        """Process the replies of `worker` until it dies. Reading while idle detects its death."""
        self._workers.append(worker)
        self._pool_changed.set()
        exit_error: Exception = ServerShutdownError()
        try:
            while True:
                self._idle_workers.append(worker)
                self._dispatch_jobs()
                self._complete_batch(worker, await worker.connection.receive_reply())
        except Exception as error:
            log.error("a worker was lost: %s", error)
            telemetry.WORKER_DEATHS.inc()
            exit_error = error
        finally:
            self._workers.remove(worker)
            if worker in self._idle_workers:
                self._idle_workers.remove(worker)
            if worker.jobs:
                self._complete_batch(worker, JobReply(None, exit_error, []))
                self._dispatch_jobs()
            _fail_jobs(self._queue.remove_pinned_jobs(worker), exit_error)
            await worker.connection.close()

    def _complete_batch(self, worker: WorkerHandle, reply: JobReply) -> None:
        """Resolve the futures of the batch that `worker` ran, or requeue its jobs."""
        jobs, worker.jobs = worker.jobs, []
        self._queue.record_usage(jobs[0].workload, time.monotonic() - worker.start_time)
        if worker.cancel_timer:
            worker.cancel_timer.cancel()
            worker.cancel_timer, worker.stuck_time = None, math.inf
        for stage, seconds in reply.stage_timings:
            telemetry.STAGE_SECONDS.observe_duration(stage, seconds)
        if reply.error is None:
            values = reply.value if jobs[0].takes_list else [reply.value]
            for job, value in zip(jobs, values, strict=True):
                if job.takes_list and isinstance(value, Exception):
                    _fail_jobs([job], value)
                elif not job.result.done():
                    job.result.set_result(value)
        elif len(jobs) > 1:  # The failing job is unknown, so retry each one unbatched.
            for job in reversed(jobs):
                job.batchable = False
                self._queue.enqueue_jobs(job.workload, [job], at_front=True)
        elif _is_undelivered(reply.error) and not jobs[0].requeued:
            jobs[0].requeued = True
            self._queue.enqueue_jobs(jobs[0].workload, jobs, at_front=True)
        else:
            _fail_jobs(jobs, reply.error)


def _is_undelivered(error: Exception) -> bool:
    return isinstance(error, WorkerDiedError) and not error.job_received


def _fail_jobs(jobs: list[Job], error: Exception) -> None:
    for job in jobs:
        if not job.result.done():
            job.result.set_exception(error)
