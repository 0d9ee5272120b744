"""`standoff watch --config`: the site file, live changes, and alerts from a real process."""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.request import urlopen

import pytest
import standardwebhooks

from benchmarks.videos import write_video
from standoff import InvalidArgumentError
from standoff.cli import watch
from standoff.cli.main import build_command_parser
from standoff.sites.config import WatcherOptions
from tests.cameras.fakes import (
    PASSWORD,
    WEBHOOK_SECRET,
    Broker,
    get_delivered_events,
    get_published_events,
    serve_camera,
    serve_webhook,
)
from tests.cameras.scenes import make_scene
from tests.cameras.site_files import parse_config
from tests.support import (
    ADMIN_KEY,
    ENROLLED,
    NON_MATED,
    REPOSITORY_ROOT,
    load_photo,
    wait_until,
)

CAMERA_TABLE = "[cameras.gate]\nsource = 'rtsp://127.0.0.1/stream'\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_documented_site_file_reads_the_same_from_windows_editors(monkeypatch, encoding):
    text = re.search(r"```toml\n(.*?)```", (REPOSITORY_ROOT / "docs/cameras.md").read_text(), re.S)[
        1
    ]
    for name in re.findall(r"env:(\w+)", text):
        monkeypatch.setenv(name, "mqtt://127.0.0.1" if "MQTT" in name else "http://127.0.0.1")
    config = parse_config(text.replace("\n", "\r\n").encode(encoding))
    assert config == parse_config(text)
    assert config.cameras["gate"].galleries == ["banned", "staff", "contractors"]


def test_camera_overrides_top_level_which_overrides_flags():
    text = f"min-face = 20\nframe_rate = 5\nannotate = 'out.mp4'\n{CAMERA_TABLE}frame-rate = 2\n"
    camera = parse_config(text, "--min-face", "40", "--fpir", "0.01").cameras["gate"]
    assert (camera.fpir, camera.min_face, camera.frame_rate) == (0.01, 20, 2)
    assert camera.annotate == Path("/site/out-gate.mp4")


def test_every_flag_is_a_key():
    flags = vars(build_command_parser("watch", watch).parse_args([]))
    keys = {field.alias or name for name, field in WatcherOptions.model_fields.items()}
    assert {flag for flag in flags if flag[0] != "_"} - keys == {
        "sources",
        "camera",
        "config",
        "local",
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            f"{CAMERA_TABLE}galeries = ['a']",
            "cameras.gate.galeries: unknown key; did you mean galleries",
        ),
        (f"{CAMERA_TABLE}fpir = 5", "cameras.gate.fpir: input should be less than 1, got 5"),
        (f"{CAMERA_TABLE}bodies = 'yes'", "cameras.gate.bodies: "),
        (f"{CAMERA_TABLE}exclude = [[1, 2, 3]]", "cameras.gate.exclude: expected"),
        (f"{CAMERA_TABLE}state_directory = 'a'", "cameras.gate.state_directory: .* at the top"),
        (f"{CAMERA_TABLE}rotate = ninety", "rotate: .*line 3"),
        (f"webhook = 'ftp://a:{PASSWORD}@127.0.0.1'\n{CAMERA_TABLE}", "webhook: expected an http"),
        (f"mqtt = ['mqtt://a:{PASSWORD}@127.0.0.1']\n{CAMERA_TABLE}", "mqtt: "),
        ("[cameras.gate]\nsource = 'env:UNSET_CAMERA'", "cameras.gate.source: env:UNSET_CAMERA"),
        ("[cameras.gate]\nfpir = 0.1", "cameras.gate.source: this key is required"),
        ('[cameras.gate]\nsource = "C:\\Users\\a.mp4"', "source: .*single quotes"),
        ("", "cameras: expected at least one"),
    ],
)
def test_mistake_names_its_key(text, expected):
    with pytest.raises(InvalidArgumentError, match=f"^{expected}") as exc_info:
        parse_config(text)
    assert PASSWORD not in str(exc_info.value)


