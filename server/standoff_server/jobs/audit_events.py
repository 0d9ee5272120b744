"""The side effects of a search: subjects to list in the audit log, and matches to store."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

from standoff_models.imaging.images import encode_jpeg
from standoff_models.matching.searches import MatchDecision
from standoff_server.converters import validation
from standoff_server.converters.results import IdentificationResult, ResolvedCandidate
from standoff_server.store.audit import Involvement
from standoff_server.store.repositories.galleries import GalleryRecord
from standoff_server.store.repositories.matches import MatchDetails, NewMatch, SightingSpan

_CHIP_JPEG_QUALITY = 95  # A probe's chip is small, and the review page enlarges it.

SubjectInvolvement = tuple[Involvement, str]  # The string is the subject's pseudonym.


@dataclass(frozen=True)
class ReviewableMatch:
    """A match in a gallery that retains matches as reviews, sightings or both."""

    gallery: GalleryRecord
    new_match: NewMatch


def iter_involvements(
    result: IdentificationResult, candidate: ResolvedCandidate, non_match_involvement: Involvement
) -> Iterator[SubjectInvolvement]:
    """Yield each way in which `result` discloses `candidate`."""
    if candidate.subject:
        pseudonym = candidate.subject.pseudonym
        is_match = result.decision is MatchDecision.MATCH and candidate is result.candidates[0]
        yield (Involvement.MATCHED if is_match else non_match_involvement), pseudonym
        if candidate.crop:
            yield Involvement.CROP, pseudonym


def _build_reviewable_match(
    gallery: GalleryRecord, result: IdentificationResult, camera: str, span: SightingSpan | None
) -> ReviewableMatch:
    rank1_candidate, best_frame = result.candidates[0], result.probe.best_frame
    assert rank1_candidate.subject is not None
    picture = b""
    if gallery.review_seconds:
        # The frame has no crop if reviews were enabled after it was encoded.
        picture = best_frame.crop_jpeg or encode_jpeg(best_frame.chip, _CHIP_JPEG_QUALITY)
    details = MatchDetails(
        camera,
        span,
        result.probe.modality,
        int(rank1_candidate.photo_id),
        float(rank1_candidate.scored.score),
        float(rank1_candidate.scored.false_match_probability or 0),
        bool(rank1_candidate.scored.extrapolated),
    )
    return ReviewableMatch(gallery, NewMatch(rank1_candidate.subject.id, picture, details))


@dataclass
class AuditEvents:
    """A summary of results, small enough to return to the API process with every response."""

    decisions: set[str] = field(default_factory=set)
    involvements: dict[Involvement, list[str]] = field(default_factory=dict)  # of pseudonyms
    matches: list[ReviewableMatch] = field(default_factory=list)
    payload_bytes: int = 0

    def add_result(
        self,
        result: IdentificationResult,
        gallery: GalleryRecord | None,
        camera: str,
        non_match_involvement: Involvement = Involvement.CANDIDATE,
        span: SightingSpan | None = None,
    ) -> Self:
        """Add the events of `result`, enforce the response size limit, and return `self`."""
        self.decisions.add(result.decision.value)
        for candidate in result.candidates:
            for involvement, pseudonym in iter_involvements(
                result, candidate, non_match_involvement
            ):
                self.involvements.setdefault(involvement, []).append(pseudonym)
        if gallery and gallery.retains_matches and result.decision is MatchDecision.MATCH:
            self.matches.append(_build_reviewable_match(gallery, result, camera, span))
        self._add_payload_bytes(result.payload_bytes)
        return self

    def merge_events(self, other: AuditEvents) -> None:
        """Add the events of another job of the same request, and enforce the size limit."""
        self.decisions |= other.decisions
        for involvement, pseudonyms in other.involvements.items():
            self.involvements.setdefault(involvement, []).extend(pseudonyms)
        self.matches += other.matches
        self._add_payload_bytes(other.payload_bytes)

    def _add_payload_bytes(self, byte_count: int) -> None:
        self.payload_bytes = validation.validate_response_size(self.payload_bytes + byte_count)
