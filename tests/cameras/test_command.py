import hmac
import itertools
import json
import os
import runpy
import signal
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import yaml

from benchmarks.videos import write_video
from standoff import read_video
from standoff.sites import delivery
from standoff.sites.router import AlertRouter
from tests.cameras.fakes import (
    PASSWORD,
    WEBHOOK_SECRET,
    get_delivered_events,
    serve_camera,
    serve_directory,
    serve_webhook,
)
from tests.cameras.scenes import make_empty_frames, make_scene, make_walking_frames
from tests.support import ADMIN_KEY, ENROLLED, NON_MATED, REPOSITORY_ROOT, encode_image, load_photo

SUBJECT_A, SUBJECT_B = ENROLLED[:2]
FRAMES = [
    *make_empty_frames(6),
    *make_walking_frames(SUBJECT_A, 30),
    *make_walking_frames(NON_MATED[0], 30),
]


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "gate.mp4", FRAMES, frame_rate=30)


@pytest.fixture
def run_watch(run_cli, monkeypatch):
    monkeypatch.setattr(delivery, "_INITIAL_BACKOFF_SECONDS", 0.001)
    monkeypatch.setattr(delivery, "_IN_ORDER_SECONDS", 60)
    return lambda *arguments: run_cli("watch", *arguments, "--gallery", "staff")


def _parse_subject_ids(lines):
    return [(json.loads(line)["match"] or {}).get("subject_id") for line in lines]


def test_watch_json_prints_one_line_per_final_sighting(run_watch, video_path):
    status, stdout, stderr = run_watch(video_path, "--json")
    assert (status, _parse_subject_ids(stdout.splitlines()), stderr) == (0, [SUBJECT_A, None], "")
    first_sighting = json.loads(stdout.splitlines()[0])
    assert (
        first_sighting["camera"],
        first_sighting["start"],
        first_sighting["end"],
        first_sighting["final"],
    ) == (
        "gate",
        0.2,
        1.1,
        True,
    )


def test_watch_table_shows_escaped_camera_names(run_watch, video_path):
    status, stdout, _ = run_watch(
        video_path, video_path, "--camera", "north", "--camera", "so\x1buth"
    )
    rows = sorted(line.split()[:5] for line in stdout.splitlines()[1:] if " match " in line)
    times = ["0:00:00.2", "0:00:01.1"]
    assert rows == [[name, *times, "match", SUBJECT_A] for name in ("north", r"so\x1buth")]
    assert (status, len(stdout.splitlines())) == (0, 5)


@pytest.mark.parametrize("filename", ["raw.h264", "late.ts", "odd: name.mkv"])
def test_watch_timestamps_start_at_zero_without_duration_or_start_time(
    run_watch, tmp_path, filename
):
    write_video(tmp_path / filename, FRAMES[:36], frame_rate=30)
    (line,) = run_watch(filename, "--json")[1].splitlines()
    assert (_parse_subject_ids([line]), json.loads(line)["start"]) == (
        [SUBJECT_A],
        pytest.approx(0.2, abs=0.05),
    )


def test_watch_reads_http_recording_as_file(run_watch, tmp_path):
    write_video(tmp_path / "gate.mkv", FRAMES, frame_rate=30)
    with serve_directory(tmp_path) as address:
        status, stdout, _ = run_watch(f"{address}/gate.mkv", "--json")
    assert (status, _parse_subject_ids(stdout.splitlines())) == (0, [SUBJECT_A, None])
    assert json.loads(stdout.splitlines()[0])["start"] == 0.2


@pytest.mark.parametrize("transform", ["rotated", "anamorphic"])
def test_watch_applies_rotation_and_sample_aspect_ratio(run_watch, transform):
    is_rotated = transform == "rotated"
    image = make_scene((SUBJECT_A, 300))
    image = np.ascontiguousarray(np.rot90(image) if is_rotated else image[:, ::2])
    with av.open("phone.mp4", "w") as container:
        stream = container.add_stream("h264", 10)
        stream.codec_context.height, stream.codec_context.width = image.shape[:2]
        if is_rotated:
            stream.set_display_rotation(-90)
        else:
            stream.codec_context.sample_aspect_ratio = Fraction(2)
        for frame in [*(av.VideoFrame.from_ndarray(image, "bgr24") for _ in range(4)), None]:
            container.mux(stream.encode(frame))
    (line,) = run_watch("phone.mp4", "--json")[1].splitlines()
    x, _, width, _ = json.loads(line)["box"]
    assert (_parse_subject_ids([line]), x + width / 2) == ([SUBJECT_A], pytest.approx(390, abs=15))


