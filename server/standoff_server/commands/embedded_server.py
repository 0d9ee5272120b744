"""The server process behind `standoff.embedded()`.

It reads its settings from stdin as one line of JSON, replies on stdout with its address or an
error, and serves until stdin closes.
"""

import argparse
import asyncio
import json
import signal
import sys
import tempfile
from pathlib import Path

import uvloop

from standoff_server.application import ServerApplication
from standoff_server.commands.serve import EXPECTED_ERRORS
from standoff_server.rpc.server import serve_grpc
from standoff_server.settings import Settings, load_settings
from standoff_server.telemetry import configure_json_logging
from standoff_server.workers.connection import WorkerLauncher


async def _serve_until_owner_exits(application: ServerApplication, settings: Settings) -> None:
    loop, stop_event = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stop_event.set)
    async with (
        application.run_services(),
        serve_grpc(application.dispatcher, settings, lambda: application.is_ready),
    ):
        print(json.dumps({"address": settings.listen}), flush=True)
        loop.add_reader(sys.stdin, stop_event.set)  # The owner writes no more, so this is EOF.
        await stop_event.wait()
        loop.remove_reader(sys.stdin)


def serve_owner(launch_worker: WorkerLauncher) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Delete the directory during startup too.
    requested = json.loads(sys.stdin.readline())
    with tempfile.TemporaryDirectory(prefix="standoff-") as directory:
        defaults = {"data": Path(directory) / "data", "log_level": "ERROR", "config": None}
        try:
            settings = load_settings(argparse.Namespace(**defaults | requested))
            settings = settings.model_copy(update={"listen": f"unix:{directory}/grpc"})
            configure_json_logging(settings.log_level)
            application = ServerApplication(settings, launch_worker=launch_worker)
            uvloop.run(_serve_until_owner_exits(application, settings))
        except (*EXPECTED_ERRORS, OSError) as error:
            print(json.dumps({"error": str(error)}), flush=True)
