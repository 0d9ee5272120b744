"""The second stage of Watch: track and identify the detected people."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from standoff.v1 import standoff_pb2 as pb
from standoff.v1 import watch_pb2
from standoff_models.arrays import Floats
from standoff_models.matching.searches import MatchDecision
from standoff_models.tracking.clock import FrameCadence
from standoff_models.tracking.observations import FrameScan
from standoff_models.tracking.tracker import Tracker, TrackSighting
from standoff_server.converters import responses
from standoff_server.converters.watch import WatchSpec
from standoff_server.jobs.audit_events import AuditEvents
from standoff_server.jobs.watch.galleries import CameraGalleries, TrackResult
from standoff_server.store.repositories.galleries import GalleryRecord
from standoff_server.store.repositories.matches import SightingSpan
from standoff_server.workers.context import WorkerContext
from standoff_server.workers.payloads import SerializedPayload


@dataclass
class TrackingOutput:
    """The output of `track_people`."""

    response: watch_pb2.WatchResponse
    has_tracks: bool
    # The results that need an audit entry, by sighting id and gallery name.
    events: dict[tuple[str, str], AuditEvents] = field(default_factory=dict)


def build_span(spec: WatchSpec, start: float, end: float, clock_offset: float) -> SightingSpan:
    """Convert two times of the stream, which `clock_offset` converts to Unix time if it is live."""
    offset = 0 if spec.is_recording else clock_offset
    return SightingSpan(start + offset, end + offset, spec.is_recording, spec.recorded_at)


def _build_optional_box(box: Floats | None) -> pb.Box | None:
    return None if box is None else responses.build_box(box)


def _build_sighting(
    sighting: TrackSighting[TrackResult],
    results: dict[int, TrackResult],
    galleries: Sequence[GalleryRecord],
    target_fpir: float | None,
) -> watch_pb2.Sighting:
    matches = [
        watch_pb2.GalleryMatch(
            gallery=galleries[index].name,
            candidate=responses.build_candidate(result.identification.candidates[0]),
            fpir=result.identification.target_fpir,
        )
        for index, result in results.items()
        if result.identification
    ]
    undecided = [item for item in results.values() if item.decision is MatchDecision.UNDECIDED]
    decision = MatchDecision.UNDECIDED if undecided else MatchDecision.UNKNOWN
    return watch_pb2.Sighting(
        id=sighting.id,
        start=sighting.start,
        end=sighting.end,
        decision=responses.NUMBER_BY_DECISION[MatchDecision.MATCH if matches else decision],
        match=matches[0].candidate if matches else None,
        matches=matches,
        box=responses.build_box(sighting.view.box),
        body_box=_build_optional_box(sighting.view.body_box),
        box_time=sighting.view.time,
        final=sighting.final,
        reason=undecided[0].reason if undecided and not matches else "",
        fpir=matches[0].fpir if matches else target_fpir or galleries[0].default_fpir,
    )


class _TrackingState:
    """The pinned state of `track_people`: the tracker, and the matches that were announced."""

    def __init__(self, spec: WatchSpec, clock_offset: float) -> None:
        self.tracker = Tracker[TrackResult](spec.modality)
        self._spec, self._clock_offset = spec, clock_offset
        self._announced: dict[str, dict[int, int | None]] = {}  # subjects, by sighting and gallery

    def report_sighting(
        self,
        sighting: TrackSighting[TrackResult],
        galleries: CameraGalleries,
        output: TrackingOutput,
    ) -> None:
        """Add `sighting` to `output`, with audit events for each result that is not announced."""
        spec, announced, results = self._spec, self._announced.pop(sighting.id, {}), {}
        span = build_span(spec, sighting.start, sighting.end, self._clock_offset)
        for index, result in sighting.results.items():
            results[index], gallery = result, galleries.records[index]
            if result.identification is None:
                events = AuditEvents({result.decision.value})
            elif announced.get(index) != result.subject:
                announced[index] = result.subject
                events = AuditEvents().add_result(
                    result.identification, gallery, spec.camera, span=span
                )
            else:
                results[index] = galleries.drop_erased_match(index, result)
                continue
            output.events[sighting.id, gallery.name] = events
        if not sighting.final:
            self._announced[sighting.id] = announced
        output.response.sightings.append(
            _build_sighting(sighting, results, galleries.records, spec.target_fpir)
        )


def track_people(
    worker: WorkerContext,
    spec: WatchSpec,
    clock_offset: float,
    people: SerializedPayload[FrameScan] | None,
    timing: FrameCadence | None,
) -> TrackingOutput:
    """Update the tracker with one frame's `people`, or end every track if `timing` is None."""
    if "track" not in worker.pinned_state:
        worker.pinned_state["track"] = _TrackingState(spec, clock_offset)
    state: _TrackingState = worker.pinned_state["track"]
    galleries = CameraGalleries(worker, spec)
    if timing is None:
        update = state.tracker.end_all_tracks(galleries)
    else:
        scan = people.deserialize() if people else FrameScan()
        update = state.tracker.process_frame(worker.pipeline.modalities, galleries, scan, timing)
    faces = [
        watch_pb2.TrackedFace(
            sighting=person.sighting_id,
            box=responses.build_box(person.box),
            body_box=_build_optional_box(person.body_box),
        )
        for person in update.people
    ]
    response = watch_pb2.WatchResponse(faces=faces, merged=update.merged)
    output = TrackingOutput(response, has_tracks=len(state.tracker) > 0)
    for sighting in update.sightings:
        state.report_sighting(sighting, galleries, output)
    return output
