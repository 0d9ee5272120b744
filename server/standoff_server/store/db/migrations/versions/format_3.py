"""Database format 3: sightings, reusable slots, camera states, merged subjects, audit details."""

import json

from alembic import op
from sqlalchemy import text

revision = "3"
down_revision = "2"

_SCHEMA_CHANGES = """
ALTER TABLE galleries ADD COLUMN sighting_seconds {real} NOT NULL DEFAULT 0;
ALTER TABLE galleries ADD COLUMN settings_revision {int} DEFAULT 0;
UPDATE galleries SET settings_revision = id;
ALTER TABLE photos ADD COLUMN matched_photo_id BIGINT;
UPDATE photos SET flaw = NULL WHERE NOT imported;
CREATE TABLE aliases (pseudonym TEXT NOT NULL PRIMARY KEY, subject_id {int});
CREATE INDEX aliases_by_subject ON aliases (subject_id);
CREATE TABLE slots (id {key}, data {bytes} NOT NULL);
CREATE TABLE free_slots (id {key}, size {int});
CREATE INDEX free_slots_by_size ON free_slots (size);
DROP INDEX reviews_by_gallery;
DROP INDEX reviews_by_state;
DROP INDEX reviews_by_subject;
DROP INDEX reviews_by_record;
DROP INDEX reviews_by_expiry;
ALTER TABLE reviews ADD COLUMN picture_id BIGINT;
ALTER TABLE reviews ADD COLUMN recording BOOLEAN NOT NULL DEFAULT FALSE;
ALTER TABLE reviews ADD COLUMN sort_key {int} DEFAULT 0;
ALTER TABLE reviews ADD COLUMN sighting_expires_at {real} NOT NULL DEFAULT 0;
UPDATE reviews SET picture_id = id WHERE state <> 'rejected';
CREATE INDEX reviews_by_subject ON reviews (subject_id, sort_key);
CREATE INDEX reviews_by_gallery ON reviews (gallery_id, id) WHERE expires_at > 0;
CREATE INDEX reviews_by_state ON reviews (gallery_id, state, camera, time) WHERE expires_at > 0;
CREATE INDEX reviews_by_expiry ON reviews (expires_at) WHERE expires_at > 0;
CREATE INDEX sightings_by_gallery ON reviews (gallery_id, id) WHERE sighting_expires_at > 0;
CREATE INDEX sightings_by_start ON reviews (gallery_id, sort_key) WHERE sighting_expires_at > 0;
CREATE INDEX sightings_by_camera ON reviews (camera, sort_key) WHERE sighting_expires_at > 0;
CREATE INDEX sightings_by_expiry ON reviews (sighting_expires_at) WHERE sighting_expires_at > 0;
CREATE TABLE cameras (
    gallery_id {int}, name {text}, state {text}, detail {text}, reported_at {real} NOT NULL,
    last_frame_at {real}, PRIMARY KEY (gallery_id, name));
ALTER TABLE api_keys ADD COLUMN deleted_galleries {text} DEFAULT '[]';
ALTER TABLE audit ADD COLUMN detail TEXT
"""
_IS_REVIEW_VALUE = (
    "id IN (SELECT record_id FROM reviews UNION "
    "SELECT picture_id FROM reviews WHERE picture_id IS NOT NULL)"
)


def _move_reviews_to_slots(dialect: str, blob: str) -> None:
    """Move the reviews' vault rows to slots with the same ids, so their ciphertext stays valid."""
    copy_values = (
        f"INSERT INTO slots SELECT id, CAST(data || :terminator AS {blob}) FROM vault "
        f"WHERE {_IS_REVIEW_VALUE} ORDER BY id"
    )
    op.get_bind().execute(text(copy_values), {"terminator": b"\x01"})
    if dialect == "sqlite":
        op.execute(
            "UPDATE counters SET value = value + "
            "(SELECT coalesce(sum(length(data)), 0) FROM slots) WHERE name = 'erased_bytes'"
        )
        op.execute(f"UPDATE vault SET data = zeroblob(length(data)) WHERE {_IS_REVIEW_VALUE}")
    else:
        op.execute(f"DELETE FROM vault WHERE {_IS_REVIEW_VALUE}")


def _end_access_to_missing_galleries() -> None:
    """Treat a key's galleries that do not exist as deleted, which format 2 did not record."""
    connection = op.get_bind()
    existing_names = set(connection.scalars(text("SELECT name FROM galleries")))
    statement = text("UPDATE api_keys SET deleted_galleries = :names WHERE handle = :handle")
    for handle, names in connection.execute(text("SELECT handle, galleries FROM api_keys")).all():
        missing_names = [name for name in json.loads(names) if name not in existing_names]
        connection.execute(statement, {"handle": handle, "names": json.dumps(missing_names)})


def upgrade() -> None:
    dialect = op.get_bind().dialect.name
    key, blob, real = (
        ("INTEGER", "BLOB", "DOUBLE")
        if dialect == "sqlite"
        else ("BIGINT", "BYTEA", "DOUBLE PRECISION")
    )
    changes = _SCHEMA_CHANGES.format(
        key=f"{key} NOT NULL PRIMARY KEY",
        bytes=blob,
        real=real,
        int="BIGINT NOT NULL",
        text="TEXT NOT NULL",
    )
    for statement in changes.split(";"):
        op.execute(statement)
    _move_reviews_to_slots(dialect, blob)
    _end_access_to_missing_galleries()
