"""Overload, fairness between workload classes, cancellation and oversized requests."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from standoff import DeadlineExceededError, ResourceExhaustedError, StandoffError, TrackFrame
from standoff.connection import SIZE_KEY
from standoff.v1 import standoff_pb2 as pb
from standoff.v1.standoff_pb2_grpc import StandoffServiceStub
from standoff_server.converters import requests
from standoff_server.jobs import pixel_budget
from standoff_server.middleware import admission
from standoff_server.workers.context import WorkerContext
from standoff_server.workers.scheduler import Scheduler
from tests.support import (
    ADMIN_KEY,
    ENROLLED,
    assert_raises_reason,
    block_worker,
    encode_image,
    load_photo,
    run_server,
    wait_until,
)

SUBJECT_ID = ENROLLED[0]
FACE = encode_image(load_photo(SUBJECT_ID, 1))
ADMIN_HEADER = ("authorization", f"Bearer {ADMIN_KEY}")
IDENTIFY_METHOD = "/standoff.v1.StandoffService/Identify"


@pytest.fixture
def small_server(pipeline, tmp_path):
    """Run a server that admits two requests per workload class."""
    with run_server(pipeline, tmp_path, queue=2) as server:
        server.client.create_gallery("g")
        server.client.enroll("g", SUBJECT_ID, load_photo(SUBJECT_ID))
        yield server


@pytest.fixture
def decoded_images(monkeypatch):
    """Record, in order, each image that a worker starts to decode."""
    images, convert = [], requests.parse_image
    monkeypatch.setattr(
        requests, "parse_image", lambda message: images.append(message.encoded) or convert(message)
    )
    return images


def get_admitted_count(server):
    return server.service.admission.admitted_count


def get_audit_outcomes(server):
    return [entry.outcome for entry in server.client.query_audit(action="Identify")]


def test_overload_rejects_only_the_saturated_workload_class(small_server):
    client = small_server.client
    with ThreadPoolExecutor(4) as pool, small_server.connect(timeout=1) as short_timeout_client:
        with block_worker(small_server):
            calls = [pool.submit(client.identify, "g", FACE) for _ in range(2)]
            wait_until(lambda: get_admitted_count(small_server) == 2)
            with assert_raises_reason(ResourceExhaustedError, "OVERLOADED"):
                short_timeout_client.identify("g", FACE)
            assert client.list_keys() == []
            calls.append(pool.submit(lambda: client.identify_many("g", [FACE])[0]))
            enrollment = pool.submit(client.enroll, "g", SUBJECT_ID, load_photo(SUBJECT_ID, 2))
            wait_until(lambda: get_admitted_count(small_server) == 4)
        assert [call.result().match.subject_id for call in calls] == [SUBJECT_ID] * 3
        assert enrollment.result().photos[0].status == "enrolled"


def test_single_request_is_not_starved_by_streams_batch_or_enrollment(small_server, decoded_images):
    client, single_probe = small_server.client, encode_image(load_photo(SUBJECT_ID, 2))

    def run_stream():
        return [
            update.result.decision
            for update in client.identify_stream("g", [TrackFrame("c", "t", FACE)])
        ]

    with ThreadPoolExecutor(27) as pool:
        with block_worker(small_server):
            streams = [pool.submit(run_stream) for _ in range(24)]
            batch = pool.submit(client.identify_many, "g", [FACE] * 32)
            enrollment = pool.submit(
                client.enroll,
                "g",
                SUBJECT_ID,
                [load_photo(SUBJECT_ID, 3)[offset:] for offset in range(8)],
            )
            wait_until(lambda: get_admitted_count(small_server) == 26)
            single_call = pool.submit(client.identify, "g", single_probe)
            wait_until(lambda: get_admitted_count(small_server) == 27)
        assert single_call.result().match
        assert [future.result() for future in streams] == [["match"]] * 24
        assert all(result.match for result in batch.result())
        assert len(enrollment.result().photos) == 8
    # At most one job of each other workload class ran first: 1 frame, 8 probes and 1 photo.
    assert decoded_images.index(single_probe) <= 10
    assert len(decoded_images) == 24 + 32 + 8 + 1


def test_request_expired_in_queue_is_never_executed(small_server, decoded_images):
    with block_worker(small_server), small_server.connect(timeout=1) as short_timeout_client:
        with assert_raises_reason(DeadlineExceededError):
            short_timeout_client.identify("g", FACE)
        wait_until(
            lambda: get_audit_outcomes(small_server) and not get_admitted_count(small_server)
        )
    assert small_server.client.info()
    assert decoded_images == []
    assert get_audit_outcomes(small_server) in (["DEADLINE_EXCEEDED"], ["CANCELLED"])


def test_cancellation_stops_running_job(small_server, decoded_images, monkeypatch):
    check, paused = WorkerContext.raise_if_cancelled, threading.Event()

    def pause_at_third_image(worker):
        if len(decoded_images) == 2 and not paused.is_set():
            paused.set()
            wait_until(worker.is_cancelled)
        check(worker)

    monkeypatch.setattr(WorkerContext, "raise_if_cancelled", pause_at_third_image)
    request = pb.IdentifyRequest(gallery="g", frames=[pb.Image(encoded=FACE)] * 256)
    with grpc.insecure_channel(small_server.address) as channel:
        call = StandoffServiceStub(channel).Identify.future(request, metadata=[ADMIN_HEADER])
        assert paused.wait(60)
        call.cancel()
        assert small_server.client.identify("g", FACE).match
    assert len(decoded_images) == 2 + 1
    assert sorted(get_audit_outcomes(small_server)) == ["CANCELLED", "match"]


def test_large_images_of_one_request_are_decoded_sequentially(pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr(pixel_budget, "MAX_CONCURRENT_PIXELS", 2 * 180**2)
    large_image = encode_image(load_photo(SUBJECT_ID, 1).repeat(2, 0).repeat(2, 1))
    job_counts, submit_each = [], Scheduler.submit_each

    def run_and_count(scheduler, workload, job, parts):
        job_counts.append(len(parts))
        return submit_each(scheduler, workload, job, parts)

    with run_server(pipeline, tmp_path, workers=2) as server:
        server.client.create_gallery("g")
        monkeypatch.setattr(Scheduler, "submit_each", run_and_count)
        results = server.client.enroll(
            "g", SUBJECT_ID, [load_photo(SUBJECT_ID), load_photo(SUBJECT_ID, 2)]
        ).photos
        assert ([result.status for result in results], job_counts) == (["enrolled"] * 2, [2])
        job_counts.clear()
        results = server.client.enroll(
            "g", SUBJECT_ID, [FACE, large_image, large_image + b"0"]
        ).photos
        assert ([result.status for result in results], job_counts) == (["enrolled"] * 3, [3, 1, 1])
        assert results[1].box.width > 1.5 * results[0].box.width
        assert all(
            result.match for result in server.client.identify_many("g", [large_image, FACE] * 2)
        )


def test_worker_exception_returns_internal_without_details(small_server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(requests, "parse_image", lambda message: {}["a secret"])
        with assert_raises_reason(
            StandoffError,
            "INTERNAL",
            "^internal server error; see the server log for this request id$",
        ):
            small_server.client.identify("g", FACE)
    assert small_server.client.identify("g", FACE).match


def test_key_is_checked_before_request_body_is_read(server):
    finished = threading.Event()

    def generate_delayed_body():
        finished.wait(60)
        yield b""

    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as exc_info:
        channel.stream_unary(IDENTIFY_METHOD)(generate_delayed_body(), timeout=50)
    finished.set()
    assert exc_info.value.code() is grpc.StatusCode.UNAUTHENTICATED


def test_unparsable_request_returns_invalid_argument(server):
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as exc_info:
        channel.unary_unary(IDENTIFY_METHOD)(b"\xff" * 9, metadata=[ADMIN_HEADER])
    assert exc_info.value.code() is grpc.StatusCode.INVALID_ARGUMENT


def test_request_body_is_read_only_within_byte_budget(small_server, monkeypatch):
    request = pb.IdentifyRequest(gallery="g", frames=[pb.Image(encoded=FACE + bytes(2**20))])
    monkeypatch.setattr(admission, "MAX_BUFFERED_BYTES", request.ByteSize() * 3 // 2)
    reservations, reserve = [], admission.ByteReservation.wait_for_capacity
    monkeypatch.setattr(
        admission.ByteReservation,
        "wait_for_capacity",
        lambda *arguments: reservations.append(1) or reserve(*arguments),
    )
    metadata = [ADMIN_HEADER, (SIZE_KEY, str(request.ByteSize()))]
    with grpc.insecure_channel(small_server.address) as channel:
        identify = StandoffServiceStub(channel).Identify
        with block_worker(small_server):
            calls = [identify.future(request, metadata=metadata) for _ in range(4)]
            wait_until(lambda: len(reservations) == 4 and get_admitted_count(small_server))
            assert small_server.client.list_keys() == []
            assert get_admitted_count(small_server) == 1
        # WatchlistOptions all four bodies concurrently would have rejected two as OVERLOADED.
        assert [call.result().results[0].decision for call in calls] == [pb.DECISION_MATCH] * 4
