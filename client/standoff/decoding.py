"""The video decoder that `read_video` and `watch` share. Importing it requires PyAV."""

import heapq
import io
import math
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import av
import numpy as np
from av.codec.context import Flags
from av.container import InputContainer
from numpy.typing import NDArray

_MAX_VISIBLE_BIT_DEPTH = 10  # as in phone HDR video; deeper formats may be radiometric
_MAX_REORDERED_FRAMES = 16  # the limit of H.264 and H.265
_MAX_SWAPPED_FRAMES = 4  # for misordered timestamps in a stream with no B-frames
_MAX_DECODER_DELAY = 48  # frames, for reordering and frame threads
_MAX_PIXELS = 8192 * 4352  # the largest H.265 picture
_TICKS_PER_SECOND = 1_000_000
_TEXT_FORMATS = ("adf", "bin", "idf", "tty", "xbin")  # FFmpeg renders these as video.
_STILL_BRANDS = ("avif", "heic", "heix", "mif1")
_MAX_PICTURES_IN_STILL = 3  # A photo may also contain a preview and a gain map.


class FrameCounter(Protocol):
    """Receives a decoder's frame counts."""

    def count_received(self, count: int = 1) -> None: ...

    def count_skipped(self, cause: str, count: int = 1) -> None: ...


def open_file(path: str | os.PathLike[str] | bytes) -> InputContainer:
    """Open a local file, or its contents. FFmpeg detects the format, and opens no URL."""
    if isinstance(path, bytes):  # They may be an upload, so a playlist must not open files either.
        limits = {"max_pixels": str(_MAX_PIXELS)}
        options = {"protocol_whitelist": "none"}
        return av.open(io.BytesIO(path), "r", options=limits, container_options=options)
    # An absolute path prevents FFmpeg from parsing a prefix of the name as a protocol.
    file_name = os.fspath(Path(path).absolute())
    return av.open(file_name, container_options={"protocol_whitelist": "file"})


def find_video_stream(container: InputContainer) -> av.VideoStream | None:
    """Return the main video stream of `container`, or None if it has no decodable one."""
    stream = container.streams.best("video")
    return stream if isinstance(stream, av.VideoStream) and stream.codec_context else None


def has_image_format(container: InputContainer) -> bool:
    """Return whether `container` was opened by one of FFmpeg's still image demuxers."""
    return container.format.name.endswith(("_pipe", "image2", "jpeg_mpf"))


def probe_video_file(path: str | os.PathLike[str] | bytes) -> bool:
    """Return whether FFmpeg recognizes the file as a video, as opposed to a still or other data."""
    try:
        with open_file(path) as container:
            stream = find_video_stream(container)
            if stream is None or container.format.name in _TEXT_FORMATS:
                return False
            if has_image_format(container):
                packets = (packet for packet in container.demux(stream) if packet.size)
                return any(index >= _MAX_PICTURES_IN_STILL for index, _ in enumerate(packets))
            return container.metadata.get("major_brand") not in _STILL_BRANDS
    except av.FFmpegError, OSError, ValueError:
        return False


def correct_aspect_ratio(frame: av.VideoFrame, stream: av.VideoStream) -> av.VideoFrame:
    """Return `frame` with square pixels. Many recorders halve the horizontal resolution."""
    return frame.reformat(width=round(frame.width * float(stream.sample_aspect_ratio or 1)))


def frame_to_array(frame: av.VideoFrame) -> NDArray[Any]:
    """Return `frame` rotated upright, as 8-bit BGR, or 16-bit if it may hold thermal counts."""
    components = frame.format.components
    if len(components) == 1 and components[0].bits > 8:
        pixels = frame.to_ndarray(format="gray16le")
    elif components[0].bits > _MAX_VISIBLE_BIT_DEPTH:
        pixels = frame.to_ndarray(format="bgr48le")
    else:
        pixels = frame.to_ndarray(format="bgr24")
    return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))


class Timeline:
    """Maps packet timestamps, which may be absent or restart, to seconds from the first packet."""

    def __init__(self, stream: av.VideoStream) -> None:
        self._time_base = float(stream.time_base)
        self.interval = 1 / float(stream.guessed_rate or 25)
        self.end = -self.interval  # the greatest position so far
        self._offset = 0.0
        self._previous_pts: int | None = None
        self._previous_dts: int | None = None

    def compute_position(self, packet: av.Packet[Any]) -> float:
        """Return the presentation time of `packet`. Call it for each packet, in decoding order."""
        pts = packet.dts if packet.pts is None else packet.pts
        if pts is not None and self._is_continuous(packet, pts):
            position = pts * self._time_base + self._offset
        else:
            position = self.end + self.interval
            self._offset = position - (pts or 0) * self._time_base
        self._previous_pts, self._previous_dts = pts, packet.dts
        self.end = max(self.end, position)
        return position

    def _is_continuous(self, packet: av.Packet[Any], pts: int) -> bool:
        """Return whether `pts` continues the previous timestamps, allowing for reordering."""
        if self._previous_pts is None or pts == self._previous_pts:
            return False
        dts, previous_dts = packet.dts, self._previous_dts
        if dts is not None and previous_dts is not None and dts > previous_dts:
            return True
        depth = _MAX_SWAPPED_FRAMES if packet.is_keyframe else _MAX_REORDERED_FRAMES
        return (self._previous_pts - pts) * self._time_base < (depth + 1) * self.interval


