"""The `FrameReader` for video files, network streams, snapshot URLs and capture devices."""

import errno
import logging
import time
from collections.abc import Generator, Iterator
from contextlib import closing

import av
from av.container import InputContainer

from standoff import decoding
from standoff.cameras.addresses import parse_scheme, redact_address
from standoff.cameras.capture import inputs
from standoff.cameras.capture.images import ImageFactory
from standoff.cameras.capture.live import LiveDecoder, receive_bursts
from standoff.cameras.ledger import FrameLedger
from standoff.cameras.sources import (
    CaptureOptions,
    CredentialsError,
    FrameSampler,
    SourceError,
    TimedFrame,
)

_logger = logging.getLogger("standoff.cameras")
_DURATION_TOLERANCE_SECONDS = 2.0  # The audio stream is often slightly longer than the video.


def _is_recording(container: InputContainer) -> bool:
    """Return whether an HTTP source is a finite recording.

    A live HLS playlist also reports a size, and live MP4 a duration, so the test depends on format.
    """
    if decoding.has_image_format(container):
        return False
    return bool(container.duration if container.format.name == "hls" else container.size)


def _convert_error(error: av.FFmpegError | OSError, address: str) -> SourceError:
    """Return a `SourceError` that names the cause, and no credential."""
    message = f"cannot read {redact_address(address)}: {error.strerror}"
    scheme = parse_scheme(address)
    if isinstance(error, av.HTTPUnauthorizedError | av.HTTPForbiddenError):
        return CredentialsError(f"{message}; check the user name and password")
    if isinstance(error, av.ExitError | TimeoutError):
        return SourceError(f"cannot read {redact_address(address)}: the camera did not respond")
    if scheme in ("rtsps", "https") and error.errno == errno.EIO:
        return SourceError(
            f"{message}; if no system authority signed its certificate, set camera_ca "
            "(--camera-ca), and use the host name that the certificate has"
        )
    if scheme and isinstance(error, av.InvalidDataError):
        return SourceError(f"cannot read {redact_address(address)}: it serves no video or image")
    return SourceError(message)


class VideoReader:
    """A `FrameReader` for any source that FFmpeg decodes."""

    def __init__(self, video_input: inputs.VideoInput, name: str, options: CaptureOptions) -> None:
        self._input, self._options = video_input, options
        self._address = redact_address(video_input.address)
        self._live = options.live if video_input.live is None else video_input.live
        self.ledger = FrameLedger(name, live=self._live is not False)
        self.reconnects = self.ledger.status.live
        self._images = ImageFactory(options)
        self._live_decoder = LiveDecoder(self.ledger, options.frame_rate)

    def read_frames(self) -> Generator[TimedFrame]:
        try:
            while True:
                next_poll_time = time.monotonic() + 1 / self._options.frame_rate
                with self._input.open_container() as container:
                    yield from self._read_container(container)
                    if not (self._live and decoding.has_image_format(container)):
                        return
                time.sleep(max(next_poll_time - time.monotonic(), 0))
        except (av.FFmpegError, OSError) as error:
            source_error = _convert_error(error, self._input.address)
        except UnicodeError:
            source_error = SourceError(f"cannot read {self._address}: it is not valid Unicode")
        # Raise outside the handler to avoid chaining PyAV's error, which contains the full URL.
        raise source_error

    def _read_container(self, container: InputContainer) -> Iterator[TimedFrame]:
        stream = decoding.find_video_stream(container)
        if stream is None:
            raise SourceError(f"{self._address} has no decodable video stream")
        if self._live is None:
            self._live = self.ledger.status.live = self.reconnects = not _is_recording(container)
        if not self._live:
            return self._read_recording(container, stream)
        if decoding.has_image_format(container):
            return self._read_snapshot(container, stream)
        return self._read_live_stream(container, stream)

    def _create_frame(
        self, stream: av.VideoStream, frame: av.VideoFrame, timestamp: float, due_time: float = 0
    ) -> TimedFrame:
        image = self._images.create_image(decoding.correct_aspect_ratio(frame, stream))
        return TimedFrame(round(timestamp, 3), image, due_time)

    def _read_recording(
        self, container: InputContainer, stream: av.VideoStream
    ) -> Iterator[TimedFrame]:
        """Yield sampled frames, with times in seconds from the start."""
        status = self.ledger.status
        if self._options.use_decoder_threads:
            stream.codec_context.thread_type = "AUTO"
        else:
            stream.codec_context.thread_count = 1
        recording = decoding.Recording(container, stream, self.ledger)
        status.duration = recording.get_declared_duration()
        self.ledger.set_start(0.0)
        sampler, is_empty = FrameSampler(self._options.frame_rate), True
        for timestamp, frame in recording.decode_frames():
            is_empty = False
            self.ledger.record_decoded(timestamp, frame.is_corrupt)
            if sampler.should_sample(timestamp):
                yield self._create_frame(stream, frame, timestamp)
            else:
                self.ledger.count_skipped("frame_rate")
        if is_empty:
            raise SourceError(f"{self._address} has no decodable frame")
        end = recording.timeline.end
        if end + recording.timeline.interval + _DURATION_TOLERANCE_SECONDS < (status.duration or 0):
            message = "%s: video ends at %.1f s of %.1f s; the file may be truncated"
            _logger.warning(message, status.name, end, status.duration)
        status.duration = max(status.duration or 0, end)

    def _read_snapshot(
        self, container: InputContainer, stream: av.VideoStream
    ) -> Iterator[TimedFrame]:
        decoder = decoding.PacketDecoder(stream, self.ledger)
        frames = [
            frame for packet in container.demux(stream) for frame in decoder.decode_packet(packet)
        ]
        decoder.finish()
        if not frames:
            raise SourceError(f"{self._address} served an undecodable image")
        self.ledger.count_skipped("frame_rate", len(frames) - 1)  # embedded previews
        yield self._create_frame(stream, frames[0], time.time())

    def _read_live_stream(
        self, container: InputContainer, stream: av.VideoStream
    ) -> Iterator[TimedFrame]:
        is_hls = container.format.name == "hls"
        timeout = inputs.HLS_TIMEOUT_SECONDS if is_hls else inputs.READ_TIMEOUT_SECONDS
        with (
            closing(receive_bursts(container, stream, timeout)) as bursts,
            closing(self._live_decoder.decode_bursts(stream, bursts)) as frames,
        ):
            for timing, frame in frames:
                yield self._create_frame(stream, frame, timing.time, timing.due_time)
