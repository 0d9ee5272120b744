"""Conversion of exceptions to HTTP responses, with the SDK's reason code and a matching status."""

from dataclasses import dataclass
from http import HTTPStatus

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from standoff.errors import StandoffError
from standoff_server.errors import CallError
from standoff_server.http.serialization import build_json_response
from standoff_server.http.violations import describe_violation

_STATUS_BY_REASON = {
    "INVALID_ARGUMENT": HTTPStatus.BAD_REQUEST,
    "TOO_LARGE": HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    "RATE_LIMITED": HTTPStatus.TOO_MANY_REQUESTS,
    "STORAGE_FULL": HTTPStatus.INSUFFICIENT_STORAGE,
}
_STATUS_BY_GRPC_CODE = {
    "INVALID_ARGUMENT": HTTPStatus.UNPROCESSABLE_ENTITY,  # well formed, but unusable: NO_FACE
    "UNAUTHENTICATED": HTTPStatus.UNAUTHORIZED,
    "PERMISSION_DENIED": HTTPStatus.FORBIDDEN,
    "NOT_FOUND": HTTPStatus.NOT_FOUND,
    "ALREADY_EXISTS": HTTPStatus.CONFLICT,
    "ABORTED": HTTPStatus.CONFLICT,
    "FAILED_PRECONDITION": HTTPStatus.CONFLICT,
    "RESOURCE_EXHAUSTED": HTTPStatus.SERVICE_UNAVAILABLE,
    "UNAVAILABLE": HTTPStatus.SERVICE_UNAVAILABLE,
    "DEADLINE_EXCEEDED": HTTPStatus.GATEWAY_TIMEOUT,
}
_HEADERS_BY_STATUS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}
_MESSAGE_BY_STATUS: dict[int, str] = {
    HTTPStatus.NOT_FOUND: "no route has this path; /openapi.json lists the routes",
    HTTPStatus.METHOD_NOT_ALLOWED: "this path does not support the request's method",
}
_UNENCODABLE_VALUE_MESSAGE = (
    "a field has an unsupported value: NaN, infinity, a number out of range or invalid Unicode"
)
_MAX_MESSAGE_LENGTH = 600  # A message may quote client input.


@dataclass(frozen=True)
class ErrorBody:
    """The JSON body of an error response."""

    reason: str
    message: str
    request_id: str = ""  # empty if the request was rejected before it was dispatched


class RequestRejectedError(HTTPException):
    """A request that the HTTP layer rejects before dispatching it."""

    def __init__(self, status: HTTPStatus, reason: str, message: str) -> None:
        super().__init__(status, message)
        self.reason = reason


def build_invalid_argument_error(message: str) -> RequestRejectedError:
    """Build the error for a malformed request."""
    return RequestRejectedError(HTTPStatus.BAD_REQUEST, "INVALID_ARGUMENT", message)


def _convert_exception(error: Exception) -> tuple[int, ErrorBody]:
    """Return the HTTP status and the response body for `error`."""
    if isinstance(error, CallError):
        default_status = _STATUS_BY_GRPC_CODE.get(error.status, HTTPStatus.INTERNAL_SERVER_ERROR)
        body = ErrorBody(error.reason, error.message, error.request_id)
        return _STATUS_BY_REASON.get(error.reason, default_status), body
    if isinstance(error, StandoffError):  # A request builder rejected its arguments.
        status = _STATUS_BY_REASON.get(error.reason, HTTPStatus.BAD_REQUEST)
        is_library_error = isinstance(error.__cause__, TypeError | ValueError)
        message = _UNENCODABLE_VALUE_MESSAGE if is_library_error else str(error)
        return status, ErrorBody(error.reason, message[:_MAX_MESSAGE_LENGTH])
    if isinstance(error, RequestRejectedError):
        return error.status_code, ErrorBody(error.reason, error.detail[:_MAX_MESSAGE_LENGTH])
    if isinstance(error, RequestValidationError):
        message = "; ".join(map(describe_violation, error.errors()))
        return HTTPStatus.BAD_REQUEST, ErrorBody("INVALID_ARGUMENT", message[:_MAX_MESSAGE_LENGTH])
    if isinstance(error, HTTPException):
        reason = "NOT_FOUND" if error.status_code == HTTPStatus.NOT_FOUND else "INVALID_ARGUMENT"
        message = _MESSAGE_BY_STATUS.get(error.status_code, "the request body is malformed")
        return error.status_code, ErrorBody(reason, message)
    return HTTPStatus.INTERNAL_SERVER_ERROR, ErrorBody(
        "INTERNAL", "internal server error; see the server log"
    )


async def handle_exception(request: Request, error: Exception) -> Response:
    """Build the error response for `error`."""
    status, body = _convert_exception(error)
    response = build_json_response(body, status)
    response.headers.update(_HEADERS_BY_STATUS.get(HTTPStatus(status), {}))
    if isinstance(error, HTTPException) and error.headers:
        response.headers.update(error.headers)
    return response


HANDLED_EXCEPTIONS = (CallError, StandoffError, RequestValidationError, HTTPException, Exception)
