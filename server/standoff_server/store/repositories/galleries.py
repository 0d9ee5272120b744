"""Galleries and their template spaces."""

import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Select,
    Table,
    bindparam,
    case,
    func,
    insert,
    select,
    update,
)

from standoff_models.matching.searches import DEFAULT_FPIR
from standoff_server.errors import ResourceExistsError, ResourceNotFoundError, SpaceMismatchError
from standoff_server.store.clock import JUMP_CONFIRMATION_SECONDS
from standoff_server.store.db.bulk import insert_rows
from standoff_server.store.db.counters import advance_counter
from standoff_server.store.db.lookups import QueryExecutor
from standoff_server.store.db.schema import galleries, history, photos, spaces, subjects, templates

_GALLERIES_WITH_SPACES = (
    select(galleries, spaces)
    .outerjoin(spaces, spaces.c.gallery_id == galleries.c.id)
    .order_by(galleries.c.name, spaces.c.id)
)
_GALLERY_BY_NAME = _GALLERIES_WITH_SPACES.where(galleries.c.name == bindparam("name"))
_GALLERY_COLUMN_COUNT = len(galleries.c)
_UPDATE_GALLERY = update(galleries).where(galleries.c.id == bindparam("gallery_id"))
_REVISION_IN_HISTORY = select(history.c.revision).where(
    history.c.revision == bindparam("revision"), history.c.stamp == bindparam("stamp")
)
_FIRST_PHOTO_OF_KIND = (
    select(photos.c.id)
    .join(subjects, subjects.c.id == photos.c.subject_id)
    .where(subjects.c.gallery_id == bindparam("gallery_id"), photos.c.kind == bindparam("kind"))
    .limit(1)
)


@dataclass(frozen=True)
class SpaceRecord:
    """A row of the `spaces` table."""

    id: int
    gallery_id: int
    name: str
    kind: str
    ready: bool
    filled_to: int


@dataclass(frozen=True)
class GalleryRecord:
    """A row of the `galleries` table, with its template spaces by name."""

    id: int
    name: str
    pseudonym: str
    default_fpir: float
    body_lifetime: float
    expires_at: float | None
    next_expiry: float | None
    revision: int
    stamp: int
    review_seconds: float
    deleted_by: str | None
    sighting_seconds: float
    settings_revision: int
    spaces: dict[str, SpaceRecord]

    @property
    def retains_matches(self) -> bool:
        return bool(self.review_seconds or self.sighting_seconds)

    def has_expired(self, now: float) -> bool:
        return self.expires_at is not None and self.expires_at <= now

    def is_expiry_due(self, now: float) -> bool:
        """Return whether the gallery, or any of its subjects or photos, may have expired."""
        expiry_times = self.expires_at, self.next_expiry
        return any(expiry is not None and expiry <= now for expiry in expiry_times)

    def compute_photo_expiry(self, kind: str) -> float | None:
        """Return the expiry time for a photo of `kind` enrolled now, or None if it has none."""
        return time.time() + self.body_lifetime if kind == "body" and self.body_lifetime else None


def build_unexpired_filter(table: Table, now: float | None = None) -> ColumnElement[bool]:
    """Return a condition for the rows of `table` that are unexpired at `now`.

    If `now` is None, it is a parameter of the statement.
    """
    return func.coalesce(table.c.expires_at > (bindparam("now") if now is None else now), True)


def build_expiry_pending_error(description: str) -> ResourceExistsError:
    """Return the error for reusing the name of an expired record that is not yet erased."""
    return ResourceExistsError(
        f"{description} has expired, but is erased only after the server's clock has been stable "
        f"for {JUMP_CONFIRMATION_SECONDS / 60:g} minutes; wait, or delete it",
        "EXPIRY_PENDING",
    )


