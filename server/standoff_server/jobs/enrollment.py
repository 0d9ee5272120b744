"""The jobs of Enroll: encode a photo, and check photos for conflicts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from standoff.v1 import standoff_pb2 as pb
from standoff_models.arrays import Floats
from standoff_models.encoding.photos import EnrollmentPhoto
from standoff_models.errors import InputError
from standoff_models.matching.conflicts import ConflictChecker, PhotoTemplate, TemplateConflict
from standoff_models.matching.galleries import (
    InMemoryGallery,
    LeaveOneOutGallery,
    SearchableGallery,
)
from standoff_models.matching.searches import DEFAULT_FPIR
from standoff_models.modalities import Modality
from standoff_server.converters import requests
from standoff_server.jobs.galleries import (
    StoredGallery,
    get_gallery,
    get_search_space,
    get_template_owners,
)
from standoff_server.store.repositories.galleries import GalleryRecord
from standoff_server.store.repositories.subjects import SubjectRecord
from standoff_server.workers.context import WorkerContext


@dataclass(frozen=True)
class EnrollmentConflict:
    comparison: TemplateConflict
    matched_subject: SubjectRecord | None  # another subject that the photo matches
    matched_photo_id: int | None

    @property
    def is_misfiled(self) -> bool:
        """Whether the photo is misfiled, and the subject that it matches is still enrolled."""
        return self.comparison.is_misfiled and self.matched_subject is not None


@dataclass(frozen=True)
class EnrollmentTarget:
    """The subject that photos are for, who may not exist yet."""

    gallery_name: str | None  # None in a dry run for a gallery that does not exist
    subject_name: str
    modality: Modality


def encode_photo(
    worker: WorkerContext, image: pb.Image, modality: Modality
) -> EnrollmentPhoto | InputError:
    """Encode `image` for enrollment, or return the error that makes it unusable."""
    try:
        with worker.time_stage("encode"):
            return worker.pipeline.encode_enrollment_photo(modality, requests.parse_image(image))
    except InputError as error:
        return error.strip_traceback()


def encode_body_of_face(worker: WorkerContext, image: pb.Image) -> EnrollmentPhoto | InputError:
    """Encode the body of the face in the box of `image`, or return why it is unusable."""
    try:
        with worker.time_stage("encode"):
            return worker.pipeline.encode_body_of_face(requests.parse_image(image))
    except InputError as error:
        return error.strip_traceback()


class SubjectChecker:
    """Compares photos with one subject of a gallery, and with all the other subjects."""

    def __init__(
        self,
        worker: WorkerContext,
        gallery: GalleryRecord | None,
        subject_id: int | None,
        modality: Modality,
    ) -> None:
        search_modality = modality.search_modalities[0]
        self._worker = worker
        self._space = get_search_space(worker, gallery, search_modality) if gallery else None
        self._searched = [StoredGallery(worker, gallery, search_modality)] if gallery else []
        others: SearchableGallery = InMemoryGallery(np.empty((0, 0)), np.empty(0, np.int64), [])
        if self._space:
            others = self._searched[0]
            if subject_id is not None:
                others = LeaveOneOutGallery(others, subject_id)
        self.checker = ConflictChecker(
            worker.pipeline.registry.get_search_space(search_modality),
            worker.pipeline.get_estimator(search_modality),
            others,
            gallery.default_fpir if gallery else DEFAULT_FPIR,
        )

    def load_templates(self, photo_ids: list[int]) -> Floats:
        """Return the templates of those of `photo_ids` that are of this checker's modality."""
        store = self._worker.store
        if not (self._space and photo_ids):
            return np.empty((0, 0), np.float32)
        return store.templates.get_photo_templates(store.lookups, self._space, photo_ids).vectors

    def find_conflicts(
        self, photos: Sequence[PhotoTemplate], stored_photo_ids: list[int]
    ) -> list[EnrollmentConflict]:
        """Return the conflict of each of `photos`, given the subject's `stored_photo_ids`."""
        comparisons = self.checker.find_conflicts(photos, self.load_templates(stored_photo_ids))
        template_ids = {comparison.matched_template_id or 0 for comparison in comparisons} - {0}
        owners = get_template_owners(self._worker, self._searched, list(template_ids))
        return [
            EnrollmentConflict(item, *owners.get(item.matched_template_id or 0, (None, None)))
            for item in comparisons
        ]


def _load_target(
    worker: WorkerContext, target: EnrollmentTarget
) -> tuple[SubjectChecker, list[int], int]:
    """Return the target's checker, its stored photo ids, and the gallery's revision."""
    if target.gallery_name is None:
        return SubjectChecker(worker, None, None, target.modality), [], 0
    gallery = get_gallery(worker, target.gallery_name)
    subject = worker.store.subjects.find_subject(worker.store.lookups, gallery, target.subject_name)
    checker = SubjectChecker(worker, gallery, subject.id if subject else None, target.modality)
    return checker, [photo.id for photo in subject.photos] if subject else [], gallery.revision


def count_people(
    worker: WorkerContext, target: EnrollmentTarget, frames: list[PhotoTemplate]
) -> int:
    """Return the number of different people among the `frames` of a clip."""
    return len(_load_target(worker, target)[0].checker.group_by_person(frames))


def check_new_photos(
    worker: WorkerContext, target: EnrollmentTarget, photos: list[PhotoTemplate]
) -> tuple[list[EnrollmentConflict], int]:
    """Return the conflict of each of `photos`, and the gallery revision that was checked."""
    checker, stored_photo_ids, revision = _load_target(worker, target)
    return checker.find_conflicts(photos, stored_photo_ids), revision
