"""How FFmpeg opens each kind of source: files, RTSP, HTTP and capture devices."""

import io
import re
import ssl
import sys
import warnings
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Protocol

import av
from av.container import InputContainer

from standoff import decoding
from standoff.cameras.addresses import parse_scheme
from standoff.cameras.sources import SourceError

READ_TIMEOUT_SECONDS = 10.0  # A camera that sends no video for this long is disconnected.
HLS_TIMEOUT_SECONDS = 30.0  # A playlist is silent for the duration of a segment.
# In microseconds. FFmpeg yields no frame until probing ends.
_SHORT_PROBE_OPTIONS = {"analyzeduration": "300000"}
_RTSP_OPTIONS = {
    "rtsp_flags": "prefer_tcp",  # UDP is the fallback, because its packet loss corrupts frames.
    "buffer_size": "4194304",  # The UDP socket must hold a whole keyframe.
    **_SHORT_PROBE_OPTIONS,
}
_HTTP_OPTIONS = {"protocol_whitelist": "http,https,httpproxy,tcp,tls,crypto"}
_NO_PROBE_OPTIONS = {"probesize": "32"}
_SEGMENT_OPTION_NAMES = ("offset", "end_offset", "key", "iv")  # for byte ranges and AES-128
_JPEG_START = b"\xff\xd8\xff"
_JPEG_PART_HEADER = re.compile(rb"^content-type: *image/jpe?g", re.I | re.M)
_MAX_JPEG_STARTS_IN_STILL = 4  # A photo may embed a thumbnail, a preview and a gain map.
_SNIFF_BYTES, _MAX_SNIFF_BYTES = 512, 2**25
# AVFoundation opens a camera only at a frame rate that it supports exactly.
_AVFOUNDATION_FRAME_RATES = ("30", "25", "60", "24", "20", "15", "10", "5")

# An http:// URL uses `ca_file` only if it redirects to https://.
warnings.filterwarnings("ignore", category=av.error.UnusedOptionWarning, module=__name__)


class VideoInput(Protocol):
    """A source that FFmpeg can open."""

    address: str  # may contain a password
    live: bool | None  # None if only the opened container can tell

    def open_container(self) -> InputContainer: ...


class FileInput:
    live: bool | None = False

    def __init__(self, path: str) -> None:
        self.address = path

    def open_container(self) -> InputContainer:
        return decoding.open_file(self.address)


class DeviceInput:
    live: bool | None = True

    def __init__(self, device: str) -> None:
        self._platform: str = sys.platform
        if self._platform not in ("linux", "darwin"):
            raise SourceError(
                f"local cameras require Linux or macOS, got platform {self._platform!r}; "
                "pass an iterable of frames instead"
            )
        is_linux_index = self._platform == "linux" and device.isdigit()
        self.address = f"/dev/video{device}" if is_linux_index else device

    def open_container(self) -> InputContainer:
        if self._platform == "linux":
            return av.open(self.address, format="v4l2")
        *preferred_rates, last_rate = _AVFOUNDATION_FRAME_RATES
        for frame_rate in preferred_rates:
            with suppress(av.FFmpegError):
                return self._open_avfoundation(frame_rate)
        return self._open_avfoundation(last_rate)

    def _open_avfoundation(self, frame_rate: str) -> InputContainer:
        options = {"framerate": frame_rate}
        return av.open(self.address, format="avfoundation", container_options=options)


class _NetworkInput:
    def __init__(self, url: str, ca_file: str | None) -> None:
        scheme = parse_scheme(url)
        self.address = scheme + url[len(scheme) :]
        # The FFmpeg in PyAV's wheels does not find the system's certificate authorities.
        ca_file = ca_file or ssl.get_default_verify_paths().cafile
        self._tls_options = {"ca_file": ca_file} if ca_file else {}


class RtspInput(_NetworkInput):
    live: bool | None = True

    def open_container(self) -> InputContainer:
        options = _RTSP_OPTIONS | self._tls_options
        return av.open(self.address, container_options=options, timeout=READ_TIMEOUT_SECONDS)


class HttpInput(_NetworkInput):
    """Motion JPEG, HLS, a snapshot, or any other stream or recording over HTTP."""

    live: bool | None = None
    _format_name: str | None = None  # "" if FFmpeg detects the format

    def open_container(self) -> InputContainer:
        # Until it opens, the address may serve something else, such as a start-up page.
        format_name = self._detect_format() if self._format_name is None else self._format_name
        if format_name == "hls":
            container = self._open_playlist()
        else:
            options = _NO_PROBE_OPTIONS if format_name else {}
            container = self._open_url(self.address, format_name or None, options)
        self._format_name = format_name
        return container

    def _open_url(
        self, url: str, format_name: str | None, options: dict[str, str]
    ) -> InputContainer:
        return av.open(
            url,
            format=format_name,
            container_options=_HTTP_OPTIONS | self._tls_options | options,
            timeout=READ_TIMEOUT_SECONDS,
        )

    def _read_chunks(self, url: str, options: dict[str, str]) -> Generator[bytes]:
        """Yield the body at `url`. FFmpeg fetches it, with Basic or Digest authentication."""
        options = options | _NO_PROBE_OPTIONS | {"raw_packet_size": "65536"}
        with self._open_url(url, "data", options) as container:
            yield from map(bytes, filter(lambda packet: packet.size, container.demux()))

    def _detect_format(self) -> str:
        """Return the demuxer for a body that FFmpeg's defaults would misread, or else ""."""
        head = b""
        with closing(self._read_chunks(self.address, {})) as chunks:
            for chunk in chunks:
                head += chunk
                if head.startswith(b"#EXTM3U"):
                    return "hls"
                if _JPEG_PART_HEADER.search(head):
                    # The raw demuxer needs no boundary, but holds each frame until the next one.
                    return "mpjpeg" if head.lstrip().startswith(b"--") else "mjpeg"
                is_jpeg = _JPEG_START in head[:_SNIFF_BYTES]
                if is_jpeg and head.count(_JPEG_START) > _MAX_JPEG_STARTS_IN_STILL:
                    return "mjpeg"
                if len(head) >= (_MAX_SNIFF_BYTES if is_jpeg else _SNIFF_BYTES):
                    break
        return ""

    def _open_playlist(self) -> InputContainer:
        """Open an HLS playlist at its newest segment."""
        options = _HTTP_OPTIONS | _SHORT_PROBE_OPTIONS | {"live_start_index": "-1"}
        if parse_scheme(self.address) == "http":
            return av.open(self.address, container_options=options, timeout=HLS_TIMEOUT_SECONDS)
        # FFmpeg does not pass `ca_file` on to the segments, so each is fetched separately.
        return av.open(
            self.address,
            format="hls",
            container_options=options | {"http_persistent": "0", "http_multiple": "0"},
            timeout=HLS_TIMEOUT_SECONDS,
            io_open=self._download_resource,
        )

    def _download_resource(self, url: str, _flags: int, options: dict[str, str]) -> io.BytesIO:
        options = {name: options[name] for name in _SEGMENT_OPTION_NAMES if name in options}
        return io.BytesIO(b"".join(self._read_chunks(url, options)))
