"""The job of IdentifyStream: add a frame to its track, and identify the track."""

from dataclasses import dataclass, field, replace

import numpy as np

from standoff.v1 import standoff_pb2 as pb
from standoff_models.detection.people import InputImage, LocatedPerson
from standoff_models.encoding.probes import Probe
from standoff_models.errors import InputError
from standoff_models.modalities import Modality
from standoff_models.tracking.aggregation import FrameOutcome, TrackAggregator
from standoff_models.tracking.face_bodies import associate_faces
from standoff_server.converters import requests, responses
from standoff_server.converters.results import IdentificationResult, ResolvedCandidate
from standoff_server.errors import NoTemplateError
from standoff_server.jobs.audit_events import AuditEvents, SubjectInvolvement, iter_involvements
from standoff_server.jobs.galleries import get_gallery, should_keep_crop
from standoff_server.jobs.probes import ProbeFrames, build_probe
from standoff_server.jobs.search import search_person
from standoff_server.store.audit import Involvement
from standoff_server.workers.context import WorkerContext
from standoff_server.workers.payloads import SerializedPayload


@dataclass
class StreamTrack:
    """The state of one track between frames."""

    aggregator: TrackAggregator = field(default_factory=TrackAggregator)
    # What the track's audit entries record. None until it has an entry.
    audited_involvements: set[SubjectInvolvement] | None = None


def _is_audited(
    track: StreamTrack, result: IdentificationResult, candidate: ResolvedCandidate
) -> bool:
    """Return whether the track's audit entries cover what `result` discloses of `candidate`."""
    audited = track.audited_involvements or set()
    return all(
        (involvement, pseudonym) in audited
        or (involvement is Involvement.CANDIDATE and (Involvement.MATCHED, pseudonym) in audited)
        for involvement, pseudonym in iter_involvements(result, candidate, Involvement.CANDIDATE)
    )


def _find_face_on_body(worker: WorkerContext, body: LocatedPerson) -> InputImage | None:
    """Return the image of `body` with the box of its face as the hint, or None if it has none."""
    (left, top), (width, height) = body.box[:2].astype(int), np.ceil(body.box[2:]).astype(int)
    crop = InputImage(body.image[top : top + height, left : left + width])
    faces = worker.pipeline.modalities[Modality.FACE].locate_all(crop)
    boxes = [face.box + np.array([left, top, 0, 0], np.float32) for face in faces]
    index = next(iter(associate_faces(boxes, [body.box])), None)
    return None if index is None else InputImage(body.image, boxes[index])


def _encode_request(
    worker: WorkerContext, request: pb.IdentifyStreamRequest, modality: Modality, keep_crop: bool
) -> list[Probe]:
    """Return a probe of the request's frame, or with `body_box` one of the face and of the body."""
    if not request.HasField("body_box"):
        return [build_probe(worker, modality, ProbeFrames([request.frame]), keep_crop=keep_crop)]
    if modality is not Modality.FACE:
        raise InputError(f"body_box requires modality face, got {modality}")
    image, pipeline = requests.parse_image(request.frame), worker.pipeline
    with worker.time_stage("encode"):
        body = pipeline.modalities[Modality.BODY].locate_primary(
            InputImage(image.source, requests.parse_box(request.body_box))
        )
        face_image = (
            replace(image, source=body.image)
            if image.has_hint
            else _find_face_on_body(worker, body)
        )
        images = {Modality.FACE: face_image, Modality.BODY: InputImage(body.image, body.box)}
        return [
            pipeline.encode_probe(kind, [item], keep_crop=keep_crop)
            for kind, item in images.items()
            if item
        ]


def identify_track_frame(
    worker: WorkerContext,
    request: pb.IdentifyStreamRequest,
    track_state: SerializedPayload[StreamTrack] | None,
    key_name: str,
) -> tuple[pb.IdentifyStreamResponse, SerializedPayload[StreamTrack] | None, AuditEvents | None]:
    """Return the response, the track's new state, and events if an audit entry is required.

    A track's first result requires an entry, as does one whose rank-1 candidate or match is not
    yet audited. Any other result lists only audited candidates, because the lower ranks change
    with every frame.
    """
    spec = requests.parse_search_spec(request, key_name)
    gallery = get_gallery(worker, spec.gallery_name)
    response = pb.IdentifyStreamResponse(camera=request.camera, track=request.track)
    track = track_state.deserialize() if track_state else StreamTrack()
    try:
        is_new = track.audited_involvements is None
        for probe in _encode_request(worker, request, spec.modality, should_keep_crop(gallery)):
            outcome = track.aggregator.add_frame(probe.modality, probe.best_frame)
            if outcome is FrameOutcome.IDENTITY_SWITCH:
                track.audited_involvements = None
        options = replace(spec.options, fpir_divisor=track.aggregator.penalty)
        result = search_person(
            worker, gallery, track.aggregator.probes, options, request.camera, count_face=is_new
        )
    except (InputError, NoTemplateError) as error:
        response.error_reason, response.error_message = error.reason, str(error)
        return response, track_state, None
    events = None
    audited_candidates = [
        candidate for candidate in result.candidates if _is_audited(track, result, candidate)
    ]
    if track.audited_involvements is not None and audited_candidates[:1] == result.candidates[:1]:
        result = replace(result, candidates=audited_candidates)
    else:
        events = AuditEvents().add_result(result, gallery, request.camera)
        track.audited_involvements = (track.audited_involvements or set()) | {
            (involvement, pseudonym)
            for involvement, pseudonyms in events.involvements.items()
            for pseudonym in pseudonyms
        }
    response.result.CopyFrom(responses.build_identification(result))
    return response, SerializedPayload.serialize(track), events
