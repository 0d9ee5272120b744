"""Expired data stops matching immediately, but is erased only once the clock is stable."""

import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from standoff import NEVER, AlreadyExistsError, InvalidArgumentError, NotFoundError
from standoff_server.store import clock
from tests.support import (
    ENROLLED,
    assert_raises_reason,
    load_photo,
    make_unit_vectors,
    run_server,
    wait_until,
)

SUBJECT_A, SUBJECT_B = ENROLLED[:2]
DAY_SECONDS = 86_400


def make_expiry(seconds):
    return datetime.now(UTC) + timedelta(seconds=seconds)


def get_candidate_ids(client):
    return [
        candidate.subject_id
        for candidate in client.identify("g", load_photo(SUBJECT_A, 1)).candidates
    ]


def get_expiry_entries(client):
    return {(entry.gallery, len(entry.pseudonyms)) for entry in client.query_audit(action="Expire")}


@pytest.fixture
def expiring_server(empty_server):
    for subject_id in (SUBJECT_A, SUBJECT_B):
        empty_server.client.enroll(
            "g", subject_id, load_photo(subject_id), expires_at=make_expiry(DAY_SECONDS)
        )
    empty_server.client.update_subject("g", SUBJECT_B, expires_at=NEVER)
    empty_server.client.create_gallery("brief", expires_at=make_expiry(DAY_SECONDS))
    return empty_server


def test_forward_clock_jump_hides_subjects_without_erasing(expiring_server, advance_clock):
    client = expiring_server.client
    advance_clock(400 * DAY_SECONDS)
    expiring_server.service.maintenance.run_storage_tasks()
    assert get_candidate_ids(client) == [SUBJECT_B]
    assert [subject.subject_id for subject in client.list_subjects("g")] == [SUBJECT_B]
    assert client.export_templates("g").subject_ids == [SUBJECT_B]
    assert [
        (gallery.name, gallery.subjects, gallery.spaces[0].templates)
        for gallery in client.list_galleries()
    ] == [("g", 1, 1)]
    with assert_raises_reason(NotFoundError):
        client.verify(load_photo(SUBJECT_A), gallery="g", subject_id=SUBJECT_A)
    for recreate in (
        lambda: client.enroll("g", SUBJECT_A, load_photo(SUBJECT_A, 2)),
        lambda: client.import_templates("g", [SUBJECT_A], make_unit_vectors(1)),
        lambda: client.create_gallery("brief"),
    ):
        with assert_raises_reason(AlreadyExistsError, "EXPIRY_PENDING"):
            recreate()
    advance_clock(-400 * DAY_SECONDS)
    expiring_server.service.maintenance.run_storage_tasks()
    assert get_candidate_ids(client) == [SUBJECT_A, SUBJECT_B]
    assert len(client.list_galleries()) == 2
    assert not get_expiry_entries(client)
    assert not expiring_server.settings.erasure_log_path.read_text()


def test_deletion_during_clock_jump_persists(expiring_server, advance_clock):
    advance_clock(400 * DAY_SECONDS)
    expiring_server.client.delete_subject("g", SUBJECT_A)
    expiring_server.client.delete_gallery("brief")
    advance_clock(-400 * DAY_SECONDS)
    assert [
        (gallery.name, gallery.subjects) for gallery in expiring_server.client.list_galleries()
    ] == [("g", 1)]


def test_sustained_clock_jump_erases_expired_data(expiring_server, advance_clock, monkeypatch):
    advance_clock(2 * DAY_SECONDS)
    monkeypatch.setattr(clock, "JUMP_CONFIRMATION_SECONDS", 0)
    expiring_server.service.maintenance.run_storage_tasks()
    wait_until(lambda: get_expiry_entries(expiring_server.client) == {("g", 1), ("brief", 0)})
    advance_clock(-2 * DAY_SECONDS)
    assert get_candidate_ids(expiring_server.client) == [SUBJECT_B]


def test_expired_subject_is_erased_immediately_with_stable_clock(empty_server):
    client = empty_server.client
    with assert_raises_reason(InvalidArgumentError, match="past"):
        client.enroll("g", "late", load_photo(SUBJECT_A), expires_at=make_expiry(-5))
    client.import_templates("g", ["a"], make_unit_vectors(1))
    client.update_subject("g", "a", expires_at=make_expiry(DAY_SECONDS))
    # Simulate reaching the expiry time.
    with empty_server.service.store.database.begin_write() as connection:
        connection.exec_driver_sql(f"UPDATE subjects SET expires_at = {time.time()}")
        connection.exec_driver_sql(f"UPDATE galleries SET next_expiry = {time.time()}")
    wait_until(lambda: get_expiry_entries(client) == {("g", 1)})
    assert client.import_templates("g", ["a"], make_unit_vectors(1)) == 1


def test_startup_with_wrong_clock_erases_no_subject(pipeline, tmp_path, advance_clock):
    with run_server(pipeline, tmp_path) as server:
        server.client.create_gallery("g")
        server.client.enroll(
            "g", SUBJECT_A, load_photo(SUBJECT_A), expires_at=make_expiry(DAY_SECONDS)
        )
    advance_clock(400 * DAY_SECONDS)
    for _ in range(2):  # The second run must not trust a timestamp stored by the first.
        with run_server(pipeline, tmp_path) as server:
            server.client.create_key(str(time.time()), ["match"])
            assert get_candidate_ids(server.client) == []
    advance_clock(-400 * DAY_SECONDS)
    with run_server(pipeline, tmp_path) as server:
        assert get_candidate_ids(server.client) == [SUBJECT_A]


def test_clock_delays_each_forward_jump_independently(monkeypatch):
    monotonic_time, jump = 0, 0
    fake_time = SimpleNamespace(
        monotonic=lambda: monotonic_time, time=lambda: 1000 + monotonic_time + jump
    )
    monkeypatch.setattr(clock, "time", fake_time)
    get_confirmed_time, offsets = clock.ErasureClock(1000).get_confirmed_time, []
    for step in (
        (5, 0),
        (10, DAY_SECONDS),
        (500, 2 * DAY_SECONDS),
        (609, 2 * DAY_SECONDS),
        (611, 2 * DAY_SECONDS),
        (1101, 2 * DAY_SECONDS),
        (1102, -DAY_SECONDS),
    ):
        monotonic_time, jump = step
        offsets.append(get_confirmed_time() - 1000 - monotonic_time)
    assert offsets == [0, 0, 0, 0, DAY_SECONDS, 2 * DAY_SECONDS, -DAY_SECONDS]
