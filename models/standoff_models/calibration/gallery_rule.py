"""False-match estimates that need no calibration: a t test against the gallery's other subjects.

Each gallery checks the test by searching its subjects against one another, and tightens it if the
scores have a heavier tail than it assumes. docs/decisions.md has the formulas.
"""

import math
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from standoff_models.arrays import Floats
from standoff_models.calibration.whitening import Whitening, compute_subject_means

MIN_SUBJECT_COUNT = 10
MIN_FPIR = 1e-8  # A lower target is undecided.
MIN_TAIL_EXPONENT = 0.3  # With a heavier tail, the gallery is undecided.
COHORT_SIZE = 63  # the best subjects after the tested one
# The test is nearly independent of the subject count from here on, and with this count it also
# holds for the exponential tail that the top scores of a larger gallery have.
_MAX_MODELED_COUNT = 1000
_SAFETY_FACTOR = 2  # Real scores have a slightly heavier tail than a Gaussian's.
_MIN_COHORT_DEVIATION = 1e-3
_FOLD_COUNT = 4
_CHECK_SIGNIFICANCE = 0.05
_MIN_EVENT_COUNT, _MIN_EVENT_SHARE = 3, 0.03
# Up to this share of the searches, a p-value this low is taken for one person under two ids.
_MAX_DUPLICATE_SHARE, _DUPLICATE_P_VALUE = 0.1, 1e-4


@cache
def _compute_order_moments(cohort_size: int, other_count: int) -> tuple[float, float]:
    """Return the mean and deviation of the top `cohort_size` of `other_count` normal scores."""
    if cohort_size >= other_count:
        return 0.0, 1.0
    positions = (np.arange(cohort_size) + 0.625) / (other_count + 0.25)  # Blom's approximation
    scores = -np.array([NormalDist().inv_cdf(position) for position in positions])
    return float(scores.mean()), float(scores.std(ddof=1))


def compute_p_values(scores: Floats, cohort_scores: Floats, subject_count: int) -> Floats:
    """Return the expected number of non-mated subjects that reach each of `scores`.

    `cohort_scores` holds the best scores of the other subjects, along its last axis.
    """
    from scipy.special import stdtr  # A slow import, which a calibrated server never needs.

    cohort_size, count = cohort_scores.shape[-1], min(subject_count, _MAX_MODELED_COUNT)
    order_mean, order_deviation = _compute_order_moments(cohort_size, count - 1)
    deviation = np.maximum(cohort_scores.std(axis=-1, ddof=1), _MIN_COHORT_DEVIATION)
    z_scores = order_mean + order_deviation * (scores - cohort_scores.mean(axis=-1)) / deviation
    t_scores = z_scores.astype(np.float64) / math.sqrt(1 + 1 / (count - 1))
    p_values: Floats = count * stdtr(cohort_size - 1, -t_scores)
    return p_values


def fit_tail_exponent(p_values: Floats) -> float:
    """Return the largest exponent, at most 1, that makes non-mated `p_values` plausibly uniform.

    Only a significant excess of low values lowers it.
    """
    from scipy.special import betaincinv

    ordered = np.sort(p_values)
    max_duplicate_count = max(2, int(_MAX_DUPLICATE_SHARE * len(ordered)))
    if (duplicate_count := int((ordered < _DUPLICATE_P_VALUE).sum())) <= max_duplicate_count:
        ordered = ordered[duplicate_count:]
    exponent, rank = 1.0, max(_MIN_EVENT_COUNT, int(_MIN_EVENT_SHARE * len(ordered)))
    while rank <= len(ordered) / 2:
        lower_bound = betaincinv(rank, len(ordered) - rank + 1, _CHECK_SIGNIFICANCE)
        if (p_value := max(float(ordered[rank - 1]), 1e-300)) < lower_bound:
            exponent = min(exponent, math.log(lower_bound) / math.log(p_value))
        rank *= 2
    return exponent


def compute_rank1_p_values(scores: Floats) -> Floats:
    """Return the p-value of each row's best score. `scores` has a column per subject."""
    top_scores = -np.sort(-scores, axis=1)[:, : COHORT_SIZE + 1]
    return compute_p_values(top_scores[:, 0], top_scores[:, 1:], scores.shape[1])


def cross_validate_rule(
    subjects: NDArray[np.int64], vectors: Floats, probe_subjects: NDArray[np.int64], probes: Floats
) -> Floats:
    """Return the p-values of `probes`, each searched against the subjects outside its fold."""
    unique_subjects, p_values = np.unique(subjects), []
    for fold in range(_FOLD_COUNT):
        held_out = unique_subjects[fold::_FOLD_COUNT]
        mask = ~np.isin(subjects, held_out)
        whitening = Whitening.fit_templates(subjects[mask], vectors[mask])
        means = compute_subject_means(subjects, vectors, np.unique(subjects[mask]))
        scores = whitening.compute_cosines(probes[np.isin(probe_subjects, held_out)], means)
        p_values.append(compute_rank1_p_values(scores))
    return np.concatenate(p_values)


@dataclass(frozen=True)
class GalleryStatistics:
    """What a gallery's own templates show about non-mated scores. It holds no template."""

    whitening: Whitening
    tail_exponent: float
    checked_count: int  # the subjects that were searched against the others
    template_count: int  # of those subjects

    @classmethod
    def fit_templates(cls, subjects: NDArray[np.int64], vectors: Floats) -> GalleryStatistics:
        """Fit to `vectors`, whose rows belong to `MIN_SUBJECT_COUNT` or more `subjects`."""
        unique_subjects, first_rows = np.unique(subjects, return_index=True)
        p_values = cross_validate_rule(subjects, vectors, unique_subjects, vectors[first_rows])
        whitening = Whitening.fit_templates(subjects, vectors)
        return cls(whitening, fit_tail_exponent(p_values), len(p_values), len(vectors))

    def estimate_rates(
        self, scores: Floats, cohort_scores: Floats, subject_count: int
    ) -> tuple[list[float], list[float]]:
        """Return the FPIR of a search, and the FMR of one comparison, at each of `scores`."""
        p_values = compute_p_values(scores, cohort_scores[:COHORT_SIZE], subject_count)
        p_values = np.maximum(p_values, 1e-300)
        event_counts = _SAFETY_FACTOR * np.maximum(p_values, p_values**self.tail_exponent)
        fmrs = event_counts / min(subject_count, _MAX_MODELED_COUNT)
        return np.minimum(event_counts, 1).tolist(), np.minimum(fmrs, 1).tolist()
