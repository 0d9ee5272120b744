"""Frame extraction from video files. Requires the `video` extra."""

import math
import mimetypes
import os
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from standoff.errors import InvalidArgumentError, StandoffError

if TYPE_CHECKING:
    from av import VideoFrame

type VideoFile = str | os.PathLike[str] | bytes

# For listing directories. A file that is named explicitly is probed, whatever its suffix.
VIDEO_SUFFIXES = {
    ".264", ".265", ".3gp", ".asf", ".avi", ".dav", ".flv", ".h264", ".h265", ".hevc", ".m2ts",
    ".m4v", ".mjpeg", ".mjpg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm",
    ".wmv",
}  # fmt: skip
_MAX_RETAINED_PIXELS = 32 * 3840 * 2160  # bounds the memory used while sampling


def import_av() -> ModuleType:
    """Import PyAV, or raise `StandoffError` if the `video` extra is not installed."""
    try:
        import av
    except ImportError:
        message = "reading video requires the `video` extra of standoff"
        raise StandoffError(message, "MISSING_EXTRA") from None
    return av


def is_video_file(path: str | os.PathLike[str]) -> bool:
    """Return whether `path` is a video. FFmpeg probes a file with an unfamiliar suffix."""
    if Path(path).suffix.lower() in VIDEO_SUFFIXES:
        return True
    is_image = (mimetypes.guess_file_type(path)[0] or "").startswith("image/")
    if is_image or not (Path(path).is_file() and find_spec("av")):
        return False
    from standoff.decoding import probe_video_file

    return probe_video_file(path)


def _get_display_name(video: VideoFile) -> str:
    return "the file" if isinstance(video, bytes) else os.fspath(video)


def _decode_arrays(path: VideoFile, max_count: int | None) -> Iterator[NDArray[Any]]:
    av = import_av()
    from standoff import decoding

    try:
        with decoding.open_file(path) as container:
            stream = decoding.find_video_stream(container)
            if stream is None:
                raise InvalidArgumentError(
                    f"{_get_display_name(path)} has no video stream", "BAD_FILE"
                )
            stream.codec_context.thread_type = "AUTO"
            frames = (frame for _, frame in decoding.Recording(container, stream).decode_frames())
            for frame in frames if max_count is None else _sample_uniformly(frames, max_count):
                yield decoding.frame_to_array(decoding.correct_aspect_ratio(frame, stream))
    except av.FFmpegError as error:
        message = f"cannot read {_get_display_name(path)} as a video: {error.strerror}"
        raise InvalidArgumentError(message, "BAD_FILE") from None


def _sample_uniformly(frames: Iterable[VideoFrame], max_count: int) -> list[VideoFrame]:
    """Select up to `max_count` evenly spaced frames in one pass.

    The container's declared duration is not used, because it may be missing or wrong.
    """
    retained: list[VideoFrame] = []
    stride = 1
    for index, frame in enumerate(frames):
        if index % stride == 0:
            retained.append(frame)
        pixel_count = len(retained) * frame.width * frame.height
        if len(retained) > 2 * max_count or pixel_count > _MAX_RETAINED_PIXELS:
            retained, stride = retained[::2], stride * 2
    sample_count = min(max_count, len(retained))
    return [
        retained[math.floor((index + 0.5) * len(retained) / sample_count)]
        for index in range(sample_count)
    ]


def read_video(path: VideoFile, frames: int | None = 16) -> Iterator[NDArray[Any]]:
    """Decode evenly spaced frames from a video file.

    Args:
        path: Path of the video file, or its contents.
        frames: Maximum number of frames, or None for all of them.

    Returns:
        An iterator of upright frames with square pixels: 8-bit BGR, or 16-bit if the video may
        hold thermal counts.

    Raises:
        InvalidArgumentError: `frames` is less than 1, or the file has no decodable video.
        StandoffError: The `video` extra is not installed.
    """
    if frames is not None and frames < 1:
        raise InvalidArgumentError(f"frames must be at least 1, got {frames}")
    is_empty = True
    for pixels in _decode_arrays(path, frames):
        is_empty = False
        yield pixels
    if is_empty:
        raise InvalidArgumentError(
            f"{_get_display_name(path)} has no decodable video frame", "BAD_FILE"
        )
