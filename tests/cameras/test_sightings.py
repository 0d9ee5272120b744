import asyncio
import itertools
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from benchmarks.tracking import NearestTemplateGalleries, run_tracker
from benchmarks.videos import write_video
from standoff import AsyncClient, InvalidArgumentError, NotFoundError, UnauthenticatedError
from standoff_models.detection.people import InputImage
from standoff_models.modalities import Modality
from standoff_models.simulation import emission
from standoff_models.simulation.canvas import Portrait
from standoff_models.tracking.change_detection import ChangeDetector
from standoff_models.tracking.geometry import ViewSettings
from tests.cameras.scenes import (
    get_final_sightings,
    get_final_subject_ids,
    get_subject_id,
    make_empty_frames,
    make_scene,
    make_standing_frames,
    make_walking_frames,
)
from tests.support import (
    ADMIN_KEY,
    ENROLLED,
    NON_MATED,
    SUBJECT_IDS,
    assert_raises_reason,
    load_photo,
    wait_until,
)

SUBJECT_A, SUBJECT_B = ENROLLED[:2]
NON_MATED_ID = NON_MATED[0]


def test_match_emits_provisional_then_final_sighting(client):
    frames = [
        *make_empty_frames(5),
        *make_walking_frames(SUBJECT_A),
        *make_empty_frames(25),
        *make_walking_frames(NON_MATED_ID),
    ]
    provisional, final, non_mated = client.watch("staff", frames, camera="gate", fpir=0.01)
    assert (provisional.final, final.final, non_mated.final) == (False, True, True)
    assert provisional.id == final.id != non_mated.id
    assert (get_subject_id(provisional), get_subject_id(final), final.camera, final.fpir) == (
        SUBJECT_A,
        SUBJECT_A,
        "gate",
        0.01,
    )
    assert provisional.end < final.end
    assert (final.start, final.end) == pytest.approx((0.5, 1.6))
    assert final.match.false_match_probability <= 0.01
    assert final.match.metadata == {"badge": SUBJECT_A.upper()}
    left = np.linspace(0, 300, 12)[round(final.box_time * 10) - 5]
    assert final.box.x + final.box.width / 2 == pytest.approx(left + 90, abs=15)
    assert (non_mated.decision, non_mated.match) == ("unknown", None)
    assert not any(f'"{subject_id}"' in non_mated.to_json() for subject_id in ENROLLED)


@pytest.mark.parametrize("frames_per_subject", [3, 8])
def test_consecutive_subjects_at_same_position_yield_separate_sightings(
    client, gallery, frames_per_subject
):
    subject_ids, enrolled = SUBJECT_IDS[:20], SUBJECT_IDS[:20:2]
    for subject_id in enrolled:
        client.enroll(gallery, subject_id, load_photo(subject_id))
    frames = (
        frame
        for subject_id in subject_ids
        for frame in make_standing_frames(subject_id, frames_per_subject)
    )
    sightings = get_final_sightings(client.watch(gallery, frames))
    assert [get_subject_id(sighting) for sighting in sightings] == [
        expected_id if expected_id in enrolled else None for expected_id in subject_ids
    ]
    assert [round(sighting.start * 10) for sighting in sightings] == [
        *range(0, 20 * frames_per_subject, frames_per_subject)
    ]


def test_crossing_subjects_keep_separate_unbroken_tracks(client):
    offsets = np.linspace(0, 300, 24).astype(int)
    frames = [make_scene((NON_MATED_ID, 300 - left), (SUBJECT_A, left)) for left in offsets]
    sightings = get_final_sightings(client.watch("staff", frames))
    assert sorted(map(str, map(get_subject_id, sightings))) == ["None", SUBJECT_A]
    assert all((sighting.start, sighting.end) == pytest.approx((0, 2.3)) for sighting in sightings)


