"""Worker process launch. It imports only the standard library, so it can run before the rest."""

import os
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

LAZY_MODELS_FLAG = "--lazy-models"

_WORKER_ENVIRONMENT = {
    # There is one worker per core, so library thread pools would oversubscribe the CPU.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
}


class ProcessLauncher:
    """Starts each worker in a new interpreter, since gRPC is not fork-safe.

    A worker's stdin is a socket. It receives its connections there, and exits when that closes.
    """

    def __init__(self, *, lazy_models: bool = False) -> None:
        """With `lazy_models`, workers load each built-in model on first use, not at start-up."""
        self._flags = [LAZY_MODELS_FLAG] if lazy_models else []
        self._waiting_workers: list[tuple[subprocess.Popen[bytes], socket.socket]] = []

    def prestart_worker(self) -> None:
        """Start the next worker now, so that its imports overlap with this process's."""
        control, worker_control = socket.socketpair()
        with worker_control:
            process = subprocess.Popen(
                # -P keeps the working directory out of sys.path.
                [sys.executable, "-P", "-m", "standoff_server.workers.process", *self._flags],
                stdin=worker_control.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | _WORKER_ENVIRONMENT,
            )
        self._waiting_workers.append((process, control))

    def __call__(
        self, worker_socket: socket.socket, index_connection: Connection
    ) -> Callable[[], None]:
        with worker_socket, index_connection:
            if not self._waiting_workers:
                self.prestart_worker()
            process, control = self._waiting_workers.pop()
            with suppress(ConnectionError):  # The scheduler detects a dead worker on its socket.
                socket.send_fds(
                    control, [b"\0"], [worker_socket.fileno(), index_connection.fileno()]
                )

        def terminate_worker() -> None:
            with process, control:
                process.kill()

        return terminate_worker
