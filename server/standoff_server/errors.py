"""Service exceptions. Each has a stable reason code and maps to a gRPC status name."""

from standoff.errors import InvalidArgumentError
from standoff_models.errors import InputError, ModelError


class ServiceError(Exception):
    """Base class of the errors that are reported to clients with a reason code."""

    reason = "INTERNAL"

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason or self.reason


class SetupError(ServiceError):
    """The server's settings or files are invalid."""

    reason = "BAD_SETUP"


class ResourceNotFoundError(ServiceError):
    reason = "NOT_FOUND"


class NoTemplateError(ResourceNotFoundError):
    reason = "NO_TEMPLATE"


class ResourceExistsError(ServiceError):
    reason = "ALREADY_EXISTS"


class SpaceMismatchError(ServiceError):
    reason = "SPACE_MISMATCH"


class RevisionMismatchError(ServiceError):
    """The record has changed since the caller read it."""

    reason = "REVISION_MISMATCH"


class AuthenticationError(ServiceError):
    reason = "UNAUTHENTICATED"


class AuthorizationError(ServiceError):
    reason = "PERMISSION_DENIED"


class CapacityExceededError(ServiceError):
    reason = "OVERLOADED"


class DatabaseUnavailableError(ServiceError):
    reason = "DATABASE_UNAVAILABLE"


class RequestDeadlineExceededError(ServiceError):
    reason = "DEADLINE_EXCEEDED"


class RequestCancelledError(ServiceError):
    """The client cancelled the request or disconnected."""

    reason = "CANCELLED"


class ServerShutdownError(ServiceError):
    reason = "UNAVAILABLE"

    def __init__(self) -> None:
        super().__init__("the server is shutting down")


class ModelDownloadingError(ServiceError):
    reason = "MODEL_DOWNLOADING"


class InferenceUnavailableError(ServiceError):
    reason = "INFERENCE_UNAVAILABLE"

    def __init__(self, message: str = "the GPU's inference process is being replaced") -> None:
        super().__init__(message)


class OutOfMemoryError(ServiceError):
    reason = "OUT_OF_MEMORY"


class WorkerDiedError(ServiceError):
    reason = "WORKER_DIED"

    def __init__(self, *, job_received: bool = True) -> None:
        super().__init__("a worker process died and is being replaced")
        self.job_received = job_received


class ResponseTooLargeError(InputError):
    reason = "ANSWER_TOO_LARGE"


class JobError(Exception):
    """An unexpected exception in a worker process. The message is the worker's traceback."""


_STATUS_BY_ERROR_TYPE = {
    InputError: "INVALID_ARGUMENT",
    InvalidArgumentError: "INVALID_ARGUMENT",
    ModelError: "FAILED_PRECONDITION",
    SpaceMismatchError: "FAILED_PRECONDITION",
    RevisionMismatchError: "FAILED_PRECONDITION",
    ResourceNotFoundError: "NOT_FOUND",
    ResourceExistsError: "ALREADY_EXISTS",
    AuthenticationError: "UNAUTHENTICATED",
    AuthorizationError: "PERMISSION_DENIED",
    CapacityExceededError: "RESOURCE_EXHAUSTED",
    DatabaseUnavailableError: "UNAVAILABLE",
    ServerShutdownError: "UNAVAILABLE",
    ModelDownloadingError: "UNAVAILABLE",
    InferenceUnavailableError: "UNAVAILABLE",
    OutOfMemoryError: "RESOURCE_EXHAUSTED",
    RequestDeadlineExceededError: "DEADLINE_EXCEEDED",
    RequestCancelledError: "CANCELLED",
    WorkerDiedError: "INTERNAL",  # Not UNAVAILABLE: a retry could crash another worker.
}
_MAX_MESSAGE_LENGTH = 600  # Percent-encoded, it must fit gRPC's 8 KiB of trailers.


class CallError(Exception):
    """A failed request as reported to the client, independent of the transport."""

    def __init__(self, status: str, reason: str, message: str, request_id: str = "") -> None:
        super().__init__(message)
        self.status, self.reason, self.message = status, reason, message
        self.request_id = request_id

    @classmethod
    def from_exception(cls, error: BaseException, request_id: str = "") -> CallError:
        """Map `error` to a status and reason code, hiding the message of an unexpected error."""
        for error_type, status in _STATUS_BY_ERROR_TYPE.items():
            if isinstance(error, error_type):
                reason = getattr(error, "reason", status)
                return cls(status, reason, str(error)[:_MAX_MESSAGE_LENGTH], request_id)
        message = "internal server error; see the server log for this request id"
        return cls("INTERNAL", "INTERNAL", message, request_id)