def test_watch_reads_truncated_file_up_to_truncation(run_watch, tmp_path):
    path = write_video(tmp_path / "cut.mkv", FRAMES, g="5")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    _, stdout, stderr = run_watch(path, "--json")
    assert (_parse_subject_ids(stdout.splitlines()), "may be truncated" in stderr) == (
        [SUBJECT_A],
        True,
    )


def test_annotate_draws_on_every_sampled_frame(run_watch, video_path):
    assert run_watch(video_path, "--annotate", "out.mp4")[0] == 0
    annotated_frames = [frame.astype(int) for frame in read_video("out.mp4", None)]
    green_counts = [
        np.sum((frame[..., 1] - frame[..., 2] > 80) & (frame[..., 1] - frame[..., 0] > 60))
        for frame in annotated_frames
    ]
    amber_counts = [np.sum(frame[..., 2] - frame[..., 0] > 120) for frame in annotated_frames]
    assert len(annotated_frames) == 22
    assert (green_counts[0], amber_counts[0], green_counts[-1]) == (0, 0, 0)
    assert min(green_counts[10], amber_counts[-1]) > 200


def test_annotate_rejects_output_path_equal_to_source(run_watch, video_path):
    original_bytes = video_path.read_bytes()
    status, _, stderr = run_watch(video_path, "--annotate", video_path)
    assert (status, "overwrite" in stderr, video_path.read_bytes()) == (1, True, original_bytes)


def test_watch_processes_other_sources_when_one_file_is_invalid(run_watch, video_path):
    Path("notes.mp4").write_text("not a video")
    status, stdout, stderr = run_watch("notes.mp4", video_path, "--json")
    assert (status, _parse_subject_ids(stdout.splitlines())) == (1, [SUBJECT_A, None])
    assert "notes.mp4" in stderr
    assert "no such file" in run_watch("absent.mp4")[2]


def test_usage_error_redacts_camera_password(run_cli, capsys):
    with pytest.raises(SystemExit):
        run_cli("watch", "a.mp4", "--fpir", f"rtsp://admin:{PASSWORD}@gate/stream")
    assert PASSWORD not in capsys.readouterr().err


def test_webhook_delivery_is_signed_and_retried_in_order(run_watch, video_path):
    with serve_webhook([None, 503, 500, 302]) as receiver:
        status, stdout, stderr = run_watch(video_path, "--json", "--webhook", receiver.url)
    assert status == 0
    assert [status_code for status_code, _, _ in receiver.requests] == [
        None,
        503,
        500,
        302,
        200,
        200,
    ]
    assert [body.decode() for _, _, body in receiver.requests[-2:]] == stdout.splitlines()
    for _, headers, body in receiver.requests:
        parts = dict(part.split("=") for part in headers["Standoff-Signature"].split(","))
        signed_payload = parts["t"].encode() + b"." + body
        assert (
            parts["v1"] == hmac.new(WEBHOOK_SECRET.encode(), signed_payload, "sha256").hexdigest()
        )
        assert headers["Authorization"].startswith("Basic ")
    assert "retrying" in stderr
    assert PASSWORD not in stderr


def test_undelivered_alert_sets_exit_status_and_is_sent_by_next_run(
    run_watch, video_path, monkeypatch
):
    with serve_webhook() as receiver:
        receiver.select_status = lambda _: 400
        arguments = (video_path, "--json", "--webhook", receiver.url)
        close_router = AlertRouter.close
        with monkeypatch.context() as patch:
            patch.setattr(AlertRouter, "close", lambda router, _: close_router(router, 0))
            status, stdout, stderr = run_watch(*arguments)
        assert (status, len(stdout.splitlines())) == (1, 2)
        assert "failed to deliver 2 of" in stderr
        receiver.select_status = lambda _: 200
        assert run_watch(*arguments)[0] == 0
    assert len({event["id"] for event in get_delivered_events(receiver)}) == 4


def test_annotate_writes_a_private_file_beside_an_earlier_one(run_watch, video_path):
    Path("out.mkv").write_bytes(b"an earlier recording")
    status, _, stderr = run_watch(video_path, "--annotate", "out.mkv")
    assert (status, Path("out.mkv").read_bytes()) == (0, b"an earlier recording")
    assert (Path("out-2.mkv").stat().st_mode & 0o777, "out-2.mkv" in stderr) == (0o600, True)
    assert len(list(read_video("out-2.mkv", None))) == 22


def test_each_repeated_gallery_is_searched_and_named(run_cli, client, gallery, video_path):
    client.enroll(gallery, "visitor", load_photo(NON_MATED[0]))
    _, stdout, _ = run_cli(
        "watch", video_path, "--gallery", "staff", "--gallery", gallery, "--json"
    )
    sightings = list(map(json.loads, stdout.splitlines()))
    assert [(item["gallery"], item["matches"][0]["subject_id"]) for item in sightings] == [
        ("staff", SUBJECT_A),
        (gallery, "visitor"),
    ]


