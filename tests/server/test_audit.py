"""The audit log: its content, hash chain, archives and index."""

import itertools
import json
import shutil
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from sqlalchemy.exc import DBAPIError

from standoff import UnauthenticatedError
from standoff_server.errors import DatabaseUnavailableError
from standoff_server.settings import Settings
from standoff_server.store.audit import (
    AuditQuery,
    Involvement,
    PendingAuditEntry,
    index,
    log,
    search,
)
from standoff_server.store.store import Store
from tests.support import (
    ENROLLED,
    assert_raises_reason,
    build_storage_flags,
    load_photo,
    make_unit_vectors,
    run_server,
)

SUBJECT_ID = "a-subjects-name"
FIRST, SECOND, NON_MATED_SUBJECT = ENROLLED[:3]


def test_entries_record_each_subject_involvement(empty_server):
    key = empty_server.client.create_key("gate", ["admin"])
    with empty_server.connect(key, purpose="case 7: Ünï\ncode") as client:
        client.enroll("g", SUBJECT_ID, load_photo(FIRST))
        client.import_templates("g", ["other"], make_unit_vectors(1))
        first_pseudonym, second_pseudonym = (
            subject.pseudonym for subject in client.list_subjects("g")
        )
        client.get_subject("g", SUBJECT_ID)
        client.identify("g", load_photo(FIRST, 1), camera="door")
        client.identify("g", load_photo(FIRST, 1), include_crops=True)
        rank1_id = (
            client.identify("g", load_photo(NON_MATED_SUBJECT), top_k=1).candidates[0].subject_id
        )
        client.verify(load_photo(NON_MATED_SUBJECT), gallery="g", subject_id=SUBJECT_ID)
        client.enroll("g", "somebody", load_photo(FIRST, 1), dry_run=True, insist=True)
        client.update_subject("g", "other", metadata={"a": 1})
        client.export_templates("g")
        subject_entries = empty_server.client.query_audit(gallery="g", subject_id=SUBJECT_ID)
        client.delete_subject("g", SUBJECT_ID)
        client.delete_gallery("g")

    entries = empty_server.client.query_audit(key="gate")
    assert [(entry.action, entry.outcome, entry.involved) for entry in entries] == [
        ("Enroll", "ok", {"enrolled": [first_pseudonym]}),
        ("ImportTemplates", "ok", {"imported": [second_pseudonym]}),
        ("ListSubjects", "ok", {"listed": [first_pseudonym, second_pseudonym]}),
        ("GetSubject", "ok", {"read": [first_pseudonym]}),
        ("Identify", "match", {"matched": [first_pseudonym], "candidate": [second_pseudonym]}),
        (
            "Identify",
            "match",
            {
                "matched": [first_pseudonym],
                "candidate": [second_pseudonym],
                "crop": [first_pseudonym],
            },
        ),
        (
            "Identify",
            "unknown",
            {"candidate": [first_pseudonym if rank1_id == SUBJECT_ID else second_pseudonym]},
        ),
        ("Verify", "unknown", {"compared": [first_pseudonym]}),
        ("Enroll", "dry run", {"resembled": [first_pseudonym]}),
        ("UpdateSubject", "ok", {"changed": [second_pseudonym]}),
        ("ExportTemplates", "ok", {"exported": [first_pseudonym, second_pseudonym]}),
        ("DeleteSubject", "ok", {"erased": [first_pseudonym]}),
        ("DeleteGallery", "ok", {"erased": [second_pseudonym]}),
    ]
    assert subject_entries == [
        replace(
            entry,
            traced={
                how: [first_pseudonym]
                for how, pseudonyms in entry.involved.items()
                if first_pseudonym in pseudonyms
            },
        )
        for entry in entries[:-2]
        if first_pseudonym in itertools.chain(*entry.involved.values())
    ]
    assert [entry.pseudonyms for entry in entries[4:7]] == [
        [first_pseudonym],
        [first_pseudonym],
        [],
    ]
    assert empty_server.client.query_audit(camera="door") == [entries[4]]
    assert {(entry.gallery, entry.purpose) for entry in entries} == {("g", "case 7: Ünï\ncode")}
    assert SUBJECT_ID not in repr(empty_server.client.query_audit())
    assert empty_server.client.verify_audit().intact


