"""The blocking and asyncio clients. They add the gRPC transport to the methods in `methods`."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, Self

import grpc

from standoff import inputs
from standoff.async_methods import AsyncClientMethods
from standoff.calls.base import UnaryCall
from standoff.connection import (
    DEFAULT_ADDRESS,
    IDEMPOTENCY_KEY,
    SIZE_KEY,
    Connection,
    RetryState,
    Tls,
    serialize_request,
)
from standoff.methods import ClientMethods


class _BaseClient:
    """The connection set-up that `Client` and `AsyncClient` share."""

    _grpc_module: Any

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        api_key: str | None = None,
        *,
        tls: Tls | bool | None = None,
        timeout: float = 30.0,
        purpose: str = "",
    ) -> None:
        """Create a client. It connects on the first call.

        Args:
            address: HOST:PORT, or several replicas as a list or a comma-separated string. Calls
                are distributed round-robin among the replicas, and fail over.
            api_key: The API key. Defaults to STANDOFF_API_KEY and then, on loopback only, to this
                account's admin key file.
            tls: Certificate files, or True or False. By default TLS is on, except to loopback.
            timeout: Seconds allowed for one call or one stream frame, including its retries.
            purpose: Text that is recorded with each call in the audit log.

        Raises:
            InvalidArgumentError: An argument is invalid, or a certificate file is unreadable.
        """
        self._connection = Connection(self._grpc_module, address, api_key, tls, timeout, purpose)

    def _prepare_attempts(self, call: UnaryCall[Any]) -> tuple[RetryState, Callable[[], Any]]:
        """Return the retry state for `call`, and a function that sends one attempt.

        The request is serialized once, and all attempts share one idempotency key.
        """
        retry_state = RetryState(self._connection, call.timeout_multiplier)
        data = serialize_request(call.request)
        metadata = (
            *self._connection.build_metadata(),
            (SIZE_KEY, str(len(data))),
            (IDEMPOTENCY_KEY, os.urandom(16).hex()),
        )

        def send_attempt() -> Any:
            rpc = self._connection.get_rpc_callable(retry_state.replica_index, type(call.request))
            return rpc(data, timeout=retry_state.remaining_seconds, metadata=metadata)

        return retry_state, send_attempt


class Client(_BaseClient, ClientMethods):
    """A blocking, thread-safe client for a Standoff server.

    In addition to the errors that it lists, each method can raise `UnauthenticatedError`,
    `PermissionDeniedError`, `ResourceExhaustedError`, `UnavailableError` and
    `DeadlineExceededError`. All are subclasses of `StandoffError`.
    """

    _grpc_module = grpc

    def _execute_call[T](self, call: UnaryCall[T]) -> T:
        retry_state, send_attempt = self._prepare_attempts(call)
        while True:
            try:
                return call.parse_response(send_attempt())
            except grpc.RpcError as error:
                time.sleep(retry_state.record_failure(error))

    def _run_builder[T](self, builder: Callable[[], T], *images: object) -> T:
        return builder()

    def close(self) -> None:
        """Close the channels. Later calls raise `StandoffError` with the reason CLOSED."""
        self._connection.closed = True
        for channel in self._connection.channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_BaseClient, AsyncClientMethods):
    """The asyncio equivalent of `Client`. Create it inside the event loop that will use it."""

    _grpc_module = grpc.aio

    async def _execute_call[T](self, call: UnaryCall[T]) -> T:
        retry_state, send_attempt = self._prepare_attempts(call)
        while True:
            try:
                return call.parse_response(await send_attempt())
            except grpc.RpcError as error:
                await asyncio.sleep(retry_state.record_failure(error))

    async def _run_builder[T](self, builder: Callable[[], T], *images: object) -> T:
        # For encoded bytes there is no blocking work, and a thread switch would dominate the cost.
        return builder() if inputs.is_encoded(images) else await asyncio.to_thread(builder)

    async def close(self) -> None:
        """Close the channels. Later calls raise `StandoffError` with the reason CLOSED."""
        self._connection.closed = True
        for channel in self._connection.channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
