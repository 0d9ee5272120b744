"""Database format 2. It only adds to format 1, whose audit entries keep their hashes.

The steps that need the encryption key or the models are in `format_1_data`.
"""

import secrets

from alembic import op
from sqlalchemy import text

revision = "2"
down_revision = "1"

_SCHEMA_CHANGES = """
ALTER TABLE galleries ADD COLUMN stamp {int} DEFAULT 0;
ALTER TABLE galleries ADD COLUMN review_seconds {real} DEFAULT 0;
ALTER TABLE galleries ADD COLUMN deleted_by TEXT;
CREATE TABLE history (revision {key}, gallery_id {int}, stamp {int});
CREATE INDEX history_by_gallery ON history (gallery_id);
ALTER TABLE photos ADD COLUMN flaw TEXT;
CREATE INDEX photos_unchecked ON photos (id) WHERE flaw IS NULL AND NOT imported;
CREATE INDEX photos_flagged ON photos (id) WHERE flaw <> '';
CREATE TABLE reviews (
    id {key}, gallery_id {int}, subject_id {int}, record_id {int}, camera {bytes}, state {text},
    time {real}, expires_at {real});
CREATE INDEX reviews_by_gallery ON reviews (gallery_id, id);
CREATE INDEX reviews_by_state ON reviews (gallery_id, state, camera, time);
CREATE INDEX reviews_by_subject ON reviews (subject_id);
CREATE INDEX reviews_by_record ON reviews (record_id);
CREATE INDEX reviews_by_expiry ON reviews (expires_at);
CREATE TABLE outbox (id {key}, change {text}, entry {text}, erasures {text});
CREATE TABLE receipts (digest {bytes} PRIMARY KEY, time {real}, result {int});
CREATE INDEX receipts_by_time ON receipts (time);
ALTER TABLE audit ADD COLUMN camera TEXT;
ALTER TABLE audit ADD COLUMN calls BIGINT;
ALTER TABLE audit ADD COLUMN change TEXT;
CREATE INDEX audit_by_change ON audit (change) WHERE change IS NOT NULL;
CREATE TABLE audit_archives (sequence {key}, hash {text});
CREATE TABLE audit_runs (last {key}, first {int}, earliest {real}, latest {real});
CREATE TABLE audit_terms (term {text}, run {int}, data {bytes}, PRIMARY KEY (term, run));
INSERT INTO counters VALUES ('audit_index', 0), ('held_time', 0)
"""
_UNARCHIVED = "OLD.sequence > (SELECT coalesce(max(sequence), 0) FROM audit_archives)"
_ARCHIVE_AWARE_TRIGGERS = {
    "sqlite": [
        "DROP TRIGGER IF EXISTS audit_refuses_delete",
        f"CREATE TRIGGER audit_refuses_delete BEFORE DELETE ON audit WHEN {_UNARCHIVED} "
        "BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END",
    ],
    "postgresql": [
        "DROP TRIGGER IF EXISTS audit_refuses ON audit",
        "CREATE TRIGGER audit_refuses_update BEFORE UPDATE OR TRUNCATE ON audit "
        "EXECUTE FUNCTION audit_refuses()",
        "CREATE FUNCTION audit_refuses_delete() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN "
        f"IF {_UNARCHIVED} THEN RAISE 'the audit log is append-only'; END IF; RETURN OLD; END $$",
        "CREATE TRIGGER audit_refuses_delete BEFORE DELETE ON audit FOR EACH ROW "
        "EXECUTE FUNCTION audit_refuses_delete()",
    ],
}


def _initialize_gallery_history() -> None:
    """Give each gallery a new revision and stamp: in format 1, two could share a revision."""
    connection = op.get_bind()
    for (gallery_id,) in connection.execute(text("SELECT id FROM galleries")).all():
        next_id = text("UPDATE counters SET value = value + 1 WHERE name = 'id' RETURNING value")
        row = {
            "id": gallery_id,
            "revision": connection.scalar(next_id),
            "stamp": secrets.randbits(63),
        }
        for statement in (
            "UPDATE galleries SET revision = :revision, stamp = :stamp WHERE id = :id",
            "INSERT INTO history VALUES (:revision, :id, :stamp)",
        ):
            connection.execute(text(statement), row)


def upgrade() -> None:
    dialect = op.get_bind().dialect.name
    key, blob, real = (
        ("INTEGER", "BLOB", "DOUBLE")
        if dialect == "sqlite"
        else ("BIGINT", "BYTEA", "DOUBLE PRECISION")
    )
    changes = _SCHEMA_CHANGES.format(
        key=f"{key} NOT NULL PRIMARY KEY",
        bytes=f"{blob} NOT NULL",
        real=f"{real} NOT NULL",
        int="BIGINT NOT NULL",
        text="TEXT NOT NULL",
    )
    for statement in (*changes.split(";"), *_ARCHIVE_AWARE_TRIGGERS[dialect]):
        op.execute(statement)
    _initialize_gallery_history()
