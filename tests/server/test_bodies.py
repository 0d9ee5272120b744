from contextlib import suppress

import cv2
import numpy as np
import pytest

from standoff import NotFoundError, TrackFrame
from standoff.cli.main import main
from standoff_models.packs.registry import ModelRegistry
from standoff_models.pipeline import Pipeline
from tests.support import (
    ENROLLED,
    MODELS_DIRECTORY,
    assert_raises_reason,
    encode_image,
    load_photo,
    make_body_image,
    run_server,
    write_pooling_pack,
)

GALLERY_IDS = ENROLLED[:8]


@pytest.fixture(scope="module")
def body_client(pipeline, tmp_path_factory):
    """Yield a client of a server with a custom body encoder, calibrated on disjoint outfits."""
    directory = tmp_path_factory.mktemp("site")
    pack = write_pooling_pack(directory / "pack", "body_encoder", 128, 64)
    for outfit in range(100, 220):
        (subject_directory := directory / "people" / str(outfit)).mkdir(parents=True)
        (subject_directory / "0.png").write_bytes(encode_image(make_body_image(outfit)))
    assert (
        main(["calibrate", str(directory / "people"), "--modality", "body", "--out", str(pack)])
        == 0
    )
    with run_server(
        Pipeline(ModelRegistry([pack], MODELS_DIRECTORY), pipeline.runtime), directory / "data"
    ) as server:
        server.client.create_gallery("g", default_fpir=0.02)
        for outfit, subject_id in enumerate(GALLERY_IDS):
            server.client.enroll("g", subject_id, load_photo(subject_id))
            server.client.enroll("g", subject_id, make_body_image(outfit), modality="body")
        yield server.client


def test_body_probe_matches_as_crop_or_box(body_client):
    assert (
        body_client.identify("g", make_body_image(3, 1), modality="body").match.subject_id
        == GALLERY_IDS[3]
    )
    frame = np.hstack([make_body_image(1, 1), make_body_image(2, 1)])
    assert (
        body_client.identify("g", frame, modality="body", box=(64, 0, 64, 128)).match.subject_id
        == GALLERY_IDS[2]
    )
    assert body_client.verify(make_body_image(3, 1), make_body_image(3), modality="body").is_match
    assert not body_client.verify(
        make_body_image(3, 1), gallery="g", subject_id=GALLERY_IDS[4], modality="body"
    ).is_match


def test_template_pooling_raises_score_and_ignores_other_outfit(body_client):
    body_client.create_gallery("pooled")
    body_client.enroll(
        "pooled", "a", [make_body_image(0, seed) for seed in range(4)], modality="body"
    )
    body_client.enroll("pooled", "b", [make_body_image(1), make_body_image(2)], modality="body")
    top_candidate = body_client.identify(
        "pooled", make_body_image(0, 9), modality="body"
    ).candidates[0]
    assert (top_candidate.subject_id, top_candidate.score > top_candidate.first_pass_score) == (
        "a",
        True,
    )
    other_candidate = body_client.identify(
        "pooled", make_body_image(2, 9), modality="body"
    ).candidates[0]
    assert (other_candidate.subject_id, other_candidate.score) == (
        "b",
        other_candidate.first_pass_score,
    )


def test_fusion_prefers_high_quality_face(body_client):
    for index, subject_id in enumerate(GALLERY_IDS):
        top_candidate = body_client.identify(
            "g", load_photo(subject_id, 1), body=make_body_image((index + 1) % 8, 1)
        ).match
        assert (top_candidate.subject_id, top_candidate.evidence) == (subject_id, "face")
        assert top_candidate.face_score > 0.5
        assert top_candidate.body_score < 0.9


def test_fusion_prefers_body_when_face_is_low_resolution(body_client):
    for index, subject_id in enumerate(GALLERY_IDS):
        tiny_face = cv2.resize(load_photo(subject_id, 1), (12, 12), interpolation=cv2.INTER_AREA)
        top_candidate = body_client.identify(
            "g", tiny_face, box=(3, 2, 6, 8), body=make_body_image(index, 1)
        ).candidates[0]
        assert (top_candidate.subject_id, top_candidate.evidence) == (subject_id, "body")


def test_fusion_falls_back_to_body_without_face(body_client):
    result = body_client.identify("g", np.zeros((64, 64), np.uint8), body=make_body_image(5, 1))
    assert (result.match.subject_id, result.match.evidence) == (GALLERY_IDS[5], "body")


def test_stream_fuses_face_and_body_of_track(body_client):
    frames = [
        TrackFrame("c", "1", make_body_image(0, 1), modality="body"),
        TrackFrame("c", "1", load_photo(GALLERY_IDS[0], 1)),
    ]
    first, second = (
        update.result.candidates[0] for update in body_client.identify_stream("g", frames)
    )
    assert (first.subject_id, second.subject_id, first.face_score) == (
        GALLERY_IDS[0],
        GALLERY_IDS[0],
        None,
    )
    assert min(second.face_score, second.body_score) > 0.5


def test_search_in_unenrolled_modality_raises_no_template(body_client):
    body_client.create_gallery("faces")
    assert body_client.identify("faces", make_body_image(0), modality="body").decision == "unknown"
    body_client.enroll("faces", "a", load_photo(GALLERY_IDS[0]))
    with assert_raises_reason(NotFoundError, "NO_TEMPLATE", "only face"):
        body_client.identify("faces", make_body_image(0), modality="body")
    assert body_client.identify(
        "faces", load_photo(GALLERY_IDS[0], 1), body=make_body_image(0)
    ).match
    frames = [
        TrackFrame("c", "1", make_body_image(0), modality="body"),
        TrackFrame("c", "1", load_photo(GALLERY_IDS[0])),
    ]
    first, second = body_client.identify_stream("faces", frames)
    assert (first.error.reason, second.result.match.subject_id) == ("NO_TEMPLATE", "a")
    body_client.create_gallery("bodies")
    body_client.enroll("bodies", "a", make_body_image(0), modality="body")
    with assert_raises_reason(NotFoundError, "NO_TEMPLATE", "only body"):
        body_client.identify("bodies", load_photo(GALLERY_IDS[0]))


def test_body_templates_expire_before_face_templates(body_client, advance_clock):
    body_client.create_gallery("brief", body_lifetime_seconds=600)
    body_client.enroll("brief", "a", load_photo(GALLERY_IDS[0]))
    body_client.enroll("brief", "a", make_body_image(0), modality="body")
    assert body_client.identify("brief", make_body_image(0), modality="body").candidates
    advance_clock(601)
    with suppress(NotFoundError):  # NO_TEMPLATE, if the expired photo is already erased.
        assert body_client.identify("brief", make_body_image(0), modality="body").candidates == []
    assert [photo.modality for photo in body_client.get_subject("brief", "a").photos] == ["face"]


def test_untrained_body_backbone_ranks_mated_subject_first(client, gallery, body_backbone):
    for outfit in range(5):
        client.enroll(gallery, str(outfit), make_body_image(outfit), modality="body")
    top_candidates = [
        client.identify(gallery, make_body_image(index, 1), modality="body").candidates[0]
        for index in range(5)
    ]
    assert [candidate.subject_id for candidate in top_candidates] == list("01234")
