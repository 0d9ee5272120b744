"""Fits a calibration that holds for the worst of several populations."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from standoff_models.arrays import Floats
from standoff_models.calibration.centroids import CohortCentroids
from standoff_models.calibration.normalization import GALLERY_SIZES
from standoff_models.calibration.populations import (
    GallerySampler,
    NonMatedProbe,
    NonMatedScores,
    Population,
)
from standoff_models.errors import InputError
from standoff_models.packs.calibration import (
    QUANTILES_PER_DECADE,
    Calibration,
    CalibrationBasis,
    ProbeCondition,
    ScoreTail,
)

_MIN_EVENT_COUNT = 20  # above a tail's last quantile
MIN_PAIR_COUNT = 100 * _MIN_EVENT_COUNT
# A larger gallery size gets a tail of its own only if it was observed down to this FPIR.
_REQUIRED_OBSERVED_FPIR = 0.03
# The maximum of many noisy estimates is mostly noise, so a single population needs more events.
_MIN_POPULATION_EVENT_COUNT = 40
_STANDARD_ERROR_MARGIN = 2.0  # standard errors added to each count of the pooled quantiles
_SLOPE_MARGIN = 1.1
# Among unlabeled photos, about one pair in 50,000 is an undetected mated pair. Below this FMR,
# those pairs would determine the threshold.
_DUPLICATE_LIMITED_FMR = 6e-5
# The ratio by which one population may exceed the target FPIR, while the others are below it.
_TOLERANCE, _DEFECTIVE_TOLERANCE = 1.25, 2.5
_QUALITY_MARGIN = 0.1  # how far below the lowest measured quality a calibration still applies
_LOWEST_QUALITY_QUANTILE = 0.002  # defines the lowest measured quality, excluding outliers


def compute_quantile_fpirs(quantile_count: int) -> Floats:
    return 10 ** (-np.arange(quantile_count) / QUANTILES_PER_DECADE)


def estimate_threshold_bounds(by_subject: Sequence[Floats], fpirs: Floats) -> tuple[Floats, Floats]:
    """Return lower and upper confidence bounds on the score threshold at each of `fpirs`.

    Some subjects resemble many others, so the standard errors are clustered by subject.
    """
    scores = np.concatenate(by_subject)
    subject_ranks = np.concatenate([(-group).argsort().argsort() for group in by_subject])
    order = np.argsort(-scores, kind="stable")
    counts = np.arange(1.0, len(scores) + 1)
    variance = np.cumsum(2 * subject_ranks[order] + 1) - counts**2 / len(by_subject)
    margins = _STANDARD_ERROR_MARGIN * np.sqrt(np.maximum(variance, counts))
    descending = np.append(scores[order], -np.inf)
    lower, upper = (
        descending[np.searchsorted(np.maximum.accumulate(bound), len(scores) * fpirs)]
        for bound in (counts - margins, counts + margins)
    )
    return lower, upper


def _compute_threshold_increase(
    scores: NonMatedScores, tolerance: float, min_fpir: float, thresholds: Floats
) -> Floats:
    """Return how far each threshold must rise to keep `scores` within `tolerance` times its FPIR.

    Below `min_fpir`, or where there are too few events, the last measured increase applies.
    """
    fpirs = np.minimum(1, tolerance * compute_quantile_fpirs(len(thresholds)))
    min_fpir = max(min_fpir, _MIN_POPULATION_EVENT_COUNT / scores.effective_count)
    indices = np.flatnonzero((fpirs < 0.5) & (fpirs >= min_fpir))
    if not len(indices):
        return np.zeros(len(thresholds))
    gaps = np.quantile(np.concatenate(scores.by_subject), 1 - fpirs[indices]) - thresholds[indices]
    increase: Floats = np.maximum(np.interp(range(len(thresholds)), indices, gaps), 0)
    return increase


def _pool_scores(population_scores: Iterable[NonMatedScores]) -> NonMatedScores:
    all_scores = list(population_scores)
    by_subject = [group for scores in all_scores for group in scores.by_subject]
    return NonMatedScores(by_subject, sum(scores.effective_count for scores in all_scores))


def _fit_tail(
    samplers: Sequence[GallerySampler], condition: ProbeCondition, gallery_size: int
) -> ScoreTail | None:
    """Fit the tail for `gallery_size`, or return None if there are too few searches.

    Populations with identity labels determine its shape. Any population can then raise it.
    """
    samples = [
        (sampler.population, sampler.sample_scores(gallery_size))
        for sampler in samplers
        if sampler.supports_size(gallery_size)
    ]
    labeled = _pool_scores(
        scores
        for population, scores in samples
        if not (population.defective or population.may_have_duplicates)
    )
    min_count = MIN_PAIR_COUNT if gallery_size == 1 else _MIN_EVENT_COUNT / _REQUIRED_OBSERVED_FPIR
    if labeled.effective_count < min_count:
        return None
    decades = math.log10(labeled.effective_count / _MIN_EVENT_COUNT)
    fpirs = compute_quantile_fpirs(int(decades * QUANTILES_PER_DECADE) + 1)
    _, thresholds = estimate_threshold_bounds(labeled.by_subject, fpirs)
    duplicate_limited_fpir = gallery_size * _DUPLICATE_LIMITED_FMR
    increases = [
        _compute_threshold_increase(
            scores,
            _DEFECTIVE_TOLERANCE if population.defective else _TOLERANCE,
            duplicate_limited_fpir if population.may_have_duplicates else 0,
            thresholds,
        )
        for population, scores in samples
    ]
    unlabeled = _pool_scores(
        scores for population, scores in samples if population.may_have_duplicates
    )
    if unlabeled.effective_count:
        increases.append(
            _compute_threshold_increase(unlabeled, 1, duplicate_limited_fpir, thresholds)
        )
    slope = (thresholds[-1] - thresholds[-1 - QUANTILES_PER_DECADE]) * _SLOPE_MARGIN
    return ScoreTail(
        **condition._asdict(),
        subjects=gallery_size,
        leads=np.maximum.accumulate(thresholds + np.max(increases, axis=0)).round(4).tolist(),
        lead_per_decade=max(round(float(slope), 4), 1e-4),
    )


def _represents_condition(population: Population, condition: ProbeCondition) -> bool:
    """Return whether `population` contributes to the tails of `condition`.

    A defective population contributes only to the most common condition of its probes.
    """
    counts = Counter(probe.features.condition for probe in population.probes)
    if population.defective and counts:
        return counts.most_common(1)[0][0] == condition
    return condition in counts


def compute_min_quality(probes: Sequence[NonMatedProbe]) -> float:
    """Return the lowest quality to which a calibration fitted on `probes` applies."""
    lowest = float(np.quantile([probe.quality for probe in probes], _LOWEST_QUALITY_QUANTILE))
    return round(max(lowest - _QUALITY_MARGIN, lowest / 2), 3)


def fit_calibration(
    populations: Sequence[Population],
    centroids: CohortCentroids | None,
    basis: CalibrationBasis,
    source: str,
) -> Calibration:
    """Fit a tail for each probe condition and gallery size that has enough searches."""
    probes = [probe for population in populations for probe in population.probes]
    tails: list[ScoreTail] = []
    for condition in sorted({probe.features.condition for probe in probes}):
        samplers = [
            GallerySampler(population.select_condition(condition), centroids)
            for population in populations
            if _represents_condition(population, condition)
        ]
        for gallery_size in GALLERY_SIZES:
            if (tail := _fit_tail(samplers, condition, gallery_size)) is None:
                break
            tails.append(tail)
    if not tails:
        subject_count = sum(len(population.subject_ids) for population in populations)
        raise InputError(
            f"a calibration needs {MIN_PAIR_COUNT} impostor pairs in one probe condition, got "
            f"{subject_count} subjects and {len(probes)} probes; add people or photos"
        )
    min_quality = compute_min_quality(probes)
    return Calibration(source=source, basis=basis, least_quality=min_quality, tails=tails)


def measure_false_match_rates(
    calibration: Calibration,
    centroids: CohortCentroids | None,
    population: Population,
    target_fpirs: Sequence[float],
    gallery_size: int = 1,
) -> tuple[list[float], int]:
    """Return the observed FPIR at each of `target_fpirs`, and the effective number of searches.

    `gallery_size` must be a calibrated size. At 1, each search is one non-mated pair.
    """
    match_counts, search_count = np.zeros(len(target_fpirs)), 0.0
    for condition in {probe.features.condition for probe in population.probes}:
        sampler = GallerySampler(population.select_condition(condition), centroids)
        scores = sampler.sample_scores(gallery_size)
        tails = calibration.select_tails(condition, gallery_size)
        thresholds = [max(tail.compute_threshold(fpir) for tail in tails) for fpir in target_fpirs]
        is_match = np.concatenate(scores.by_subject)[:, None] >= thresholds
        match_counts += is_match.mean(axis=0) * scores.effective_count
        search_count += scores.effective_count
    return (match_counts / max(search_count, 1)).tolist(), round(search_count)
