"""Cohort centroids: the expected non-mated similarity in each region of a template space.

Faces that share something other than identity, such as age, ancestry, sunglasses or a dark camera,
lie close together. Each centroid is the mean template of 20 or more such subjects.
"""

from pathlib import Path

import numpy as np

from standoff_models.arrays import Floats
from standoff_models.packs.calibration import ProbeCondition

MIN_SUBJECTS_PER_CENTROID = 20  # so that no centroid is an individual's template
# The softmax's inverse temperature. A lower value leaves the FPIR uneven between populations, and
# a higher one assigns two photos of one person to different centroids.
_INVERSE_TEMPERATURE = 60
# An embedding has a smaller norm when the encoder extracts less identity information, and more of
# its cosine is then due to other content. This is the penalty for a norm of zero.
_MAX_NORM_PENALTY = 0.3
_DEFAULT_NORM_DEFICIT = 0.12  # for an unknown norm; typical of a face with a cap or sunglasses


class CohortCentroids:
    def __init__(self, centroids: Floats, reference_norm: float) -> None:
        """Store `centroids`. `reference_norm` is the embedding norm of a high-quality face."""
        self._reference_norm = reference_norm
        self._centroids = centroids.astype(np.float32)
        self._logit_weights = np.ascontiguousarray(_INVERSE_TEMPERATURE * self._centroids.T)
        self._logit_offsets = _INVERSE_TEMPERATURE / 2 * (self._centroids**2).sum(axis=1)

    @classmethod
    def load(cls, path: Path) -> CohortCentroids:
        with np.load(path) as archive:
            return cls(archive["centres"], float(archive["full_strength"]))

    def compute_norm_penalty(
        self, condition: ProbeCondition, embedding_norm: float | None
    ) -> float:
        """Return the amount to subtract from a sharp probe's cosines for a low `embedding_norm`.

        It covers image defects that no centroid represents.
        """
        if condition.blurred:  # Blur also lowers the norm, but does not raise non-mated scores.
            return 0
        if embedding_norm is None:
            return _MAX_NORM_PENALTY * _DEFAULT_NORM_DEFICIT
        return _MAX_NORM_PENALTY * max(0, 1 - embedding_norm / self._reference_norm)

    def _compute_local_means(self, templates: Floats) -> Floats:
        """Return the softmax-weighted mean of the centroids nearest to each template."""
        logits = templates @ self._logit_weights - self._logit_offsets
        # The lower bound avoids denormal weights, which are very slow.
        weights = np.exp(np.maximum(logits - logits.max(axis=1, keepdims=True), -30))
        means: Floats = weights @ self._centroids / weights.sum(axis=1, keepdims=True)
        return means

    def compute_cohort_bias(self, probes: Floats, references: Floats) -> Floats:
        """Return each pair's mean score of one template against the other's local mean.

        The result has a row per probe and a column per reference.
        """
        means = self._compute_local_means(np.concatenate([probes, references]))
        probe_means, reference_means = means[: len(probes)], means[len(probes) :]
        score_sum: Floats = probes @ reference_means.T + probe_means @ references.T
        return score_sum / 2
