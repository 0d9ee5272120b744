"""Calls that enroll, read, update and delete subjects and their photos."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from standoff import inputs
from standoff.calls.base import (
    BULK_TIMEOUT_MULTIPLIER,
    Page,
    UnaryCall,
    convert_argument_errors,
    discard_response,
    encode_metadata,
    encode_modality,
    encode_timestamp,
)
from standoff.errors import InvalidArgumentError
from standoff.inputs import Images
from standoff.results import Enrollment, FlaggedPhotos, PhotoResult, Subject
from standoff.v1 import reviews_pb2
from standoff.v1 import standoff_pb2 as pb


def _parse_subject(
    response: pb.GetSubjectResponse
    | pb.UpdateSubjectResponse
    | pb.RenameSubjectResponse
    | pb.MergeSubjectsResponse,
) -> Subject:
    return Subject.from_proto(response.subject)


def _parse_subject_page(
    response: pb.ListSubjectsResponse | reviews_pb2.FindSubjectsResponse,
) -> Page[list[Subject]]:
    return [Subject.from_proto(subject) for subject in response.subjects], response.next_page_token


def _parse_flagged_photo_page(response: pb.ListFlaggedPhotosResponse) -> Page[FlaggedPhotos]:
    return FlaggedPhotos.from_proto(response), response.next_page_token


def _build_refused_result(
    error: InvalidArgumentError, input_index: int, modality: str
) -> pb.PhotoResult:
    """Build the result for a photo that the client could not read."""
    # A file name may contain undecodable bytes, which a protobuf string cannot hold.
    message = str(error).encode(errors="backslashreplace").decode()
    return pb.PhotoResult(
        status=pb.PhotoResult.STATUS_REFUSED,
        reason=error.reason,
        message=message,
        input_index=input_index,
        modality=encode_modality(modality),
    )


@convert_argument_errors()
def build_enroll_call(
    gallery: str,
    subject_id: str,
    photos: Images,
    *,
    modality: str,
    metadata: Mapping[str, Any] | None,
    expires_at: datetime | None,
    dry_run: bool,
    insist: bool,
    with_body: bool = False,
    if_new: bool = False,
    if_pseudonym: str = "",
) -> UnaryCall[Enrollment]:
    """Build an Enroll call from the readable images and clips in `photos`.

    An unreadable one is reported as refused. If none is readable, the first error is raised.
    """
    images: dict[int, pb.Image] = {}  # These three are keyed by the index in `photos`.
    clips: dict[int, pb.Probe] = {}
    read_errors: dict[int, InvalidArgumentError] = {}
    for index, item in enumerate(inputs.iterate_inputs(photos)):
        try:
            resolved = inputs.resolve_input(item)
            if isinstance(resolved, inputs.Clip):
                clips[index] = pb.Probe(frames=inputs.build_image_messages(resolved))
            else:
                images[index] = inputs.build_image_message(resolved)
        except InvalidArgumentError as error:
            read_errors[index] = error
    input_indices = [*images, *clips]
    if read_errors and not input_indices:
        raise read_errors[0]

    def parse_response(response: pb.EnrollResponse) -> Enrollment:
        results = [
            _build_refused_result(error, index, modality) for index, error in read_errors.items()
        ]
        for result in response.photos:
            result.input_index = input_indices[result.input_index]
            if result.HasField("conflicting_input_index"):
                result.conflicting_input_index = input_indices[result.conflicting_input_index]
            results.append(result)
        results.sort(key=lambda result: result.input_index)
        return Enrollment(subject_id, [*map(PhotoResult.from_proto, results)], response.pseudonym)

    request = pb.EnrollRequest(
        gallery=gallery,
        subject_id=subject_id,
        photos=images.values(),
        clips=clips.values(),
        modality=encode_modality(modality),
        metadata_json=encode_metadata(metadata),
        expires_at=encode_timestamp(expires_at),
        dry_run=dry_run,
        insist=insist,
        with_body=with_body,
        if_new=if_new,
        if_pseudonym=if_pseudonym,
    )
    return UnaryCall(request, parse_response)


@convert_argument_errors()
def build_get_subject_call(gallery: str, subject_id: str) -> UnaryCall[Subject]:
    """Build a GetSubject call."""
    return UnaryCall(pb.GetSubjectRequest(gallery=gallery, subject_id=subject_id), _parse_subject)


@convert_argument_errors()
def build_list_subjects_call(
    gallery: str, page_token: int = 0, page_size: int = 0
) -> UnaryCall[Page[list[Subject]]]:
    """Build a ListSubjects call for one page."""
    request = pb.ListSubjectsRequest(gallery=gallery, page_token=page_token, page_size=page_size)
    return UnaryCall(request, _parse_subject_page)


@convert_argument_errors()
def build_find_subjects_call(
    gallery: str, query: str, page_token: int = 0, page_size: int = 0
) -> UnaryCall[Page[list[Subject]]]:
    """Build a FindSubjects call for one page."""
    request = reviews_pb2.FindSubjectsRequest(
        gallery=gallery, query=query, page_token=page_token, page_size=page_size
    )
    return UnaryCall(request, _parse_subject_page)


@convert_argument_errors()
def build_list_flagged_photos_call(
    gallery: str, page_token: int = 0
) -> UnaryCall[Page[FlaggedPhotos]]:
    """Build a ListFlaggedPhotos call for one page."""
    request = pb.ListFlaggedPhotosRequest(gallery=gallery, page_token=page_token)
    return UnaryCall(request, _parse_flagged_photo_page)


@convert_argument_errors()
def build_update_subject_call(
    gallery: str,
    subject_id: str,
    *,
    metadata: Mapping[str, Any] | None,
    expires_at: datetime | None,
    metadata_patch: Mapping[str, Any] | None = None,
    if_revision: int = 0,
) -> UnaryCall[Subject]:
    """Build an UpdateSubject call."""
    request = pb.UpdateSubjectRequest(
        gallery=gallery,
        subject_id=subject_id,
        metadata_json=encode_metadata(metadata),
        expires_at=encode_timestamp(expires_at),
        metadata_patch_json=encode_metadata(metadata_patch),
        if_revision=if_revision,
    )
    return UnaryCall(request, _parse_subject)


@convert_argument_errors()
def build_rename_subject_call(
    gallery: str, subject_id: str, new_subject_id: str, if_revision: int = 0
) -> UnaryCall[Subject]:
    """Build a RenameSubject call."""
    request = pb.RenameSubjectRequest(
        gallery=gallery,
        subject_id=subject_id,
        new_subject_id=new_subject_id,
        if_revision=if_revision,
    )
    return UnaryCall(request, _parse_subject)


@convert_argument_errors()
def build_merge_subjects_call(
    gallery: str, subject_id: str, into_subject_id: str
) -> UnaryCall[Subject]:
    """Build a MergeSubjects call."""
    request = pb.MergeSubjectsRequest(
        gallery=gallery, subject_id=subject_id, into_subject_id=into_subject_id
    )
    return UnaryCall(request, _parse_subject, BULK_TIMEOUT_MULTIPLIER)


@convert_argument_errors()
def build_delete_subject_call(
    gallery: str, subject_id: str, if_revision: int = 0
) -> UnaryCall[None]:
    """Build a DeleteSubject call."""
    request = pb.DeleteSubjectRequest(
        gallery=gallery, subject_id=subject_id, if_revision=if_revision
    )
    return UnaryCall(request, discard_response)


@convert_argument_errors()
def build_get_photo_call(gallery: str, subject_id: str, photo_id: int) -> UnaryCall[bytes]:
    """Build a GetPhoto call, whose result is the JPEG crop."""
    request = reviews_pb2.GetPhotoRequest(gallery=gallery, subject_id=subject_id, photo_id=photo_id)
    return UnaryCall(request, lambda response: bytes(response.crop))


@convert_argument_errors()
def build_delete_photo_call(gallery: str, subject_id: str, photo_id: int) -> UnaryCall[None]:
    """Build a DeletePhoto call."""
    request = pb.DeletePhotoRequest(gallery=gallery, subject_id=subject_id, photo_id=photo_id)
    return UnaryCall(request, discard_response)
