"""The inference process. One thread reads requests, forms batches and runs them.

Any error while a batch runs ends the process, because a CUDA context stays unusable after one.
"""

import gc
import logging
import mmap
import os
import pickle
import pkgutil
import select
import signal
import socket
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from standoff_models.errors import ModelError
from standoff_models.packs.registry import ModelRegistry
from standoff_models.packs.roles import Role
from standoff_models.runtime.bound_graphs import BoundGraph
from standoff_models.runtime.fixed_shapes import NetworkDescription
from standoff_models.runtime.loading import load_bound_graph
from standoff_server.index.memory import map_received_range
from standoff_server.index.segments import Segment
from standoff_server.inference import protocol
from standoff_server.inference.accelerators import Accelerator
from standoff_server.inference.batcher import Batcher
from standoff_server.inference.device_index import DeviceIndex
from standoff_server.inference.protocol import Command
from standoff_server.telemetry import configure_json_logging

# SIGALRM ends a process that hangs in the driver. Loading a model may compile its kernels.
_LOAD_TIMEOUT_SECONDS, _BATCH_TIMEOUT_SECONDS = 600, 20
_IDLE_SECONDS = 1.0
log = logging.getLogger("standoff_server.inference.process")  # `__name__` is "__main__".

Operation = tuple[Any, ...]


@dataclass(eq=False, slots=True)
class _Worker:
    channel: socket.socket
    memory: memoryview

    def send_reply(self, reply: bytes) -> None:
        with suppress(OSError):  # The worker died. Its channel reports that at the next read.
            self.channel.send(reply)


class _GraphCache:
    """The graphs on the device. Each is verified against the CPU as it loads."""

    def __init__(self, accelerator: Accelerator, registry: ModelRegistry) -> None:
        """Load every graph whose weights are on this machine, or raise ModelError."""
        self._accelerator, self._registry = accelerator, registry
        self._graphs: dict[tuple[str, bool], BoundGraph] = {}
        self._errors: dict[tuple[str, bool], ModelError] = {}
        for role in filter(accelerator.should_preload, registry.entries):
            if role.is_network and self._has_weights(role):
                self.get_graph(role, False)
                if role is Role.FACE_ENCODER and Role.FACE_TILT in registry.entries:
                    self.get_graph(role, True)

    def _has_weights(self, role: Role) -> bool:
        try:
            self._registry.resolve_weights(self._registry.entries[role])
        except ModelError:  # The worker that needs the role reports this error.
            return False
        return True

    def get_graph(self, role_name: str, warping: bool) -> BoundGraph:
        """Return the graph, loading it if necessary. Raises ModelError."""
        key = role_name, warping
        if graph := self._graphs.get(key):
            return graph
        if key in self._errors:  # Each retry would block all other requests for seconds.
            raise self._errors[key].with_traceback(None)
        signal.alarm(_LOAD_TIMEOUT_SECONDS)
        role, accelerator = next(role for role in Role if role == role_name), self._accelerator
        self._registry.resolve_weights(self._registry.entries[role])
        try:
            self._graphs[key] = load_bound_graph(
                self._registry, role, accelerator.provider, warping, accelerator.create_session
            )
        except ModelError as error:
            self._errors[key] = ModelError(str(error))
            raise
        return self._graphs[key]


