"""Pinning a stream's jobs, and their state, to one worker."""

import asyncio
import threading
import weakref

import pytest

from standoff_server.errors import WorkerDiedError
from standoff_server.workers.fair_queue import WorkloadClass
from tests.support import run_on_server_loop, run_server, wait_until

STORED_FRAMES = weakref.WeakSet()


class Frame:
    pass


def store_frame(worker):
    """Add a frame to the pinned state, and return the worker's thread and the frame count."""
    STORED_FRAMES.add(frame := Frame())
    frames = worker.pinned_state.setdefault("frames", [])
    frames.append(frame)
    return threading.get_ident(), len(frames)


@pytest.fixture(scope="module")
def two_workers(pipeline, tmp_path_factory):
    with run_server(pipeline, tmp_path_factory.mktemp("data"), workers=2) as server:
        yield server


def test_pins_spread_over_workers_and_keep_private_state_until_exit(two_workers):
    scheduler = two_workers.service.scheduler

    async def run_stream():
        async with scheduler.pin_worker(WorkloadClass.STREAM) as pinned:
            return [await pinned.run_job(store_frame) for _ in range(5)]

    async def run_streams():
        return await asyncio.gather(*(run_stream() for _ in range(4)))

    streams = run_on_server_loop(two_workers, run_streams())
    assert all([count for _, count in stream] == [1, 2, 3, 4, 5] for stream in streams)
    threads = [{thread for thread, _ in stream} for stream in streams]
    assert sorted(map(threads.count, threads)) == [2] * 4
    assert all(len(stream_threads) == 1 for stream_threads in threads)
    wait_until(lambda: not STORED_FRAMES)


def test_pin_fails_with_its_worker_and_a_new_pin_starts_empty(two_workers):
    scheduler = two_workers.service.scheduler

    async def run_stream():
        async with scheduler.pin_worker(WorkloadClass.STREAM) as pinned:
            await pinned.run_job(store_frame)
            for worker in scheduler._workers:
                worker.connection.abort()
            outcomes = await asyncio.gather(
                pinned.run_job(store_frame), pinned.run_job(store_frame), return_exceptions=True
            )
            assert [type(outcome) for outcome in outcomes] == [WorkerDiedError] * 2
            with pytest.raises(WorkerDiedError):
                await pinned.run_job(store_frame)
        async with scheduler.pin_worker(WorkloadClass.STREAM) as pinned:
            return await pinned.run_job(store_frame)

    assert run_on_server_loop(two_workers, run_stream())[1] == 1
