"""One camera's settings: their validation, and the construction of its stream."""

import math
import os
import ssl
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from standoff.cameras.feed import FrameBuffer
from standoff.cameras.readers import create_reader
from standoff.cameras.sources import CaptureOptions, Source
from standoff.cameras.stream import CameraEvent, CameraStream
from standoff.connection import Connection
from standoff.errors import InvalidArgumentError
from standoff.v1 import standoff_pb2 as pb
from standoff.v1 import watch_pb2
from standoff.video import import_av

if TYPE_CHECKING:
    from standoff.cameras.annotation import Annotator

MODALITIES = {"face": pb.MODALITY_FACE, "thermal": pb.MODALITY_THERMAL}
DEFAULT_FRAME_RATE = 10.0


def load_tls_context(ca_file: str | os.PathLike[str] | None, parameter: str) -> ssl.SSLContext:
    """Return a client context that trusts `ca_file`, or with None the system's authorities."""
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise InvalidArgumentError(f"{parameter}: cannot read {ca_file}: {cause}") from None


def build_annotation_path(path: str | os.PathLike[str], camera: str) -> Path:
    """Return the output path of `camera`, for a `path` that several cameras share."""
    return Path(path).with_stem(f"{Path(path).stem}-{quote(camera, safe=' ')}")


def _build_box(values: Sequence[float], parameter: str) -> pb.Box:
    if not hasattr(values, "__len__") or len(values) != 4:
        raise InvalidArgumentError(f"{parameter} must be (x, y, width, height), got {values!r}")
    x, y, width, height = values
    return pb.Box(x=x, y=y, width=width, height=height)


@dataclass(frozen=True)
class CameraSettings:
    """The arguments of `Client.watch` for one camera."""

    name: str
    source: Source
    galleries: Sequence[str]
    fpir: float | None = None
    modality: str = "face"
    region: Sequence[float] | None = None
    exclude: Sequence[Sequence[float]] = ()
    min_face: float | None = None
    frame_rate: float = DEFAULT_FRAME_RATE
    rotate: int | None = None
    bodies: bool = False
    live: bool | None = None
    camera_ca: str | os.PathLike[str] | None = None
    recorded_at: datetime | None = None
    annotate: str | os.PathLike[str] | None = None

    def create_stream(
        self, connection: Connection, emit_event: Callable[[CameraEvent], None], is_alone: bool
    ) -> CameraStream:
        """Validate the settings, and create the camera's stream without starting it.

        A camera that `is_alone` fails if it cannot connect at first; any other keeps retrying.
        """
        try:
            request = self._build_base_request()
            reader = create_reader(self.source, self.name, self._build_capture_options(is_alone))
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"invalid watch argument: {error}") from error
        if self.recorded_at and reader.ledger.status.live:
            raise InvalidArgumentError(f"recorded_at requires a recording, but {self.name} is live")
        buffer = FrameBuffer(reader, retry_first_connection=not is_alone)
        return CameraStream(connection, request, buffer, emit_event, self._create_annotator())

    def _build_base_request(self) -> watch_pb2.WatchRequest:
        if self.modality not in MODALITIES:
            raise InvalidArgumentError(
                f"modality must be {' or '.join(MODALITIES)}, got {self.modality!r}"
            )
        if not self.galleries:
            raise InvalidArgumentError("gallery must name at least one gallery, got none")
        first_gallery, *additional_galleries = dict.fromkeys(self.galleries)
        settings = watch_pb2.WatchSettings(
            camera=self.name,
            modality=MODALITIES[self.modality],
            fpir=self.fpir,
            region=None if self.region is None else _build_box(self.region, "region"),
            min_face=self.min_face,
            additional_galleries=additional_galleries,
            exclusions=[_build_box(box, "each box of exclude") for box in self.exclude],
            upright=self.rotate is not None,
            bodies=self.bodies,
        )
        if self.recorded_at:
            if not isinstance(self.recorded_at, datetime):
                raise TypeError(f"recorded_at must be a datetime, got {self.recorded_at!r}")
            settings.recorded_at.FromMilliseconds(round(self.recorded_at.timestamp() * 1000))
        return watch_pb2.WatchRequest(gallery=first_gallery, settings=settings)

    def _build_capture_options(self, is_alone: bool) -> CaptureOptions:
        if not 1 <= self.frame_rate < math.inf:
            raise InvalidArgumentError(f"frame_rate must be finite and >= 1, got {self.frame_rate}")
        if (self.rotate or 0) % 90:
            raise InvalidArgumentError(f"rotate must be 0, 90, 180 or 270, got {self.rotate}")
        if self.camera_ca:
            load_tls_context(self.camera_ca, "camera_ca")
        return CaptureOptions(
            self.frame_rate,
            thermal=self.modality == "thermal",
            live=False if self.recorded_at and self.live is None else self.live,
            rotation=int(self.rotate or 0) % 360,
            min_face=self.min_face,
            ca_file=os.fspath(self.camera_ca) if self.camera_ca else None,
            use_decoder_threads=is_alone,
        )

    def _create_annotator(self) -> Annotator | None:
        if self.annotate is None:
            return None
        import_av()
        from standoff.cameras.annotation import Annotator

        path, source = Path(self.annotate), self.source
        if isinstance(source, str | os.PathLike) and os.path.realpath(source) == str(
            path.resolve()
        ):
            raise InvalidArgumentError(f"annotate would overwrite the source file {path}")
        return Annotator(path, self.frame_rate)
