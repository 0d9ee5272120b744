"""Erasure and encryption, verified against the bytes on disk."""

import os

import numpy as np
import pytest

from standoff_server.errors import SetupError
from standoff_server.settings import Settings
from standoff_server.store.backup.create import create_backup
from standoff_server.store.store import Store
from tests.support import (
    ENROLLED,
    assert_raises_reason,
    load_photo,
    make_unit_vectors,
    read_all_files,
    run_server,
    wait_until,
)

SUBJECT_ID, NOTE = "erased-subject-name", "a private remark"


def enroll_and_get_markers(client):
    """Enroll the subject among others; return its unique byte strings in the database and index."""
    client.create_gallery("g")
    client.import_templates("g", [f"before{index}" for index in range(300)], make_unit_vectors(300))
    client.enroll("g", SUBJECT_ID, load_photo(ENROLLED[0]), metadata={"note": NOTE})
    client.update_subject("g", SUBJECT_ID, metadata={"note": f"{NOTE}, edited " * 400})
    client.import_templates(
        "g", [f"after{index}" for index in range(21_000)], make_unit_vectors(21_000, 1)
    )
    crop = client.identify("g", load_photo(ENROLLED[0]), include_crops=True).match.crop
    exported = client.export_templates("g")
    template = exported.vectors[exported.subject_ids.index(SUBJECT_ID)]
    database_markers = [SUBJECT_ID.encode(), NOTE.encode(), crop[2000:2040], template[:8].tobytes()]
    return database_markers, template[:16].astype(np.float16).tobytes()


@pytest.mark.parametrize("target", ["subject", "gallery"])
def test_erased_subject_leaves_no_bytes_on_disk(pipeline, tmp_path, target):
    with run_server(pipeline, tmp_path) as server:
        database_markers, index_marker = enroll_and_get_markers(server.client)
    markers, disk_content = [*database_markers, index_marker], read_all_files(tmp_path)
    assert all(marker in disk_content for marker in markers)
    with run_server(pipeline, tmp_path) as server:
        assert server.client.identify("g", load_photo(ENROLLED[0])).match.subject_id == SUBJECT_ID
        if target == "subject":
            server.client.delete_subject("g", SUBJECT_ID)
        else:
            server.client.delete_gallery("g")
        disk_content = read_all_files(tmp_path)
    disk_content += read_all_files(tmp_path)
    assert not any(marker in disk_content for marker in markers)
    with run_server(pipeline, tmp_path) as server:
        subject_counts = [gallery.subjects for gallery in server.client.list_galleries()]
    assert subject_counts == ([21_300] if target == "subject" else [])


def test_probes_are_not_stored(pipeline, tmp_path):
    probe = load_photo(ENROLLED[1])
    with run_server(pipeline, tmp_path) as server:
        server.client.create_gallery("g")
        server.client.identify("g", probe)
        server.client.verify(probe, probe)
        with server.service.store.database.begin_read() as connection:
            assert not connection.exec_driver_sql("SELECT id FROM vault").all()
        assert probe[90].tobytes() not in read_all_files(tmp_path)


def test_encryption_at_rest(pipeline, tmp_path):
    data_directory, key, other_key = tmp_path / "data", tmp_path / "key", tmp_path / "other"
    for path in (key, other_key):
        path.write_text(os.urandom(32).hex())
    with run_server(pipeline, data_directory, encryption_key=key) as server:
        database_markers, index_marker = enroll_and_get_markers(server.client)
        digests = [
            server.client.get_subject("g", name).photos[0].digest for name in (SUBJECT_ID, "after0")
        ]
    disk_content = read_all_files(data_directory)
    assert not any(
        marker in disk_content
        for marker in (*database_markers, index_marker, *map(bytes.fromhex, digests))
    )
    for wrong_key in (None, other_key):
        with (
            assert_raises_reason(SetupError, match="encrypted"),
            run_server(pipeline, data_directory, encryption_key=wrong_key),
        ):
            pass
    with run_server(pipeline, data_directory, encryption_key=key) as server:
        assert server.client.identify("g", load_photo(ENROLLED[0])).match.subject_id == SUBJECT_ID
    create_backup(server.settings, tmp_path / "backup")
    assert not any(marker in (tmp_path / "backup").read_bytes() for marker in database_markers)


def test_existing_unencrypted_database_rejects_key(tmp_path):
    (key := tmp_path / "key").write_text(os.urandom(32).hex())
    Store(Settings(data=tmp_path), serving=True).close()
    with assert_raises_reason(SetupError, match="only a new one"):
        Store(Settings(data=tmp_path, encryption_key=key), serving=True)


def test_wal_is_truncated_after_backup_reader_finishes(pipeline, tmp_path):
    with run_server(pipeline, tmp_path) as server:
        server.client.create_gallery("g")
        server.client.import_templates("g", [SUBJECT_ID], make_unit_vectors(1))
        with server.service.store.database.begin_snapshot() as backup:
            backup.exec_driver_sql("SELECT * FROM vault").all()
            server.client.delete_subject("g", SUBJECT_ID)
            assert SUBJECT_ID.encode() in read_all_files(tmp_path)
        wait_until(lambda: SUBJECT_ID.encode() not in read_all_files(tmp_path))


def test_startup_reclaims_space_of_mostly_erased_file(pipeline, tmp_path):
    with run_server(pipeline, tmp_path) as server:
        server.client.create_gallery("g")
        server.client.import_templates("g", ["a"] * 2000, make_unit_vectors(2000))
        server.client.import_templates("g", ["kept"], make_unit_vectors(1))
        server.client.delete_subject("g", "a")
    size_before = (tmp_path / "standoff.db").stat().st_size
    with run_server(pipeline, tmp_path) as server:
        assert server.client.export_templates("g").subject_ids == ["kept"]
    assert (tmp_path / "standoff.db").stat().st_size < size_before / 3