class InferenceServer:
    def __init__(
        self,
        accelerator: Accelerator,
        registry: ModelRegistry,
        control: Connection,
        listener: socket.socket,
    ) -> None:
        """Load the graphs and run the self-tests, or raise ModelError."""
        self._index = DeviceIndex(accelerator)
        self._graphs = _GraphCache(accelerator, registry)
        self._control, self._listener = control, listener
        self._descriptors = [control.fileno()]
        self._workers: dict[int, _Worker] = {}  # by descriptor
        self._batcher: Batcher[Operation, _Worker] = Batcher()
        self._batch_counts: Counter[str] = Counter()
        self._row_counts: Counter[str] = Counter()

    def serve_requests(self) -> None:
        """Serve until the control connection closes, which raises EOFError."""
        while True:
            signal.alarm(_BATCH_TIMEOUT_SECONDS)
            timeout = self._batcher.get_timeout(time.monotonic())
            # Unlike `poll`, `select` takes a timeout of less than a millisecond.
            readable, _, _ = select.select(
                self._descriptors, (), (), _IDLE_SECONDS if timeout is None else timeout
            )
            now = time.monotonic()
            for descriptor in readable:
                if worker := self._workers.get(descriptor):
                    self._read_request(worker, now)
                elif descriptor == self._control.fileno():
                    self._control.send(self._run_command(*self._control.recv()))
                else:
                    self._accept_worker()
            if batch := self._batcher.take_batch(now):
                self._run_batch(*batch)

    def _run_command(self, command: Command, *arguments: Any) -> object:
        match command:
            case Command.LOAD_SEGMENT:
                segment = Segment(arguments[0], self._control)
                return self._index.load_segment(segment.shape.key, segment.vectors)
            case Command.ERASE_ROWS:
                signal.alarm(_LOAD_TIMEOUT_SECONDS)
                self._index.erase_rows(*arguments)
            case Command.FREE_SEGMENT:
                self._index.free_segment(*arguments)
            case Command.START_SERVING:
                self._descriptors.append(self._listener.fileno())
            case Command.GET_STATISTICS:
                return self._batch_counts, self._row_counts, time.process_time()
        return None

    def _accept_worker(self) -> None:
        message, (channel_descriptor, memory_descriptor), _, _ = socket.recv_fds(
            self._listener, protocol.OFFSET_BYTES, 2
        )
        memory = map_received_range(
            memory_descriptor, int.from_bytes(message), protocol.BUFFER_BYTES, mmap.ACCESS_WRITE
        )
        channel = socket.socket(fileno=channel_descriptor)
        self._workers[channel_descriptor] = _Worker(channel, memoryview(memory))
        self._descriptors.append(channel_descriptor)

    def _remove_worker(self, worker: _Worker) -> None:
        del self._workers[worker.channel.fileno()]
        self._descriptors.remove(worker.channel.fileno())
        self._batcher.remove_caller(worker)
        worker.channel.close()

    def _read_request(self, worker: _Worker, now: float) -> None:
        try:
            operation, row_count = pickle.loads(worker.channel.recv(protocol.MAX_MESSAGE_BYTES))
        except EOFError, ConnectionError:
            self._remove_worker(worker)
            return
        if operation[0] == protocol.SEARCH:
            self._batcher.add_request(
                operation, worker, row_count, protocol.MAX_SEARCH_QUERIES, now
            )
            return
        try:
            description: NetworkDescription = self._graphs.get_graph(*operation[1:3]).description
        except ModelError as error:
            worker.send_reply(pickle.dumps(error))
            return
        if operation[0] == protocol.OPEN:
            worker.send_reply(pickle.dumps(description))
        elif operation[2]:  # A sampling grid applies to a whole batch, so this one is not shared.
            self._run_batch(operation, [(worker, row_count)])
        else:
            max_row_count = description.max_batch_sizes[operation[3]]
            self._batcher.add_request(operation, worker, row_count, max_row_count, now)

    def _compute_outputs(
        self, operation: Operation, requests: list[tuple[_Worker, int]]
    ) -> NDArray[Any]:
        if operation[0] == protocol.SEARCH:
            _, keys, length, dimension = operation
            queries: list[NDArray[Any]] = [
                np.ndarray((row_count, dimension), np.float32, worker.memory)
                for worker, row_count in requests
            ]
            return self._index.search_segments(keys, np.concatenate(queries), length)
        _, role_name, warping, size = operation
        images: list[NDArray[Any]] = [
            np.ndarray((row_count, *size, 3), np.uint8, worker.memory)
            for worker, row_count in requests
        ]
        grid: NDArray[Any] | None = None
        if warping:
            offset = protocol.get_grid_offset(images[0].nbytes)
            grid = np.ndarray((1, *size, 2), np.float32, requests[0][0].memory, offset)
        return self._graphs.get_graph(role_name, warping).run_batch(size, images, grid)

    def _run_batch(self, operation: Operation, requests: list[tuple[_Worker, int]]) -> None:
        outputs = self._compute_outputs(operation, requests)
        output_bytes, row_bytes, start = outputs.data.cast("B"), outputs.strides[0], 0
        for worker, row_count in requests:
            byte_count = row_count * row_bytes
            worker.memory[:byte_count] = output_bytes[start : start + byte_count]
            worker.send_reply(protocol.DONE_REPLY)
            start += byte_count
        name = protocol.SEARCH if operation[0] == protocol.SEARCH else operation[1]
        self._batch_counts[name] += 1
        self._row_counts[name] += len(outputs)


def run_process(control: Connection, listener: socket.socket) -> None:
    """Start the accelerator that `control` names, report the outcome, and serve."""
    signal.alarm(_LOAD_TIMEOUT_SECONDS)
    settings, spec = control.recv()
    configure_json_logging(settings.log_level)
    try:
        accelerator = pkgutil.resolve_name(spec.factory_path)()
        registry = ModelRegistry(settings.pack, settings.models, may_download=False)
        server = InferenceServer(accelerator, registry, control, listener)
    except Exception as error:
        control.send(str(error) or repr(error))
        return
    control.send(None)
    gc.freeze()
    try:
        server.serve_requests()
    except EOFError, ConnectionError:
        raise
    except Exception:
        log.exception("the inference process of %s failed, and exits", spec.name)


if __name__ == "__main__":
    # A terminal or a service manager signals every process, but the server must drain first.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):  # The API process has exited.
        run_process(Connection(int(sys.argv[1])), socket.socket(fileno=int(sys.argv[2])))
    os._exit(1)  # Destructors may hang or abort in a broken CUDA context.
