"""The server's side of watching: sparse frames, views, galleries, deltas and records."""

import queue
from datetime import UTC, datetime, timedelta

import cv2
import grpc
import numpy as np
import pytest

from benchmarks.tracking import NearestTemplateGalleries, run_tracker
from standoff.inputs import build_image_message
from standoff.v1 import standoff_pb2 as pb
from standoff.v1 import watch_pb2
from standoff_models.modalities import Modality
from standoff_models.tracking.clock import FrameClock
from standoff_models.tracking.geometry import ViewSettings
from tests.cameras.scenes import make_empty_frames, make_scene, make_walking_frames
from tests.cameras.watch_rpc import (
    build_requests,
    call_watch,
    iter_responses,
    list_sightings,
    list_subject_ids,
    list_warning_reasons,
)
from tests.support import ENROLLED, NON_MATED, load_photo

SUBJECT_A, SUBJECT_B = ENROLLED[:2]
NON_MATED_ID = NON_MATED[0]


def _get_center(box):
    return box.x + box.width / 2, box.y + box.height / 2


@pytest.mark.parametrize("interval", [1, 2.5, 600])
def test_sparse_frames_report_each_face_seen_once(server, interval):
    subject_ids = [SUBJECT_A, NON_MATED_ID, SUBJECT_B]
    frames = [make_scene((subject_id, 150)) for subject_id in subject_ids]
    responses = call_watch(server, build_requests(frames, interval))
    assert list_subject_ids(responses) == [SUBJECT_A, "", SUBJECT_B]


def test_sparse_frames_of_one_pass_are_one_sighting(server):
    requests = build_requests(make_walking_frames(SUBJECT_A, 3), interval=3)
    (sighting,) = list_sightings(call_watch(server, requests))
    assert (sighting.match.subject_id, sighting.start, sighting.end) == (SUBJECT_A, 0, 6)


def test_face_in_one_frame_of_dense_video_is_reported_only_if_matched(server):
    empty = make_empty_frames(3)
    flash = make_scene((SUBJECT_A, 0), (NON_MATED_ID, 300))
    responses = call_watch(server, build_requests([*empty, flash, *empty]))
    assert list_subject_ids(responses) == [SUBJECT_A]


def test_clock_tells_dropped_frames_from_a_discontinuity():
    for follows_drop in (False, True):
        clock = FrameClock()
        assert [clock.time_frame(time).is_sparse for time in (0, 0.1, 0.2)] == [False] * 3
        timing = clock.time_frame(5, follows_drop=follows_drop)
        assert (timing.is_continuous, timing.is_sparse, timing.is_overloaded) == (follows_drop,) * 3


def test_overload_postpones_tracked_faces_but_not_new_ones(pipeline, monkeypatch):
    def make_crowd(subject_ids, seed):
        crowd = np.hstack([cv2.resize(load_photo(name), (90, 90)) for name in subject_ids])
        noise = np.random.default_rng(seed).normal(0, 6, (*crowd.shape[:2], 1))
        return np.clip(crowd + noise, 0, 255).astype(np.uint8)

    models, batch_sizes = pipeline.modalities[Modality.FACE], []
    encode_chips = models.encode_chips
    monkeypatch.setattr(
        models, "encode_chips", lambda chips: batch_sizes.append(len(chips)) or encode_chips(chips)
    )
    crowds = [ENROLLED[:6], ENROLLED[:6], [*ENROLLED[:3], *NON_MATED[:3]]]
    frames = [make_crowd(subject_ids, seed) for seed, subject_ids in enumerate(crowds)]
    run = run_tracker(pipeline, frames, ViewSettings(), interval=3, is_overloaded=True)
    assert batch_sizes == [6, 2, 3 + 2]
    assert len(run.sightings) == 9


