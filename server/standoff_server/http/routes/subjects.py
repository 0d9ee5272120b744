"""Routes for subjects and their photos."""

import json
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Query, Request, Response
from pydantic import Field

from standoff.calls import subjects
from standoff.errors import InvalidArgumentError
from standoff.results import Enrollment, FlaggedPhoto, Subject
from standoff_server.http.clips import decode_clips
from standoff_server.http.dispatch import create_router, describe_route, dispatch_call, serve_call
from standoff_server.http.parameters import (
    ExpiryModel,
    ModalityName,
    PageSize,
    PageToken,
    PathId,
    PathName,
    Revision,
    StrictRequestModel,
    Timestamp,
)
from standoff_server.http.serialization import build_json_response
from standoff_server.http.uploads import JsonObject, parse_form

router = create_router("Subjects")
_SUBJECT_PATH = "/galleries/{gallery}/subjects/{subject_id}"


@dataclass(frozen=True)
class SubjectPage:
    subjects: list[Subject]
    next_page_token: int


@dataclass(frozen=True)
class FlaggedPhotoPage:
    photos: list[FlaggedPhoto]
    unchecked: int
    next_page_token: int


class UpdateSubjectBody(ExpiryModel):
    metadata: dict[str, Any] | None = Field(None, description="Replaces all of the metadata.")
    metadata_patch: dict[str, Any] | None = Field(
        None, description="Instead of `metadata`, the fields to set. A null removes a field."
    )
    if_revision: Revision = 0


class RenameSubjectBody(StrictRequestModel):
    new_subject_id: str
    if_revision: Revision = 0


class MergeSubjectsBody(StrictRequestModel):
    into_subject_id: str = Field(description="The subject who remains.")


class EnrollForm(StrictRequestModel):
    image: list[bytes] = Field(description="A photo or a clip of the subject. May be repeated.")
    modality: ModalityName = "face"
    metadata: JsonObject = Field(
        "", description="A JSON object that replaces the subject's metadata."
    )
    expires_at: Timestamp | None = None
    dry_run: bool = Field(False, description="Validate the photos, and store nothing.")
    insist: bool = Field(False, description="Enroll despite MISFILED or SEVERAL_PEOPLE.")
    with_body: bool = Field(False, description="Also enroll the body that each face belongs to.")
    if_new: bool = Field(False, description="Fail with ALREADY_EXISTS if the subject exists.")
    if_pseudonym: str = Field("", description="Fail unless the subject has this pseudonym.")


def _parse_metadata(text: str) -> dict[str, Any]:
    """Parse the `metadata` form field. Errors omit its content, which may be personal data."""
    try:
        metadata = json.loads(text)
    except ValueError, RecursionError:
        raise InvalidArgumentError("metadata must be a JSON object, got invalid JSON") from None
    if not isinstance(metadata, dict):
        raise InvalidArgumentError(f"metadata must be a JSON object, got {type(metadata).__name__}")
    return metadata


@router.get("/galleries/{gallery}/subjects", **describe_route("ListSubjects", SubjectPage))
async def list_subjects(
    request: Request,
    gallery: PathName,
    query: Annotated[str, Query(description="Words that the id or metadata must contain.")] = "",
    page_token: PageToken = 0,
    page_size: PageSize = 100,
) -> Response:
    """List one page of subjects, oldest first. Requires the enroll role."""
    if query:
        call = subjects.build_find_subjects_call(gallery, query, page_token, page_size)
    else:
        call = subjects.build_list_subjects_call(gallery, page_token, page_size)
    return build_json_response(SubjectPage(*await dispatch_call(request, call)))


@router.get(_SUBJECT_PATH, **describe_route("GetSubject", Subject))
async def get_subject(request: Request, gallery: PathName, subject_id: PathName) -> Response:
    """Get a subject's metadata, photo records and expiry. Requires the enroll role."""
    return await serve_call(request, subjects.build_get_subject_call(gallery, subject_id))


