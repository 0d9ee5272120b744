"""The dispatcher, which applies an RPC's policy around its handler on every transport."""

import asyncio
import gc
import hmac
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

from standoff.arrays import MAX_MESSAGE_BYTES
from standoff_server import telemetry
from standoff_server.errors import (
    AuthenticationError,
    CallError,
    CapacityExceededError,
    RequestCancelledError,
    RequestDeadlineExceededError,
    ServerShutdownError,
    ServiceError,
)
from standoff_server.middleware.admission import (
    AdmissionController,
    ByteBudget,
    ByteReservation,
    OpenStream,
)
from standoff_server.middleware.authentication import Authenticator
from standoff_server.middleware.authorization import RateLimiter, authorize_key
from standoff_server.middleware.context import CallerInfo, CommitWaiter, RequestContext
from standoff_server.middleware.policy import RpcHandler, RpcPolicy
from standoff_server.store.audit import AuditLog
from standoff_server.store.repositories.api_keys import ApiKeyRecord
from standoff_server.workers.fair_queue import WorkloadClass
from standoff_server.workers.garbage_collection import GarbageCollectionTrigger
from standoff_server.workers.scheduler import Scheduler

DRAIN_TIMEOUT_SECONDS = 20.0  # for requests in progress, after a transport is told to stop
_THREADS_PER_WORKLOAD = 4  # They mostly wait for the database.
_MUTATING_WORKLOADS = (WorkloadClass.ADMIN, WorkloadClass.ENROLLMENT)
_FRAME_HEADROOM_BYTES = 2**20  # A stream's next request is read only when this much is free.
_DEADLINE_TOLERANCE_SECONDS = 0.05  # The client's deadline fires slightly before the server's.
_COLLECTION_DELAY_SECONDS = 0.1  # lets the transport release a finished request first
log = logging.getLogger(__name__)


