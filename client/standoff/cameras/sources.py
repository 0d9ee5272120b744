"""Camera source types, the reader protocol, frame sampling and default camera names."""

import io
import math
import os
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from standoff import arrays, inputs
from standoff.cameras.addresses import parse_host, parse_scheme, redact_address
from standoff.cameras.ledger import FrameLedger
from standoff.errors import InvalidArgumentError, StandoffError
from standoff.v1 import standoff_pb2 as pb
from standoff.video import import_av

type FrameIterable = Iterable[inputs.ImageSource | tuple[float, inputs.ImageSource]]
type Source = str | os.PathLike[str] | int | FrameIterable
type Window = tuple[int, int, int, int]  # left, top, right and bottom, in pixels


class SourceError(StandoffError):
    """A camera or a video cannot be read."""

    reason = "BAD_SOURCE"


class CredentialsError(SourceError):
    """A camera answered 401 or 403."""


class DecodedImage(Protocol):
    """A frame that the client decoded, and encodes only when it is sent."""

    size: tuple[int, int]  # width and height
    luma: NDArray[np.float32]  # the mean gray level of each cell
    cell_size: int  # in pixels; a divisor of 16

    def encode(self, window: Window | None = None) -> pb.Image:
        """Encode the frame, or only its part in `window`."""


class TimedFrame(NamedTuple):
    time: float
    image: pb.Image | DecodedImage
    # Until this Unix time, a frame from a burst waits for buffer space and displaces no other.
    due_time: float = 0.0


@dataclass(frozen=True)
class CaptureOptions:
    """How a source is opened, and how its frames are sampled and prepared."""

    frame_rate: float
    thermal: bool = False
    live: bool | None = None
    rotation: int = 0  # degrees clockwise
    min_face: float | None = None
    ca_file: str | None = None
    use_decoder_threads: bool = False


class FrameReader(Protocol):
    ledger: FrameLedger
    reconnects: bool  # End of stream is a disconnection, and `read_frames` may be called again.

    def read_frames(self) -> Generator[TimedFrame]: ...


class FrameSampler:
    """Samples frames at a fixed rate from a source with a higher or irregular frame rate."""

    def __init__(self, frame_rate: float) -> None:
        self._interval = 1 / frame_rate
        self._next_sample_time = -math.inf

    def should_sample(self, timestamp: float) -> bool:
        """Return whether to process the frame at `timestamp`, and advance the schedule if so."""
        seconds_early = self._next_sample_time - timestamp
        # Accept jitter up to a quarter interval. Over two intervals early means a clock reset.
        if self._interval / 4 < seconds_early <= 2 * self._interval:
            return False
        self._next_sample_time = (
            self._next_sample_time if abs(seconds_early) < self._interval else timestamp
        ) + self._interval
        return True


def _rotate_image(image: pb.Image, degrees: int) -> pb.Image:
    """Rotate `image` clockwise. An undecodable one is left for the server to reject."""
    if degrees and image.HasField("encoded"):
        import_av()  # Pillow belongs to the same extra.
        import PIL.Image

        with suppress(OSError, InvalidArgumentError):
            image = inputs.build_image_message(PIL.Image.open(io.BytesIO(image.encoded)))
    if degrees and image.HasField("array"):
        return inputs.build_image_message(
            np.rot90(arrays.decode_array(image.array), -degrees // 90)
        )
    return image


class IterableReader:
    """A `FrameReader` that yields every image of an iterable, without sampling."""

    reconnects = False

    def __init__(self, images: FrameIterable, name: str, options: CaptureOptions) -> None:
        self.ledger = FrameLedger(name, bool(options.live))
        self._images, self._options = images, options

    def read_frames(self) -> Generator[TimedFrame]:
        for index, item in enumerate(self._images):
            timestamp = time.time() if self._options.live else index / self._options.frame_rate
            timestamp, image = item if isinstance(item, tuple) else (timestamp, item)
            if isinstance(image, str) and redact_address(image) != image:
                raise InvalidArgumentError(
                    f"frame {index} is a URL; pass a URL as the source, not as a frame"
                )
            message = _rotate_image(inputs.build_image_message(image), self._options.rotation)
            self.ledger.count_received()
            yield TimedFrame(float(timestamp), message)


def _derive_camera_name(source: Source) -> str:
    if isinstance(source, int):
        return f"camera{source}"
    if not isinstance(source, str | os.PathLike):
        return "camera"
    text = os.fspath(source)
    name = (
        Path(text).stem
        if redact_address(text) == text and not parse_scheme(text)
        else parse_host(text)
    )
    return name.encode(errors="replace").decode() or "camera"


def derive_camera_names(sources: Sequence[Source]) -> list[str]:
    """Return a unique name per source: its file stem or URL host, numbered on collision."""
    names: list[str] = []
    for stem in map(_derive_camera_name, sources):
        candidates = [stem, *(f"{stem}-{number + 1}" for number in range(1, len(sources)))]
        names.append(next(name for name in candidates if name not in names))
    return names
