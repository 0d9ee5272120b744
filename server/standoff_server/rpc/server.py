"""The gRPC listener: TLS, health reporting, reflection and graceful shutdown."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import lru_cache
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from standoff.arrays import MAX_MESSAGE_BYTES
from standoff.v1 import reviews_pb2, standoff_pb2, watch_pb2
from standoff_server.errors import SetupError
from standoff_server.middleware.certificates import CertificateReloader, TlsCredentials
from standoff_server.middleware.dispatcher import DRAIN_TIMEOUT_SECONDS, RequestDispatcher
from standoff_server.rpc.methods import GrpcMethod
from standoff_server.rpc.unauthenticated import create_health_handler, create_reflection_handler
from standoff_server.settings import Settings

SERVICE_NAME = standoff_pb2.DESCRIPTOR.services_by_name["StandoffService"].full_name
_PROTO_MODULES = (standoff_pb2, reviews_pb2, watch_pb2)
_GRPC_GRACE_FRACTION = 0.2  # of the drain timeout, for sending the last responses
_HEALTH_INTERVAL_SECONDS = 0.25
_SERVER_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Otherwise a second server would silently share the port.
    ("grpc.enable_channelz", 0),  # Nothing reads its per-call statistics.
    ("grpc.keepalive_time_ms", 60_000),
    # The SDK pings up to once a second to detect an unresponsive server.
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    # Clients resolve replicas only when they reconnect, so would never discover new ones.
    ("grpc.max_connection_age_ms", 300_000),
)


def _register_services(server: grpc.aio.Server, dispatcher: RequestDispatcher) -> list[str]:
    """Register the contract's services, and return their full names.

    An RPC that has no handler returns UNIMPLEMENTED.
    """
    service_names = []
    for module in _PROTO_MODULES:
        for service in module.DESCRIPTOR.services_by_name.values():
            method_handlers = {
                method.name: GrpcMethod(dispatcher, method).create_handler()
                for method in service.methods
                if dispatcher.has_handler(method.name)
            }
            server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(service.full_name, method_handlers)]
            )
            service_names.append(service.full_name)
    return service_names


def _create_tls_credentials(settings: Settings) -> grpc.ServerCredentials:
    """Return credentials that follow the TLS files, so that a renewal needs no restart."""
    reloader = CertificateReloader(settings)

    @lru_cache(maxsize=1)
    def build_configuration(files: TlsCredentials) -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration(
            [(files.key_pem, files.cert_pem)], files.client_ca_pem
        )

    def get_configuration() -> grpc.ServerCertificateConfiguration:
        return build_configuration(reloader.get_credentials())

    return grpc.dynamic_ssl_server_credentials(
        get_configuration(), get_configuration, settings.tls_client_ca is not None
    )


def _bind_port(server: grpc.aio.Server, address: str, settings: Settings | None) -> str:
    """Bind `address`, with TLS if `settings` has it, and return it with the assigned port."""
    try:
        if settings and settings.tls_cert:
            port = server.add_secure_port(address, _create_tls_credentials(settings))
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        raise SetupError(
            f"cannot listen on {address}: the address is in use, or the TLS files are invalid"
        ) from None
    return f"{address.rpartition(':')[0]}:{port}"


async def _report_health(
    is_ready: Callable[[], bool], health_servicer: Any, service_names: list[str]
) -> None:
    """Publish readiness under `service_names`. The unnamed service reports only liveness."""
    statuses, reported_status = health_pb2.HealthCheckResponse, None
    while True:
        status = statuses.SERVING if is_ready() else statuses.NOT_SERVING
        if status != reported_status:
            for service_name in service_names:
                await health_servicer.set(service_name, status)
            reported_status = status
        await asyncio.sleep(_HEALTH_INTERVAL_SECONDS)


@asynccontextmanager
async def serve_grpc(
    dispatcher: RequestDispatcher, settings: Settings, is_ready: Callable[[], bool]
) -> AsyncIterator[str]:
    """Serve gRPC, and yield the bound address. On exit, drain the requests in progress."""
    api_server = grpc.aio.server(
        options=(*_SERVER_OPTIONS, ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES))
    )
    service_names = _register_services(api_server, dispatcher)
    health_servicer = health.aio.HealthServicer()
    api_server.add_generic_rpc_handlers(
        [create_health_handler(health_servicer), create_reflection_handler(service_names)]
    )
    address, servers = _bind_port(api_server, settings.listen, settings), [api_server]
    if settings.health_listen:  # Kubernetes' gRPC probes do not support TLS.
        health_server = grpc.aio.server(options=_SERVER_OPTIONS)
        health_pb2_grpc.add_HealthServicer_to_server(health_servicer, health_server)
        _bind_port(health_server, settings.health_listen, None)
        servers.append(health_server)
    health_task = asyncio.create_task(_report_health(is_ready, health_servicer, service_names))
    try:
        for server in servers:
            await server.start()
        yield address
    finally:
        health_task.cancel()
        await health_servicer.enter_graceful_shutdown()
        # A call that arrives just as gRPC stops can hang for its whole grace period. So the
        # dispatcher does the draining, and gRPC's grace period covers only the last responses.
        grace_seconds = DRAIN_TIMEOUT_SECONDS * _GRPC_GRACE_FRACTION
        with suppress(TimeoutError):
            await asyncio.wait_for(
                dispatcher.drain_requests(), DRAIN_TIMEOUT_SECONDS - grace_seconds
            )
        await asyncio.gather(*(server.stop(grace_seconds) for server in servers))
