"""Reading a request body within its size limit, its timeouts and the server's byte budget."""

import asyncio
import io
from collections.abc import Callable
from http import HTTPStatus

from fastapi import Request
from starlette.types import Message

from standoff_server.http.errors import RequestRejectedError
from standoff_server.middleware.context import CallerInfo

MAX_JSON_BYTES = 2**20  # JSON is parsed on the event loop, and metadata is far smaller.
_IDLE_TIMEOUT_SECONDS = 30


def validate_size(body_bytes: int, max_bytes: int) -> None:
    """Reject a body of `body_bytes` with status 413 if that exceeds `max_bytes`."""
    if body_bytes > max_bytes:
        message = f"request body must be <= {max_bytes:,} bytes, got at least {body_bytes:,}"
        raise RequestRejectedError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "TOO_LARGE", message)


async def stream_body(request: Request, max_bytes: int, write: Callable[[bytes], object]) -> None:
    """Pass each chunk of the body to `write`.

    Raises:
        RequestRejectedError: The body stalled, or exceeded `max_bytes`.
        CapacityExceededError: The body was slow while other requests waited for memory.
        ClientDisconnect: The client disconnected.
    """
    caller: CallerInfo = request.state.caller
    reservation, loop = caller.reservation, asyncio.get_running_loop()
    assert reservation is not None
    try:
        async with (
            reservation.preempt_slow_upload(),
            asyncio.timeout(_IDLE_TIMEOUT_SECONDS) as idle_timeout,
        ):
            async for chunk in request.stream():
                reservation.received_bytes += len(chunk)
                validate_size(reservation.received_bytes, max_bytes)
                write(chunk)
                idle_timeout.reschedule(loop.time() + _IDLE_TIMEOUT_SECONDS)
    except TimeoutError:
        raise RequestRejectedError(
            HTTPStatus.REQUEST_TIMEOUT,
            "DEADLINE_EXCEEDED",
            f"the upload stalled for {_IDLE_TIMEOUT_SECONDS} seconds",
        ) from None
    caller.set_request_size(reservation.received_bytes)


async def read_body(request: Request, max_bytes: int) -> bytes:
    """Return the whole body. It raises as `stream_body` does."""
    with io.BytesIO() as buffer:  # Closing frees it, even if a traceback retains this frame.
        await stream_body(request, max_bytes, buffer.write)
        return buffer.getvalue()


async def buffer_body(request: Request, max_bytes: int) -> Request:
    """Read the body, and return an equivalent request from which FastAPI can read it again."""
    messages: list[Message] = [
        {"type": "http.request", "body": await read_body(request, max_bytes)}
    ]

    async def receive() -> Message:
        return messages.pop() if messages else await request.receive()

    return Request(request.scope, receive)
