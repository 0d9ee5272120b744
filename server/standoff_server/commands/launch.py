"""Launching of a server subprocess, for the demo, the benchmarks and the tests."""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from standoff_server.errors import SetupError
from standoff_server.store.repositories.api_keys import generate_secret


@dataclass(frozen=True)
class ServerProcess:
    address: str
    key: str
    process: subprocess.Popen[str]
    http: str | None = None  # the console URL, if --http was passed


@contextmanager
def launch_server(
    data_directory: Path,
    *flags: str | Path,
    key: str | None = None,
    environment: Mapping[str, str] | None = None,
) -> Iterator[ServerProcess]:
    """Run `standoff serve` on a free loopback port, and terminate it on exit from the context.

    The child inherits no STANDOFF_* variable except STANDOFF_MODELS; `environment` adds others.
    Raises SetupError with the child's stderr if it exits before listening.
    """
    key = key or generate_secret()
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("STANDOFF_") or name == "STANDOFF_MODELS"
    }
    command = [
        sys.executable,
        "-m",
        "standoff",
        "serve",
        "--data",
        data_directory,
        *flags,
    ]
    child_environment = {
        **inherited,
        "STANDOFF_API_KEY": key,
        "STANDOFF_LISTEN": "127.0.0.1:0",
        **(environment or {}),
    }
    log_path = data_directory.with_name(f"{data_directory.name}.log")
    with (
        log_path.open("w") as log_file,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log_file, text=True, env=child_environment
        ) as process,
    ):
        try:
            assert process.stdout is not None
            if not (line := process.stdout.readline()):
                raise SetupError(log_path.read_text().strip().removeprefix("standoff: "))
            http = process.stdout.readline().split()[-1] if "--http" in flags else None
            yield ServerProcess(line.split()[-1], key, process, http)
        finally:
            process.terminate()
