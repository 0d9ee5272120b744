import asyncio
import inspect
import io
import json
import runpy
import sys

import cv2
import numpy as np
import pytest

from benchmarks.postgres import find_free_port
from standoff import (
    AsyncClient,
    Client,
    NoFaceError,
    NotFoundError,
    StandoffError,
    UnavailableError,
)
from tests.support import (
    ADMIN_KEY,
    ENROLLED,
    FACES_DIRECTORY,
    PHOTO_PATHS,
    REPOSITORY_ROOT,
    assert_raises_reason,
    load_photo,
)

SUBJECT_ID = ENROLLED[0]
SUBJECT_PHOTOS = PHOTO_PATHS[SUBJECT_ID]


@pytest.fixture
def video_path(tmp_path):
    writer = cv2.VideoWriter(
        str(tmp_path / "walk.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, (180, 180)
    )
    for _ in range(6):
        writer.write(load_photo(SUBJECT_ID, 1))
    writer.release()
    return tmp_path / "walk.avi"


def test_identify_continues_after_unreadable_file(run_cli):
    status, stdout, stderr = run_cli(
        "identify", "missing.jpg", SUBJECT_PHOTOS[1], "--gallery", "staff"
    )
    assert status == 1
    assert f"match {SUBJECT_ID}" in stdout
    assert "cannot read missing.jpg" in stderr


def test_identify_many_preserves_order_across_batches(client, server, video_path, monkeypatch):
    monkeypatch.setattr("standoff.calls.matching._MAX_BATCH_FRAMES", 2)
    blank = np.zeros((99, 99), np.uint8)
    probes = [
        "missing.jpg",
        SUBJECT_PHOTOS[1],
        b"junk",
        video_path,
        blank,
        7,
        load_photo(ENROLLED[1], 1),
        "no.mp4",
    ]
    expected = [
        "BAD_FILE",
        SUBJECT_ID,
        "BAD_IMAGE",
        SUBJECT_ID,
        "NO_FACE",
        "INVALID_ARGUMENT",
        ENROLLED[1],
    ]

    async def identify_async():
        async with AsyncClient(server.address, ADMIN_KEY) as async_client:
            return await async_client.identify_many("staff", probes, fpir=0.01)

    for results in (
        client.identify_many("staff", iter(probes), fpir=0.01),
        asyncio.run(identify_async()),
    ):
        actual = [
            result.reason if isinstance(result, StandoffError) else result.match.subject_id
            for result in results
        ]
        assert actual == [*expected, "BAD_FILE"]
        assert isinstance(results[4], NoFaceError)
    assert client.identify_many("staff", []) == []
    with assert_raises_reason(NotFoundError):
        client.identify_many("absent", [SUBJECT_PHOTOS[1]])


def test_identify_rejects_camera_url_without_leaking_password(run_cli):
    status, *outputs = run_cli("identify", "rtsp://user:secret@127.0.0.1/gate", "--json")
    assert status == 1
    assert "standoff watch" in outputs[1]
    assert "secret" not in "".join(outputs)


def test_identify_treats_video_as_one_track(run_cli, video_path):
    (result,) = json.loads(run_cli("identify", video_path, "--gallery", "staff", "--json")[1])
    assert (result["match"]["subject_id"], result["frames"]) == (SUBJECT_ID, 6)


def test_camera_example_runs_as_script(run_cli, video_path, monkeypatch, capsys, server):
    monkeypatch.setattr(sys, "argv", ["camera.py", str(video_path), "staff", server.address])
    runpy.run_path(str(REPOSITORY_ROOT / "examples" / "camera.py"), run_name="__main__")
    assert capsys.readouterr().out.count(SUBJECT_ID) == 1


def test_verify_command_compares_photos_and_subjects(run_cli):
    assert json.loads(run_cli("verify", *SUBJECT_PHOTOS[:2], "--json")[1])["is_match"]
    assert (
        "unknown"
        in run_cli("verify", SUBJECT_PHOTOS[0], "--subject", ENROLLED[1], "--gallery", "staff")[1]
    )


def test_admin_commands_run_and_escape_output(run_cli, client):
    assert "[red]x" in run_cli("galleries", "create", "[red]x", "--fpir", "0.01")[1]
    client.enroll("[red]x", "a", SUBJECT_PHOTOS[0], metadata={"note": "\x1b[2J"})
    assert "\x1b" not in run_cli("subjects", "--gallery", "[red]x")[1]
    run_cli("subjects", "--gallery", "[red]x", "--delete", "a", "--purpose", "asked\x1b[2J")
    assert "asked\\x1b" in run_cli("audit", "--gallery", "[red]x")[1]
    assert "[red]x" not in run_cli("galleries", "delete", "[red]x")[1]
    assert run_cli("keys", "create", "door", "--role", "match")[1].startswith("so_")
    keys = json.loads(run_cli("keys", "revoke", "door", "--json")[1])
    assert [key["revoked"] for key in keys if key["name"] == "door"] == [True]
    assert run_cli("audit", "--verify")[0] == 0
    assert "face_encoder" in run_cli("info")[1]


def test_subjects_command_shows_and_edits_subject(run_cli, client, gallery):
    def run_subjects(*arguments):
        status, stdout, _ = run_cli("subjects", *arguments, "--gallery", gallery, "--json")
        return json.loads(stdout) if status == 0 else None

    client.enroll(gallery, "a", SUBJECT_PHOTOS[:2], metadata={"floor": 3, "team": "A", "desk": "7"})
    first_photo_id, second_photo_id = (photo["id"] for photo in run_subjects("show", "a")["photos"])
    assert (
        run_subjects("edit", "a", "--set", "team=B", "--delete-photo", second_photo_id + 99) is None
    )
    assert run_subjects("--expires", "2090-01-01") is None
    assert run_subjects("show", "a")["metadata"]["team"] == "A"
    changes = ("--set", "team=B=C", "--unset", "desk", "--expires", "2090-01-01T00:00Z")
    edited = run_subjects("edit", "a", *changes, "--delete-photo", first_photo_id)
    assert edited["metadata"] == {"floor": 3, "team": "B=C"}
    assert edited["expires_at"] == "2090-01-01T00:00:00+00:00"
    assert [photo["id"] for photo in edited["photos"]] == [second_photo_id]
    assert run_subjects("edit", "a", "--expires", "never")["expires_at"] is None
    assert run_subjects("flagged")["photos"] == []
    assert str(second_photo_id) in run_cli("subjects", "show", "a", "--gallery", gallery)[1]


def test_gallery_deletion_prompts_for_confirmation_on_tty(run_cli, client, monkeypatch):
    client.create_gallery("obsolete")
    monkeypatch.setattr("standoff.cli.common.is_interactive", lambda: True)
    monkeypatch.setattr("sys.stdin", io.StringIO("\nyes\n"))
    assert run_cli("galleries", "delete", "obsolete")[0] == 1
    assert client.get_gallery("obsolete").name == "obsolete"
    assert "obsolete" not in run_cli("galleries", "delete", "obsolete")[1]


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_audit_command_prints_each_page_before_fetching_next(run_cli, client, monkeypatch, flags):
    first_page = client.query_audit()[:1]

    def query_page(_, page_token, **filters):
        if page_token:
            raise UnavailableError("gone")
        return first_page, 1

    assert json.loads(run_cli("audit", "--json")[1])[0]["hash"] == first_page[0].hash
    monkeypatch.setattr(Client, "query_audit_page", query_page)
    status, stdout, _ = run_cli("audit", *flags)
    assert status == 1
    assert first_page[0].action in stdout


def test_client_raises_unavailable_when_server_is_down(monkeypatch):
    monkeypatch.setattr("standoff.connection._UNAVAILABLE_RETRY_SECONDS", 0.1)
    with (
        Client(f"127.0.0.1:{find_free_port()}") as client,
        assert_raises_reason(UnavailableError, "UNAVAILABLE", "no Standoff server"),
    ):
        client.list_galleries()


def test_serve_names_missing_extra(run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvloop", None)
    monkeypatch.delitem(sys.modules, "standoff_server.commands.serve", raising=False)
    assert "`cpu` extra" in run_cli("serve")[2]


def test_sync_and_async_clients_have_same_methods():
    def get_signatures(client_class):
        return {
            name: [*inspect.signature(method).parameters]
            for name, method in inspect.getmembers(client_class)
            if name[0] != "_"
        }

    assert get_signatures(Client) == get_signatures(AsyncClient)


def test_demo_reports_accuracy_and_writes_image(run_cli, tmp_path):
    for subject_id in ENROLLED[:7]:
        (tmp_path / "people" / subject_id).mkdir(parents=True)
        for path in (FACES_DIRECTORY / subject_id).iterdir():
            (tmp_path / "people" / subject_id / path.name).symlink_to(path)
    status, stdout, _ = run_cli("demo", "people")
    assert status == 0
    assert "12 of 12 (100%)" in stdout
    assert "Simulated thermal" in stdout
    assert cv2.imread("standoff-demo.png").std() > 20
