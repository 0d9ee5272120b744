"""The HTTP listener: uvicorn on the server's own event loop, with gRPC's TLS settings."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn

from standoff_server.errors import SetupError
from standoff_server.http.application import create_application
from standoff_server.http.guards import parse_host_name
from standoff_server.http.protocol import HeaderLimitProtocol
from standoff_server.http.tls import ReloadingTlsContext
from standoff_server.middleware.dispatcher import DRAIN_TIMEOUT_SECONDS, RequestDispatcher
from standoff_server.settings import Settings

_KEEP_ALIVE_SECONDS = 75  # Longer than a proxy's usual 60, so it never reuses a closed socket.


class _EmbeddedServer(uvicorn.Server):
    """A uvicorn server that shares its process with the gRPC server."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no signal handlers: `standoff serve` handles signals for both transports."""
        yield


def _build_uvicorn_config(
    dispatcher: RequestDispatcher, settings: Settings, address: str
) -> uvicorn.Config:
    host_names = {parse_host_name(host) for host in (address, *settings.http_host)} - {""}
    tls = ReloadingTlsContext(settings) if settings.tls_cert else None

    def is_allowed_host(name: str) -> bool:
        return name in host_names or (tls is not None and name in tls.dns_names)

    secure = bool(settings.tls_cert or settings.behind_tls_proxy)
    config = uvicorn.Config(
        create_application(dispatcher, is_allowed_host, secure=secure),
        ssl_context_factory=(lambda *_: tls.context) if tls else None,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=round(DRAIN_TIMEOUT_SECONDS),
        access_log=False,  # Paths contain subject ids. The dispatcher logs calls without them.
        log_config=None,
        log_level="warning",
        proxy_headers=False,
        server_header=False,
        http=HeaderLimitProtocol,
        lifespan="off",
        ws="none",
    )
    config.load()
    return config


@asynccontextmanager
async def serve_http(dispatcher: RequestDispatcher, settings: Settings) -> AsyncIterator[str]:
    """Serve HTTP and yield the base URL. On exit, reject new requests and drain the others."""
    assert settings.http is not None
    host, _, port = settings.http.rpartition(":")
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    try:
        server = _EmbeddedServer(_build_uvicorn_config(dispatcher, settings, settings.http))
        listener = socket.create_server((parse_host_name(host), int(port)), family=family)
    except (OSError, OverflowError, ValueError) as error:
        raise SetupError(f"cannot serve HTTP on {settings.http}: {error}") from None
    # asyncio sets TCP_NODELAY only on sockets that it creates. Connections inherit it.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    url = f"{'https' if settings.tls_cert else 'http'}://{host}:{listener.getsockname()[1]}"
    server_task = asyncio.create_task(server.serve([listener]))
    try:
        yield url
    finally:
        server.should_exit = True
        await server_task
