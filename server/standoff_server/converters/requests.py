"""Conversion of request messages to validated internal types."""

import time
from datetime import UTC, datetime
from typing import Any

import numpy as np

from standoff import arrays
from standoff.errors import InvalidArgumentError
from standoff.v1 import standoff_pb2 as pb
from standoff_models.arrays import Floats
from standoff_models.detection.people import InputImage
from standoff_models.errors import ImageError, InputError
from standoff_models.imaging.images import Source
from standoff_models.matching.searches import RerankRule
from standoff_models.modalities import Modality
from standoff_models.thermal import Planes
from standoff_server.converters import validation
from standoff_server.converters.specs import (
    DEFAULT_CANDIDATE_COUNT,
    SearchOptions,
    SearchSpec,
)

MODALITY_BY_NUMBER = {
    pb.Modality.Value(f"MODALITY_{modality.name}"): modality for modality in Modality
}
_RERANK_RULE_BY_NUMBER = {pb.RERANK_UNSPECIFIED: RerankRule.FUSED} | {
    pb.Rerank.Value(f"RERANK_{rule.name}"): rule
    for rule in RerankRule
    if rule is not RerankRule.FUSED
}
_MAX_TIMESTAMP = 253_402_300_799  # the end of the year 9999
_MAX_DURATION_SECONDS = 100 * 365 * 86_400
_MAX_PAGE_TOKEN = 2**62  # Database integers are signed, and page tokens are unsigned.


def parse_modality(number: Any) -> Modality:
    """Convert a `Modality` enum value. An unspecified modality means face."""
    if number and number not in MODALITY_BY_NUMBER:
        raise InputError(f"modality must be a value of the Modality enum, got {number}")
    return MODALITY_BY_NUMBER.get(number, Modality.FACE)


def parse_rerank_rule(number: Any) -> RerankRule:
    """Convert a `Rerank` enum value. An unspecified rule means fused."""
    if number not in _RERANK_RULE_BY_NUMBER:
        raise InputError(f"rerank must be a value of the Rerank enum, got {number}")
    return _RERANK_RULE_BY_NUMBER[number]


def _parse_image_source(image: pb.Image) -> Source:
    source_field = image.WhichOneof("source")
    if source_field == "encoded":
        return image.encoded
    if source_field == "array":
        try:
            return arrays.decode_array(image.array)
        except InvalidArgumentError as error:
            raise InputError(str(error)) from None
    raise ImageError(f"image source must be encoded or array, got {source_field or 'none'}")


def parse_image(image: pb.Image) -> InputImage:
    """Convert an image and its location hints. Encoded bytes are not decoded here."""
    source: Source | Planes
    if image.HasField("stokes"):
        planes = [_parse_image_source(plane) for plane in image.stokes.planes[:5]]
        source = Planes(planes, list(image.stokes.mosaic_angles))
    else:
        source = _parse_image_source(image)
    box = parse_box(image.box) if image.HasField("box") else None
    landmarks = None
    if image.landmarks:
        if len(image.landmarks) != 10:
            raise InputError(
                f"landmarks must be 10 numbers (x and y of 5 points), got {len(image.landmarks)}"
            )
        landmarks = np.array(image.landmarks, np.float32).reshape(5, 2)
    return InputImage(source, box, landmarks, image.aligned)


def parse_box(box: pb.Box) -> Floats:
    return np.array([box.x, box.y, box.width, box.height], np.float32)


def parse_error_rate(message: Any, field_name: str) -> float | None:
    """Return an optional FPIR or FMR field, or None if it is unset."""
    if not message.HasField(field_name):
        return None
    return validation.validate_error_rate(getattr(message, field_name), field_name)


def parse_search_spec(
    request: pb.IdentifyRequest | pb.IdentifyManyRequest | pb.IdentifyStreamRequest,
    key_name: str = "",
) -> SearchSpec:
    """Convert the gallery, modality and options of an identification request."""
    modality, options = parse_modality(request.modality), request.options
    top_k = options.top_k or DEFAULT_CANDIDATE_COUNT
    search_options = SearchOptions(
        validation.validate_count(top_k, validation.MAX_CANDIDATES, "top_k"),
        parse_error_rate(options, "fpir"),
        parse_rerank_rule(options.rerank),
        options.include_crops,
        options.include_tilt,
        key_name=key_name if request.camera else "",  # so that other requests share a batch
    )
    return SearchSpec(request.gallery, modality, search_options)


def parse_timestamp(message: Any, field_name: str) -> float | None:
    """Return a timestamp field as Unix time, or None if it is unset."""
    if not message.HasField(field_name):
        return None
    timestamp = getattr(message, field_name)
    if not 0 <= timestamp.seconds < _MAX_TIMESTAMP or not 0 <= timestamp.nanos < 10**9:
        raise InputError(
            f"{field_name} must be a time from 1970 to 9999, "
            f"got seconds={timestamp.seconds}, nanos={timestamp.nanos}"
        )
    return float(timestamp.seconds + timestamp.nanos / 1e9)


def parse_expiry(message: Any) -> float | None:
    """Return `expires_at` as Unix time: 0 for no expiry, or None if it is unset.

    A past time is rejected: it would erase the data immediately, and is probably a mistake.
    """
    expires_at = parse_timestamp(message, "expires_at")
    if expires_at and expires_at < time.time():
        raise InputError(
            f"expires_at must not be in the past, got {datetime.fromtimestamp(expires_at, UTC)}; "
            "to erase now, delete"
        )
    return expires_at


def _parse_duration(settings: pb.GallerySettings, field_name: str) -> float:
    seconds: float = getattr(settings, field_name)
    if not 0 <= seconds <= _MAX_DURATION_SECONDS:
        raise InputError(
            f"{field_name} must be from 0 to {_MAX_DURATION_SECONDS:,} (100 years), got {seconds}"
        )
    return seconds


def parse_gallery_settings(settings: pb.GallerySettings) -> dict[str, float | None]:
    """Return the settings that are set, keyed by their column in the galleries table."""
    columns: dict[str, float | None] = {}
    if settings.HasField("default_fpir"):
        columns["default_fpir"] = parse_error_rate(settings, "default_fpir")
    if settings.HasField("expires_at"):
        columns["expires_at"] = parse_expiry(settings) or None
    if settings.HasField("body_lifetime_seconds"):
        columns["body_lifetime"] = _parse_duration(settings, "body_lifetime_seconds")
    if settings.HasField("review_seconds"):
        columns["review_seconds"] = _parse_duration(settings, "review_seconds")
    if settings.HasField("sighting_seconds"):
        columns["sighting_seconds"] = _parse_duration(settings, "sighting_seconds")
    return columns


def parse_page_token(page_token: int) -> int:
    """Clamp `page_token` to the range of database ids."""
    return min(page_token, _MAX_PAGE_TOKEN)


def parse_page_size(page_size: int, default: int = validation.MAX_PAGE_SIZE) -> int:
    """Validate `page_size`, where 0 selects `default`."""
    return validation.validate_count(page_size or default, validation.MAX_PAGE_SIZE, "page_size")
