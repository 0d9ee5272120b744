"""Subjects: their names, metadata and photo lists.

Queries exclude expired rows immediately, although erasure follows later: see `store.clock`.
"""

import math
import secrets
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import BigInteger, Connection, Select, bindparam, select, text, update

from standoff_models.arrays import Floats
from standoff_server.errors import ResourceExistsError, ResourceNotFoundError
from standoff_server.store.db.bulk import insert_rows, split_into_chunks
from standoff_server.store.db.counters import advance_counter
from standoff_server.store.db.lookups import QueryExecutor
from standoff_server.store.db.schema import (
    FLAGGED_PREDICATE,
    aliases,
    photos,
    subjects,
    templates,
    vault,
)
from standoff_server.store.db.vault import TEMPLATE_DTYPE, Vault
from standoff_server.store.repositories.galleries import (
    GalleryRecord,
    build_expiry_pending_error,
    build_unexpired_filter,
    lower_next_expiry,
)

NO_EXPIRY = 0.0  # as `expires_at` in `update_subject`, clears the expiry
_MIN_QUANTIZED_COSINE = 0.999  # between a stored template and an index's quantized copy of it
_RECORD_BATCH_SIZE = 1024
_IDS_PARAMETER = bindparam("ids", type_=BigInteger, expanding=True)
_SUBJECTS = (
    select(
        subjects.c.id,
        subjects.c.pseudonym,
        subjects.c.expires_at,
        subjects.c.record_id,
        vault.c.data,
    )
    .join(vault, vault.c.id == subjects.c.record_id)
    .where(build_unexpired_filter(subjects))
)
_SUBJECT_BY_DIGEST = _SUBJECTS.where(subjects.c.digest == bindparam("digest"))
_SUBJECT_PAGE = (
    _SUBJECTS.where(
        subjects.c.gallery_id == bindparam("gallery_id"), subjects.c.id > bindparam("after_id")
    )
    .order_by(subjects.c.id)
    .limit(bindparam("limit"))
)
_SUBJECTS_BY_ID = _SUBJECTS.where(subjects.c.id.in_(_IDS_PARAMETER)).order_by(subjects.c.id)
_TEMPLATE_OWNERS = (
    _SUBJECTS.add_columns(templates.c.id, templates.c.photo_id)
    .join(templates, templates.c.subject_id == subjects.c.id)
    .join(photos, photos.c.id == templates.c.photo_id)
    .where(templates.c.id.in_(_IDS_PARAMETER), build_unexpired_filter(photos))
)
_vectors = vault.alias("vectors")
_TEMPLATE_OWNERS_AND_VECTORS = _TEMPLATE_OWNERS.add_columns(_vectors.c.data).join(
    _vectors, _vectors.c.id == templates.c.id
)
_FLAGGED_PHOTO_PAGE = (
    _SUBJECTS.add_columns(photos)
    .join(photos, photos.c.subject_id == subjects.c.id)
    .where(text(FLAGGED_PREDICATE), build_unexpired_filter(photos))
    .where(photos.c.id > bindparam("after_id"))
    .where(subjects.c.gallery_id + 0 == bindparam("gallery_id"))
    .order_by(photos.c.id)
    .limit(bindparam("limit"))
)
_IDS_BY_DIGEST = select(
    subjects.c.digest, subjects.c.id, subjects.c.pseudonym, subjects.c.expires_at
).where(subjects.c.digest.in_(bindparam("digests", expanding=True)))
_PHOTOS_BY_SUBJECT = select(photos).where(
    photos.c.subject_id.in_(_IDS_PARAMETER), build_unexpired_filter(photos)
)


@dataclass(frozen=True)
class PhotoRecord:
    id: int
    subject_id: int
    kind: str
    digest: bytes
    imported: bool
    expires_at: float | None
    quality_flag: str | None
    matched_photo_id: int | None


@dataclass(frozen=True)
class SubjectRecord:
    """A stored subject. `name` is the API's `subject_id`; `id` is the internal row id.

    `record_id` is the API's revision: it is replaced whenever the name, metadata or expiry changes.
    """

    id: int
    pseudonym: str
    expires_at: float | None
    record_id: int
    name: str
    metadata: str
    photos: list[PhotoRecord] = field(default_factory=list)