@pytest.mark.parametrize("subject_id", [SUBJECT_A, NON_MATED_ID])
def test_sighting_survives_short_absence_and_splits_on_long_absence(client, subject_id):
    present = [make_scene((subject_id, 150))] * 7
    sightings = get_final_sightings(
        client.watch(
            "staff", [*present, *make_empty_frames(10), *present, *make_empty_frames(30), *present]
        )
    )
    assert [(sighting.start, sighting.end) for sighting in sightings] == [(0, 2.3), (5.4, 6.0)]


def test_region_and_min_face_filter_detections(client):
    frames = [make_scene((SUBJECT_A, 0), (SUBJECT_B, 300))] * 6
    assert get_final_subject_ids(client.watch("staff", frames, region=(240, 0, 240, 240))) == [
        SUBJECT_B
    ]
    assert get_final_subject_ids(client.watch("staff", frames, min_face=150)) == []


def test_watch_detects_very_small_and_very_large_faces(client):
    frame = np.full((1080, 1920, 3), 110, np.uint8)
    frame[:, :1080] = cv2.resize(load_photo(SUBJECT_A)[10:170, 10:170], (1080, 1080))
    frame[900:980, 1700:1780] = cv2.resize(
        load_photo(SUBJECT_B), (80, 80), interpolation=cv2.INTER_AREA
    )
    assert sorted(get_final_subject_ids(client.watch("staff", [frame] * 3, fpir=0.01))) == sorted(
        [SUBJECT_A, SUBJECT_B]
    )


def test_16_bit_thermal_video_yields_one_sighting_per_subject(client, pipeline, tmp_path):
    frames = []
    for seed, subject_id in enumerate((SUBJECT_A, SUBJECT_B, NON_MATED_ID)):
        face = pipeline.modalities[Modality.FACE].locate_primary(InputImage(load_photo(subject_id)))
        temperatures = emission.render_thermal_image(
            Portrait.from_image(face.image, face.landmarks), np.random.default_rng(seed)
        )
        # The range of raw counts is so narrow that truncating 16 bits to 8 would erase it.
        counts = cv2.normalize(temperatures.astype(np.float32), None, 14100, 14300, cv2.NORM_MINMAX)
        for left in range(60, 84, 3):
            frame = cv2.copyMakeBorder(counts, 24, 24, left, 128 - left, cv2.BORDER_REPLICATE)
            frames.append(frame.astype(np.uint16))
    video = write_video(
        tmp_path / "lwir.mkv", frames, codec="ffv1", pixel_formats=("gray16le",) * 2
    )
    sightings = get_final_sightings(
        client.watch("staff", video, modality="thermal", annotate=tmp_path / "a.mp4")
    )
    assert [sighting.start for sighting in sightings] == [0, 0.8, 1.6]
    assert all(
        get_subject_id(actual) in (None, expected_id)
        for actual, expected_id in zip(sightings, (SUBJECT_A, SUBJECT_B, None), strict=True)
    )


def _measure_tracking(pipeline, monkeypatch, frames):
    """Track `frames`; return detector runs, faces encoded, FPIR budget used and state size."""
    models, stats = (
        pipeline.modalities[Modality.FACE],
        SimpleNamespace(detector_runs=0, encoded_faces=0),
    )
    detect, encode = models.locator.locate_with, models.encode_chips

    def detect_and_count(*arguments):
        stats.detector_runs += 1
        return detect(*arguments)

    def encode_and_count(chips):
        stats.encoded_faces += len(chips)
        return encode(chips)

    monkeypatch.setattr(models.locator, "locate_with", detect_and_count)
    monkeypatch.setattr(models, "encode_chips", encode_and_count)
    galleries = NearestTemplateGalleries()
    run = run_tracker(pipeline, frames, ViewSettings(is_upright=True), galleries)
    stats.fpir_budget_used = sum(galleries.fpir_fractions)
    stats.state_bytes, stats.sighting_count = run.state_bytes, len(run.sightings)
    return stats