class RequestDispatcher:
    """Authenticates, authorizes, admits, dispatches and audits requests.

    Its coroutines run on the event loop, and requests fail only with `CallError`. A transport
    cancels them when the caller disconnects or the deadline passes.
    """

    def __init__(
        self,
        handlers: Mapping[str, RpcHandler],
        authenticator: Authenticator,
        admission: AdmissionController,
        scheduler: Scheduler,
        audit_log: AuditLog,
        translate_error: Callable[[Exception], Exception],
    ) -> None:
        self._translate_error = translate_error
        self._handlers, self._authenticator, self._admission = handlers, authenticator, admission
        self._scheduler, self._audit_log = scheduler, audit_log
        self._rate_limiter, self._byte_budget = RateLimiter(), ByteBudget()
        # One pool for each workload class, so that no revocation queues behind enrollments.
        self._executors = {
            workload: ThreadPoolExecutor(_THREADS_PER_WORKLOAD, workload.name)
            for workload in WorkloadClass
        }
        self._commit_waiter = CommitWaiter()
        self._is_draining = False
        self._open_request_count, self._drained = 0, asyncio.Event()
        self._collection_trigger = GarbageCollectionTrigger()

    def has_handler(self, rpc_name: str) -> bool:
        return rpc_name in self._handlers

    async def authenticate_caller(self, rpc_name: str, caller: CallerInfo) -> ApiKeyRecord:
        """Return the caller's key. A failure is audited under `rpc_name`."""
        try:
            return await self._authenticator.authenticate_secret(caller.secret)
        except Exception as error:
            context = self._create_context(rpc_name, caller, WorkloadClass.ADMIN)
            call_error = await _record_failure(context, error)
        raise call_error

    async def audit_sign_in(self, caller: CallerInfo) -> ApiKeyRecord:
        """Authenticate a console sign-in, and write its audit entry."""
        key = await self.authenticate_caller("SignIn", caller)
        context = self._create_context("SignIn", caller, WorkloadClass.ADMIN)
        context.audit_entry.key = key.name
        await context.write_audit_entry(context.audit_entry)
        return key

    @asynccontextmanager
    async def receive_request(
        self, rpc_name: str, caller: CallerInfo, request_bytes: int | None
    ) -> AsyncIterator[ApiKeyRecord]:
        """Authenticate the caller and reserve `request_bytes`. Enter it before reading the body.

        If `request_bytes` is None, the maximum is reserved until `caller.set_request_size`.
        """
        caller.authenticated_key = key = await self.authenticate_caller(rpc_name, caller)
        if self._is_draining:
            raise CallError.from_exception(ServerShutdownError())
        self._open_request_count += 1
        caller.reservation = reservation = ByteReservation(self._byte_budget)
        caller.request_bytes = request_bytes or 0
        expected_bytes = MAX_MESSAGE_BYTES if request_bytes is None else request_bytes
        try:
            await reservation.reserve_bytes(min(expected_bytes, MAX_MESSAGE_BYTES))
            yield key
        finally:
            reservation.set_size(0)
            self._open_request_count -= 1
            if self._is_draining and not self._open_request_count:
                self._drained.set()
            if self._collection_trigger.should_collect_after(caller.request_bytes):
                asyncio.get_running_loop().call_later(_COLLECTION_DELAY_SECONDS, gc.collect)

    async def dispatch_unary(self, rpc_name: str, caller: CallerInfo, request: Any) -> Any:
        """Run a unary RPC's handler, and return its response once the audit entry is durable."""
        handler = self._handlers[rpc_name]
        policy = handler.policy
        context = self._create_context(rpc_name, caller, policy.workload)
        try:
            await self._apply_policy(context, policy, _get_gallery_name(request, policy))
            with self._admission.admit_request(policy.workload):
                if handler.is_blocking:
                    response = await context.run_in_thread(handler.function, request, context)
                else:
                    response = await handler.function(request, context)
            if policy.audited:
                await context.write_audit_entry(context.audit_entry)
        except asyncio.CancelledError:
            _record_cancellation(context)
            raise
        except Exception as error:
            call_error = await _record_failure(context, self._translate_error(error))
        else:
            _record_metrics(context, context.audit_entry.outcome)
            return response
        # Raised outside `except`, so that no chained traceback keeps the probe in memory.
        raise call_error

    async def dispatch_stream(
        self,
        rpc_name: str,
        caller: CallerInfo,
        requests: AsyncIterator[Any],
        send_response: Callable[[Any], Awaitable[None]],
    ) -> None:
        """Run a streaming RPC's handler.

        Requests are read only on the handler's demand, so the transport's flow control applies.
        """
        handler = self._handlers[rpc_name]
        context = self._create_context(rpc_name, caller, WorkloadClass.STREAM)
        stream = OpenStream(caller.secret, asyncio.timeout(None))
        caller.reservation = reservation = ByteReservation(self._byte_budget)
        try:
            await self._apply_policy(context, handler.policy, None)
            authorized_requests = self._iter_authorized_requests(
                requests, stream, context, handler.policy, reservation
            )
            with self._admission.admit_request(WorkloadClass.STREAM):
                async with (
                    stream.cancel_scope,
                    aclosing(handler.function(authorized_requests, context)) as responses,
                ):
                    self._admission.open_streams.add(stream)
                    try:
                        async for response in responses:
                            await send_response(response)
                    finally:
                        self._admission.open_streams.remove(stream)
                        reservation.set_size(0)
            if context.last_written_entry is None:
                await context.write_audit_entry(context.audit_entry)
        except asyncio.CancelledError:
            _record_cancellation(context)
            raise
        except Exception as error:
            failure = stream.abort_error or self._translate_error(error)
            call_error = await _record_failure(context, failure)
        else:
            return _record_metrics(context, context.audit_entry.outcome)
        raise call_error

    async def abort_revoked_streams(self) -> None:
        """Abort streams whose key is revoked. An idle stream has no request to trigger a check."""
        for secret in {stream.secret for stream in self._admission.open_streams}:
            try:
                await self._authenticator.authenticate_secret(secret)
            except AuthenticationError as error:
                for stream in self._admission.open_streams:
                    if stream.secret == secret:
                        stream.abort_stream(error)

    async def drain_requests(self) -> None:
        """Reject new requests, and wait for the unary requests in progress.

        Each stream ends after its current request, so that its client fails over.
        """
        self._is_draining = True
        for stream in self._admission.open_streams:
            if stream.is_idle:
                stream.abort_stream(ServerShutdownError())
        if self._open_request_count:
            await self._drained.wait()

    def close(self) -> None:
        """Shut down the thread pools, waiting for handlers that are running."""
        for executor in self._executors.values():
            executor.shutdown(cancel_futures=True)

    def _create_context(
        self, rpc_name: str, caller: CallerInfo, workload: WorkloadClass
    ) -> RequestContext:
        executor = self._executors[workload]
        return RequestContext(
            rpc_name,
            caller,
            workload,
            self._scheduler,
            executor,
            self._audit_log,
            self._commit_waiter,
        )

    async def _iter_authorized_requests(
        self,
        requests: AsyncIterator[Any],
        stream: OpenStream,
        context: RequestContext,
        policy: RpcPolicy,
        reservation: ByteReservation,
    ) -> AsyncIterator[Any]:
        """Yield a stream's requests, applying `policy` to each one."""
        while not self._is_draining:
            stream.is_idle = True
            reservation.set_size(0)
            await reservation.wait_for_capacity(_FRAME_HEADROOM_BYTES)
            request = await anext(requests, None)
            stream.is_idle = False
            if request is None:
                return
            telemetry.STREAM_FRAMES.inc()
            gallery_name = getattr(request, "gallery", "") or context.audit_entry.gallery or None
            await self._apply_policy(context, policy, gallery_name)
            yield request
        raise ServerShutdownError()

    async def _apply_policy(
        self, context: RequestContext, policy: RpcPolicy, gallery_name: str | None
    ) -> None:
        """Authenticate, authorize and rate-limit one request, and fill in its audit entry."""
        caller, audit_entry = context.caller, context.audit_entry
        audit_entry.gallery = gallery_name or ""
        # The key from `receive_request` is used once, so later requests see a revocation.
        key, caller.authenticated_key = caller.authenticated_key, None
        key = key or await self._authenticator.authenticate_secret(caller.secret)
        context.key, audit_entry.key = key, key.name
        authorize_key(
            key, policy.role, gallery_name, requires_all_galleries=policy.requires_all_galleries
        )
        while True:
            try:
                self._rate_limiter.consume_token(key)
                break
            except CapacityExceededError:
                if not policy.throttled:
                    raise
                await asyncio.sleep(1 / key.rate_limit)
        if policy.workload in _MUTATING_WORKLOADS:
            audit_entry.idempotency_key = _derive_idempotency_key(caller)


