import itertools
import logging
import os
import signal
import threading
import time
import traceback
from contextlib import ExitStack

import cv2
import pytest

from benchmarks.common import list_child_pids
from standoff import Client, SourceError, UnavailableError
from standoff.cameras.addresses import redact_address
from standoff.cameras.sources import FrameSampler, derive_camera_names
from standoff_server.commands.launch import launch_server
from tests.cameras.fakes import PASSWORD, serve_camera
from tests.cameras.scenes import (
    get_final_subject_ids,
    get_subject_id,
    make_scene,
    make_walking_frames,
)
from tests.support import (
    ADMIN_KEY,
    ENROLLED,
    MODELS_DIRECTORY,
    NON_MATED,
    assert_raises_reason,
    block_worker,
    load_photo,
    run_server,
    wait_until,
)

SUBJECT_A, SUBJECT_B = ENROLLED[:2]


@pytest.mark.parametrize("scheme", ["rtsp", "http"])
def test_disconnected_camera_reconnects_and_reports_gap(client, caplog, scheme):
    caplog.set_level(logging.DEBUG)
    start_time, gaps = time.time(), []
    with (
        serve_camera(make_scene((SUBJECT_A, 150)), scheme) as camera,
        client.watch("staff", camera.url, camera="gate", on_gap=gaps.append) as watch,
    ):
        provisional = next(watch)
        assert (get_subject_id(provisional), provisional.final) == (SUBJECT_A, False)
        assert start_time <= provisional.start <= time.time()

        camera.disconnected.set()
        final = next(watch)
        assert (final.id, get_subject_id(final), final.final) == (provisional.id, SUBJECT_A, True)

        camera.image = make_scene((SUBJECT_B, 150))
        camera.disconnected.clear()
        next_sighting = next(watch)
        assert get_subject_id(next_sighting) == SUBJECT_B
        (gap,) = gaps
        assert (gap.camera, gap.lost) == ("gate", "camera")
        assert final.end <= gap.start < gap.end <= next_sighting.start

        watch.stop()
        assert get_final_subject_ids(watch) == [SUBJECT_B]
    assert "reconnecting" in caplog.text
    assert PASSWORD not in caplog.text + repr(gaps) + repr(client.query_audit(action="Watch"))


def test_wrong_camera_password_raises_without_leaking_password(client):
    with serve_camera(make_scene()) as camera, pytest.raises(SourceError, match="401") as exc_info:
        address = camera.url.replace(PASSWORD, f"{PASSWORD}!") + f"?pwd={PASSWORD}"
        list(client.watch("staff", address))
    assert exc_info.value.__context__ is None
    assert PASSWORD not in "".join(traceback.format_exception(exc_info.value))


def test_unavailable_camera_does_not_block_other_sources(client):
    with serve_camera(make_scene((SUBJECT_B, 150))) as camera:
        camera.disconnected.set()
        with client.watch(
            "staff", [camera.url, make_walking_frames(SUBJECT_A)], camera=["a", "b"]
        ) as watch:
            assert [get_subject_id(next(watch)), get_subject_id(next(watch))] == [
                SUBJECT_A,
                SUBJECT_A,
            ]
            wait_until(lambda: watch.cameras[0].lost == "camera")
            camera.disconnected.clear()
            assert get_subject_id(next(watch)) == SUBJECT_B


@pytest.mark.parametrize(
    "address",
    [
        "rtsp://admin:SECRET@gate:554/stream",
        "rtsp://admin:SEC@RET@gate/stream",
        "rtsp://admin:12/SECRET@gate/stream",
        "rtsp://admin:a@SEC/RET@gate/stream",
        "rtsp://admin:SEC#RET@gate/stream",
        "rtsp://gate/user=admin_password=SECRET_channel=1",
        "http://gate/video?user=admin&pwd=a@SECRET",
        "rtsp:/admin:SECRET@gate/stream",
        "admin:SECRET@gate/stream",
        "rtsp://admin:SECRET",
    ],
)
def test_password_is_redacted_in_every_url_form(address):
    output = redact_address(address) + derive_camera_names([address])[0]
    assert "SEC" not in output
    assert "RET" not in output


@pytest.mark.parametrize("live", [True, False])
def test_only_live_source_drops_frames_under_backpressure(server, live):
    backlog_reached = threading.Event()

    def generate_frames():
        for index in range(60):
            if index == (59 if live else 10):
                backlog_reached.set()
            yield make_scene()

    with block_worker(server):
        watch = server.client.watch("staff", generate_frames(), live=live)
        assert backlog_reached.wait(60)
    assert list(watch) == []
    (status,) = watch.cameras
    assert status.frames + status.dropped == 60
    assert status.dropped > 40 if live else status.dropped == 0


@pytest.mark.parametrize(
    ("source_rate", "expected_count"), [(30, 100), (25, 100), (10, 100), (4, 40)]
)
def test_sampler_keeps_frame_rate_despite_jitter(source_rate, expected_count):
    sampler = FrameSampler(10)
    timestamps = [
        index / source_rate + (0.005 if index % 2 else -0.005) for index in range(10 * source_rate)
    ]
    assert sum(map(sampler.should_sample, timestamps)) == pytest.approx(expected_count, abs=1)
    assert sampler.should_sample(0)


