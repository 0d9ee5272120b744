import asyncio
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from standoff import AsyncClient, Frame, InvalidArgumentError, NoFaceError, NotFoundError
from standoff_models.detection.people import InputImage
from standoff_models.encoding import encoders
from standoff_models.imaging.images import read_image
from standoff_models.modalities import Modality
from standoff_models.packs.manifest import Preprocessing
from standoff_models.packs.registry import ModelRegistry
from standoff_models.packs.roles import Role
from standoff_models.pipeline import Pipeline
from tests.support import (
    ADMIN_KEY,
    ENROLLED,
    MODELS_DIRECTORY,
    NON_MATED,
    PHOTO_PATHS,
    assert_raises_reason,
    load_degraded_photo,
    load_photo,
    make_unit_vectors,
    run_server,
)

SUBJECT_A, SUBJECT_B = ENROLLED[:2]
BLANK = np.full((200, 200, 3), 120, np.uint8)


def test_mated_probes_match_their_subject_ids(client):
    results = [
        client.identify("staff", PHOTO_PATHS[subject_id][1], fpir=0.01) for subject_id in ENROLLED
    ]
    assert [result.candidates[0].subject_id for result in results] == ENROLLED
    assert sum(result.match is not None for result in results) >= 19
    match = results[0].match
    assert match.metadata == {"badge": SUBJECT_A.upper()}
    assert match.false_match_probability <= 0.01
    assert match.crop is None
    assert len({candidate.subject_id for candidate in results[0].candidates}) == 5


def test_non_mated_probes_are_unknown_with_candidates(client):
    results = [client.identify("staff", load_photo(subject_id)) for subject_id in NON_MATED]
    assert {result.decision for result in results} == {"unknown"}
    assert all(result.match is None and len(result.candidates) == 5 for result in results)


def test_fpir_below_calibrated_range_is_undecided(client):
    result = client.identify("staff", load_photo(SUBJECT_A), fpir=1e-15)
    assert (result.decision, result.match) == ("undecided", None)
    assert result.candidates[0].subject_id == SUBJECT_A
    assert result.candidates[0].extrapolated
    assert "reaches a rate" in result.reason


def test_fpir_defaults_to_gallery_setting(client, gallery):
    assert client.identify(gallery, load_photo(SUBJECT_A)).fpir == 0.001
    client.update_gallery(gallery, default_fpir=0.05)
    assert client.identify(gallery, load_photo(SUBJECT_A)).fpir == 0.05


def test_mated_score_under_tilt_exceeds_base_encoder_score(client, pipeline):
    exported = client.export_templates("staff")
    gains, reranked = [], []
    for seed, subject_id in enumerate(ENROLLED):
        frames = load_degraded_photo(subject_id, "tilt-heavy", seed=seed)
        result = client.identify("staff", frames, top_k=20)
        (mated,) = (
            candidate for candidate in result.candidates if candidate.subject_id == subject_id
        )
        chip = pipeline.encode_probe(Modality.FACE, map(InputImage, frames)).best_frame.chip
        (base_template,) = encoders.encode_chips(pipeline.networks, Role.FACE_ENCODER, [chip])
        gains.append(
            mated.score - exported.vectors[exported.subject_ids.index(subject_id)] @ base_template
        )
        reranked.append(result.reranked)
        assert (mated.score != mated.first_pass_score) == result.reranked
    assert np.mean(gains) > 0.03
    assert any(reranked)


def test_reranking_is_skipped_for_clean_probe_or_when_disabled(client):
    assert not client.identify("staff", load_photo(SUBJECT_A, 1)).reranked
    result = client.identify("staff", load_degraded_photo(SUBJECT_A, "tilt-heavy"), rerank=False)
    assert not result.reranked
    assert all(candidate.score == candidate.first_pass_score for candidate in result.candidates)


@pytest.mark.parametrize("rule", ["paper", "paper-blur", "paper-both"])
def test_paper_rerank_rules_reorder_only_top_five_and_are_undecided(client, rule):
    probe = load_degraded_photo(SUBJECT_A, "tilt-heavy")
    before = client.identify("staff", probe, top_k=8, rerank=False).candidates
    after = client.identify("staff", probe, top_k=8, rerank=rule)
    assert after.decision == "undecided"
    assert {candidate.subject_id for candidate in after.candidates[:5]} == {
        candidate.subject_id for candidate in before[:5]
    }
    assert [candidate.score for candidate in after.candidates[5:]] == [
        candidate.score for candidate in before[5:]
    ]
    assert all(candidate.score != candidate.first_pass_score for candidate in after.candidates[:5])


