"""Routes for galleries and their settings."""

from http import HTTPStatus
from typing import Annotated

from fastapi import Query, Request, Response
from pydantic import Field

from standoff.calls import galleries
from standoff.results import Gallery
from standoff.v1 import standoff_pb2 as pb
from standoff_server.http.dispatch import create_router, describe_route, serve_call
from standoff_server.http.parameters import (
    ExpiryModel,
    PathName,
    Revision,
    StrictRequestModel,
)

router = create_router("Galleries")


class GallerySettingsBody(ExpiryModel):
    default_fpir: float | None = Field(None, description="For searches that specify no FPIR.")
    body_lifetime_seconds: float | None = Field(None, description="0 is as long as the subject.")
    review_seconds: float | None = Field(None, description="The retention of matches for review.")
    sighting_seconds: float | None = Field(None, description="The retention of sightings.")

    def build_settings(self) -> pb.GallerySettings:
        """Convert the body to a `GallerySettings` message."""
        return galleries.build_gallery_settings(
            default_fpir=self.default_fpir,
            expires_at=self.expiry,
            body_lifetime_seconds=self.body_lifetime_seconds,
            review_seconds=self.review_seconds,
            sighting_seconds=self.sighting_seconds,
        )


class CreateGalleryBody(GallerySettingsBody):
    name: str


class UpdateGalleryBody(GallerySettingsBody):
    if_revision: Revision = 0


class DeleteGalleryConditions(StrictRequestModel):
    if_revision: Revision = 0
    if_subjects: int | None = Field(
        None, ge=0, lt=2**63, description="Fail with REVISION_MISMATCH unless it has this many."
    )


@router.get("/galleries", **describe_route("ListGalleries", list[Gallery]))
async def list_galleries(request: Request) -> Response:
    """List the galleries that the key can access."""
    return await serve_call(request, galleries.build_list_galleries_call())


@router.post("/galleries", **describe_route("CreateGallery", Gallery, HTTPStatus.CREATED))
async def create_gallery(request: Request, body: CreateGalleryBody) -> Response:
    """Create an empty gallery. Requires the admin role."""
    call = galleries.build_create_gallery_call(body.name, body.build_settings())
    return await serve_call(request, call, HTTPStatus.CREATED)


@router.get("/galleries/{gallery}", **describe_route("GetGallery", Gallery))
async def get_gallery(request: Request, gallery: PathName) -> Response:
    """Get a gallery's settings and size. Requires any key for the gallery."""
    return await serve_call(request, galleries.build_get_gallery_call(gallery))


@router.patch("/galleries/{gallery}", **describe_route("UpdateGallery", Gallery))
async def update_gallery(request: Request, gallery: PathName, body: UpdateGalleryBody) -> Response:
    """Update the settings that the body contains. Requires the admin role."""
    call = galleries.build_update_gallery_call(gallery, body.build_settings(), body.if_revision)
    return await serve_call(request, call)


@router.delete("/galleries/{gallery}", **describe_route("DeleteGallery", None))
async def delete_gallery(
    request: Request, gallery: PathName, conditions: Annotated[DeleteGalleryConditions, Query()]
) -> Response:
    """Erase a gallery and all its subjects. Requires the admin role."""
    call = galleries.build_delete_gallery_call(gallery, **dict(conditions))
    return await serve_call(request, call)
