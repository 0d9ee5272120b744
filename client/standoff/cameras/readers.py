"""Construction of a `FrameReader` for each source passed to `client.watch`."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from standoff.cameras.addresses import parse_scheme, redact_address
from standoff.cameras.sources import (
    CaptureOptions,
    FrameReader,
    IterableReader,
    Source,
    SourceError,
    derive_camera_names,
)
from standoff.errors import InvalidArgumentError
from standoff.video import import_av, is_video_file

_SUPPORTED_SCHEMES = ("rtsp", "rtsps", "http", "https")


def _is_device(source: object) -> bool:
    return isinstance(source, int) or (isinstance(source, str) and source.startswith("/dev/video"))


def _is_video_source(source: object) -> bool:
    if not isinstance(source, str | os.PathLike):
        return _is_device(source)
    return _is_device(source) or bool(parse_scheme(str(source))) or is_video_file(source)


def create_reader(source: Source, name: str, options: CaptureOptions) -> FrameReader:
    """Create the reader of `source`, without opening it."""
    if not isinstance(source, str | os.PathLike | int):
        if isinstance(source, bytes) or not isinstance(source, Iterable):
            raise InvalidArgumentError(
                "source must be a file path, a URL, a device index or an iterable of frames, "
                f"got {type(source).__name__}"
            )
        return IterableReader(source, name, options)
    import_av()  # PyAV is optional, so `capture` is imported only when a source needs it.
    from standoff.cameras.capture import inputs
    from standoff.cameras.capture.reader import VideoReader

    text = str(source) if isinstance(source, int) else os.fspath(source)
    if _is_device(source):
        return VideoReader(inputs.DeviceInput(text), name, options)
    if parse_scheme(text) in ("rtsp", "rtsps"):
        return VideoReader(inputs.RtspInput(text, options.ca_file), name, options)
    if parse_scheme(text) in ("http", "https"):
        return VideoReader(inputs.HttpInput(text, options.ca_file), name, options)
    if parse_scheme(text):
        raise InvalidArgumentError(
            f"source URL scheme must be one of {', '.join(_SUPPORTED_SCHEMES)}, "
            f"got {redact_address(text)}"
        )
    if not os.path.exists(text):  # noqa: PTH110 (Path.exists may raise, exposing the name.)
        raise SourceError(f"cannot read {redact_address(text)}: no such file")
    return VideoReader(inputs.FileInput(text), name, options)


def name_sources(source: Any, cameras: str | Sequence[str] | None) -> dict[str, Any]:
    """Return the sources in `source` by camera name.

    A list is treated as multiple sources if `cameras` is also a list, or if it contains a video
    path, URL or device. Otherwise it is the frames of one source.
    """
    is_sequence = isinstance(source, list | tuple)
    has_multiple_sources = is_sequence and (
        isinstance(cameras, list | tuple) or any(map(_is_video_source, source))
    )
    sources = list(source) if has_multiple_sources else [source]
    names = [cameras] if isinstance(cameras, str) else cameras or derive_camera_names(sources)
    if not sources or len(names) != len(sources) or len(set(names)) != len(names):
        raise InvalidArgumentError(
            f"camera must give a unique name for each source, got {len(names)} names "
            f"({len(set(names))} unique) for {len(sources)} sources"
        )
    return dict(zip(names, sources, strict=True))
