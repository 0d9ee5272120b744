"""Conversion and validation of Watch requests."""

import math
from dataclasses import dataclass

from standoff.v1 import watch_pb2
from standoff_models.errors import InputError
from standoff_models.modalities import Modality
from standoff_models.tracking.geometry import DEFAULT_MIN_FACE, ViewSettings
from standoff_server.converters import requests, validation

_MAX_GALLERIES = 16
_MAX_PATCHES = 16
_MAX_RECORDING_SECONDS = 366 * 86_400


@dataclass(frozen=True)
class WatchSpec:
    """The settings of one Watch stream, taken from its first request."""

    gallery_names: tuple[str, ...]
    camera: str
    modality: Modality
    target_fpir: float | None
    view: ViewSettings
    is_recording: bool
    recorded_at: float | None  # the Unix time of a recording's start
    key_name: str


def _parse_gallery_names(request: watch_pb2.WatchRequest) -> tuple[str, ...]:
    names = (request.gallery, *request.settings.additional_galleries)
    validation.validate_count(len(names), _MAX_GALLERIES, "the number of galleries")
    for index, name in enumerate(names):
        validation.validate_name(name, "gallery")
        if name in names[:index]:
            raise InputError(f"galleries must be distinct, got {name!r} twice")
    return names


def _parse_view_settings(settings: watch_pb2.WatchSettings) -> ViewSettings:
    width, height = settings.reference_width, settings.reference_height
    if bool(width) != bool(height):
        raise InputError(
            f"reference_width and reference_height must both be set or both be 0, "
            f"got {width}x{height}"
        )
    return ViewSettings(
        requests.parse_box(settings.region) if settings.HasField("region") else None,
        tuple(map(requests.parse_box, settings.exclusions)),
        (width, height) if width else None,
        settings.min_face if settings.HasField("min_face") else DEFAULT_MIN_FACE,
        settings.upright,
        settings.bodies,
    )


def parse_watch_spec(request: watch_pb2.WatchRequest, key_name: str) -> WatchSpec:
    """Convert the settings in a Watch stream's first request."""
    settings = request.settings
    modality = requests.parse_modality(settings.modality)
    if modality not in (Modality.FACE, Modality.THERMAL):
        raise InputError(f"modality must be face or thermal, got {modality}")
    if settings.bodies and modality is not Modality.FACE:
        raise InputError(f"bodies requires modality face, got {modality}")
    if settings.HasField("recorded_at") and not settings.recording:
        raise InputError("recorded_at applies only to a recording, but the source is live")
    return WatchSpec(
        _parse_gallery_names(request),
        validation.validate_length(settings.camera, "camera"),
        modality,
        requests.parse_error_rate(settings, "fpir"),
        _parse_view_settings(settings),
        settings.recording,
        requests.parse_timestamp(settings, "recorded_at"),
        key_name,
    )


def validate_watch_request(request: watch_pb2.WatchRequest, spec: WatchSpec) -> None:
    """Raise `InputError` unless `request` is a valid part of the stream that `spec` describes."""
    if request.gallery != spec.gallery_names[0]:
        raise InputError(
            f"gallery must be {spec.gallery_names[0]!r} in every request of this stream, "
            f"got {request.gallery!r}"
        )
    if not math.isfinite(request.time):
        raise InputError(f"time must be finite, got {request.time}")
    if spec.recorded_at is not None and not 0 <= request.time <= _MAX_RECORDING_SECONDS:
        raise InputError(
            f"time must be an offset of 0 to {_MAX_RECORDING_SECONDS:,} seconds from recorded_at, "
            f"got {request.time}"
        )
    if (patch_count := len(request.delta.patches)) > _MAX_PATCHES:
        raise InputError(f"delta must have at most {_MAX_PATCHES} patches, got {patch_count}")
    # A thermal image's contrast and palette are estimated from all of its pixels.
    if patch_count and spec.modality is not Modality.FACE:
        raise InputError(f"delta patches require modality face, got {spec.modality}")
    if request.state not in watch_pb2.CameraState.values():
        raise InputError(f"state must be a value of the CameraState enum, got {request.state}")
    validation.validate_length(request.state_detail, "state_detail")


def parse_camera_state(request: watch_pb2.WatchRequest) -> str:
    """Return the camera's state in lower case, such as "up", or "" if it is not reported."""
    name = watch_pb2.CameraState.Name(request.state)
    return name.removeprefix("CAMERA_STATE_").lower() if request.state else ""
