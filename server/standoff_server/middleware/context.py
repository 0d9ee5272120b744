"""The per-request state that the dispatcher passes to a handler."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from concurrent.futures import Executor, Future
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from dataclasses import dataclass
from functools import partial

from standoff_server.middleware.admission import ByteReservation
from standoff_server.store.audit import AuditLog, PendingAuditEntry
from standoff_server.store.repositories.api_keys import ApiKeyRecord
from standoff_server.workers.context import WorkerContext
from standoff_server.workers.fair_queue import WorkloadClass
from standoff_server.workers.scheduler import PinnedWorker, Scheduler


@dataclass
class CallerInfo:
    """The request metadata that a transport extracts."""

    secret: str
    purpose: str = ""
    timeout: float | None = None  # seconds from now until the transport cancels the request
    idempotency_key: str = ""
    # The dispatcher sets these two before the request body is read.
    authenticated_key: ApiKeyRecord | None = None
    reservation: ByteReservation | None = None
    request_bytes: int = 0

    def set_request_size(self, request_bytes: int) -> None:
        """Record the size of the request body. The transport calls this after reading it."""
        self.request_bytes = request_bytes
        if self.reservation:
            self.reservation.set_size(request_bytes)


class CommitWaiter:
    """Wakes the event loop once for all the requests that share an audit commit."""

    def __init__(self) -> None:
        self._waiters: dict[Future[None], list[asyncio.Future[None]]] = {}

    def wait_for_commit(self, commit: Future[None]) -> asyncio.Future[None]:
        """Return a future with the outcome of `commit`. Cancelling it affects no other."""
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[None] = loop.create_future()
        if commit not in self._waiters:
            self._waiters[commit] = []
            commit.add_done_callback(partial(self._notify_loop, loop))
        self._waiters[commit].append(waiter)
        return waiter

    def _notify_loop(self, loop: asyncio.AbstractEventLoop, commit: Future[None]) -> None:
        with suppress(RuntimeError):  # The loop is closed, so there is no waiter.
            loop.call_soon_threadsafe(self._resolve_waiters, commit)

    def _resolve_waiters(self, commit: Future[None]) -> None:
        error = commit.exception()
        for waiter in self._waiters.pop(commit):
            if waiter.cancelled():
                continue
            if error:
                waiter.set_exception(error)
            else:
                waiter.set_result(None)


class RequestContext:
    """One request's caller and audit entry. It runs work under the request's workload class."""

    key: ApiKeyRecord  # set by the dispatcher before the handler runs

    def __init__(
        self,
        rpc_name: str,
        caller: CallerInfo,
        workload: WorkloadClass,
        scheduler: Scheduler,
        executor: Executor,
        audit_log: AuditLog,
        commit_waiter: CommitWaiter,
    ) -> None:
        self.caller, self.started_at = caller, time.monotonic()
        self.audit_entry = PendingAuditEntry(rpc_name, secrets.token_hex(8), purpose=caller.purpose)
        self.last_written_entry: PendingAuditEntry | None = None
        self._workload, self._scheduler = workload, scheduler
        self._executor, self._audit_log = executor, audit_log
        self._commit_waiter = commit_waiter

    @property
    def worker_count(self) -> int:
        return self._scheduler.worker_count

    def create_audit_entry(self, camera: str) -> PendingAuditEntry:
        """Create an additional entry for a stream, which audits each track separately."""
        parent = self.audit_entry
        entry = PendingAuditEntry(
            parent.action, parent.request_id, parent.key, parent.gallery, parent.purpose
        )
        entry.camera = camera
        return entry

    def enqueue_audit_entry(self, entry: PendingAuditEntry) -> None:
        """Append `entry` to the audit log without waiting for it to be durable."""
        self._audit_log.append_entry(entry)

    async def write_audit_entry(self, entry: PendingAuditEntry) -> None:
        """Append `entry` and wait until it is durable. Cancellation does not stop the write."""
        self.last_written_entry = entry
        await self._commit_waiter.wait_for_commit(self._audit_log.append_entry(entry))

    async def run_in_thread[Result, *Arguments](
        self, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """Run blocking `function` in the workload's thread pool.

        On cancellation, a function that has started is awaited, so that its effects are audited.
        """
        thread_future = self._executor.submit(function, *arguments)
        loop_future = asyncio.wrap_future(thread_future)
        try:
            return await asyncio.shield(loop_future)
        except asyncio.CancelledError:
            if not thread_future.cancel():
                while not loop_future.done():  # A shutdown may cancel this task again.
                    with suppress(asyncio.CancelledError):
                        await asyncio.wait([loop_future])
                loop_future.exception()  # Retrieve it, or asyncio logs it as unhandled.
            raise

    async def run_job[Result, *Arguments](
        self, job: Callable[[WorkerContext, *Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """Run `job` in a worker process."""
        return await self._scheduler.submit(self._workload, job, *arguments)

    async def run_batched_job[Item, Result](
        self, job: Callable[[WorkerContext, list[Item]], Sequence[Result | Exception]], item: Item
    ) -> Result:
        """Run `job` on `item`, possibly in one batch with other requests' items."""
        return await self._scheduler.submit_batched(self._workload, job, item)

    def pin_worker(self) -> AbstractAsyncContextManager[PinnedWorker]:
        """Select one worker for a sequence of jobs that share `WorkerContext.pinned_state`."""
        return self._scheduler.pin_worker(self._workload)

    def run_jobs[Item, Result](
        self, job: Callable[[WorkerContext, Item], Result], items: Iterable[Item]
    ) -> AbstractAsyncContextManager[AsyncGenerator[Result]]:
        """Run `job` on each of `items` across all workers, and yield the results in order."""
        return aclosing(self._scheduler.submit_each(self._workload, job, items))
