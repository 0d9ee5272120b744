"""Gallery search with tilt re-ranking (Nikhal & Riggan, 2023).

The paper warps the top five gallery images by the probe's predicted tilt and ranks them by the new
scores alone, which loses accuracy when the prediction is poor. The default rule un-warps the probe
instead. If the first search is ambiguous, it refines the probe's template and searches again.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import cv2
import numpy as np

from standoff_models.arrays import Floats, l2_normalize
from standoff_models.calibration.estimator import FalseMatchEstimator
from standoff_models.calibration.normalization import COHORT_DEPTH
from standoff_models.calibration.whitening import compute_subject_means
from standoff_models.encoding import encoders, tilt
from standoff_models.encoding.modalities import ModalityModels
from standoff_models.encoding.probes import Probe
from standoff_models.matching.galleries import Ids, SearchableGallery
from standoff_models.matching.scores import ModalityScores
from standoff_models.matching.searches import RerankRule, SearchParameters
from standoff_models.matching.whitened import WhitenedSearch
from standoff_models.modalities import Modality

RESCORED_COUNT = 5
_PAPER_BLUR_SIGMA = 1.5  # pixels
_PAPER_RULE_REASON = "the scores of the paper's re-ranking rules have no calibration"


def _reorder_hits(ranking: ModalityScores, scores: Floats, order: Ids) -> ModalityScores:
    return replace(
        ranking,
        hits=replace(ranking.hits, scores=scores).select_rows(order),
        first_pass_scores=ranking.first_pass_scores[order],
    )


def _score_degraded_crops(
    models: ModalityModels, ranking: ModalityScores, rule: RerankRule
) -> Floats:
    """Rescore the top `RESCORED_COUNT` hits, with their crops degraded to match the probe.

    A hit without a crop keeps its score.
    """
    probe, hits = ranking.probe, ranking.hits
    scores = hits.scores[:RESCORED_COUNT].copy()
    stored_crops = ranking.gallery.load_crops(hits.ids[:RESCORED_COUNT])
    crops = {row: crop for row, crop in enumerate(stored_crops) if crop}
    if crops:
        preprocessing = models.networks.registry.get_preprocessing(models.gallery_role)
        chips = [
            crop.to_person(models.modality.gallery_modality).extract_chip(preprocessing)
            for crop in crops.values()
        ]
        if rule in (RerankRule.PAPER_BLUR, RerankRule.PAPER_BOTH):
            chips = [cv2.GaussianBlur(chip, (0, 0), _PAPER_BLUR_SIGMA) for chip in chips]
        field = None if rule is RerankRule.PAPER_BLUR else models.get_tilt_field(probe.best_frame)
        field = None if field is None else tilt.resize_field(field, chips[0].shape)
        templates = encoders.encode_chips(models.networks, models.gallery_role, chips, field)
        scores[list(crops)] = templates @ probe.template
    return scores


def _apply_paper_rule(
    models: ModalityModels, ranking: ModalityScores, rule: RerankRule
) -> ModalityScores:
    if not len(ranking.hits):
        return ranking
    scores, order = ranking.hits.scores.copy(), np.arange(len(ranking.hits))
    scores[:RESCORED_COUNT] = _score_degraded_crops(models, ranking, rule)
    order[:RESCORED_COUNT] = np.argsort(-scores[:RESCORED_COUNT])
    return replace(_reorder_hits(ranking, scores, order), reranked=True)


def _pool_subject_templates(ranking: ModalityScores) -> ModalityScores:
    """Score each subject by the better of its best template and the mean of its templates.

    The mean averages out the noise of each photo. The maximum keeps a different-looking photo, such
    as another outfit, from lowering the score.
    """
    hits = ranking.hits
    if ranking.gallery.template_count <= max(len(hits), ranking.gallery.subject_count):
        return ranking
    subjects, vectors = ranking.gallery.get_subject_templates(hits)
    if len(subjects) <= len(hits):
        return ranking
    means = l2_normalize(compute_subject_means(subjects, vectors, hits.subjects))
    mean_scores = means @ ranking.search_template
    # A mean lies nearer to its population than one photo does. Only the cohort bias of a face
    # corrects for that, so other modalities rank by the mean but decide by the best template.
    if ranking.probe.modality is Modality.FACE:
        vectors = np.where((mean_scores > hits.scores)[:, None], means, hits.vectors)
        ranking = replace(ranking, hits=replace(hits, vectors=vectors))
    scores = np.maximum(hits.scores, mean_scores)
    return _reorder_hits(ranking, scores, np.argsort(-scores, kind="stable"))


def rank_candidates(
    models: ModalityModels,
    estimator: FalseMatchEstimator | None,
    probes: Sequence[Probe],
    gallery: SearchableGallery,
    parameters: SearchParameters,
    cohort: SearchableGallery | None = None,
) -> list[ModalityScores]:
    """Search `gallery` for all `probes` in one batch, and re-rank by `parameters.rerank_rule`.

    Each ranking has at least `COHORT_DEPTH` hits, if the gallery has that many subjects. If
    `gallery` holds one claimed subject's references, `cohort` holds its gallery's other subjects.
    """
    rule, hit_count = parameters.rerank_rule, max(parameters.candidate_count, COHORT_DEPTH)
    templates = np.array([probe.template for probe in probes])
    whitened = None
    if rule.is_calibrated:
        whitened = WhitenedSearch.create_if_applicable(
            estimator,
            cohort or gallery,
            templates.shape[1],
            is_body=models.modality is Modality.BODY,
        )
    search_gallery = partial(whitened.search_gallery, gallery) if whitened else gallery.search
    first_pass_hits = search_gallery(templates, hit_count)
    rankings = [
        ModalityScores(
            probe=probe,
            gallery=gallery,
            hits=hits,
            first_pass_scores=hits.scores,
            search_template=template,
            reranked=False,
            estimator=estimator,
            d_prime=models.estimate_d_prime(probe),
            candidate_count=parameters.candidate_count,
            whitened_search=whitened,
            unreliable_reason="" if rule.is_calibrated else _PAPER_RULE_REASON,
        )
        for probe, hits, template in zip(probes, first_pass_hits, templates, strict=True)
    ]
    if not rule.is_calibrated:
        return [_apply_paper_rule(models, ranking, rule) for ranking in rankings]
    ambiguous_indices = [
        index
        for index, hits in enumerate(first_pass_hits)
        if rule is RerankRule.FUSED
        and len(hits)
        and models.should_refine(probes[index], hits.scores)
    ]
    if ambiguous_indices:
        refined = np.array([models.refine_template(probes[index]) for index in ambiguous_indices])
        refined_hits = search_gallery(refined, hit_count)
        for index, hits, template in zip(ambiguous_indices, refined_hits, refined, strict=True):
            first_pass_scores = hits.vectors @ templates[index]
            if whitened:
                whitening = whitened.statistics.whitening
                first_pass_scores = whitening.compute_cosines(templates[[index]], hits.vectors)[0]
            rankings[index] = replace(
                rankings[index],
                hits=hits,
                first_pass_scores=first_pass_scores,
                search_template=template,
                reranked=True,
            )
    if not whitened and (models.pools_templates or models.modality is Modality.FACE):
        return list(map(_pool_subject_templates, rankings))
    return rankings
