"""The ASGI application: the API under /v1, its OpenAPI document, and the console's files."""

import asyncio
from collections.abc import Callable
from importlib.metadata import version

from fastapi import FastAPI, Request
from starlette.responses import FileResponse, Response
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from standoff_server import console
from standoff_server.http import errors
from standoff_server.http.guards import GuardMiddleware
from standoff_server.http.routes import (
    administration,
    galleries,
    matching,
    reviews,
    session,
    subjects,
)
from standoff_server.http.serialization import build_schema_type
from standoff_server.http.sessions import SessionStore
from standoff_server.middleware.dispatcher import RequestDispatcher

_DESCRIPTION = """\
Matches long-range, thermal and polarimetric probes against enrolled galleries.

Send `Authorization: Bearer <key>`. `Standoff-Purpose`, percent-encoded, goes to the audit log.
Fields and reasons are those of the Python SDK; an operation's `x-rpc` names its RPC.
"""
_ERROR_RESPONSE = {
    "model": build_schema_type(errors.ErrorBody),
    "description": "An error, with its reason code.",
}


async def _serve_console_page(request: Request) -> Response:
    return FileResponse(console.STATIC_DIRECTORY / "index.html")


def build_api() -> FastAPI:
    """Build the FastAPI application with all routes, without any server state."""
    api = FastAPI(
        title="Standoff",
        version=version("standoff"),
        description=_DESCRIPTION,
        responses={"4XX": _ERROR_RESPONSE, "5XX": _ERROR_RESPONSE},
        exception_handlers=dict.fromkeys(errors.HANDLED_EXCEPTIONS, errors.handle_exception),
        docs_url=None,  # These pages load their scripts from a CDN.
        redoc_url=None,
        redirect_slashes=False,  # Else DELETE .../subjects/.. could redirect to the gallery.
        telemetry={"exclude": lambda scope: True, "auto_configure": False},  # Paths contain ids.
    )
    for routes in (matching, galleries, subjects, reviews, administration, session):
        api.include_router(routes.router)
    api.add_route("/", _serve_console_page, include_in_schema=False)
    api.mount("/console", StaticFiles(directory=console.STATIC_DIRECTORY))
    document = api.openapi()  # FastAPI caches this object, and serves it.
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"key": []}]
    return api


def create_application(
    dispatcher: RequestDispatcher, is_allowed_host: Callable[[str], bool], *, secure: bool
) -> ASGIApp:
    """Create the ASGI application that serves `dispatcher`.

    `is_allowed_host` checks a Host header's name. `secure` is whether browsers connect over TLS.
    """
    api = build_api()
    api.state.dispatcher, api.state.sessions = dispatcher, SessionStore(secure=secure)
    api.state.clip_lock = asyncio.Lock()
    return GuardMiddleware(api, is_allowed_host)