def test_recorded_at_dates_a_recording_and_keeps_its_offsets(run_watch, video_path):
    _, stdout, _ = run_watch(video_path, "--recorded-at", "2026-01-01T00:00Z", "--json")
    sighting = json.loads(stdout.splitlines()[0])
    assert (sighting["recording"], sighting["recorded_at"], sighting["start"]) == (
        True,
        1767225600,
        0.2,
    )
    assert "2026-06-30 18:00:00" in run_watch(video_path, "--recorded-at", "2026-06-30T18:00")[1]
    status, _, stderr = run_watch(video_path, "--recorded-at", "yesterday")
    assert (status, "recorded_at" in stderr) == (1, True)


def test_exclude_and_rotate_apply_to_the_upright_frame(run_watch, tmp_path):
    frame = np.ascontiguousarray(np.rot90(make_scene((SUBJECT_A, 0), (SUBJECT_B, 300))))
    path = write_video(tmp_path / "sideways.mp4", [frame] * 4)
    _, stdout, _ = run_watch(path, "--rotate", 90, "--exclude", 0, 0, 240, 240, "--json")
    assert _parse_subject_ids(stdout.splitlines()) == [SUBJECT_B]


def test_faces_under_min_face_are_reported(run_watch, video_path):
    _, stdout, _ = run_watch(video_path, "--min-face", 130)
    assert "narrower than --min-face" in stdout


def test_commands_that_cannot_match_say_so(run_cli, gallery, video_path):
    Path("photo.png").write_bytes(encode_image(load_photo(SUBJECT_A)))
    for command, source in (("watch", video_path), ("identify", "photo.png")):
        assert "nobody can be matched" in run_cli(command, source, "--gallery", gallery)[2]


def test_live_watch_emits_provisional_sighting_and_finalizes_on_sigterm(server):
    with serve_camera(make_scene((SUBJECT_B, 150))) as camera:
        arguments = [
            "watch",
            "env:GATE",
            "--gallery",
            "staff",
            "--json",
            "--server",
            server.address,
        ]
        with subprocess.Popen(
            [sys.executable, "-m", "standoff", *arguments],
            env={**os.environ, "GATE": camera.url, "STANDOFF_API_KEY": ADMIN_KEY},
            stdout=subprocess.PIPE,
        ) as process:
            provisional = json.loads(process.stdout.readline())
            process.send_signal(signal.SIGTERM)
            (final,) = map(json.loads, process.stdout)
    assert (provisional["final"], final["final"], provisional["id"]) == (False, True, final["id"])
    assert (final["camera"], final["match"]["subject_id"]) == ("127.0.0.1", SUBJECT_B)
    assert process.returncode == 0


def test_camera_example_prints_every_sighting(server, video_path, monkeypatch, capsys):
    monkeypatch.setenv("STANDOFF_API_KEY", ADMIN_KEY)
    runpy.run_path(REPOSITORY_ROOT / "examples" / "camera.py")["main"](
        str(video_path), "staff", server.address
    )
    assert capsys.readouterr().out.splitlines()[1:] == [
        f"{SUBJECT_A} passed gate: 0.2 to 1.1",
        "someone (unknown) passed gate: 1.2 to 2.1",
    ]


def test_deployments_run_the_site_file(run_cli, server, video_path, monkeypatch, tmp_path):
    directory = REPOSITORY_ROOT / "deploy"
    compose = yaml.safe_load((directory / "compose.watch.yaml").read_text())["services"]["watch"]
    _, pod = yaml.safe_load_all((directory / "kubernetes/watch/watcher.yaml").read_text())
    (container,) = pod["spec"]["template"]["spec"]["containers"]
    assert set(compose["environment"]) == {variable["name"] for variable in container["env"]}
    assert compose["command"][:-1] == container["args"][:-1]
    paths = {
        "/etc/standoff/site.toml": directory / "kubernetes/watch/site.toml",
        "/var/lib/standoff/watch": tmp_path / "state",
    }
    arguments = itertools.takewhile("--server".__ne__, compose["command"])
    with serve_webhook() as receiver:
        monkeypatch.setenv("GATE_CAMERA", str(video_path))
        monkeypatch.setenv("WEBHOOK_URL", receiver.url)
        assert run_cli(*(paths.get(argument, argument) for argument in arguments))[0] == 0
    assert _parse_subject_ids(body for _, _, body in receiver.requests) == [SUBJECT_A, None]
