"""The console's sessions. An HttpOnly cookie holds a token that maps to an API key.

Every request is authenticated with that key, so a session ends when its key is revoked. Sessions
exist only in this process's memory.
"""

import secrets
import time
from dataclasses import dataclass, field
from http import HTTPStatus
from urllib.parse import unquote

from fastapi import Request
from starlette.responses import Response

from standoff_server.http.errors import RequestRejectedError
from standoff_server.http.guards import require_origin_header

LIFETIME_SECONDS = 12 * 3600  # the longest work shift
_MAX_SESSIONS_PER_KEY = 64  # bounds the memory that one key can use
# A browser's tabs share one cookie, so each request names the key that its tab displays.
_EXPECTED_KEY_HEADER = "standoff-expected-key"


@dataclass(frozen=True)
class _ConsoleSession:
    key_name: str
    secret: str = field(repr=False)
    expires_at: float


class SessionStore:
    """The active sessions, by token."""

    def __init__(self, *, secure: bool) -> None:
        """Create an empty store. `secure` is whether browsers connect over TLS."""
        self._secure = secure
        self._sessions_by_token: dict[str, _ConsoleSession] = {}

    def _get_cookie_name(self, request: Request) -> str:
        """Return the cookie name. It includes the port, as cookies are shared across ports."""
        prefix = "__Host-" if self._secure else ""
        return f"{prefix}standoff-{request.scope['server'][1]}"

    def get_secret(self, request: Request) -> str:
        """Return the API key of the request's session, or an empty string if it has none."""
        session = self._sessions_by_token.get(
            request.cookies.get(self._get_cookie_name(request), "")
        )
        if session is None or session.expires_at <= time.time():
            return ""
        require_origin_header(request)
        expected_name = request.headers.get(_EXPECTED_KEY_HEADER)
        if expected_name is not None and unquote(expected_name) != session.key_name:
            message = "this browser has since signed in with another key"
            raise RequestRejectedError(HTTPStatus.CONFLICT, "SESSION_CHANGED", message)
        return session.secret

    def create_session(
        self, request: Request, response: Response, key_name: str, secret: str
    ) -> None:
        """Replace the request's session and set its cookie. Evicts expired and excess sessions."""
        cookie_name, now = self._get_cookie_name(request), time.time()
        self._sessions_by_token.pop(request.cookies.get(cookie_name, ""), None)
        active_sessions = {
            token: session
            for token, session in self._sessions_by_token.items()
            if session.expires_at > now
        }
        key_tokens = [
            token for token, session in active_sessions.items() if session.key_name == key_name
        ]
        if len(key_tokens) >= _MAX_SESSIONS_PER_KEY:
            del active_sessions[key_tokens[0]]
        token = secrets.token_urlsafe(32)
        self._sessions_by_token = active_sessions | {
            token: _ConsoleSession(key_name, secret, now + LIFETIME_SECONDS)
        }
        response.set_cookie(
            cookie_name, token, secure=self._secure, httponly=True, samesite="strict"
        )

    def delete_session(self, request: Request, response: Response) -> None:
        """Delete the request's session and clear its cookie."""
        cookie_name = self._get_cookie_name(request)
        self._sessions_by_token.pop(request.cookies.get(cookie_name, ""), None)
        response.delete_cookie(cookie_name, secure=self._secure, httponly=True, samesite="strict")
