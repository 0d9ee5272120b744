"""Data of database formats 1 and 2 opens intact. tests/released/make.py generated it."""

import hashlib
import json
import re
import sqlite3
import tarfile
from contextlib import closing

import numpy as np
import psycopg
import pytest

from standoff import UnauthenticatedError
from standoff_models.packs.registry import ModelRegistry
from standoff_models.pipeline import Pipeline
from standoff_server.errors import SetupError
from standoff_server.settings import Settings
from standoff_server.store.db.migrations import runner
from standoff_server.store.store import Store
from tests.support import (
    ENROLLED,
    MODELS_DIRECTORY,
    REPOSITORY_ROOT,
    assert_raises_reason,
    load_photo,
    make_body_image,
    make_unit_vectors,
    read_all_files,
    run_server,
    wait_until,
)


def extract_released_data(directory, format_version):
    with tarfile.open(
        REPOSITORY_ROOT / "tests" / "released" / f"format-{format_version}.tar.xz"
    ) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(scope="module", params=[1, 2])
def format_version(request):
    return request.param


@pytest.fixture
def released_directory(tmp_path, format_version):
    return extract_released_data(tmp_path / "released", format_version)


@pytest.fixture(scope="module")
def pack_pipeline(pipeline, tmp_path_factory, format_version):
    pack = extract_released_data(tmp_path_factory.mktemp("released"), format_version) / "pack"
    return Pipeline(ModelRegistry([pack], MODELS_DIRECTORY), pipeline.runtime)


def load_expected(released_directory, name):
    return json.loads((released_directory / f"{name}.json").read_text())


def describe_subjects(client):
    return {
        gallery.name: {
            subject.subject_id: {
                "pseudonym": subject.pseudonym,
                "metadata": subject.metadata,
                "photos": [
                    [photo.id, photo.modality, photo.digest, photo.imported]
                    for photo in subject.photos
                ],
            }
            for subject in client.list_subjects(gallery.name)
        }
        for gallery in client.list_galleries()
    }


def describe_reviews(client):
    return [
        [
            *(review.id, review.subject_id, review.time.isoformat(), review.camera, review.score),
            *(review.state, review.reviewer, review.note),
            hashlib.sha256(client.get_review("staff", review.id).picture or b"").hexdigest(),
        ]
        for review in client.list_reviews("staff")
    ]


def assert_data_intact(server, expected, rows=range(8), revoked=("old",)):
    """Check the subjects, templates, crops, reviews, keys and audit log against `expected`."""
    client, is_format_1 = server.client, "reviews" not in expected
    walls = ["wall"] if is_format_1 else []
    assert describe_reviews(client) == expected.get("reviews", [])
    limited_keys = [key for key in client.list_keys() if key.galleries]
    assert [key.deleted_galleries for key in limited_keys] == ([] if is_format_1 else [["deleted"]])
    assert describe_subjects(client) == expected["galleries"]
    staff = client.get_gallery("staff")
    assert (staff.default_fpir, staff.expires_at.year, staff.sighting_seconds) == (0.02, 2200, 0)
    assert staff.review_seconds == (0 if is_format_1 else 100 * 365 * 86_400)
    assert client.get_subject("staff", "p0").expires_at.year == 2200
    exported = client.export_templates("staff")
    assert exported.subject_ids == [*(f"p{row // 2}" for row in rows), *walls]
    np.testing.assert_allclose(
        exported.vectors[: len(rows)], make_unit_vectors(8)[list(rows)], atol=1e-6
    )
    for outfit, crop in enumerate(expected["crops"]):
        result = client.identify(
            "staff", make_body_image(outfit, 5), modality="body", include_crops=True
        )
        assert result.candidates[0].subject_id == f"figure{outfit}"
        assert hashlib.sha256(result.candidates[0].crop).hexdigest() == crop
    for name, secret in expected["secrets"].items():
        with server.connect(secret) as key_client:
            if name in revoked:
                with assert_raises_reason(UnauthenticatedError):
                    key_client.list_galleries()
            else:
                assert key_client.list_galleries()

    client.enroll("staff", "new", load_photo(ENROLLED[0]))
    assert client.identify("staff", load_photo(ENROLLED[0], 1)).match.subject_id == "new"
    entries = [
        [entry.sequence, entry.action, entry.pseudonyms, entry.hash]
        for entry in client.query_audit()
    ]
    assert entries[: len(expected["audit"])] == expected["audit"]
    assert client.verify_audit().intact
    wait_until(lambda: not client.list_flagged_photos("staff").unchecked)
    assert [flagged.subject_id for flagged in client.list_flagged_photos("staff").photos] == walls


def test_data_directory_opens(pack_pipeline, released_directory):
    with run_server(pack_pipeline, released_directory / "folder") as server:
        assert_data_intact(server, load_expected(released_directory, "folder"))


def test_unclosed_encrypted_directory_opens_and_digests_are_encrypted(
    pack_pipeline, released_directory, format_version
):
    directory, expected = (
        released_directory / "encrypted",
        load_expected(released_directory, "encrypted"),
    )
    subjects = expected["galleries"]["staff"].values()
    digests = [bytes.fromhex(photo[2]) for subject in subjects for photo in subject["photos"]]
    content_before = read_all_files(directory)
    assert all((digest in content_before) == (format_version == 1) for digest in digests)
    with run_server(
        pack_pipeline, directory, encryption_key=released_directory / "encryption.key"
    ) as server:
        content_after = read_all_files(directory)
        assert_data_intact(server, expected)
    assert not any(digest in content_after for digest in digests)


