"""The gallery protocols that the pipeline searches, and their in-memory implementations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from standoff_models.arrays import Floats, l2_normalize
from standoff_models.calibration.gallery_rule import MIN_SUBJECT_COUNT, GalleryStatistics
from standoff_models.detection.people import Crop

Ids = NDArray[np.int64]
_SAMPLED_SUBJECT_COUNT, _MAX_SAMPLED_TEMPLATES = 256, 1536
_SAMPLING_QUERY_COUNT = 8


@dataclass(frozen=True)
class Hits:
    """Scored templates. From a search: the best template of each nearest subject, best first."""

    ids: Ids
    subjects: Ids
    vectors: Floats
    scores: Floats

    def __len__(self) -> int:
        return len(self.ids)

    def select_rows(self, rows: Ids | slice) -> Hits:
        return Hits(self.ids[rows], self.subjects[rows], self.vectors[rows], self.scores[rows])

    def select_best_per_subject(self, count: int) -> Hits:
        """Return the best template of each of the top `count` subjects. Lower ids win ties."""
        order = np.lexsort((self.ids, -self.scores))
        best_rows: dict[int, int] = {}
        for row, subject in zip(order.tolist(), self.subjects[order].tolist(), strict=True):
            best_rows.setdefault(subject, row)
            if len(best_rows) == count:
                break
        return self.select_rows(np.array([*best_rows.values()], np.int64))


class TemplateIndex(Protocol):
    """Nearest-neighbor search of one template space."""

    @property
    def template_count(self) -> int:
        """The number of templates that a probe is compared with."""

    @property
    def subject_count(self) -> int:
        """The number of subjects with a template. It may be capped at 1,000."""

    def search(self, templates: Floats, count: int) -> list[Hits]:
        """Return the nearest `count` subjects for each row of `templates`."""

    def get_subject_templates(self, hits: Hits) -> tuple[Ids, Floats]:
        """Return the subject and the vector of every template of the subjects in `hits`."""


def fit_statistics(index: TemplateIndex, dimension: int) -> GalleryStatistics | None:
    """Fit the statistics of `index` on a sample of its subjects, or return None if it has too few.

    A large index is sampled by pairs of opposite random queries, whose biases cancel.
    """
    shape = (_SAMPLING_QUERY_COUNT, dimension)
    queries = l2_normalize(np.random.default_rng(0).standard_normal(shape, np.float32))
    is_small = index.subject_count <= _SAMPLED_SUBJECT_COUNT
    queries = queries[:1] if is_small else np.concatenate([queries, -queries])
    all_hits = index.search(queries, _SAMPLED_SUBJECT_COUNT // len(queries))
    columns = zip(*(vars(hits).values() for hits in all_hits), strict=True)
    sample = Hits(*map(np.concatenate, columns)).select_best_per_subject(_SAMPLED_SUBJECT_COUNT)
    subjects, vectors = index.get_subject_templates(sample)
    unique_subjects = np.unique(subjects)
    if len(unique_subjects) < MIN_SUBJECT_COUNT:
        return None
    limit = _MAX_SAMPLED_TEMPLATES // len(unique_subjects)
    rows = np.concatenate([np.flatnonzero(subjects == item)[-limit:] for item in unique_subjects])
    return GalleryStatistics.fit_templates(subjects[rows], vectors[rows])


class SearchableGallery(TemplateIndex, Protocol):
    """A template index with the enrolled crops, which the paper's re-ranking rules re-encode."""

    def load_crops(self, ids: Ids) -> Sequence[Crop | None]:
        """Return the stored crop of each template in `ids`, or None for an imported template."""

    def get_statistics(self, dimension: int) -> GalleryStatistics | None:
        """Return the cached result of `fit_statistics`, for templates of length `dimension`."""


@dataclass(frozen=True)
class InMemoryGallery:
    """A `SearchableGallery` with exact search, for Verify's references and for evaluation.

    A template's id is its row index.
    """

    vectors: Floats
    subjects: Ids
    crops: Sequence[Crop | None]
    is_distorted: bool = False  # whether a reference shows a distortion that strangers may share

    @property
    def template_count(self) -> int:
        return len(self.vectors)

    @cached_property
    def subject_count(self) -> int:
        return len(np.unique(self.subjects))

    def search(self, templates: Floats, count: int) -> list[Hits]:
        ids = np.arange(self.template_count)
        return [
            Hits(ids, self.subjects, self.vectors, scores).select_best_per_subject(count)
            for scores in templates @ self.vectors.T
        ]

    def get_subject_templates(self, hits: Hits) -> tuple[Ids, Floats]:
        mask = np.isin(self.subjects, hits.subjects)
        return self.subjects[mask], self.vectors[mask]

    def load_crops(self, ids: Ids) -> Sequence[Crop | None]:
        return [self.crops[row] for row in ids]

    @cached_property
    def _statistics(self) -> GalleryStatistics | None:
        return fit_statistics(self, self.vectors.shape[1])

    def get_statistics(self, dimension: int) -> GalleryStatistics | None:
        return self._statistics

    def select_rows(self, rows: Ids) -> InMemoryGallery:
        return InMemoryGallery(self.vectors[rows], self.subjects[rows], self.load_crops(rows))


@dataclass(frozen=True)
class LeaveOneOutGallery:
    """A `SearchableGallery` whose searches omit one subject. The counts still include it."""

    gallery: SearchableGallery
    excluded_subject: int

    @property
    def template_count(self) -> int:
        return self.gallery.template_count

    @property
    def subject_count(self) -> int:
        return self.gallery.subject_count

    def search(self, templates: Floats, count: int) -> list[Hits]:
        return [
            hits.select_rows(np.flatnonzero(hits.subjects != self.excluded_subject)[:count])
            for hits in self.gallery.search(templates, count + 1)
        ]

    def get_subject_templates(self, hits: Hits) -> tuple[Ids, Floats]:
        return self.gallery.get_subject_templates(hits)

    def load_crops(self, ids: Ids) -> Sequence[Crop | None]:
        return self.gallery.load_crops(ids)

    def get_statistics(self, dimension: int) -> GalleryStatistics | None:
        return self.gallery.get_statistics(dimension)
