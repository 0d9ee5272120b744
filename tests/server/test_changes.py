"""Atomicity of a change with its audit entry and erasure record, and idempotent retries."""

import errno
import os
import signal
import subprocess
import sys

import grpc
import pytest

from standoff import NotFoundError, ResourceExhaustedError, UnavailableError, arrays
from standoff.connection import IDEMPOTENCY_KEY
from standoff.v1 import standoff_pb2 as pb
from standoff.v1.standoff_pb2_grpc import StandoffServiceStub
from standoff_server.errors import CapacityExceededError
from standoff_server.store.erasure import log as erasure_log
from standoff_server.store.erasure import operations as erasure_operations
from standoff_server.store.erasure.log import ErasureLog
from tests.support import (
    ADMIN_KEY,
    ENROLLED,
    assert_raises_reason,
    load_photo,
    make_unit_vectors,
    run_server,
)

CHANGES = {
    "Enroll": lambda client: client.enroll("g", "new", load_photo(ENROLLED[0])),
    "ImportTemplates": lambda client: client.import_templates(
        "g", ["imported"], make_unit_vectors(1, 1)
    ),
    "UpdateSubject": lambda client: client.update_subject("g", "a", metadata={"a": 1}),
    "CreateKey": lambda client: client.create_key("new", ["match"]),
    "CreateGallery": lambda client: client.create_gallery("new"),
    "RevokeKey": lambda client: client.revoke_key("old"),
    "DeleteSubject": lambda client: client.delete_subject("g", "a"),
    "DeleteGallery": lambda client: client.delete_gallery("g"),
}
ERASURES = ("RevokeKey", "DeleteSubject", "DeleteGallery")


@pytest.fixture
def populated_server(empty_server):
    empty_server.client.import_templates("g", ["a", "a", "b"], make_unit_vectors(3))
    empty_server.client.create_key("old", ["match"])
    return empty_server


def snapshot_state(server):
    client = server.client
    subjects = {
        gallery.name: client.list_subjects(gallery.name) for gallery in client.list_galleries()
    }
    return subjects, client.list_keys(), server.settings.erasure_log_path.read_bytes()


def get_audit_outcomes(client, action, page_token=0):
    return [
        (entry.outcome, entry.pseudonyms)
        for entry in client.query_audit(action=action, page_token=page_token)
    ]