class SubjectIdentity(NamedTuple):
    name: str
    pseudonym: str


@dataclass(frozen=True)
class ImportedSubjects:
    """The subjects of a bulk import, both new and existing."""

    ids_by_name: dict[str, int]
    pseudonyms_by_id: dict[int, str]
    existing_ids: list[int]


def _encode_record(name: str, metadata: str) -> bytes:
    return f"{name}\n{metadata}".encode()  # A name contains no control characters.


def _select_by_ids(
    executor: QueryExecutor, query: Select[Any], ids: list[int], now: float
) -> Iterator[Any]:
    for chunk in split_into_chunks(ids):
        yield from executor.execute(query, {"ids": chunk, "now": now})


def list_aliases(connection: Connection, subject_ids: Sequence[int]) -> list[tuple[int, str]]:
    """Return `(subject_id, pseudonym)` for each subject that was merged into `subject_ids`."""
    query = select(aliases.c.subject_id, aliases.c.pseudonym)
    return [
        (row[0], row[1])
        for row in connection.execute(query.where(aliases.c.subject_id.in_(subject_ids)))
    ]


class SubjectRepository:
    def __init__(self, vault: Vault) -> None:
        self._vault = vault

    def _parse_subject_row(self, row: Sequence[Any]) -> SubjectRecord:
        subject_id, pseudonym, expires_at, record_id, data = row[:5]
        name, _, metadata = self._vault.decrypt_value(record_id, data).decode().partition("\n")
        return SubjectRecord(subject_id, pseudonym, expires_at, record_id, name, metadata)

    def _parse_photo_row(self, row: Sequence[Any]) -> PhotoRecord:
        photo_id, subject_id, kind, digest, imported, expires_at, flag, matched_photo_id = row
        digest = self._vault.decrypt_digest(photo_id, digest)
        return PhotoRecord(
            photo_id, subject_id, kind, digest, bool(imported), expires_at, flag, matched_photo_id
        )

    def list_photos(
        self, executor: QueryExecutor, subject_ids: list[int], now: float | None = None
    ) -> list[PhotoRecord]:
        """Return the photos of `subject_ids` that are unexpired at `now`, ordered by id."""
        rows = _select_by_ids(executor, _PHOTOS_BY_SUBJECT, subject_ids, now or time.time())
        return sorted(map(self._parse_photo_row, rows), key=lambda photo: photo.id)

    def _select_subjects(
        self, executor: QueryExecutor, query: Select[Any], now: float, **parameters: Any
    ) -> list[SubjectRecord]:
        rows = executor.execute(query, {"now": now, **parameters})
        subjects_by_id = {row[0]: self._parse_subject_row(row) for row in rows}
        for photo in self.list_photos(executor, list(subjects_by_id), now):
            subjects_by_id[photo.subject_id].photos.append(photo)
        return list(subjects_by_id.values())

    def find_subject(
        self,
        executor: QueryExecutor,
        gallery: GalleryRecord,
        name: str,
        *,
        include_expired: bool = False,
    ) -> SubjectRecord | None:
        """Return the subject called `name` with its photos, or None."""
        now = -math.inf if include_expired else time.time()
        digest = self._vault.hash_name(gallery.id, name)
        records = self._select_subjects(executor, _SUBJECT_BY_DIGEST, now, digest=digest)
        return records[0] if records else None

    def get_subject(
        self,
        executor: QueryExecutor,
        gallery: GalleryRecord,
        name: str,
        *,
        include_expired: bool = False,
    ) -> SubjectRecord:
        """Return the subject called `name` with its photos, or raise `ResourceNotFoundError`."""
        if subject := self.find_subject(executor, gallery, name, include_expired=include_expired):
            return subject
        raise ResourceNotFoundError(
            f"gallery {gallery.name!r} has no subject {name!r}", "SUBJECT_NOT_FOUND"
        )

    def list_subjects(
        self, executor: QueryExecutor, gallery: GalleryRecord, after_id: int, limit: int
    ) -> list[SubjectRecord]:
        """Return up to `limit` subjects with ids above `after_id`, ordered by id."""
        parameters = {"gallery_id": gallery.id, "after_id": after_id, "limit": limit}
        return self._select_subjects(executor, _SUBJECT_PAGE, time.time(), **parameters)

    def get_subjects_by_id(self, executor: QueryExecutor, ids: list[int]) -> list[SubjectRecord]:
        """Return the unexpired subjects among `ids`, which must fit in one page."""
        return self._select_subjects(executor, _SUBJECTS_BY_ID, time.time(), ids=ids) if ids else []

    def get_identities(
        self, executor: QueryExecutor, ids: Collection[int]
    ) -> dict[int, SubjectIdentity]:
        """Return the names and pseudonyms of the unexpired subjects among `ids`."""
        rows = _select_by_ids(executor, _SUBJECTS_BY_ID, list(ids), time.time())
        return {
            subject.id: SubjectIdentity(subject.name, subject.pseudonym)
            for subject in map(self._parse_subject_row, rows)
        }

    def list_flagged_photos(
        self, executor: QueryExecutor, gallery: GalleryRecord, after_id: int, limit: int
    ) -> list[tuple[SubjectRecord, PhotoRecord]]:
        """Return up to `limit` flagged photos with ids above `after_id`, with their subjects."""
        parameters = {"gallery_id": gallery.id, "after_id": after_id, "limit": limit}
        rows = executor.execute(_FLAGGED_PHOTO_PAGE, {"now": time.time(), **parameters})
        return [(self._parse_subject_row(row), self._parse_photo_row(row[5:])) for row in rows]

    def get_template_owners(
        self, executor: QueryExecutor, template_ids: list[int]
    ) -> dict[int, tuple[SubjectRecord, int]]:
        """Return `(subject, photo_id)` by template id, omitting erased and expired templates."""
        rows = _select_by_ids(executor, _TEMPLATE_OWNERS, template_ids, time.time())
        return {row[5]: (self._parse_subject_row(row), row[6]) for row in rows}

    def get_template_identities(
        self, connection: Connection, template_ids: list[int]
    ) -> dict[int, SubjectIdentity]:
        """Return each template's subject name and pseudonym.

        Subjects are read in batches, because all their metadata might not fit in memory.
        """
        identities = {}
        for chunk in split_into_chunks(template_ids, _RECORD_BATCH_SIZE):
            owners = self.get_template_owners(connection, list(chunk))
            for template_id, (owner, _) in owners.items():
                identities[template_id] = SubjectIdentity(owner.name, owner.pseudonym)
        return identities

    def get_verified_owners(
        self, executor: QueryExecutor, scored_vectors: Mapping[int, Floats]
    ) -> dict[int, tuple[SubjectRecord, int]]:
        """Return `get_template_owners` for the ids whose stored vector matches `scored_vectors`.

        This ensures that a stale or corrupt index cannot attribute a score to the wrong subject.
        """
        owners = {}
        template_ids = list(scored_vectors)
        for row in _select_by_ids(
            executor, _TEMPLATE_OWNERS_AND_VECTORS, template_ids, time.time()
        ):
            template_id, photo_id, data = row[5:]
            stored = np.frombuffer(self._vault.decrypt_value(template_id, data), TEMPLATE_DTYPE)
            scored = scored_vectors[template_id]
            if stored.shape == scored.shape and stored @ scored >= _MIN_QUANTIZED_COSINE:
                owners[template_id] = self._parse_subject_row(row), photo_id
        return owners

    def _insert_subjects(
        self,
        connection: Connection,
        gallery: GalleryRecord,
        names_by_digest: Mapping[bytes, str],
        metadata: str,
    ) -> list[tuple[Any, ...]]:
        """Insert a subject for each name, and return the new `subjects` rows."""
        ids = advance_counter(connection, "id", len(names_by_digest))
        random_hex = secrets.token_hex(8 * len(ids))
        pseudonyms = (random_hex[start : start + 16] for start in range(0, len(random_hex), 16))
        rows = [
            (subject_id, gallery.id, digest, pseudonym, subject_id, None)
            for subject_id, digest, pseudonym in zip(ids, names_by_digest, pseudonyms, strict=True)
        ]
        insert_rows(connection, subjects, rows)
        records = (_encode_record(name, metadata) for name in names_by_digest.values())
        self._vault.insert_values(connection, list(zip(ids, records, strict=True)))
        return rows

    def create_subject(
        self, connection: Connection, gallery: GalleryRecord, name: str, metadata: str
    ) -> SubjectRecord:
        """Create a subject. The caller must have checked that no unexpired one has `name`."""
        if self.find_subject(connection, gallery, name, include_expired=True):
            raise build_expiry_pending_error(f"subject {name!r}")
        names_by_digest = {self._vault.hash_name(gallery.id, name): name}
        ((subject_id, _, _, pseudonym, record_id, _),) = self._insert_subjects(
            connection, gallery, names_by_digest, metadata
        )
        return SubjectRecord(subject_id, pseudonym, None, record_id, name, metadata)

    def ensure_subjects(
        self, connection: Connection, gallery: GalleryRecord, names: Sequence[str]
    ) -> ImportedSubjects:
        """Look up the subjects called `names`, creating those that do not exist."""
        missing_names = {self._vault.hash_name(gallery.id, name): name for name in names}
        result, now = ImportedSubjects({}, {}, []), time.time()
        for chunk in split_into_chunks(sorted(missing_names)):
            for row in connection.execute(_IDS_BY_DIGEST, {"digests": chunk}):
                name = missing_names.pop(row.digest)
                if row.expires_at is not None and row.expires_at <= now:
                    raise build_expiry_pending_error(f"subject {name!r}")
                result.ids_by_name[name] = row.id
                result.pseudonyms_by_id[row.id] = row.pseudonym
                result.existing_ids.append(row.id)
        new_rows = self._insert_subjects(connection, gallery, missing_names, "")
        for subject_id, _, digest, pseudonym, _, _ in new_rows:
            result.ids_by_name[missing_names[digest]] = subject_id
            result.pseudonyms_by_id[subject_id] = pseudonym
        return result

    def update_subject(
        self,
        connection: Connection,
        gallery: GalleryRecord,
        subject: SubjectRecord,
        metadata: str,
        expires_at: float | None,
    ) -> bool:
        """Set `metadata` unless it is empty, and `expires_at` unless it is None.

        Return whether the previous record was erased.
        """
        is_new_expiry = expires_at is not None and (expires_at or None) != subject.expires_at
        if not is_new_expiry and metadata in ("", subject.metadata):
            return False
        self._replace_record(connection, subject, subject.name, metadata or subject.metadata)
        if is_new_expiry:
            statement = update(subjects).where(subjects.c.id == subject.id)
            connection.execute(statement.values(expires_at=expires_at or None))
            lower_next_expiry(connection, gallery, expires_at or None)
        return True

    def rename_subject(
        self, connection: Connection, gallery: GalleryRecord, subject: SubjectRecord, name: str
    ) -> None:
        """Change the subject's name, or raise `ResourceExistsError` if `name` is in use."""
        if self.find_subject(connection, gallery, name):
            raise ResourceExistsError(
                f"gallery {gallery.name!r} already has a subject {name!r}; "
                "if it is the same person, merge them"
            )
        if self.find_subject(connection, gallery, name, include_expired=True):
            raise build_expiry_pending_error(f"subject {name!r}")
        self._replace_record(connection, subject, name, subject.metadata)
        statement = update(subjects).where(subjects.c.id == subject.id)
        connection.execute(statement.values(digest=self._vault.hash_name(gallery.id, name)))

    def _replace_record(
        self, connection: Connection, subject: SubjectRecord, name: str, metadata: str
    ) -> None:
        (record_id,) = advance_counter(connection, "id", 1)
        self._vault.insert_values(connection, [(record_id, _encode_record(name, metadata))])
        self._vault.erase_values(connection, [subject.record_id])
        statement = update(subjects).where(subjects.c.id == subject.id)
        connection.execute(statement.values(record_id=record_id))
