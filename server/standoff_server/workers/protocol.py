"""The wire protocol between the scheduler and a worker, over their private socket.

Each message is a length-prefixed pickle. The scheduler sends one job and waits for its reply. An
empty message in between cancels that job.
"""

import asyncio
import pickle
import socket
import struct
from types import SimpleNamespace
from typing import Any, NamedTuple

_LENGTH_PREFIX = struct.Struct("!Q")
_LARGE_MESSAGE_BYTES = 2**20
CANCEL_MESSAGE = [_LENGTH_PREFIX.pack(0)]


class JobReply(NamedTuple):
    """A job's return value or exception."""

    value: Any
    error: Exception | None
    stage_timings: list[tuple[str, float]]  # (stage, seconds), for the API process's metrics


def encode_message(message: object) -> list[bytes]:
    """Serialize `message` as a list of chunks to write in order.

    Pickle passes a large bytes value to `write` directly, so chunks avoid copying it.
    """
    chunks: list[bytes] = []
    pickle.dump(message, SimpleNamespace(write=chunks.append), protocol=4)
    length = sum(map(len, chunks))
    chunks.insert(0, _LENGTH_PREFIX.pack(length))
    return chunks if length > _LARGE_MESSAGE_BYTES else [b"".join(chunks)]


class _UnbufferedSocketReader:
    """An unbuffered file over a socket. It never reads ahead, so `poll` sees the next message."""

    def __init__(self, source_socket: socket.socket) -> None:
        self._socket = source_socket

    def readinto(self, buffer: bytearray | memoryview) -> int:
        unfilled = memoryview(buffer)
        while unfilled:
            if not (byte_count := self._socket.recv_into(unfilled)):
                raise EOFError
            unfilled = unfilled[byte_count:]
        return len(buffer)

    def read(self, length: int) -> bytes:
        self.readinto(content := bytearray(length))
        return bytes(content)

    def readline(self) -> bytes:
        raise pickle.UnpicklingError("readline is unsupported: pickle protocol 4 does not use it")


def read_message(source_socket: socket.socket) -> tuple[Any, int]:
    """Read the next non-empty message and return it with its size. Raises EOFError on close."""
    file, length = _UnbufferedSocketReader(source_socket), 0
    while not length:
        (length,) = _LENGTH_PREFIX.unpack(file.read(_LENGTH_PREFIX.size))
    message = (
        pickle.load(file) if length > _LARGE_MESSAGE_BYTES else pickle.loads(file.read(length))
    )
    return message, length


def send_optional_socket(destination: socket.socket, payload: socket.socket | None) -> None:
    """Send a duplicate of `payload`. It precedes the first message."""
    if payload:
        socket.send_fds(destination, [b"\0"], [payload.fileno()])
    else:
        destination.send(b"\0")


def receive_optional_socket(source_socket: socket.socket) -> socket.socket | None:
    descriptors = socket.recv_fds(source_socket, 1, 1)[1]
    return socket.socket(fileno=descriptors[0]) if descriptors else None


async def receive_message(stream: asyncio.StreamReader) -> Any:
    """Read and deserialize one message from `stream`."""
    (length,) = _LENGTH_PREFIX.unpack(await stream.readexactly(_LENGTH_PREFIX.size))
    return pickle.loads(await stream.readexactly(length))
