"""Client-side rendering of the processed frames to a video with boxes and subject IDs."""

import io
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from standoff import arrays
from standoff.cameras.sources import TimedFrame
from standoff.errors import InvalidArgumentError, StandoffError
from standoff.results import Candidate
from standoff.v1 import standoff_pb2 as pb
from standoff.v1 import watch_pb2

type People = Sequence[tuple[watch_pb2.TrackedFace, Candidate | None]]

_logger = logging.getLogger("standoff.cameras")
_FORMATS_BY_SUFFIX = {".mp4": "mp4", ".mov": "mov", ".mkv": "matroska"}
_MATCHED_COLOR, _UNMATCHED_COLOR = (60, 220, 90), (255, 200, 40)
_TIME_BASE = Fraction(1, 1000)
# Fragmented output keeps memory use constant, and stays playable if the process is killed.
_CONTAINER_OPTIONS = {"movflags": "frag_keyframe+empty_moov+default_base_moof"}


def _create_private_file(path: Path) -> BinaryIO:
    """Create `path` with mode 0600, or else the first free one of NAME-2, NAME-3 and so on."""
    candidate, number = path, 1
    while True:
        try:
            return open(candidate, "xb", 0, opener=partial(os.open, mode=0o600))
        except FileExistsError:
            number += 1
            candidate = path.with_stem(f"{path.stem}-{number}")


def _decode_rgb_image(image: pb.Image) -> Image.Image:
    """Decode `image` to 8-bit RGB, contrast-stretching higher bit depths."""
    if image.HasField("array"):
        pixels = np.atleast_3d(arrays.decode_array(image.array))[..., 2::-1]
    else:
        decoded = ImageOps.exif_transpose(Image.open(io.BytesIO(image.encoded)))
        if not decoded.mode.startswith(("I", "F")):
            return decoded.convert("RGB")
        pixels = np.asarray(decoded)
    if pixels.dtype != np.uint8:
        pixels = np.interp(pixels, np.percentile(pixels, (0.1, 99.9)), (0, 255)).astype(np.uint8)
    return Image.fromarray(pixels.squeeze()).convert("RGB")


def _draw_people(canvas: Image.Image, people: People) -> None:
    draw = ImageDraw.Draw(canvas)
    font_size = max(12, canvas.height // 36)
    for person, match in people:
        color = _MATCHED_COLOR if match else _UNMATCHED_COLOR
        for box in (person.body_box, person.box) if person.HasField("body_box") else (person.box,):
            corners = (box.x, box.y, box.x + box.width, box.y + box.height)
            draw.rectangle(corners, outline=color, width=font_size // 6)
        if match:
            text_position = (max(box.x, 0), max(box.y - 1.3 * font_size, 0))
            font = ImageFont.load_default(font_size)
            label = match.subject_id + (" (body)" if match.evidence == "body" else "")
            draw.text(text_position, label, color, font, stroke_width=2, stroke_fill="black")


class Annotator:
    """Encodes annotated frames to a new private H.264 file, created on the first frame."""

    def __init__(self, path: Path, frame_rate: float) -> None:
        if path.suffix.lower() not in _FORMATS_BY_SUFFIX:
            raise InvalidArgumentError(
                f"annotate must end in one of {', '.join(_FORMATS_BY_SUFFIX)}, got {path.suffix!r}"
            )
        if not path.parent.is_dir():
            raise InvalidArgumentError(f"annotate: the directory of {path} does not exist")
        self._path, self._frame_rate = path, Fraction(frame_rate).limit_denominator(1001)
        self._stream: av.VideoStream | None = None
        self._start_time, self._last_pts = 0.0, -1

    def write_frame(self, frame: TimedFrame, people: People) -> None:
        image = frame.image
        canvas = _decode_rgb_image(image if isinstance(image, pb.Image) else image.encode())
        _draw_people(canvas, people)
        with self._translate_write_errors():
            if self._stream is None:
                self._stream, self._start_time = self._open_stream(*canvas.size), frame.time
            video_frame = av.VideoFrame.from_image(canvas)
            self._last_pts = max(
                round((frame.time - self._start_time) / _TIME_BASE), self._last_pts + 1
            )
            video_frame.pts, video_frame.time_base = self._last_pts, _TIME_BASE
            self._container.mux(self._stream.encode(video_frame))

    def close(self) -> None:
        if self._stream is not None:
            with self._translate_write_errors(), self._file, self._container:
                self._container.mux(self._stream.encode())

    def _open_stream(self, width: int, height: int) -> av.VideoStream:
        self._file = _create_private_file(self._path)
        if Path(self._file.name) != self._path:
            _logger.warning("%s exists, so the video is written to %s", self._path, self._file.name)
        container_format = _FORMATS_BY_SUFFIX[self._path.suffix.lower()]
        self._container = av.open(
            self._file,
            "w",
            container_format,
            container_options={} if container_format == "matroska" else _CONTAINER_OPTIONS,
        )
        options = {"preset": "veryfast", "tune": "zerolatency", "g": "50"}
        stream = self._container.add_stream("h264", self._frame_rate, options)
        # H.264 requires an even width and height.
        stream.codec_context.width, stream.codec_context.height = width // 2 * 2, height // 2 * 2
        stream.codec_context.time_base = _TIME_BASE
        return stream

    @contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        """Re-raise write errors as `StandoffError`, and discard the failed stream."""
        try:
            yield
        except (av.FFmpegError, OSError) as error:
            self._stream = None
            raise StandoffError(
                f"cannot write {self._path}: {error.strerror}", "BAD_FILE"
            ) from None
