"""CreateGallery, GetGallery, ListGalleries, UpdateGallery, DeleteGallery and RemoveCamera."""

from standoff.v1 import reviews_pb2
from standoff.v1 import standoff_pb2 as pb
from standoff_server.converters import requests, responses
from standoff_server.middleware.context import RequestContext
from standoff_server.services.galleries import GalleryService, GallerySummary


def _build_gallery(summary: GallerySummary) -> pb.Gallery:
    gallery = summary.gallery
    return pb.Gallery(
        name=gallery.name,
        subjects=summary.subject_count,
        spaces=[
            pb.Space(
                name=space_name,
                modality=responses.get_modality_number(space.kind),
                templates=summary.template_counts[space_name],
                ready=space.ready,
            )
            for space_name, space in gallery.spaces.items()
        ],
        default_fpir=gallery.default_fpir,
        expires_at=responses.build_timestamp(gallery.expires_at),
        body_lifetime_seconds=gallery.body_lifetime,
        review_seconds=gallery.review_seconds,
        sighting_seconds=gallery.sighting_seconds,
        revision=gallery.settings_revision,
    )


class GalleryHandlers:
    def __init__(self, gallery_service: GalleryService) -> None:
        self._gallery_service = gallery_service

    def create_gallery(
        self, request: pb.CreateGalleryRequest, context: RequestContext
    ) -> pb.CreateGalleryResponse:
        settings = requests.parse_gallery_settings(request.settings)
        summary = self._gallery_service.create_gallery(
            request.gallery, settings, context.audit_entry
        )
        return pb.CreateGalleryResponse(gallery=_build_gallery(summary))

    def get_gallery(
        self, request: pb.GetGalleryRequest, context: RequestContext
    ) -> pb.GetGalleryResponse:
        gallery = self._gallery_service.get_gallery(request.gallery)
        summary = self._gallery_service.summarize_gallery(gallery)
        return pb.GetGalleryResponse(gallery=_build_gallery(summary))

    def list_galleries(
        self, request: pb.ListGalleriesRequest, context: RequestContext
    ) -> pb.ListGalleriesResponse:
        """List the galleries that the caller's key may access."""
        return pb.ListGalleriesResponse(
            galleries=[
                _build_gallery(self._gallery_service.summarize_gallery(gallery))
                for gallery in self._gallery_service.list_galleries()
                if context.key.can_access(gallery.name)
            ]
        )

    def update_gallery(
        self, request: pb.UpdateGalleryRequest, context: RequestContext
    ) -> pb.UpdateGalleryResponse:
        settings = requests.parse_gallery_settings(request.settings)
        summary = self._gallery_service.update_gallery(
            request.gallery, settings, context.audit_entry, request.if_revision
        )
        return pb.UpdateGalleryResponse(gallery=_build_gallery(summary))

    def delete_gallery(
        self, request: pb.DeleteGalleryRequest, context: RequestContext
    ) -> pb.DeleteGalleryResponse:
        if_subjects = request.if_subjects if request.HasField("if_subjects") else None
        self._gallery_service.delete_gallery(
            request.gallery, context.audit_entry, request.if_revision, if_subjects
        )
        return pb.DeleteGalleryResponse()

    def remove_camera(
        self, request: reviews_pb2.RemoveCameraRequest, context: RequestContext
    ) -> reviews_pb2.RemoveCameraResponse:
        self._gallery_service.remove_camera(request.gallery, request.camera, context.audit_entry)
        return reviews_pb2.RemoveCameraResponse()