def test_sparse_sighting_spends_at_most_its_target_fpir(pipeline):
    galleries, frames = NearestTemplateGalleries(), make_walking_frames(NON_MATED_ID, 5)
    run = run_tracker(pipeline, frames, ViewSettings(), galleries, interval=2.5)
    assert len(run.sightings) == 1
    assert 0.8 < sum(galleries.fpir_fractions) <= 1


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
def test_rotated_camera_is_found_and_boxes_stay_in_its_frames(server, quarter_turns):
    scenes = [*make_empty_frames(2), *[make_scene((SUBJECT_A, 10))] * 3]
    responses = call_watch(server, build_requests(np.rot90(s, quarter_turns) for s in scenes))
    (sighting,) = list_sightings(responses)
    assert (sighting.match.subject_id, responses[-2].rotation) == (SUBJECT_A, 90 * quarter_turns)
    assert list_warning_reasons(responses) == ["ROTATED"]
    expected_center = {1: (120, 380), 2: (380, 120), 3: (120, 100)}[quarter_turns]
    assert _get_center(sighting.box) == pytest.approx(expected_center, abs=20)


def test_upright_setting_disables_the_orientation_search(server):
    requests = build_requests([np.rot90(make_scene((SUBJECT_A, 10)))] * 2)
    assert not any(response.rotation for response in call_watch(server, requests, upright=True))


def test_person_lying_down_does_not_hide_upright_people(server):
    frames = [make_scene()] * 2 + [make_scene((SUBJECT_B, 280 - 4 * step)) for step in range(8)]
    for frame in frames:
        frame[30:210, :180] = np.rot90(load_photo(SUBJECT_A))
    assert SUBJECT_B in list_subject_ids(call_watch(server, build_requests(frames, 0.2)))


def _make_wall_frames(*passes):
    """Return frames with a photo of SUBJECT_A on the left, and SUBJECT_A at each x in `passes`."""
    return [
        make_scene((SUBJECT_A, 0), *([] if left is None else [(SUBJECT_A, left)]))
        for lefts in passes
        for left in lefts
    ]


def test_photo_on_wall_does_not_absorb_passes_and_can_be_excluded(server):
    absence, walk = [None] * 12, range(180, 300, 30)
    requests = build_requests(_make_wall_frames(absence, walk, absence, walk), 0.2)
    spans = [(item.start, item.end) for item in list_sightings(call_watch(server, requests))]
    assert spans == pytest.approx(np.array([(0, 6.2), (2.4, 3), (5.6, 6.2)]))
    responses = call_watch(server, requests, exclusions=[pb.Box(width=180, height=240)])
    assert [item.start for item in list_sightings(responses)] == pytest.approx([2.4, 5.6])


def test_pass_that_begins_with_the_photo_ends_when_the_person_leaves(server):
    frames = _make_wall_frames([180] * 3, range(180, 300, 20), [None] * 14)
    sightings = list_sightings(call_watch(server, build_requests(frames, 0.2)))
    assert sorted(item.end for item in sightings) == pytest.approx([1.6, 4.4])


def test_mirror_image_is_part_of_the_same_sighting(server):
    halves = [make_scene((SUBJECT_A, left))[:, :240] for left in range(0, 60, 10)]
    responses = call_watch(server, build_requests(np.hstack([h, h[:, ::-1]]) for h in halves))
    assert list_subject_ids(responses) == [SUBJECT_A]
    assert len(list_sightings(responses, final=False)) == 1


def test_subject_enrolled_while_in_view_is_announced_before_leaving(server, client, gallery):
    client.enroll(gallery, SUBJECT_B, load_photo(SUBJECT_B))
    requests, pending = build_requests([make_scene((SUBJECT_A, 150))] * 8, 0.25), queue.Queue()
    responses = iter_responses(server, iter(pending.get, None), gallery)
    announced = []
    for index, request in enumerate(requests):
        if index == 3:
            client.enroll(gallery, SUBJECT_A, load_photo(SUBJECT_A, 1))
        pending.put(request)
        announced += [(item.match.subject_id, index > 2) for item in next(responses).sightings]
    pending.put(None)
    assert announced == [(SUBJECT_A, True)]
    assert list_subject_ids(responses) == [SUBJECT_A]


