"""Conflicts among enrollment photos: several people under one id, or one under several."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from standoff_models.arrays import Floats
from standoff_models.calibration.estimator import FalseMatchEstimator
from standoff_models.encoding.quality import QualityScores
from standoff_models.matching.galleries import SearchableGallery
from standoff_models.matching.templates import compare_template, search_templates

# Two photos show different people above this FMR. The second applies to a turned or poor face.
_MAX_MATED_FMR, _MAX_DIFFICULT_MATED_FMR = 0.05, 0.3
_MAX_EASY_YAW, _MIN_EASY_QUALITY = 25, 0.6
_IDENTICAL_COSINE = 0.995  # the same photo, in any template space
# The FPIR of a clear match is 0.1 / templates, within these bounds. Summed over a load of 100,000
# subjects, that is 1.5 false rejections.
_CLEAR_FPIR_SCALE, _CLEAR_FPIR_RANGE = 0.1, (1e-5, 1e-3)
_MAX_SMALL_GALLERY_SIZE = 100
_MIN_MAJORITY_FRACTION = 0.8  # of a call's photos; a smaller group may be the wrong person's


@dataclass(frozen=True)
class _CosineLimits:
    """The limits for a gallery with no calibration, and too few subjects to estimate a rate."""

    min_mated: float = 0.2
    min_difficult_mated: float = 0.1
    min_clear_match: float = _IDENTICAL_COSINE


# The built-in encoder gives all thermal faces a large common component.
_LIMITS_BY_SPACE = {"sface-2021dec@fb143eea+thermal": _CosineLimits(0.68, 0.5, 0.85)}


@dataclass(frozen=True)
class PhotoTemplate:
    vector: Floats
    is_difficult: bool = False  # Its scores against the same person's other photos are low.

    @classmethod
    def from_quality(cls, vector: Floats, quality: QualityScores) -> PhotoTemplate:
        return cls(vector, abs(quality.yaw) > _MAX_EASY_YAW or quality.overall < _MIN_EASY_QUALITY)


@dataclass(frozen=True)
class TemplateConflict:
    """The result of comparing one new photo with the gallery and with its subject's photos."""

    nearest_cosine: float  # to any other subject's template; -1 if there is none
    matched_template_id: int | None  # another subject's template
    contradicts_subject: bool
    is_misfiled: bool
    shows_other_person: bool  # The call shows several people, and this may be the wrong one.
    conflicting_index: int | None  # a new photo of another person, if `shows_other_person`


@dataclass(frozen=True)
class _NearestSubject:
    cosine: float = -1.0
    matched_template_id: int | None = None
    is_clear_match: bool = False


