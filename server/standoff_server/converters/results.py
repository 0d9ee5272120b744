"""Search results whose candidates have been resolved to stored subjects."""

from dataclasses import dataclass

from standoff_models.arrays import Floats
from standoff_models.encoding.probes import Probe
from standoff_models.matching.searches import MatchDecision, ScoredCandidate
from standoff_server.store.repositories.subjects import SubjectRecord


@dataclass(frozen=True)
class ResolvedCandidate:
    """A scored candidate with the subject and photo that own its template."""

    scored: ScoredCandidate
    subject: SubjectRecord | None  # None when verifying against a reference image
    photo_id: int = 0
    crop: bytes = b""


@dataclass(frozen=True)
class IdentificationResult:
    """The decision for one probe, with everything that its response message reports."""

    decision: MatchDecision
    reason: str
    candidates: list[ResolvedCandidate]
    probe: Probe
    target_fpir: float
    reranked: bool
    tilt_field: Floats | None = None
    rate_basis: str = ""

    @property
    def payload_bytes(self) -> int:
        """The size of the candidates' crops and metadata, the only parts with no small bound."""
        return sum(
            len(candidate.crop) + len(candidate.subject.metadata.encode())
            for candidate in self.candidates
            if candidate.subject
        )
