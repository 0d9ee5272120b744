"""Retention, listing, decision and erasure of reviews, through the SDK."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from sqlalchemy import select

from standoff import (
    AlreadyExistsError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    TrackFrame,
)
from standoff_server.settings import Settings
from standoff_server.store import clock
from standoff_server.store.backup.create import create_backup
from standoff_server.store.backup.restore import restore_backup
from standoff_server.store.db import schema
from standoff_server.store.repositories import subject_search
from tests.console.support import create_review, populate_gallery
from tests.support import (
    ENROLLED,
    NON_MATED,
    assert_raises_reason,
    load_photo,
    make_unit_vectors,
    read_all_files,
    run_server,
    wait_until,
)

ANN, BOB, CAT = ENROLLED[:3]


def test_matches_are_not_retained_by_default(http_server):
    client = http_server.client
    assert client.create_gallery("no-retention").review_seconds == 0
    client.enroll("no-retention", ANN, load_photo(ANN))
    assert client.identify("no-retention", load_photo(ANN)).match
    client.update_gallery("no-retention", review_seconds=3600)
    assert client.list_reviews("no-retention") == []
    client.delete_gallery("no-retention")


def test_review_contains_match_scores_crops_and_metadata(http_server, review_gallery):
    client = http_server.client
    client.enroll(review_gallery, ANN, load_photo(ANN, 1))
    match = client.identify(review_gallery, load_photo(ANN), camera="north gate").match
    (review,) = client.list_reviews(review_gallery)
    assert (review.subject_id, review.camera, review.state) == (ANN, "north gate", "waiting")
    assert (review.photo_id, review.score) == (match.photo_id, match.score)
    assert review.false_match_probability == match.false_match_probability
    assert (review.expires_at - review.time).total_seconds() == pytest.approx(3600)

    comparison = client.get_review(review_gallery, review.id)
    assert comparison.metadata == {"badge": ANN.upper()}
    assert len(comparison.photos) == 2 and comparison.photos[0].photo_id == match.photo_id
    assert comparison.photos[0].crop == client.get_photo(review_gallery, ANN, match.photo_id)
    assert client.identify(review_gallery, comparison.picture).match.subject_id == ANN


def test_each_matching_rpc_retains_matches_but_no_non_mated_probes(http_server, review_gallery):
    client, non_mated_probe = http_server.client, load_photo(NON_MATED[0])
    client.identify(review_gallery, non_mated_probe, camera="one")
    client.identify_many(review_gallery, [load_photo(ANN), non_mated_probe], camera="many")
    client.identify_all(
        review_gallery, np.hstack([load_photo(BOB), non_mated_probe]), camera="crowd"
    )
    client.verify(load_photo(CAT), gallery=review_gallery, subject_id=CAT, camera="door")
    client.verify(non_mated_probe, gallery=review_gallery, subject_id=CAT, camera="door")
    client.verify(non_mated_probe, non_mated_probe, camera="pair")
    frames = [TrackFrame("stream", "1", load_photo(ANN))] * 3 + [
        TrackFrame("stream", "2", non_mated_probe)
    ]
    list(client.identify_stream(review_gallery, frames))
    list(
        client.watch(
            review_gallery, [load_photo(BOB)] * 12 + [non_mated_probe] * 12, camera="watched"
        )
    )
    retained = [
        (review.camera, review.subject_id) for review in client.list_reviews(review_gallery)
    ]
    assert retained[::-1] == [
        ("many", ANN),
        ("crowd", BOB),
        ("door", CAT),
        ("stream", ANN),
        ("watched", BOB),
    ]


def test_status_lists_only_cameras_in_key_scope(http_server, review_gallery):
    released = threading.Event()

    def generate_frames():
        yield from [load_photo(ANN)] * 12
        released.wait(60)

    scoped_secret = http_server.create_key("review", galleries=["elsewhere"])[1]
    with ThreadPoolExecutor(1) as pool, http_server.server.connect(scoped_secret) as scoped_client:
        watch_future = pool.submit(
            list, http_server.client.watch(review_gallery, generate_frames(), camera="gate")
        )
        try:
            wait_until(lambda: http_server.client.status().cameras)
            assert [(c.gallery, c.camera) for c in http_server.client.status().cameras] == [
                (review_gallery, "gate")
            ]
            assert scoped_client.status().cameras == []
        finally:
            released.set()
        watch_future.result()


def test_reviews_are_filtered_paginated_and_counted(empty_server):
    client, review_gallery = empty_server.client, "g"
    populate_gallery(client, review_gallery)
    first, second, third = (
        create_review(client, review_gallery, name, camera)
        for name, camera in ((ANN, "gate"), (BOB, "gate"), (ANN, "yard"))
    )
    client.reject_review(review_gallery, second.id)

    def list_review_ids(**filters):
        return [review.id for review in client.list_reviews(review_gallery, **filters)]

    boundary_time = second.time - timedelta(microseconds=2)
    assert (
        list_review_ids(subject_id=ANN) == list_review_ids(state="waiting") == [third.id, first.id]
    )
    assert list_review_ids(camera="gate") == [second.id, first.id]
    assert (list_review_ids(since=boundary_time), list_review_ids(until=boundary_time)) == (
        [third.id, second.id],
        [first.id],
    )
    assert list_review_ids(subject_id="nobody") == []
    assert list_review_ids(page_size=1) == [third.id, second.id, first.id]
    page, token = client.list_reviews_page(review_gallery, page_size=2)
    assert len(page) == 2
    assert client.list_reviews_page(review_gallery, page_token=token) == ([first], 0)
    summary = client.summarize_reviews(review_gallery)
    assert (summary.waiting, summary.confirmed, summary.rejected) == (2, 0, 1)
    by_camera = [(each.camera, each.waiting, each.rejected) for each in summary.cameras]
    assert by_camera == [("gate", 1, 1), ("yard", 1, 0)]


def test_exactly_one_concurrent_review_decision_succeeds(http_server, review_gallery):
    review = create_review(http_server.client, review_gallery, ANN)

    def submit_decision(index):
        with http_server.server.connect(http_server.create_key("review")[1]) as reviewer:
            decide_review = reviewer.reject_review if index % 2 else reviewer.confirm_review
            try:
                decided_review = decide_review(review_gallery, review.id, f"note {index}")
            except AlreadyExistsError as error:
                return error.reason
            assert (
                decide_review(review_gallery, review.id, f"note {index}") == decided_review
            )  # The call is idempotent.
            return decided_review

    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(submit_decision, range(4)))
    assert outcomes.count("ALREADY_DECIDED") == 3
    assert http_server.client.get_review(review_gallery, review.id).review in outcomes


def test_invalid_review_decision_leaves_review_unchanged(http_server, review_gallery):
    review = create_review(http_server.client, review_gallery, ANN)
    with assert_raises_reason(InvalidArgumentError, match="2,000 characters"):
        http_server.client.reject_review(review_gallery, review.id, "x" * 2001)
    with assert_raises_reason(NotFoundError, "REVIEW_NOT_FOUND"):
        http_server.client.reject_review(review_gallery, 2**64 - 1)
    http_server.client.create_gallery("other", review_seconds=3600)
    with assert_raises_reason(NotFoundError, "REVIEW_NOT_FOUND"):
        http_server.client.reject_review("other", review.id)
    http_server.client.delete_gallery("other")
    assert http_server.client.list_reviews(review_gallery) == [review]


def test_review_role_is_limited_to_reviews_and_audited(http_server, review_gallery):
    review = create_review(http_server.client, review_gallery, ANN)
    name, secret = http_server.create_key("review")
    with http_server.server.connect(secret) as reviewer:
        reviewer.get_review(review_gallery, review.id)
        reviewer.confirm_review(review_gallery, review.id, "the same scar")
        for forbidden_call in (
            lambda: reviewer.identify(review_gallery, load_photo(ANN)),
            lambda: reviewer.list_subjects(review_gallery),
            lambda: reviewer.export_templates(review_gallery),
        ):
            with assert_raises_reason(PermissionDeniedError):
                forbidden_call()
    view_entry, decision_entry = http_server.client.query_audit(
        gallery=review_gallery, subject_id=ANN, key=name
    )
    assert (view_entry.action, view_entry.camera) == ("GetReview", "gate") and view_entry.involved[
        "crop"
    ]
    assert (decision_entry.action, decision_entry.outcome) == ("DecideReview", "confirmed")
    assert "scar" not in repr(decision_entry)


def test_subject_search_matches_ids_and_metadata_values(empty_server, monkeypatch):
    client, review_gallery = empty_server.client, "g"
    populate_gallery(client, review_gallery, subject_count=1)
    metadata_by_id = {
        "x17-b": {"name": "José Müller", "badge": 40017},
        "x17": {"name": "Nam Tran", "rooms": [{"wing": 'the "East" wing'}]},
    }
    client.import_templates(review_gallery, list(metadata_by_id), make_unit_vectors(2))
    for name, metadata in metadata_by_id.items():
        client.update_subject(review_gallery, name, metadata=metadata)

    def find_subject_ids(query):
        names, token = [], 0
        while True:
            page, token = client.find_subjects_page(review_gallery, query, token, page_size=1)
            names += [subject.subject_id for subject in page]
            if not token:
                return names

    assert find_subject_ids("x17") == ["x17", "x17-b"]
    assert find_subject_ids("MULLER josé") == find_subject_ids("4001") == ["x17-b"]
    assert find_subject_ids("nam") == find_subject_ids('"east"') == ["x17"]
    client.import_templates(
        review_gallery, [f"p{index}" for index in range(1001)], make_unit_vectors(1001, seed=1)
    )
    monkeypatch.setattr(subject_search, "_TIME_LIMIT_SECONDS", -1)
    assert client.find_subjects_page(review_gallery, "P1000")[0] == [] and find_subject_ids(
        "P1000"
    ) == ["p1000"]
    assert find_subject_ids("%") == find_subject_ids("nam müller") == []
    with assert_raises_reason(NotFoundError, "PHOTO_NOT_FOUND"):
        client.get_photo(
            review_gallery, "x17", client.get_subject(review_gallery, ANN).photos[0].id
        )


def sample_fragments(server, review):
    """Return byte fragments of a review's crop and note, each far shorter than a database page."""
    crop = server.client.get_review("g", review.id).picture
    fragments = [crop[offset : offset + 32] for offset in range(700, len(crop) - 32, 900)]
    return [*fragments, *([review.note.encode()] if review.note else [])]


