"""The record of matched sightings, its shared storage with reviews, and camera states."""

import csv
import io
import json
import os
import struct
import time
from contextlib import closing
from datetime import UTC, datetime

import numpy as np
import pytest

from standoff import NotFoundError, PermissionDeniedError
from standoff_server.maintenance.expiry import ExpiryTasks
from standoff_server.services.audit_events import finish_sighting
from standoff_server.services.cameras import record_camera_state
from standoff_server.settings import Settings
from standoff_server.store import clock
from standoff_server.store import store as store_module
from standoff_server.store.backup.create import create_backup
from standoff_server.store.db import schema, vault
from standoff_server.store.erasure import operations
from standoff_server.store.repositories import galleries
from standoff_server.store.repositories.matches import MatchDetails, NewMatch, SightingSpan
from standoff_server.store.store import Store
from tests.support import (
    ENROLLED,
    NON_MATED,
    assert_raises_reason,
    load_photo,
    make_unit_vectors,
    read_all_files,
    run_server,
    wait_until,
)

EPOCH = 1_700_000_000


def to_datetime(timestamp):
    return datetime.fromtimestamp(timestamp, UTC)


def add_matches(store, gallery_name, matches, picture=b"picture"):
    """Store a match for each `(subject_id, camera, span)`, and return the ids."""
    with store.database.begin_write() as connection:
        gallery = galleries.get_gallery(connection, gallery_name)
        subjects = store.subjects.ensure_subjects(connection, gallery, [row[0] for row in matches])
        new_matches = [
            NewMatch(subjects.ids_by_name[name], picture, MatchDetails(camera, span, "face"))
            for name, camera, span in matches
        ]
        return store.matches.add_matches(connection, gallery, new_matches)


def test_only_matches_are_recorded_and_only_when_enabled(client, gallery):
    name = ENROLLED[0]
    client.enroll(gallery, name, load_photo(name))
    assert client.identify(gallery, load_photo(name), camera="before").match
    assert client.update_gallery(gallery, sighting_seconds=60).sighting_seconds == 60
    assert not client.identify(gallery, load_photo(NON_MATED[0]), camera="non-mated").match
    assert client.identify(gallery, load_photo(name), camera="gate").match
    (sighting,) = client.list_sightings(gallery)
    assert (sighting.subject_id, sighting.camera, sighting.end) == (name, "gate", sighting.start)
    assert client.list_reviews(gallery) == []
    with assert_raises_reason(NotFoundError, "REVIEW_NOT_FOUND"):
        client.get_review(gallery, sighting.id)
    (entry,) = client.query_audit(gallery=gallery, subject_id=name, action="ListSightings")
    assert list(entry.traced) == ["listed"]


