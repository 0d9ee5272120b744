import pytest

from standoff import Client, UnauthenticatedError, UnavailableError
from tests.support import ADMIN_KEY, ENROLLED, assert_raises_reason, load_photo, run_server

SUBJECT_ID = ENROLLED[0]


@pytest.fixture
def start_replica(pipeline, postgres_cluster, tmp_path):
    url = postgres_cluster.create_database()
    return lambda name: run_server(pipeline, tmp_path / name, database_url=url)


def test_changes_are_immediately_visible_on_every_replica(start_replica):
    with start_replica("a") as replica_a, start_replica("b") as replica_b:
        replica_a.client.create_gallery("g")
        for writer, reader in ((replica_a, replica_b), (replica_b, replica_a)) * 2:
            writer.client.enroll("g", SUBJECT_ID, load_photo(SUBJECT_ID))
            assert (
                reader.client.identify("g", load_photo(SUBJECT_ID, 1)).match.subject_id
                == SUBJECT_ID
            )
            writer.client.delete_subject("g", SUBJECT_ID)
            assert reader.client.identify("g", load_photo(SUBJECT_ID, 1)).candidates == []
        with replica_b.connect(replica_a.client.create_key("camera", ["match"])) as camera_client:
            camera_client.info()
            replica_a.client.revoke_key("camera")
            with assert_raises_reason(UnauthenticatedError):
                camera_client.info()
        assert replica_b.client.verify_audit().intact


def test_sdk_fails_over_to_running_replica(start_replica):
    with start_replica("a") as replica_a:
        with start_replica("b") as replica_b:
            client = Client([replica_a.address, replica_b.address], ADMIN_KEY)
            client.create_gallery("g")
        with client:
            assert [client.get_gallery("g").name for _ in range(4)] == ["g"] * 4


def test_database_outage_raises_unavailable_and_recovers(start_replica, postgres_cluster):
    with start_replica("a") as replica_a:
        replica_a.client.create_gallery("g")
        replica_a.client.enroll("g", SUBJECT_ID, load_photo(SUBJECT_ID))
        postgres_cluster.crash()
        try:
            with assert_raises_reason(UnavailableError, "DATABASE_UNAVAILABLE"):
                replica_a.client.identify("g", load_photo(SUBJECT_ID, 1))
        finally:
            postgres_cluster.start()
        assert (
            replica_a.client.identify("g", load_photo(SUBJECT_ID, 1)).match.subject_id == SUBJECT_ID
        )
        assert "DATABASE_UNAVAILABLE" in {entry.outcome for entry in replica_a.client.query_audit()}
        assert replica_a.client.verify_audit().intact
