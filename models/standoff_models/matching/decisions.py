"""Match decisions: score-level fusion of face and body, and decision-level fusion of spectra."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, zip_longest

import numpy as np

from standoff_models.matching.scores import ModalityScores
from standoff_models.matching.searches import (
    MatchDecision,
    ScoredCandidate,
    SearchParameters,
    SearchResult,
)

_DECISIVE_FACE_D_PRIME = 4  # at or above this, the face gets the whole target FPIR
_MIN_FACE_SHARE = 0.1
_DECISION_PRECEDENCE = (MatchDecision.MATCH, MatchDecision.UNDECIDED, MatchDecision.UNKNOWN)


def _allocate_fpir_shares(modality_scores: Sequence[ModalityScores]) -> list[float]:
    """Return each modality's share of the target FPIR. With a good face, the body gets none."""
    if len(modality_scores) == 1:
        return [1.0]
    face, body = modality_scores
    if body.estimates is None:
        return [1.0, 0.0]
    if face.estimates is None:
        return [0.0, 1.0 if face.d_prime < _DECISIVE_FACE_D_PRIME else 0.0]
    face_share = float(np.interp(face.d_prime, (0, _DECISIVE_FACE_D_PRIME), (_MIN_FACE_SHARE, 1)))
    return [face_share, 1 - face_share]


def _fuse_candidates(
    modality_scores: Sequence[ModalityScores], fpir_shares: Sequence[float]
) -> list[ScoredCandidate]:
    """Rank the candidates of all modalities by the sum of their log-likelihood ratios."""
    row_maps = [
        {int(scores.hits.subjects[row]): row for row in scores.candidate_rows}
        for scores in modality_scores
    ]
    fused = []
    for subject in {subject for rows in row_maps for subject in rows}:
        ratio_sum, ratios, candidates = 0.0, [], []
        for scores, rows, share in zip(modality_scores, row_maps, fpir_shares, strict=True):
            if subject in rows:
                ratio = scores.compute_log_likelihood_ratio(rows[subject])
                ratios.append(ratio)
                candidates.append(scores.build_candidate(rows[subject], share))
            else:  # Ranked below the last candidate, or not enrolled in this modality.
                ratio = min(0, scores.compute_log_likelihood_ratio(len(rows) - 1))
            ratio_sum += ratio
        strongest = candidates[ratios.index(max(ratios))]
        most_significant = min(
            (option for option in candidates if option.false_match_probability is not None),
            key=lambda option: option.false_match_probability or 0,
            default=strongest,
        )
        fused.append(
            replace(
                strongest,
                score=ratio_sum,
                false_match_probability=most_significant.false_match_probability,
                extrapolated=most_significant.extrapolated,
                modality_scores={option.modality: option.score for option in candidates},
            )
        )
    return sorted(fused, key=lambda candidate: (-candidate.score, candidate.subject))


def describe_unreachable_rate(min_fpir: float, target_fpir: float) -> str:
    """Return why `target_fpir` cannot be tested, or "" if it is at least `min_fpir`."""
    if min_fpir > target_fpir:
        return f"the estimate reaches a rate of {min_fpir:.1e} for a gallery of this size"
    return ""


def _get_undecided_reason(
    modality_scores: Sequence[ModalityScores], fpir_shares: Sequence[float], target_fpir: float
) -> str:
    """Return why no modality can be tested at `target_fpir`, or "" if one can."""
    min_fpirs = [
        scores.estimates.min_fpir / share
        for scores, share in zip(modality_scores, fpir_shares, strict=True)
        if scores.estimates and share
    ]
    if not min_fpirs:
        return modality_scores[0].undecided_reason
    return describe_unreachable_rate(min(min_fpirs), target_fpir)


def decide_match(
    modality_scores: Sequence[ModalityScores], parameters: SearchParameters
) -> SearchResult:
    """Return the top candidates, and decide whether the rank-1 candidate meets the target FPIR.

    `modality_scores` has one element, or a face's followed by a body's.
    """
    with_hits = [scores for scores in modality_scores if len(scores.hits)]
    if not with_hits:
        return SearchResult(MatchDecision.UNKNOWN, "", [])
    shares = [share / parameters.fpir_divisor for share in _allocate_fpir_shares(with_hits)]
    if len(with_hits) > 1:
        candidates = _fuse_candidates(with_hits, shares)[: parameters.candidate_count]
    else:
        rows = with_hits[0].candidate_rows[: parameters.candidate_count]
        candidates = [with_hits[0].build_candidate(row, shares[0]) for row in rows]
    reranked = any(scores.reranked for scores in with_hits)
    if reason := _get_undecided_reason(with_hits, shares, parameters.target_fpir):
        return SearchResult(MatchDecision.UNDECIDED, reason, candidates, reranked)
    probability = candidates[0].false_match_probability
    is_match = probability is not None and probability <= parameters.target_fpir
    decision = MatchDecision.MATCH if is_match else MatchDecision.UNKNOWN
    tested = [
        scores
        for scores, share in zip(with_hits, shares, strict=True)
        if share and scores.estimates
    ]
    decisive = min(tested, key=lambda scores: scores.probe.modality is not candidates[0].modality)
    return SearchResult(decision, "", candidates, reranked, decisive.rate_basis)


def merge_results(results: Sequence[SearchResult], candidate_count: int) -> SearchResult:
    """Combine one probe's results from several template spaces with the OR rule.

    Any MATCH gives MATCH, and UNKNOWN requires all to be UNKNOWN. The first result wins a tie. The
    spaces' scores are on different scales, so the candidates are interleaved by rank.
    """
    matches_first = sorted(results, key=lambda result: result.decision is not MatchDecision.MATCH)
    by_subject: dict[int, ScoredCandidate] = {}
    for candidate in chain(*zip_longest(*(result.candidates for result in matches_first))):
        if candidate:
            by_subject.setdefault(candidate.subject, candidate)
    decisive = min(results, key=lambda result: _DECISION_PRECEDENCE.index(result.decision))
    return replace(decisive, candidates=[*by_subject.values()][:candidate_count])