@pytest.mark.parametrize("killed_process", ["replica", "worker"])
def test_pass_has_one_final_match_across_a_failover(server, tmp_path, killed_process):
    with ExitStack() as stack:
        killed_replica = stack.enter_context(
            launch_server(
                tmp_path / "data", "--models", MODELS_DIRECTORY, "--workers", "1", key=ADMIN_KEY
            )
        )
        with Client(killed_replica.address, ADMIN_KEY) as direct_client:
            direct_client.create_gallery("staff")
            direct_client.enroll("staff", SUBJECT_A, load_photo(SUBJECT_A))
        killed, gaps, frame_counter = threading.Event(), [], itertools.count()

        def generate_frames():
            while not killed.is_set():
                yield make_scene((SUBJECT_A, 0), (NON_MATED[0], 300))
            yield from make_walking_frames(SUBJECT_B)

        client = stack.enter_context(Client([killed_replica.address, server.address], ADMIN_KEY))
        client._connection.round_robin_counter = (
            itertools.count()
        )  # Connect to `killed_replica` first.
        counted_frames = (frame for frame, _ in zip(generate_frames(), frame_counter, strict=False))
        watch = stack.enter_context(client.watch("staff", counted_frames, on_gap=gaps.append))
        provisional = next(watch)
        wait_until(lambda: watch.cameras[0].frames > 10)
        if killed_process == "replica":
            killed_replica.process.kill()
            killed_replica.process.wait()
        else:
            for pid in list_child_pids(killed_replica.process.pid):
                os.kill(pid, signal.SIGKILL)
            wait_until(lambda: watch.cameras[0].gaps)
        killed.set()
        remaining = list(watch)

    assert (remaining[0].decision, remaining[0].final) == ("undecided", True)
    matches = [sighting for sighting in remaining if get_subject_id(sighting) == SUBJECT_A]
    assert [(sighting.id, sighting.start, sighting.final) for sighting in matches] == [
        (provisional.id, provisional.start, True)
    ]
    assert get_final_subject_ids(remaining)[-1] == SUBJECT_B
    assert [gap.lost for gap in gaps] == ["server"]
    assert watch.cameras[0].frames == next(frame_counter)

    with (
        Client(killed_replica.address, ADMIN_KEY) as single_replica_client,
        assert_raises_reason(UnavailableError),
    ):
        list(single_replica_client.watch("staff", make_walking_frames(SUBJECT_A)))


def test_camera_that_comes_up_during_a_server_restart_is_watched(pipeline, tmp_path):
    with run_server(pipeline, tmp_path) as first_server:
        first_server.client.create_gallery("staff")
        first_server.client.enroll("staff", SUBJECT_A, load_photo(SUBJECT_A))
    events = []
    with (
        serve_camera(make_scene((SUBJECT_A, 150)), "http") as camera,
        Client(first_server.address, ADMIN_KEY) as client,
    ):
        camera.disconnected.set()
        with client.watch(
            "staff", [camera.url, []], camera=["a", "b"], on_health=events.append
        ) as watch:
            status = watch.cameras[0]
            wait_until(lambda: status.lost == "camera")
            camera.disconnected.clear()
            wait_until(lambda: status.skipped["server_lost"] > 25)
            with run_server(pipeline, tmp_path, listen=first_server.address):
                assert get_subject_id(next(watch)) == SUBJECT_A
    assert [event.state for event in events][:2] == ["down", "up"]
    assert status.received == status.frames + sum(status.skipped.values())


def test_region_follows_a_fall_in_resolution_across_a_reconnection(client):
    scene = make_scene((SUBJECT_B, 0), (SUBJECT_A, 300))
    with (
        serve_camera(scene, "http") as camera,
        client.watch("staff", camera.url, region=(300, 0, 180, 240)) as watch,
    ):
        assert get_subject_id(next(watch)) == SUBJECT_A
        camera.disconnected.set()
        assert next(watch).final
        camera.image = cv2.resize(scene, (288, 144), interpolation=cv2.INTER_AREA)
        camera.disconnected.clear()
        assert get_subject_id(next(watch)) == SUBJECT_A


def test_camera_is_reported_as_overloaded_while_the_server_is_blocked(server):
    with (
        serve_camera(make_scene(), "http") as camera,
        server.client.watch("staff", camera.url) as watch,
    ):
        wait_until(lambda: watch.cameras[0].frames)
        with block_worker(server):
            camera.image = make_scene((SUBJECT_A, 150))
            wait_until(lambda: watch.cameras[0].state == "overloaded")
        assert get_subject_id(next(watch)) == SUBJECT_A


def test_unreferenced_watch_stops_its_threads(client):
    for _ in client.watch("staff", itertools.repeat(make_scene((SUBJECT_A, 150)))):
        break
    wait_until(
        lambda: not any(thread.name.startswith("standoff-") for thread in threading.enumerate())
    )
