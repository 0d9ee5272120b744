"""Filling a template space from stored crops, in batches that other writers may interleave."""

from collections.abc import Iterator

from standoff_models.modalities import Modality
from standoff_server.services.encoding import EncodingService
from standoff_server.store.repositories import galleries, templates
from standoff_server.store.repositories.galleries import GalleryRecord, SpaceRecord
from standoff_server.store.store import Store

_BATCH_SIZE = 64
_SUBJECT_PAGE_SIZE = 5000


class Reindexer:
    def __init__(self, encoding_service: EncodingService, store: Store) -> None:
        self._encoding_service, self._store = encoding_service, store
        self._modality_by_space = {
            space_name: modality
            for modality in Modality
            if modality.is_enrollable
            for space_name in encoding_service.model_registry.get_gallery_spaces(modality)
        }

    def ensure_spaces(self, gallery_name: str) -> list[SpaceRecord]:
        """Return the gallery's spaces for the loaded models, creating any that its photos need."""
        with self._store.database.begin_write() as connection:
            gallery = galleries.get_gallery(connection, gallery_name)
            for space_name, modality in self._modality_by_space.items():
                if space_name in gallery.spaces:
                    continue
                if galleries.has_photos(connection, gallery, modality):
                    galleries.create_space(connection, gallery, space_name, modality, ready=False)
        return [space for space in gallery.spaces.values() if space.name in self._modality_by_space]

    def fill_space(self, gallery_name: str, space: SpaceRecord) -> Iterator[int]:
        """Encode the photos that have no template in `space`, then mark the space ready.

        Yields the template count of each batch after it is committed.
        """
        modality = self._modality_by_space[space.name]
        filled_to, is_finished = space.filled_to, False
        while not is_finished:
            with self._store.database.begin_read() as connection:
                revision = galleries.get_gallery(connection, gallery_name).revision
                pending = templates.list_photos_without_template(
                    connection, space, imported=False, after_id=filled_to, limit=_BATCH_SIZE
                )
                crops = self._store.vault.get_values(
                    connection, [photo_id for _, photo_id in pending]
                )
            vectors = self._encoding_service.encode_crops(modality, space.name, [*crops.values()])
            row_by_photo = {photo_id: row for row, photo_id in enumerate(crops)}
            with self._store.database.begin_write() as connection:
                gallery = galleries.get_gallery(connection, gallery_name)
                # Query again: another writer may have erased or encoded photos since the read.
                still_pending = templates.list_photos_without_template(
                    connection, space, imported=False, after_id=filled_to, limit=_BATCH_SIZE
                )
                owners = [
                    (subject_id, photo_id)
                    for subject_id, photo_id in still_pending
                    if photo_id in row_by_photo
                ]
                if owners:
                    rows = [row_by_photo[photo_id] for _, photo_id in owners]
                    self._store.templates.add_templates(
                        connection, gallery, space.id, owners, vectors[rows]
                    )
                is_finished = not pending
                filled_to = revision if is_finished else pending[-1][1]
                galleries.set_backfill_progress(
                    connection, space, filled_to, space.ready or is_finished
                )
            yield len(owners)

    def backfill_templates(self, gallery: GalleryRecord) -> int:
        """Encode the photos that servers with other models enrolled, and return their count.

        Only a modality with more than one space in `gallery` can have such photos.
        """
        template_count = 0
        for space in gallery.spaces.values():
            has_sibling_space = any(
                other.kind == space.kind and other is not space for other in gallery.spaces.values()
            )
            if (
                has_sibling_space
                and space.ready
                and space.name in self._modality_by_space
                and space.filled_to < gallery.revision
            ):
                template_count += sum(self.fill_space(gallery.name, space))
        return template_count

    def list_subjects_without_crops(self, gallery_name: str, space: SpaceRecord) -> list[str]:
        """Return the subjects with imported templates, which cannot be re-encoded into `space`."""
        with self._store.database.begin_snapshot() as connection:
            gallery = galleries.get_gallery(connection, gallery_name)
            imported_photos = templates.list_photos_without_template(
                connection, space, imported=True, after_id=0, limit=None
            )
            subject_ids = {subject_id for subject_id, _ in imported_photos}
            subject_names, after_id = [], 0
            while subject_ids and (
                page := self._store.subjects.list_subjects(
                    connection, gallery, after_id, _SUBJECT_PAGE_SIZE
                )
            ):
                subject_names += [subject.name for subject in page if subject.id in subject_ids]
                after_id = page[-1].id
        return subject_names
