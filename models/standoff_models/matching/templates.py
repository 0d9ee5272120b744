"""False-match estimates for enrolled templates, in calibrated and uncalibrated spaces alike."""

import numpy as np

from standoff_models.arrays import Floats
from standoff_models.calibration.estimator import FalseMatchEstimator, ProbeFeatures, compound_rate
from standoff_models.calibration.normalization import COHORT_DEPTH
from standoff_models.matching.galleries import Hits, InMemoryGallery, SearchableGallery
from standoff_models.matching.whitened import WhitenedSearch


def _estimate_calibrated_fpir(
    estimator: FalseMatchEstimator | None, template: Floats, hits: Hits, gallery: SearchableGallery
) -> float | None:
    if estimator is None or len(hits) < estimator.calibration.min_subject_count:
        return None
    estimates = estimator.estimate_search(
        ProbeFeatures(template), hits.vectors, 1, gallery.subject_count, gallery.template_count
    )
    return compound_rate(estimates.base_fpirs[0], estimates.trial_multiplier)


def search_templates(
    estimator: FalseMatchEstimator | None, templates: Floats, gallery: SearchableGallery
) -> list[tuple[Hits, float | None]]:
    """Return the hits of each of `templates`, with the rank-1 FPIR if it can be estimated."""
    if search := WhitenedSearch.create_if_applicable(estimator, gallery, templates.shape[1]):
        return [
            (hits, search.estimate_rates(gallery, template, hits)[0][0] if len(hits) else None)
            for template, hits in zip(
                templates, search.search_gallery(gallery, templates, 1), strict=True
            )
        ]
    return [
        (hits, _estimate_calibrated_fpir(estimator, template, hits, gallery))
        for template, hits in zip(templates, gallery.search(templates, COHORT_DEPTH), strict=True)
    ]


def compare_template(
    estimator: FalseMatchEstimator | None,
    template: Floats,
    references: Floats,
    gallery: SearchableGallery,
) -> float | None:
    """Return the FMR of `template` against one subject's `references`, if it can be estimated.

    `gallery` supplies the cohort, and must omit that subject.
    """
    if search := WhitenedSearch.create_if_applicable(estimator, gallery, len(template)):
        subject = InMemoryGallery(references, np.zeros(len(references), np.int64), [])
        (hits,) = search.search_gallery(subject, template[None], 1)
        return search.estimate_rates(subject, template, hits)[1][0]
    if estimator is None or estimator.calibration.min_subject_count > 1:
        return None
    return min(estimator.estimate_pairs(ProbeFeatures(template), references))
