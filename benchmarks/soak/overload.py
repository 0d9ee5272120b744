"""More calls than the server can answer."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import cv2
import grpc
import numpy as np

from benchmarks.load import run_load
from benchmarks.soak.servers import API_KEY
from standoff import Client, DeadlineExceededError
from standoff.connection import SIZE_KEY
from standoff.v1 import standoff_pb2 as pb
from standoff.v1.standoff_pb2_grpc import StandoffServiceStub

_MAX_DELAY_SECONDS = 10  # seconds


async def send_open_loop(address, probes, rate, seconds):
    """Send open-loop load with no retries. Return accepted and rejected calls' latencies."""
    latencies = {True: [], False: []}
    requests = [
        pb.IdentifyRequest(gallery="g", frames=[pb.Image(encoded=frame) for frame in probe])
        for probe in probes
    ]

    async def send_request(request):
        started, accepted = time.perf_counter(), True
        metadata = [("authorization", f"Bearer {API_KEY}"), (SIZE_KEY, str(request.ByteSize()))]
        try:
            await stub.Identify(request, metadata=metadata, timeout=30)
        except grpc.RpcError as error:
            assert error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED, error
            accepted = False
        latencies[accepted].append(1000 * (time.perf_counter() - started))

    async with grpc.aio.insecure_channel(address) as channel, asyncio.TaskGroup() as tasks:
        stub, started = StandoffServiceStub(channel), time.perf_counter()
        for number in range(round(rate * seconds)):
            await asyncio.sleep(started + number / rate - time.perf_counter())
            tasks.create_task(send_request(requests[number % len(requests)]))
    return latencies[True], latencies[False]


def run_overload(context, seconds):
    """Offer ten times the server's capacity.

    It sends tracks, because callers that share the cores cannot send that many stills.
    """
    workload = context.workload
    probes = workload.simulate_condition("track", 20)
    with context.start_server() as (server, client):
        workload.enroll_subjects(client, "g")
        capacity = run_load(lambda frames: client.identify("g", frames), probes, 8, 4)
        accepted, rejected = asyncio.run(
            send_open_loop(server.address, probes, 10 * capacity.rate, seconds)
        )
    early, late = (np.median(half) for half in np.array_split(accepted, 2))
    assert late < 1.5 * early, "the queue grew"
    return (
        f"8 callers: {capacity}. At ten times that rate, {len(accepted)} calls were accepted (p50 "
        f"{np.median(accepted):.0f} ms, p99 {np.percentile(accepted, 99):.0f} ms) and "
        f"{len(rejected)} refused (p50 {np.median(rejected):.1f} ms)"
    )


def run_abandoned(context, count):
    """Send `count` calls that would take minutes, each with a timeout of two seconds."""
    blank = cv2.imencode(".png", np.zeros((8000, 8000), np.uint8))[1].tobytes()

    def send_and_time_out(_):
        with (
            Client(server.address, API_KEY, timeout=2) as short_timeout_client,
            suppress(DeadlineExceededError),
        ):
            short_timeout_client.identify("g", [blank] * 256)

    probe = context.workload.clean[0]
    with context.start_server() as (server, client), ThreadPoolExecutor(count) as pool:
        client.create_gallery("g")
        list(pool.map(send_and_time_out, range(count)))
        started = time.monotonic()
        client.identify("g", probe)
        waited = time.monotonic() - started
    assert waited < _MAX_DELAY_SECONDS, f"a search waited {waited:.0f} s"
    return f"after {count} abandoned calls of 256 64-megapixel images, a search took {waited:.2f} s"
