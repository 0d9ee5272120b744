"""One Enroll request: encoding, the conflict checks, and the transaction that stores it."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from sqlalchemy import Connection

from standoff.v1 import standoff_pb2 as pb
from standoff_models.encoding.photos import EnrollmentPhoto
from standoff_models.errors import InputError, UnusableImageError
from standoff_models.matching.searches import MAX_FRAMES
from standoff_models.modalities import Modality
from standoff_models.packs.registry import ModelRegistry
from standoff_server.converters import requests, responses, validation
from standoff_server.errors import ResourceExistsError, ResourceNotFoundError
from standoff_server.handlers.enrollment.photos import (
    SEVERAL_PEOPLE,
    PhotoEntry,
    PhotoState,
    compute_digest,
    has_ambiguous_frame,
    select_best_frames,
)
from standoff_server.jobs import enrollment as jobs
from standoff_server.middleware.context import RequestContext
from standoff_server.middleware.fan_out import fan_out
from standoff_server.services.galleries import GalleryService
from standoff_server.store.audit import Involvement
from standoff_server.store.repositories import galleries, quality_flags
from standoff_server.store.repositories.galleries import GalleryRecord
from standoff_server.store.repositories.idempotency_keys import (
    DuplicateRequestError,
    IdempotencyKey,
)
from standoff_server.store.repositories.quality_flags import MISFILED, QualityFlag
from standoff_server.store.repositories.subjects import SubjectRecord
from standoff_server.store.repositories.templates import NewPhotos
from standoff_server.store.store import Store
from standoff_server.workers.context import WorkerContext

_MAX_CONCURRENT_TEMPLATES = 1000  # With more added since the check, it is repeated unexamined.
_COSINE_TOLERANCE = 0.01  # An index's quantized templates give slightly different cosines.


class ConcurrentChangeError(Exception):
    """The gallery changed in a way that invalidates this attempt's checks."""


def _validate_request(request: pb.EnrollRequest) -> Modality:
    """Validate the counts and names in `request`, and return its modality."""
    input_count = len(request.photos) + len(request.clips)
    validation.validate_count(input_count, validation.MAX_PHOTOS, "len(photos)")
    for clip in request.clips:
        validation.validate_count(len(clip.frames), MAX_FRAMES, "a clip's frame count")
    if request.clips:
        frame_count = sum(len(clip.frames) for clip in request.clips)
        validation.validate_count(frame_count, MAX_FRAMES, "the frame count of all clips")
    validation.validate_name(request.subject_id, "subject_id")
    validation.validate_metadata(request.metadata_json)
    modality = validation.validate_enrollable(requests.parse_modality(request.modality))
    if request.with_body and modality is not Modality.FACE:
        raise InputError(f"with_body requires modality face, got {modality}")
    if request.if_new and request.if_pseudonym:
        raise InputError("if_new and if_pseudonym cannot both be set")
    return modality


