"""The adapter between one gRPC method and the dispatcher."""

from collections.abc import AsyncIterator
from typing import Any, NoReturn
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from standoff.connection import IDEMPOTENCY_KEY, PURPOSE_KEY, SIZE_KEY
from standoff.errors import REASON_KEY
from standoff_models.errors import InputError
from standoff_server.errors import CallError, CapacityExceededError
from standoff_server.middleware.context import CallerInfo
from standoff_server.middleware.dispatcher import RequestDispatcher

GrpcContext = grpc.aio.ServicerContext[bytes, bytes]


def _parse_metadata(context: GrpcContext) -> tuple[CallerInfo, int | None]:
    """Return the caller, and the request size that the metadata declares, if any."""
    headers: dict[str, Any] = dict(context.invocation_metadata() or ())
    caller = CallerInfo(
        headers.get("authorization", "").removeprefix("Bearer").strip(),
        unquote(headers.get(PURPOSE_KEY, "")),
        context.time_remaining(),
        headers.get(IDEMPOTENCY_KEY, ""),
    )
    size_header = headers.get(SIZE_KEY, "")
    return caller, int(size_header) if size_header.isdecimal() and len(size_header) < 16 else None


async def _abort_call(context: GrpcContext, error: CallError) -> NoReturn:
    trailers = ((REASON_KEY, error.reason), ("standoff-request-id", error.request_id))
    await context.abort(grpc.StatusCode[error.status], error.message, trailers)


class GrpcMethod:
    def __init__(self, dispatcher: RequestDispatcher, descriptor: Any) -> None:
        self._dispatcher, self._rpc_name = dispatcher, descriptor.name
        self._request_class = GetMessageClass(descriptor.input_type)
        self._is_streaming: bool = descriptor.client_streaming

    def create_handler(self) -> Any:
        """Return the gRPC method handler.

        A unary request is read as a one-message stream, which is identical on the wire. Otherwise
        gRPC would buffer the whole request before the API key could be checked.
        """
        if self._is_streaming:
            return grpc.stream_stream_rpc_method_handler(self._serve_stream)
        return grpc.stream_unary_rpc_method_handler(self._serve_unary)

    async def _read_request(self, context: GrpcContext, caller: CallerInfo) -> Any:
        """Read and parse the next request, or return None at the end of the stream."""
        content = await context.read()
        if not isinstance(content, bytes):
            return None
        caller.set_request_size(len(content))
        try:
            return self._request_class.FromString(content)
        except DecodeError:
            raise InputError(f"the request is not a valid {self._request_class.__name__}") from None

    async def _serve_unary(self, _: object, context: GrpcContext) -> bytes:
        caller, declared_bytes = _parse_metadata(context)
        try:
            async with self._dispatcher.receive_request(self._rpc_name, caller, declared_bytes):
                assert caller.reservation is not None
                async with caller.reservation.preempt_slow_upload():
                    request = await self._read_request(context, caller)
                if request is None:
                    raise InputError(f"{self._rpc_name} requires one request message, got none")
                response = await self._dispatcher.dispatch_unary(self._rpc_name, caller, request)
                return response.SerializeToString()  # type: ignore[no-any-return]
        except (InputError, CapacityExceededError) as error:
            call_error = CallError.from_exception(error)
        except CallError as error:
            call_error = error.with_traceback(None)
        request = None  # Release it: gRPC retains this frame for some time after an abort.
        return await _abort_call(context, call_error)

    async def _serve_stream(self, _: object, context: GrpcContext) -> None:
        caller, _ = _parse_metadata(context)

        async def iter_requests() -> AsyncIterator[Any]:
            while (request := await self._read_request(context, caller)) is not None:
                yield request

        async def send_response(response: Any) -> None:
            await context.write(response.SerializeToString())

        try:
            await self._dispatcher.dispatch_stream(
                self._rpc_name, caller, iter_requests(), send_response
            )
        except CallError as error:
            await _abort_call(context, error)