def test_crops_and_tilt_are_returned_on_request(client):
    result = client.identify(
        "staff", load_photo(SUBJECT_A, 1), include_crops=True, include_tilt=True
    )
    assert client.verify(result.match.crop, load_photo(SUBJECT_A)).score > 0.9
    assert result.tilt.shape == (28, 28, 2)


def test_track_outscores_single_frames_and_skips_faceless_frames(client):
    frames = load_degraded_photo(SUBJECT_A, "track")
    track = client.identify("staff", [BLANK, *frames])
    frame_scores = [
        client.verify(frame, gallery="staff", subject_id=SUBJECT_A).score for frame in frames
    ]
    assert (track.frames, track.candidates[0].subject_id) == (8, SUBJECT_A)
    assert track.candidates[0].score > np.mean(frame_scores) + 0.02


def test_hints_select_face(client, pipeline):
    small_face = cv2.copyMakeBorder(
        cv2.resize(load_photo(SUBJECT_B, 1), (120, 120)), 0, 60, 0, 0, 0
    )
    two_faces = np.hstack([load_photo(SUBJECT_A, 1), small_face])
    assert client.identify("staff", two_faces).match.subject_id == SUBJECT_A
    results = client.identify_all("staff", two_faces)
    assert [result.match.subject_id for result in results] == [SUBJECT_A, SUBJECT_B]
    assert results[1].box.x > 180
    assert client.identify("staff", two_faces, box=results[1].box).match.subject_id == SUBJECT_B
    face = pipeline.modalities[Modality.FACE].locator.locate_all(InputImage(two_faces))[1]
    assert (
        client.identify("staff", Frame(two_faces, landmarks=face.landmarks)).match.subject_id
        == SUBJECT_B
    )
    chip = face.extract_chip(Preprocessing())
    assert client.identify("staff", chip, aligned=True).match.subject_id == SUBJECT_B


def test_no_face_raises_unless_box_is_given(client):
    with assert_raises_reason(NoFaceError, "NO_FACE"):
        client.identify("staff", BLANK)
    assert client.identify_all("staff", BLANK) == []
    assert client.identify("staff", BLANK, box=(50, 50, 60, 80), fpir=0.5).match is None


def test_identify_handles_empty_and_small_galleries(client, gallery):
    result = client.identify(gallery, load_photo(SUBJECT_A))
    assert (result.decision, result.candidates) == ("unknown", [])
    client.enroll(gallery, SUBJECT_A, [load_photo(SUBJECT_A), load_photo(SUBJECT_A, 2)])
    client.enroll(gallery, SUBJECT_B, load_photo(SUBJECT_B))
    client.import_templates(gallery, ["imported"], make_unit_vectors(1))
    for rerank in (True, "paper"):
        for subject_id in (SUBJECT_A, SUBJECT_B):
            result = client.identify(
                gallery, load_degraded_photo(subject_id, "near"), rerank=rerank
            )
            assert result.candidates[0].subject_id == subject_id
            assert {candidate.subject_id for candidate in result.candidates} == {
                SUBJECT_A,
                SUBJECT_B,
                "imported",
            }


def test_identify_many_equals_individual_identify(client):
    probes = [load_photo(subject_id, 1) for subject_id in (*ENROLLED[:9], *NON_MATED[:2])]
    probes += [load_degraded_photo(SUBJECT_A, "track"), [load_photo(SUBJECT_B, 1)] * 9]
    unusable = [BLANK, b"not an image", [BLANK] * 8 + [b"nor this"], [BLANK] * 9]
    results = client.identify_many("staff", [unusable[0], *probes[:5], *unusable[1:], *probes[5:]])
    errors = [results.pop(index) for index in (8, 7, 6, 0)][::-1]
    assert [error.reason for error in errors] == ["NO_FACE", "BAD_IMAGE", "BAD_IMAGE", "NO_FACE"]
    for probe, batched in zip(probes, results, strict=True):
        individual = client.identify("staff", probe)
        assert (batched.decision, batched.frames) == (individual.decision, individual.frames)
        assert batched.candidates[0].subject_id == individual.candidates[0].subject_id
        assert batched.candidates[0].score == pytest.approx(
            individual.candidates[0].score, abs=1e-5
        )
    with assert_raises_reason(NotFoundError, "GALLERY_NOT_FOUND"):
        client.identify_many("nowhere", probes[:2])