def raise_enospc(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_commit_on_full_disk_changes_nothing(populated_server, monkeypatch):
    client, initial_state = populated_server.client, snapshot_state(populated_server)
    initial_entry_count = client.verify_audit().entries
    with monkeypatch.context() as patch:
        patch.setattr(
            populated_server.service.store.database.engine.dialect, "do_commit", raise_enospc
        )
        for change in CHANGES.values():
            with assert_raises_reason(ResourceExhaustedError, "STORAGE_FULL"):
                change(client)
    assert snapshot_state(populated_server) == initial_state
    for action in CHANGES:
        assert get_audit_outcomes(client, action, initial_entry_count) == [("STORAGE_FULL", [])]


def test_erasure_is_rolled_back_if_log_write_fails(populated_server, monkeypatch):
    initial_state = snapshot_state(populated_server)
    monkeypatch.setattr(erasure_log.os, "fsync", raise_enospc)
    for action in ERASURES:
        with assert_raises_reason(ResourceExhaustedError, "STORAGE_FULL"):
            CHANGES[action](populated_server.client)
    assert snapshot_state(populated_server) == initial_state


def test_committed_change_succeeds_and_failed_log_writes_are_retried(populated_server, monkeypatch):
    client, store = populated_server.client, populated_server.service.store
    client.enroll("g", "b", load_photo(ENROLLED[1]))
    initial_entry_count = client.verify_audit().entries
    with monkeypatch.context() as patch:
        patch.setattr(store.audit._appender, "_insert_entries", raise_enospc)
        patch.setattr(erasure_log.LogReservation, "write_lines", raise_enospc)
        with assert_raises_reason(ResourceExhaustedError, "STORAGE_FULL"):
            client.identify("g", load_photo(ENROLLED[1], 1))
        assert store.audit.stalled
        for change in CHANGES.values():
            change(client)
    store.run_maintenance()
    store.run_maintenance()
    assert not store.audit.stalled
    assert get_audit_outcomes(client, "Identify") == [("STORAGE_FULL", [])]
    for action in CHANGES:
        assert [
            outcome for outcome, _ in get_audit_outcomes(client, action, initial_entry_count)
        ] == ["ok"]
    erasure_records = ErasureLog(populated_server.settings.erasure_log_path).read_lines()
    assert sorted(line.split()[0] for line in erasure_records) == ["gallery", "key", "subject"]
    assert client.verify_audit().intact


def test_sqlite_full_error_maps_to_storage_full(pipeline, tmp_path):
    with run_server(pipeline, tmp_path) as server:
        server.client.create_gallery("g")
        with (
            assert_raises_reason(CapacityExceededError, "STORAGE_FULL"),
            server.service.store.database.begin_write() as connection,
        ):
            connection.exec_driver_sql("PRAGMA max_page_count = 1")
            connection.exec_driver_sql("INSERT INTO vault VALUES (99, zeroblob(100000))")


KILLED_DELETION_SCRIPT = """
import os, signal, sys
from sqlalchemy import true
from standoff_server.settings import Settings
from standoff_server.store.audit import PendingAuditEntry
from standoff_server.store.erasure.operations import erase_subjects
from standoff_server.store.repositories import galleries
from standoff_server.store.store import Store

data, url, step = sys.argv[1:]
store = Store(Settings(data=data, database_url=url or None), serving=True)
kill = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
if step == "commit":
    store.database.engine.dialect.do_commit = kill
elif step == "logs":
    store.audit.append_outbox_entry = kill
entry = PendingAuditEntry("DeleteSubject", key="k")
with store.begin_change(entry) as connection:
    erase_subjects(connection, galleries.get_gallery(connection, "g"), true(), entry)
kill()
"""


@pytest.mark.parametrize("killed_before", ["commit", "logs", "response"])
def test_deletion_is_atomic_under_sigkill(pipeline, tmp_path, create_database, killed_before):
    database = create_database()
    with run_server(pipeline, tmp_path, **database) as server:
        server.client.create_gallery("g")
        server.client.import_templates("g", ["a"], make_unit_vectors(1))
        pseudonym = server.client.get_subject("g", "a").pseudonym
    arguments = tmp_path, database.get("database_url", ""), killed_before
    process = subprocess.run(
        [sys.executable, "-c", KILLED_DELETION_SCRIPT, *arguments], check=False
    )
    assert process.returncode == -signal.SIGKILL
    with run_server(pipeline, tmp_path, **database) as server:
        subject_count = server.client.get_gallery("g").subjects
        actual = (
            subject_count,
            get_audit_outcomes(server.client, "DeleteSubject"),
            ErasureLog(server.settings.erasure_log_path).read_lines(),
        )
        assert server.client.verify_audit().intact
    committed = 0, [("ok", [pseudonym])], {f"subject {pseudonym}"}
    assert actual == ((1, [], set()) if killed_before == "commit" else committed)


def test_retry_with_same_idempotency_key_returns_original_response(populated_server):
    client = populated_server.client
    photo_id = client.get_subject("g", "a").photos[0].id
    new_vectors = arrays.encode_array(make_unit_vectors(2, 1))
    requests = [
        pb.CreateGalleryRequest(gallery="new"),
        pb.CreateKeyRequest(key=pb.Key(name="new", roles=["match"])),
        pb.ImportTemplatesRequest(gallery="g", subject_ids=["c", "d"], vectors=new_vectors),
        pb.DeletePhotoRequest(gallery="g", subject_id="a", photo_id=photo_id),
        pb.DeleteSubjectRequest(gallery="g", subject_id="a"),
        pb.DeleteGalleryRequest(gallery="g"),
    ]
    with grpc.insecure_channel(populated_server.address) as channel:

        def send_request(request, idempotency_key):
            method = getattr(
                StandoffServiceStub(channel), type(request).__name__[: -len("Request")]
            )
            headers = ("authorization", f"Bearer {ADMIN_KEY}"), (IDEMPOTENCY_KEY, idempotency_key)
            return method(request, metadata=headers)

        responses = []
        for request in requests:
            responses.append(send_request(request, "one call"))
            assert send_request(request, "one call") == responses[-1]
            if not isinstance(request, pb.ImportTemplatesRequest):
                with pytest.raises(grpc.RpcError, match=r"ALREADY_EXISTS|NOT_FOUND"):
                    send_request(request, "another call")
        client.create_gallery("g")
        # A delayed retry must not delete the new gallery of the same name.
        send_request(requests[-1], "one call")
    assert client.get_gallery("g").subjects == 0
    assert responses[2].imported == 2
    with populated_server.connect(responses[1].secret) as key_client:
        assert key_client.list_galleries()
    deletions = [outcome for outcome, _ in get_audit_outcomes(client, "DeleteSubject")]
    assert deletions == ["ok", "repeated", "SUBJECT_NOT_FOUND"]


def test_key_revocation_interleaves_with_gallery_deletion_batches(populated_server, monkeypatch):
    client, gallery_service = populated_server.client, populated_server.service.gallery_service
    client.import_templates("g", [str(index) for index in range(8)], make_unit_vectors(8, 1))
    all_pseudonyms = {subject.pseudonym for subject in client.list_subjects("g")}
    purge, revoked = gallery_service.purge_batch, []

    def revoke_then_purge(name):
        if not revoked:
            revoked.append(True)
            client.revoke_key("old")
            client.create_gallery("g")
        return purge(name)

    monkeypatch.setattr(erasure_operations, "BATCH_SIZE", 3)
    monkeypatch.setattr(populated_server.service.expiry, "erase_expired_galleries", lambda: None)
    monkeypatch.setattr(gallery_service, "purge_batch", revoke_then_purge)
    client.delete_gallery("g")
    entries = [entry for entry in client.query_audit() if entry.action in ERASURES]
    assert [entry.action for entry in entries] == [
        "DeleteGallery",
        "RevokeKey",
        *["DeleteGallery"] * 3,
    ]
    del entries[1]
    assert {
        pseudonym for entry in entries for pseudonym in entry.involved["erased"]
    } == all_pseudonyms
    assert len({(entry.request_id, entry.key, entry.gallery) for entry in entries}) == 1
    assert client.get_gallery("g").subjects == 0


def test_interrupted_gallery_deletion_reports_pending_and_resumes(populated_server, monkeypatch):
    client, service = populated_server.client, populated_server.service
    monkeypatch.setattr(erasure_operations, "BATCH_SIZE", 1)

    def raise_storage_full(_):
        raise CapacityExceededError("full", "STORAGE_FULL")

    with monkeypatch.context() as patch:
        patch.setattr(service.gallery_service, "purge_batch", raise_storage_full)
        with assert_raises_reason(UnavailableError, "ERASURE_PENDING"):
            client.delete_gallery("g")
        with assert_raises_reason(NotFoundError):
            client.get_subject("g", "b")
    service.expiry.erase_expired_galleries()
    with service.store.database.begin_read() as connection:
        for table in ("galleries", "subjects", "templates", "history", "spaces"):
            assert not connection.exec_driver_sql(f"SELECT * FROM {table}").all()
