"""Watching whole people, on simulated scenes with a simulated person detector."""

import cv2
import numpy as np
import pytest

from benchmarks.crossings import render_people, run_crossing, simulate_detector
from benchmarks.tracking import run_tracker
from standoff import TrackFrame
from standoff.v1 import standoff_pb2 as pb
from standoff_models.detection import person_detector
from standoff_models.tracking.geometry import ViewSettings
from tests.cameras.watch_rpc import build_requests, call_watch, list_sightings, list_subject_ids
from tests.support import ENROLLED, NON_MATED, load_photo, make_body_image

SUBJECT_A, SUBJECT_B = ENROLLED[:2]


def _watch_scenes(server, scenes, gallery="staff", interval=0.25, **settings):
    with simulate_detector(scenes):
        requests = build_requests((frame for frame, _ in scenes), interval)
        return call_watch(server, requests, gallery, bodies=True, upright=True, **settings)


def _render_walk(photos, outfit=1):
    clothes = make_body_image(outfit)
    return [render_people((10 + 15 * step, clothes, photo)) for step, photo in enumerate(photos)]


@pytest.mark.parametrize("face_steps", [(16, 17), (0, 1), (0, 1, 16, 17)])
def test_face_shown_briefly_names_the_whole_pass(server, face_steps):
    photos = [load_photo(SUBJECT_A) if step in face_steps else None for step in range(18)]
    (sighting,) = list_sightings(_watch_scenes(server, _render_walk(photos)))
    assert (sighting.match.subject_id, sighting.start, sighting.end) == (SUBJECT_A, 0, 4.25)
    assert sighting.match.evidence == pb.MODALITY_FACE
    assert sighting.box.height < sighting.body_box.height / 2


def test_person_with_back_turned_is_one_undecided_sighting(server):
    scenes = [render_people((100, make_body_image(1), None))] * 40
    (sighting,) = list_sightings(_watch_scenes(server, scenes))
    assert (sighting.decision, sighting.start, sighting.end) == (pb.DECISION_UNDECIDED, 0, 9.75)
    assert "no face" in sighting.reason
    assert (
        list_sightings(_watch_scenes(server, scenes, exclusions=[pb.Box(width=200, height=224)]))
        == []
    )


def test_another_face_on_the_same_body_starts_another_sighting(server):
    photos = [load_photo(SUBJECT_A)] * 3 + [None] * 3 + [load_photo(NON_MATED[0])] * 3
    responses = _watch_scenes(server, _render_walk(photos))
    assert list_subject_ids(responses) == [SUBJECT_A, ""]
    assert list_sightings(responses)[1].start == 1.5


def test_detector_runs_only_while_the_scene_changes(pipeline, monkeypatch):
    calls = []
    monkeypatch.setattr(person_detector, "detect_bodies", lambda *_: calls.append(1) or [])
    still, moving = [render_people()[0]] * 30, [frame for frame, _ in _render_walk([None] * 20)]
    run_tracker(pipeline, moving, ViewSettings(is_upright=True))
    assert not calls
    run_tracker(pipeline, still + moving, ViewSettings(is_upright=True, tracks_bodies=True))
    assert len(calls) == 1 + 4


def test_no_name_changes_bodies_in_50_crossings(pipeline):
    # In every third crossing, both people wear the same clothes.
    results = [
        run_crossing(
            pipeline,
            load_photo(ENROLLED[seed % 20]),
            make_body_image(seed),
            make_body_image(seed if seed % 3 == 0 else 100 + seed, 1),
            seed,
        )
        for seed in range(50)
    ]
    assert results == [(1, 0)] * 50


def _enroll_outfits(client, gallery, count):
    for outfit in range(count):
        crop = render_people((0, make_body_image(outfit, 1), None))[0][12:212, :72]
        client.enroll(gallery, f"outfit-{outfit}", crop, modality="body")


@pytest.mark.usefixtures("body_backbone")
def test_body_match_is_reported_and_reviewed_as_a_body(server, client, gallery):
    client.update_gallery(gallery, review_seconds=3600)
    _enroll_outfits(client, gallery, 12)
    responses = _watch_scenes(server, _render_walk([None] * 6, outfit=3), gallery, fpir=0.3)
    (sighting,) = list_sightings(responses)
    assert (sighting.match.subject_id, sighting.match.evidence) == ("outfit-3", pb.MODALITY_BODY), (
        sighting
    )
    (review,) = client.list_reviews(gallery)
    assert (review.id, review.modality) == (sighting.matches[0].review_id, "body")
    picture = client.get_review(gallery, review.id).picture
    assert cv2.imdecode(np.frombuffer(picture, np.uint8), 1).shape[0] == pytest.approx(200, abs=10)


@pytest.mark.usefixtures("body_backbone")
def test_track_frame_fuses_the_face_on_its_body_box(client, gallery):
    _enroll_outfits(client, gallery, 2)
    client.enroll(gallery, "outfit-1", load_photo(SUBJECT_A))
    client.enroll(gallery, "outfit-0", load_photo(SUBJECT_B))
    frame, boxes = render_people(
        (10, make_body_image(1), load_photo(SUBJECT_A)),
        (150, make_body_image(5), load_photo(SUBJECT_B)),
        (290, make_body_image(0), None),
    )
    frames = [TrackFrame("gate", str(index), frame, body_box=boxes[index]) for index in (0, 2)]
    fused, body_only = (
        update.result.candidates[0] for update in client.identify_stream(gallery, frames)
    )
    assert fused.subject_id == "outfit-1"
    assert None not in (fused.face_score, fused.body_score)
    assert (body_only.subject_id, body_only.evidence) == ("outfit-0", "body")
