"""Matches against FPIR over a range of target rates, under one or two calibrations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rich.table import Table

from standoff_models.evaluation.trials import ProbeAttempt, Trial, map_parallel
from standoff_models.matching.searches import RerankRule, SearchParameters
from standoff_models.pipeline import Pipeline

TARGET_FPIRS = (1e-1, 1e-2, 1e-3, 1e-4)  # in descending order


@dataclass(frozen=True)
class OperatingPoint:
    """The decisions at one target FPIR. The fields are JSON keys."""

    fpir: float
    matched: float | None  # the share of mated searches; None if there were none
    strangers_matched: float  # the share of non-mated searches


@dataclass(frozen=True)
class MatchDepths:
    """The number of `TARGET_FPIRS` at which a probe's searches give a match."""

    mated: int | None  # None if the probe is the enrolled photo itself
    non_mated: int


def measure_match_depths(
    trial: Trial,
    pipeline: Pipeline,
    attempts: Sequence[ProbeAttempt],
    rule: RerankRule = RerankRule.FUSED,
) -> list[MatchDepths]:
    """Search each attempt with and without its subject, deciding with `pipeline`."""

    def count_matches(attempt: ProbeAttempt, *, is_mated: bool) -> int:
        if attempt.probe is None:
            return 0
        subject = trial.subject_columns[attempt.subject_id]
        galleries = trial.galleries if is_mated else trial.exclude_subject(subject)
        for depth, fpir in enumerate(TARGET_FPIRS):
            (result,) = pipeline.identify(
                [attempt.probe], galleries, SearchParameters(1, fpir, rule)
            )
            if result.match is None or (is_mated and result.match.subject != subject):
                return depth
        return len(TARGET_FPIRS)

    def measure_attempt(attempt: ProbeAttempt) -> MatchDepths:
        is_enrolled = attempt.sample.paths in trial.enrolled_paths
        mated = None if is_enrolled else count_matches(attempt, is_mated=True)
        return MatchDepths(mated, count_matches(attempt, is_mated=False))

    return map_parallel(measure_attempt, attempts, "Comparing rates")


def compute_operating_points(depths: Sequence[MatchDepths]) -> list[OperatingPoint]:
    """Return the operating point at each of `TARGET_FPIRS`."""
    mated = [item.mated for item in depths if item.mated is not None]
    return [
        OperatingPoint(
            fpir,
            sum(depth > index for depth in mated) / len(mated) if mated else None,
            sum(item.non_mated > index for item in depths) / max(len(depths), 1),
        )
        for index, fpir in enumerate(TARGET_FPIRS)
    ]


def build_operating_table(
    curves: Mapping[str, Sequence[OperatingPoint]], searches_per_day: int | None
) -> Table:
    """Return a table with a row per target FPIR. The keys of `curves` suffix their columns."""
    table = Table("Stated FPIR %", box=None)
    for quantity in ("Matched %", "Strangers matched %"):
        for label in curves:
            table.add_column(f"{quantity} {label}".strip())
    if searches_per_day:
        table.add_column("False alarms a day, as stated")
    for points in zip(*curves.values(), strict=True):
        cells = [f"{100 * points[0].fpir:g}"]
        cells += ["-" if item.matched is None else f"{100 * item.matched:.1f}" for item in points]
        cells += [f"{100 * item.strangers_matched:.2f}" for item in points]
        if searches_per_day:
            cells.append(f"{points[0].fpir * searches_per_day:,g}")
        table.add_row(*cells)
    return table
