"""Database format 1. A released migration never changes, so it is plain SQL."""

from alembic import op

revision = "1"
down_revision = None

_CREATE_TABLES = """
CREATE TABLE counters (name TEXT NOT NULL PRIMARY KEY, value {int});
CREATE TABLE facts (name TEXT NOT NULL PRIMARY KEY, value {bytes});
CREATE TABLE vault (id {key}, data {bytes});
CREATE TABLE galleries (
    id {key}, name {text}, pseudonym {text}, default_fpir {real} NOT NULL,
    body_lifetime {real} NOT NULL, expires_at {real}, next_expiry {real}, revision {int});
CREATE UNIQUE INDEX galleries_by_name ON galleries (name);
CREATE TABLE spaces (
    id {key}, gallery_id {int}, name {text}, kind {text}, ready {flag}, filled_to {int});
CREATE UNIQUE INDEX spaces_by_name ON spaces (gallery_id, name);
CREATE TABLE subjects (
    id {key}, gallery_id {int}, digest {bytes}, pseudonym {text}, record_id {int},
    expires_at {real});
CREATE UNIQUE INDEX subjects_by_name ON subjects (digest);
CREATE INDEX subjects_by_gallery ON subjects (gallery_id, id);
CREATE INDEX subjects_by_expiry ON subjects (expires_at) WHERE expires_at IS NOT NULL;
CREATE TABLE photos (
    id {key}, subject_id {int}, kind {text}, digest {bytes}, imported {flag}, expires_at {real});
CREATE INDEX photos_by_subject ON photos (subject_id);
CREATE INDEX photos_by_expiry ON photos (expires_at) WHERE expires_at IS NOT NULL;
CREATE TABLE templates (id {key}, space_id {int}, subject_id {int}, photo_id {int});
CREATE INDEX templates_by_space ON templates (space_id, id);
CREATE INDEX templates_by_photo ON templates (photo_id);
CREATE TABLE removals (id {key}, space_id {int}, template_id {int});
CREATE TABLE api_keys (
    handle TEXT NOT NULL PRIMARY KEY, name {text}, hash {bytes}, roles {text}, galleries {text},
    rate_limit {real} NOT NULL, revoked {flag});
CREATE UNIQUE INDEX api_keys_by_name ON api_keys (name);
CREATE TABLE audit (
    sequence {key}, time {real} NOT NULL, key {text}, action {text}, gallery {text},
    purpose {text}, outcome {text}, pseudonyms {text}, request_id {text}, hash {text});
INSERT INTO counters VALUES ('id', 0), ('audit', 0), ('erased_bytes', 0)
"""
_APPEND_ONLY_TRIGGERS = {
    "sqlite": [
        f"CREATE TRIGGER audit_refuses_{change} BEFORE {change} ON audit "
        "BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END"
        for change in ("update", "delete")
    ],
    "postgresql": [
        "CREATE FUNCTION audit_refuses() RETURNS trigger LANGUAGE plpgsql AS "
        "$$ BEGIN RAISE 'the audit log is append-only'; END $$",
        "CREATE TRIGGER audit_refuses BEFORE UPDATE OR DELETE OR TRUNCATE ON audit "
        "EXECUTE FUNCTION audit_refuses()",
    ],
}


def upgrade() -> None:
    dialect = op.get_bind().dialect.name
    key, blob, real = (
        ("INTEGER", "BLOB", "DOUBLE")
        if dialect == "sqlite"
        else ("BIGINT", "BYTEA", "DOUBLE PRECISION")
    )
    tables = _CREATE_TABLES.format(
        key=f"{key} NOT NULL PRIMARY KEY",
        bytes=f"{blob} NOT NULL",
        real=real,
        int="BIGINT NOT NULL",
        text="TEXT NOT NULL",
        flag="BOOLEAN NOT NULL",
    )
    for statement in (*tables.split(";"), *_APPEND_ONLY_TRIGGERS[dialect]):
        op.execute(statement)
