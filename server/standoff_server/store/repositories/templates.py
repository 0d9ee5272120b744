"""The crops and templates of enrolled photos."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sqlalchemy import BigInteger, Connection, Select, bindparam, exists, select

from standoff_models.arrays import Floats
from standoff_models.matching.galleries import Ids
from standoff_server.store.db.bulk import insert_rows
from standoff_server.store.db.lookups import QueryExecutor
from standoff_server.store.db.schema import photos, removals, subjects, templates, vault
from standoff_server.store.db.vault import TEMPLATE_DTYPE, Vault
from standoff_server.store.repositories import galleries
from standoff_server.store.repositories.galleries import GalleryRecord, SpaceRecord
from standoff_server.store.repositories.quality_flags import NO_DEFECT

_TEMPLATES = (
    select(templates.c.id, templates.c.subject_id, vault.c.data)
    .join(vault, vault.c.id == templates.c.id)
    .order_by(templates.c.id)
)
_SPACE_ID, _AFTER_ID, _UNTIL_ID = (
    bindparam(name, type_=BigInteger) for name in ("space_id", "after_id", "until_id")
)
_TEMPLATES_IN_RANGE = _TEMPLATES.where(
    templates.c.space_id == _SPACE_ID, templates.c.id > _AFTER_ID, templates.c.id <= _UNTIL_ID
).limit(bindparam("limit"))
# Adding zero makes the planner use the index on photo_id instead of the one on space_id.
_TEMPLATES_BY_PHOTO = _TEMPLATES.where(
    templates.c.photo_id.in_(bindparam("photo_ids", expanding=True)),
    templates.c.space_id + 0 == _SPACE_ID,
)
_CROPS_BY_TEMPLATE = (
    select(templates.c.id, templates.c.photo_id, vault.c.data)
    .join(vault, vault.c.id == templates.c.photo_id)
    .where(templates.c.id.in_(bindparam("ids", expanding=True)))
)
_REMOVALS_IN_RANGE = select(removals.c.template_id).where(
    removals.c.space_id == _SPACE_ID, removals.c.id > _AFTER_ID, removals.c.id <= _UNTIL_ID
)


@dataclass(frozen=True)
class NewPhotos:
    """Photos to insert, as parallel sequences with one item per photo."""

    kind: str
    subject_ids: Sequence[int]
    digests: Sequence[bytes]
    vectors: Mapping[int, Floats]  # by space id
    crops: Sequence[bytes] = ()  # empty for imported templates
    expires_at: float | None = None


@dataclass(frozen=True)
class StoredTemplates:
    """Templates as parallel arrays, ordered by id."""

    ids: Ids
    subject_ids: Ids
    vectors: Floats


class TemplateRepository:
    def __init__(self, vault: Vault) -> None:
        self._vault = vault

    def add_photos(
        self, connection: Connection, gallery: GalleryRecord, new_photos: NewPhotos
    ) -> range:
        """Insert `new_photos` with their crops and templates, and return the photo ids."""
        photo_ids = galleries.allocate_ids(connection, gallery, len(new_photos.digests))
        owners = list(zip(new_photos.subject_ids, photo_ids, strict=True))
        digests = map(self._vault.encrypt_digest, photo_ids, new_photos.digests, strict=True)
        kind, imported, expires_at = new_photos.kind, not new_photos.crops, new_photos.expires_at
        rows = [
            (photo_id, subject_id, kind, digest, imported, expires_at, NO_DEFECT, None)
            for (subject_id, photo_id), digest in zip(owners, digests, strict=True)
        ]
        insert_rows(connection, photos, rows)
        self._vault.insert_values(connection, list(zip(photo_ids, new_photos.crops, strict=False)))
        for space_id, vectors in new_photos.vectors.items():
            self.add_templates(connection, gallery, space_id, owners, vectors)
        galleries.lower_next_expiry(connection, gallery, expires_at)
        return photo_ids

    def add_templates(
        self,
        connection: Connection,
        gallery: GalleryRecord,
        space_id: int,
        owners: Sequence[tuple[int, int]],
        vectors: Floats,
    ) -> None:
        """Insert one row of `vectors` as the template of each `(subject_id, photo_id)` owner."""
        template_ids = galleries.allocate_ids(connection, gallery, len(owners))
        rows = [
            (template_id, space_id, *owner)
            for template_id, owner in zip(template_ids, owners, strict=True)
        ]
        insert_rows(connection, templates, rows)
        blobs = (vector.tobytes() for vector in vectors.astype(TEMPLATE_DTYPE))
        self._vault.insert_values(connection, list(zip(template_ids, blobs, strict=True)))

    def _select_templates(
        self, executor: QueryExecutor, query: Select[Any], **parameters: Any
    ) -> StoredTemplates:
        rows = list(executor.execute(query, parameters))
        ids, subject_ids, blobs = zip(*rows, strict=True) if rows else ((), (), ())
        buffer = bytearray().join(map(self._vault.decrypt_value, ids, blobs, strict=True))
        vectors = np.frombuffer(buffer, TEMPLATE_DTYPE)
        shape = len(ids), len(vectors) // max(1, len(ids))
        return StoredTemplates(
            np.array(ids, np.int64), np.array(subject_ids, np.int64), vectors.reshape(shape)
        )

    def list_templates(
        self, executor: QueryExecutor, space: SpaceRecord, after_id: int, until_id: int, limit: int
    ) -> StoredTemplates:
        """Return up to `limit` templates of `space` with `after_id < id <= until_id`."""
        id_range = {"after_id": after_id, "until_id": until_id}
        return self._select_templates(
            executor, _TEMPLATES_IN_RANGE, space_id=space.id, limit=limit, **id_range
        )

    def get_photo_templates(
        self, executor: QueryExecutor, space: SpaceRecord, photo_ids: list[int]
    ) -> StoredTemplates:
        return self._select_templates(
            executor, _TEMPLATES_BY_PHOTO, space_id=space.id, photo_ids=photo_ids
        )

    def get_vectors_by_photo(
        self, connection: Connection, space: SpaceRecord, photo_ids: list[int]
    ) -> tuple[list[int], Floats]:
        """Return those of `photo_ids` that have a template in `space`, and the templates."""
        parameters = {"space_id": space.id, "photo_ids": photo_ids}
        query = _TEMPLATES_BY_PHOTO.with_only_columns(templates.c.photo_id)
        vectors = self.get_photo_templates(connection, space, photo_ids).vectors
        return list(connection.scalars(query, parameters)), vectors

    def get_crops(self, executor: QueryExecutor, template_ids: list[int]) -> list[bytes | None]:
        """Return each template's crop, or None if the template was imported or has been erased."""
        rows = executor.execute(_CROPS_BY_TEMPLATE, {"ids": template_ids})
        crops = {
            template_id: self._vault.decrypt_value(photo_id, data)
            for template_id, photo_id, data in rows
        }
        return [crops.get(template_id) for template_id in template_ids]


def list_removed_template_ids(
    executor: QueryExecutor, space: SpaceRecord, after_id: int, until_id: int
) -> Ids:
    """Return the template ids of the removals from `space` with `after_id < id <= until_id`."""
    parameters = {"space_id": space.id, "after_id": after_id, "until_id": until_id}
    return np.array([row[0] for row in executor.execute(_REMOVALS_IN_RANGE, parameters)], np.int64)


def list_photos_without_template(
    connection: Connection, space: SpaceRecord, *, imported: bool, after_id: int, limit: int | None
) -> list[tuple[int, int]]:
    """Return `(subject_id, photo_id)` for photos above `after_id` with no template in `space`."""
    has_template = exists().where(
        templates.c.photo_id == photos.c.id, templates.c.space_id + 0 == space.id
    )
    query = (
        select(photos.c.subject_id, photos.c.id)
        .join(subjects, subjects.c.id == photos.c.subject_id)
        .where(subjects.c.gallery_id + 0 == space.gallery_id, photos.c.kind == space.kind)
        .where(photos.c.id > after_id, photos.c.imported == imported, ~has_template)
        .order_by(photos.c.id)
        .limit(limit)
    )
    return [(row[0], row[1]) for row in connection.execute(query)]