def test_unauthenticated_failures_are_aggregated(empty_server, monkeypatch):
    monkeypatch.setattr(log, "AGGREGATION_INTERVAL_SECONDS", 1e9)
    with empty_server.connect("wrong") as client:
        for number in range(30):
            with assert_raises_reason(UnauthenticatedError):
                client.delete_gallery(f"gallery {number}")
    monkeypatch.setattr(log, "AGGREGATION_INTERVAL_SECONDS", 0)
    empty_server.service.store.run_maintenance()
    entries = empty_server.client.query_audit(action="DeleteGallery", outcome="UNAUTHENTICATED")
    assert [entry.calls for entry in entries] == [1, 29]


@pytest.mark.parametrize(
    ("tampering_sql", "broken_at"),
    [
        ("UPDATE audit SET purpose = 'x' WHERE sequence = 2", 2),
        ("UPDATE audit SET camera = 'x' WHERE sequence = 3", 3),
        ("DELETE FROM audit WHERE sequence = 2", 2),
        ("DELETE FROM audit WHERE sequence = 4", 4),
    ],
)
def test_tampering_is_rejected_by_trigger_and_detected_by_verification(
    empty_server, tampering_sql, broken_at
):
    for _ in range(3):
        empty_server.client.list_keys()
    database = empty_server.service.store.audit.database
    with pytest.raises(DBAPIError, match="append-only"), database.engine.begin() as connection:
        connection.exec_driver_sql(tampering_sql)
    trigger = f"audit_refuses_{tampering_sql[:6]}{' ON audit' if database.shared else ''}"
    with database.engine.begin() as connection:
        connection.exec_driver_sql(f"DROP TRIGGER {trigger}")
        connection.exec_driver_sql(tampering_sql)
    assert empty_server.client.verify_audit().broken_at == broken_at


@pytest.mark.parametrize("loss", ["removed", "emptied", "rolled back"])
def test_lost_audit_file_permanently_fails_verification(pipeline, tmp_path, loss):
    data_directory, path = tmp_path / "data", tmp_path / "data" / "audit.db"
    for name in ("earlier", "later"):
        with run_server(pipeline, data_directory) as server:
            server.client.create_gallery(name)
            server.client.list_keys()
        shutil.copy(path, tmp_path / name)
    path.unlink()
    if loss != "removed":
        path.write_bytes((tmp_path / "earlier").read_bytes() if loss == "rolled back" else b"")
    for _ in range(2):
        with run_server(pipeline, data_directory) as server:
            for _ in range(5):
                server.client.list_keys()
            assert server.client.verify_audit().broken_at == (3 if loss == "rolled back" else 1)


def test_audit_file_removed_while_serving_is_detected(tmp_path):
    with closing(Store(Settings(data=tmp_path), serving=True)) as store:
        store.audit.append_entry(PendingAuditEntry("Identify", key="k")).result()
        (tmp_path / "audit.db").unlink()
        assert store.verify_audit().broken_at == 1
        with assert_raises_reason(DatabaseUnavailableError, match="removed"):
            store.run_maintenance()


def test_archived_chain_remains_verifiable(empty_server, run_cli, tmp_path):
    client, flags = empty_server.client, build_storage_flags(empty_server)
    for path in ("first", "second"):
        for _ in range(3):
            client.list_keys()
        last_entry = client.query_audit()[-1]
        assert run_cli("archive", path, "--before", last_entry.time.isoformat(), *flags)[0] == 0
        verification = client.verify_audit()
        assert verification.intact
        assert client.query_audit()[0].sequence == verification.archived + 1 >= last_entry.sequence
    assert "already exists" in run_cli("archive", "first", "--before", "2200-01-01", *flags)[2]
    assert (
        f"first {verification.archived} entries"
        in run_cli("archive", "second", "first", "--verify", *flags)[1]
    )
    assert "in none of the files" in run_cli("archive", "first", "--verify", *flags)[2]
    assert "entry 1 is missing" in run_cli("archive", "second", "--verify", *flags)[2]
    first = tmp_path / "first"
    assert json.loads(first.read_text().splitlines()[1])["action"] == "ListKeys"
    first.write_text(first.read_text().replace("ListKeys", "GetInfo"))
    assert (
        "entry 2 is missing or altered"
        in run_cli("archive", "first", "second", "--verify", *flags)[2]
    )