def test_oversized_response_is_rejected(client, gallery, monkeypatch):
    monkeypatch.setattr("standoff_server.converters.validation.MAX_RESPONSE_BYTES", 100_000)
    client.enroll(gallery, SUBJECT_A, load_photo(SUBJECT_A), metadata={"note": "x" * 60_000})
    assert client.identify(gallery, load_photo(SUBJECT_A, 1)).match
    with assert_raises_reason(InvalidArgumentError, "ANSWER_TOO_LARGE"):
        client.identify_all(
            gallery, np.hstack([load_photo(SUBJECT_A, 1), load_photo(SUBJECT_B, 1)])
        )
    with assert_raises_reason(InvalidArgumentError, "ANSWER_TOO_LARGE"):
        client.identify_many(gallery, [load_photo(SUBJECT_A, 1), [load_photo(SUBJECT_A, 1)] * 8])


def test_verify_compares_probe_with_reference_or_subject(client):
    assert client.verify(load_photo(SUBJECT_A, 1), load_photo(SUBJECT_A)).is_match
    assert client.verify(
        load_photo(SUBJECT_A, 1), gallery="staff", subject_id=SUBJECT_A, fmr=1e-4
    ).is_match
    non_mated = client.verify(load_photo(SUBJECT_A, 1), gallery="staff", subject_id=SUBJECT_B)
    assert (non_mated.is_match, non_mated.decision, non_mated.fmr) == (False, "unknown", 0.001)
    with assert_raises_reason(NoFaceError, match="the reference"):
        client.verify(load_photo(SUBJECT_A), BLANK)
    with assert_raises_reason(InvalidArgumentError, match="either"):
        client.verify(load_photo(SUBJECT_A))


def test_unknown_gallery_or_subject_raises_not_found(client):
    with assert_raises_reason(NotFoundError, "GALLERY_NOT_FOUND"):
        client.identify("nowhere", load_photo(SUBJECT_A))
    with assert_raises_reason(NotFoundError, "SUBJECT_NOT_FOUND"):
        client.verify(load_photo(SUBJECT_A), gallery="staff", subject_id="nobody")


def test_threaded_and_async_calls_return_same_results(server):
    probes = [read_image(load_degraded_photo(subject_id, "far")[0]) for subject_id in ENROLLED[:8]]
    expected = [server.client.identify("staff", probe) for probe in probes]

    async def identify_concurrently():
        async with AsyncClient(server.address, ADMIN_KEY) as client:
            return await asyncio.gather(*(client.identify("staff", probe) for probe in probes))

    with ThreadPoolExecutor(8) as pool:
        assert (
            list(pool.map(lambda probe: server.client.identify("staff", probe), probes)) == expected
        )
    assert asyncio.run(identify_concurrently()) == expected


def test_adapter_improves_margin_without_changing_templates(pipeline, tmp_path):
    registry = ModelRegistry((), MODELS_DIRECTORY)
    del registry.entries[Role.FACE_ADAPTER]
    probes = {subject_id: load_degraded_photo(subject_id, "far") for subject_id in ENROLLED}

    def measure_margin(client):
        results = {
            subject_id: client.identify("g", probe, top_k=20)
            for subject_id, probe in probes.items()
        }
        margins = [
            np.mean(
                [
                    candidate.score
                    for candidate in result.candidates
                    if candidate.subject_id == subject_id
                ]
            )
            - np.mean(
                [
                    candidate.score
                    for candidate in result.candidates
                    if candidate.subject_id != subject_id
                ]
            )
            for subject_id, result in results.items()
        ]
        return client.export_templates("g").vectors, np.mean(margins)

    with run_server(Pipeline(registry, pipeline.runtime), tmp_path) as server:
        server.client.create_gallery("g")
        for subject_id in ENROLLED:
            server.client.enroll("g", subject_id, load_photo(subject_id))
        templates_before, margin_before = measure_margin(server.client)
    with run_server(pipeline, tmp_path) as server:
        templates_after, margin_after = measure_margin(server.client)
    assert np.array_equal(templates_after, templates_before)
    assert margin_after > margin_before


def test_review_stores_loose_crop_for_every_probe_type(client, gallery):
    client.update_gallery(gallery, review_seconds=600)
    client.enroll(gallery, SUBJECT_A, load_photo(SUBJECT_A))
    client.identify(gallery, load_photo(SUBJECT_A))
    client.identify(gallery, [load_photo(SUBJECT_A)] * 9)
    client.verify(load_photo(SUBJECT_A), gallery=gallery, subject_id=SUBJECT_A, fmr=0.01)
    reviews = [client.get_review(gallery, review.id) for review in client.list_reviews(gallery)]
    assert [read_image(review.picture).shape for review in reviews] == [(256, 256, 3)] * 3
