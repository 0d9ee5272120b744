"""Calls that identify and verify probes."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from standoff import arrays, inputs
from standoff.calls.base import UnaryCall, convert_argument_errors, encode_modality
from standoff.errors import InvalidArgumentError, StandoffError, build_input_error
from standoff.inputs import ImageLike, Images, TrackFrame
from standoff.results import Detection, Identification, Verification
from standoff.v1 import standoff_pb2 as pb

# Limits of one IdentifyMany call: they amortize its overhead, yet end it well within the timeout.
_MAX_BATCH_FRAMES, _MAX_BATCH_BYTES = 64, 16 * 2**20
_MAX_PROBE_BYTES = arrays.MAX_MESSAGE_BYTES - 2**16  # reserves space for the other request fields

type ProbeResults = list[Identification | StandoffError]
type _ProbeBatch = list[pb.Probe | StandoffError]


def _encode_rerank(rerank: bool | str) -> pb.Rerank.ValueType:
    if isinstance(rerank, str):
        return pb.Rerank.Value(f"RERANK_{rerank.upper().replace('-', '_')}")
    return pb.RERANK_UNSPECIFIED if rerank else pb.RERANK_OFF


@convert_argument_errors()
def build_search_options(
    *,
    top_k: int,
    fpir: float | None,
    rerank: bool | str,
    include_crops: bool = False,
    include_tilt: bool = False,
) -> pb.SearchOptions:
    """Build the `SearchOptions` message that all identification requests carry."""
    if top_k < 1:
        raise InvalidArgumentError(f"top_k must be >= 1, got {top_k}")
    return pb.SearchOptions(
        top_k=top_k,
        fpir=fpir,
        rerank=_encode_rerank(rerank),
        include_crops=include_crops,
        include_tilt=include_tilt,
    )


def _parse_identifications(response: pb.IdentifyResponse) -> list[Identification]:
    return [Identification.from_proto(result) for result in response.results]


@convert_argument_errors()
def build_identify_call(
    gallery: str,
    probe: Images,
    options: pb.SearchOptions,
    *,
    modality: str,
    box: ArrayLike | None,
    landmarks: ArrayLike | None,
    aligned: bool,
    body: Images | None,
    camera: str,
) -> UnaryCall[Identification]:
    """Build an Identify call for one person."""
    request = pb.IdentifyRequest(
        gallery=gallery,
        frames=inputs.build_image_messages(probe, box, landmarks, aligned),
        modality=encode_modality(modality),
        options=options,
        body_frames=None if body is None else inputs.build_image_messages(body),
        camera=camera,
    )
    return UnaryCall(request, lambda response: Identification.from_proto(response.results[0]))


@convert_argument_errors()
def build_identify_all_call(
    gallery: str, frame: ImageLike, options: pb.SearchOptions, *, modality: str, camera: str
) -> UnaryCall[list[Identification]]:
    """Build an Identify call for every face in `frame`."""
    request = pb.IdentifyRequest(
        gallery=gallery,
        frames=[inputs.build_image_message(frame)],
        modality=encode_modality(modality),
        options=options,
        every_face=True,
        camera=camera,
    )
    return UnaryCall(request, _parse_identifications)


def _iterate_probe_batches(images: Iterable[Images]) -> Iterator[_ProbeBatch]:
    """Read `images` lazily and yield them in batches. An unsendable probe becomes its error."""
    batch: _ProbeBatch = []
    batch_frame_count = batch_bytes = 0
    for image in images:
        try:
            probe = pb.Probe(frames=inputs.build_image_messages(image))
        except StandoffError as error:
            batch.append(error)
            continue
        probe_bytes = probe.ByteSize()
        if probe_bytes > _MAX_PROBE_BYTES:
            message = f"probe size must be <= {_MAX_PROBE_BYTES:,} bytes, got {probe_bytes:,}"
            batch.append(InvalidArgumentError(message, "TOO_LARGE"))
            continue
        frame_count = max(1, len(probe.frames))
        if (
            batch_frame_count + frame_count > _MAX_BATCH_FRAMES
            or batch_bytes + probe_bytes > _MAX_BATCH_BYTES
        ):
            yield batch
            batch, batch_frame_count, batch_bytes = [], 0, 0
        batch.append(probe)
        batch_frame_count += frame_count
        batch_bytes += probe_bytes
    yield batch


def _parse_probe_result(message: pb.ProbeAnswer) -> Identification | StandoffError:
    if message.error_reason:
        return build_input_error(message.error_reason, message.error_message)
    return Identification.from_proto(message.result)


def _parse_batch_results(batch: _ProbeBatch, response: pb.IdentifyManyResponse) -> ProbeResults:
    """Merge the server's results with the client-side errors in `batch`, in input order."""
    server_results = map(_parse_probe_result, response.answers)
    return [next(server_results) if isinstance(item, pb.Probe) else item for item in batch]


