"""Adaptive cohort score normalization: a candidate's cosine, minus an offset for the search.

The offset estimates the similarity that is not due to identity. It combines the cohort mean (ranks
2 to 16), the cohort bias of both templates, and the mutual similarity of the top candidates. The
functions take one search or, along the first axis, the many searches of a calibration.
docs/decisions.md has the formula.
"""

import numpy as np

from standoff_models.arrays import Floats

COHORT_DEPTH = 16  # the rank-1 candidate and its cohort
CLUSTER_SIZE = 5  # the top candidates that are compared with each other
GALLERY_SIZES = (1, 2, 4, 8, COHORT_DEPTH, 32, 64, 128, 256, 384)  # each has a calibrated tail
# The weights with a full cohort and known centroids. They were tuned on development subjects, to
# maximize matches at the FPIR of the worst population.
_COHORT_MEAN_WEIGHT, _COHORT_BIAS_WEIGHT = 0.75, 0.5
# High-ranking non-mated candidates are slightly less similar to each other than to the probe. If
# they are more similar, or far more so than the cohort bias explains, they share an image defect.
_CLUSTER_MEAN_MARGIN, _CLUSTER_WEIGHT = 0.02, 1.5
_CLUSTER_BIAS_MARGIN = 0.15
# More templates raise the cohort mean as well as the rank-1 score, so only a quarter of the
# increase remains. That is this many decades of FPIR per decade of templates.
_FPIR_GROWTH_EXPONENT = 0.3
_CLUSTER_PAIRS = np.triu_indices(CLUSTER_SIZE, 1)


def _compute_cohort_weight(subject_count: int) -> float:
    """Return the cohort weight in [0, 1] for `subject_count` subjects."""
    return (min(subject_count, COHORT_DEPTH) - 1) / (COHORT_DEPTH - 1)


def compute_cluster_similarity(cosines: Floats) -> Floats:
    """Return the median pairwise cosine of the top candidates, from their cosine matrix.

    The median ignores the one high cosine of a person who is enrolled under two ids.
    """
    pairs = np.sort(cosines[..., _CLUSTER_PAIRS[0], _CLUSTER_PAIRS[1]])
    middle = pairs.shape[-1] // 2
    median: Floats = (pairs[..., middle - 1] + pairs[..., middle]) / 2
    return median


def compute_score_offset(
    gallery_size: int,
    top_scores: Floats,
    cluster_similarity: Floats | None,
    cohort_bias: Floats | None,
) -> Floats:
    """Return the offset to subtract from a cosine, for a calibrated `gallery_size`.

    `top_scores` holds the best cosines in descending order. `cluster_similarity` is None with too
    few candidates, and `cohort_bias` is None for an encoder without centroids.
    """
    weight = _compute_cohort_weight(gallery_size)
    if gallery_size > 1:
        cohort_mean = top_scores[..., 1:COHORT_DEPTH].mean(axis=-1)
    else:
        cohort_mean = np.zeros(top_scores.shape[:-1])
    offset: Floats = weight * cohort_mean
    if cohort_bias is not None:
        bias_weight = 1 - weight * (1 - _COHORT_BIAS_WEIGHT)
        offset = _COHORT_MEAN_WEIGHT * offset + bias_weight * cohort_bias
    if cluster_similarity is not None and gallery_size >= CLUSTER_SIZE:
        above_mean = np.maximum(cluster_similarity - cohort_mean + _CLUSTER_MEAN_MARGIN, 0)
        excess = _CLUSTER_WEIGHT * above_mean
        if cohort_bias is not None:
            excess = excess + np.maximum(cluster_similarity - cohort_bias - _CLUSTER_BIAS_MARGIN, 0)
        offset = offset + weight * excess
    return offset


def compute_trial_multiplier(gallery_size: int, subject_count: int, template_count: int) -> float:
    """Return how many searches of the calibrated `gallery_size` one actual search equals."""
    if gallery_size < COHORT_DEPTH:
        return max(1.0, template_count / gallery_size)
    # Up to the next calibrated size, more subjects only lower a non-mated normalized score.
    covered_count = min(subject_count, 2 * gallery_size)
    return float(max(1.0, template_count / covered_count) ** _FPIR_GROWTH_EXPONENT)