def test_archive_not_recorded_in_chain_fails_verification(empty_server):
    empty_server.client.list_keys()
    with empty_server.service.store.audit.database.begin_write("audit") as connection:
        connection.exec_driver_sql(
            "INSERT INTO audit_archives SELECT sequence, hash FROM audit WHERE sequence = 1"
        )
        connection.exec_driver_sql("DELETE FROM audit WHERE sequence = 1")
    assert empty_server.client.verify_audit().broken_at == 1


def test_indexed_query_matches_full_scan(tmp_path, create_database, monkeypatch):
    monkeypatch.setattr(index, "MAX_RUN_ENTRIES", 16)
    monkeypatch.setattr(index, "_RUN_BATCH_SIZE", 3)
    monkeypatch.setattr(index, "_MAX_RUN_PSEUDONYM_BYTES", 400)
    monkeypatch.setattr(search, "_MAX_PAGE_PSEUDONYM_BYTES", 200)
    rng = np.random.default_rng(0)
    pseudonyms = [f"{number % 3:02}{number:014}" for number in range(9)]
    values = {name: ["", "a", "ü%", "a b"] for name in index.INDEXED_FIELDS}

    def sample_fields(probability):
        return {
            name: str(rng.choice(options))
            for name, options in values.items()
            if rng.random() < probability
        }

    with closing(Store(Settings(data=tmp_path, **create_database()), serving=True)) as store:
        for number in range(200):
            entry = PendingAuditEntry(**{"action": "a"} | sample_fields(1))
            entry.add_subjects(Involvement.CANDIDATE, rng.choice(pseudonyms, rng.integers(3)))
            commit = store.audit.append_entry(entry)
            if number == 180:  # The remaining entries stay unindexed.
                commit.result()
                while index.index_next_run(store.audit.database):
                    pass
        commit.result()

        def read_all_pages(**query):
            records, token = store.audit.query_page(AuditQuery(**query))
            return records + read_all_pages(**query | {"after": token}) if token else records

        all_records, match_count = read_all_pages(), 0
        assert [record.sequence for record in all_records] == list(range(1, 201))
        for _ in range(40):
            filters, pseudonym = sample_fields(0.3), str(rng.choice([*pseudonyms, *[""] * 9]))
            since, until = sorted(
                all_records[position].fields.time for position in rng.integers(200, size=2)
            )
            since, until = (since, until) if rng.random() < 0.5 else (0, time.time() + 1)
            newest_first = bool(rng.integers(2))
            expected = [
                record
                for record in (reversed(all_records) if newest_first else all_records)
                if all(text in ("", getattr(record.fields, name)) for name, text in filters.items())
                and pseudonym in record.fields.people
                and since <= record.fields.time < until
            ]
            limits = {"since": since, "until": until, "newest_first": newest_first, "size": 7}
            assert read_all_pages(**filters, pseudonyms=pseudonym.split(), **limits) == expected
            match_count += len(expected)
        assert match_count > 500


def test_invalid_text_does_not_block_audit_log(tmp_path, create_database):
    with closing(Store(Settings(data=tmp_path, **create_database()), serving=True)) as store:
        store.audit.append_entry(
            PendingAuditEntry("Identify", key="k", purpose="\0\ud800" + "x" * 10**6)
        ).result()
        assert (store.verify_audit().entries, store.verify_audit().broken_at) == (1, 0)