def find_stored_fragments(server, fragments):
    """Return the `fragments` that occur in a file of the data directory or in a slot."""
    with server.service.store.database.begin_read() as connection:
        rows = b"".join(connection.scalars(select(schema.slots.c.data)))
    stored = read_all_files(server.settings.data) + rows
    return [fragment for fragment in fragments if fragment in stored]


def test_erased_review_leaves_no_bytes_in_storage(empty_server, advance_clock, monkeypatch):
    monkeypatch.setattr(clock, "JUMP_CONFIRMATION_SECONDS", 0)
    client = empty_server.client
    populate_gallery(client, "g")

    def create_confirmed_review(name, variant):
        review = create_review(client, "g", name, variant=variant)
        review = client.confirm_review("g", review.id, f"a note about variant {variant}")
        fragments = sample_fragments(empty_server, review)
        assert len(find_stored_fragments(empty_server, fragments)) >= len(fragments) - 2
        return fragments

    retained_fragments = create_confirmed_review(CAT, 0)
    rejected = create_review(client, "g", ANN, variant=1)
    fragments = sample_fragments(empty_server, rejected)
    client.reject_review("g", rejected.id)
    assert (
        not find_stored_fragments(empty_server, fragments)
        and client.get_review("g", rejected.id).picture is None
    )

    fragments = create_confirmed_review(BOB, 2)
    client.delete_subject("g", BOB)
    assert not find_stored_fragments(empty_server, fragments) and find_stored_fragments(
        empty_server, retained_fragments
    )

    advance_clock(3601)
    assert client.list_reviews("g") == []
    wait_until(lambda: not find_stored_fragments(empty_server, retained_fragments))

    fragments = create_confirmed_review(ANN, 3)
    client.update_gallery("g", review_seconds=0)
    assert client.list_reviews("g") == []
    wait_until(lambda: not find_stored_fragments(empty_server, fragments))

    client.update_gallery("g", review_seconds=3600)
    fragments = create_confirmed_review(CAT, 4)
    client.update_subject("g", CAT, expires_at=datetime.now(UTC) + timedelta(seconds=5000))
    advance_clock(2000)
    wait_until(lambda: not find_stored_fragments(empty_server, fragments))

    fragments = create_confirmed_review(ANN, 5)
    client.delete_gallery("g")
    assert not find_stored_fragments(empty_server, fragments)


