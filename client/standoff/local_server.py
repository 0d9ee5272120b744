"""A private server in a child process, for programs that have no server to call."""

import json
import os
import secrets
import subprocess
import sys
import weakref
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from standoff.client import Client
from standoff.errors import FailedPreconditionError

# The other STANDOFF_* variables would make the server public, or point it at another's data.
_INHERITED_SETTINGS = ("MODELS", "PACK", "DEVICE", "WORKERS", "ENCRYPTION_KEY")


def _build_environment() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith("STANDOFF_")
        or name.removeprefix("STANDOFF_") in _INHERITED_SETTINGS
    }


def _stop_server(process: subprocess.Popen[str], owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child must not stop its parent's server.
        with process:
            process.terminate()


class EmbeddedClient(Client):
    """A `Client` that owns its server, and stops it when closed or when the program exits."""

    def __init__(self, settings: dict[str, object], timeout: float, purpose: str) -> None:
        if find_spec("onnxruntime") is None:
            raise FailedPreconditionError(
                "an embedded server requires the `cpu` or `gpu` extra: "
                "run pip install '.[cpu]' in the Standoff checkout",
                "BAD_SETUP",
            )
        api_key = secrets.token_urlsafe(32)
        # The server also stops when its stdin closes, so it ends even if this process is killed.
        # In its own session, it is not interrupted by a Ctrl-C that the caller handles.
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "standoff_server.commands.embedded"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=_build_environment(),
            start_new_session=True,
        )
        self._stop_server = weakref.finalize(self, _stop_server, process, os.getpid())
        try:
            assert process.stdin and process.stdout
            request = json.dumps(settings | {"api_key": api_key}, default=os.fspath)
            print(request, file=process.stdin, flush=True)
            reply = json.loads(process.stdout.readline() or "{}")
            if "address" not in reply:
                cause = reply.get("error") or f"it exited with status {process.wait()}"
                raise FailedPreconditionError(
                    f"the embedded server did not start: {cause}", "BAD_SETUP"
                )
            super().__init__(reply["address"], api_key, tls=False, timeout=timeout, purpose=purpose)
        except BaseException:
            self._stop_server()
            raise

    def close(self) -> None:
        """Close the channels, and stop the server. Temporary data is deleted."""
        super().close()
        self._stop_server()


def embedded(
    data_directory: str | Path | None = None,
    *,
    packs: Sequence[str | Path] | None = None,
    models: str | Path | None = None,
    encryption_key: str | Path | None = None,
    workers: int | None = None,
    timeout: float = 30.0,
    purpose: str = "",
) -> Client:
    """Start a server that only this program can reach, and return an admin client for it.

    The server listens on a private Unix socket. It stops when the client is closed, or when this
    program exits or is killed. It requires the `cpu` or `gpu` extra.

    Args:
        data_directory: Where galleries are kept, in the format of `standoff serve --data`. By
            default they are temporary, and are deleted when the server stops.
        packs: Model packs to load. Defaults to STANDOFF_PACK.
        models: A directory of base models. Defaults to STANDOFF_MODELS, or else downloads them.
        encryption_key: The path of the data's key file. Defaults to STANDOFF_ENCRYPTION_KEY.
        workers: The number of worker processes. Defaults to one per core.
        timeout: Seconds allowed for one call or one stream frame.
        purpose: Text that is recorded with each call in the audit log.

    Returns:
        A `Client`. Use it in a `with` statement, or call `close()`.

    Raises:
        FailedPreconditionError: The server cannot start, for example because another one is using
            `data_directory`.
    """
    settings = {
        "data": data_directory,
        "pack": packs,
        "models": models,
        "encryption_key": encryption_key,
        "workers": workers,
    }
    return EmbeddedClient(
        {name: value for name, value in settings.items() if value is not None}, timeout, purpose
    )