def _parse_gallery_rows(rows: Iterable[Sequence[Any]]) -> list[GalleryRecord]:
    """Group the rows of `_GALLERIES_WITH_SPACES` into one record per gallery."""
    records: dict[int, GalleryRecord] = {}
    for row in rows:
        gallery_values, space_values = row[:_GALLERY_COLUMN_COUNT], row[_GALLERY_COLUMN_COUNT:]
        record = GalleryRecord(*gallery_values, spaces={})  # type: ignore[misc]
        gallery = records.setdefault(record.id, record)
        if space_values[0] is not None:
            space = SpaceRecord(*space_values)
            gallery.spaces[space.name] = space
    return list(records.values())


def list_galleries(executor: QueryExecutor) -> list[GalleryRecord]:
    """Return the galleries that are neither expired nor deleted, ordered by name."""
    now = time.time()
    return [
        gallery
        for gallery in list_stored_galleries(executor)
        if not (gallery.deleted_by or gallery.has_expired(now))
    ]


def list_stored_galleries(executor: QueryExecutor) -> list[GalleryRecord]:
    """Return all galleries, including expired and deleted ones that are not yet purged."""
    return _parse_gallery_rows(executor.execute(_GALLERIES_WITH_SPACES, {}))


def find_gallery(executor: QueryExecutor, name: str) -> GalleryRecord | None:
    """Return the gallery called `name`, even if it has expired, or None."""
    records = _parse_gallery_rows(executor.execute(_GALLERY_BY_NAME, {"name": name}))
    return records[0] if records else None


def get_gallery(
    executor: QueryExecutor, name: str, *, include_expired: bool = False
) -> GalleryRecord:
    """Return the gallery called `name`, or raise `ResourceNotFoundError`."""
    gallery = find_gallery(executor, name)
    if (
        gallery
        and not gallery.deleted_by
        and (include_expired or not gallery.has_expired(time.time()))
    ):
        return gallery
    raise ResourceNotFoundError(f"there is no gallery {name!r}", "GALLERY_NOT_FOUND")


def has_revision(executor: QueryExecutor, revision: int, stamp: int) -> bool:
    """Return whether this database's history has the revision. A rollback can remove it."""
    parameters = {"revision": revision, "stamp": stamp}
    return bool(list(executor.execute(_REVISION_IN_HISTORY, parameters)))


def _record_revision(connection: Connection, gallery_id: int, revision: int) -> dict[str, int]:
    """Add `revision` to the history with a random stamp, and return the gallery's new columns."""
    stamp = secrets.randbits(63)
    insert_rows(connection, history, [(revision, gallery_id, stamp)])
    return {"revision": revision, "stamp": stamp}


def create_gallery(connection: Connection, name: str) -> GalleryRecord:
    if existing_gallery := find_gallery(connection, name):
        if existing_gallery.has_expired(time.time()):
            raise build_expiry_pending_error(f"gallery {name!r}")
        raise ResourceExistsError(f"gallery {name!r} already exists")
    (gallery_id,) = advance_counter(connection, "id", 1)
    row = {"id": gallery_id, "name": name, "pseudonym": secrets.token_hex(8)}
    defaults = {"default_fpir": DEFAULT_FPIR, "settings_revision": gallery_id}
    defaults |= dict.fromkeys(("body_lifetime", "review_seconds", "sighting_seconds"), 0)
    revision = _record_revision(connection, gallery_id, gallery_id)
    connection.execute(insert(galleries), row | defaults | revision)
    return get_gallery(connection, name)


def update_gallery(
    connection: Connection, gallery: GalleryRecord, values: Mapping[str, Any]
) -> None:
    if values:
        connection.execute(_UPDATE_GALLERY, {"gallery_id": gallery.id, **values})


def update_settings(
    connection: Connection, gallery: GalleryRecord, settings: Mapping[str, float | None]
) -> None:
    """Set the columns in `settings`, and give the gallery a new `settings_revision`."""
    (revision,) = advance_counter(connection, "id", 1)
    update_gallery(connection, gallery, {**settings, "settings_revision": revision})


def allocate_ids(connection: Connection, gallery: GalleryRecord, count: int) -> range:
    """Allocate `count` ids and advance the gallery's revision, so that its indexes update."""
    ids = advance_counter(connection, "id", count)
    if ids:
        update_gallery(connection, gallery, _record_revision(connection, gallery.id, ids[-1]))
    return ids


