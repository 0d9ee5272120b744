"""Estimates the probability that a non-mated probe would score as high as a candidate does."""

import math
from dataclasses import dataclass, field

import numpy as np

from standoff_models.arrays import Floats
from standoff_models.calibration import normalization
from standoff_models.calibration.centroids import CohortCentroids
from standoff_models.packs.calibration import Calibration, ProbeCondition, ScoreTail

_MAX_MEASURED_SIZE_RATIO = 10  # to the calibrated size; above it, results are marked extrapolated
# The noise of a camera's mean, which should not cost matches on a camera with no distortion.
_CAMERA_BIAS_MARGIN = 0.02


def compound_rate(rate: float, trial_count: float) -> float:
    """Return the probability of at least one event in `trial_count` independent trials."""
    return 1.0 if rate >= 1 else -math.expm1(trial_count * math.log1p(-rate))


@dataclass(frozen=True)
class FalseMatchEstimates:
    """The estimates for the top candidates of one search."""

    base_fpirs: list[float]  # for a gallery of the calibrated size
    extrapolated: list[bool]
    trial_multiplier: float  # the number of searches of the calibrated size that this one equals
    min_fpir: float  # the lowest FPIR that can be estimated for this gallery


@dataclass(frozen=True)
class ProbeFeatures:
    """The properties of a probe that its normalized scores depend on."""

    template: Floats  # used in the final search, so refined if the probe was re-ranked
    condition: ProbeCondition = field(default_factory=ProbeCondition)
    embedding_norm: float | None = None
    camera_mean: Floats | None = None  # the mean template of the camera that took the probe


@dataclass(frozen=True)
class FalseMatchEstimator:
    """Normalizes cosines, and converts them to false-match rates with a calibration's tails."""

    calibration: Calibration
    centroids: CohortCentroids | None

    def _normalize_scores(
        self,
        features: ProbeFeatures,
        vectors: Floats,
        gallery_size: int,
        top_scores: Floats,
        cluster_similarity: Floats | None,
    ) -> list[float]:
        cosines, cohort_bias = vectors @ features.template, None
        if centroids := self.centroids:
            cosines -= centroids.compute_norm_penalty(features.condition, features.embedding_norm)
            cohort_bias = centroids.compute_cohort_bias(features.template[None], vectors)[0]
            if features.camera_mean is not None:
                camera_bias = vectors @ features.camera_mean - _CAMERA_BIAS_MARGIN
                cohort_bias = np.maximum(cohort_bias, camera_bias)
        offset = normalization.compute_score_offset(
            gallery_size, top_scores, cluster_similarity, cohort_bias
        )
        normalized_scores: list[float] = (cosines - offset).tolist()
        return normalized_scores

    def estimate_search(
        self,
        features: ProbeFeatures,
        vectors: Floats,
        candidate_count: int,
        subject_count: int,
        template_count: int,
    ) -> FalseMatchEstimates:
        """Estimate the FPIR at each of the first `candidate_count` candidates.

        `vectors` holds the best template of each of the nearest subjects, in rank order.
        `subject_count` and `template_count` describe the whole gallery.
        """
        if len(vectors) < normalization.COHORT_DEPTH:  # The search returned every subject.
            subject_count = len(vectors)
        calibration, condition = self.calibration, features.condition
        size = self._select_size(condition, subject_count)
        tails = calibration.select_tails(condition, size)
        cosines = vectors @ features.template
        order = np.argsort(-cosines)
        cluster, cluster_similarity = vectors[order[: normalization.CLUSTER_SIZE]], None
        if len(cluster) == normalization.CLUSTER_SIZE:
            cluster_similarity = normalization.compute_cluster_similarity(cluster @ cluster.T)
        scores = self._normalize_scores(
            features, vectors[:candidate_count], size, cosines[order], cluster_similarity
        )
        is_oversized = template_count > _MAX_MEASURED_SIZE_RATIO * size
        return FalseMatchEstimates(
            [_estimate_worst_fpir(tails, score) for score in scores],
            [is_oversized or _is_extrapolated(tails, score) for score in scores],
            normalization.compute_trial_multiplier(size, subject_count, template_count),
            self.compute_min_fpir(condition, subject_count, template_count),
        )

    def _select_size(self, condition: ProbeCondition, subject_count: int) -> int:
        return min(
            tail.subjects for tail in self.calibration.select_tails(condition, subject_count)
        )

    def compute_min_fpir(
        self, condition: ProbeCondition, subject_count: int, template_count: int
    ) -> float:
        """Return the lowest estimable FPIR. Extrapolation in size and in FPIR share one limit."""
        size = self._select_size(condition, subject_count)
        tails = self.calibration.select_tails(condition, size)
        return max(tail.min_fpir for tail in tails) * max(1.0, template_count / size)

    def estimate_pairs(self, features: ProbeFeatures, vectors: Floats) -> list[float]:
        """Estimate the FMR of a one-to-one comparison of the probe with each of `vectors`."""
        tails = self.calibration.select_tails(features.condition, 1)
        scores = self._normalize_scores(features, vectors, 1, np.zeros(1), None)
        return [_estimate_worst_fpir(tails, score) for score in scores]


def _is_extrapolated(tails: list[ScoreTail], normalized_score: float) -> bool:
    return any(normalized_score > tail.leads[-1] for tail in tails)


def _estimate_worst_fpir(tails: list[ScoreTail], normalized_score: float) -> float:
    return max(tail.estimate_fpir(normalized_score) for tail in tails)
