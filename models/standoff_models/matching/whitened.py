"""Searches in a gallery's whitened space, for the decisions that rest on the gallery itself."""

from dataclasses import dataclass, replace

import numpy as np

from standoff_models.arrays import Floats, l2_normalize
from standoff_models.calibration import gallery_rule
from standoff_models.calibration.estimator import FalseMatchEstimator
from standoff_models.calibration.gallery_rule import GalleryStatistics
from standoff_models.calibration.whitening import compute_subject_means
from standoff_models.matching.galleries import Hits, SearchableGallery

_SHORTLIST_LENGTH = 3 * (gallery_rule.COHORT_SIZE + 1) // 2
# Strangers often wear similar clothes, which gives bodies a heavier tail than a gallery's few
# self-searches can show. These are the highest tail exponents with one and six crops per subject.
_BODY_EXPONENT_LIMITS = (1, 6), (0.4, 0.55)


def uses_gallery_rule(estimator: FalseMatchEstimator | None, subject_count: int) -> bool:
    """Return whether the gallery rule, rather than `estimator`, applies at `subject_count`."""
    is_preferred = estimator is None or estimator.calibration.gallery_exponent is not None
    return is_preferred and subject_count >= gallery_rule.MIN_SUBJECT_COUNT


@dataclass(frozen=True)
class WhitenedSearch:
    """Ranks subjects by whitened cosine, and estimates rates against the subjects of `cohort`."""

    cohort: SearchableGallery
    statistics: GalleryStatistics

    @classmethod
    def create_if_applicable(
        cls,
        estimator: FalseMatchEstimator | None,
        cohort: SearchableGallery,
        dimension: int,
        *,
        is_body: bool = False,
    ) -> WhitenedSearch | None:
        """Return the search of `cohort`, or None if the gallery rule does not apply to it."""
        if not uses_gallery_rule(estimator, cohort.subject_count):
            return None
        if (statistics := cohort.get_statistics(dimension)) is None:
            return None
        exponents = [statistics.tail_exponent]
        if estimator and estimator.calibration.gallery_exponent is not None:
            exponents.append(estimator.calibration.gallery_exponent)
        if is_body:
            crops_per_subject = statistics.template_count / statistics.checked_count
            exponents.append(float(np.interp(crops_per_subject, *_BODY_EXPONENT_LIMITS)))
        return cls(cohort, replace(statistics, tail_exponent=min(exponents)))

    @property
    def undecided_reason(self) -> str:
        """Why the gallery failed its self-check, or "" if it passed."""
        if self.statistics.tail_exponent >= gallery_rule.MIN_TAIL_EXPONENT:
            return ""
        return (
            "the gallery's subjects match one another too often for a rate to be estimated; "
            "see standoff subjects flagged"
        )

    def search_gallery(
        self, gallery: SearchableGallery, templates: Floats, count: int
    ) -> list[Hits]:
        """Return at least `count` subjects and their cohort for each of `templates`, best first.

        A subject is scored by its mean template. Its best one has a much heavier non-mated tail.
        """
        whitening, results = self.statistics.whitening, []
        queries = l2_normalize(whitening.build_queries(templates))
        shortlists = gallery.search(queries, max(count, _SHORTLIST_LENGTH))
        for template, hits in zip(templates, shortlists, strict=True):
            means = hits.vectors
            if len(hits) and gallery.template_count > gallery.subject_count:
                means = compute_subject_means(*gallery.get_subject_templates(hits), hits.subjects)
            scores = whitening.compute_cosines(template[None], means)[0]
            results.append(replace(hits, scores=scores).select_rows(np.argsort(-scores)))
        return results

    def estimate_rates(
        self, gallery: SearchableGallery, template: Floats, hits: Hits
    ) -> tuple[list[float], list[float]]:
        """Return the FPIR and the FMR at each of `hits`, from the search of `gallery`.

        A `gallery` other than the cohort holds the references of one claimed subject.
        """
        if gallery is self.cohort:
            cohort_scores = hits.scores[1:]
        else:
            cohort_scores = self.search_gallery(self.cohort, template[None], 1)[0].scores
        if len(cohort_scores) < gallery_rule.MIN_SUBJECT_COUNT // 2:  # erased during the search
            return [1.0] * len(hits), [1.0] * len(hits)
        is_complete = len(cohort_scores) + 1 < _SHORTLIST_LENGTH
        subject_count = len(cohort_scores) + 1 if is_complete else self.cohort.subject_count
        fpirs, fmrs = self.statistics.estimate_rates(hits.scores, cohort_scores, subject_count)
        return (fpirs if gallery is self.cohort else fmrs), fmrs
