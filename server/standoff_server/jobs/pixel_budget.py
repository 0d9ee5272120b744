"""A job wrapper that bounds how many pixels one request's concurrent jobs decode."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from standoff.v1 import standoff_pb2 as pb
from standoff_models.errors import ImageError
from standoff_models.imaging.files import read_header
from standoff_models.imaging.limits import MAX_PIXELS
from standoff_server.jobs.probes import ProbeFrames
from standoff_server.workers.context import WorkerContext

# For all jobs of one request. A pixel takes up to 12 bytes during decoding and detection.
MAX_CONCURRENT_PIXELS = 40_000_000

type ImageChunk = pb.Image | ProbeFrames | Iterable[ImageChunk]


@dataclass(frozen=True)
class PixelBudgetExceeded:
    """Returned in place of a job's result: resubmit the job with less concurrency."""

    max_concurrency: int


def _iter_images(chunk: ImageChunk) -> Iterator[pb.Image]:
    if isinstance(chunk, pb.Image):
        yield chunk
    elif isinstance(chunk, ProbeFrames):
        yield from chunk.images
    else:
        for item in chunk:
            yield from _iter_images(item)


def _count_pixels(image: pb.Image) -> int:
    """Return the pixel count of `image` without decoding it, or `MAX_PIXELS` if it is unknown."""
    if image.HasField("array"):
        return math.prod(image.array.shape[:2])
    if image.HasField("stokes"):
        return sum(map(_count_pixels, image.stokes.planes))
    try:
        header = read_header(image.encoded, MAX_PIXELS)
    except ImageError:  # The wrapped job reports the error.
        return 0
    return math.prod(header.size) if header else MAX_PIXELS


def run_within_pixel_budget[Chunk: ImageChunk, Result](
    worker: WorkerContext,
    chunk: Chunk,
    job: Callable[[WorkerContext, Chunk], Result],
    concurrency: int,
) -> Result | PixelBudgetExceeded:
    """Run `job` unless `concurrency` images the size of the chunk's largest exceed the budget.

    The check runs in the worker because parsing image headers would slow the API process.
    """
    if concurrency > 1:
        max_pixel_count = max(map(_count_pixels, _iter_images(chunk)), default=0)
        if max_pixel_count * concurrency > MAX_CONCURRENT_PIXELS:
            return PixelBudgetExceeded(max(1, MAX_CONCURRENT_PIXELS // max_pixel_count))
    return job(worker, chunk)
