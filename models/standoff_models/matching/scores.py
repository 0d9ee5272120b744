"""One probe's ranked hits in one modality, and the false-match estimates derived from them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist

from standoff_models.arrays import Floats
from standoff_models.calibration import gallery_rule
from standoff_models.calibration.estimator import (
    FalseMatchEstimates,
    FalseMatchEstimator,
    ProbeFeatures,
    compound_rate,
)
from standoff_models.calibration.normalization import COHORT_DEPTH
from standoff_models.encoding.probes import Probe
from standoff_models.matching.galleries import Hits, InMemoryGallery, SearchableGallery
from standoff_models.matching.searches import RateBasis, ScoredCandidate
from standoff_models.matching.whitened import WhitenedSearch
from standoff_models.modalities import Modality

# The prior probability of a clothing change since enrollment, which makes a body uninformative.
_CLOTHING_CHANGE_PRIOR = 0.3
_STANDARD_NORMAL = NormalDist()
_MIN_UNCALIBRATED_QUALITY = 0.05  # A blank chip, or a box with no detectable face, has quality 0.


def describe_missing_calibration(
    estimator: FalseMatchEstimator | None, modality: Modality, subject_count: int
) -> str:
    """Return why `estimator` does not cover `subject_count` subjects, or "" if it does."""
    if estimator is None:
        return (
            f"these {modality} scores have no calibration, so a decision needs a gallery of "
            f"{gallery_rule.MIN_SUBJECT_COUNT} or more subjects; see standoff calibrate"
        )
    if subject_count < (min_count := estimator.calibration.min_subject_count):
        return f"the calibration needs {min_count} or more subjects; see standoff calibrate"
    return ""


@dataclass(frozen=True)
class ModalityScores:
    """The ranking of one gallery for one probe. Estimates are computed on first use."""

    probe: Probe
    gallery: SearchableGallery
    hits: Hits  # the candidates, then the rest of the cohort
    first_pass_scores: Floats  # each hit's score before re-ranking
    search_template: Floats  # used in the final search; the decision is based on its cosines
    reranked: bool
    estimator: FalseMatchEstimator | None
    d_prime: float  # the expected mated score, in standard deviations above the non-mated mean
    candidate_count: int
    whitened_search: WhitenedSearch | None = None  # set if the gallery rule decides
    camera_mean: Floats | None = None
    unreliable_reason: str = ""  # why no rule holds for this probe and these references

    @property
    def candidate_rows(self) -> range:
        return range(min(self.candidate_count, len(self.hits)))

    @property
    def probe_features(self) -> ProbeFeatures:
        norm = self.probe.best_frame.embedding_norm
        return ProbeFeatures(self.search_template, self.probe.condition, norm, self.camera_mean)

    @property
    def rate_basis(self) -> RateBasis:
        if self.whitened_search:
            return RateBasis.GALLERY
        return RateBasis.CALIBRATION if self.camera_mean is None else RateBasis.CAMERA

    @cached_property
    def undecided_reason(self) -> str:
        """Why no rate can be estimated for this search, or "" if one can."""
        if self.unreliable_reason:
            return self.unreliable_reason
        if error := self.probe.spectrum_error:
            return str(error)
        quality = self.probe.best_frame.quality.overall
        if self.whitened_search:
            if quality < _MIN_UNCALIBRATED_QUALITY:
                return f"the probe's quality is {quality:.2f}, below {_MIN_UNCALIBRATED_QUALITY}"
            return self.whitened_search.undecided_reason
        if self.estimator and quality < self.estimator.calibration.least_quality:
            return "the probe is of lower quality than any that the calibration has seen"
        return describe_missing_calibration(self.estimator, self.probe.modality, len(self.hits))

    @cached_property
    def _gallery_rates(self) -> tuple[list[float], list[float]]:
        assert self.whitened_search is not None
        return self.whitened_search.estimate_rates(self.gallery, self.search_template, self.hits)

    @cached_property
    def estimates(self) -> FalseMatchEstimates | None:
        """The candidates' false-match estimates, or None if there is an `undecided_reason`."""
        if self.undecided_reason:
            return None
        if self.whitened_search:
            fpirs, checked_count = (
                self._gallery_rates[0],
                self.whitened_search.statistics.checked_count,
            )
            extrapolated = [fpir * checked_count < 1 for fpir in fpirs]
            return FalseMatchEstimates(fpirs, extrapolated, 1, gallery_rule.MIN_FPIR)
        assert self.estimator is not None
        return self.estimator.estimate_search(
            self.probe_features,
            self.hits.vectors,
            self.candidate_count,
            self.gallery.subject_count,
            self.gallery.template_count,
        )

    @cached_property
    def _pair_fmrs(self) -> list[float]:
        """The FMR at each candidate's score. Without a one-to-one tail, rank approximates it."""
        estimator = self.estimator
        if self.estimates and self.whitened_search:
            return [max(fmr, gallery_rule.MIN_FPIR) for fmr in self._gallery_rates[1]]
        if not (estimator and self.estimates) or estimator.calibration.min_subject_count > 1:
            template_count = max(self.gallery.template_count, 1)
            return [(row + 0.5) / template_count for row in self.candidate_rows]
        vectors = self.hits.vectors[: self.candidate_count]
        return estimator.estimate_pairs(self.probe_features, vectors)

    def compute_log_likelihood_ratio(self, row: int) -> float:
        """Return log P(score | mated) / P(score | non-mated), for equal-variance Gaussians."""
        z_score = -_STANDARD_NORMAL.inv_cdf(min(self._pair_fmrs[row], 0.99))
        ratio = self.d_prime * (z_score - self.d_prime / 2)
        if self.probe.modality is Modality.BODY:
            return math.log(_CLOTHING_CHANGE_PRIOR + (1 - _CLOTHING_CHANGE_PRIOR) * math.exp(ratio))
        return ratio

    def build_candidate(self, row: int, fpir_share: float) -> ScoredCandidate:
        """Return the candidate at `row`, for a search that has `fpir_share` of the target FPIR.

        The false-match probability is scaled to be comparable with the whole target FPIR. It is
        None if `fpir_share` is 0.
        """
        probability, extrapolated = None, False
        if fpir_share and (estimates := self.estimates):
            trial_count = estimates.trial_multiplier / fpir_share
            probability = compound_rate(estimates.base_fpirs[row], trial_count)
            extrapolated = estimates.extrapolated[row]
        return ScoredCandidate(
            subject=int(self.hits.subjects[row]),
            template_id=int(self.hits.ids[row]),
            score=float(self.hits.scores[row]),
            first_pass_score=float(self.first_pass_scores[row]),
            false_match_probability=probability,
            extrapolated=extrapolated,
            modality=self.probe.modality,
            modality_scores={},
        )


def apply_camera_mean(scores: ModalityScores, camera_mean: Floats | None) -> ModalityScores:
    """Correct `scores` for a shared lens, if the gallery is too small to reveal one.

    Without a `camera_mean`, a distorted reference makes the search undecided.
    """
    if camera_mean is not None:
        is_small = len(scores.hits) < COHORT_DEPTH
        return replace(scores, camera_mean=camera_mean) if is_small else scores
    if isinstance(scores.gallery, InMemoryGallery) and scores.gallery.is_distorted:
        reason = (
            "the reference is distorted, so a stranger seen through the same lens could match it; "
            "use an undistorted reference, or name the camera"
        )
        return replace(scores, unreliable_reason=reason)
    return scores
