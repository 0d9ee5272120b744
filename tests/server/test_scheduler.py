"""Fair queuing, and the isolation of failures within a batch."""

import asyncio
from collections import Counter
from concurrent.futures import Future

import pytest

from standoff_models.errors import InputError
from standoff_server.errors import JobError
from standoff_server.workers.fair_queue import FairQueue, Job, WorkloadClass
from tests.support import block_worker, run_on_server_loop


def create_job(workload, name, batchable=False):
    return Job(workload, len, (name,), Future(), 0.0, batchable=batchable)


def get_job_names(jobs):
    return [job.arguments[0] for job in jobs]


def test_workload_classes_share_time_equally_regardless_of_job_duration_and_backlog():
    queue, used_seconds = FairQueue(), Counter()
    seconds = {
        WorkloadClass.SINGLE: 0.005,
        WorkloadClass.STREAM: 0.03,
        WorkloadClass.BATCH: 0.2,
        WorkloadClass.ENROLLMENT: 0.01,
    }
    for workload in seconds:
        for _ in range(24 if workload is WorkloadClass.STREAM else 1):
            queue.enqueue_jobs(workload, [create_job(workload, "")])
    while used_seconds.total() < 40:
        (job,) = queue.dequeue_batch(1, 1)
        queue.record_usage(job.workload, seconds[job.workload])
        used_seconds[job.workload] += seconds[job.workload]
        queue.enqueue_jobs(job.workload, [job])
    assert used_seconds == pytest.approx(dict.fromkeys(seconds, 10), abs=0.3)


def test_empty_workload_class_accrues_no_credit():
    queue = FairQueue()
    queue.enqueue_jobs(
        WorkloadClass.STREAM, [create_job(WorkloadClass.STREAM, "frame") for _ in range(200)]
    )
    for _ in range(100):
        queue.record_usage(queue.dequeue_batch(1, 1)[0].workload, 1)
    queue.enqueue_jobs(
        WorkloadClass.BATCH, [create_job(WorkloadClass.BATCH, "probe") for _ in range(100)]
    )
    dequeued_jobs = []
    for _ in range(10):
        dequeued_jobs += queue.dequeue_batch(1, 1)
        queue.record_usage(dequeued_jobs[-1].workload, 1)
    assert 4 <= get_job_names(dequeued_jobs).count("frame") <= 5


def test_requests_in_one_class_are_served_round_robin():
    queue = FairQueue()
    queue.enqueue_jobs(
        WorkloadClass.BATCH, [create_job(WorkloadClass.BATCH, "large") for _ in range(50)]
    )
    queue.enqueue_jobs(WorkloadClass.BATCH, [create_job(WorkloadClass.BATCH, "small")])
    assert get_job_names(queue.dequeue_batch(2, 8) + queue.dequeue_batch(2, 8)) == [
        "large",
        "small",
    ]


def test_batch_is_one_worker_share_and_skips_cancelled_jobs():
    queue, jobs = (
        FairQueue(),
        [create_job(WorkloadClass.SINGLE, index, batchable=True) for index in range(6)],
    )
    for job in jobs:
        queue.enqueue_jobs(WorkloadClass.SINGLE, [job])
    jobs[1].result.cancel()
    assert get_job_names(queue.dequeue_batch(2, 8)) == [0, 2, 3]


def halve_numbers(worker, numbers):
    """Return (half, batch size) for each even number, and an `InputError` for each odd one."""
    if "fault" in numbers:
        raise RuntimeError("simulated internal error")
    return [InputError("odd") if number % 2 else (number // 2, len(numbers)) for number in numbers]


def run_as_batch(server, items):
    scheduler = server.service.scheduler

    async def submit_item(item):
        try:
            return await scheduler.submit_batched(WorkloadClass.SINGLE, halve_numbers, item)
        except Exception as error:
            return type(error)

    async def start_calls():
        return asyncio.gather(*map(submit_item, items))

    async def await_calls(calls):
        return await calls

    with block_worker(server):
        calls = run_on_server_loop(server, start_calls())
        run_on_server_loop(server, asyncio.sleep(0))  # Each call has now enqueued its job.
    return run_on_server_loop(server, await_calls(calls))


def test_failure_in_batch_affects_only_its_own_job(server):
    assert run_as_batch(server, [2, 3, 4]) == [(1, 3), InputError, (2, 3)]
    assert run_as_batch(server, [2, "fault", 4]) == [(1, 1), JobError, (2, 1)]
