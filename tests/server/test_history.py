"""A database rollback reuses ids. A match must never be attributed to the wrong subject."""

import shutil

import pytest

from benchmarks import postgres
from standoff import UnavailableError
from standoff_server.index import space_index
from standoff_server.store.data_directory import INDEX_SNAPSHOT_DIRECTORY
from tests.support import ENROLLED, load_photo, make_unit_vectors, run_server, wait_until

RETAINED, ROLLED_BACK, ADDED_LATER = ENROLLED[:3]


def identify_subject(server, name, gallery="g"):
    match = server.client.identify(gallery, load_photo(name)).match
    return match and match.subject_id


def is_available(server):
    try:
        server.client.get_gallery("g")
        identify_subject(server, RETAINED)
    except UnavailableError:
        return False
    return True


@pytest.fixture
def private_cluster(postgres_cluster):
    """Start a separate cluster: the shared one holds other tests' databases and is slow to copy."""
    with postgres.start_cluster(fsync=False) as cluster:
        yield cluster


def test_postgresql_rollback_under_running_replicas(pipeline, private_cluster, tmp_path):
    url = private_cluster.create_database()
    with (
        run_server(pipeline, tmp_path / "a", database_url=url) as replica_a,
        run_server(pipeline, tmp_path / "b", database_url=url) as replica_b,
    ):
        replica_a.client.create_gallery("g")
        replica_a.client.create_gallery("other")
        replica_a.client.enroll("g", RETAINED, load_photo(RETAINED))
        private_cluster.save_snapshot()
        for gallery in ("g", "other"):  # Reuse the ids in the same gallery, then in another.
            wait_until(lambda: is_available(replica_a) and is_available(replica_b))
            replica_a.client.enroll("g", ROLLED_BACK, load_photo(ROLLED_BACK))
            replica_a.client.delete_subject("g", RETAINED)
            for server in (replica_a, replica_b):
                assert (
                    identify_subject(server, ROLLED_BACK),
                    identify_subject(server, RETAINED),
                ) == (ROLLED_BACK, None)
            private_cluster.restore_snapshot()
            wait_until(lambda: is_available(replica_a))
            replica_a.client.enroll(gallery, ADDED_LATER, load_photo(ADDED_LATER))
            wait_until(lambda: is_available(replica_b))
            for server in (replica_a, replica_b):
                assert (
                    identify_subject(server, ROLLED_BACK),
                    identify_subject(server, RETAINED),
                ) == (None, RETAINED)
                assert identify_subject(server, ADDED_LATER, gallery) == ADDED_LATER
            replica_a.client.delete_subject(gallery, ADDED_LATER)


def test_sqlite_rollback_invalidates_index_snapshot(pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr(space_index, "MIN_PACKED_ELEMENTS", 0)
    data_directory = tmp_path / "data"
    with run_server(pipeline, data_directory) as server:
        server.client.create_gallery("g")
        server.client.import_templates(
            "g", [str(index) for index in range(2100)], make_unit_vectors(2100)
        )
        server.client.enroll("g", RETAINED, load_photo(RETAINED))
    shutil.copy(data_directory / "standoff.db", tmp_path)
    with run_server(pipeline, data_directory) as server:
        server.client.enroll("g", ROLLED_BACK, load_photo(ROLLED_BACK))
    assert any((data_directory / INDEX_SNAPSHOT_DIRECTORY).iterdir())
    shutil.copy(tmp_path / "standoff.db", data_directory)
    with run_server(pipeline, data_directory) as server:
        server.client.enroll("g", ADDED_LATER, load_photo(ADDED_LATER))
        assert [
            identify_subject(server, name) for name in (RETAINED, ROLLED_BACK, ADDED_LATER)
        ] == [RETAINED, None, ADDED_LATER]
