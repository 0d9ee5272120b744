"""The path from an HTTP request to the dispatcher: authentication, body limits and cancellation.

A route builds a `UnaryCall` with `standoff.calls`, as the SDK does, and passes it to
`dispatch_call`. Both transports therefore have the same validation, field names and reason codes.
"""

import asyncio
from collections.abc import Callable, Coroutine
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

from fastapi import APIRouter, Request
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from standoff.calls.base import UnaryCall
from standoff.connection import PURPOSE_KEY
from standoff_server.errors import CallError, CapacityExceededError
from standoff_server.http import bodies, uploads
from standoff_server.http.errors import build_invalid_argument_error
from standoff_server.http.parameters import StrictRequestModel
from standoff_server.http.serialization import build_json_response, build_schema_type
from standoff_server.middleware.context import CallerInfo
from standoff_server.middleware.dispatcher import RequestDispatcher

_CLIENT_CLOSED_REQUEST = 499  # nginx's status code; the client never receives it


def parse_bearer_token(request: Request) -> str:
    """Return the bearer token in the Authorization header, or an empty string."""
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


def build_caller_info(request: Request) -> CallerInfo:
    """Collect the API key (bearer token or session), purpose and idempotency key of `request`."""
    return CallerInfo(
        parse_bearer_token(request) or request.app.state.sessions.get_secret(request),
        unquote(request.headers.get(PURPOSE_KEY, "").encode("latin-1")),
        idempotency_key=request.headers.get("idempotency-key", ""),
    )


class _AuthenticatedRoute(APIRoute):
    """A route that authenticates and admits a request before its body is read.

    A dependency cannot do that, because FastAPI reads the body before it runs any dependency.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        run_endpoint = super().get_route_handler()
        operation = self.openapi_extra or {}
        is_upload = "requestBody" in operation
        query_names = {
            name
            for parameter in self.dependant.query_params  # one parameter, or a model of several
            for name in getattr(parameter.field_info.annotation, "model_fields", [parameter.alias])
        } | {parameter["name"] for parameter in operation.get("parameters", [])}

        async def handle_request(request: Request) -> Response:
            dispatcher: RequestDispatcher = request.app.state.dispatcher
            request.state.caller = caller = build_caller_info(request)
            max_bytes = uploads.get_max_bytes(request) if is_upload else bodies.MAX_JSON_BYTES
            is_chunked = "transfer-encoding" in request.headers
            body_bytes = max_bytes if is_chunked else int(request.headers.get("content-length", 0))
            reserved_bytes = body_bytes if body_bytes <= max_bytes else 0
            async with dispatcher.receive_request(operation["x-rpc"], caller, reserved_bytes):
                bodies.validate_size(body_bytes, max_bytes)
                if unknown_names := sorted(request.query_params.keys() - query_names):
                    message = f"unknown query parameter {unknown_names[0]!r}"
                    raise build_invalid_argument_error(message)
                try:
                    if is_upload:
                        request.state.upload_fields = await uploads.read_fields(request, max_bytes)
                    elif body_bytes:
                        request = await bodies.buffer_body(request, max_bytes)
                    return await run_endpoint(request)
                except CapacityExceededError as error:
                    raise CallError.from_exception(error) from None
                except ClientDisconnect:
                    return Response(status_code=_CLIENT_CLOSED_REQUEST)
                finally:
                    request.state.upload_fields = None  # The connection may retain the scope.

        return handle_request


def create_router(tag: str) -> APIRouter:
    """Create a router under /v1 for routes that dispatch RPCs. Operation ids are route names."""
    return APIRouter(
        prefix="/v1",
        tags=[tag],
        route_class=_AuthenticatedRoute,
        generate_unique_id_function=lambda route: route.name,
    )


def describe_route(
    rpc_name: str,
    result_type: Any,
    status: HTTPStatus = HTTPStatus.OK,
    *,
    upload: type[StrictRequestModel] | None = None,
    media_type: str = "image/jpeg",
) -> dict[str, Any]:
    """Return the decorator arguments that document a route in OpenAPI.

    Args:
        rpc_name: The equivalent RPC, under whose name a rejected API key is audited.
        result_type: The type of the JSON response; `bytes` for a file; None for status 204.
        status: The status of a successful response that has a body.
        upload: The form of a route that takes images, which it passes to `uploads.parse_form`.
        media_type: The media type of a file response.
    """
    operation = {"x-rpc": rpc_name} | (uploads.describe_form(upload) if upload else {})
    options: dict[str, Any] = {"openapi_extra": operation, "status_code": status}
    if result_type is None:
        return options | {"status_code": HTTPStatus.NO_CONTENT}
    if result_type is bytes:
        content = {media_type: {"schema": uploads.BINARY_SCHEMA}}
        responses: dict[int, Any] = {status.value: {"content": content}}
        return options | {"responses": responses, "response_class": Response}
    return options | {"responses": {status.value: {"model": build_schema_type(result_type)}}}


async def dispatch_call[T](request: Request, call: UnaryCall[T]) -> T:
    """Dispatch `call` as the caller of `request`, and return its parsed response.

    Raises:
        CallError: The call failed.
        ClientDisconnect: The client disconnected, so the call was cancelled.
    """
    dispatcher: RequestDispatcher = request.app.state.dispatcher
    dispatch_task = asyncio.ensure_future(
        dispatcher.dispatch_unary(call.rpc_name, request.state.caller, call.request)
    )

    async def cancel_on_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        dispatch_task.cancel()

    disconnect_task = asyncio.ensure_future(cancel_on_disconnect())
    try:
        return call.parse_response(await dispatch_task)
    except asyncio.CancelledError:
        if not disconnect_task.done():
            raise
        raise ClientDisconnect from None
    finally:
        disconnect_task.cancel()


async def serve_call(
    request: Request, call: UnaryCall[Any], status: HTTPStatus = HTTPStatus.OK
) -> Response:
    """Dispatch `call` and respond with its result as JSON, or with status 204 if it has none."""
    result = await dispatch_call(request, call)
    if result is None:
        return Response(status_code=HTTPStatus.NO_CONTENT)
    return build_json_response(result, status)
