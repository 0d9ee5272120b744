"""Fits a site calibration: the rule that would otherwise apply, moved as far as the data shows."""

import numpy as np

from standoff_models.arrays import Floats
from standoff_models.calibration import fitting, gallery_rule
from standoff_models.calibration.centroids import CohortCentroids
from standoff_models.calibration.populations import GallerySampler, NonMatedScores, Population
from standoff_models.errors import InputError
from standoff_models.packs.calibration import (
    QUANTILES_PER_DECADE,
    Calibration,
    CalibrationBasis,
    ProbeCondition,
    ScoreTail,
)

_MIN_SEARCH_COUNT = 50  # effective searches, for a site's data to move a tail
_MAX_TESTED_FPIR = 0.2  # An excess at a higher FPIR says little about the rates that are used.
_MIN_RAISING_EVENT_COUNT, _MIN_LOWERING_EVENT_COUNT = 5, 20


def _compute_shifts(prior: ScoreTail, scores: NonMatedScores) -> Floats:
    """Return the change to each threshold of `prior` that `scores` make significant.

    An increase continues below the lowest observed FPIR. A decrease ends one decade below it.
    """
    thresholds, indices = np.array(prior.leads), np.arange(len(prior.leads))
    fpirs = fitting.compute_quantile_fpirs(len(thresholds))
    lower, upper = fitting.estimate_threshold_bounds(scores.by_subject, fpirs)
    event_counts, is_tested = fpirs * scores.effective_count, fpirs <= _MAX_TESTED_FPIR
    if (lower > thresholds)[is_tested].any():
        bounds = np.where(event_counts >= _MIN_RAISING_EVENT_COUNT, upper, lower)
        increases: Floats = np.maximum.accumulate(np.where(is_tested, bounds - thresholds, 0))
        return increases
    last_index = int((event_counts >= _MIN_LOWERING_EVENT_COUNT).sum()) - 1
    decreases = np.minimum(upper - thresholds, 0)[np.minimum(indices, last_index)]
    end_index = min(last_index + QUANTILES_PER_DECADE, len(thresholds) - 1)
    tapered: Floats = decreases * np.clip((end_index - indices) / QUANTILES_PER_DECADE, 0, 1)
    return tapered


def _adapt_tails(
    prior: Calibration, population: Population, centroids: CohortCentroids | None
) -> list[ScoreTail]:
    """Shift the tails that `population` measures. The others inherit the nearest increase."""
    samplers = {
        condition: GallerySampler(population.select_condition(condition), centroids)
        for condition in {probe.features.condition for probe in population.probes}
    }
    measured: dict[ProbeCondition, dict[int, Floats]] = {}
    for tail in prior.tails:
        sampler = samplers.get(tail.condition)
        if sampler and sampler.supports_size(tail.subjects):
            scores = sampler.sample_scores(tail.subjects)
            if scores.effective_count >= _MIN_SEARCH_COUNT:
                measured.setdefault(tail.condition, {})[tail.subjects] = _compute_shifts(
                    tail, scores
                )

    def shift_tail(tail: ScoreTail) -> ScoreTail:
        shifts = measured.get(tail.condition, {}).get(tail.subjects)
        if shifts is None:
            sources = (
                [measured[tail.condition]] if tail.condition in measured else measured.values()
            )
            nearest = (
                by_size[min(by_size, key=lambda size: abs(size - tail.subjects))]
                for by_size in sources
            )
            shifts = np.array(max([0, *(item[-1] for item in nearest)]))
        leads = np.maximum.accumulate(tail.leads + shifts).round(4).tolist()
        return tail.model_copy(update={"leads": leads})

    return [shift_tail(tail) for tail in prior.tails]


def _measure_gallery_exponent(population: Population) -> float | None:
    """Return the gallery rule's tail exponent on one probe of each subject, or None if it fails."""
    rows = {subject_id: row for row, subject_id in enumerate(population.subject_ids)}
    probes = {
        rows[probe.subject_id]: probe.features.template
        for probe in population.probes
        if probe.subject_id in rows
    }
    if len(probes) < gallery_rule.MIN_SUBJECT_COUNT:
        return 1
    p_values = gallery_rule.cross_validate_rule(
        np.arange(len(rows)),
        population.templates,
        np.array([*probes]),
        np.array([*probes.values()]),
    )
    exponent = round(gallery_rule.fit_tail_exponent(p_values), 3)
    return exponent if exponent >= gallery_rule.MIN_TAIL_EXPONENT else None


def fit_site_calibration(
    prior: Calibration | None,
    population: Population,
    centroids: CohortCentroids | None,
    basis: CalibrationBasis,
    source: str,
) -> Calibration:
    """Adapt `prior`, or the gallery rule if there is none, to a site's `population`.

    Without a `prior`, the tails serve Verify and the galleries that are too small for that rule.
    """
    if prior is None or prior.gallery_exponent is not None:
        fitted = fitting.fit_calibration([population], centroids, basis, source)
        exponent = _measure_gallery_exponent(population)
        return Calibration(**dict(fitted) | {"gallery_exponent": exponent})
    if not population.probes:
        raise InputError("a calibration needs probes with a detectable person, got 0")
    return Calibration(
        source=source,
        basis=basis,
        least_quality=min(prior.least_quality, fitting.compute_min_quality(population.probes)),
        tails=_adapt_tails(prior, population, centroids),
    )
