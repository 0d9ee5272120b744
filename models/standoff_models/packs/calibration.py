"""The manifest schema of a calibration: non-mated distributions of the normalized score.

A tail stores the scores that non-mated searches exceed at log-spaced rates. Below the last rate
with enough observed events it is extrapolated as an exponential, which decays more slowly than real
tails do and so overestimates the FPIR.

Field names are manifest keys, in which a "lead" is a normalized score.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from functools import cached_property
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from standoff_models.packs.roles import Role

# Change a version whenever the code that it identifies changes, to invalidate older calibrations.
RULE_VERSION = "lead-1"  # calibration.normalization
RANKING_VERSION = "refined-3"  # a probe's final template: encoding and matching.ranking
QUANTILES_PER_DECADE = 4
EXTRAPOLATED_DECADES = 5


class ProbeCondition(NamedTuple):
    """The probe properties that change the non-mated score distribution."""

    blurred: bool = False
    track: bool = False


class StrictModel(BaseModel):
    """An immutable manifest object that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class ScoreTail(StrictModel):
    """The distribution of non-mated rank-1 scores for one probe condition and gallery size."""

    blurred: bool = False
    track: bool = False
    subjects: PositiveInt
    leads: Annotated[list[float], Field(min_length=2)]  # leads[i] has an FPIR of 10^(-i / 4)
    lead_per_decade: PositiveFloat

    @model_validator(mode="after")
    def _validate_order(self) -> Self:
        if self.leads != sorted(self.leads):
            raise ValueError(f"leads must be in ascending order, got {self.leads}")
        return self

    @property
    def condition(self) -> ProbeCondition:
        return ProbeCondition(self.blurred, self.track)

    @property
    def min_observed_fpir(self) -> float:
        """The lowest FPIR that is based on observed searches."""
        return float(10 ** (-(len(self.leads) - 1) / QUANTILES_PER_DECADE))

    @property
    def min_fpir(self) -> float:
        """The lowest FPIR that the extrapolation supports."""
        return self.min_observed_fpir / 10.0**EXTRAPOLATED_DECADES

    def estimate_fpir(self, normalized_score: float) -> float:
        """Return the probability that a non-mated search reaches `normalized_score` at rank 1."""
        if normalized_score > self.leads[-1]:
            decades = (normalized_score - self.leads[-1]) / self.lead_per_decade
            return self.min_observed_fpir / math.pow(10, min(decades, EXTRAPOLATED_DECADES))
        if not (upper_index := bisect_left(self.leads, normalized_score)):
            return 1.0
        lower, upper = self.leads[upper_index - 1 : upper_index + 1]
        position = upper_index - (upper - normalized_score) / (upper - lower)
        return math.pow(10, -position / QUANTILES_PER_DECADE)

    def compute_threshold(self, fpir: float) -> float:
        """Return the normalized score that has this `fpir`. It inverts `estimate_fpir`."""
        extrapolation = max(0, math.log10(self.min_observed_fpir / fpir)) * self.lead_per_decade
        position = -math.log10(fpir) * QUANTILES_PER_DECADE
        return float(np.interp(position, range(len(self.leads)), self.leads)) + extrapolation


class ModelChecksums(StrictModel):
    weights: str
    preprocessing: str
    front: str | None = None
    crowds: str | None = None  # the cohort centroids


class CalibrationBasis(StrictModel):
    """The code versions and models that a calibration's scores depend on."""

    rule: str
    ranking: str
    models: dict[Role, ModelChecksums]

    def list_differences(self, other: CalibrationBasis) -> list[str]:
        """Return the names of the versions and model roles that differ from `other`."""
        versions = [name for name in ("rule", "ranking") if vars(self)[name] != vars(other)[name]]
        roles = sorted(self.models.keys() | other.models.keys())
        return versions + [
            role for role in roles if self.models.get(role) != other.models.get(role)
        ]


class Calibration(StrictModel):
    """One modality's score tails, with the basis that they were fitted on."""

    source: str
    basis: CalibrationBasis
    least_quality: float  # A probe of lower quality gets no estimate.
    tails: Annotated[list[ScoreTail], Field(min_length=1)]
    # If set, the gallery rule decides where it can, with at most this tail exponent.
    gallery_exponent: Annotated[float, Field(ge=0, le=1)] | None = None

    @cached_property
    def _tails_by_condition(self) -> dict[ProbeCondition, list[ScoreTail]]:
        """Each condition's tails, in descending order of gallery size."""
        by_condition = defaultdict(list)
        for tail in sorted(self.tails, key=lambda tail: -tail.subjects):
            by_condition[tail.condition].append(tail)
        return dict(by_condition)

    def select_tails(self, condition: ProbeCondition, subject_count: int) -> list[ScoreTail]:
        """Return the tail of `condition` for the largest size that is at most `subject_count`.

        If `condition` was not measured, return one tail per condition: the caller takes the worst.
        """
        by_condition = self._tails_by_condition
        groups = [by_condition[condition]] if condition in by_condition else by_condition.values()
        return [
            next((tail for tail in tails if tail.subjects <= subject_count), tails[-1])
            for tails in groups
        ]

    @cached_property
    def min_subject_count(self) -> int:
        """The smallest gallery size that gets an estimate."""
        return min(tail.subjects for tail in self.tails)

    def describe_mismatch(self, basis: CalibrationBasis) -> str:
        """Return why this calibration is invalid for `basis`, or "" if it is valid."""
        differences = self.basis.list_differences(basis)
        return f"it was fitted with another {', '.join(differences)}" if differences else ""


class CosineCalibration(StrictModel):
    """A calibration of manifest format 1. It stays in its pack, and is reported as stale."""

    source: str
    models: str
    tails: list[dict[str, Any]]

    def describe_mismatch(self, basis: CalibrationBasis) -> str:
        """Return why this calibration is invalid, which it is for every `basis`."""
        return "it was fitted with another rule, which judged by the cosine alone"
