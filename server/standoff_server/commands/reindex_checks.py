"""Detection of the galleries that could no longer match after a change of models."""

from collections.abc import Iterator

from sqlalchemy import Connection, func, select

from standoff_models.matching.galleries import InMemoryGallery
from standoff_models.modalities import Modality
from standoff_models.pipeline import Pipeline
from standoff_server.store.db.schema import photos, subjects
from standoff_server.store.repositories import galleries
from standoff_server.store.repositories.galleries import GalleryRecord
from standoff_server.store.store import Store

_MAX_CHECKED_TEMPLATES = 20_000


def _count_photos(
    connection: Connection, gallery: GalleryRecord, kind: Modality, *, include_imported: bool
) -> tuple[int, int]:
    """Return the number of subjects with a photo of `kind`, and the number of those photos."""
    query = (
        select(func.count(photos.c.subject_id.distinct()), func.count())
        .join_from(photos, subjects, subjects.c.id == photos.c.subject_id)
        .where(subjects.c.gallery_id == gallery.id, photos.c.kind == kind)
    )
    row = connection.execute(query if include_imported else query.where(~photos.c.imported)).one()
    return row[0], row[1]


class ModelChangeChecker:
    """Compares what galleries can match with `pipeline`, and with the spaces they have now."""

    def __init__(self, store: Store, pipeline: Pipeline, builtin_pipeline: Pipeline) -> None:
        self._store, self._pipeline, self._builtin_pipeline = store, pipeline, builtin_pipeline

    def _iterate_changed_modalities(
        self, connection: Connection, gallery: GalleryRecord
    ) -> Iterator[Modality]:
        """Yield each enrolled modality that may match now, in another space than the new one.

        Only the built-in models are known here, so another pack's space is assumed to match.
        """
        for kind in filter(lambda modality: modality.is_enrollable, Modality):
            modality = kind.search_modalities[0]
            new_space = self._pipeline.registry.get_search_space(modality)
            old_spaces = {
                name
                for name, space in gallery.spaces.items()
                if space.kind == kind and space.ready and name != new_space
            }
            counts = _count_photos(connection, gallery, kind, include_imported=True)
            builtin = self._builtin_pipeline
            if builtin.find_unmatchable_reason(modality, *counts, gallery.default_fpir):
                old_spaces.discard(builtin.registry.get_search_space(modality))
            if old_spaces and counts[0]:
                yield modality

    def predict_losses(self, gallery_name: str) -> list[str]:
        """Describe what the gallery would stop matching, from its size and the calibrations."""
        losses = []
        with self._store.database.begin_read() as connection:
            gallery = galleries.get_gallery(connection, gallery_name)
            for modality in self._iterate_changed_modalities(connection, gallery):
                kind = modality.gallery_modality
                space = gallery.spaces.get(self._pipeline.registry.get_search_space(modality))
                if space and space.ready:
                    continue
                counts = _count_photos(connection, gallery, kind, include_imported=False)
                reason = "all its templates are imported, and so cannot be encoded again"
                if counts[0]:
                    target_fpir = gallery.default_fpir
                    reason = self._pipeline.find_unmatchable_reason(modality, *counts, target_fpir)
                if reason:
                    losses.append(f"{gallery_name}: no {kind} photo would match: {reason}")
        return losses

    def find_losses(self, gallery_name: str) -> list[str]:
        """Describe the gallery's new spaces whose encoded templates fail the self-check."""
        losses = []
        with self._store.database.begin_read() as connection:
            gallery = galleries.get_gallery(connection, gallery_name)
            for modality in self._iterate_changed_modalities(connection, gallery):
                space = gallery.spaces[self._pipeline.registry.get_search_space(modality)]
                stored = self._store.templates.list_templates(
                    connection, space, 0, gallery.revision, _MAX_CHECKED_TEMPLATES
                )
                templates = InMemoryGallery(stored.vectors, stored.subject_ids, [])
                if reason := self._pipeline.check_gallery(modality, templates):
                    kind = modality.gallery_modality
                    losses.append(f"{gallery_name}: no {kind} photo would match: {reason}")
        return losses