def iterate_identify_many_calls(
    gallery: str, images: Iterable[Images], options: pb.SearchOptions, *, modality: str, camera: str
) -> Iterator[UnaryCall[ProbeResults] | ProbeResults]:
    """Yield an IdentifyMany call for each batch of `images`, reading the files batch by batch.

    A batch with no sendable probe needs no call, so its errors are yielded directly.
    """
    if isinstance(images, str | bytes) or (isinstance(images, np.ndarray) and images.ndim < 4):
        raise InvalidArgumentError(
            f"images must be a list of probes, got one {type(images).__name__}; "
            "for a single probe, use identify"
        )
    with convert_argument_errors():
        for batch in _iterate_probe_batches(images):
            request = pb.IdentifyManyRequest(
                gallery=gallery,
                probes=[item for item in batch if isinstance(item, pb.Probe)],
                modality=encode_modality(modality),
                options=options,
                camera=camera,
            )
            if request.probes:
                yield UnaryCall(request, partial(_parse_batch_results, batch))
            else:
                yield [item for item in batch if isinstance(item, StandoffError)]


@convert_argument_errors()
def build_verify_call(
    probe: Images,
    reference: ImageLike | None,
    *,
    gallery: str,
    subject_id: str,
    modality: str,
    fmr: float | None,
    rerank: bool | str,
    box: ArrayLike | None,
    landmarks: ArrayLike | None,
    aligned: bool,
    camera: str,
) -> UnaryCall[Verification]:
    """Build a Verify call."""
    request = pb.VerifyRequest(
        frames=inputs.build_image_messages(probe, box, landmarks, aligned),
        reference=None if reference is None else inputs.build_image_message(reference),
        gallery=gallery,
        subject_id=subject_id,
        modality=encode_modality(modality),
        fmr=fmr,
        rerank=_encode_rerank(rerank),
        camera=camera,
    )
    return UnaryCall(request, Verification.from_proto)


def _parse_detections(response: pb.DetectResponse) -> list[Detection]:
    return [Detection.from_proto(detection, response.space) for detection in response.detections]


@convert_argument_errors()
def build_detect_call(
    image: ImageLike, *, modality: str, include_templates: bool
) -> UnaryCall[list[Detection]]:
    """Build a Detect call."""
    request = pb.DetectRequest(
        image=inputs.build_image_message(image),
        modality=encode_modality(modality),
        include_templates=include_templates,
    )
    return UnaryCall(request, _parse_detections)


@convert_argument_errors()
def build_stream_request(
    gallery: str, frame: TrackFrame, options: pb.SearchOptions
) -> pb.IdentifyStreamRequest:
    """Build the IdentifyStream request for one frame."""
    body_box = frame.body_box
    return pb.IdentifyStreamRequest(
        gallery=gallery,
        camera=frame.camera,
        track=frame.track,
        frame=inputs.build_image_messages([frame.image], frame.box)[0],
        modality=encode_modality(frame.modality),
        options=options,
        last=frame.last,
        body_box=None if body_box is None else inputs.build_box_message(body_box, "body_box"),
    )