@pytest.fixture
def released_url(released_directory, postgres_cluster, monkeypatch):
    monkeypatch.setattr(runner, "_REPLICA_POLL_WAIT_SECONDS", 0)
    with psycopg.connect(
        url := postgres_cluster.create_database(), application_name="psql"
    ) as connection:
        connection.execute((released_directory / "postgresql.sql").read_text())
    return url


def test_postgresql_database_opens(pack_pipeline, released_directory, released_url):
    with run_server(
        pack_pipeline, released_directory / "postgresql", database_url=released_url
    ) as server:
        assert_data_intact(server, load_expected(released_directory, "postgresql"))


def test_backup_restores_with_erasure_log(
    pack_pipeline, released_directory, run_cli, tmp_path, create_database
):
    database = create_database()
    flags = [argument for url in database.values() for argument in ("--database-url", url)]
    restore_arguments = (
        "restore",
        released_directory / "backup.db",
        "--erasures",
        released_directory / "erasures.log",
    )
    assert run_cli(*restore_arguments, "--data", "new", *flags)[0] == 0
    expected = load_expected(released_directory, "backed-up")
    galleries = expected["galleries"]
    expected.get("reviews", []).clear()  # A backup excludes them.
    del galleries["closed later"], galleries["staff"]["p3"], galleries["staff"]["p2"]["photos"][0]
    with run_server(pack_pipeline, tmp_path / "new", **database) as server:
        assert_data_intact(server, expected, rows=(0, 1, 2, 3, 5), revoked=("old", "leaks later"))


def test_released_calibration_is_used_or_reported_stale(pack_pipeline, tmp_path):
    with run_server(pack_pipeline, tmp_path) as server:
        info = server.client.info()
    assert info.spaces["body"].startswith("cells@")
    assert (info.calibrations.get("body") == "people") != ("body" in info.stale_calibrations)


def test_audit_log_lost_before_upgrade_fails_verification(pack_pipeline, released_directory):
    (released_directory / "folder" / "audit.db").unlink()
    with run_server(pack_pipeline, released_directory / "folder") as server:
        assert server.client.verify_audit().broken_at == 1


def hash_files(directory):
    """Hash each file but SQLite's shared memory, which every reader writes to."""
    return {
        path.name: hashlib.sha256(path.read_bytes()).digest()
        for path in directory.iterdir()
        if not path.name.endswith("-shm")
    }


def describe_backup(path):
    """Return a backup's schema, format version and row counts."""
    with closing(sqlite3.connect(path)) as database:
        objects = database.execute("SELECT type, name, sql FROM sqlite_schema").fetchall()
        (version,) = database.execute("SELECT * FROM alembic_version").fetchone()
        row_counts = {
            name: database.execute(f"SELECT count(*) FROM {name}").fetchone()[0]
            for name in ("galleries", "subjects", "photos", "templates", "api_keys", "audit")
        }
    return (
        sorted((name, re.sub(r"\s", "", sql or "")) for _, name, sql in objects),
        version,
        row_counts,
    )


@pytest.mark.parametrize("name", ["folder", "encrypted"])
def test_tools_leave_older_data_directory_unchanged(
    released_directory, format_version, run_cli, name
):
    directory = released_directory / name
    hashes = hash_files(directory)
    assert run_cli("backup", "new.db", "--data", directory)[0] == 0
    assert describe_backup("new.db") == describe_backup(released_directory / "backup.db")
    for command in (["archive", "log.jsonl", "--before", "2200-01-01"], ["reindex"]):
        status, _, error = run_cli(*command, "--data", directory)
        assert status == 1 and f"has format {format_version}, expected 3" in error
    assert hash_files(directory) == hashes


def test_new_backup_of_older_postgresql_database_restores(
    pack_pipeline, released_directory, released_url, format_version, run_cli, tmp_path
):
    flags = "--data", "source", "--database-url", released_url
    erasures = "--erasures", released_directory / "postgresql" / "erasures.log"
    assert run_cli("backup", "new.db", *flags)[0] == 0
    assert describe_backup("new.db") == describe_backup(released_directory / "backup.db")
    for command in (["restore", "new.db", *erasures], ["reindex"]):
        assert f"has format {format_version}, expected 3" in run_cli(*command, *flags)[2]
    assert run_cli("restore", "new.db", *erasures, "--data", "new")[0] == 0
    expected = load_expected(released_directory, "postgresql")
    expected.get("reviews", []).clear()
    with run_server(pack_pipeline, tmp_path / "new") as server:
        assert_data_intact(server, expected)


def test_server_does_not_migrate_beneath_older_replica(released_url, format_version, tmp_path):
    application_name = {1: "", 2: "standoff"}[format_version]
    with psycopg.connect(
        released_url, application_name=application_name, autocommit=True
    ) as replica:
        with pytest.raises(SetupError, match="while an older Standoff is connected"):
            Store(Settings(data=tmp_path, database_url=released_url), serving=True)
        assert replica.execute("SELECT * FROM alembic_version").fetchall() == [
            (str(format_version),)
        ]