class PacketDecoder:
    """Decodes a stream's packets, and counts each one that yields no frame as unusable."""

    def __init__(self, stream: av.VideoStream, counter: FrameCounter | None) -> None:
        # Without this flag, one lost H.265 frame suppresses all output until the next keyframe.
        stream.codec_context.flags |= Flags.output_corrupt
        stream.codec_context.options = {"max_pixels": str(_MAX_PIXELS)}
        self._counter = counter
        self._pending_count = 0
        self._has_intact_frame = False

    def decode_packet(self, packet: av.Packet[Any]) -> list[av.VideoFrame]:
        """Return the frames that `packet` completes. An empty packet flushes the decoder."""
        received_count = int(packet.size > 0 and not packet.is_discard)
        error_count = 0
        try:
            frames = packet.decode()
        except av.FFmpegError:
            frames, error_count = [], 1
        # Until the first intact frame there is no reference picture, so the output is gray.
        while frames and not self._has_intact_frame and frames[0].is_corrupt:
            del frames[0]
            error_count += 1
        self._has_intact_frame |= bool(frames)
        received_count = max(received_count, len(frames) - self._pending_count)
        self._pending_count += received_count - len(frames)
        if self._counter:
            self._counter.count_received(received_count)
        self._discard_pending(max(error_count, self._pending_count - _MAX_DECODER_DELAY))
        return frames

    def finish(self) -> None:
        """Count the packets that have still yielded no frame at the end of the stream."""
        self._discard_pending(self._pending_count)

    def _discard_pending(self, count: int) -> None:
        count = min(count, self._pending_count)
        self._pending_count -= count
        if count and self._counter:
            self._counter.count_skipped("unusable", count)


def _sort_timestamps(
    frames: Iterable[av.VideoFrame], window_size: int
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Pair `frames`, which are in display order, with their timestamps in ascending order.

    AVI stores timestamps in decoding order, so B-frames leave the decoder with each other's.
    """
    window = deque[av.VideoFrame]()
    timestamps: list[int] = []
    for frame in frames:
        window.append(frame)
        heapq.heappush(timestamps, frame.pts or 0)
        if len(window) > window_size:
            yield heapq.heappop(timestamps), window.popleft()
    yield from zip(sorted(timestamps), window, strict=True)


class Recording:
    """A finite video. `timeline.end` is the time of the last packet that has been read."""

    def __init__(
        self, container: InputContainer, stream: av.VideoStream, counter: FrameCounter | None = None
    ) -> None:
        self._container, self._stream = container, stream
        self._decoder = PacketDecoder(stream, counter)
        self.timeline = Timeline(stream)

    def get_declared_duration(self) -> float | None:
        """Return the duration in seconds that the container declares, or None."""
        container = self._container
        if not container.duration or container.duration_estimation_method == "bitrate":
            return None
        # Matroska declares the end time, and the other formats the length.
        start = (container.start_time or 0) if "matroska" in container.format.name else 0
        return max(container.duration - start, 0) / av.time_base or None

    def decode_frames(self) -> Generator[tuple[float, av.VideoFrame]]:
        """Yield each frame with its time, in nondecreasing seconds from the start."""
        has_b_frames = self._stream.codec_context.has_b_frames
        window_size = _MAX_REORDERED_FRAMES if has_b_frames else _MAX_SWAPPED_FRAMES
        origin, latest = math.inf, 0.0
        for ticks, frame in _sort_timestamps(self._decode_packets(), window_size):
            if origin == math.inf:  # In an open GOP, the first frame precedes the first packet.
                origin = min(ticks, 0)
            latest = max(latest, (ticks - origin) / _TICKS_PER_SECOND)
            yield latest, frame

    def _decode_packets(self) -> Iterator[av.VideoFrame]:
        for packet in self._container.demux(self._stream):
            if packet.size and not packet.is_discard:
                packet.pts = round(self.timeline.compute_position(packet) * _TICKS_PER_SECOND)
            yield from self._decoder.decode_packet(packet)
        self._decoder.finish()
