"""The job that applies enrollment's checks to photos that were stored without them."""

import math
from contextlib import suppress
from functools import partial

from standoff_models.detection.people import Crop
from standoff_models.errors import InputError
from standoff_models.matching.conflicts import PhotoTemplate
from standoff_models.modalities import Modality
from standoff_server.errors import ResourceNotFoundError, SpaceMismatchError
from standoff_server.jobs.enrollment import SubjectChecker
from standoff_server.jobs.galleries import get_gallery
from standoff_server.store.db.migrations.format_1_data import UncheckedPhoto
from standoff_server.store.repositories.quality_flags import MISFILED, NO_DEFECT, QualityFlag
from standoff_server.store.repositories.subjects import PhotoRecord
from standoff_server.workers.context import WorkerContext


def compute_quality_flags(
    worker: WorkerContext, photos: list[UncheckedPhoto]
) -> dict[int, QualityFlag]:
    """Return the quality flag of each of `photos`, by photo id."""
    crops = worker.store.vault.get_values(worker.store.lookups, [photo.id for photo in photos])
    return {photo.id: _compute_flag(worker, photo, crops.get(photo.id)) for photo in photos}


def _compute_flag(worker: WorkerContext, photo: UncheckedPhoto, crop: bytes | None) -> QualityFlag:
    if not crop:  # The photo was erased after it was listed.
        return QualityFlag(NO_DEFECT)
    try:
        issue = worker.pipeline.find_quality_issue(Modality(photo.kind), Crop.from_bytes(crop))
    except InputError as error:
        return QualityFlag(error.reason)
    if issue:
        return QualityFlag(issue.reason)
    # Without the gallery or its space, there are no templates to compare with.
    with suppress(ResourceNotFoundError, SpaceMismatchError):
        if photo.kind != Modality.BODY and (matched_id := _find_misfiled_match(worker, photo)):
            return QualityFlag(MISFILED, matched_id)
    return QualityFlag(NO_DEFECT)


def _find_misfiled_match(worker: WorkerContext, photo: UncheckedPhoto) -> int | None:
    """Return the id of the other subject's photo that `photo` matches, if it is misfiled.

    Of one person's photos under two ids, those under the id that had the person first are not.
    """
    store, gallery = worker.store, get_gallery(worker, photo.gallery_name)
    checker = SubjectChecker(worker, gallery, photo.subject_id, Modality(photo.kind))
    if not len(vectors := checker.load_templates([photo.id])):
        return None
    template = PhotoTemplate(vectors[0])
    if checker.find_conflicts([template], [])[0].matched_subject is None:
        return None
    own_photos = store.subjects.list_photos(store.lookups, [photo.subject_id])
    other_vectors = checker.load_templates([own.id for own in own_photos if own.id != photo.id])
    conflict, *_ = checker.find_conflicts([template, *map(PhotoTemplate, other_vectors)], [])
    if not (conflict.is_misfiled and conflict.matched_subject and conflict.matched_photo_id):
        return None
    is_same_person = partial(checker.checker.is_same_person, template)

    def find_first_photo_id(photos: list[PhotoRecord]) -> float:
        """Return the id of the oldest of `photos` that shows the person in `photo`."""
        ids = (item.id for item in photos if is_same_person(checker.load_templates([item.id])))
        return next(ids, math.inf)

    matched_photos = store.subjects.list_photos(store.lookups, [conflict.matched_subject.id])
    is_later = find_first_photo_id(matched_photos) < find_first_photo_id(own_photos)
    is_outlier = len(other_vectors) and not is_same_person(other_vectors)
    return conflict.matched_photo_id if is_later or is_outlier else None
