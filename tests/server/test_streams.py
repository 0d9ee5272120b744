import asyncio
import contextlib

import numpy as np

from standoff import AsyncClient, NotFoundError, TrackFrame, UnauthenticatedError
from standoff.streams import BlockingStream
from standoff.v1 import standoff_pb2 as pb
from standoff_server.handlers import streams
from tests.support import (
    ADMIN_KEY,
    ENROLLED,
    assert_raises_reason,
    encode_image,
    load_degraded_photo,
    load_photo,
    wait_until,
)

SUBJECT_A, SUBJECT_B = ENROLLED[:2]


def test_stream_separates_tracks_and_continues_after_invalid_frame(server):
    pairs = zip(
        load_degraded_photo(SUBJECT_A, "track")[:3],
        load_degraded_photo(SUBJECT_B, "track"),
        strict=False,
    )
    frames = [
        TrackFrame(camera, "1", frame)
        for pair in pairs
        for camera, frame in zip("ab", pair, strict=True)
    ]
    frames += [TrackFrame("a", "1", np.zeros((64, 64), np.uint8), last=True), frames[0]]
    updates = list(server.client.identify_stream("staff", frames))
    assert [update.result and update.result.frames for update in updates] == [
        1,
        1,
        2,
        2,
        3,
        3,
        None,
        1,
    ]
    assert [update.result.candidates[0].subject_id for update in updates[4:6]] == [
        SUBJECT_A,
        SUBJECT_B,
    ]
    assert updates[6].error.reason == "NO_FACE"

    async def generate_frames():
        for frame in frames[:6]:
            yield frame

    async def collect_updates():
        async with AsyncClient(server.address, ADMIN_KEY) as client:
            return [update async for update in client.identify_stream("staff", generate_frames())]

    assert asyncio.run(collect_updates()) == updates[:6]


def test_repeated_track_decisions_share_fpir_budget(client):
    probe = load_photo(ENROLLED[-1], 1)
    single_decision_probability = (
        client.identify("staff", [probe] * 4).candidates[1].false_match_probability
    )
    *_, last_update = client.identify_stream("staff", [TrackFrame("a", "1", probe)] * 4)
    assert last_update.result.candidates[1].false_match_probability > single_decision_probability


def test_unknown_gallery_ends_stream(client):
    with assert_raises_reason(NotFoundError):
        list(client.identify_stream("nowhere", [TrackFrame("a", "1", load_photo(SUBJECT_A))]))


def test_track_cache_is_bounded_by_count_and_idle_time(monkeypatch):
    cache = streams.TrackCache()
    for index in range(streams.MAX_TRACKS + 1):
        cache.put_state(("a", str(index)), index)
    assert (cache.pop_state(("a", "0")), cache.pop_state(("a", "1"))) == (None, 1)
    monkeypatch.setattr(streams, "TRACK_IDLE_TIMEOUT_SECONDS", -1)
    assert cache.pop_state(("a", "2")) is None


def test_track_has_one_audit_entry_listing_subjects_before_response(client):
    subject_ids = {
        client.get_subject("staff", subject_id).pseudonym: subject_id for subject_id in ENROLLED
    }
    frames = [TrackFrame("one-entry", "1", load_photo(SUBJECT_A, index % 4)) for index in range(12)]
    for update in client.identify_stream("staff", frames):
        (entry,) = client.query_audit_page(camera="one-entry")[0]
        assert [subject_ids[pseudonym] for pseudonym in entry.involved["matched"]] == [SUBJECT_A]
        audited_ids = {
            subject_ids[pseudonym]
            for pseudonyms in entry.involved.values()
            for pseudonym in pseudonyms
        }
        assert update.result.match.subject_id == SUBJECT_A
        assert {candidate.subject_id for candidate in update.result.candidates} <= audited_ids


def test_later_match_in_track_is_audited_before_response(client):
    with contextlib.closing(BlockingStream(client._connection)) as stream:
        for fpir, expected_outcomes in (1e-15, ["undecided"]), (0.01, ["undecided", "match"]):
            request = pb.IdentifyStreamRequest(gallery="staff", camera="later match", track="1")
            request.frame.encoded, request.options.fpir = (
                encode_image(load_photo(SUBJECT_A, 1)),
                fpir,
            )
            stream.exchange(request)
            assert [
                entry.outcome for entry in client.query_audit_page(camera="later match")[0]
            ] == expected_outcomes


def test_idle_stream_is_closed_when_its_key_is_revoked(server):
    def count_open_streams():
        return server.service.admission.stream_count

    wait_until(lambda: count_open_streams() == 0)
    with server.connect(server.client.create_key("idle-camera", ["match"])) as camera_client:
        updates = camera_client.identify_stream(
            "staff", [TrackFrame("c", "t", load_photo(SUBJECT_A))] * 2
        )
        next(updates)
        assert count_open_streams() == 1
        server.client.revoke_key("idle-camera")
        wait_until(lambda: count_open_streams() == 0)
        with assert_raises_reason(UnauthenticatedError):
            next(updates)
