"""SDK failover against fake replicas that return errors, hang or drop packets."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import grpc
import pytest

from standoff import AsyncClient, Client, DeadlineExceededError, TrackFrame, connection, inputs
from standoff.v1 import standoff_pb2 as pb
from standoff.v1 import standoff_pb2_grpc as stubs
from tests.support import assert_raises_reason

FRAME = TrackFrame("gate", "1", b"a frame")


class FakeReplica(stubs.StandoffServiceServicer):
    """Returns its own address in each response, and applies `fault` to the next request."""

    def __init__(self, stack):
        self.fault, self.headers = None, []
        options = [("grpc.http2.max_ping_strikes", 0)]
        self.server = grpc.server(ThreadPoolExecutor(4), options=options)
        stubs.add_StandoffServiceServicer_to_server(self, self.server)
        self.proxy = TcpProxy(stack, self.server.add_insecure_port("127.0.0.1:0"))
        self.address = self.proxy.address
        self.server.start()
        stack.callback(self.server.stop, 0)

    def inject_fault(self, context):
        self.headers.append(dict(context.invocation_metadata()))
        fault, self.fault = self.fault, None
        if fault == "error":
            context.abort(grpc.StatusCode.UNAVAILABLE, "stopping")
        if fault == "partition":
            self.proxy.drop_packets = True
        if fault == "hang":
            terminated = threading.Event()
            if context.add_callback(terminated.set):
                terminated.wait()

    def GetGallery(self, request, context):
        self.inject_fault(context)
        return pb.GetGalleryResponse(gallery=pb.Gallery(name=self.address))

    def Identify(self, request, context):
        return pb.IdentifyResponse(results=[pb.Identification()])

    def IdentifyStream(self, requests, context):
        for _ in requests:
            self.inject_fault(context)
            yield pb.IdentifyStreamResponse(camera=self.address)


class TcpProxy:
    """Forwards bytes to `port`, or discards them while `drop_packets` is set (a partition)."""

    def __init__(self, stack, port):
        self.drop_packets = False
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        stack.callback(listener.shutdown, socket.SHUT_RDWR)
        self.address = f"127.0.0.1:{listener.getsockname()[1]}"
        threading.Thread(target=self.accept_connections, args=(listener, port), daemon=True).start()

    def accept_connections(self, listener, port):
        with suppress(OSError):
            while True:
                sockets = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for pair in (sockets, sockets[::-1]):
                    threading.Thread(target=self.forward_bytes, args=pair, daemon=True).start()

    def forward_bytes(self, source, target):
        with suppress(OSError), source:
            while data := source.recv(65536):
                if not self.drop_packets:
                    target.sendall(data)


@pytest.fixture
def replicas(monkeypatch):
    monkeypatch.setattr(connection, "_MAX_PING_SECONDS", 1.0)
    monkeypatch.setattr(connection.random, "randrange", lambda _: 0)
    with ExitStack() as stack:
        yield FakeReplica(stack), FakeReplica(stack)


def run_blocking_stream(addresses, frames, **options):
    with Client(addresses, "key", **options) as client:
        return [update.camera for update in client.identify_stream("g", frames)]


def run_async_stream(addresses, frames, **options):
    async def generate_frames():
        for frame in frames:
            yield frame

    async def collect_cameras():
        async with AsyncClient(addresses, "key", **options) as client:
            return [
                update.camera async for update in client.identify_stream("g", generate_frames())
            ]

    return asyncio.run(collect_cameras())


@pytest.mark.parametrize("fault", ["error", "partition"])
def test_call_fails_over_with_same_idempotency_key(replicas, fault):
    primary, secondary = replicas
    primary.fault = fault
    with Client([primary.address, secondary.address], "key") as client:
        assert client.get_gallery("g").name == secondary.address
        client.get_gallery("g")
    idempotency_keys = [
        headers[connection.IDEMPOTENCY_KEY] for headers in (*primary.headers, *secondary.headers)
    ]
    assert idempotency_keys[0] == idempotency_keys[1] != idempotency_keys[2]


@pytest.mark.parametrize("run_stream", [run_blocking_stream, run_async_stream])
@pytest.mark.parametrize("fault", ["error", "partition"])
def test_stream_fails_over_without_losing_frames(replicas, run_stream, fault):
    primary, secondary = replicas

    def generate_frames():
        yield FRAME
        primary.fault = fault
        yield from [FRAME, FRAME]

    responders = run_stream([primary.address, secondary.address], generate_frames())
    assert responders == [primary.address, secondary.address, secondary.address]


@pytest.mark.parametrize("run_stream", [run_blocking_stream, run_async_stream])
def test_stream_times_out_on_frame_without_response(replicas, run_stream):
    replicas[0].fault = "hang"
    with assert_raises_reason(DeadlineExceededError, match="did not answer a frame"):
        run_stream(replicas[0].address, [FRAME], timeout=0.3)


def test_async_client_reads_files_off_event_loop(replicas, monkeypatch):
    reader_thread_ids = []
    monkeypatch.setattr(
        inputs, "read_file", lambda _: reader_thread_ids.append(threading.get_ident()) or b""
    )

    async def identify_files():
        async with AsyncClient(replicas[0].address, "key") as client:
            await client.identify("g", ["a.jpg"])
            await client.identify("g", probe=b"ready", body="b.jpg")

    asyncio.run(identify_files())
    run_async_stream(replicas[0].address, [TrackFrame("gate", "1", "c.jpg")])
    assert len(reader_thread_ids) == 3
    assert threading.get_ident() not in reader_thread_ids
