"""The API process's connection to a worker."""

import asyncio
import socket
from collections.abc import Callable
from multiprocessing.connection import Connection

from standoff_server.errors import WorkerDiedError
from standoff_server.settings import Settings
from standoff_server.workers import protocol
from standoff_server.workers.launching import ProcessLauncher
from standoff_server.workers.protocol import JobReply

# Starts a worker, which takes ownership of the scheduler socket and the index connection.
# Returns a function that terminates the worker.
WorkerLauncher = Callable[[socket.socket, Connection], Callable[[], None]]

launch_worker_process: WorkerLauncher = ProcessLauncher()
_READ_BUFFER_BYTES = 2**20


class WorkerConnection:
    """The scheduler's connection to one worker."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        terminate_worker: Callable[[], None],
    ) -> None:
        self._reader, self._writer, self._terminate_worker = reader, writer, terminate_worker

    @classmethod
    async def connect_to_new_worker(
        cls,
        launch_worker: WorkerLauncher,
        index_connection: Connection,
        settings: Settings,
        inference_connector: socket.socket | None,
    ) -> WorkerConnection:
        """Launch a worker and wait until its models are loaded, or raise its start-up error."""
        scheduler_socket, worker_socket = socket.socketpair()
        protocol.send_optional_socket(scheduler_socket, inference_connector)
        streams = await asyncio.open_unix_connection(
            sock=scheduler_socket, limit=_READ_BUFFER_BYTES
        )
        connection = cls(*streams, launch_worker(worker_socket, index_connection))
        try:
            connection.send_message(protocol.encode_message(settings))
            if error := (await connection.receive_reply()).error:
                raise error
        except BaseException:
            await connection.close()
            raise
        return connection

    def send_message(self, chunks: list[bytes]) -> None:
        """Write an encoded message. Does nothing if the connection is closing."""
        for chunk in chunks:
            if not self._writer.is_closing():
                self._writer.write(chunk)

    async def receive_reply(self) -> JobReply:
        """Wait for the next reply. Raises `WorkerDiedError` if the connection closes."""
        try:
            reply: JobReply = await protocol.receive_message(self._reader)
        except EOFError:
            raise WorkerDiedError from None
        except ConnectionError:  # A socket is reset only if it closes with bytes unread.
            raise WorkerDiedError(job_received=False) from None
        return reply

    def abort(self) -> None:
        """Abort the connection, so that `receive_reply` fails as if the worker had died."""
        self._writer.transport.abort()

    async def close(self) -> None:
        """Abort the connection and terminate the worker."""
        self.abort()
        await asyncio.to_thread(self._terminate_worker)
