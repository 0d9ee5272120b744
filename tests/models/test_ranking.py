"""The pipeline's search: re-ranking of ambiguous results, and fusion of two template spaces."""

import numpy as np
import pytest

from standoff_models.arrays import l2_normalize
from standoff_models.detection.people import InputImage
from standoff_models.matching.galleries import InMemoryGallery
from standoff_models.matching.searches import RerankRule, SearchParameters
from standoff_models.modalities import Modality
from tests.support import ENROLLED, load_degraded_photo, load_photo, make_unit_vectors

FACE, THERMAL, THERMAL_TO_THERMAL = Modality.FACE, Modality.THERMAL, Modality.THERMAL_TO_THERMAL


def encode_degraded_probe(pipeline, subject_id, condition):
    return pipeline.encode_probe(FACE, map(InputImage, load_degraded_photo(subject_id, condition)))


def encode_gallery_templates(pipeline, photo_index):
    models = pipeline.modalities[FACE]
    images = (InputImage(load_photo(subject_id, photo_index)) for subject_id in ENROLLED)
    return np.array(
        [models.encode_gallery_template(models.locate_primary(image)) for image in images]
    )


def make_gallery(templates):
    return InMemoryGallery(np.array(templates), np.arange(len(templates)), [None] * len(templates))


def rank_templates(pipeline, probe, templates):
    return pipeline.score_candidates([probe], make_gallery(templates), SearchParameters())[0]


def test_unambiguous_search_is_not_reranked(pipeline):
    probe = encode_degraded_probe(pipeline, ENROLLED[0], "tilt-heavy")
    mated = encode_gallery_templates(pipeline, 1)[0]
    assert not rank_templates(pipeline, probe, [mated, *make_unit_vectors(3)]).reranked
    assert probe.best_frame.auxiliary_template is None


def test_reranking_breaks_most_first_pass_ties_in_favor_of_the_mate(pipeline):
    """The gallery is built from clean photos and the first-pass template, not the refined one."""
    templates = encode_gallery_templates(pipeline, 1)
    rank1_subjects = []
    for index, subject_id in enumerate(ENROLLED):
        probe = encode_degraded_probe(pipeline, subject_id, "tilt-heavy")
        mated, other = templates[index], templates[index - 1]
        # Rotate another subject's template toward the probe until it ties with the mate.
        cosine = mated @ probe.template
        residual = l2_normalize(other - (other @ probe.template) * probe.template)
        non_mated = cosine * probe.template + np.sqrt(1 - cosine**2) * residual
        ranking = rank_templates(pipeline, probe, [non_mated, mated])
        assert ranking.reranked
        assert ranking.first_pass_scores == pytest.approx([cosine, cosine], abs=1e-4)
        expected_scores = ranking.hits.vectors @ ranking.search_template
        assert ranking.hits.scores == pytest.approx(expected_scores, abs=1e-5)
        rank1_subjects.append(int(ranking.hits.subjects[0]))
    # Measured: 17 of 20. An uninformative refinement reaches 15 with a probability of 2%.
    assert rank1_subjects.count(1) >= 15


def test_track_pixel_fusion_increases_the_margin_over_the_best_non_mated_score(pipeline):
    models, templates = pipeline.modalities[FACE], encode_gallery_templates(pipeline, 1)

    def compute_margin(template, mated_index):
        scores = templates @ template
        return scores[mated_index] - np.delete(scores, mated_index).max()

    probes = (encode_degraded_probe(pipeline, name, "tilt-heavy-track") for name in ENROLLED)
    gains = [
        compute_margin(models.refine_template(probe), index) - compute_margin(probe.template, index)
        for index, probe in enumerate(probes)
    ]
    assert np.mean(gains) > 0.005


def test_mean_of_a_subjects_faces_lowers_its_false_match_probability(pipeline):
    probe = pipeline.encode_probe(FACE, [InputImage(load_photo(ENROLLED[0]))])
    photos = l2_normalize(probe.template + 2 * make_unit_vectors(3, 1))
    templates = np.concatenate([photos, make_unit_vectors(20)])
    pooled, separate = (
        pipeline.identify(
            [probe], {FACE: InMemoryGallery(templates, subjects, [])}, SearchParameters()
        )[0].candidates[0]
        for subjects in (np.maximum(np.arange(23), 2), np.arange(23))
    )
    assert pooled.score > separate.score + 0.1
    assert pooled.false_match_probability < separate.false_match_probability / 10


def test_thermal_probe_splits_the_fpir_between_non_empty_template_spaces(pipeline):
    probe = pipeline.encode_probe(THERMAL, [InputImage(load_photo(ENROLLED[0]), aligned=True)])
    visible = make_gallery([probe.template, *make_unit_vectors(19)])
    thermal, empty = make_gallery(make_unit_vectors(20, 1)), make_gallery(make_unit_vectors(0))

    def get_match(galleries, fpir_divisor=1):
        parameters = SearchParameters(rerank_rule=RerankRule.OFF, fpir_divisor=fpir_divisor)
        return pipeline.identify([probe], galleries, parameters)[0].match

    full_share, half_share = get_match({THERMAL: visible}), get_match({THERMAL: visible}, 2)
    assert half_share.false_match_probability > full_share.false_match_probability
    assert get_match({THERMAL: visible, THERMAL_TO_THERMAL: empty}) == full_share
    assert get_match({THERMAL: visible, THERMAL_TO_THERMAL: thermal}) == half_share
    with pytest.raises(ValueError, match=r"thermal_to_thermal or thermal, got \['face'\]"):
        get_match({FACE: visible})
