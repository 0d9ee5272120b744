"""Host and Origin validation for every request, and security headers for every response."""

from collections.abc import Callable
from http import HTTPStatus
from urllib.parse import urlsplit

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from standoff.connection import is_loopback
from standoff_server.http import errors
from standoff_server.http.errors import RequestRejectedError

_CONTENT_SECURITY_POLICY = "; ".join(
    (
        "default-src 'none'",
        "script-src 'self'",
        "style-src 'self'",
        "img-src 'self' blob: data:",
        "connect-src 'self'",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # Forbids assigning strings as markup.
        "trusted-types 'none'",
    )
)
_RESPONSE_HEADERS = [
    (b"cache-control", b"no-store"),
    (b"content-security-policy", _CONTENT_SECURITY_POLICY.encode()),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
]
_SAFE_METHODS = ("GET", "HEAD")


def parse_host_name(authority: str) -> str:
    """Return the lowercase host of HOST or HOST:PORT, or an empty string if it is malformed."""
    try:
        parts = urlsplit(f"//{authority}")
    except ValueError:
        return ""
    return (parts.hostname or "") if parts.netloc == authority and "@" not in authority else ""


def _is_cross_origin(request: Request) -> bool:
    """Return whether the browser reports another origin, which includes another port."""
    if request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
        return True
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers["host"]


def require_origin_header(request: Request) -> None:
    """Reject an unsafe method without an Origin header. It protects session cookies from CSRF."""
    if request.method not in _SAFE_METHODS and "origin" not in request.headers:
        message = f"a {request.method} request with a session cookie requires an Origin header"
        raise RequestRejectedError(HTTPStatus.FORBIDDEN, "FOREIGN_ORIGIN", message)


class GuardMiddleware:
    """ASGI middleware that validates Host and Origin, and adds the security headers."""

    def __init__(self, app: ASGIApp, is_allowed_host: Callable[[str], bool]) -> None:
        self._app, self._is_allowed_host = app, is_allowed_host

    def _validate_request(self, request: Request) -> None:
        # The Host check prevents DNS rebinding, which would give a site the console's origin.
        host = parse_host_name(request.headers.get("host", ""))
        server_address = request.scope["server"][0]
        if not (self._is_allowed_host(host) or host == server_address or is_loopback(f"{host}:0")):
            message = f"Host {host!r} is not allowed; add it with --http-host"
            raise RequestRejectedError(HTTPStatus.BAD_REQUEST, "FOREIGN_HOST", message)
        is_link_to_console = request.method in _SAFE_METHODS and request.scope["path"] == "/"
        if _is_cross_origin(request) and not is_link_to_console:
            message = "cross-origin requests are not allowed (Origin or Sec-Fetch-Site header)"
            raise RequestRejectedError(HTTPStatus.FORBIDDEN, "FOREIGN_ORIGIN", message)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_RESPONSE_HEADERS]
            await send(message)

        # Route on the raw path, so a name can contain a slash. `parameters.PathName` decodes it.
        scope["path"] = scope["raw_path"].decode("latin-1")
        request = Request(scope)
        try:
            self._validate_request(request)
            responder = self._app
        except RequestRejectedError as error:
            responder = await errors.handle_exception(request, error)
        await responder(scope, receive, send_with_headers)
