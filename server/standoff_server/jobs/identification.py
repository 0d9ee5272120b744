"""The jobs of Identify and IdentifyMany."""

from collections.abc import Sequence
from itertools import compress

from standoff.v1 import standoff_pb2 as pb
from standoff_models.encoding.probes import Probe
from standoff_models.errors import FaceNotFoundError, InputError
from standoff_models.modalities import Modality
from standoff_server.converters import requests, responses
from standoff_server.converters.results import IdentificationResult
from standoff_server.converters.specs import SearchSpec
from standoff_server.errors import ServiceError
from standoff_server.jobs.audit_events import AuditEvents
from standoff_server.jobs.galleries import get_gallery, should_keep_crop
from standoff_server.jobs.probes import ProbeFrames, build_probe, build_probes
from standoff_server.jobs.search import search_person, search_probes
from standoff_server.store.repositories.galleries import GalleryRecord
from standoff_server.workers.context import WorkerContext


def _identify_frame_groups(
    worker: WorkerContext,
    spec: SearchSpec,
    frame_groups: Sequence[ProbeFrames],
    cameras: Sequence[str],
) -> tuple[GalleryRecord, list[IdentificationResult | InputError]]:
    """Return the gallery, and a result or an error for each of `frame_groups` and `cameras`."""
    gallery = get_gallery(worker, spec.gallery_name)
    probes = build_probes(worker, spec.modality, frame_groups, keep_crop=should_keep_crop(gallery))
    valid_probes = [probe for probe in probes if isinstance(probe, Probe)]
    cameras = [*compress(cameras, (isinstance(probe, Probe) for probe in probes))]
    results = iter(search_probes(worker, gallery, valid_probes, spec.options, cameras))
    return gallery, [next(results) if isinstance(probe, Probe) else probe for probe in probes]


def _build_response(
    results: Sequence[IdentificationResult], gallery: GalleryRecord, camera: str
) -> tuple[pb.IdentifyResponse, AuditEvents]:
    events = AuditEvents()
    for result in results:
        events.add_result(result, gallery, camera)
    return pb.IdentifyResponse(results=map(responses.build_identification, results)), events


def identify_request_batch(
    worker: WorkerContext, batch: list[tuple[pb.IdentifyRequest, str]]
) -> list[tuple[pb.IdentifyResponse, AuditEvents] | Exception]:
    """Serve (request, API key name) pairs. Those with equal specs share inference and a scan."""
    outputs: dict[int, tuple[pb.IdentifyResponse, AuditEvents] | Exception] = {}
    indices_by_spec: dict[SearchSpec, list[int]] = {}
    for index, (request, key_name) in enumerate(batch):
        try:
            spec = requests.parse_search_spec(request, key_name)
            indices_by_spec.setdefault(spec, []).append(index)
        except InputError as error:
            outputs[index] = error
    for spec, indices in indices_by_spec.items():
        frame_groups = [ProbeFrames(batch[index][0].frames) for index in indices]
        cameras = [batch[index][0].camera for index in indices]
        try:
            gallery, results = _identify_frame_groups(worker, spec, frame_groups, cameras)
        except (InputError, ServiceError) as error:  # for example, an unknown gallery
            outputs |= dict.fromkeys(indices, error)
            continue
        for index, result in zip(indices, results, strict=True):
            if isinstance(result, InputError):
                outputs[index] = result
            else:
                outputs[index] = _build_response([result], gallery, batch[index][0].camera)
    return [outputs[index] for index in range(len(batch))]


def identify_person(
    worker: WorkerContext,
    spec: SearchSpec,
    frames: ProbeFrames,
    body_frames: ProbeFrames | None,
    camera: str,
) -> tuple[pb.IdentifyResponse, AuditEvents]:
    """Identify one person. If `body_frames` is given, `frames` need not contain a face."""
    gallery = get_gallery(worker, spec.gallery_name)
    keep_crop = should_keep_crop(gallery)
    probes = []
    if body_frames:
        probes.append(build_probe(worker, Modality.BODY, body_frames, keep_crop=keep_crop))
    try:
        probes.insert(0, build_probe(worker, spec.modality, frames, keep_crop=keep_crop))
    except FaceNotFoundError:
        if not probes:
            raise
    result = search_person(worker, gallery, probes, spec.options, camera)
    return _build_response([result], gallery, camera)


def identify_all_faces(
    worker: WorkerContext, spec: SearchSpec, frame: pb.Image, camera: str
) -> tuple[pb.IdentifyResponse, AuditEvents]:
    """Identify every face in `frame`."""
    gallery = get_gallery(worker, spec.gallery_name)
    with worker.time_stage("encode"):
        probes = worker.pipeline.encode_all_faces(
            spec.modality, requests.parse_image(frame), keep_crop=should_keep_crop(gallery)
        )
    worker.raise_if_cancelled()
    results = search_probes(worker, gallery, probes, spec.options, [camera] * len(probes))
    return _build_response(results, gallery, camera)


def identify_probe_chunk(
    worker: WorkerContext, frame_groups: list[ProbeFrames], spec: SearchSpec, camera: str
) -> tuple[pb.IdentifyManyResponse, AuditEvents]:
    """Identify one chunk of an IdentifyMany request's probes."""
    cameras = [camera] * len(frame_groups)
    gallery, results = _identify_frame_groups(worker, spec, frame_groups, cameras)
    response, events = pb.IdentifyManyResponse(), AuditEvents()
    for result in results:
        if isinstance(result, InputError):
            response.answers.append(responses.build_probe_error(result))
        else:
            response.answers.add(result=responses.build_identification(result))
            events.add_result(result, gallery, camera)
    return response, events