def test_backup_and_restore_exclude_reviews(pipeline, tmp_path):
    backup_path = tmp_path / "backup"
    with run_server(pipeline, tmp_path / "old") as old:
        old.client.create_gallery("g")
        populate_gallery(old.client, "g", subject_count=1)
        review = old.client.confirm_review(
            "g", create_review(old.client, "g", ANN).id, "a private note"
        )
        fragments = sample_fragments(old, review)
        create_backup(old.settings, backup_path)
    assert not any(fragment in backup_path.read_bytes() for fragment in fragments)
    restore_backup(Settings(data=tmp_path / "new"), backup_path, [])
    with run_server(pipeline, tmp_path / "new") as new:
        assert new.client.list_reviews("g") == [] and not find_stored_fragments(new, fragments)
        assert create_review(new.client, "g", ANN).state == "waiting"


def test_reviews_are_encrypted_at_rest(pipeline, tmp_path):
    (tmp_path / "key").write_text(os.urandom(32).hex())
    with run_server(pipeline, tmp_path / "data", encryption_key=tmp_path / "key") as server:
        client = server.client
        client.create_gallery("g")
        populate_gallery(client, "g", subject_count=1)
        review = client.confirm_review("g", create_review(client, "g", ANN).id, "a private note")
        assert not find_stored_fragments(server, sample_fragments(server, review))
        assert client.list_reviews("g", camera="gate") == [review]
        assert client.find_subjects_page("g", ANN[1:])[0][0].subject_id == ANN
