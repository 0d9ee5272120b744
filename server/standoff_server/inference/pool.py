"""The API process's side: it starts one inference process per GPU, and replaces any that ends."""

import logging
import math
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any

from standoff_models.matching.galleries import Ids
from standoff_models.runtime.devices import NO_CUDA_PROVIDER_MESSAGE
from standoff_server import telemetry
from standoff_server.errors import SetupError
from standoff_server.index.segments import Segment
from standoff_server.inference.protocol import AcceleratorSpec, Command
from standoff_server.settings import Settings

_CUDA_ACCELERATOR = "standoff_server.inference.accelerators:CudaAccelerator"
_SINGLE_THREAD_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_RESTART_DELAY_SECONDS, _POLL_SECONDS, _PROBE_TIMEOUT_SECONDS = 2.0, 0.2, 120
log = logging.getLogger(__name__)


def _count_gpus() -> int:
    """Count the GPUs in a subprocess, because FAISS aborts on a driver mismatch."""
    command = [sys.executable, "-P", "-c", "import faiss; print(faiss.get_num_gpus())"]
    try:
        probe = subprocess.run(
            command, capture_output=True, text=True, timeout=_PROBE_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise SetupError(f"the driver did not respond in {_PROBE_TIMEOUT_SECONDS} s") from None
    if probe.returncode:
        raise SetupError(f"FAISS cannot list the GPUs: {probe.stderr.strip()[-500:]}")
    return int(probe.stdout.split()[-1])


def find_accelerators(settings: Settings) -> list[AcceleratorSpec]:
    """Return the GPUs that `settings.device` selects. Raise SetupError if there should be one."""
    if settings.device == "cpu":
        return []
    if not any(metadata.distributions(name="onnxruntime-gpu")):
        if settings.device == "cuda":
            raise SetupError(NO_CUDA_PROVIDER_MESSAGE)
        return []
    if not (gpu_count := _count_gpus()):
        raise SetupError(
            "FAISS sees no GPU: check that nvidia-smi lists one, and that faiss-cpu has not "
            "overwritten faiss-gpu"
        )
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = visible_devices.split(",") if visible_devices else list(map(str, range(gpu_count)))
    return [
        AcceleratorSpec(f"GPU {device}", _CUDA_ACCELERATOR, {"CUDA_VISIBLE_DEVICES": device})
        for device in devices[: min(gpu_count, settings.worker_count)]
    ]


class InferenceProcess:
    """One device's process and its replacements, which all hold the same segments."""

    def __init__(self, spec: AcceleratorSpec, settings: Settings) -> None:
        """Start the process and wait for its self-test, or raise SetupError."""
        self._spec, self._settings = spec, settings
        # Workers send their channels through this pair, which outlives any one process.
        self._listener, self.connector = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._segments: dict[int, Segment] = {}
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._is_serving = False
        self.process: subprocess.Popen[bytes]
        self._control: Connection
        self._start_process()
        self._supervisor = threading.Thread(target=self._supervise, name="inference", daemon=True)
        self._supervisor.start()

    @property
    def is_ready(self) -> bool:
        return self._is_serving

    def _start_process(self) -> None:
        self._control, child_control = Pipe()
        with child_control:
            descriptors = child_control.fileno(), self._listener.fileno()
            module = "standoff_server.inference.process"
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=os.environ | _SINGLE_THREAD_ENVIRONMENT | self._spec.environment,
            )
        try:
            self._control.send((self._settings, self._spec))
            self._refuse_workers_until([self._control])
            if not (failure := "it is closed" if self._closed.is_set() else self._control.recv()):
                failure = self._begin_serving()
        except EOFError, OSError:
            self.process.kill()
            failure = f"its inference process exited with status {self.process.wait()}"
        if failure:
            self._stop_process()
            raise SetupError(f"{self._spec.name} is unusable: {failure}")

    def _begin_serving(self) -> str:
        """Upload the segments and admit the workers. Return the cause if that fails."""
        with self._lock:
            if not all(map(self._upload_segment, self._segments.values())):
                return "the index no longer fits in its memory"
            self._send_command(Command.START_SERVING)
            self._is_serving = True
        return ""

    def _stop_process(self) -> None:
        self.process.kill()
        self.process.wait()
        with self._lock:
            self._control.close()

    def _refuse_workers_until(self, events: list[Connection], timeout: float = math.inf) -> None:
        """Close the workers' new channels, so that their calls fail at once, until an event."""
        deadline = time.monotonic() + timeout
        while not self._closed.is_set() and time.monotonic() < deadline:
            readable = wait([self._listener, *events], _POLL_SECONDS)
            if any(event in readable for event in events):
                return
            if readable:
                for descriptor in socket.recv_fds(self._listener, 1, 2)[1]:
                    os.close(descriptor)

    def _supervise(self) -> None:
        while True:
            status = self.process.wait()
            self._is_serving = False
            self._stop_process()
            if self._closed.is_set():
                return
            log.error("the inference process of %s exited with status %d", self._spec.name, status)
            telemetry.INFERENCE_DEATHS.inc()
            while not (self._is_serving or self._closed.is_set()):
                try:
                    self._start_process()
                except (SetupError, OSError) as error:
                    if not self._closed.is_set():
                        log.error("a replacement inference process failed to start: %s", error)
                    self._refuse_workers_until([], _RESTART_DELAY_SECONDS)
            if self._closed.is_set():
                self.process.kill()

    def _send_command(self, *command: object) -> Any:
        self._control.send(command)
        return self._control.recv()

    def _upload_segment(self, segment: Segment) -> bool:
        self._control.send((Command.LOAD_SEGMENT, segment.shape))
        segment.buffer.send_handle(self._control)
        is_loaded: bool = self._control.recv()
        return is_loaded

    def load_segment(self, segment: Segment) -> bool:
        """Upload `segment`, now or when a replacement starts. Return False if it does not fit."""
        with self._lock:
            with suppress(EOFError, OSError):
                if self._is_serving and not self._upload_segment(segment):
                    return False
            self._segments[segment.shape.key] = segment
        return True

    def run_command(self, *command: object) -> Any:
        """Return the reply to `command`, or None if the process has ended with all its memory."""
        with self._lock, suppress(EOFError, OSError):
            if self._is_serving:
                return self._send_command(*command)
        return None

    def free_segment(self, segment: Segment) -> None:
        with self._lock:
            self._segments.pop(segment.shape.key, None)
        self.run_command(Command.FREE_SEGMENT, segment.shape.key)

    def close(self) -> None:
        self._closed.set()
        self.process.kill()
        self._supervisor.join()
        self._listener.close()
        self.connector.close()