def test_static_scene_skips_redundant_encoding_and_detection(pipeline, monkeypatch):
    stats = _measure_tracking(pipeline, monkeypatch, [make_scene((NON_MATED_ID, 150))] * 100)
    assert (stats.sighting_count, stats.encoded_faces) == (1, 2)
    assert stats.detector_runs < 10


def test_sensor_flicker_rarely_triggers_detection(pipeline, monkeypatch):
    patches = np.random.default_rng(0).integers(106, 115, (30, 15, 30, 1), np.uint8)
    frames = [patch.repeat(16, 0).repeat(16, 1).repeat(3, 2) for patch in patches]
    assert _measure_tracking(pipeline, monkeypatch, frames).detector_runs <= 2


def test_intermittent_track_has_bounded_fpir_budget_and_state_size(pipeline, monkeypatch):
    visit = [*make_walking_frames(NON_MATED_ID), *make_empty_frames(8)]
    stats = _measure_tracking(pipeline, monkeypatch, visit * 12)
    assert stats.sighting_count == 1
    assert 0.5 < stats.fpir_budget_used <= 1 + 1e-9
    assert stats.encoded_faces < 50
    assert stats.state_bytes < 350_000  # A track stores eight chips of 37 kB each.


def test_tracker_releases_state_of_expired_tracks(pipeline, monkeypatch):
    frames = [
        frame for subject_id in NON_MATED[:3] for frame in make_walking_frames(subject_id, 6)
    ] + make_empty_frames(22)
    assert _measure_tracking(pipeline, monkeypatch, frames).state_bytes < 5_000


def test_sighting_is_audited_once_before_it_is_returned(client, gallery):
    client.enroll(gallery, SUBJECT_A, load_photo(SUBJECT_A))
    pseudonym = client.get_subject(gallery, SUBJECT_A).pseudonym

    def query_entries():
        audit_entries = client.query_audit(gallery=gallery, action="Watch")
        return [(entry.camera, entry.outcome, entry.involved) for entry in audit_entries]

    match_entry = ("gate", "match", {"matched": [pseudonym]})
    with client.watch(
        gallery, make_walking_frames(SUBJECT_A) + make_walking_frames(NON_MATED_ID), camera="gate"
    ) as watch:
        assert get_subject_id(next(watch)) == SUBJECT_A
        assert match_entry in query_entries()
        assert get_final_subject_ids(watch) == [SUBJECT_A, None]
    assert query_entries() == [match_entry, ("gate", "unknown", {})]


def test_matched_sighting_creates_one_review(client, gallery):
    client.update_gallery(gallery, review_seconds=3600)
    client.enroll(gallery, SUBJECT_A, load_photo(SUBJECT_A))
    assert get_final_subject_ids(
        client.watch(
            gallery,
            make_walking_frames(SUBJECT_A) + make_walking_frames(NON_MATED_ID),
            camera="gate",
        )
    ) == [
        SUBJECT_A,
        None,
    ]
    assert [(review.subject_id, review.camera) for review in client.list_reviews(gallery)] == [
        (SUBJECT_A, "gate")
    ]


def _repeat_until(done, frame):
    while not done:
        yield frame


def test_subject_erased_mid_track_is_unknown_in_final_sighting(client, gallery):
    client.enroll(gallery, SUBJECT_A, load_photo(SUBJECT_A))
    done = []
    with client.watch(gallery, _repeat_until(done, make_scene((SUBJECT_A, 150)))) as watch:
        provisional = next(watch)
        client.delete_subject(gallery, SUBJECT_A)
        done.append(True)
        (final,) = watch
    assert (get_subject_id(provisional), final.id, final.decision, final.match) == (
        SUBJECT_A,
        provisional.id,
        "unknown",
        None,
    )