@pytest.mark.parametrize(("min_face", "is_too_small"), [(60, False), (120, True), (400, True)])
def test_small_faces_are_counted_and_reported(server, min_face, is_too_small):
    requests = build_requests(make_walking_frames(SUBJECT_A, 3))
    responses = call_watch(server, requests, min_face=min_face)
    assert sum(response.small_faces for response in responses) == 3 * is_too_small
    assert list_warning_reasons(responses) == ["FACES_TOO_SMALL"] * is_too_small


def test_region_is_scaled_when_the_resolution_falls(server):
    large = cv2.resize(make_scene(), None, fx=2, fy=2)
    small = [make_scene((SUBJECT_A, 0), (SUBJECT_B, 300))] * 2
    region = pb.Box(x=500, width=460, height=480)
    responses = call_watch(server, build_requests([large, *small]), region=region)
    assert list_subject_ids(responses) == [SUBJECT_B]
    reference = {"reference_width": 960, "reference_height": 480}
    responses = call_watch(server, build_requests(small), region=region, **reference)
    assert list_subject_ids(responses) == [SUBJECT_B]


def test_first_response_warns_of_a_gallery_that_cannot_match(server, gallery):
    requests = build_requests(make_empty_frames(1))
    (warning,) = call_watch(server, requests, additional_galleries=[gallery])[0].warnings
    assert (warning.reason, warning.gallery) == ("CANNOT_MATCH", gallery)


def test_each_gallery_has_its_own_rate_audit_entry_and_review(server, client, gallery):
    client.update_gallery(gallery, default_fpir=0.01, review_seconds=3600)
    for subject_id in (SUBJECT_A, NON_MATED_ID):
        client.enroll(gallery, f"banned-{subject_id}", load_photo(subject_id))
    frames = [make_scene((name, 150)) for name in (SUBJECT_A, SUBJECT_B, NON_MATED_ID)]
    requests = build_requests(frame for frame in frames for _ in range(3))
    responses = call_watch(server, requests, additional_galleries=[gallery], camera="two lists")
    sightings = list_sightings(responses)
    assert [
        [(match.gallery, match.candidate.subject_id, match.fpir) for match in sighting.matches]
        for sighting in sightings
    ] == [
        [("staff", SUBJECT_A, 0.001), (gallery, f"banned-{SUBJECT_A}", 0.01)],
        [("staff", SUBJECT_B, 0.001)],
        [(gallery, f"banned-{NON_MATED_ID}", 0.01)],
    ]
    assert {match.review_id for sighting in sightings for match in sighting.matches} == {
        0,
        *(review.id for review in client.list_reviews(gallery)),
    }
    for name in ("staff", gallery):
        entries = client.query_audit(gallery=name, camera="two lists")
        assert sorted(entry.outcome for entry in entries) == ["match", "match", "unknown"]


def test_key_needs_access_to_every_gallery(server, client, gallery):
    key = client.create_key("one list", ["match"], galleries=["staff"])
    with pytest.raises(grpc.RpcError) as exc_info:
        call_watch(
            server, build_requests(make_empty_frames(1)), key=key, additional_galleries=[gallery]
        )
    assert exc_info.value.code() == grpc.StatusCode.PERMISSION_DENIED


def _build_delta(time, *patches):
    messages = [
        watch_pb2.FramePatch(x=x, y=y, image=build_image_message(image)) for x, y, image in patches
    ]
    return watch_pb2.WatchRequest(delta=watch_pb2.FrameDelta(patches=messages), time=time)