@contextmanager
def run_watcher(server, site_path):
    """Run `standoff watch` in a process, with its standard error in `watcher.log`."""
    command = [sys.executable, "-m", "standoff", "watch", "--config", site_path]
    environment = {**os.environ, "STANDOFF_API_KEY": ADMIN_KEY, "STANDOFF_SERVER": server.address}
    with (
        site_path.with_name("watcher.log").open("a") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def summarize_events(events):
    return {
        (event["camera"], event["state"])
        if event["type"] == "health"
        else (event["camera"], event["gallery"], event["match"]["subject_id"], event["final"])
        for event in events
        if event["type"] == "health" or event["match"]
    }


@pytest.fixture
def galleries(client):
    """Yield the names of three galleries, each mapped to a subject that only it has."""
    subjects = {"site-contractors": NON_MATED[0], "site-banned": NON_MATED[1]}
    for name, subject_id in subjects.items():
        client.create_gallery(name, review_seconds=3600)
        client.enroll(name, subject_id, load_photo(subject_id))
    yield {"staff": ENROLLED[0], **subjects}
    for name in subjects:
        client.delete_gallery(name)


def test_site_reports_each_event_while_cameras_change(server, galleries, tmp_path):
    site_path, log_path = tmp_path / "site.toml", tmp_path / "watcher.log"
    subjects = list(galleries.items())
    expected_matches = dict(
        zip(("gate", "yard", "dock", "added"), [*subjects, subjects[0]], strict=True)
    )
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        metrics_address = f"127.0.0.1:{placeholder.getsockname()[1]}"
    with ExitStack() as stack:
        broker = stack.enter_context(Broker(tmp_path))
        messages = stack.enter_context(broker.subscribe())
        receiver = stack.enter_context(serve_webhook())
        cameras = {
            name: stack.enter_context(serve_camera(make_scene((subject_id, 150))))
            for name, (_, subject_id) in expected_matches.items()
        }

        def write_site(*names, last_line=""):
            tables = "".join(
                f"[cameras.{name}]\nsource = '{cameras[name].url}'\n" for name in names
            )
            site_path.write_text(
                f"galleries = {list(galleries)}\nwebhook = '{receiver.url}'\n"
                f"mqtt = '{broker.url}'\nframe_rate = 2\n"
                f"metrics_listen = '{metrics_address}'\n{tables}{last_line}"
            )

        def wait_for_events(*expected):
            wait_until(lambda: summarize_events(get_delivered_events(receiver)) >= set(expected))
            wait_until(lambda: summarize_events(get_published_events(messages)) >= set(expected))

        def get_match(name, final):
            return (name, *expected_matches[name], final)

        write_site("gate", "yard", "dock")
        process = stack.enter_context(run_watcher(server, site_path))
        for name in ("gate", "yard", "dock"):
            wait_for_events((name, "up"), get_match(name, False))

        write_site("gate", last_line="galleries = ['misspelled']")
        wait_until(lambda: "cameras.gate.galleries" in log_path.read_text())
        assert not any(event.get("final") for event in get_delivered_events(receiver))

        write_site("gate", "dock", "added")
        wait_for_events(get_match("yard", True), ("added", "up"), get_match("added", False))
        cameras["dock"].disconnected.set()
        wait_for_events(("dock", "down"), get_match("dock", True))
        with urlopen(f"http://{metrics_address}/metrics") as response:
            assert b'standoff_camera_state{camera="dock",state="down"} 1.0' in response.read()

        process.terminate()
        assert process.wait() == 0
        wait_for_events(get_match("gate", True), get_match("added", True))
    verifier = standardwebhooks.Webhook(WEBHOOK_SECRET)
    events = [verifier.verify(body, dict(headers)) for _, headers, body in receiver.requests]
    sightings = [event for event in events if event["type"] == "sighting"]
    assert len({event["id"] for event in sightings if event["camera"] == "gate"}) == 1
    assert all(event["review_id"] for event in sightings if event["camera"] == "dock")
    assert PASSWORD not in log_path.read_text() + json.dumps(events)


def test_alerts_survive_a_kill_of_the_watcher(server, run_cli, tmp_path):
    site_path, alerts_directory = tmp_path / "site.toml", tmp_path / "state" / "alerts"
    with (
        Broker(tmp_path) as broker,
        broker.subscribe() as messages,
        serve_webhook() as receiver,
        serve_camera(make_scene((ENROLLED[0], 150))) as camera,
    ):
        receiver.select_status = lambda _: 500
        site_path.write_text(
            f"gallery = 'staff'\nstate_directory = 'state'\nwebhook = '{receiver.url}'\n"
            f"mqtt = '{broker.url}'\n[cameras.gate]\nsource = '{camera.url}'"
        )
        with run_watcher(server, site_path):
            wait_until(lambda: any(b'"sighting"' in body for _, _, body in receiver.requests))
            wait_until(lambda: get_published_events(messages))
        wait_until(lambda: any(message.payload == b"offline" for message in messages))
        failed_ids = {headers["webhook-id"] for _, headers, _ in receiver.requests}

        receiver.select_status = lambda _: 200
        write_video(tmp_path / "empty.mp4", [make_scene()])
        site_path.write_text(site_path.read_text().replace(camera.url, "empty.mp4"))
        assert run_cli("watch", "--config", site_path)[0] == 0
    assert {item[1]["webhook-id"] for item in receiver.requests if item[0] == 200} >= failed_ids
    assert ("gate", "staff", ENROLLED[0], False) in summarize_events(get_delivered_events(receiver))
    assert list(alerts_directory.glob("msg_*")) == []
