"""Read access to stored galleries from a worker."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

from standoff_models.arrays import Floats
from standoff_models.calibration.gallery_rule import GalleryStatistics
from standoff_models.detection.people import Crop
from standoff_models.matching.galleries import Hits, Ids, fit_statistics
from standoff_models.modalities import Modality
from standoff_server.converters import validation
from standoff_server.index.views import EMPTY_VIEW
from standoff_server.store.repositories import galleries
from standoff_server.store.repositories.galleries import GalleryRecord, SpaceRecord
from standoff_server.store.repositories.subjects import SubjectRecord
from standoff_server.workers.context import WorkerContext

_STATISTICS_LIFETIME_SECONDS = 30  # so that an erased subject leaves an idle worker's memory too
_MAX_UNFITTED_SHARE = 0.05  # of a space's templates; until then, additions need no new statistics


@dataclass(frozen=True)
class CachedStatistics:
    """The statistics of a template space, and the gallery state that they were fitted on."""

    statistics: GalleryStatistics | None
    gallery: GalleryRecord
    template_count: int
    eviction: threading.Timer

    def is_valid_for(self, gallery: GalleryRecord, template_count: int) -> bool:
        """Return whether `gallery` is unchanged, or has only grown a little."""
        if gallery.stamp == self.gallery.stamp:
            return template_count == self.template_count
        # Revisions count the rows of all galleries, so their difference bounds the added templates.
        change_count = gallery.revision - self.gallery.revision
        is_recent = 0 < change_count < _MAX_UNFITTED_SHARE * self.template_count
        return is_recent and template_count >= self.template_count


def get_gallery(worker: WorkerContext, gallery_name: str) -> GalleryRecord:
    """Return the gallery, or raise `ResourceNotFoundError`."""
    validation.validate_name(gallery_name, "gallery")
    return galleries.get_gallery(worker.store.lookups, gallery_name)


def should_keep_crop(gallery: GalleryRecord) -> bool:
    """Return whether probes need a crop, which `gallery` stores with each match for review."""
    return gallery.review_seconds > 0


def get_search_space(
    worker: WorkerContext, gallery: GalleryRecord, modality: Modality
) -> SpaceRecord | None:
    """Return the template space that `modality` is searched in, or None if `gallery` lacks it."""
    space_name = worker.pipeline.registry.get_search_space(modality)
    return galleries.get_usable_space(
        worker.store.lookups, gallery, space_name, modality.gallery_modality
    )


def load_crops(worker: WorkerContext, template_ids: list[int]) -> list[Crop | None]:
    """Return the stored crop of each template, or None where there is none."""
    serialized_crops = worker.store.templates.get_crops(worker.store.lookups, template_ids)
    return [Crop.from_bytes(data) if data else None for data in serialized_crops]


class StoredGallery:
    """A `SearchableGallery` over one template space of a stored gallery, valid for one job."""

    def __init__(self, worker: WorkerContext, gallery: GalleryRecord, modality: Modality) -> None:
        space = get_search_space(worker, gallery, modality)
        self._worker, self._gallery, self._space_id = worker, gallery, space.id if space else 0
        self._view = worker.index.get_view(gallery, space) if space else EMPTY_VIEW
        self.scored_templates: dict[int, Floats] = {}  # every search hit, by template id

    @property
    def template_count(self) -> int:
        return self._view.template_count

    @property
    def subject_count(self) -> int:
        return self._view.subject_count

    def search(self, templates: Floats, count: int) -> list[Hits]:
        """Search the index, and record the hits for `get_template_owners`."""
        with self._worker.time_stage("search"):
            hits_per_probe = self._view.search(templates, count)
        for hits in hits_per_probe:
            self.scored_templates.update(zip(hits.ids.tolist(), hits.vectors, strict=True))
        return hits_per_probe

    def get_subject_templates(self, hits: Hits) -> tuple[Ids, Floats]:
        return self._view.get_subject_templates(hits)

    def load_crops(self, ids: Ids) -> list[Crop | None]:
        return load_crops(self._worker, ids.tolist())

    def get_statistics(self, dimension: int) -> GalleryStatistics | None:
        """Return the space's statistics from the worker's cache, fitting them if they are stale."""
        cache, template_count = self._worker.gallery_statistics, self.template_count
        cached: CachedStatistics | None = cache.get(self._space_id)
        if cached is None or not cached.is_valid_for(self._gallery, template_count):
            if cached:
                cached.eviction.cancel()
            eviction = threading.Timer(
                _STATISTICS_LIFETIME_SECONDS, cache.pop, (self._space_id, None)
            )
            eviction.daemon = True
            statistics = fit_statistics(self._view, dimension)
            cached = CachedStatistics(statistics, self._gallery, template_count, eviction)
            cache[self._space_id] = cached
            eviction.start()
        return cached.statistics


def get_template_owners(
    worker: WorkerContext, searched_galleries: Sequence[StoredGallery], template_ids: Sequence[int]
) -> dict[int, tuple[SubjectRecord, int]]:
    """Return the subject and photo id of each template that is still stored as it was scored."""
    scored_templates = {
        template_id: gallery.scored_templates[template_id]
        for gallery in searched_galleries
        for template_id in template_ids
        if template_id in gallery.scored_templates
    }
    return worker.store.subjects.get_verified_owners(worker.store.lookups, scored_templates)
