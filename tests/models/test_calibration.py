"""Calibration fitting, on synthetic templates in which each population shares a direction."""

import json

import numpy as np
import pytest

from standoff_models.arrays import l2_normalize
from standoff_models.calibration.estimator import FalseMatchEstimator, ProbeFeatures, compound_rate
from standoff_models.calibration.fitting import fit_calibration, measure_false_match_rates
from standoff_models.calibration.populations import NonMatedProbe, Population
from standoff_models.errors import InputError
from standoff_models.matching.galleries import InMemoryGallery
from standoff_models.modalities import Modality
from standoff_models.packs.calibration import (
    Calibration,
    CalibrationBasis,
    ProbeCondition,
    ScoreTail,
)
from standoff_models.packs.manifest import add_to_pack
from standoff_models.packs.registry import BUILTIN_DIRECTORY, ModelRegistry
from standoff_models.tracking.aggregation import FpirBudget, compute_sequential_penalty
from tests.support import MODELS_DIRECTORY, make_unit_vectors

BASIS = CalibrationBasis(rule="", ranking="", models={})


def make_templates(count, seed, shared_weight):
    return l2_normalize(make_unit_vectors(count, seed) + shared_weight * make_unit_vectors(1, 99))


def make_population(subject_count, seed=0, shared_weight=0.3):
    subject_ids = [str(index) for index in range(subject_count)]
    probes = [
        NonMatedProbe(str(index), ProbeFeatures(template), 0.9)
        for index, template in enumerate(make_templates(subject_count, seed + 50, shared_weight))
    ]
    return Population(subject_ids, make_templates(subject_count, seed, shared_weight), probes)


@pytest.fixture(scope="module")
def fitted_calibration():
    return fit_calibration([make_population(400)], None, BASIS, "")


def measure_fpir(calibration, templates, subjects, probes, target_fpir):
    estimator = FalseMatchEstimator(calibration, None)
    gallery = InMemoryGallery(templates, subjects, [])
    probabilities = []
    for probe, hits in zip(probes, gallery.search(probes, 16), strict=True):
        estimates = estimator.estimate_search(
            ProbeFeatures(probe), hits.vectors, 1, gallery.subject_count, gallery.template_count
        )
        probabilities.append(compound_rate(estimates.base_fpirs[0], estimates.trial_multiplier))
    return np.mean(np.array(probabilities) <= target_fpir)


@pytest.mark.parametrize("target_fmr", [1e-2, 1e-3, 1e-4])
def test_target_fmr_holds_on_held_out_pairs_including_extrapolated_rates(target_fmr):
    calibration = fit_calibration([make_population(60)], None, BASIS, "")
    held_out = make_population(1000, 1)
    (observed,), _ = measure_false_match_rates(calibration, None, held_out, [target_fmr])
    assert observed <= 1.2 * target_fmr
    assert observed >= target_fmr / 3 or target_fmr < calibration.tails[0].min_observed_fpir


@pytest.mark.parametrize(
    ("subject_count", "photo_count"), [(3, 1), (12, 1), (20, 10), (150, 1), (2000, 1)]
)
def test_estimator_holds_target_fpir_at_any_gallery_size(
    fitted_calibration, subject_count, photo_count
):
    templates = make_templates(subject_count * photo_count, 1, 0.3)
    subjects = np.arange(len(templates)) % subject_count
    probes = make_templates(1500, 2, 0.3)
    observed = measure_fpir(fitted_calibration, templates, subjects, probes, 0.05)
    assert observed < 0.065
    assert observed > 0.01 or len(templates) > 150  # It is conservative above the fitted sizes.


@pytest.mark.parametrize("defective_count", [5, 150])
def test_target_fpir_holds_for_a_defect_absent_from_the_fit(fitted_calibration, defective_count):
    defect = 1.2 * make_unit_vectors(1, 7)
    templates = make_templates(150, 1, 0.3)
    templates[:defective_count] = l2_normalize(templates[:defective_count] + defect)
    probes = l2_normalize(make_templates(500, 2, 0.3) + defect)
    assert (probes @ templates.T).max(axis=1).min() > 0.5
    assert measure_fpir(fitted_calibration, templates, np.arange(150), probes, 0.01) <= 0.01


