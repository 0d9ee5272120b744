"""A worker's connection to an inference process."""

import math
import pickle
import socket
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from standoff_models.arrays import Floats, Pixels
from standoff_models.errors import ModelError
from standoff_models.matching.galleries import Ids
from standoff_models.packs.roles import Role
from standoff_models.runtime.fixed_shapes import FixedShapeNetwork, ImageSize, NetworkDescription
from standoff_server.errors import InferenceUnavailableError
from standoff_server.index.memory import SharedMemoryBuffer
from standoff_server.inference import protocol


class InferenceClient:
    """Sends one request at a time, and reconnects to a replaced process. Not thread-safe."""

    def __init__(self, connector: socket.socket) -> None:
        """`connector` delivers new channels to whichever process currently serves the device."""
        self._connector = connector
        self._buffer = SharedMemoryBuffer(protocol.BUFFER_BYTES)
        self._channel: socket.socket | None = None

    def _open_channel(self) -> socket.socket:
        channel, remote_channel = socket.socketpair(type=socket.SOCK_SEQPACKET)
        descriptor, offset = self._buffer.location
        with remote_channel:
            descriptors = remote_channel.fileno(), descriptor
            socket.send_fds(self._connector, [offset.to_bytes(protocol.OFFSET_BYTES)], descriptors)
        return channel

    def _send_request(self, operation: tuple[Any, ...], *inputs: NDArray[Any]) -> Any:
        """Write `inputs` to the buffer, and return the reply to `operation` on their rows."""
        request = pickle.dumps((operation, len(inputs[0]) if inputs else 0))
        # An open channel may lead to a process that has since been replaced.
        for _ in range(2 if self._channel else 1):
            offset = 0
            for array in inputs:
                np.ndarray(array.shape, array.dtype, self._buffer.bytes.data, offset)[:] = array
                offset = protocol.get_grid_offset(array.nbytes)
            self._channel = self._channel or self._open_channel()
            try:
                self._channel.send(request)
                reply = pickle.loads(self._channel.recv(protocol.MAX_MESSAGE_BYTES))
            except EOFError, ConnectionError:
                self._channel.close()
                self._channel = None
                continue
            if isinstance(reply, ModelError):
                raise reply
            return reply
        raise InferenceUnavailableError

    def _copy_outputs(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        return np.ndarray(shape, dtype, self._buffer.bytes.data).copy()

    def open_network(self, role: Role, warping: bool) -> FixedShapeNetwork:
        """Return a network that runs `role` in the inference process."""
        description: NetworkDescription = self._send_request((protocol.OPEN, str(role), warping))
        row_lengths = {
            size: sum(map(math.prod, shapes)) for size, shapes in description.output_shapes.items()
        }

        def limit_batch_size(size: ImageSize, batch_size: int) -> int:
            grid_bytes = warping * (8 * math.prod(size) + 64)
            row_bytes = max(3 * math.prod(size), 4 * row_lengths[size])
            if (limit := (protocol.BUFFER_BYTES - grid_bytes) // row_bytes) < 1:
                raise ModelError(
                    f"on a GPU, the {role}'s input and output must each be <= "
                    f"{protocol.BUFFER_BYTES} bytes, got {row_bytes}"
                )
            return min(batch_size, limit)

        def run_batch(size: ImageSize, images: Pixels, grid: Floats | None) -> Floats:
            inputs = [images] if grid is None else [images, grid.astype(np.float32, copy=False)]
            self._send_request((protocol.RUN, str(role), warping, size), *inputs)
            return self._copy_outputs((len(images), row_lengths[size]), np.float32)

        batch_sizes = {
            size: limit_batch_size(size, batch_size)
            for size, batch_size in description.max_batch_sizes.items()
        }
        return FixedShapeNetwork(replace(description, max_batch_sizes=batch_sizes), run_batch)

    def search_segments(self, keys: tuple[int, ...], queries: Floats, count: int) -> Ids:
        """Search the GPU segments `keys`, as `GpuSearch` specifies."""
        row_bytes = max(8 * len(keys) * count, queries[0].nbytes)
        step, results = min(protocol.MAX_SEARCH_QUERIES, protocol.BUFFER_BYTES // row_bytes), []
        for start in range(0, len(queries), step):
            batch = queries[start : start + step]
            self._send_request((protocol.SEARCH, keys, count, queries.shape[1]), batch)
            results.append(self._copy_outputs((len(batch), len(keys), count), np.int64))
        return np.concatenate(results)