class EnrollOperation:
    """The state of one Enroll request. Encoded photos are kept between attempts."""

    def __init__(
        self,
        store: Store,
        gallery_service: GalleryService,
        model_registry: ModelRegistry,
        request: pb.EnrollRequest,
        context: RequestContext,
    ) -> None:
        self._modality, self._expires_at = (
            _validate_request(request),
            requests.parse_expiry(request),
        )
        self._store, self._gallery_service = store, gallery_service
        self._model_registry, self._request, self._context = model_registry, request, context
        self._target = jobs.EnrollmentTarget(request.gallery, request.subject_id, self._modality)
        self._photos: dict[tuple[Modality, bytes], PhotoState] = {}  # by modality and digest
        self._stills: list[PhotoEntry] = []
        self._clips: list[list[PhotoEntry]] = []
        self._entries: list[PhotoEntry] = []  # those with a result, in this attempt
        self._subject: SubjectRecord | None = None
        self._checked_revision = 0
        self._resembled_ids: set[int] = set()  # the subjects already in the audit entry

    @property
    def _new_photos(self) -> list[PhotoState]:
        return [*dict.fromkeys(entry.photo for entry in self._entries if entry.photo.is_new)]

    async def run_attempt(self) -> pb.EnrollResponse:
        """Encode, check and store the photos. If all are rejected, raise one photo's error."""
        context, request = self._context, self._request
        await context.run_in_thread(self._load_subject)
        await self._encode_inputs()
        await self._check_conflicts()
        if all(entry.photo.error for entry in self._entries):
            errors = [entry.photo.error for entry in self._entries if entry.photo.error]
            raise next((error for error in errors if error.reason == SEVERAL_PEOPLE), errors[0])
        if request.with_body:
            await self._encode_bodies()
        if request.dry_run or self._is_no_op():
            context.audit_entry.outcome = "dry run" if request.dry_run else "ok"
            pseudonyms = [self._subject.pseudonym] if self._subject else []
            context.audit_entry.add_subjects(Involvement.READ, pseudonyms)
        else:
            await context.run_in_thread(self._commit_enrollment)
        photos = [entry.photo for entry in self._entries]
        return pb.EnrollResponse(
            photos=[
                entry.build_result(
                    is_repeated=entry.photo in photos[:index], include_crop=request.dry_run
                )
                for index, entry in enumerate(self._entries)
            ],
            pseudonym=self._subject.pseudonym if self._subject else "",
        )

    def _get_photo(self, modality: Modality, digest: bytes, image: pb.Image) -> PhotoState:
        state = PhotoState(modality, digest, image, is_insisted=self._request.insist)
        return self._photos.setdefault((modality, digest), state)

    def _create_entry(
        self, image: pb.Image, input_index: int, frame_index: int | None = None
    ) -> PhotoEntry:
        photo = self._get_photo(self._modality, compute_digest(image), image)
        return PhotoEntry(photo, input_index, frame_index)

    def _load_subject(self) -> None:
        """Hash the images, check the gallery and the conditions, and mark the stored photos."""
        request = self._request
        if not self._photos:
            self._stills = [self._create_entry(image, i) for i, image in enumerate(request.photos)]
            self._clips = [
                [self._create_entry(image, index, i) for i, image in enumerate(clip.frames)]
                for index, clip in enumerate(request.clips, len(request.photos))
            ]
        for photo in self._photos.values():
            photo.conflict = photo.conflict_error = photo.conflicting_input_index = None
        try:
            gallery = self._gallery_service.get_gallery(request.gallery)
        except ResourceNotFoundError:
            if not request.dry_run or request.if_pseudonym:
                raise
            self._target = jobs.EnrollmentTarget(None, request.subject_id, self._modality)
            return
        lookups = self._store.database.lookups
        for modality in (self._modality, Modality.BODY)[: 1 + request.with_body]:
            galleries.get_usable_space(lookups, gallery, self._get_space_name(modality), modality)
        self._subject = self._store.subjects.find_subject(lookups, gallery, request.subject_id)
        if request.if_new or request.if_pseudonym:
            with self._store.database.begin_read() as connection:
                self._check_conditions(connection)
        self._mark_duplicates()

    def _get_space_name(self, modality: Modality) -> str:
        return next(iter(self._model_registry.get_gallery_spaces(modality)))

    def _create_idempotency_key(self) -> IdempotencyKey:
        request = self._request
        return IdempotencyKey(self._context.audit_entry, request.gallery, request.subject_id)

    def _check_conditions(self, connection: Connection) -> None:
        """Raise unless the subject satisfies `if_new` and `if_pseudonym`."""
        request, subject = self._request, self._subject
        if request.if_pseudonym and not (subject and subject.pseudonym == request.if_pseudonym):
            message = f"subject {request.subject_id!r} has been erased or renamed"
            raise ResourceNotFoundError(message, "SUBJECT_NOT_FOUND")
        if request.if_new and subject:
            try:
                self._create_idempotency_key().reject_duplicate(connection)
            except DuplicateRequestError as error:
                if error.result == subject.id:  # An earlier try of this request created it.
                    return
            raise ResourceExistsError(
                f"gallery {request.gallery!r} already has a subject {request.subject_id!r}"
            )

    def _mark_duplicates(self) -> None:
        stored_photos = self._subject.photos if self._subject else []
        stored_ids = {(photo.kind, photo.digest): photo.id for photo in stored_photos}
        for key, photo in self._photos.items():
            photo.photo_id, photo.is_duplicate = stored_ids.get(key, 0), key in stored_ids

    async def _encode_photos(
        self,
        job: Callable[[WorkerContext, pb.Image], EnrollmentPhoto | InputError],
        entries: Sequence[PhotoEntry],
    ) -> None:
        photos = dict.fromkeys(entry.photo for entry in entries)
        pending = [photo for photo in photos if not (photo.encoded or photo.encoding_error)]
        async with fan_out(self._context, job, [photo.image for photo in pending]) as results:
            for photo in pending:
                result = await anext(results)
                if isinstance(result, InputError):
                    photo.encoding_error = result
                else:
                    photo.encoded = result

    async def _encode_inputs(self) -> None:
        """Encode the photos and the clips' frames, and select the entries to enroll."""
        # A stored face is located again only to find its body.
        stills = [e for e in self._stills if self._request.with_body or not e.photo.is_duplicate]
        frames = [frame for clip in self._clips for frame in clip]
        job = partial(jobs.encode_photo, modality=self._modality)
        await self._encode_photos(job, [*stills, *frames])
        self._entries = list(self._stills)
        for clip in self._clips:
            selected = select_best_frames(clip)
            if await self._shows_several_people(clip):
                message = "the clip shows several people; trim it to one, or insist"
                error = UnusableImageError(message, SEVERAL_PEOPLE)
                if not self._request.insist:
                    refused = PhotoState(self._modality, b"", pb.Image(), conflict_error=error)
                    selected = [PhotoEntry(refused, clip[0].input_index)]
                for entry in selected:
                    entry.photo.conflict_error = error
            self._entries += selected

    async def _shows_several_people(self, clip: Sequence[PhotoEntry]) -> bool:
        if has_ambiguous_frame(clip):
            return True
        templates = [frame.photo.template for frame in clip if frame.photo.encoded]
        # Body templates vary too much with the viewpoint to tell people apart.
        if len(templates) < 2 or self._modality is Modality.BODY:
            return False
        return await self._context.run_job(jobs.count_people, self._target, templates) > 1

    async def _encode_bodies(self) -> None:
        """Add an entry for the body of each accepted face."""
        bodies = []
        for entry in self._entries:
            if (face := entry.photo).encoded and not face.error:
                image = pb.Image(box=responses.build_box(face.encoded.box))
                if face.image.HasField("array"):
                    image.array.CopyFrom(face.image.array)
                else:
                    image.encoded = face.image.encoded
                body = self._get_photo(Modality.BODY, face.digest, image)
                bodies.append(PhotoEntry(body, entry.input_index, entry.frame_index))
        self._mark_duplicates()
        new_bodies = [entry for entry in bodies if not entry.photo.is_duplicate]
        await self._encode_photos(jobs.encode_body_of_face, new_bodies)
        self._entries += bodies

    async def _check_conflicts(self) -> None:
        """Compare the new faces with one another and with the gallery, and record conflicts."""
        photos, subject_id = self._new_photos, self._request.subject_id
        if not photos or self._modality is Modality.BODY:
            return
        conflicts, self._checked_revision = await self._context.run_job(
            jobs.check_new_photos, self._target, [photo.template for photo in photos]
        )
        input_indices = {entry.photo: entry.input_index for entry in reversed(self._entries)}
        for photo, conflict in zip(photos, conflicts, strict=True):
            photo.conflict, matched_subject = conflict, conflict.matched_subject
            if matched_subject and matched_subject.id not in self._resembled_ids:
                self._resembled_ids.add(matched_subject.id)
                audit_entry = self._context.audit_entry
                audit_entry.add_subjects(Involvement.RESEMBLED, [matched_subject.pseudonym])
            if matched_subject and conflict.is_misfiled:
                photo.conflict_error = UnusableImageError(
                    f"the photo matches subject {matched_subject.name!r}, and no enrolled photo "
                    f"of {subject_id!r}; insist to enrol it anyway",
                    MISFILED,
                )
            elif (other_index := conflict.comparison.conflicting_index) is not None:
                photo.conflicting_input_index = input_indices[photos[other_index]]
                photo.conflict_error = UnusableImageError(
                    f"the photos show several people: those at index {input_indices[photo]} and "
                    f"{photo.conflicting_input_index} differ; remove the wrong ones, or insist",
                    SEVERAL_PEOPLE,
                )

    def _is_no_op(self) -> bool:
        """Return whether the request adds no photo and changes neither metadata nor expiry."""
        if self._subject is None or self._new_photos or self._expires_at is not None:
            return False
        return self._request.metadata_json in ("", self._subject.metadata)

    def _has_unchecked_neighbor(self, connection: Connection, gallery: GalleryRecord) -> bool:
        """Return whether a template added since the check could change a new photo's conflict."""
        checked = [(photo, photo.conflict) for photo in self._new_photos if photo.conflict]
        space = gallery.spaces.get(self._get_space_name(self._modality))
        if not (checked and space and gallery.revision > self._checked_revision):
            return False
        added = self._store.templates.list_templates(
            connection, space, self._checked_revision, gallery.revision, _MAX_CONCURRENT_TEMPLATES
        )
        vectors = added.vectors[added.subject_ids != (self._subject.id if self._subject else 0)]
        return len(added.ids) == _MAX_CONCURRENT_TEMPLATES or any(
            (vectors @ photo.template.vector).max()
            > conflict.comparison.nearest_cosine - _COSINE_TOLERANCE
            for photo, conflict in checked
            if len(vectors)
        )

    def _commit_enrollment(self) -> None:
        """Create or update the subject, and store the new photos, in one transaction."""
        request, audit_entry = self._request, self._context.audit_entry
        subjects, metadata = self._store.subjects, request.metadata_json
        # Replaced metadata must be erased from disk.
        erases = self._subject is not None and metadata not in ("", self._subject.metadata)
        change = self._gallery_service.begin_change(request.gallery, audit_entry, erases=erases)
        with change as (connection, gallery):
            checked_photos = set(self._new_photos)
            self._subject = subjects.find_subject(connection, gallery, request.subject_id)
            self._check_conditions(connection)
            self._mark_duplicates()  # A concurrent retry may have stored the photos.
            was_erased = not checked_photos.issuperset(self._new_photos)
            if was_erased or self._has_unchecked_neighbor(connection, gallery):
                raise ConcurrentChangeError
            if (subject := self._subject) is None:
                subject = subjects.create_subject(connection, gallery, request.subject_id, metadata)
                if request.if_new:
                    self._create_idempotency_key().record_result(connection, subject.id)
            replaced_metadata = subjects.update_subject(
                connection, gallery, subject, metadata, self._expires_at
            )
            for modality in dict.fromkeys(photo.modality for photo in self._new_photos):
                self._insert_photos(connection, gallery, subject, modality)
            involvement = Involvement.ENROLLED if self._new_photos else Involvement.CHANGED
            audit_entry.add_subjects(involvement, [subject.pseudonym])
        self._subject = subject
        if replaced_metadata and not erases:
            self._store.truncate_wal()

    def _insert_photos(
        self,
        connection: Connection,
        gallery: GalleryRecord,
        subject: SubjectRecord,
        modality: Modality,
    ) -> None:
        photos = [photo for photo in self._new_photos if photo.modality is modality]
        encoded_photos = [photo.encoded for photo in photos if photo.encoded]
        spaces = galleries.ensure_writable_spaces(
            connection, gallery, modality, [*encoded_photos[0].templates]
        )
        rows = NewPhotos(
            modality,
            [subject.id] * len(photos),
            [photo.digest for photo in photos],
            {
                space.id: np.array([encoded.templates[space.name] for encoded in encoded_photos])
                for space in spaces
            },
            [encoded.crop for encoded in encoded_photos],
            gallery.compute_photo_expiry(modality),
        )
        flags = {}
        photo_ids = self._store.templates.add_photos(connection, gallery, rows)
        for photo, photo_id in zip(photos, photo_ids, strict=True):
            photo.photo_id = photo_id
            if photo.conflict and photo.conflict.is_misfiled:
                flags[photo_id] = QualityFlag(MISFILED, photo.conflict.matched_photo_id)
        quality_flags.set_quality_flags(connection, flags)