def _derive_idempotency_key(caller: CallerInfo) -> bytes:
    """Return a key that is equal across retries, and as hard to guess as the caller's secret."""
    if not caller.idempotency_key:
        return b""
    return hmac.digest(caller.secret.encode(), caller.idempotency_key.encode(), "sha256")


def _get_gallery_name(request: Any, policy: RpcPolicy) -> str | None:
    """Return the gallery to authorize, or None if the request does not refer to one."""
    gallery_name: str | None = getattr(request, "gallery", None)
    return None if policy.gallery_is_optional and not gallery_name else gallery_name


async def _record_failure(context: RequestContext, error: Exception) -> CallError:
    """Log, count and audit `error`, and return the `CallError` for the caller."""
    call_error = CallError.from_exception(error, context.audit_entry.request_id)
    if call_error.reason == "INTERNAL":
        fields = {"request_id": call_error.request_id}
        log.error("request failed", exc_info=error, extra={"fields": fields})
    _record_metrics(context, call_error.reason)
    if context.last_written_entry is not context.audit_entry:
        context.audit_entry.outcome = call_error.reason
        with suppress(ServiceError):  # An audit failure must not mask the original error.
            await context.write_audit_entry(context.audit_entry)
    return call_error


def _record_cancellation(context: RequestContext) -> None:
    """Count and audit a request that timed out or whose caller disconnected."""
    elapsed_seconds = time.monotonic() - context.started_at + _DEADLINE_TOLERANCE_SECONDS
    timeout = context.caller.timeout
    timed_out = timeout is not None and elapsed_seconds >= timeout
    outcome = RequestDeadlineExceededError.reason if timed_out else RequestCancelledError.reason
    _record_metrics(context, outcome)
    if context.last_written_entry is None:
        context.audit_entry.outcome = outcome
        context.enqueue_audit_entry(context.audit_entry)


def _record_metrics(context: RequestContext, outcome: str) -> None:
    entry, elapsed_seconds = context.audit_entry, time.monotonic() - context.started_at
    telemetry.record_call(entry.action, outcome, elapsed_seconds, entry.request_id, entry.key)
