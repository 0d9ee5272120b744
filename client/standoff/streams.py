"""Request-response exchanges over a bidirectional stream, with timeouts and replica failover."""

import asyncio
import queue
import threading
import time
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.message import Message

from standoff.connection import Connection, RetryState, serialize_request
from standoff.errors import DeadlineExceededError, StandoffError


class _BaseStream:
    """The replica selection and errors that the blocking and asyncio streams share."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._replica_index = next(connection.round_robin_counter) % len(connection.addresses)
        self._call: Any = None

    def _create_retry_state(self) -> RetryState:
        # Stream capacity is released only when another stream ends, so do not wait for it.
        return RetryState(
            self._connection, first_replica_index=self._replica_index, wait_for_capacity=False
        )

    def _build_timeout_error(self) -> DeadlineExceededError:
        address, seconds = self._connection.addresses[self._replica_index], self._connection.timeout
        return DeadlineExceededError(f"{address} did not answer a frame within {seconds:g} s")

    def _build_end_of_stream_error(self) -> StandoffError:
        address = self._connection.addresses[self._replica_index]
        return StandoffError(f"{address} ended the stream without responding to a frame")


class BlockingStreamCall:
    """One streaming call. gRPC's read has no timeout, so a background thread does the reading."""

    def __init__(self, rpc: Any, metadata: tuple[tuple[str, str], ...]) -> None:
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._responses: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._call = rpc(iter(self._requests.get, None), metadata=metadata)
        threading.Thread(target=self._read_responses, daemon=True).start()

    def send(self, request: bytes | None) -> None:
        """Enqueue a serialized request. None ends the request stream."""
        self._requests.put(request)

    def receive(self, timeout: float) -> Any:
        """Return the next response, the call's `RpcError`, or None at the end of the stream.

        Raises:
            queue.Empty: Nothing arrived within `timeout` seconds.
        """
        return self._responses.get(timeout=max(timeout, 0))

    def close(self) -> None:
        self._requests.put(None)
        self._call.cancel()

    def _read_responses(self) -> None:
        try:
            for response in self._call:
                self._responses.put(response)
        except grpc.RpcError as error:
            self._responses.put(error)
        self._responses.put(None)


class BlockingStream(_BaseStream):
    """A stream for `Client`. It opens its call on first use, and reopens it after a failure."""

    def exchange(self, request: Message) -> Any:
        """Send `request` and return its response, failing over to another replica if needed."""
        data, retry_state = serialize_request(request), self._create_retry_state()
        while True:
            if self._call is None:
                self._replica_index, metadata = (
                    retry_state.replica_index,
                    self._connection.build_metadata(),
                )
                self._call = BlockingStreamCall(
                    self._connection.get_rpc_callable(self._replica_index, type(request)), metadata
                )
            self._call.send(data)
            try:
                response = self._call.receive(retry_state.remaining_seconds)
            except queue.Empty:
                raise self._build_timeout_error() from None
            if response is None:
                raise self._build_end_of_stream_error()
            if not isinstance(response, grpc.RpcError):
                return response
            self.close()
            time.sleep(retry_state.record_failure(response))

    def close(self) -> None:
        if self._call is not None:
            self._call.close()
            self._call = None


class AsyncStream(_BaseStream):
    """The asyncio equivalent of `BlockingStream`."""

    async def exchange(self, request: Message) -> Any:
        """Send `request` and return its response, failing over to another replica if needed."""
        data, retry_state = serialize_request(request), self._create_retry_state()
        while True:
            if self._call is None:
                self._replica_index, metadata = (
                    retry_state.replica_index,
                    self._connection.build_metadata(),
                )
                self._call = self._connection.get_rpc_callable(self._replica_index, type(request))(
                    metadata=metadata
                )
            try:
                async with asyncio.timeout(retry_state.remaining_seconds):
                    # When a write fails, the read raises the call's status.
                    with suppress(asyncio.InvalidStateError, grpc.RpcError):
                        await self._call.write(data)
                    response = await self._call.read()
            except TimeoutError:
                raise self._build_timeout_error() from None
            except grpc.RpcError as error:
                self.close()
                await asyncio.sleep(retry_state.record_failure(error))
                continue
            if not isinstance(response, Message):
                raise self._build_end_of_stream_error()
            return response

    def close(self) -> None:
        if self._call is not None:
            self._call.cancel()
            self._call = None