class InferencePool:
    """The inference processes, of which there are none on the CPU. Each holds the whole index."""

    def __init__(self, settings: Settings) -> None:
        """Start the processes. A failure is fatal under "cuda", and selects the CPU otherwise."""
        self.processes: list[InferenceProcess] = []
        self.fallback_reason = ""
        try:
            for spec in find_accelerators(settings):
                self.processes.append(InferenceProcess(spec, settings))
        except SetupError as error:
            self.close()
            if settings.device == "cuda":
                raise
            self.processes, self.fallback_reason = [], str(error)
            log.error(
                "MODELS AND GALLERIES RUN ON THE CPU: %s. "
                "With --device cuda the server would refuse to start.",
                error,
            )

    @property
    def is_ready(self) -> bool:
        return all(process.is_ready for process in self.processes)

    @property
    def connectors(self) -> Sequence[socket.socket]:
        """One socket per process, from which a worker creates an `InferenceClient`."""
        return [process.connector for process in self.processes]

    def load_segment(self, segment: Segment) -> bool:
        if all(process.load_segment(segment) for process in self.processes):
            return True
        self.free_segment(segment)
        log.error("the GPU is full, so the CPU scans %d more templates", segment.row_count)
        return False

    def erase_rows(self, segment: Segment, rows: Ids) -> None:
        for process in self.processes:
            process.run_command(Command.ERASE_ROWS, segment.shape.key, rows)

    def free_segment(self, segment: Segment) -> None:
        for process in self.processes:
            process.free_segment(segment)

    def close(self) -> None:
        for process in self.processes:
            process.close()