def test_delta_is_applied_to_the_previous_frame(server):
    requests = [
        _build_delta(0),
        *build_requests(make_empty_frames(1)),
        _build_delta(0.1, (200, 30, load_photo(SUBJECT_A))),
        *(_build_delta(step / 10) for step in range(2, 9)),
        _build_delta(0.9, (400, 30, load_photo(SUBJECT_B))),
        _build_delta(1),
    ]
    responses = call_watch(server, requests)
    assert [response.error_reason for response in responses if response.error_reason] == [
        "WHOLE_FRAME_REQUIRED",
        "BAD_IMAGE",
        "WHOLE_FRAME_REQUIRED",
    ]
    (sighting,) = list_sightings(responses)
    assert (sighting.match.subject_id, sighting.start, sighting.end) == (SUBJECT_A, 0.1, 0.8)
    assert _get_center(sighting.box) == pytest.approx((290, 120), abs=20)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"additional_galleries": ["staff"]}, "distinct"),
        ({"additional_galleries": list("abcdefghijklmnop")}, "number of galleries"),
        ({"exclusions": [pb.Box(width=-1)]}, "exclusion"),
        ({"exclusions": [pb.Box(width=1, height=1)] * 65}, "at most 64"),
        ({"reference_width": 640}, "reference_height"),
        ({"bodies": True, "modality": pb.MODALITY_THERMAL}, "bodies requires"),
        ({"recorded_at": {"seconds": 1}}, "only to a recording"),
    ],
)
def test_invalid_settings_are_rejected(server, settings, message):
    with pytest.raises(grpc.RpcError, match=message) as exc_info:
        call_watch(server, build_requests(make_empty_frames(1)), **settings)
    assert exc_info.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_record_has_each_match_from_its_start_to_its_end(server, client, gallery):
    client.update_gallery(gallery, sighting_seconds=3600)
    client.enroll(gallery, SUBJECT_A, load_photo(SUBJECT_A))
    frames = [make_scene(), *[make_scene((SUBJECT_A, 0), (NON_MATED_ID, 300))] * 5]
    recorded_at = datetime(2020, 1, 1, tzinfo=UTC)
    call_watch(
        server, build_requests(frames, 0.25), gallery, recording=True, recorded_at=recorded_at
    )
    (recorded,) = client.list_sightings(gallery)
    assert (recorded.recording, recorded.start_offset, recorded.end_offset) == (True, 0.25, 1.25)
    assert recorded.start == recorded_at + timedelta(seconds=0.25)
    before = datetime.now(UTC)
    call_watch(server, build_requests(frames, 0.25), gallery, camera="live")
    (live,) = client.list_sightings(gallery, camera="live")
    assert not live.recording
    assert before <= live.start <= datetime.now(UTC)
    assert (live.end - live.start).total_seconds() == pytest.approx(1, abs=0.01)


def test_camera_state_is_stored_and_is_down_after_the_stream(server, client, gallery):
    def get_camera():
        (camera,) = (item for item in client.status().cameras if item.gallery == gallery)
        return camera.state, camera.state_detail, camera.last_frame_at is not None

    down = watch_pb2.WatchRequest(state=watch_pb2.CAMERA_STATE_DOWN, state_detail="refused")
    call_watch(server, [down], gallery, camera="yard")
    assert get_camera() == ("down", "refused", False)
    pending = queue.Queue()
    responses = iter_responses(server, iter(pending.get, None), gallery, camera="yard")
    pending.put(*build_requests(make_empty_frames(1), state=watch_pb2.CAMERA_STATE_DARK))
    next(responses)
    assert get_camera() == ("dark", "", True)
    pending.put(None)
    list(responses)
    assert get_camera() == ("down", "the watcher disconnected", True)


def test_thermal_match_reaches_the_sighting_and_the_review(server, client, gallery, shared_data):
    directory = shared_data("puj-thermal")
    client.update_gallery(gallery, review_seconds=3600)
    for subject_id in (f"S{number:02}" for number in range(1, 13)):
        paths = sorted(directory.glob(f"GalleryPristine/{subject_id}_*"))
        client.enroll(gallery, subject_id, paths[:2], modality="thermal")
    requests = build_requests([min(directory.glob("ProbePristine/S03_*"))] * 3)
    responses = call_watch(server, requests, gallery, modality=pb.MODALITY_THERMAL, fpir=0.05)
    (sighting,), (review,) = list_sightings(responses), client.list_reviews(gallery)
    assert (sighting.match.subject_id, sighting.matches[0].review_id) == ("S03", review.id)
    assert (review.subject_id, review.modality) == ("S03", "thermal")
