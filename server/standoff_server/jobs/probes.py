"""Encoding a request's frames, and fusing them into probes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from standoff.v1 import standoff_pb2 as pb
from standoff_models.detection.people import InputImage
from standoff_models.encoding.probes import EncodedFrame, Probe
from standoff_models.errors import InputError
from standoff_models.modalities import Modality
from standoff_server.converters import requests
from standoff_server.jobs.galleries import get_gallery, should_keep_crop
from standoff_server.workers.context import WorkerContext
from standoff_server.workers.payloads import SerializedPayload


@dataclass(frozen=True)
class ProbeFrames:
    """One person's frames: the request's images, or for a long track, earlier jobs' encodings."""

    images: Sequence[pb.Image] = ()
    encoded_chunks: Sequence[SerializedPayload[list[EncodedFrame]]] = ()


def _iter_input_images(worker: WorkerContext, images: Sequence[pb.Image]) -> Iterator[InputImage]:
    """Convert `images` lazily, checking for cancellation before each one."""
    return map(requests.parse_image, worker.iterate_until_cancelled(images))


def encode_frame_chunk(
    worker: WorkerContext, images: list[pb.Image], gallery_name: str, modality: Modality
) -> SerializedPayload[list[EncodedFrame]]:
    """Encode one chunk of a long track. `gallery_name` is empty if no gallery is searched."""
    keep_crop = should_keep_crop(get_gallery(worker, gallery_name)) if gallery_name else False
    with worker.time_stage("encode"):
        input_images = _iter_input_images(worker, images)
        frames = worker.pipeline.encode_frames(modality, input_images, keep_crop=keep_crop)
        return SerializedPayload.serialize(frames)


def build_probes(
    worker: WorkerContext,
    modality: Modality,
    frame_groups: Sequence[ProbeFrames],
    *,
    keep_crop: bool,
) -> list[Probe | InputError]:
    """Return a probe for each of `frame_groups`, or the error that makes its frames unusable."""

    def fuse_chunks(group: ProbeFrames) -> Probe | InputError:
        try:
            frames = [frame for chunk in group.encoded_chunks for frame in chunk.deserialize()]
            return worker.pipeline.fuse_frames(modality, frames)
        except InputError as error:
            return error.strip_traceback()

    image_groups = (
        _iter_input_images(worker, group.images)
        for group in frame_groups
        if not group.encoded_chunks
    )
    with worker.time_stage("encode"):
        probes = iter(worker.pipeline.encode_probes(modality, image_groups, keep_crop=keep_crop))
        return [
            fuse_chunks(group) if group.encoded_chunks else next(probes) for group in frame_groups
        ]


def build_probe(
    worker: WorkerContext, modality: Modality, frames: ProbeFrames, *, keep_crop: bool
) -> Probe:
    """Return the probe for `frames`, or raise the `InputError` that makes them unusable."""
    (probe,) = build_probes(worker, modality, [frames], keep_crop=keep_crop)
    if isinstance(probe, InputError):
        raise probe
    return probe
