"""Validated request parameters, in the form that handlers pass to jobs."""

from dataclasses import dataclass

from standoff_models.matching.searches import RerankRule, SearchParameters
from standoff_models.modalities import Modality

DEFAULT_CANDIDATE_COUNT = 5


@dataclass(frozen=True)
class SearchOptions:
    """The caller's search options, before the gallery's defaults are applied."""

    candidate_count: int = DEFAULT_CANDIDATE_COUNT
    target_fpir: float | None = None  # None selects the gallery's default
    rerank_rule: RerankRule = RerankRule.FUSED
    include_crops: bool = False
    include_tilt: bool = False
    fpir_divisor: float = 1  # corrects for repeated searches of one track
    key_name: str = ""  # the calling API key; each key has its own camera means

    def build_parameters(self, default_fpir: float) -> SearchParameters:
        """Return the pipeline's parameters, with `default_fpir` if `target_fpir` is unset."""
        return SearchParameters(
            self.candidate_count,
            self.target_fpir or default_fpir,
            self.rerank_rule,
            self.fpir_divisor,
        )


@dataclass(frozen=True)
class SearchSpec:
    """A search without its probes. Requests with equal specs can share one gallery scan."""

    gallery_name: str
    modality: Modality
    options: SearchOptions
