"""Match decisions and fusion, on templates with known cosines."""

import numpy as np
import pytest

from standoff_models.calibration.centroids import CohortCentroids
from standoff_models.calibration.estimator import FalseMatchEstimator
from standoff_models.encoding.probes import EncodedFrame, Probe
from standoff_models.encoding.quality import QualityScores
from standoff_models.matching.decisions import decide_match
from standoff_models.matching.galleries import InMemoryGallery
from standoff_models.matching.scores import ModalityScores
from standoff_models.matching.searches import MatchDecision, SearchParameters
from standoff_models.modalities import Modality
from standoff_models.packs.calibration import Calibration, CalibrationBasis, ScoreTail

AXES = np.eye(64, dtype=np.float32)
# At any gallery size, a normalized score of 0.1 has an FPIR of 0.1, and 0.3 has an FPIR of 0.001.
QUANTILES = {"leads": (np.arange(13) / 40).tolist(), "lead_per_decade": 0.1}
CALIBRATION = Calibration(
    source="",
    basis=CalibrationBasis(rule="", ranking="", models={}),
    least_quality=0.2,
    tails=[ScoreTail(subjects=size, **QUANTILES) for size in (1, 16)],
)
LARGE_GALLERY_CALIBRATION = Calibration(**dict(CALIBRATION) | {"tails": CALIBRATION.tails[1:]})
ESTIMATOR = FalseMatchEstimator(CALIBRATION, None)
NON_MATED_COSINES = [0.0] * 19


def make_scores(
    cosines, estimator=ESTIMATOR, modality=Modality.FACE, quality=0.9, d_prime=5, embedding_norm=12
):
    """Score a gallery in which subject i has `cosines[i]` to the probe, and is else orthogonal."""
    cosines = np.array(cosines, np.float32)[:, None]
    templates = cosines * AXES[0] + np.sqrt(1 - cosines**2) * AXES[1 : len(cosines) + 1]
    gallery = InMemoryGallery(templates, np.arange(len(templates)), [])
    frame = EncodedFrame(
        np.empty(0), AXES[0], np.zeros(4), QualityScores(quality, 90, 1, 0, 0, None)
    )
    frame.embedding_norm = embedding_norm
    (hits,) = gallery.search(AXES[:1], 50)
    probe = Probe.from_frames(modality, [frame])
    return ModalityScores(probe, gallery, hits, hits.scores, AXES[0], False, estimator, d_prime, 50)


def make_body_scores(cosines, **options):
    return make_scores(cosines, modality=Modality.BODY, d_prime=3, **options)


def get_result(*modality_scores, **parameters):
    return decide_match(modality_scores, SearchParameters(**parameters))


def get_probability(*modality_scores, **parameters):
    return get_result(*modality_scores, **parameters).candidates[0].false_match_probability


def test_target_fpir_separates_match_from_unknown():
    scores = make_scores([0.25])
    assert get_probability(scores) == pytest.approx(10**-2.5, rel=1e-3)
    assert get_result(scores, target_fpir=0.004).match.subject == 0
    assert get_result(scores, target_fpir=0.003).decision is MatchDecision.UNKNOWN


def test_high_cohort_mean_prevents_a_match():
    assert get_result(make_scores([0.5, *NON_MATED_COSINES])).match
    assert not get_result(make_scores([0.5, *[0.3] * 19]), target_fpir=0.005).match


def test_cohort_bias_raises_false_match_probability():
    def estimate_with_centroid(centroid):
        estimator = FalseMatchEstimator(CALIBRATION, CohortCentroids(centroid[None], 12))
        return get_probability(make_scores([0.5], estimator))

    orthogonal = estimate_with_centroid(AXES[40] / 2)
    assert orthogonal == pytest.approx(get_probability(make_scores([0.5])))
    assert estimate_with_centroid(AXES[0] / 2) > 1000 * orthogonal


def test_low_embedding_norm_raises_false_match_probability():
    estimator = FalseMatchEstimator(CALIBRATION, CohortCentroids(AXES[40:41], 12))
    low, reference, high = (
        get_probability(make_scores([0.3], estimator, embedding_norm=norm)) for norm in (6, 12, 14)
    )
    assert low == pytest.approx(10**1.5 * reference, rel=0.01)
    assert reference == high


def test_person_enrolled_under_two_ids_matches():
    result = get_result(make_scores([0.6, 0.6, *NON_MATED_COSINES]))
    assert result.match
    assert result.candidates[1].false_match_probability == pytest.approx(
        result.match.false_match_probability
    )


def test_probability_scales_with_subject_count_and_fpir_divisor():
    baseline = get_probability(make_scores([0.3]))
    assert get_probability(make_scores([0.3, 0, 0])) == pytest.approx(3 * baseline, rel=0.01)
    assert get_probability(make_scores([0.3]), fpir_divisor=6) == pytest.approx(
        6 * baseline, rel=0.01
    )


@pytest.mark.parametrize(
    ("options", "target_fpir", "expected_reason"),
    [
        ({"estimator": None}, 0.01, "no calibration"),
        ({"quality": 0.1}, 0.01, "lower quality"),
        (
            {"estimator": FalseMatchEstimator(LARGE_GALLERY_CALIBRATION, None)},
            0.01,
            "16 or more subjects",
        ),
        ({}, 1e-9, "reaches a rate of 1.0e-08"),
    ],
)
def test_search_outside_the_calibration_is_undecided(options, target_fpir, expected_reason):
    result = get_result(make_scores([0.99], **options), target_fpir=target_fpir)
    assert (result.decision, result.match) == (MatchDecision.UNDECIDED, None)
    assert expected_reason in result.reason


def test_empty_gallery_gives_unknown():
    result = get_result(make_scores([]))
    assert (result.decision, result.candidates) == (MatchDecision.UNKNOWN, [])


def test_body_cannot_match_when_the_face_has_high_d_prime():
    face, body = make_scores([0.1, *NON_MATED_COSINES]), make_body_scores([0.9, *NON_MATED_COSINES])
    result = get_result(face, body, target_fpir=0.01)
    assert (result.decision, result.candidates[0].subject) == (MatchDecision.UNKNOWN, 0)


def test_body_matches_on_its_fpir_share_when_the_face_has_low_d_prime():
    face = make_scores([0.05, *NON_MATED_COSINES], d_prime=0)
    body = make_body_scores([*NON_MATED_COSINES, 0.35])
    match = get_result(face, body, target_fpir=0.01).match
    assert (match.subject, match.modality) == (19, Modality.BODY)
    assert match.false_match_probability == pytest.approx(get_probability(body) / 0.9, rel=0.01)
    assert match.modality_scores == {Modality.FACE: 0, Modality.BODY: pytest.approx(0.35)}


def test_conflicting_body_does_not_override_a_face_match():
    face, body = make_scores([0.6, *NON_MATED_COSINES]), make_body_scores([*NON_MATED_COSINES, 0.9])
    match = get_result(face, body).match
    assert (match.subject, match.modality) == (0, Modality.FACE)


def test_uncalibrated_body_gets_no_fpir_share():
    face = make_scores([0.4, *NON_MATED_COSINES], d_prime=1)
    body = make_body_scores([0.9, *NON_MATED_COSINES], estimator=None)
    assert get_probability(face, body) == get_probability(face)
