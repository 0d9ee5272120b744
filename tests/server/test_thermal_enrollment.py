"""Enrollment and search of thermal photos, on simulated infrared."""

import numpy as np
import pytest

from standoff import NotFoundError
from standoff_models.detection.people import Crop, InputImage
from standoff_models.matching.decisions import merge_results
from standoff_models.matching.searches import MatchDecision, ScoredCandidate, SearchResult
from standoff_models.modalities import Modality
from standoff_models.packs.registry import ModelRegistry
from standoff_models.pipeline import Pipeline
from standoff_models.simulation import emission
from standoff_models.simulation.canvas import Portrait
from tests.support import (
    MODELS_DIRECTORY,
    SUBJECT_IDS,
    assert_raises_reason,
    encode_image,
    load_photo,
    run_server,
)

THERMAL_IDS, VISIBLE_ID = SUBJECT_IDS[:3], SUBJECT_IDS[3]


def simulate_thermal(pipeline, subject_id, frame_index=0):
    """Simulate a thermal image of the subject; `frame_index` changes only the sensor noise."""
    face = pipeline.modalities[Modality.FACE].locate_primary(InputImage(load_photo(subject_id)))
    portrait, rng = Portrait.from_image(face.image, face.landmarks), np.random.default_rng(0)
    temperatures = emission.render_thermal_image(
        portrait, np.random.default_rng(SUBJECT_IDS.index(subject_id))
    )
    return temperatures + np.roll(rng.normal(0, 0.1, temperatures.shape), frame_index, 0).astype(
        np.float32
    )


def enroll_thermal_subjects(client, gallery, pipeline):
    for subject_id in THERMAL_IDS:
        client.enroll(
            gallery, subject_id, [simulate_thermal(pipeline, subject_id)], modality="thermal"
        )


def test_thermal_probe_searches_thermal_and_visible_templates(client, gallery, pipeline):
    enroll_thermal_subjects(client, gallery, pipeline)
    client.enroll(gallery, VISIBLE_ID, load_photo(VISIBLE_ID))
    probe = simulate_thermal(pipeline, THERMAL_IDS[1], 1)
    result = client.identify(gallery, probe, modality="thermal")
    (batch_result,) = client.identify_many(gallery, [probe], modality="thermal")
    for identification in (result, batch_result):
        ranking = [
            (candidate.subject_id, candidate.evidence) for candidate in identification.candidates
        ]
        assert ranking[:2] == [(THERMAL_IDS[1], "thermal_to_thermal"), (VISIBLE_ID, "thermal")]
        assert identification.decision == "undecided"
    visible_result = client.identify(gallery, load_photo(THERMAL_IDS[1]))
    assert [candidate.subject_id for candidate in visible_result.candidates] == [VISIBLE_ID]


def test_verify_uses_thermal_templates_of_subject(client, gallery, pipeline):
    enroll_thermal_subjects(client, gallery, pipeline)
    mated, non_mated = (
        client.verify(
            simulate_thermal(pipeline, THERMAL_IDS[0], 1),
            gallery=gallery,
            subject_id=subject_id,
            modality="thermal",
        )
        for subject_id in THERMAL_IDS[:2]
    )
    assert mated.score > non_mated.score + 0.1
    with assert_raises_reason(NotFoundError, "NO_TEMPLATE", "only thermal"):
        client.identify(gallery, load_photo(THERMAL_IDS[0]))


def test_stored_thermal_crop_reproduces_template(pipeline):
    enrolled = pipeline.encode_enrollment_photo(
        Modality.THERMAL, InputImage(simulate_thermal(pipeline, THERMAL_IDS[0]))
    )
    ((space, template),) = enrolled.templates.items()
    assert space != pipeline.registry.get_search_space(Modality.FACE)
    reencoded = pipeline.encode_stored_crop(Modality.THERMAL, space, Crop.from_bytes(enrolled.crop))
    assert reencoded @ template > 0.9


def test_site_calibration_enables_thermal_match_decisions(run_cli, pipeline, tmp_path):
    for subject_id in SUBJECT_IDS[4:]:
        (directory := tmp_path / "people" / subject_id).mkdir(parents=True)
        for frame_index in range(6):
            (directory / f"{frame_index}.tiff").write_bytes(
                encode_image(simulate_thermal(pipeline, subject_id, frame_index), ".tiff")
            )
    flags = ("--modality", "thermal_to_thermal", "--out", "site")
    status, _, stderr = run_cli("calibrate", "people", *flags)
    assert status == 0, stderr
    site_pipeline = Pipeline(ModelRegistry([tmp_path / "site"], MODELS_DIRECTORY), pipeline.runtime)
    with run_server(site_pipeline, tmp_path / "data") as server:
        server.client.create_gallery("g")
        enroll_thermal_subjects(server.client, "g", pipeline)
        mated, non_mated = (
            server.client.identify(
                "g", simulate_thermal(pipeline, subject_id, 1), modality="thermal", fpir=0.05
            )
            for subject_id in (THERMAL_IDS[2], VISIBLE_ID)
        )
    assert mated.match.subject_id == THERMAL_IDS[2]
    assert non_mated.decision == "unknown"


@pytest.mark.parametrize(
    ("thermal", "visible", "decision", "rank1_subject"),
    [
        ("undecided", "match", "match", 2),
        ("match", "match", "match", 1),
        ("unknown", "undecided", "undecided", 1),
        ("unknown", "unknown", "unknown", 1),
    ],
)
def test_thermal_fusion_takes_rank1_from_matching_search(thermal, visible, decision, rank1_subject):
    def make_result(decision_name, *subjects):
        candidates = [
            ScoredCandidate(subject, subject, 0.5, 0.5, None, False, Modality.THERMAL, {})
            for subject in subjects
        ]
        return SearchResult(MatchDecision(decision_name), "", candidates)

    fused = merge_results([make_result(thermal, 1, 2), make_result(visible, 2, 1)], 5)
    assert fused.decision == decision
    assert [candidate.subject for candidate in fused.candidates] == [
        rank1_subject,
        3 - rank1_subject,
    ]