def test_key_revocation_ends_watch_and_audits_open_sightings(server):
    with server.connect(server.client.create_key("revoked camera", ["match"])) as camera_client:
        watch = camera_client.watch(
            "staff", itertools.repeat(make_scene((NON_MATED_ID, 150))), camera="revoked"
        )
        wait_until(lambda: watch.cameras[0].frames > 10)
        server.client.revoke_key("revoked camera")
        assert next(watch).decision == "undecided"
        with assert_raises_reason(UnauthenticatedError):
            next(watch)
    outcomes = [entry.outcome for entry in server.client.query_audit(camera="revoked")]
    assert sorted(outcomes) == ["UNAUTHENTICATED", "undecided"]


def test_rate_limit_throttles_file_without_splitting_sighting(server):
    key = server.client.create_key("slow camera", ["match"], rate_limit=10)
    with server.connect(key) as camera_client:
        watch = camera_client.watch("staff", [make_scene((SUBJECT_A, 150))] * 18)
        assert (get_final_subject_ids(watch), watch.cameras[0].gaps) == ([SUBJECT_A], 0)


@pytest.mark.parametrize(
    ("options", "message_pattern"),
    [
        ({"fpir": 2}, "fpir"),
        ({"min_face": 2}, "min_face must be"),
        ({"min_face": float("nan")}, "min_face must be"),
        ({"region": (900, 0, 50, 50)}, "outside the frame"),
        ({"region": (0, 0, -5, 50)}, "region"),
        ({"modality": "body"}, "face or thermal"),
        ({"frame_rate": 0}, "frame_rate must be"),
        ({"camera": "x" * 500}, "camera"),
        ({"camera": ["a", "b", "c"]}, "each source"),
    ],
)
def test_watch_rejects_invalid_options(client, options, message_pattern):
    with assert_raises_reason(InvalidArgumentError, match=message_pattern):
        list(client.watch("staff", make_empty_frames(2), **options))


def test_watch_rejects_missing_gallery_without_detections(client):
    with assert_raises_reason(NotFoundError):
        list(client.watch("nowhere", make_empty_frames(2)))


def test_watch_skips_invalid_frames_and_fails_if_all_are_invalid(client):
    watch = client.watch("staff", [b"junk", *make_walking_frames(SUBJECT_A), b"junk"])
    assert (get_final_subject_ids(watch), watch.cameras[0].unusable) == ([SUBJECT_A], 2)
    with assert_raises_reason(InvalidArgumentError, "BAD_IMAGE"):
        list(client.watch("staff", [b"junk"] * 3))


@pytest.mark.parametrize(
    "timestamps", [[100, 100.1, 100.2, 7, 7.1, 7.2], [7, 7.1, 7.2, 100, 100.1, 100.2]]
)
def test_timestamp_discontinuity_ends_sighting(client, timestamps):
    sightings = get_final_sightings(
        client.watch(
            "staff", [(timestamp, make_scene((SUBJECT_A, 150))) for timestamp in timestamps]
        )
    )
    assert [(sighting.start, sighting.end) for sighting in sightings] == [(7, 7.2), (100, 100.2)]


def test_async_client_watches_multiple_sources(server):
    async def generate_frames():
        for frame in make_walking_frames(SUBJECT_A):
            yield frame

    async def collect_sightings():
        async with AsyncClient(server.address, ADMIN_KEY) as client:
            sightings = client.watch(
                "staff", [generate_frames(), make_walking_frames(SUBJECT_B)], camera=["a", "b"]
            )
            return {
                (sighting.camera, get_subject_id(sighting))
                async for sighting in sightings
                if sighting.final
            }

    assert asyncio.run(collect_sightings()) == {("a", SUBJECT_A), ("b", SUBJECT_B)}


def test_exposure_change_is_not_motion():
    gray, detector = cv2.cvtColor(make_scene((SUBJECT_A, 0)), cv2.COLOR_BGR2GRAY), ChangeDetector(8)
    detector.find_changed_windows(gray, [], update_all=False)
    darker = cv2.convertScaleAbs(gray, alpha=0.85)
    assert detector.find_changed_windows(darker, [], update_all=False) == []
    darker[96:128, 400:432] = 160
    assert detector.find_changed_windows(darker, [], update_all=False) == [(368, 64, 96, 96)]