def test_fit_holds_for_the_worst_population():
    typical = [make_population(150, seed) for seed in range(8)]
    worst = make_population(150, 9, shared_weight=0.45)
    calibration = fit_calibration([*typical, worst], None, BASIS, "")
    held_out = make_population(400, 10, shared_weight=0.45)
    (observed,), _ = measure_false_match_rates(calibration, None, held_out, [0.01])
    assert observed < 0.015


def test_fit_rejects_too_few_pairs():
    with pytest.raises(InputError, match="impostor pairs"):
        fit_calibration([make_population(20)], None, BASIS, "")


def test_estimate_fpir_inverts_compute_threshold_and_is_bounded(fitted_calibration):
    tail = fitted_calibration.tails[0]
    for fpir in (0.1, 1e-3, 1e-6):
        assert tail.estimate_fpir(tail.compute_threshold(fpir)) == pytest.approx(fpir)
    assert (tail.estimate_fpir(-1), tail.estimate_fpir(50)) == (1, pytest.approx(tail.min_fpir))


def test_select_tails_returns_all_conditions_for_an_unmeasured_condition():
    def make_tail(subjects, **condition):
        return ScoreTail(subjects=subjects, leads=[0, 1], lead_per_decade=1, **condition)

    small, large, blurred = make_tail(1), make_tail(16), make_tail(1, blurred=True)
    calibration = Calibration(
        source="", basis=BASIS, least_quality=0, tails=[small, large, blurred]
    )
    assert calibration.select_tails(ProbeCondition(), 15) == [small]
    assert calibration.select_tails(ProbeCondition(), 900) == [large]
    assert calibration.select_tails(ProbeCondition(blurred=True), 900) == [blurred]
    assert calibration.select_tails(ProbeCondition(True, True), 16) == [large, blurred]


def test_repeated_searches_of_a_track_share_the_target_fpir():
    assert compound_rate(1e-3, 500) == pytest.approx(1 - 0.999**500)
    assert sum(1 / compute_sequential_penalty(2**group) for group in range(60)) < 1
    budget = FpirBudget()
    early_shares = [1 / budget.allocate_penalty(final=False) for _ in range(1000)]
    assert 0.99 < sum(early_shares) + 1 / budget.allocate_penalty(final=True) < 1


def test_builtin_calibrations_are_valid_for_builtin_models():
    registry = ModelRegistry((), MODELS_DIRECTORY)
    assert registry.stale_calibrations == {}
    assert set(registry.calibrations) == {Modality.FACE, Modality.THERMAL}


@pytest.mark.parametrize("field", ["rule", "ranking"])
def test_calibration_of_another_version_is_reported_and_ignored(tmp_path, field):
    builtin = ModelRegistry((), MODELS_DIRECTORY).calibrations[Modality.FACE]
    basis = builtin.basis.model_copy(update={field: "former"})
    site = builtin.model_copy(update={"source": "our doors", "basis": basis})
    add_to_pack(tmp_path, calibration={Modality.FACE: site})
    registry = ModelRegistry([tmp_path], MODELS_DIRECTORY)
    assert registry.calibrations[Modality.FACE] == builtin
    assert f"fitted with another {field}" in registry.stale_calibrations[Modality.FACE]
    assert "our doors" in registry.stale_calibrations[Modality.FACE]


@pytest.mark.parametrize("change", [{"channels": "bgr"}, {"mean": [1, 1, 1]}, {"std": [2, 2, 2]}])
def test_changed_preprocessing_gives_a_new_uncalibrated_space(tmp_path, change):
    manifest = json.loads((BUILTIN_DIRECTORY / "manifest.json").read_text())
    (encoder,) = (model for model in manifest["models"] if model["role"] == "face_encoder")
    models = [encoder | {"preprocessing": change, "int8_ranges": None, "crowds": None}]
    (tmp_path / "manifest.json").write_text(
        json.dumps({"format": 1, "name": "x", "models": models})
    )
    changed = ModelRegistry([tmp_path], MODELS_DIRECTORY)
    builtin = ModelRegistry((), MODELS_DIRECTORY)
    assert changed.get_search_space(Modality.FACE) != builtin.get_search_space(Modality.FACE)
    assert changed.calibrations == {}
    assert "face_encoder" in changed.stale_calibrations[Modality.FACE]
