"""The server's decisions for each probe, in one mated and one non-mated search."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from standoff_models.evaluation.metrics import RateEstimate
from standoff_models.evaluation.trials import ProbeAttempt, Trial, map_parallel
from standoff_models.matching.searches import MatchDecision, SearchParameters

_SIZE_BIN_EDGES = (0, 24, 40, 64, 100)  # the lower bound of each bin, in pixels
_NO_FACE_LABEL = "none found"


@dataclass(frozen=True)
class ProbeOutcome:
    subject_id: str
    size: float | None  # None if no face was found in the probe
    matched_subject_id: str | None  # the match of the mated search
    non_mated_match: bool  # whether the search without the probe's subject gave a match
    undecided_reason: str


def decide_attempts(
    trial: Trial, attempts: Sequence[ProbeAttempt], parameters: SearchParameters
) -> list[ProbeOutcome]:
    """Identify each attempt twice: with its subject enrolled, and with its subject left out."""
    subject_ids = list(trial.subject_columns)

    def decide_attempt(attempt: ProbeAttempt) -> ProbeOutcome:
        if (probe := attempt.probe) is None:
            return ProbeOutcome(attempt.subject_id, None, None, False, "")
        others = trial.exclude_subject(trial.subject_columns[attempt.subject_id])
        (mated,) = trial.pipeline.identify([probe], trial.galleries, parameters)
        (non_mated,) = trial.pipeline.identify([probe], others, parameters)
        return ProbeOutcome(
            attempt.subject_id,
            probe.best_frame.quality.size,
            subject_ids[mated.match.subject] if mated.match else None,
            non_mated.decision is MatchDecision.MATCH,
            mated.reason,
        )

    return map_parallel(decide_attempt, attempts, "Deciding")


def tally_outcomes(outcomes: Sequence[ProbeOutcome]) -> dict[str, RateEstimate]:
    """Return the rate of each outcome. The first three, of the mated searches, sum to one."""
    match_count = sum(outcome.matched_subject_id == outcome.subject_id for outcome in outcomes)
    miss_count = sum(outcome.matched_subject_id is None for outcome in outcomes)
    counts = {
        "matched": match_count,
        "missed": miss_count,
        "wrongly named": len(outcomes) - match_count - miss_count,
        "strangers matched": sum(outcome.non_mated_match for outcome in outcomes),
    }
    subject_count = len({outcome.subject_id for outcome in outcomes})
    return {
        name: RateEstimate.from_counts(count, len(outcomes), subject_count)
        for name, count in counts.items()
    }


def _get_size_label(size: float | None) -> str:
    if size is None:
        return _NO_FACE_LABEL
    labels = (f"{low}-{high - 1} px" for low, high in pairwise(_SIZE_BIN_EDGES) if size < high)
    return next(labels, f"{_SIZE_BIN_EDGES[-1]} px or more")


def tally_by_size(outcomes: Sequence[ProbeOutcome]) -> dict[str, dict[str, RateEstimate]]:
    """Return `tally_outcomes` for each size bin, in ascending order of size."""
    bins: dict[str, list[ProbeOutcome]] = {}
    for outcome in sorted(outcomes, key=lambda outcome: outcome.size or 0):
        bins.setdefault(_get_size_label(outcome.size), []).append(outcome)
    return {label: tally_outcomes(members) for label, members in bins.items()}


def describe_outcomes(outcomes: Sequence[ProbeOutcome], target_fpir: float) -> str:
    """Return a prose summary of `outcomes`, for the terminal and the report."""
    rates = tally_outcomes(outcomes)
    counts = {name: round(rate.value * rate.count) for name, rate in rates.items()}
    text = (
        f"At a stated false-alarm rate of {100 * target_fpir:g}%, of {len(outcomes)} probes of "
        f"enrolled people the server would match {counts['matched']}, miss {counts['missed']} and "
        f"wrongly name {counts['wrongly named']}. Searched as strangers, "
        f"{counts['strangers matched']} would match somebody."
    )
    if reasons := [outcome.undecided_reason for outcome in outcomes if outcome.undecided_reason]:
        text += f" Of the misses, {len(reasons)} are undecided: {reasons[0]}."
    return text
