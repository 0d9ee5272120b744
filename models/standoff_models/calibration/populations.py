"""Non-mated probes, and their normalized rank-1 scores in sampled galleries of each size."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from standoff_models.arrays import Floats
from standoff_models.calibration import normalization
from standoff_models.calibration.centroids import CohortCentroids
from standoff_models.calibration.estimator import ProbeFeatures
from standoff_models.packs.calibration import ProbeCondition

DEFECTIVE_TEMPLATE_COUNT = 5  # per gallery, when filler templates make up the rest
_MAX_GALLERY_SAMPLES = 300  # per probe; more add time but little precision


@dataclass(frozen=True)
class NonMatedProbe:
    """A probe's final state after a search of a gallery without its subject."""

    subject_id: str
    features: ProbeFeatures
    quality: float


@dataclass(frozen=True)
class Population:
    """Subjects of one group, with one template each, and probes from the same group."""

    subject_ids: Sequence[str]
    templates: Floats
    probes: Sequence[NonMatedProbe]
    may_have_duplicates: bool = False  # The photos are unlabeled, so two may show one person.
    defective: bool = False  # Probes and templates have the same simulated defect.
    filler_templates: Floats | None = None  # defect-free; they fill most of each gallery

    def select_subjects(self, subject_ids: Collection[str]) -> Population:
        rows = [row for row, subject_id in enumerate(self.subject_ids) if subject_id in subject_ids]
        return replace(
            self,
            subject_ids=[self.subject_ids[row] for row in rows],
            templates=self.templates[rows],
            probes=[probe for probe in self.probes if probe.subject_id in subject_ids],
        )

    def select_condition(self, condition: ProbeCondition) -> Population:
        return replace(
            self, probes=[probe for probe in self.probes if probe.features.condition == condition]
        )


@dataclass(frozen=True)
class NonMatedScores:
    """The normalized rank-1 scores of many non-mated searches at one gallery size."""

    by_subject: list[Floats]
    effective_count: float  # the equivalent number of searches that share no pair


class GallerySampler:
    """Precomputes all of a population's scores, and samples random galleries from them."""

    def __init__(self, population: Population, centroids: CohortCentroids | None) -> None:
        self.population = population
        fillers = [] if population.filler_templates is None else [population.filler_templates]
        templates = np.concatenate([population.templates, *fillers])
        probe_features = [probe.features for probe in population.probes]
        probes = np.array([features.template for features in probe_features])
        self._probe_subjects = np.array([probe.subject_id for probe in population.probes])
        self._cosines, self._template_cosines = probes @ templates.T, templates @ templates.T
        self._cohort_bias = centroids.compute_cohort_bias(probes, templates) if centroids else None
        self._norm_penalties = np.array(
            [
                centroids.compute_norm_penalty(features.condition, features.embedding_norm)
                if centroids
                else 0
                for features in probe_features
            ]
        )
        self._mated_mask = np.zeros(self._cosines.shape, bool)
        self._mated_mask[:, : len(population.subject_ids)] = (
            self._probe_subjects[:, None] == population.subject_ids
        )

    def _sample_columns(self, gallery_size: int, rng: np.random.Generator) -> NDArray[np.int64]:
        """Return the columns of a random gallery, and a last one that replaces a probe's mate."""
        subject_count = len(self.population.subject_ids)
        member_count = self._count_members(gallery_size)
        members = rng.permutation(subject_count)[: member_count + 1]
        filler_order = rng.permutation(self._cosines.shape[1] - subject_count)
        fillers = subject_count + filler_order[: gallery_size - member_count]
        return np.concatenate([fillers, members])

    def _count_members(self, gallery_size: int) -> int:
        """Return how many of a gallery's templates are the population's rather than fillers."""
        if self.population.filler_templates is None:
            return gallery_size
        return min(gallery_size, DEFECTIVE_TEMPLATE_COUNT)

    def supports_size(self, gallery_size: int) -> bool:
        """Return whether there are enough subjects and fillers for `gallery_size`."""
        member_count = self._count_members(gallery_size)
        subject_count = len(self.population.subject_ids)
        filler_count = self._cosines.shape[1] - subject_count
        return member_count < subject_count and gallery_size - member_count <= filler_count

    def _score_gallery(self, gallery_size: int, columns: NDArray[np.int64]) -> Floats:
        """Return every probe's normalized rank-1 score in the gallery `columns`."""
        excluded = self._mated_mask[:, columns]
        excluded[:, -1] |= ~excluded.any(axis=1)
        cosines = np.where(excluded, -np.inf, self._cosines[:, columns])
        order = np.argsort(-cosines, axis=1)[:, : min(gallery_size, normalization.COHORT_DEPTH)]
        top_scores, top_columns = np.take_along_axis(cosines, order, axis=1), columns[order]
        cluster_similarity, cohort_bias = None, None
        if gallery_size >= normalization.CLUSTER_SIZE:
            cluster = top_columns[:, : normalization.CLUSTER_SIZE]
            cluster_similarity = normalization.compute_cluster_similarity(
                self._template_cosines[cluster[:, :, None], cluster[:, None]]
            )
        if self._cohort_bias is not None:
            cohort_bias = self._cohort_bias[np.arange(len(top_scores)), top_columns[:, 0]]
        offsets = normalization.compute_score_offset(
            gallery_size, top_scores, cluster_similarity, cohort_bias
        )
        scores: Floats = top_scores[:, 0] - self._norm_penalties - offsets
        return scores

    def sample_scores(self, gallery_size: int) -> NonMatedScores:
        """Search every probe in random galleries of `gallery_size`, which is also the seed."""
        rng = np.random.default_rng(gallery_size)
        disjoint_count = len(self.population.subject_ids) / self._count_members(gallery_size)
        sample_count = min(_MAX_GALLERY_SAMPLES, round(2 * disjoint_count))
        galleries = (self._sample_columns(gallery_size, rng) for _ in range(sample_count))
        scores = np.array([self._score_gallery(gallery_size, columns) for columns in galleries]).T
        by_subject = [
            scores[self._probe_subjects == subject_id].ravel()
            for subject_id in np.unique(self._probe_subjects)
        ]
        return NonMatedScores(by_subject, len(scores) * min(disjoint_count, sample_count))
