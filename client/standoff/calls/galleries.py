"""Calls that create, read, update and delete galleries."""

from datetime import datetime

from standoff.calls.base import (
    BULK_TIMEOUT_MULTIPLIER,
    UnaryCall,
    convert_argument_errors,
    discard_response,
    encode_timestamp,
)
from standoff.results import Gallery
from standoff.v1 import standoff_pb2 as pb


@convert_argument_errors()
def build_gallery_settings(
    *,
    default_fpir: float | None,
    expires_at: datetime | None,
    body_lifetime_seconds: float | None,
    review_seconds: float | None,
    sighting_seconds: float | None = None,
) -> pb.GallerySettings:
    """Build a `GallerySettings` message. An argument of None leaves its field unset."""
    return pb.GallerySettings(
        default_fpir=default_fpir,
        expires_at=encode_timestamp(expires_at),
        body_lifetime_seconds=body_lifetime_seconds,
        review_seconds=review_seconds,
        sighting_seconds=sighting_seconds,
    )


def _parse_gallery(
    response: pb.CreateGalleryResponse | pb.UpdateGalleryResponse | pb.GetGalleryResponse,
) -> Gallery:
    return Gallery.from_proto(response.gallery)


def _parse_gallery_list(response: pb.ListGalleriesResponse) -> list[Gallery]:
    return [Gallery.from_proto(gallery) for gallery in response.galleries]


@convert_argument_errors()
def build_create_gallery_call(gallery: str, settings: pb.GallerySettings) -> UnaryCall[Gallery]:
    """Build a CreateGallery call."""
    return UnaryCall(pb.CreateGalleryRequest(gallery=gallery, settings=settings), _parse_gallery)


@convert_argument_errors()
def build_update_gallery_call(
    gallery: str, settings: pb.GallerySettings, if_revision: int = 0
) -> UnaryCall[Gallery]:
    """Build an UpdateGallery call."""
    request = pb.UpdateGalleryRequest(gallery=gallery, settings=settings, if_revision=if_revision)
    return UnaryCall(request, _parse_gallery)


@convert_argument_errors()
def build_get_gallery_call(gallery: str) -> UnaryCall[Gallery]:
    """Build a GetGallery call."""
    return UnaryCall(pb.GetGalleryRequest(gallery=gallery), _parse_gallery)


def build_list_galleries_call() -> UnaryCall[list[Gallery]]:
    """Build a ListGalleries call."""
    return UnaryCall(pb.ListGalleriesRequest(), _parse_gallery_list)


@convert_argument_errors()
def build_delete_gallery_call(
    gallery: str, if_revision: int = 0, if_subjects: int | None = None
) -> UnaryCall[None]:
    """Build a DeleteGallery call."""
    request = pb.DeleteGalleryRequest(
        gallery=gallery, if_revision=if_revision, if_subjects=if_subjects
    )
    return UnaryCall(request, discard_response, BULK_TIMEOUT_MULTIPLIER)