@dataclass(frozen=True)
class ConflictChecker:
    """Checks one subject's photos. `others` is the gallery without that subject."""

    space_name: str
    estimator: FalseMatchEstimator | None
    others: SearchableGallery
    target_fpir: float

    @property
    def _limits(self) -> _CosineLimits:
        return _LIMITS_BY_SPACE.get(self.space_name, _CosineLimits())

    def is_same_person(self, photo: PhotoTemplate, references: Floats) -> bool:
        """Return whether `photo` is consistent with a person's `references`."""
        if not len(references):
            return False
        if (cosine := (references @ photo.vector).max()) >= _IDENTICAL_COSINE:
            return True
        fmr = compare_template(self.estimator, photo.vector, references, self.others)
        if fmr is not None:
            return fmr <= (_MAX_DIFFICULT_MATED_FMR if photo.is_difficult else _MAX_MATED_FMR)
        limits = self._limits
        return bool(
            cosine >= (limits.min_difficult_mated if photo.is_difficult else limits.min_mated)
        )

    def group_by_person(self, photos: Sequence[PhotoTemplate]) -> list[list[int]]:
        """Return the indices of each person's `photos`, largest group first.

        An average-linkage tree is split wherever the median pair across a node is of different
        people, so no single photo can link two people.
        """
        if len(photos) == 1:
            return [[0]]
        from scipy.cluster import hierarchy  # A slow import, which only this path needs.

        vectors = np.array([photo.vector for photo in photos])
        groups, nodes = [], [hierarchy.to_tree(hierarchy.linkage(vectors, "average"))]
        while nodes:
            node = nodes.pop()
            if not node.is_leaf():
                left, right = node.left.pre_order(), node.right.pre_order()
                order = np.argsort(vectors[left] @ vectors[right].T, axis=None)
                row, column = divmod(int(order[len(order) // 2]), len(right))
                first, second = photos[left[row]], photos[right[column]]
                pair = PhotoTemplate(first.vector, first.is_difficult or second.is_difficult)
                if not self.is_same_person(pair, second.vector[None]):
                    nodes += [node.left, node.right]
                    continue
            groups.append(sorted(node.pre_order()))
        return sorted(groups, key=lambda group: (-len(group), group[0]))

    def _find_nearest_subjects(self, photos: Sequence[PhotoTemplate]) -> list[_NearestSubject]:
        if not self.others.template_count:
            return [_NearestSubject()] * len(photos)
        clear_fpir = float(
            np.clip(_CLEAR_FPIR_SCALE / self.others.template_count, *_CLEAR_FPIR_RANGE)
        )
        is_small = self.others.subject_count <= _MAX_SMALL_GALLERY_SIZE
        clear_cosine = self._limits.min_clear_match if is_small else _IDENTICAL_COSINE
        vectors, results = np.array([photo.vector for photo in photos]), []
        searches = search_templates(self.estimator, vectors, self.others)
        for vector, (hits, fpir) in zip(vectors, searches, strict=True):
            if not len(hits):
                results.append(_NearestSubject())
                continue
            cosines = hits.vectors @ vector
            is_clear = cosines[0] >= clear_cosine or (fpir is not None and fpir <= clear_fpir)
            is_match = is_clear or (fpir is not None and fpir <= self.target_fpir)
            template_id = int(hits.ids[0]) if is_match else None
            results.append(_NearestSubject(float(cosines.max()), template_id, bool(is_clear)))
        return results

    def find_conflicts(
        self, photos: Sequence[PhotoTemplate], stored_templates: Floats
    ) -> list[TemplateConflict]:
        """Return the conflict of each of the new `photos`.

        Each person's photos are judged as a group, and only `stored_templates`, the subject's
        earlier photos, show that a group belongs to the subject.
        """
        nearest, groups = self._find_nearest_subjects(photos), self.group_by_person(photos)
        supported = [
            group
            for group in groups
            if any(self.is_same_person(photos[index], stored_templates) for index in group)
        ]
        has_stored = len(stored_templates) > 0
        matched_ids: dict[int, int | None] = {}  # by the index of each misfiled photo
        for group in groups:
            best = max(
                (nearest[index] for index in group),
                key=lambda item: (
                    item.is_clear_match,
                    item.matched_template_id is not None,
                    item.cosine,
                ),
            )
            is_contradicted = has_stored or len(groups) > 1
            is_match = best.matched_template_id is not None
            if group not in supported and (best.is_clear_match or (is_match and is_contradicted)):
                matched_ids |= dict.fromkeys(group, best.matched_template_id)
        remaining = [group for group in groups if group[0] not in matched_ids]
        accepted = supported or _select_majority(remaining, has_stored=has_stored)
        conflicts = {}
        for group in groups:
            is_misfiled = group[0] in matched_ids
            shows_other_person = not is_misfiled and group not in accepted
            other_groups = [other for other in (*accepted, *remaining) if other != group]
            is_alone = len(groups) == 1 or group in accepted
            for index in group:
                conflicts[index] = TemplateConflict(
                    nearest[index].cosine,
                    matched_ids.get(index, nearest[index].matched_template_id),
                    group not in supported if has_stored else not is_alone,
                    is_misfiled,
                    shows_other_person,
                    other_groups[0][0] if shows_other_person else None,
                )
        return [conflicts[index] for index in range(len(photos))]


def _select_majority(groups: list[list[int]], *, has_stored: bool) -> list[list[int]]:
    """Return the only group, or a new subject's dominant one, as a list of at most one."""
    if len(groups) <= 1:
        return groups
    is_dominant = len(groups[0]) >= _MIN_MAJORITY_FRACTION * sum(map(len, groups))
    return groups[:1] if is_dominant and not has_stored else []