def lower_next_expiry(
    connection: Connection, gallery: GalleryRecord, expires_at: float | None
) -> None:
    """Set the gallery's `next_expiry` to `expires_at` if that is earlier."""
    if expires_at is not None:
        next_expiry = galleries.c.next_expiry
        earliest = case((next_expiry < expires_at, next_expiry), else_=expires_at)
        connection.execute(
            update(galleries).where(galleries.c.id == gallery.id).values(next_expiry=earliest)
        )


def create_space(
    connection: Connection, gallery: GalleryRecord, name: str, kind: str, ready: bool
) -> SpaceRecord:
    """Insert a template space and add it to `gallery.spaces`."""
    space = SpaceRecord(advance_counter(connection, "id", 1)[0], gallery.id, name, kind, ready, 0)
    connection.execute(insert(spaces).values(**vars(space)))
    gallery.spaces[name] = space
    return space


def has_photos(executor: QueryExecutor, gallery: GalleryRecord, kind: str) -> bool:
    """Return whether `gallery` has any photo of `kind`."""
    if not any(space.kind == kind for space in gallery.spaces.values()):
        return False
    parameters = {"gallery_id": gallery.id, "kind": kind}
    return bool(list(executor.execute(_FIRST_PHOTO_OF_KIND, parameters)))


def get_usable_space(
    executor: QueryExecutor, gallery: GalleryRecord, name: str, kind: str
) -> SpaceRecord | None:
    """Return the space called `name` if it is ready, or None if `gallery` has no photo of `kind`.

    Otherwise its templates are from another encoder: raise `SpaceMismatchError`.
    """
    space = gallery.spaces.get(name)
    if space and space.ready:
        return space
    if not has_photos(executor, gallery, kind):
        return None
    stored_names = ", ".join(
        stored.name for stored in gallery.spaces.values() if stored.kind == kind and stored.ready
    )
    raise SpaceMismatchError(
        f"gallery {gallery.name!r} is in template space {stored_names}, but this server's is "
        f"{name}; serve it with its own model, or run standoff reindex"
    )


def ensure_writable_spaces(
    connection: Connection, gallery: GalleryRecord, kind: str, names: Sequence[str]
) -> list[SpaceRecord]:
    """Return the existing spaces among `names`, creating them if there is no photo of `kind`.

    `names[0]` must be usable. The others may be missing until a reindex.
    """
    get_usable_space(connection, gallery, names[0], kind)
    missing_names = [name for name in names if name not in gallery.spaces]
    if missing_names and not has_photos(connection, gallery, kind):
        for name in missing_names:
            create_space(connection, gallery, name, kind, ready=True)
    return [gallery.spaces[name] for name in names if name in gallery.spaces]


def set_backfill_progress(
    connection: Connection, space: SpaceRecord, filled_to: int, ready: bool
) -> None:
    """Record that `space` has a template for every crop up to the photo id `filled_to`."""
    connection.execute(
        update(spaces).where(spaces.c.id == space.id).values(filled_to=filled_to, ready=ready)
    )


def count_subjects_and_templates(
    connection: Connection, gallery: GalleryRecord
) -> tuple[int, dict[str, int]]:
    """Return the number of unexpired subjects, and of their templates by space name."""
    now = time.time()
    subject_query = select(func.count()).where(subjects.c.gallery_id == gallery.id)
    template_query = select(func.count())
    if gallery.is_expiry_due(now):  # These filters make counting several times slower.
        subject_query = subject_query.where(build_unexpired_filter(subjects))
        template_query = template_query.where(
            subjects.c.id == templates.c.subject_id,
            build_unexpired_filter(subjects),
            photos.c.id == templates.c.photo_id,
            build_unexpired_filter(photos),
        )

    def count_rows(query: Select[int]) -> int:
        return connection.scalar(query, {"now": now}) or 0

    return count_rows(subject_query), {
        name: count_rows(template_query.where(templates.c.space_id == space.id))
        for name, space in gallery.spaces.items()
    }
