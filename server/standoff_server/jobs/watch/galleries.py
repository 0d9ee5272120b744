"""Checking and searching the galleries of a Watch stream."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from standoff.v1 import watch_pb2
from standoff_models.encoding.probes import Probe
from standoff_models.matching.searches import MatchDecision
from standoff_models.modalities import Modality
from standoff_models.packs.roles import Role
from standoff_server.converters.results import IdentificationResult
from standoff_server.converters.specs import SearchOptions
from standoff_server.converters.watch import WatchSpec
from standoff_server.errors import NoTemplateError
from standoff_server.jobs.galleries import StoredGallery, get_gallery, should_keep_crop
from standoff_server.jobs.search import find_unmatchable_reason, search_person
from standoff_server.store.repositories.galleries import GalleryRecord
from standoff_server.workers.context import WorkerContext

_NO_FACE_REASON = "no face was seen, and no body was compared"


@dataclass(frozen=True)
class TrackResult:
    """A `TrackDecision`. Only a match has `identification`, so a non-match discloses nobody."""

    decision: MatchDecision
    reason: str = ""
    identification: IdentificationResult | None = None

    @property
    def subject(self) -> int | None:
        subject = self.identification.candidates[0].subject if self.identification else None
        return subject.id if subject else None


class CameraGalleries:
    """The `WatchedGalleries` of one stream, valid for one job."""

    def __init__(self, worker: WorkerContext, spec: WatchSpec) -> None:
        self._worker, self._spec = worker, spec
        self.records = [get_gallery(worker, name) for name in spec.gallery_names]
        self.revisions: Sequence[Hashable] = [
            (gallery.id, gallery.revision, gallery.default_fpir) for gallery in self.records
        ]
        self.keeps_crops = any(map(should_keep_crop, self.records))

    def has_body_templates(self, gallery: GalleryRecord) -> bool:
        """Return whether bodies are tracked, and `gallery` has templates to compare them with."""
        if not self._spec.view.tracks_bodies:
            return False
        return StoredGallery(self._worker, gallery, Modality.BODY).template_count > 0

    @cached_property
    def has_bodies(self) -> bool:
        return any(map(self.has_body_templates, self.records))

    def search_gallery(
        self, index: int, probes: Sequence[Probe], fpir_divisor: float, *, is_first: bool
    ) -> TrackResult:
        gallery, spec = self.records[index], self._spec
        if not self.has_body_templates(gallery):
            probes = [probe for probe in probes if probe.modality is not Modality.BODY]
        if not probes:
            return TrackResult(MatchDecision.UNDECIDED, _NO_FACE_REASON)
        options = SearchOptions(
            1, spec.target_fpir, fpir_divisor=fpir_divisor, key_name=spec.key_name
        )
        try:
            result = search_person(
                self._worker, gallery, probes, options, spec.camera, count_face=is_first
            )
        except NoTemplateError as error:
            return TrackResult(MatchDecision.UNDECIDED, str(error))
        if result.decision is not MatchDecision.MATCH:
            return TrackResult(result.decision, result.reason)
        if result.candidates[0].scored.modality is Modality.BODY:
            result = replace(result, probe=probes[-1])  # so that the review shows the body
        return TrackResult(MatchDecision.MATCH, identification=result)

    def drop_erased_match(self, index: int, result: TrackResult) -> TrackResult:
        """Return unknown if the subject of the match `result` was erased, or has expired."""
        assert result.identification is not None
        matched_subject, store = result.identification.candidates[0].subject, self._worker.store
        assert matched_subject is not None
        subject = store.subjects.find_subject(
            store.lookups, self.records[index], matched_subject.name
        )
        is_enrolled = subject is not None and subject.pseudonym == matched_subject.pseudonym
        return result if is_enrolled else TrackResult(MatchDecision.UNKNOWN)


def check_galleries(worker: WorkerContext, spec: WatchSpec) -> list[watch_pb2.WatchWarning]:
    """Return a warning for each gallery that cannot match. Raise if one does not exist."""
    galleries, warnings = CameraGalleries(worker, spec), []
    if spec.view.tracks_bodies:  # A model that is not downloaded fails now, and not mid-stream.
        for role in (Role.BODY_DETECTOR, *([Role.BODY_ENCODER] if galleries.has_bodies else [])):
            worker.pipeline.registry.resolve_weights(worker.pipeline.registry.entries[role])
    options = SearchOptions(1, spec.target_fpir)
    for gallery in galleries.records:
        reason = find_unmatchable_reason(worker, gallery, spec.modality, options)
        if reason and galleries.has_body_templates(gallery):
            reason = find_unmatchable_reason(worker, gallery, Modality.BODY, options)
        if reason:
            message = f"nobody can be matched in gallery {gallery.name!r}: {reason}"
            warnings.append(
                watch_pb2.WatchWarning(reason="CANNOT_MATCH", message=message, gallery=gallery.name)
            )
    return warnings
