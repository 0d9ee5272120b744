"""The RPCs that read, update and delete subjects and their photos."""

from standoff.v1 import reviews_pb2
from standoff.v1 import standoff_pb2 as pb
from standoff_models.detection.people import Crop
from standoff_models.errors import QUALITY_FLAG_MESSAGES
from standoff_server.converters import requests, responses, validation
from standoff_server.errors import ResourceNotFoundError
from standoff_server.middleware.context import RequestContext
from standoff_server.services.galleries import GalleryService
from standoff_server.services.subjects import SubjectService, SubjectUpdate
from standoff_server.store.audit import Involvement
from standoff_server.store.db.migrations import format_1_data
from standoff_server.store.repositories import quality_flags, subject_search
from standoff_server.store.store import Store

_DEFAULT_SEARCH_PAGE_SIZE = 100
_DEFAULT_FLAG_MESSAGE = "it cannot be used; enrol it again"


class SubjectHandlers:
    def __init__(
        self, store: Store, gallery_service: GalleryService, subject_service: SubjectService
    ) -> None:
        self._store = store
        self._gallery_service, self._subject_service = gallery_service, subject_service

    def get_subject(
        self, request: pb.GetSubjectRequest, context: RequestContext
    ) -> pb.GetSubjectResponse:
        subject = self._subject_service.get_subject(request.gallery, request.subject_id)
        context.audit_entry.add_subjects(Involvement.READ, [subject.pseudonym])
        return pb.GetSubjectResponse(subject=responses.build_subject(subject))

    def list_subjects(
        self, request: pb.ListSubjectsRequest, context: RequestContext
    ) -> pb.ListSubjectsResponse:
        page_size = requests.parse_page_size(request.page_size)
        after_id = requests.parse_page_token(request.page_token)
        page = self._subject_service.list_subjects(request.gallery, after_id, page_size)
        pseudonyms = [subject.pseudonym for subject in page]
        context.audit_entry.add_subjects(Involvement.LISTED, pseudonyms)
        return pb.ListSubjectsResponse(
            subjects=map(responses.build_subject, page),
            next_page_token=page[-1].id if len(page) == page_size else 0,
        )

    def find_subjects(
        self, request: reviews_pb2.FindSubjectsRequest, context: RequestContext
    ) -> reviews_pb2.FindSubjectsResponse:
        """Search subjects by text. A subject whose id equals the query is listed first."""
        query = validation.validate_length(request.query, "query")
        page_size = requests.parse_page_size(request.page_size, _DEFAULT_SEARCH_PAGE_SIZE)
        store, gallery = self._store, self._gallery_service.get_gallery(request.gallery)
        page_token = requests.parse_page_token(request.page_token)
        with store.database.begin_read() as connection:
            exact_match = store.subjects.find_subject(connection, gallery, query)
            page = [exact_match] if exact_match and not page_token else []
            subject_ids, next_page_token = subject_search.search_subjects(
                connection, store.vault, gallery, query, page_token, page_size - len(page)
            )
            exact_id = exact_match.id if exact_match else None
            other_ids = [subject_id for subject_id in subject_ids if subject_id != exact_id]
            page += store.subjects.get_subjects_by_id(connection, other_ids)
        pseudonyms = [subject.pseudonym for subject in page]
        context.audit_entry.add_subjects(Involvement.LISTED, pseudonyms)
        return reviews_pb2.FindSubjectsResponse(
            subjects=map(responses.build_subject, page), next_page_token=next_page_token
        )

    def update_subject(
        self, request: pb.UpdateSubjectRequest, context: RequestContext
    ) -> pb.UpdateSubjectResponse:
        update = SubjectUpdate(
            request.metadata_json,
            request.metadata_patch_json,
            requests.parse_expiry(request),
            request.if_revision,
        )
        subject = self._subject_service.update_subject(
            request.gallery, request.subject_id, update, context.audit_entry
        )
        return pb.UpdateSubjectResponse(subject=responses.build_subject(subject))

    def rename_subject(
        self, request: pb.RenameSubjectRequest, context: RequestContext
    ) -> pb.RenameSubjectResponse:
        subject = self._subject_service.rename_subject(
            request.gallery,
            request.subject_id,
            request.new_subject_id,
            request.if_revision,
            context.audit_entry,
        )
        return pb.RenameSubjectResponse(subject=responses.build_subject(subject))

    def merge_subjects(
        self, request: pb.MergeSubjectsRequest, context: RequestContext
    ) -> pb.MergeSubjectsResponse:
        subject = self._subject_service.merge_subjects(
            request.gallery, request.subject_id, request.into_subject_id, context.audit_entry
        )
        return pb.MergeSubjectsResponse(subject=responses.build_subject(subject))

    def delete_subject(
        self, request: pb.DeleteSubjectRequest, context: RequestContext
    ) -> pb.DeleteSubjectResponse:
        self._subject_service.delete_subject(
            request.gallery, request.subject_id, context.audit_entry, request.if_revision
        )
        return pb.DeleteSubjectResponse()

    def get_photo(
        self, request: reviews_pb2.GetPhotoRequest, context: RequestContext
    ) -> reviews_pb2.GetPhotoResponse:
        """Return a photo's stored crop. An imported template has none."""
        subject = self._subject_service.get_subject(request.gallery, request.subject_id)
        photo_ids = [
            photo.id
            for photo in subject.photos
            if photo.id == request.photo_id and not photo.imported
        ]
        with self._store.database.begin_read() as connection:
            crop = self._store.vault.get_values(connection, photo_ids).get(request.photo_id)
        if crop is None:
            message = f"subject {request.subject_id!r} has no stored photo {request.photo_id}"
            raise ResourceNotFoundError(message, "PHOTO_NOT_FOUND")
        context.audit_entry.add_subjects(Involvement.READ, [subject.pseudonym])
        context.audit_entry.add_subjects(Involvement.CROP, [subject.pseudonym])
        return reviews_pb2.GetPhotoResponse(crop=Crop.from_bytes(crop).jpeg)

    def list_flagged_photos(
        self, request: pb.ListFlaggedPhotosRequest, context: RequestContext
    ) -> pb.ListFlaggedPhotosResponse:
        """List the photos that have a quality flag, and count those not yet checked."""
        gallery = self._gallery_service.get_gallery(request.gallery)
        after_id = requests.parse_page_token(request.page_token)
        page_size = validation.MAX_PAGE_SIZE
        with self._store.database.begin_read() as connection:
            unchecked_count = format_1_data.count_unchecked_photos(connection, gallery.id)
            page = self._store.subjects.list_flagged_photos(
                connection, gallery, after_id, page_size
            )
            matched_ids = [photo.matched_photo_id for _, photo in page if photo.matched_photo_id]
            owner_ids = quality_flags.list_owner_ids(connection, matched_ids)
            owners = self._store.subjects.get_subjects_by_id(connection, owner_ids)
        owner_names: dict[int | None, str] = {
            photo.id: owner.name for owner in owners for photo in owner.photos
        }
        pseudonyms = [subject.pseudonym for subject, _ in page]
        context.audit_entry.add_subjects(Involvement.LISTED, pseudonyms)
        context.audit_entry.add_subjects(Involvement.RESEMBLED, [o.pseudonym for o in owners])
        return pb.ListFlaggedPhotosResponse(
            photos=[
                pb.FlaggedPhoto(
                    subject_id=subject.name,
                    photo_id=photo.id,
                    reason=photo.quality_flag or "",
                    matches_subject_id=owner_names.get(photo.matched_photo_id, ""),
                    matches_photo_id=photo.matched_photo_id or 0,
                    message=QUALITY_FLAG_MESSAGES.get(
                        photo.quality_flag or "", _DEFAULT_FLAG_MESSAGE
                    ),
                )
                for subject, photo in page
            ],
            next_page_token=page[-1][1].id if len(page) == page_size else 0,
            unchecked=unchecked_count,
        )

    def delete_photo(
        self, request: pb.DeletePhotoRequest, context: RequestContext
    ) -> pb.DeletePhotoResponse:
        self._subject_service.delete_photo(
            request.gallery, request.subject_id, request.photo_id, context.audit_entry
        )
        return pb.DeletePhotoResponse()
