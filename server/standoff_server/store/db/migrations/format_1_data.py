"""Data migrations from format 1 that cannot run inside a schema migration.

They need the encryption key, the models, the audit database or the data directory. Each is
idempotent and detects its pending work from the data, because a database can have the format 2
schema and still hold format 1 data: after an interrupted upgrade, or the restore of an old backup.

Format 1 audit entries are never migrated, because that would change their hashes.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import bindparam, func, select, text, update

from standoff_server.store.db import metadata
from standoff_server.store.db.database import Database
from standoff_server.store.db.lookups import QueryExecutor
from standoff_server.store.db.schema import (
    UNCHECKED_PREDICATE,
    audit,
    galleries,
    photos,
    spaces,
    subjects,
)
from standoff_server.store.db.vault import SHA256_BYTES, Vault

_DIGEST_BATCH_SIZE = 10_000
_SPACE_NAMES = select(spaces.c.id, spaces.c.gallery_id, spaces.c.name)
_UNCHECKED_PHOTOS = (
    select(photos.c.id, photos.c.kind, photos.c.subject_id, galleries.c.name)
    .outerjoin(subjects, subjects.c.id == photos.c.subject_id)
    .outerjoin(galleries, galleries.c.id == subjects.c.gallery_id)
    .where(text(UNCHECKED_PREDICATE))
    .order_by(photos.c.id)
    .limit(bindparam("limit"))
)
_UNCHECKED_PHOTO_COUNT = select(func.count()).where(
    text(UNCHECKED_PREDICATE),
    subjects.c.id == photos.c.subject_id,
    subjects.c.gallery_id + 0 == bindparam("gallery_id"),
)


class UncheckedPhoto(NamedTuple):
    """A photo without a quality flag. Format 1 did not check photos at enrollment."""

    id: int
    kind: str
    subject_id: int
    gallery_name: str


def remove_temporary_copies(data_directory: Path) -> None:
    """Delete the database copies that a killed format 1 backup or restore left behind."""
    for name in ("copy", "draft"):
        for temporary_path in list(data_directory.glob(f"tmp{'?' * 8}/{name}")):
            shutil.rmtree(temporary_path.parent)


def encrypt_photo_digests(database: Database, vault: Vault) -> None:
    """Encrypt the photo digests that format 1 stored as plaintext in an encrypted database.

    If it is interrupted, the next call resumes it.
    """
    if not vault.encrypted or metadata.get_value(database.lookups, metadata.DIGESTS_ENCRYPTED):
        return
    plaintext_digests = (
        select(photos.c.id, photos.c.digest)
        .where(func.length(photos.c.digest) == SHA256_BYTES)
        .order_by(photos.c.id)
        .limit(_DIGEST_BATCH_SIZE)
    )
    after_id = 0
    while True:
        with database.begin_write() as connection:
            rows = connection.execute(plaintext_digests.where(photos.c.id > after_id)).all()
            if not rows:
                break
            connection.execute(
                update(photos).where(photos.c.id == bindparam("photo_id")),
                [
                    {"photo_id": photo_id, "digest": vault.encrypt_digest(photo_id, digest)}
                    for photo_id, digest in rows
                ],
            )
        after_id = rows[-1].id
    database.vacuum_table(photos)
    with database.begin_write() as connection:
        metadata.set_value(connection, metadata.DIGESTS_ENCRYPTED, b"yes")


def get_last_audit_time(audit_database: Database) -> float:
    """Return the time of the newest audit entry, or 0 if there is none.

    It substitutes for the `held_time` counter, which format 1 did not record.
    """
    query = select(audit.c.time).order_by(audit.c.sequence.desc()).limit(1)
    with audit_database.begin_read() as connection:
        return connection.scalar(query) or 0


def rename_template_spaces(database: Database, new_names: Mapping[str, str]) -> None:
    """Rename template spaces by `new_names`, unless the gallery already has the new name.

    Format 1 named the space of a custom encoder by its weights, without its preprocessing.
    """

    def find_renames(executor: QueryExecutor) -> dict[int, str]:
        rows = list(executor.execute(_SPACE_NAMES, {}))
        existing_names = {(gallery_id, name) for _, gallery_id, name in rows}
        return {
            space_id: new_names[name]
            for space_id, gallery_id, name in rows
            if name in new_names and (gallery_id, new_names[name]) not in existing_names
        }

    if new_names and find_renames(database.lookups):
        with database.begin_write() as connection:
            for space_id, name in find_renames(connection).items():
                connection.execute(update(spaces).where(spaces.c.id == space_id).values(name=name))


def list_unchecked_photos(executor: QueryExecutor, limit: int) -> list[UncheckedPhoto]:
    """Return up to `limit` photos, from any gallery, that still need a quality check."""
    return [UncheckedPhoto(*row) for row in executor.execute(_UNCHECKED_PHOTOS, {"limit": limit})]


def count_unchecked_photos(executor: QueryExecutor, gallery_id: int) -> int:
    ((photo_count,),) = executor.execute(_UNCHECKED_PHOTO_COUNT, {"gallery_id": gallery_id})
    return int(photo_count)
