"""Decisions without a calibration, on synthetic templates."""

import numpy as np
import pytest

from standoff_models.arrays import l2_normalize
from standoff_models.calibration.gallery_rule import compute_rank1_p_values, fit_tail_exponent
from standoff_models.encoding.probes import EncodedFrame, Probe
from standoff_models.encoding.quality import QualityScores
from standoff_models.matching.galleries import InMemoryGallery, LeaveOneOutGallery
from standoff_models.matching.searches import MatchDecision, RateBasis, SearchParameters
from standoff_models.matching.templates import compare_template, search_templates
from standoff_models.modalities import Modality
from tests.support import make_unit_vectors

MODALITY = Modality.THERMAL_TO_THERMAL


def make_templates(identities, seed, noise=0.5):
    """Return a noisy sample of each identity, with an offset that all templates share."""
    samples = identities + noise * make_unit_vectors(len(identities), seed)
    return l2_normalize(samples + 1.5 * make_unit_vectors(1, 999))


def make_gallery(templates, photo_count=1):
    return InMemoryGallery(
        templates, np.arange(len(templates)) // photo_count, [None] * len(templates)
    )


def identify_templates(pipeline, templates, gallery, fpir=0.01, quality=0.9, **options):
    scores = QualityScores(quality, 90, 1, 0, 0, None)
    frames = (EncodedFrame(np.empty(0), template, np.zeros(4), scores) for template in templates)
    probes = [Probe.from_frames(MODALITY, [frame]) for frame in frames]
    return pipeline.identify(probes, {MODALITY: gallery}, SearchParameters(1, fpir), **options)


def compute_match_rate(results):
    return np.mean([result.match is not None for result in results])


@pytest.mark.parametrize("subject_count", [10, 64, 300])
def test_p_values_of_gaussian_scores_are_nearly_uniform(subject_count):
    scores = np.random.default_rng(0).standard_normal((10_000, subject_count))
    assert 0.006 < np.mean(compute_rank1_p_values(scores) <= 0.01) < 0.013


def test_tail_exponent_falls_for_a_heavy_tail_but_not_for_a_duplicate():
    uniform = (np.arange(200) + 0.5) / 200
    assert fit_tail_exponent(uniform) == 1
    assert fit_tail_exponent(np.append(uniform, [1e-12, 1e-12])) == 1
    assert 0.4 < fit_tail_exponent(uniform**2) < 0.65


@pytest.mark.parametrize("subject_count", [10, 150, 1500])
def test_target_fpir_holds_and_mated_probes_match(pipeline, subject_count):
    identities = make_unit_vectors(subject_count, 1)
    gallery = make_gallery(make_templates(identities, 2))
    mated = identify_templates(pipeline, make_templates(identities[:10], 3), gallery, 0.05)
    assert [result.match.subject for result in mated] == list(range(10))
    assert {result.rate_basis for result in mated} == {RateBasis.GALLERY}
    strangers = make_templates(make_unit_vectors(400, 4), 5)
    assert compute_match_rate(identify_templates(pipeline, strangers, gallery, 0.05)) <= 0.05


def test_defect_on_five_templates_keeps_the_fpir_within_the_defect_tolerance(pipeline):
    identities, defect = make_unit_vectors(100, 1), make_unit_vectors(1, 7)
    identities[:5] += defect
    gallery = make_gallery(make_templates(identities, 2))
    strangers = make_templates(make_unit_vectors(300, 4) + defect, 5)
    assert np.mean([hits.subjects[0] < 5 for hits in gallery.search(strangers, 1)]) > 0.9
    assert compute_match_rate(identify_templates(pipeline, strangers, gallery)) <= 0.025


def test_whitening_removes_a_variation_that_dominates_raw_cosines(pipeline):
    rng, identities = np.random.default_rng(0), make_unit_vectors(30, 1)

    def add_viewpoints(vectors):
        return l2_normalize(vectors + rng.normal(size=(len(vectors), 4)) @ make_unit_vectors(4, 8))

    gallery = make_gallery(add_viewpoints(identities.repeat(4, axis=0)), photo_count=4)
    probes = add_viewpoints(identities)
    raw_subjects = [hits.subjects[0] for hits in gallery.search(probes, 1)]
    subjects = [
        item.candidates[0].subject for item in identify_templates(pipeline, probes, gallery)
    ]
    assert np.mean(raw_subjects == np.arange(30)) < 0.8
    assert subjects == list(range(30))


@pytest.mark.parametrize(
    ("identities", "quality", "expected_reason"),
    [
        (make_unit_vectors(9), 0.9, "10 or more subjects"),
        (make_unit_vectors(20), 0, "quality is 0.00"),
        (np.tile(make_unit_vectors(41), (2, 1)), 0.9, "match one another too often"),
    ],
)
def test_unsupported_search_is_undecided(pipeline, identities, quality, expected_reason):
    gallery = make_gallery(make_templates(identities, 2, noise=0.2))
    (result,) = identify_templates(pipeline, gallery.vectors[:1], gallery, quality=quality)
    assert (result.decision, result.rate_basis) == (MatchDecision.UNDECIDED, RateBasis.NONE)
    assert expected_reason in result.reason


def test_verification_against_a_cohort_holds_the_target_fmr(pipeline):
    identities = make_unit_vectors(30, 1)
    gallery = make_gallery(make_templates(identities, 2))
    reference, cohorts = gallery.select_rows([0]), {MODALITY: LeaveOneOutGallery(gallery, 0)}
    probes = make_templates(np.concatenate([identities[:1], make_unit_vectors(400, 4)]), 3)
    mated, *non_mated = identify_templates(pipeline, probes, reference, 0.05, cohorts=cohorts)
    assert mated.match
    assert 0 < compute_match_rate(non_mated) <= 0.05


def test_enrolled_templates_get_estimates_without_an_estimator():
    identities = make_unit_vectors(30, 1)
    gallery = make_gallery(make_templates(identities, 2))
    mated, other = templates = make_templates(identities[:2], 3)
    (hits, fpir), _ = search_templates(None, templates, gallery)
    assert (hits.subjects[0], fpir < 1e-4) == (0, True)
    cohort = LeaveOneOutGallery(gallery, 0)
    assert compare_template(None, mated, gallery.vectors[:1], cohort) < 1e-4
    assert compare_template(None, other, gallery.vectors[:1], cohort) > 0.02
    assert search_templates(None, templates, gallery.select_rows(np.arange(9)))[0][1] is None


def test_unmatchable_reason_names_the_size_or_the_rate(pipeline):
    assert "10 or more" in pipeline.find_unmatchable_reason(MODALITY, 9, 9, 0.001)
    assert pipeline.find_unmatchable_reason(MODALITY, 10, 10, 0.001) == ""
    assert pipeline.find_unmatchable_reason(Modality.FACE, 1, 1, 0.001) == ""
    assert "reaches a rate" in pipeline.find_unmatchable_reason(Modality.FACE, 1, 1, 1e-15)
