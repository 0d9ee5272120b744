"""The worker process: it loads the models, then runs one job at a time until the server exits."""

import ctypes
import gc
import importlib
import os
import pkgutil
import select
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from standoff_models.packs.registry import ModelRegistry
from standoff_models.packs.roles import Role
from standoff_models.pipeline import Pipeline
from standoff_models.runtime import int8
from standoff_models.runtime.sessions import Runtime
from standoff_server.errors import JobError
from standoff_server.index.reader import IndexReader
from standoff_server.inference.client import InferenceClient
from standoff_server.settings import Settings
from standoff_server.store.reader import StoreReader
from standoff_server.telemetry import configure_json_logging
from standoff_server.workers import protocol
from standoff_server.workers.context import WorkerContext
from standoff_server.workers.garbage_collection import GarbageCollectionTrigger
from standoff_server.workers.launching import LAZY_MODELS_FLAG
from standoff_server.workers.protocol import JobReply

_JOBS_PACKAGE = "standoff_server.jobs"
_MAX_ENCODER_THREADS = 4  # The face encoder is too small to benefit from more.


def _convert_job_error(error: Exception) -> Exception:
    """Return `error` if it has a reason code for the client, or else a `JobError` for the log."""
    if hasattr(error, "reason"):
        return error
    return JobError("".join(traceback.format_exception(error)))


def _get_max_thread_count(settings: Settings) -> int:
    """Return the face encoder's thread count for when the other workers are idle."""
    return min(settings.worker_count, _MAX_ENCODER_THREADS)


def _run_job(
    worker: WorkerContext,
    max_thread_count: int,
    job: Callable[..., Any],
    arguments: tuple[Any, ...],
    is_low_load: bool,
) -> list[bytes]:
    """Run `job` and return its encoded reply. Under low load, the encoder is multithreaded."""
    worker.stage_timings.clear()
    try:
        worker.pipeline.networks[Role.FACE_ENCODER].thread_count = (
            max_thread_count if is_low_load else 1
        )
        return protocol.encode_message(
            JobReply(job(worker, *arguments), None, worker.stage_timings)
        )
    except Exception as error:
        return protocol.encode_message(
            JobReply(None, _convert_job_error(error), worker.stage_timings)
        )


def _send_message(scheduler_socket: socket.socket, chunks: list[bytes]) -> None:
    for chunk in chunks:
        scheduler_socket.sendall(chunk)


def _serve_next_job(
    scheduler_socket: socket.socket,
    worker: WorkerContext,
    max_thread_count: int,
    pinned_states: dict[int, dict[str, Any]],
) -> int:
    """Read and run one job, send its reply, and return the job's size in bytes.

    It is a separate function so that no probe stays referenced while the worker is idle.
    """
    (*job, pin_id), job_bytes = protocol.read_message(scheduler_socket)
    worker.pinned_state = pinned_states.pop(pin_id, {})
    _send_message(scheduler_socket, _run_job(worker, max_thread_count, *job))
    if pin_id is not None and worker.pinned_state:
        pinned_states[pin_id] = worker.pinned_state
    worker.pinned_state = {}
    return job_bytes


def run_worker(
    scheduler_socket: socket.socket,
    index_connection: Connection,
    load_pipeline: Callable[[Settings, InferenceClient | None], Pipeline],
) -> None:
    """Serve jobs from `scheduler_socket` until it closes.

    The first message carries the settings, and the first reply reports whether the models loaded.
    """
    cancel_poller = select.poll()
    cancel_poller.register(scheduler_socket, select.POLLIN)
    with suppress(EOFError, ConnectionError), scheduler_socket, index_connection:

        def is_cancelled() -> bool:
            return bool(cancel_poller.poll(0))

        connector = protocol.receive_optional_socket(scheduler_socket)
        settings, _ = protocol.read_message(scheduler_socket)
        try:
            inference = InferenceClient(connector) if connector else None
            worker = WorkerContext(
                load_pipeline(settings, inference),
                StoreReader(settings),
                IndexReader(index_connection, inference.search_segments if inference else None),
                is_cancelled,
            )
        except Exception as error:
            _send_message(
                scheduler_socket,
                protocol.encode_message(JobReply(None, _convert_job_error(error), [])),
            )
            return
        with closing(worker.store):
            _send_message(scheduler_socket, protocol.encode_message(JobReply(None, None, [])))
            max_thread_count = _get_max_thread_count(settings)
            collection_trigger = GarbageCollectionTrigger()
            pinned_states: dict[int, dict[str, Any]] = {}
            while True:
                job_bytes = _serve_next_job(
                    scheduler_socket, worker, max_thread_count, pinned_states
                )
                if collection_trigger.should_collect_after(job_bytes):
                    gc.collect()


def _release_free_memory() -> None:
    """Return free heap memory to the OS. After loading, glibc retains a fifth of the total."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _load_pipeline(settings: Settings, inference: InferenceClient | None) -> Pipeline:
    """Configure logging, then load and warm up the models."""
    configure_json_logging(settings.log_level)
    runtime = Runtime.from_device("cpu")
    if inference:
        runtime = replace(runtime, open_remote_network=inference.open_network)
    pipeline = Pipeline(ModelRegistry(settings.pack, settings.models, may_download=False), runtime)
    if settings.pack or LAZY_MODELS_FLAG not in sys.argv:
        pipeline.warm_up()
        pipeline.networks[Role.FACE_ENCODER].thread_count = _get_max_thread_count(settings)
        pipeline.networks.warm_up(Role.FACE_ENCODER)
        _release_free_memory()
    gc.freeze()  # Later collections skip the libraries' objects.
    return pipeline


def _import_libraries() -> None:
    """Import the jobs and OpenVINO, so that no request waits for an import."""
    for module in pkgutil.iter_modules(importlib.import_module(_JOBS_PACKAGE).__path__):
        importlib.import_module(f"{_JOBS_PACKAGE}.{module.name}")
    if int8.is_installed():
        int8.get_core()


def _exit_with_server(control: socket.socket) -> None:
    """Exit when `control` closes. Only the server holds its peer, so it closes on any exit."""
    with suppress(ConnectionError):
        control.recv(1)
    os._exit(0)


def main() -> None:
    # A terminal or a service manager signals every process, but the server must drain first.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    _import_libraries()
    control = socket.socket(fileno=os.dup(sys.stdin.fileno()))
    if descriptors := socket.recv_fds(control, 1, 2)[1]:  # There are none if the server exited.
        threading.Thread(target=_exit_with_server, args=(control,), daemon=True).start()
        run_worker(socket.socket(fileno=descriptors[0]), Connection(descriptors[1]), _load_pipeline)


if __name__ == "__main__":
    main()
