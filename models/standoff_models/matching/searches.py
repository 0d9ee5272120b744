"""The parameters and the result of a search. This module imports no model code."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from standoff_models.modalities import Modality

DEFAULT_FPIR = 1e-3
MAX_FRAMES = 256


class RerankRule(Enum):
    FUSED = auto()
    OFF = auto()
    PAPER = auto()
    PAPER_BLUR = auto()
    PAPER_BOTH = auto()

    @property
    def is_calibrated(self) -> bool:
        """False for the paper's rules, which are for evaluation and have uncalibrated scores."""
        return self in (RerankRule.FUSED, RerankRule.OFF)


@dataclass(frozen=True)
class SearchParameters:
    candidate_count: int = 5
    target_fpir: float = DEFAULT_FPIR
    rerank_rule: RerankRule = RerankRule.FUSED
    # When several searches share target_fpir, as a track's do, this one gets 1 / fpir_divisor.
    fpir_divisor: float = 1


class MatchDecision(StrEnum):
    MATCH = "match"
    UNKNOWN = "unknown"
    UNDECIDED = "undecided"


class RateBasis(StrEnum):
    """What a false-match estimate rests on."""

    NONE = ""
    CALIBRATION = "calibration"
    CAMERA = "camera"  # the calibration, corrected by a named camera's mean template
    GALLERY = "gallery"  # the scores of the gallery's other subjects


@dataclass(frozen=True)
class ScoredCandidate:
    subject: int
    template_id: int
    score: float
    first_pass_score: float
    false_match_probability: float | None
    extrapolated: bool
    modality: Modality  # of the strongest evidence for this candidate
    modality_scores: dict[Modality, float]  # each modality's cosine, if several were fused


@dataclass(frozen=True)
class SearchResult:
    decision: MatchDecision
    reason: str  # why the decision is UNDECIDED, or ""
    candidates: list[ScoredCandidate]
    reranked: bool = False
    rate_basis: RateBasis = RateBasis.NONE

    @property
    def match(self) -> ScoredCandidate | None:
        """The rank-1 candidate if the decision is MATCH, otherwise None."""
        return self.candidates[0] if self.decision is MatchDecision.MATCH else None
