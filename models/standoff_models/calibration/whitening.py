"""Centering and shrinkage whitening of a template space, fitted on a gallery's own subjects.

It attenuates the directions in which one subject's photos differ (pose, lighting, camera), and less
strongly those in which many subjects differ together (a shared defect, a demographic group).
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from standoff_models.arrays import Floats, l2_normalize

_MAX_RANK = 128
_TOTAL_SCATTER_WEIGHT = 0.1  # relative to the within-subject scatter
_SHRINKAGE = 3  # added to every eigenvalue, in units of the mean eigenvalue


def compute_subject_means(subjects: NDArray[np.int64], vectors: Floats, order: Floats) -> Floats:
    """Return the mean of the `vectors` of each subject in `order`, or zeros if it has none."""
    membership = order[:, None] == subjects
    sums = np.array([vectors[mask].sum(axis=0) for mask in membership], np.float32)
    means: Floats = sums / np.maximum(membership.sum(axis=1, keepdims=True, dtype=np.float32), 1)
    return means


def _compute_principal_axes(rows: Floats) -> tuple[Floats, Floats]:
    """Return the top eigenvalues of the scatter of `rows`, and their eigenvectors as columns."""
    if min(rows.shape) > _MAX_RANK:  # Project on the dominant row space, by one power iteration.
        sketch = np.random.default_rng(0).standard_normal((len(rows), _MAX_RANK), np.float32)
        rows = np.linalg.qr(rows @ (rows.T @ sketch))[0].T @ rows
    if rows.shape[1] <= len(rows):
        return np.linalg.eigh(rows.T @ rows)
    eigenvalues, coefficients = np.linalg.eigh(rows @ rows.T)
    return eigenvalues, l2_normalize(coefficients.T @ rows).T


@dataclass(frozen=True)
class Whitening:
    """The map `v -> W(v - mean)`, where `W'W = I - axes · diag(attenuations) · axes'`."""

    mean: Floats
    axes: Floats
    attenuations: Floats

    @classmethod
    def fit_templates(cls, subjects: NDArray[np.int64], vectors: Floats) -> Whitening:
        """Fit to `vectors`, whose rows belong to `subjects`."""
        unique_subjects, rows = np.unique(subjects, return_inverse=True)
        subject_means = compute_subject_means(subjects, vectors, unique_subjects)
        mean = subject_means.mean(axis=0)
        # The scatter of these rows is the within-subject scatter plus a share of the total.
        between_scale = (_TOTAL_SCATTER_WEIGHT / (1 + _TOTAL_SCATTER_WEIGHT)) ** 0.5
        deviations = vectors - (subject_means - between_scale * (subject_means - mean))[rows]
        eigenvalues, axes = _compute_principal_axes(deviations)
        eigenvalues = np.maximum(eigenvalues, 0)
        ridge = _SHRINKAGE * float(np.vdot(deviations, deviations)) / vectors.shape[1] + 1e-12
        return cls(mean, np.ascontiguousarray(axes), eigenvalues / (eigenvalues + ridge))

    def build_queries(self, probes: Floats) -> Floats:
        """Return vectors whose dot products with raw templates rank nearly as whitened ones do."""
        centered = probes - self.mean
        queries: Floats = centered - (centered @ self.axes * self.attenuations) @ self.axes.T
        return queries

    def _compute_norms(self, centered: Floats) -> Floats:
        squares = np.vecdot(centered, centered) - (centered @ self.axes) ** 2 @ self.attenuations
        norms: Floats = np.sqrt(np.maximum(squares, 1e-12))
        return norms

    def compute_cosines(self, probes: Floats, references: Floats) -> Floats:
        """Return the whitened cosines, with a row per probe and a column per reference."""
        centered = references - self.mean
        products = self.build_queries(probes) @ centered.T
        norms = np.outer(self._compute_norms(probes - self.mean), self._compute_norms(centered))
        cosines: Floats = np.clip(products / norms, -1, 1)
        return cosines