@router.patch(_SUBJECT_PATH, **describe_route("UpdateSubject", Subject))
async def update_subject(
    request: Request, gallery: PathName, subject_id: PathName, body: UpdateSubjectBody
) -> Response:
    """Update the metadata, the expiry or both. Requires the enroll role."""
    call = subjects.build_update_subject_call(
        gallery,
        subject_id,
        metadata=body.metadata,
        expires_at=body.expiry,
        metadata_patch=body.metadata_patch,
        if_revision=body.if_revision,
    )
    return await serve_call(request, call)


@router.post(_SUBJECT_PATH + "/rename", **describe_route("RenameSubject", Subject))
async def rename_subject(
    request: Request, gallery: PathName, subject_id: PathName, body: RenameSubjectBody
) -> Response:
    """Change a subject's id, keeping their photos and history. Requires the enroll role."""
    call = subjects.build_rename_subject_call(gallery, subject_id, **dict(body))
    return await serve_call(request, call)


@router.post(_SUBJECT_PATH + "/merge", **describe_route("MergeSubjects", Subject))
async def merge_subjects(
    request: Request, gallery: PathName, subject_id: PathName, body: MergeSubjectsBody
) -> Response:
    """Move a subject's photos and history to another subject. Requires the enroll role."""
    call = subjects.build_merge_subjects_call(gallery, subject_id, body.into_subject_id)
    return await serve_call(request, call)


@router.delete(_SUBJECT_PATH, **describe_route("DeleteSubject", None))
async def delete_subject(
    request: Request, gallery: PathName, subject_id: PathName, if_revision: Revision = 0
) -> Response:
    """Erase a subject's photos, templates, metadata and reviews. Requires the enroll role."""
    call = subjects.build_delete_subject_call(gallery, subject_id, if_revision)
    return await serve_call(request, call)


@router.post(_SUBJECT_PATH + "/photos", **describe_route("Enroll", Enrollment, upload=EnrollForm))
async def enroll(request: Request, gallery: PathName, subject_id: PathName) -> Response:
    """Add photos to a subject, created if new. Requires the enroll role.

    The request fails if no photo is usable.
    """
    form = parse_form(request, EnrollForm)
    call = subjects.build_enroll_call(
        gallery,
        subject_id,
        await decode_clips(request, form.image),
        modality=form.modality,
        metadata=_parse_metadata(form.metadata) if form.metadata else None,
        expires_at=form.expires_at,
        dry_run=form.dry_run,
        insist=form.insist,
        with_body=form.with_body,
        if_new=form.if_new,
        if_pseudonym=form.if_pseudonym,
    )
    return await serve_call(request, call)


@router.get(_SUBJECT_PATH + "/photos/{photo_id}", **describe_route("GetPhoto", bytes))
async def get_photo(
    request: Request, gallery: PathName, subject_id: PathName, photo_id: PathId
) -> Response:
    """Get a photo's stored crop. Requires the enroll role."""
    call = subjects.build_get_photo_call(gallery, subject_id, photo_id)
    return Response(await dispatch_call(request, call), media_type="image/jpeg")


@router.delete(_SUBJECT_PATH + "/photos/{photo_id}", **describe_route("DeletePhoto", None))
async def delete_photo(
    request: Request, gallery: PathName, subject_id: PathName, photo_id: PathId
) -> Response:
    """Erase one photo, keeping the subject. Requires the enroll role."""
    call = subjects.build_delete_photo_call(gallery, subject_id, photo_id)
    return await serve_call(request, call)


@router.get(
    "/galleries/{gallery}/flagged-photos", **describe_route("ListFlaggedPhotos", FlaggedPhotoPage)
)
async def list_flagged_photos(
    request: Request, gallery: PathName, page_token: PageToken = 0
) -> Response:
    """List stored photos that fail the current enrollment checks. Requires the enroll role."""
    call = subjects.build_list_flagged_photos_call(gallery, page_token)
    flagged, next_page_token = await dispatch_call(request, call)
    return build_json_response(FlaggedPhotoPage(flagged.photos, flagged.unchecked, next_page_token))
