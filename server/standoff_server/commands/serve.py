"""Run the server. Each flag is also a STANDOFF_* variable, and a key of the --config file.

Example:
    standoff serve --data ./standoff-data --http 127.0.0.1:8080
"""

import argparse
import asyncio
import gc
import logging
import signal
import sys
from contextlib import AsyncExitStack

import uvloop
from google.protobuf.json_format import MessageToDict
from prometheus_client import start_http_server

from standoff_models.errors import ModelError
from standoff_server import settings as configuration
from standoff_server.application import ServerApplication
from standoff_server.errors import ServiceError
from standoff_server.rpc.server import serve_grpc
from standoff_server.telemetry import configure_json_logging

EXPECTED_ERRORS = (ServiceError, ModelError)
logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    configuration.add_flags(parser)


async def _serve_until_signal(
    application: ServerApplication, settings: configuration.Settings
) -> None:
    """Serve gRPC, and HTTP if configured, until SIGINT or SIGTERM. Then drain both."""
    stop_event = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
    async with (
        application.run_services(),
        AsyncExitStack() as grpc_stack,
        AsyncExitStack() as http_stack,
    ):
        address = await grpc_stack.enter_async_context(
            serve_grpc(application.dispatcher, settings, lambda: application.is_ready)
        )
        lines = [f"Standoff is listening on {address}"]
        if settings.http:
            from standoff_server.http.server import serve_http

            url = await http_stack.enter_async_context(serve_http(application.dispatcher, settings))
            lines.append(f"The console and the HTTP API are at {url}")
        info = MessageToDict(
            await application.info_handlers.describe_server(), preserving_proto_field_name=True
        )
        logger.info("started", extra={"fields": info})
        gc.freeze()  # Exclude the imported libraries from later collections.
        print(*lines, sep="\n", flush=True)
        await stop_event.wait()
        logger.info("draining")
        await asyncio.gather(grpc_stack.aclose(), http_stack.aclose())


def run_command(args: argparse.Namespace) -> None:
    """Load the settings, configure logging and metrics, and run the server."""
    settings = configuration.load_settings(args)
    settings.require_safe_listener()
    configure_json_logging(settings.log_level)
    if settings.metrics_listen:
        host, _, port = settings.metrics_listen.rpartition(":")
        start_http_server(int(port), host.strip("[]"))
    # Shortens the event loop's wait for the GIL while a storage thread runs.
    sys.setswitchinterval(0.001)
    uvloop.run(_serve_until_signal(ServerApplication(settings), settings))
