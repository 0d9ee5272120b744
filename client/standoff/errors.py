"""The SDK's exceptions. Each has a stable `reason` code."""

import grpc

REASON_KEY = "standoff-reason"


class StandoffError(Exception):
    """The base class of all SDK errors. `reason` is a stable, machine-readable code."""

    reason = "INTERNAL"

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason or self.reason


class InvalidArgumentError(StandoffError):
    """The input is malformed, unusable or exceeds a limit."""

    reason = "INVALID_ARGUMENT"


class NoFaceError(InvalidArgumentError):
    """No face was detected in the image."""

    reason = "NO_FACE"


class NotFoundError(StandoffError):
    """The gallery, subject, photo, template, key or review does not exist."""

    reason = "NOT_FOUND"


class AlreadyExistsError(StandoffError):
    """The name is in use, or the review is already decided."""

    reason = "ALREADY_EXISTS"


class FailedPreconditionError(StandoffError):
    """The server's models do not fit the gallery or the modality."""

    reason = "FAILED_PRECONDITION"


class UnauthenticatedError(StandoffError):
    """The API key is missing, unknown or revoked."""

    reason = "UNAUTHENTICATED"


class PermissionDeniedError(StandoffError):
    """The API key lacks the required role for the gallery."""

    reason = "PERMISSION_DENIED"


class ResourceExhaustedError(StandoffError):
    """The server is overloaded or out of disk space, or the API key exceeded its rate limit."""

    reason = "RESOURCE_EXHAUSTED"


class UnavailableError(StandoffError):
    """No server is reachable, or the server cannot reach its database."""

    reason = "UNAVAILABLE"


class DeadlineExceededError(StandoffError):
    """The call did not complete within the timeout."""

    reason = "DEADLINE_EXCEEDED"


_ERROR_TYPES_BY_STATUS = {
    error_type.reason: error_type for error_type in StandoffError.__subclasses__()
}


def build_input_error(reason: str, message: str) -> InvalidArgumentError:
    """Build the error for one unusable probe or frame of an otherwise successful call."""
    error_type = NoFaceError if reason == NoFaceError.reason else InvalidArgumentError
    return error_type(message, reason)


def convert_rpc_error(error: grpc.RpcError, address: str) -> StandoffError:
    """Convert a gRPC failure from the server at `address` to the corresponding SDK error."""
    trailers: dict[str, str] = dict(tuple(error.trailing_metadata() or ()))  # type: ignore[arg-type]
    reason, status = str(trailers.get(REASON_KEY, "")), error.code().name
    message = error.details() or status
    if reason == NoFaceError.reason:
        return NoFaceError(message)
    if status == message == "CANCELLED":  # gRPC's status for a call that races with server shutdown
        status = UnavailableError.reason
    if status == UnavailableError.reason and not reason:
        message = (
            f"no Standoff server answers at {address}: {message}. Start one with `standoff serve`, "
            "or work without one: pass --local to a command, or use standoff.embedded() in Python"
        )
    return _ERROR_TYPES_BY_STATUS.get(status, StandoffError)(message, reason or status)
