"""Storage tests, each run against both SQLite and PostgreSQL."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from standoff import (
    AlreadyExistsError,
    FailedPreconditionError,
    NotFoundError,
)
from standoff_server.errors import SetupError
from standoff_server.store.db import schema
from tests.support import (
    ENROLLED,
    assert_raises_reason,
    load_photo,
    make_unit_vectors,
    run_server,
    wait_until,
)

FIRST, SECOND = ENROLLED[:2]


def get_candidate_ids(result):
    return [candidate.subject_id for candidate in result.candidates]


def test_migrations_match_schema(empty_server):
    with empty_server.service.store.database.begin_read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_gallery_lifecycle_with_special_characters(empty_server):
    client, special_name = empty_server.client, "'; DROP TABLE galleries; -- 50% ../é"
    client.create_gallery(special_name, default_fpir=0.02)
    with assert_raises_reason(AlreadyExistsError):
        client.create_gallery(special_name)
    client.enroll(special_name, special_name, load_photo(FIRST))
    assert {gallery.name: gallery.subjects for gallery in client.list_galleries()} == {
        special_name: 1,
        "g": 0,
    }
    assert get_candidate_ids(client.identify(special_name, load_photo(FIRST, 1))) == [special_name]
    assert get_candidate_ids(client.identify("g", load_photo(FIRST, 1))) == []
    client.delete_gallery(special_name)
    assert client.create_gallery(special_name).default_fpir == 0.001
    assert get_candidate_ids(client.identify(special_name, load_photo(FIRST, 1))) == []


def test_subject_lifecycle(empty_server):
    client = empty_server.client
    first, _ = client.enroll(
        "g", "007", [load_photo(FIRST), load_photo(FIRST, 1)], metadata={"a": 1}
    ).photos
    assert client.update_subject("g", "007", metadata={"이름": [None]}).metadata == {"이름": [None]}
    client.delete_photo("g", "007", first.photo_id)
    assert len(client.get_subject("g", "007").photos) == 1
    assert client.identify("g", load_photo(FIRST)).candidates[0].score < 0.98
    with assert_raises_reason(NotFoundError, "PHOTO_NOT_FOUND"):
        client.delete_photo("g", "007", first.photo_id)
    client.delete_subject("g", "007")
    assert get_candidate_ids(client.identify("g", load_photo(FIRST))) == []
    with assert_raises_reason(NotFoundError, "SUBJECT_NOT_FOUND"):
        client.delete_subject("g", "007")


def test_import_export_and_pagination(empty_server):
    client = empty_server.client
    ids = [f"p{index // 2}" for index in range(10_400)]
    rows = make_unit_vectors(10_400)
    assert client.import_templates("g", ids, rows * 3) == 10_400
    assert client.import_templates("g", ids[:50], rows[:50] * 3) == 0
    exported = client.export_templates("g")
    assert exported.subject_ids == ids
    np.testing.assert_allclose(exported.vectors, rows, atol=1e-6)
    assert [subject.subject_id for subject in client.list_subjects("g")] == ids[::2]
    with assert_raises_reason(FailedPreconditionError, "SPACE_MISMATCH"):
        client.import_templates("g", ids[:1], rows[:1], space="another")


def test_concurrent_retries_enroll_once(empty_server):
    with ThreadPoolExecutor(6) as pool:
        results = list(
            pool.map(lambda _: empty_server.client.enroll("g", "a", load_photo(FIRST)), range(6))
        )
    assert sorted(result.photos[0].status for result in results) == ["duplicate"] * 5 + ["enrolled"]
    assert empty_server.client.get_gallery("g").spaces[0].templates == 1


def test_photo_erased_during_retry_is_enrolled_again(empty_server, monkeypatch):
    client, gallery_service = empty_server.client, empty_server.service.gallery_service
    client.enroll("g", "a", load_photo(FIRST))
    begin_change = gallery_service.begin_change

    def erase_then_begin_change(*arguments, **options):
        monkeypatch.setattr(gallery_service, "begin_change", begin_change)
        client.delete_subject("g", "a")
        return begin_change(*arguments, **options)

    monkeypatch.setattr(gallery_service, "begin_change", erase_then_begin_change)
    photos = client.enroll("g", "a", [load_photo(FIRST), load_photo(FIRST, 1)]).photos
    assert [result.status for result in photos] == ["enrolled", "enrolled"]
    assert [stored.id for stored in client.get_subject("g", "a").photos] == [
        result.photo_id for result in photos
    ]


def test_search_proceeds_while_enrollments_wait_for_write_lock(empty_server):
    client, request_count, database = empty_server.client, 6, empty_server.service.store.database
    client.enroll("g", FIRST, load_photo(FIRST))
    with ThreadPoolExecutor(request_count) as pool, database._write_lock.hold_lock():
        futures = [
            pool.submit(client.enroll, "g", str(index), load_photo(SECOND), insist=True)
            for index in range(request_count)
        ]
        wait_until(lambda: empty_server.service.admission.admitted_count == request_count)
        assert get_candidate_ids(client.identify("g", load_photo(FIRST, 1))) == [FIRST]
    assert {future.result().photos[0].status for future in futures} == {"enrolled"}


def test_write_lock_is_fifo(empty_server):
    database, order = empty_server.service.store.database, []

    def record_write(name):
        with database.begin_write():
            order.append(name)

    with ThreadPoolExecutor(1) as pool:
        with database._write_lock.hold_lock():
            pool.submit(record_write, "short")
            wait_until(lambda: len(database._write_lock._tickets) > 1)
        record_write("next batch")
    assert order == ["short", "next batch"]


def test_owner_is_returned_only_if_stored_vector_matches_scored_vector(empty_server):
    empty_server.client.import_templates("g", ["a", "b"], make_unit_vectors(2))
    store, gallery = (
        empty_server.service.store,
        empty_server.service.gallery_service.get_gallery("g"),
    )
    lookups, (space,) = store.database.lookups, gallery.spaces.values()
    first, second = store.templates.list_templates(
        lookups, space, 0, gallery.revision, 2
    ).ids.tolist()
    quantized = make_unit_vectors(2)[0].astype(np.float16).astype(np.float32)
    owners = store.subjects.get_verified_owners(lookups, {first: quantized, second: quantized})
    assert {template: owner.name for template, (owner, _) in owners.items()} == {first: "a"}


def test_restart_preserves_data_and_rejects_newer_format(pipeline, tmp_path, create_database):
    database = create_database()
    with run_server(pipeline, tmp_path, **database) as server:
        server.client.create_gallery("g")
        server.client.enroll("g", FIRST, load_photo(FIRST), metadata={"a": 1})
        before = server.client.identify("g", load_photo(FIRST, 1), include_crops=True)
    with run_server(pipeline, tmp_path, **database) as server:
        assert server.client.identify("g", load_photo(FIRST, 1), include_crops=True) == before
        with server.service.store.database.begin_write() as connection:
            connection.exec_driver_sql("UPDATE alembic_version SET version_num = '99'")
    with (
        assert_raises_reason(SetupError, match="newer Standoff"),
        run_server(pipeline, tmp_path, **database),
    ):
        pass
