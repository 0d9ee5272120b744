# Generated from methods.py by scripts/generate_async_methods.py. Do not edit.
"""The public methods of the SDK's clients.

After editing `methods.py`, run `python scripts/generate_async_methods.py` to regenerate
`async_methods.py`. The generator awaits each method call on `self`.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import closing
from datetime import datetime
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from standoff import results
from standoff.calls import audit, galleries, keys, matching, reviews, status, subjects, templates
from standoff.calls.base import Page, UnaryCall
from standoff.cameras.settings import DEFAULT_FRAME_RATE
from standoff.cameras.sightings import Gap, HealthEvent
from standoff.cameras.sources import Source
from standoff.cameras.watch import AsyncWatch
from standoff.connection import Connection
from standoff.errors import StandoffError
from standoff.inputs import ImageLike, Images, TrackFrame
from standoff.streams import AsyncStream


class AsyncClientMethods(ABC):
    """The SDK's methods. A subclass in `standoff.client` provides the transport."""

    _connection: Connection

    @abstractmethod
    async def _execute_call[T](self, call: UnaryCall[T]) -> T:
        """Send the request of `call`, with retries, and return its parsed response."""

    @abstractmethod
    async def _run_builder[T](self, builder: Callable[[], T], *images: object) -> T:
        """Run `builder`, which reads or converts `images`, without blocking an event loop."""

    async def _fetch_pages[T](self, build_call: Callable[..., UnaryCall[Page[T]]]) -> list[T]:
        """Execute `build_call(page_token=...)` until the last page, and return all the pages."""
        page, page_token = await self._execute_call(build_call())
        pages = [page]
        while page_token:
            page, page_token = await self._execute_call(build_call(page_token=page_token))
            pages.append(page)
        return pages

    # Server

    async def info(self) -> results.Info:
        """Get the version, devices, models and calibrations that the server is using.

        Returns:
            The configuration of the replica that responded.

        Raises:
            UnavailableError: No server is reachable.
        """
        return await self._execute_call(status.build_get_info_call())

    async def status(self) -> results.Status:
        """Get a replica's load, and the state of each camera.

        Returns:
            The status of the replica that responded, limited to the key's galleries.

        Raises:
            UnavailableError: No server is reachable.
        """
        return await self._execute_call(status.build_get_status_call())

    async def remove_camera(self, gallery: str, camera: str) -> None:
        """Remove a camera from the status until it reports again. Requires the admin role.

        Args:
            gallery: The gallery name.
            camera: The camera name.

        Raises:
            NotFoundError: The gallery or the camera does not exist.
        """
        await self._execute_call(status.build_remove_camera_call(gallery, camera))

    # Galleries

    async def create_gallery(
        self,
        gallery: str,
        *,
        default_fpir: float | None = None,
        expires_at: datetime | None = None,
        body_lifetime_seconds: float | None = None,
        review_seconds: float | None = None,
        sighting_seconds: float | None = None,
    ) -> results.Gallery:
        """Create an empty gallery. Requires the admin role.

        Args:
            gallery: A name that is unique on the server.
            default_fpir: The target FPIR of searches that specify none. Defaults to 0.001.
            expires_at: When the gallery is erased. Defaults to never.
            body_lifetime_seconds: The retention of body photos. The default, 0, retains them as
                long as their subject.
            review_seconds: The retention of matches for review. The default, 0, retains none.
            sighting_seconds: The retention of matched sightings. The default, 0, retains none.

        Returns:
            The new gallery.

        Raises:
            AlreadyExistsError: A gallery with this name exists.
            InvalidArgumentError: The name or a setting is invalid.
        """
        settings = galleries.build_gallery_settings(
            default_fpir=default_fpir,
            expires_at=expires_at,
            body_lifetime_seconds=body_lifetime_seconds,
            review_seconds=review_seconds,
            sighting_seconds=sighting_seconds,
        )
        return await self._execute_call(galleries.build_create_gallery_call(gallery, settings))

    async def update_gallery(
        self,
        gallery: str,
        *,
        default_fpir: float | None = None,
        expires_at: datetime | None = None,
        body_lifetime_seconds: float | None = None,
        review_seconds: float | None = None,
        sighting_seconds: float | None = None,
        if_revision: int = 0,
    ) -> results.Gallery:
        """Update a gallery's settings. A setting of None is unchanged. Requires the admin role.

        Args:
            gallery: The gallery name.
            default_fpir: The target FPIR of searches that specify none.
            expires_at: When the gallery is erased. `standoff.NEVER` removes the expiry.
            body_lifetime_seconds: The retention of body photos enrolled from now on. 0 retains
                them as long as their subject.
            review_seconds: The retention of matches for review. 0 retains none.
            sighting_seconds: The retention of matched sightings. 0 retains none.
            if_revision: Unless 0, the `revision` that the gallery must still have.

        Returns:
            The updated gallery.

        Raises:
            NotFoundError: The gallery does not exist.
            InvalidArgumentError: A setting is invalid.
            FailedPreconditionError: `if_revision` is stale (REVISION_MISMATCH).
        """
        settings = galleries.build_gallery_settings(
            default_fpir=default_fpir,
            expires_at=expires_at,
            body_lifetime_seconds=body_lifetime_seconds,
            review_seconds=review_seconds,
            sighting_seconds=sighting_seconds,
        )
        return await self._execute_call(
            galleries.build_update_gallery_call(gallery, settings, if_revision)
        )

    async def get_gallery(self, gallery: str) -> results.Gallery:
        """Get a gallery's settings, subject count and template spaces.

        Args:
            gallery: The gallery name.

        Returns:
            The gallery.

        Raises:
            NotFoundError: The gallery does not exist.
        """
        return await self._execute_call(galleries.build_get_gallery_call(gallery))

    async def list_galleries(self) -> list[results.Gallery]:
        """List the galleries that the API key can access.

        Returns:
            The galleries, sorted by name.

        Raises:
            UnauthenticatedError: The API key is missing, unknown or revoked.
        """
        return await self._execute_call(galleries.build_list_galleries_call())

    async def delete_gallery(
        self, gallery: str, *, if_revision: int = 0, if_subjects: int | None = None
    ) -> None:
        """Erase a gallery and all its subjects. Requires the admin role.

        Args:
            gallery: The gallery name.
            if_revision: Unless 0, the `revision` that the gallery must still have.
            if_subjects: Unless None, the number of subjects that it must still have.

        Raises:
            NotFoundError: The gallery does not exist.
            FailedPreconditionError: `if_revision` or `if_subjects` is stale (REVISION_MISMATCH).
        """
        await self._execute_call(
            galleries.build_delete_gallery_call(gallery, if_revision, if_subjects)
        )

    # Subjects

    async def enroll(
        self,
        gallery: str,
        subject_id: str,
        photos: Images,
        *,
        modality: str = "face",
        metadata: Mapping[str, Any] | None = None,
        expires_at: datetime | None = None,
        dry_run: bool = False,
        insist: bool = False,
        with_body: bool = False,
        if_new: bool = False,
        if_pseudonym: str = "",
    ) -> results.Enrollment:
        """Add photos to a subject, creating the subject if new. Requires the enroll role.

        The call is idempotent: a photo that the subject already has is reported as a duplicate.

        Args:
            gallery: The gallery name.
            subject_id: The subject's id, unique in the gallery.
            photos: An image, a `Clip` or the path of a video file, or a list of those. Only the
                best few frames of a clip or a video are enrolled.
            modality: "face", "body" or "thermal".
            metadata: A JSON-serializable mapping that replaces the subject's. None keeps it.
            expires_at: When the subject is erased. None keeps the current expiry, and
                `standoff.NEVER` removes it.
            dry_run: Validate the photos and store nothing. The gallery need not exist.
            insist: Enroll photos that would be refused as MISFILED or SEVERAL_PEOPLE.
            with_body: Also enroll the body that each enrolled face belongs to.
            if_new: Fail if the subject exists.
            if_pseudonym: If given, fail unless the subject exists and has this pseudonym, so that
                an erased subject is not created again.

        Returns:
            A result for each photo and each selected frame, in order: enrolled, duplicate, or
            refused with a reason.

        Raises:
            InvalidArgumentError: No photo is usable, the photos show several people, or an
                argument is invalid.
            AlreadyExistsError: `if_new` is set, and the subject exists.
            NotFoundError: The gallery does not exist, or `if_pseudonym` does not match.
            FailedPreconditionError: The server's models do not fit the gallery or the modality.
        """
        call = await self._run_builder(
            lambda: subjects.build_enroll_call(
                gallery,
                subject_id,
                photos,
                modality=modality,
                metadata=metadata,
                expires_at=expires_at,
                dry_run=dry_run,
                insist=insist,
                with_body=with_body,
                if_new=if_new,
                if_pseudonym=if_pseudonym,
            ),
            photos,
        )
        return await self._execute_call(call)

    async def get_subject(self, gallery: str, subject_id: str) -> results.Subject:
        """Get a subject's metadata, photo records and expiry. Requires the enroll role.

        Args:
            gallery: The gallery name.
            subject_id: The subject's id, unique in the gallery.

        Returns:
            The subject.

        Raises:
            NotFoundError: The gallery or the subject does not exist.
        """
        return await self._execute_call(subjects.build_get_subject_call(gallery, subject_id))

    async def list_subjects_page(
        self, gallery: str, page_token: int = 0, page_size: int = 0
    ) -> tuple[list[results.Subject], int]:
        """List one page of a gallery's subjects, oldest first. Requires the enroll role.

        Args:
            gallery: The gallery name.
            page_token: The token returned with the previous page, or 0 for the first.
            page_size: The maximum number of subjects, up to 1,000. 0 means 1,000.

        Returns:
            The subjects, and the next page's token, which is 0 after the last page.

        Raises:
            NotFoundError: The gallery does not exist.
        """
        return await self._execute_call(
            subjects.build_list_subjects_call(gallery, page_token, page_size)
        )

    async def list_subjects(self, gallery: str) -> list[results.Subject]:
        """List all of a gallery's subjects. Requires the enroll role.

        Args:
            gallery: The gallery name.

        Returns:
            The subjects, oldest first.

        Raises:
            NotFoundError: The gallery does not exist.
        """
        pages = await self._fetch_pages(partial(subjects.build_list_subjects_call, gallery))
        return [subject for page in pages for subject in page]

    async def find_subjects_page(
        self, gallery: str, query: str, page_token: int = 0, page_size: int = 0
    ) -> tuple[list[results.Subject], int]:
        """Search subjects by id and metadata, one page at a time. Requires the enroll role.

        Args:
            gallery: The gallery name.
            query: Words that must all occur in the id or the metadata values. Case and accents
                are ignored.
            page_token: The token returned with the previous page, or 0 for the first.
            page_size: The maximum number of subjects, up to 1,000. 0 means 100.

        Returns:
            The subjects, and the next page's token, which is 0 after the last page. A page can be
            empty although more follow.

        Raises:
            NotFoundError: The gallery does not exist.
        """
        call = subjects.build_find_subjects_call(gallery, query, page_token, page_size)
        return await self._execute_call(call)

    async def list_flagged_photos_page(
        self, gallery: str, page_token: int = 0
    ) -> tuple[results.FlaggedPhotos, int]:
        """List one page of stored photos that fail the enrollment checks. Requires the enroll role.

        Args:
            gallery: The gallery name.
            page_token: The token returned with the previous page, or 0 for the first.

        Returns:
            The flagged photos, and the next page's token, which is 0 after the last page. A page
            can be empty although more follow.

        Raises:
            NotFoundError: The gallery does not exist.
        """
        return await self._execute_call(
            subjects.build_list_flagged_photos_call(gallery, page_token)
        )

    async def list_flagged_photos(self, gallery: str) -> results.FlaggedPhotos:
        """List all stored photos that fail the current enrollment checks. Requires the enroll role.

        Args:
            gallery: The gallery name.

        Returns:
            The photos, each with a reason code such as POOR_QUALITY, NOT_A_FACE or MISFILED, and
            the number of photos that the server has not checked yet.

        Raises:
            NotFoundError: The gallery does not exist.
        """
        pages = await self._fetch_pages(partial(subjects.build_list_flagged_photos_call, gallery))
        photos = [photo for page in pages for photo in page.photos]
        return results.FlaggedPhotos(photos, pages[0].unchecked)

    async def update_subject(
        self,
        gallery: str,
        subject_id: str,
        *,
        metadata: Mapping[str, Any] | None = None,
        expires_at: datetime | None = None,
        metadata_patch: Mapping[str, Any] | None = None,
        if_revision: int = 0,
    ) -> results.Subject:
        """Update a subject's metadata, expiry or both. Requires the enroll role.

        Args:
            gallery: The gallery name.
            subject_id: The subject's id, unique in the gallery.
            metadata: A JSON-serializable mapping that replaces the subject's. None keeps it.
            expires_at: When the subject is erased. None keeps the current expiry, and
                `standoff.NEVER` removes it.
            metadata_patch: Instead of `metadata`, the top-level fields to set. A value of None
                removes its field.
            if_revision: Unless 0, the `revision` that the subject must still have.

        Returns:
            The updated subject.

        Raises:
            NotFoundError: The gallery or the subject does not exist.
            InvalidArgumentError: `metadata` or `expires_at` is invalid.
            FailedPreconditionError: `if_revision` is stale (REVISION_MISMATCH).
        """
        call = subjects.build_update_subject_call(
            gallery,
            subject_id,
            metadata=metadata,
            expires_at=expires_at,
            metadata_patch=metadata_patch,
            if_revision=if_revision,
        )
        return await self._execute_call(call)

    async def rename_subject(
        self, gallery: str, subject_id: str, new_subject_id: str, *, if_revision: int = 0
    ) -> results.Subject:
        """Change a subject's id, keeping their photos and history. Requires the enroll role.

        Args:
            gallery: The gallery name.
            subject_id: The subject's current id.
            new_subject_id: The new id.
            if_revision: Unless 0, the `revision` that the subject must still have.

        Returns:
            The renamed subject.

        Raises:
            NotFoundError: The gallery or the subject does not exist.
            AlreadyExistsError: Another subject has `new_subject_id`.
            FailedPreconditionError: `if_revision` is stale (REVISION_MISMATCH).
        """
        call = subjects.build_rename_subject_call(gallery, subject_id, new_subject_id, if_revision)
        return await self._execute_call(call)

    async def merge_subjects(
        self, gallery: str, subject_id: str, into_subject_id: str
    ) -> results.Subject:
        """Merge two records of one person, irreversibly. Requires the enroll role.

        Args:
            gallery: The gallery name.
            subject_id: The subject whose photos, reviews, sightings and audit trail are moved.
            into_subject_id: The subject who remains. They keep their expiry, and gain the
                metadata fields that they lack.

        Returns:
            The remaining subject.

        Raises:
            NotFoundError: The gallery or either subject does not exist.
            InvalidArgumentError: The ids are equal, or the merged subject would exceed a limit.
        """
        call = subjects.build_merge_subjects_call(gallery, subject_id, into_subject_id)
        return await self._execute_call(call)

    async def delete_subject(self, gallery: str, subject_id: str, *, if_revision: int = 0) -> None:
        """Erase a subject's templates, crops, metadata and matches. Requires the enroll role.

        Args:
            gallery: The gallery name.
            subject_id: The subject's id, unique in the gallery.
            if_revision: Unless 0, the `revision` that the subject must still have.

        Raises:
            NotFoundError: The gallery or the subject does not exist.
            FailedPreconditionError: `if_revision` is stale (REVISION_MISMATCH).
        """
        await self._execute_call(
            subjects.build_delete_subject_call(gallery, subject_id, if_revision)
        )

    async def get_photo(self, gallery: str, subject_id: str, photo_id: int) -> bytes:
        """Get the stored crop of an enrolled photo. Requires the enroll role.

        Args:
            gallery: The gallery name.
            subject_id: The subject's id, unique in the gallery.
            photo_id: The photo's id, from `enroll` or `get_subject`.

        Returns:
            The crop, encoded as JPEG.

        Raises:
            NotFoundError: The gallery, subject or photo does not exist, or the photo is an
                imported template, which has no crop.
        """
        return await self._execute_call(
            subjects.build_get_photo_call(gallery, subject_id, photo_id)
        )

    async def delete_photo(self, gallery: str, subject_id: str, photo_id: int) -> None:
        """Erase one photo's crop and templates, keeping the subject. Requires the enroll role.

        Args:
            gallery: The gallery name.
            subject_id: The subject's id, unique in the gallery.
            photo_id: The photo's id, from `enroll` or `get_subject`.

        Raises:
            NotFoundError: The gallery, subject or photo does not exist.
        """
        await self._execute_call(subjects.build_delete_photo_call(gallery, subject_id, photo_id))

    # Templates

    async def import_templates(
        self,
        gallery: str,
        subject_ids: Sequence[str],
        vectors: ArrayLike,
        *,
        modality: str = "face",
        space: str = "",
    ) -> int:
        """Import precomputed templates. Requires the enroll role.

        Rows are sent in batches, each of which is atomic. The call is idempotent.

        Args:
            gallery: The gallery name.
            subject_ids: The subject id of each row. A subject can have several rows.
            vectors: An array of shape (N, D). The server L2-normalizes the rows.
            modality: "face", "body" or "thermal".
            space: If given, the call fails unless this is the server's template space.

        Returns:
            The number of templates that were new.

        Raises:
            InvalidArgumentError: `vectors` has the wrong shape, or contains NaN or infinity.
            NotFoundError: The gallery does not exist.
            FailedPreconditionError: The template spaces do not match.
        """
        imported_count = 0
        for call in templates.iterate_import_calls(
            gallery, subject_ids, vectors, modality=modality, space=space
        ):
            imported_count += await self._execute_call(call)
        return imported_count

    async def export_templates(self, gallery: str, *, modality: str = "face") -> results.Templates:
        """Export all of a gallery's templates for one modality. Requires the export role.

        Args:
            gallery: The gallery name.
            modality: "face", "body" or "thermal".

        Returns:
            The subject id of each row, and a float32 array of shape (N, D).

        Raises:
            NotFoundError: The gallery does not exist.
            InvalidArgumentError: `modality` is invalid.
        """
        pages = await self._fetch_pages(
            partial(templates.build_export_templates_call, gallery, modality)
        )
        subject_ids = [subject_id for page in pages for subject_id in page.subject_ids]
        return results.Templates(subject_ids, np.concatenate([page.vectors for page in pages]))

    # Matching

    async def identify(
        self,
        gallery: str,
        probe: Images,
        *,
        modality: str = "face",
        top_k: int = 5,
        fpir: float | None = None,
        rerank: bool | str = True,
        box: ArrayLike | None = None,
        landmarks: ArrayLike | None = None,
        aligned: bool = False,
        body: Images | None = None,
        include_crops: bool = False,
        include_tilt: bool = False,
        camera: str = "",
    ) -> results.Identification:
        """Search a gallery for one person (1:N identification). Requires the match role.

        Args:
            gallery: The gallery name.
            probe: One image, a list of frames of one track, or the path of a video file.
            modality: "face", "body", "thermal", "polarimetric" or "thermal_to_thermal".
            top_k: The number of candidates to return, from 1 to 100.
            fpir: The target false positive identification rate. Defaults to the gallery's.
            rerank: Whether to re-rank the top candidates. "paper", "paper-blur" and "paper-both"
                select the published rules, for evaluation: their decision is always "undecided".
            box: The face or body in the probe, in pixels: (x, y, width, height).
            landmarks: Five (x, y) points: the eyes, the nose tip and the mouth corners.
            aligned: Whether the probe is already an aligned five-point chip.
            body: Images of the same person's body, to fuse with the probe.
            include_crops: Include each candidate's enrolled crop. Requires the export role.
            include_tilt: Include the predicted tilt field.
            camera: The camera name to record in the audit log and in reviews.

        Returns:
            The decision ("match", "unknown" or "undecided") and the ranked candidates.

        Raises:
            NoFaceError: No face was detected in the probe.
            InvalidArgumentError: The probe is unusable, or an argument is invalid.
            NotFoundError: The gallery does not exist, or has no template for the modality.
            FailedPreconditionError: The server's models do not fit the gallery or the modality.
        """
        options = matching.build_search_options(
            top_k=top_k,
            fpir=fpir,
            rerank=rerank,
            include_crops=include_crops,
            include_tilt=include_tilt,
        )
        call = await self._run_builder(
            lambda: matching.build_identify_call(
                gallery,
                probe,
                options,
                modality=modality,
                box=box,
                landmarks=landmarks,
                aligned=aligned,
                body=body,
                camera=camera,
            ),
            probe,
            body,
        )
        return await self._execute_call(call)

    async def identify_many(
        self,
        gallery: str,
        images: Iterable[Images],
        *,
        modality: str = "face",
        top_k: int = 5,
        fpir: float | None = None,
        rerank: bool | str = True,
        include_crops: bool = False,
        camera: str = "",
    ) -> list[results.Identification | StandoffError]:
        """Search a gallery for each of several independent probes. Requires the match role.

        The probes are split into batches by frame count and size, and are read batch by batch.

        Args:
            gallery: The gallery name.
            images: The probes. Each can be anything that `identify` accepts as `probe`.
            modality: "face", "body", "thermal", "polarimetric" or "thermal_to_thermal".
            top_k: The number of candidates to return, from 1 to 100.
            fpir: The target FPIR for each probe. Defaults to the gallery's.
            rerank: Whether to re-rank the top candidates. "paper", "paper-blur" and "paper-both"
                select the published rules, for evaluation: their decision is always "undecided".
            include_crops: Include each candidate's enrolled crop. Requires the export role.
            camera: The camera name to record in the audit log and in reviews.

        Returns:
            For each probe, in order, its result or the error that made it unusable.

        Raises:
            InvalidArgumentError: `images` is a single image, or another argument is invalid.
            NotFoundError: The gallery does not exist.
            FailedPreconditionError: The server's models do not fit the gallery or the modality.
        """
        options = matching.build_search_options(
            top_k=top_k, fpir=fpir, rerank=rerank, include_crops=include_crops
        )
        calls = matching.iterate_identify_many_calls(
            gallery, images, options, modality=modality, camera=camera
        )
        probe_results: matching.ProbeResults = []
        while (call := await self._run_builder(lambda: next(calls, None), images)) is not None:
            probe_results += await self._execute_call(call) if isinstance(call, UnaryCall) else call
        return probe_results

    async def identify_all(
        self,
        gallery: str,
        frame: ImageLike,
        *,
        modality: str = "face",
        top_k: int = 5,
        fpir: float | None = None,
        rerank: bool | str = True,
        include_crops: bool = False,
        camera: str = "",
    ) -> list[results.Identification]:
        """Search a gallery for every face in one image. Requires the match role.

        Args:
            gallery: The gallery name.
            frame: The image.
            modality: The modality of the image, as for `identify`.
            top_k: The number of candidates to return, from 1 to 100.
            fpir: The target FPIR for each face. Defaults to the gallery's.
            rerank: Whether to re-rank the top candidates. "paper", "paper-blur" and "paper-both"
                select the published rules, for evaluation: their decision is always "undecided".
            include_crops: Include each candidate's enrolled crop. Requires the export role.
            camera: The camera name to record in the audit log and in reviews.

        Returns:
            A result for each face, most prominent first.

        Raises:
            InvalidArgumentError: The image is unusable, or an argument is invalid.
            NotFoundError: The gallery does not exist.
            FailedPreconditionError: The server's models do not fit the gallery or the modality.
        """
        options = matching.build_search_options(
            top_k=top_k, fpir=fpir, rerank=rerank, include_crops=include_crops
        )
        call = await self._run_builder(
            lambda: matching.build_identify_all_call(
                gallery, frame, options, modality=modality, camera=camera
            ),
            frame,
        )
        return await self._execute_call(call)

    async def verify(
        self,
        probe: Images,
        reference: ImageLike | None = None,
        *,
        gallery: str = "",
        subject_id: str = "",
        modality: str = "face",
        fmr: float | None = None,
        rerank: bool | str = True,
        box: ArrayLike | None = None,
        landmarks: ArrayLike | None = None,
        aligned: bool = False,
        camera: str = "",
    ) -> results.Verification:
        """Compare a probe with one reference (1:1 verification). Requires the match role.

        Args:
            probe: One image, a list of frames of one track, or the path of a video file.
            reference: A visible-light image. Omit it to compare with an enrolled subject.
            gallery: The gallery that contains `subject_id`.
            subject_id: The enrolled subject to use instead of `reference`.
            modality: "face", "body", "thermal", "polarimetric" or "thermal_to_thermal".
            fmr: The target false match rate. Defaults to 0.001.
            rerank: Whether to re-rank the top candidates. "paper", "paper-blur" and "paper-both"
                select the published rules, for evaluation: their decision is always "undecided".
            box: The face or body in the probe, in pixels: (x, y, width, height).
            landmarks: Five (x, y) points: the eyes, the nose tip and the mouth corners.
            aligned: Whether the probe is already an aligned five-point chip.
            camera: The camera name to record in the audit log and in reviews.

        Returns:
            The decision, the score and the estimated false match probability.

        Raises:
            NoFaceError: No face was detected in the probe or the reference.
            InvalidArgumentError: An image is unusable, or an argument is invalid.
            NotFoundError: The gallery or the subject does not exist.
            FailedPreconditionError: The server's models do not fit the gallery or the modality.
        """
        call = await self._run_builder(
            lambda: matching.build_verify_call(
                probe,
                reference,
                gallery=gallery,
                subject_id=subject_id,
                modality=modality,
                fmr=fmr,
                rerank=rerank,
                box=box,
                landmarks=landmarks,
                aligned=aligned,
                camera=camera,
            ),
            probe,
            reference,
        )
        return await self._execute_call(call)

    async def detect(
        self, image: ImageLike, *, modality: str = "face", include_templates: bool = False
    ) -> list[results.Detection]:
        """Locate the people in an image, without searching a gallery. Requires the match role.

        Args:
            image: One image. If it is a `Frame` with a hint, only that person is returned.
            modality: "face", "body" or "thermal".
            include_templates: Include each person's template, as `import_templates` takes it.
                Requires the export role.

        Returns:
            The box, landmarks and quality of each person, most prominent first. The list is empty
            if the image shows nobody.

        Raises:
            InvalidArgumentError: The image is unusable, or an argument is invalid.
            PermissionDeniedError: `include_templates` is set, and the key lacks the export role.
        """
        call = await self._run_builder(
            lambda: matching.build_detect_call(
                image, modality=modality, include_templates=include_templates
            ),
            image,
        )
        return await self._execute_call(call)

    async def identify_stream(
        self,
        gallery: str,
        frames: AsyncIterable[TrackFrame],
        *,
        top_k: int = 5,
        fpir: float | None = None,
        rerank: bool | str = True,
    ) -> AsyncIterator[results.TrackUpdate]:
        """Identify the tracks of an external tracker, frame by frame. Requires the match role.

        A frame is read from `frames` only after the response to the previous one.

        Args:
            gallery: The gallery name.
            frames: The frames, each labeled with its camera and track.
            top_k: The number of candidates to return, from 1 to 100.
            fpir: The target FPIR over all of a track's results. Defaults to the gallery's.
            rerank: Whether to re-rank the top candidates. "paper", "paper-blur" and "paper-both"
                select the published rules, for evaluation: their decision is always "undecided".

        Returns:
            An iterator with one update for each frame: the cumulative result of its track, or the
            error that made the frame unusable.

        Raises:
            InvalidArgumentError: A frame cannot be read, or an argument is invalid.
            NotFoundError: The gallery does not exist.
            DeadlineExceededError: A frame got no response within the client's timeout.
        """
        options = matching.build_search_options(top_k=top_k, fpir=fpir, rerank=rerank)
        with closing(AsyncStream(self._connection)) as stream:
            async for frame in frames:
                build_request = partial(matching.build_stream_request, gallery, frame, options)
                request = await self._run_builder(build_request, frame.image)
                yield results.TrackUpdate.from_proto(await stream.exchange(request))

    def watch(
        self,
        gallery: str | Sequence[str],
        source: Source | Sequence[Source] | AsyncIterable[Any],
        *,
        camera: str | Sequence[str] | None = None,
        fpir: float | None = None,
        modality: str = "face",
        region: Sequence[float] | None = None,
        exclude: Sequence[Sequence[float]] = (),
        min_face: float | None = None,
        frame_rate: float = DEFAULT_FRAME_RATE,
        rotate: int | None = None,
        bodies: bool = False,
        live: bool | None = None,
        camera_ca: str | os.PathLike[str] | None = None,
        recorded_at: datetime | None = None,
        annotate: str | os.PathLike[str] | None = None,
        on_gap: Callable[[Gap], object] | None = None,
        on_health: Callable[[HealthEvent], object] | None = None,
    ) -> AsyncWatch:
        """Detect, track and identify the faces in cameras or videos. Requires the match role.

        Args:
            gallery: The gallery name, or a list of up to 16.
            source: A video file, an RTSP or HTTP URL, a local camera's index, or an iterable of
                images or of (seconds, image) pairs. Pass a list for several sources.
            camera: The camera name, or a list with one name for each source.
            fpir: The target FPIR for each sighting in each gallery. Defaults to the gallery's.
            modality: "face" or "thermal".
            region: The region of interest in pixels: (x, y, width, height).
            exclude: Boxes of the same form, in which faces are ignored.
            min_face: The minimum face width in pixels.
            frame_rate: The number of frames analyzed per second.
            rotate: The clockwise rotation that makes the frames upright: 0, 90, 180 or 270
                degrees. By default the server detects it.
            bodies: Whether to track whole people as well as faces.
            live: Whether an iterable or HTTP source is live, which allows dropping its frames.
            camera_ca: A PEM authority to trust for the cameras' TLS, instead of the system's.
            recorded_at: When a recording began. A naive time is local.
            annotate: The path of an output video with boxes and names.
            on_gap: A function that is called with each `Gap`, between sightings.
            on_health: A function that is called with each `HealthEvent` of a live camera.

        Returns:
            An iterator of `Sighting`. It yields a match as soon as it is decided, and a final
            sighting for every person when their track ends.

        Raises:
            InvalidArgumentError: An argument is invalid.
            SourceError: A source cannot be opened or decoded.
            NotFoundError: The gallery does not exist. Raised during iteration.
        """
        return AsyncWatch(
            self._connection,
            gallery,
            source,
            camera=camera,
            fpir=fpir,
            modality=modality,
            region=region,
            exclude=exclude,
            min_face=min_face,
            frame_rate=frame_rate,
            rotate=rotate,
            bodies=bodies,
            live=live,
            camera_ca=camera_ca,
            recorded_at=recorded_at,
            annotate=annotate,
            on_gap=on_gap,
            on_health=on_health,
        )

    # Reviews

    async def list_reviews_page(
        self,
        gallery: str,
        *,
        state: str = "",
        subject_id: str = "",
        camera: str = "",
        since: datetime | None = None,
        until: datetime | None = None,
        subject_query: str = "",
        oldest_first: bool = False,
        page_token: int = 0,
        page_size: int = 0,
    ) -> tuple[list[results.Review], int]:
        """List one page of the matches retained for review, newest first. Requires the review role.

        Args:
            gallery: The gallery name, or "" for every gallery that the key can access.
            state: Filter by state: "waiting", "confirmed" or "rejected".
            subject_id: Filter by matched subject.
            camera: Filter by camera name.
            since: The start of the time range, inclusive.
            until: The end of the time range, exclusive.
            subject_query: Filter by words in the subject's id or metadata, ignoring case.
            oldest_first: List in the order in which the matches were stored.
            page_token: The token returned with the previous page, or 0 for the first.
            page_size: The maximum number of reviews, up to 1,000. 0 means 100.

        Returns:
            The reviews, and the next page's token, which is 0 after the last page.

        Raises:
            InvalidArgumentError: A filter is invalid.
            NotFoundError: The gallery does not exist.
        """
        call = reviews.build_list_reviews_call(
            gallery,
            state=state,
            subject_id=subject_id,
            camera=camera,
            since=since,
            until=until,
            subject_query=subject_query,
            oldest_first=oldest_first,
            page_token=page_token,
            page_size=page_size,
        )
        return await self._execute_call(call)

    async def list_reviews(self, gallery: str, **filters: Any) -> list[results.Review]:
        """List all retained matches that pass `filters`. Requires the review role.

        Args:
            gallery: The gallery name, or "" for every gallery that the key can access.
            **filters: The keyword arguments of `list_reviews_page`.

        Returns:
            The reviews, newest first.

        Raises:
            InvalidArgumentError: A filter is unknown or invalid.
            NotFoundError: The gallery does not exist.
        """
        pages = await self._fetch_pages(
            partial(reviews.build_list_reviews_call, gallery, **filters)
        )
        return [review for page in pages for review in page]

    async def get_review(self, gallery: str, review_id: int) -> results.Comparison:
        """Get a retained match with the images to compare. Requires the review role.

        Args:
            gallery: The gallery name.
            review_id: The review's id, from `list_reviews`.

        Returns:
            The review, the probe's crop, and the subject's crops and metadata. Crops are JPEG.

        Raises:
            NotFoundError: The gallery or the review does not exist.
        """
        return await self._execute_call(reviews.build_get_review_call(gallery, review_id))

    async def confirm_review(self, gallery: str, review_id: int, note: str = "") -> results.Review:
        """Confirm that a retained match shows its subject. Requires the review role.

        Args:
            gallery: The gallery name.
            review_id: The review's id, from `list_reviews`.
            note: The reviewer's comment, up to 2,000 characters.

        Returns:
            The updated review.

        Raises:
            AlreadyExistsError: The review already has another decision (ALREADY_DECIDED).
            NotFoundError: The gallery or the review does not exist.
        """
        call = reviews.build_decide_review_call(gallery, review_id, "confirmed", note)
        return await self._execute_call(call)

    async def reject_review(self, gallery: str, review_id: int, note: str = "") -> results.Review:
        """Mark a retained match as false, and erase its probe crop. Requires the review role.

        Args:
            gallery: The gallery name.
            review_id: The review's id, from `list_reviews`.
            note: The reviewer's comment, up to 2,000 characters.

        Returns:
            The updated review.

        Raises:
            AlreadyExistsError: The review already has another decision (ALREADY_DECIDED).
            NotFoundError: The gallery or the review does not exist.
        """
        call = reviews.build_decide_review_call(gallery, review_id, "rejected", note)
        return await self._execute_call(call)

    async def summarize_reviews(self, gallery: str) -> results.ReviewSummary:
        """Count a gallery's retained matches by state. Requires the review role.

        Args:
            gallery: The gallery name, or "" for every gallery that the key can access.

        Returns:
            The counts, in total and for each camera.

        Raises:
            NotFoundError: The gallery does not exist.
        """
        return await self._execute_call(reviews.build_summarize_reviews_call(gallery))

    async def list_sightings_page(
        self,
        gallery: str,
        *,
        subject_id: str = "",
        subject_query: str = "",
        camera: str = "",
        since: datetime | None = None,
        until: datetime | None = None,
        oldest_first: bool = False,
        page_token: int = 0,
        page_size: int = 0,
    ) -> tuple[list[results.SightingRecord], int]:
        """List one page of the sightings that `sighting_seconds` retains. Requires the review role.

        Args:
            gallery: The gallery name.
            subject_id: Filter by matched subject.
            subject_query: Filter by words in the subject's id or metadata, ignoring case.
            camera: Filter by camera name.
            since: The earliest start, inclusive.
            until: The latest start, exclusive.
            oldest_first: List in chronological order, instead of newest first.
            page_token: The token returned with the previous page, or 0 for the first.
            page_size: The maximum number of sightings, up to 1,000. 0 means 1,000.

        Returns:
            The sightings, and the next page's token, which is 0 after the last page. A page can be
            short although more follow.

        Raises:
            InvalidArgumentError: A filter is invalid.
            NotFoundError: The gallery does not exist.
        """
        call = reviews.build_list_sightings_call(
            gallery,
            subject_id=subject_id,
            subject_query=subject_query,
            camera=camera,
            since=since,
            until=until,
            oldest_first=oldest_first,
            page_token=page_token,
            page_size=page_size,
        )
        return await self._execute_call(call)

    async def list_sightings(self, gallery: str, **filters: Any) -> list[results.SightingRecord]:
        """List all retained sightings that pass `filters`. Requires the review role.

        Args:
            gallery: The gallery name.
            **filters: The keyword arguments of `list_sightings_page`.

        Returns:
            The sightings, newest first unless `oldest_first` is set.

        Raises:
            InvalidArgumentError: A filter is unknown or invalid.
            NotFoundError: The gallery does not exist.
        """
        pages = await self._fetch_pages(
            partial(reviews.build_list_sightings_call, gallery, **filters)
        )
        return [sighting for page in pages for sighting in page]

    # API keys

    async def create_key(
        self,
        name: str,
        roles: Sequence[str],
        *,
        galleries: Sequence[str] = (),
        rate_limit: float = 0,
    ) -> str:
        """Create an API key. Requires the admin role for all galleries.

        Args:
            name: A unique name, which identifies the key in the audit log.
            roles: Any of "admin", "enroll", "match", "review", "audit" and "export".
            galleries: The galleries to which the roles apply. Empty means all.
            rate_limit: The maximum calls per second on each replica. 0 is unlimited.

        Returns:
            The secret, which cannot be retrieved again.

        Raises:
            AlreadyExistsError: A key with this name exists.
            InvalidArgumentError: An argument is invalid.
        """
        call = keys.build_create_key_call(name, roles, galleries=galleries, rate_limit=rate_limit)
        return await self._execute_call(call)

    async def list_keys(self) -> list[results.Key]:
        """List the API keys. Requires the admin role for all galleries.

        Returns:
            The keys, sorted by name, without their secrets.

        Raises:
            PermissionDeniedError: The caller's key lacks the admin role for all galleries.
        """
        return await self._execute_call(keys.build_list_keys_call())

    async def revoke_key(self, name: str) -> None:
        """Revoke an API key on every replica. Requires the admin role for all galleries.

        Args:
            name: The key name.

        Raises:
            NotFoundError: No key has this name.
        """
        await self._execute_call(keys.build_revoke_key_call(name))

    # Audit log

    async def list_audit_galleries(self) -> list[results.AuditGallery]:
        """List the galleries in the audit log, including deleted ones. Requires the audit role.

        Returns:
            The galleries that the key can access, sorted by name and then oldest first.

        Raises:
            PermissionDeniedError: The caller's key lacks the audit role.
        """
        return await self._execute_call(audit.build_list_audit_galleries_call())

    async def query_audit_page(
        self,
        *,
        gallery: str = "",
        subject_id: str = "",
        key: str = "",
        action: str = "",
        outcome: str = "",
        camera: str = "",
        since: datetime | None = None,
        until: datetime | None = None,
        pseudonym: str = "",
        partial_match: bool = False,
        gallery_generation: int = 0,
        newest_first: bool = False,
        page_token: int = 0,
        page_size: int = 0,
    ) -> tuple[list[results.AuditEntry], int]:
        """Query one page of the audit log. Requires the audit role.

        Args:
            gallery: Filter by gallery. Required if the API key is limited to some galleries.
            subject_id: Filter by a subject who is still enrolled in `gallery`.
            key: Filter by API key name.
            action: Filter by RPC name.
            outcome: Filter by outcome: "ok", a decision or a reason code.
            camera: Filter by camera name.
            since: The start of the time range, inclusive.
            until: The end of the time range, exclusive.
            pseudonym: Filter by a subject's pseudonym, which still works after their erasure.
            partial_match: Match `key`, `action`, `outcome`, `camera` and `subject_id` as
                substrings, ignoring case and accents.
            gallery_generation: With `gallery`, a `generation` from `list_audit_galleries`.
            newest_first: Return the entries in reverse chronological order.
            page_token: The token returned with the previous page, or 0 for the first.
            page_size: The maximum number of entries, up to 1,000. 0 means 1,000.

        Returns:
            The entries, and the next page's token, which is 0 after the last page. A page can be
            short although more follow.

        Raises:
            InvalidArgumentError: A filter is invalid.
            PermissionDeniedError: The caller's key lacks the audit role for `gallery`.
        """
        call = audit.build_query_audit_call(
            gallery=gallery,
            subject_id=subject_id,
            key=key,
            action=action,
            outcome=outcome,
            camera=camera,
            since=since,
            until=until,
            pseudonym=pseudonym,
            partial_match=partial_match,
            gallery_generation=gallery_generation,
            newest_first=newest_first,
            page_token=page_token,
            page_size=page_size,
        )
        return await self._execute_call(call)

    async def query_audit(self, **filters: Any) -> list[results.AuditEntry]:
        """Query all audit entries that pass `filters`. Requires the audit role.

        Args:
            **filters: The keyword arguments of `query_audit_page`.

        Returns:
            The entries, oldest first unless `newest_first` is set.

        Raises:
            InvalidArgumentError: A filter is unknown or invalid.
            PermissionDeniedError: The caller's key lacks the audit role for the gallery.
        """
        pages = await self._fetch_pages(partial(audit.build_query_audit_call, **filters))
        return [entry for page in pages for entry in page]

    async def verify_audit(self) -> results.AuditCheck:
        """Verify the audit log's hash chain. Requires the audit role for all galleries.

        Returns:
            Whether the chain is intact, its head hash, and the first invalid entry if any.

        Raises:
            PermissionDeniedError: The caller's key lacks the audit role for all galleries.
        """
        return await self._execute_call(audit.build_verify_audit_call())