def test_filters_and_pages_match_full_scan(empty_server):
    client, rng = empty_server.client, np.random.default_rng(0)
    client.update_gallery("g", sighting_seconds=60)
    names = ["Søren", "Soren 2", "Łucja O\u2019Neil", *(f"p{number}" for number in range(60))]
    matches = [
        (str(rng.choice(names)), f"c{rng.integers(3)}", SightingSpan(start, start + 2))
        for start in (EPOCH + rng.integers(400, size=400) / 4).tolist()
    ]
    match_ids = add_matches(empty_server.service.store, "g", matches)
    name_filters = [
        ({}, names),
        ({"subject_id": "Søren"}, names[:1]),
        ({"subject_id": "absent"}, []),
        ({"subject_query": "SOR"}, names[:2]),
        ({"subject_query": "o'neil lucja"}, names[2:3]),
        ({"subject_query": "p"}, names[3:]),
    ]
    for index in range(18):
        filters, expected_names = name_filters[index % 6]
        camera = ["", "c1", ""][index // 6]
        since, until = (EPOCH + 10.25, EPOCH + 70.5) if index >= 9 else (0, 2 * EPOCH)
        oldest_first = bool(rng.integers(2))
        sightings = client.list_sightings(
            "g",
            **filters,
            camera=camera,
            since=to_datetime(since),
            until=to_datetime(until),
            oldest_first=oldest_first,
            page_size=37,
        )
        assert sorted(sighting.id for sighting in sightings) == [
            match_id
            for match_id, (name, match_camera, span) in zip(match_ids, matches, strict=True)
            if name in expected_names and camera in ("", match_camera)
            if since <= span.start < until
        ]
        seconds = [int(sighting.start.timestamp()) for sighting in sightings]
        assert seconds == sorted(seconds, reverse=not oldest_first)


def test_recording_keeps_its_offset_and_date(server, client, gallery):
    client.update_gallery(gallery, sighting_seconds=60, review_seconds=60)
    spans = [SightingSpan(5, 6, True, EPOCH), SightingSpan(7, 8, True), SightingSpan(1e300, 1e300)]
    store = server.service.store
    dated_id, *_ = add_matches(store, gallery, [("a", "file", span) for span in spans])
    finish_sighting(store, dated_id, SightingSpan(4, 9, True, EPOCH))
    dated, undated, invalid = client.list_sightings(gallery, oldest_first=True)
    assert (dated.start, dated.end) == (to_datetime(EPOCH + 4), to_datetime(EPOCH + 9))
    assert (dated.recording, dated.start_offset, dated.end_offset) == (True, 4, 9)
    assert (undated.start, undated.start_offset, invalid.start) == (None, 7, None)
    (review,) = client.list_reviews(gallery, until=to_datetime(EPOCH + 60))
    assert (review.id, review.recording, review.offset) == (dated_id, True, 4)
    assert (review.time, review.recorded_at) == (dated.start, to_datetime(EPOCH))
    client.delete_subject(gallery, "a")
    finish_sighting(store, dated_id, spans[0])
    assert client.list_sightings(gallery) == []


def test_review_and_sighting_expire_separately(empty_server, advance_clock, monkeypatch):
    monkeypatch.setattr(clock, "JUMP_CONFIRMATION_SECONDS", 0)
    client, store = empty_server.client, empty_server.service.store

    def is_stored(fragment):
        with store.database.begin_read() as connection:
            rows = b"".join(row.data for row in connection.execute(schema.slots.select()))
        return fragment in rows + read_all_files(empty_server.settings.data)

    client.update_gallery("g", review_seconds=100, sighting_seconds=1000)
    span = SightingSpan(EPOCH + 0.4321, EPOCH + 1)
    rejected_id, _ = add_matches(store, "g", [("a", "gate", span)] * 2, b"a-picture")
    client.reject_review("g", rejected_id, "a-note")
    assert is_stored(b"a-picture") and is_stored(b"a-note")
    advance_clock(101)
    assert client.list_reviews("g") == []
    wait_until(lambda: not is_stored(b"a-picture") and not is_stored(b"a-note"))
    assert [sighting.rejected for sighting in client.list_sightings("g")] == [False, True]

    client.update_gallery("g", review_seconds=5000)
    (review_id,) = add_matches(store, "g", [("a", "door", None)], b"b-picture")
    assert is_stored(b"0.4321")
    client.update_gallery("g", sighting_seconds=0)
    assert client.list_sightings("g") == []
    wait_until(lambda: not is_stored(b"0.4321"))
    client.update_gallery("g", sighting_seconds=1000)
    assert client.list_sightings("g") == []
    assert client.get_review("g", review_id).picture == b"b-picture"
    wait_until(lambda: client.query_audit(gallery="g", subject_id="a", action="ExpireSightings"))


@pytest.mark.parametrize("encrypted", [False, True])
def test_erasure_leaves_no_byte_of_sightings(pipeline, tmp_path, encrypted, monkeypatch):
    monkeypatch.setattr(operations, "_MATCH_BATCH_SIZE", 400)
    (tmp_path / "key").write_text(os.urandom(32).hex())
    options = {"encryption_key": tmp_path / "key"} if encrypted else {}
    starts = (EPOCH + np.random.default_rng(0).uniform(0, 1e6, 1500)).tolist()
    matches = [
        (f"person-{index % 3}", f"seen-by-{index % 3}", SightingSpan(start, start))
        for index, start in enumerate(starts)
    ]

    def count_fragments(content, person):
        times = starts[person::3][::10]
        fragments = [f"person-{person}".encode(), f"seen-by-{person}".encode()]
        fragments += [*(repr(start).encode() for start in times)]
        fragments += [struct.pack(">d", start) for start in times]
        return sum(fragment in content for fragment in fragments)

    with run_server(pipeline, tmp_path / "data", **options) as server:
        server.client.create_gallery("g", sighting_seconds=60)
        add_matches(server.service.store, "g", matches)
        assert len(server.client.list_sightings("g", camera="seen-by-1")) == 500
        assert count_fragments(read_all_files(tmp_path / "data"), 1) == (0 if encrypted else 52)
        server.client.delete_subject("g", "person-1")
        assert count_fragments(read_all_files(tmp_path / "data"), 1) == 0
        assert len(server.client.list_sightings("g")) == 1000
        create_backup(server.settings, tmp_path / "backup")
        assert b"seen-by" not in (tmp_path / "backup").read_bytes()
        server.client.delete_gallery("g")
        assert count_fragments(read_all_files(tmp_path / "data"), 0) == 0


def test_database_size_levels_off_under_expiring_reviews(tmp_path, advance_clock, monkeypatch):
    monkeypatch.setattr(clock, "JUMP_CONFIRMATION_SECONDS", 0)
    rng, sizes = np.random.default_rng(0), []
    with closing(Store(Settings(data=tmp_path), serving=True)) as store:
        with store.database.begin_write() as connection:
            gallery = galleries.create_gallery(connection, "g")
            galleries.update_gallery(connection, gallery, {"review_seconds": 250})
        for _ in range(30):
            for _ in range(5):
                picture = rng.bytes(rng.integers(8000, 16_000))
                add_matches(store, "g", [("a", "gate", None)] * 4, picture)
            advance_clock(100)
            ExpiryTasks(store, None).erase_expired_reviews()
            store.run_maintenance()
            store.truncate_wal()
            sizes.append((tmp_path / "standoff.db").stat().st_size)
        create_backup(Settings(data=tmp_path), tmp_path / "backup")
    # Without reuse, each round would add 240 kB.
    assert sizes[-1] - sizes[9] < 2 * 240_000 and sizes[-1] < 8 * 240_000
    assert (tmp_path / "backup").stat().st_size < 300_000


def test_running_server_reclaims_space_of_erased_subjects(pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "_RECLAIM_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(vault, "_MIN_ONLINE_ERASED_BYTES", 1_000_000)
    with run_server(pipeline, tmp_path) as server:
        client, path = server.client, tmp_path / "standoff.db"
        client.create_gallery("kept", review_seconds=60)
        (review_id,) = add_matches(server.service.store, "kept", [("a", "gate", None)])
        client.create_gallery("visitors")
        client.import_templates("visitors", ["visitor"] * 6000, make_unit_vectors(6000))
        client.delete_gallery("visitors")
        wait_until(lambda: path.stat().st_size < 1_000_000)
        assert client.get_review("kept", review_id).picture == b"picture"


def test_command_exports_csv_in_which_text_stays_text(server, gallery, run_cli):
    assert "retains no sightings" in run_cli("sightings", "--gallery", gallery)[2]
    assert run_cli("galleries", "update", gallery, "--sighting-seconds", 60)[0] == 0
    texts = {
        '=HYPERLINK("x")': '\'=HYPERLINK("x")',
        " @SUM(1)": "' @SUM(1)",
        "-1+2": "'-1+2",
        "a;+1": "a;'+1",
        'Zoë, "Z"-1': 'Zoë, "Z"-1',
    }
    matches = [
        (text, text, SightingSpan(EPOCH + index, EPOCH + 9.5)) for index, text in enumerate(texts)
    ]
    add_matches(server.service.store, gallery, matches)
    status, output, _ = run_cli("sightings", "--gallery", gallery, "--csv")
    header, *rows = csv.reader(io.StringIO(output.encode().decode("utf-8-sig")))
    assert status == 0 and header[:4] == ["subject_id", "camera", "start", "end"]
    assert [row[:2] for row in rows] == [[text, text] for text in texts.values()]
    assert rows[0][2:4] == ["2023-11-14T22:13:20.000+00:00", "2023-11-14T22:13:29.500+00:00"]
    filters = "--gallery", gallery, "--since", "2023-11-14T22:13:23Z"
    assert len(json.loads(run_cli("sightings", *filters, "--json")[1])) == 2
    assert "Zoë" not in (table := run_cli("sightings", *filters, "--camera", "a;+1")[1])
    assert "a;+1" in table
    assert run_cli("sightings", "--gallery", "absent", "--csv")[:2] == (1, "")


def test_review_queue_covers_every_gallery_of_key(empty_server):
    client, store, match_ids = empty_server.client, empty_server.service.store, {}
    for name in ("a", "b", "other"):
        client.create_gallery(name, review_seconds=60)
    for name in ("a", "b", "other") * 4:
        match_ids |= dict.fromkeys(add_matches(store, name, [("p", "gate", None)] * 3), name)
    expected = [(match_id, name) for match_id, name in match_ids.items() if name != "other"]
    secret = client.create_key("guard", ["review"], galleries=["a", "b"])
    with empty_server.connect(secret) as guard:
        queue = guard.list_reviews("", state="waiting", oldest_first=True, page_size=5)
        assert [(review.id, review.gallery) for review in queue] == expected
        assert guard.list_reviews("", page_size=7) == queue[::-1]
        cameras = guard.summarize_reviews("").cameras
        assert [(counts.gallery, counts.waiting) for counts in cameras] == [("a", 12), ("b", 12)]
        with assert_raises_reason(PermissionDeniedError):
            guard.list_sightings("other")
    assert client.summarize_reviews("").waiting == 36
    assert client.query_audit(gallery="b", subject_id="p", action="ListReviews")


def test_camera_state_survives_restart_until_removed(
    pipeline, tmp_path, create_database, advance_clock, run_cli
):
    database, frame_time = create_database(), round(time.time())

    def get_states(client):
        return [
            (camera.gallery, camera.camera, camera.state, camera.last_frame_at)
            for camera in client.status().cameras
        ]

    with run_server(pipeline, tmp_path / "data", **database) as server:
        for name in "ab":
            server.client.create_gallery(name)
        record_camera_state(server.service.store, ["a", "b"], "gate", "up", "", frame_time)
        record_camera_state(server.service.store, ["a"], "gate", "dark", "covered", None)
        record_camera_state(server.service.store, ["a", "absent"], "door", "down", "refused", None)
        assert [state for _, _, state, _ in get_states(server.client)] == ["down", "dark", "up"]
    advance_clock(31)
    with run_server(pipeline, tmp_path / "data", **database) as server:
        client, last_frame_at = server.client, to_datetime(frame_time)
        assert get_states(client) == [
            ("a", "door", "down", None),
            ("a", "gate", "down", last_frame_at),
            ("b", "gate", "down", last_frame_at),
        ]
        with server.connect(client.create_key("b", ["match"], galleries=["b"])) as limited:
            assert len(get_states(limited)) == 1
            with assert_raises_reason(PermissionDeniedError):
                limited.remove_camera("b", "gate")
        status, output, _ = run_cli("cameras", "--remove", "gate", "--server", server.address)
        assert status == 0 and "refused" in output and "gate" not in output
        with assert_raises_reason(NotFoundError, "CAMERA_NOT_FOUND"):
            client.remove_camera("a", "gate")
        client.delete_gallery("a")
        client.create_gallery("a")
        assert get_states(client) == []
