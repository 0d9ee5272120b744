"""Enrollment of several people under one id, of one person under several, and of clips."""

from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from sqlalchemy import update

from standoff import AlreadyExistsError, Clip, InvalidArgumentError, NotFoundError
from standoff_server.store.db import schema
from tests.support import ENROLLED, assert_raises_reason, encode_image, load_photo, wait_until

ALICE, BOB, CAROL = ENROLLED[:3]


def load_photos(subject_id, *indices):
    return [load_photo(subject_id, index) for index in indices]


def get_outcomes(enrollment):
    return [photo.reason or photo.status for photo in enrollment.photos]


def write_clip(path, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", 10, width=180, height=180, bit_rate=2_000_000)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "bgr24")))
        container.mux(stream.encode())
    return path


def load_thermal_photos(shared_data, person):
    return sorted((shared_data("puj-thermal") / "GalleryPristine").glob(f"S{person:02}_*"))


@pytest.mark.parametrize(("alice_count", "bob_count"), [(1, 1), (2, 2), (3, 1)])
def test_call_with_two_people_is_refused(client, gallery, alice_count, bob_count):
    photos = load_photos(ALICE, *range(alice_count)) + load_photos(BOB, *range(bob_count))
    with assert_raises_reason(InvalidArgumentError, "SEVERAL_PEOPLE"):
        client.enroll(gallery, "a", photos)
    assert client.get_gallery(gallery).subjects == 0
    assert set(get_outcomes(client.enroll(gallery, "a", photos, insist=True))) == {"enrolled"}


def test_single_outlier_among_many_photos_is_refused_alone(client, gallery):
    enrollment = client.enroll(gallery, "a", [load_photo(BOB), *load_photos(ALICE, 0, 1, 2, 3)])
    assert get_outcomes(enrollment) == ["SEVERAL_PEOPLE", *["enrolled"] * 4]


def test_stored_photo_selects_the_person_to_enroll(client, gallery):
    client.enroll(gallery, "a", load_photo(ALICE))
    enrollment = client.enroll(gallery, "a", [*load_photos(BOB, 0, 1), load_photo(ALICE, 1)])
    assert get_outcomes(enrollment) == ["SEVERAL_PEOPLE", "SEVERAL_PEOPLE", "enrolled"]


def test_new_photos_do_not_vouch_for_each_other(client, gallery):
    client.enroll(gallery, "a", load_photo(ALICE))
    results = client.enroll(gallery, "a", load_photos(BOB, 0, 1), dry_run=True).photos
    assert [result.contradicts_subject for result in results] == [True, True]


def test_dry_run_reports_each_conflict_with_the_photo_to_show(client, gallery):
    (stored,) = client.enroll(gallery, "c", load_photo(CAROL)).photos
    photos = [load_photo(ALICE), Path("missing.jpg"), load_photo(BOB), load_photo(CAROL, 1)]
    alice, missing, bob, carol = client.enroll(
        gallery, "a", photos, dry_run=True, insist=True
    ).photos
    assert (alice.conflict, alice.conflicting_input_index) == ("SEVERAL_PEOPLE", 2)
    assert (bob.conflict, bob.conflicting_input_index) == ("SEVERAL_PEOPLE", 0)
    assert (missing.reason, missing.input_index) == ("BAD_FILE", 1)
    assert (carol.conflict, carol.matches_photo_id) == ("MISFILED", stored.photo_id)
    assert carol.crop.startswith(b"\xff\xd8")
    assert client.get_gallery(gallery).subjects == 1


def test_clip_enrolls_its_best_frames_once(client, gallery):
    blank = np.zeros((180, 180, 3), np.uint8)
    clip = Clip([blank, *load_photos(ALICE, 0, 1, 2, 3), blank])
    first, second = (client.enroll(gallery, "a", clip).photos for _ in range(2))
    assert [(photo.status, 1 <= photo.frame_index <= 4) for photo in first] == [
        ("enrolled", True)
    ] * 3
    assert [(photo.status, photo.photo_id) for photo in second] == [
        ("duplicate", photo.photo_id) for photo in first
    ]
    with assert_raises_reason(InvalidArgumentError, "NO_FACE"):
        client.enroll(gallery, "b", Clip([blank]))


def test_clip_with_tailgater_is_refused(client, gallery, tmp_path):
    one_after_another = write_clip(
        tmp_path / "door.mp4", [*load_photos(ALICE, 0, 1, 2, 3) * 2, load_photo(BOB)]
    )
    side_by_side = Clip([np.hstack([load_photo(ALICE), load_photo(BOB)]), load_photo(BOB, 1)])
    for clip in (one_after_another, one_after_another.read_bytes(), side_by_side):
        with assert_raises_reason(InvalidArgumentError, "SEVERAL_PEOPLE", "clip"):
            client.enroll(gallery, "a", clip)
    assert client.get_gallery(gallery).subjects == 0


def test_enroll_command_takes_clips_and_refuses_mixed_directory(run_cli, client, gallery):
    write_clip(Path("people/a/walk.mp4"), load_photos(ALICE, 0, 1, 2, 3))
    Path("people/b").mkdir()
    for name, subject_id in (("1.png", BOB), ("2.png", CAROL)):
        Path("people/b", name).write_bytes(encode_image(load_photo(subject_id)))
    stdout = run_cli("enroll", "people", "--gallery", gallery)[1]
    assert "1 enrolled, 0 duplicate, 2 refused" in stdout
    assert "another person than b/2.png" in Path("standoff-refused.csv").read_text()
    stdout = run_cli("enroll", "people", "--gallery", gallery, "--sync", "--yes")[1]
    assert "1 duplicate" in stdout
    (subject,) = client.list_subjects(gallery)
    assert (subject.subject_id, len(subject.photos)) == ("a", 3)


def test_sync_keeps_subject_whose_new_id_was_refused(run_cli, client, gallery):
    client.enroll(gallery, "old", load_photo(ALICE))
    Path("people").mkdir()
    Path("people/new.png").write_bytes(encode_image(load_photo(ALICE, 1)))
    Path("people/b.png").write_bytes(encode_image(load_photo(BOB)))
    run_cli("enroll", "people", "--gallery", gallery, "--sync", "--yes", "--erase-up-to", 1)
    assert [subject.subject_id for subject in client.list_subjects(gallery)] == ["old", "b"]


def test_enrolled_face_is_misfiled_under_new_id(client, gallery):
    client.enroll(gallery, "a", load_photo(ALICE))
    for photos in (load_photo(ALICE), load_photos(ALICE, 1, 2)):
        with assert_raises_reason(InvalidArgumentError, "MISFILED", "'a'"):
            client.enroll(gallery, "new", photos)
    (stored,) = client.enroll(gallery, "new", load_photo(ALICE, 1), insist=True).photos
    (flagged,) = client.list_flagged_photos(gallery).photos
    assert (flagged.photo_id, flagged.matches_subject_id) == (stored.photo_id, "a")


def test_enrolled_face_is_misfiled_under_subject_without_face_photo(client, gallery):
    client.enroll(gallery, "a", load_photo(ALICE))
    (photo,) = client.enroll(gallery, "b", load_photo(BOB)).photos
    client.delete_photo(gallery, "b", photo.photo_id)
    with assert_raises_reason(InvalidArgumentError, "MISFILED"):
        client.enroll(gallery, "b", load_photo(ALICE, 1))


def test_thermal_conflicts_are_refused(client, gallery, shared_data):
    first, second, third = (load_thermal_photos(shared_data, person) for person in (1, 2, 3))
    enrollment = client.enroll(gallery, "a", first[:3], modality="thermal")
    assert get_outcomes(enrollment) == ["enrolled"] * 3
    with assert_raises_reason(InvalidArgumentError, "MISFILED", "'a'"):
        client.enroll(gallery, "b", first[3], modality="thermal")
    with assert_raises_reason(InvalidArgumentError, "SEVERAL_PEOPLE"):
        client.enroll(gallery, "b", [*second[:2], *third[:2]], modality="thermal")


def test_stored_duplicate_identity_is_flagged_until_its_match_is_erased(empty_server):
    client = empty_server.client
    (original,) = client.enroll("g", "a", load_photo(ALICE)).photos
    client.enroll("g", "b", load_photo(BOB))
    copies = client.enroll("g", "copy", load_photos(ALICE, 1, 2), insist=True).photos
    with empty_server.service.store.database.begin_write() as connection:
        connection.execute(update(schema.photos).values(flaw=None, matched_photo_id=None))
    wait_until(lambda: not client.list_flagged_photos("g").unchecked)
    assert [
        (photo.photo_id, photo.reason, photo.matches_subject_id, photo.matches_photo_id)
        for photo in client.list_flagged_photos("g").photos
    ] == [(copy.photo_id, "MISFILED", "a", original.photo_id) for copy in copies]
    client.delete_subject("g", "a")
    wait_until(lambda: not client.list_flagged_photos("g").photos)


def run_before_commit(server, monkeypatch, action):
    """Run `action` once, between the next enrollment's checks and its write transaction."""
    gallery_service = server.service.gallery_service
    begin_change = gallery_service.begin_change

    def run_action_first(*arguments, **options):
        monkeypatch.setattr(gallery_service, "begin_change", begin_change)
        action()
        return begin_change(*arguments, **options)

    monkeypatch.setattr(gallery_service, "begin_change", run_action_first)


def test_concurrent_enrollment_under_two_ids_stores_one(server, client, gallery, monkeypatch):
    run_before_commit(
        server, monkeypatch, lambda: client.enroll(gallery, "b", load_photo(ALICE, 1))
    )
    with assert_raises_reason(InvalidArgumentError, "MISFILED", "'b'"):
        client.enroll(gallery, "a", load_photo(ALICE))
    assert client.get_gallery(gallery).subjects == 1


def test_if_pseudonym_does_not_recreate_erased_subject(server, client, gallery, monkeypatch):
    pseudonym = client.enroll(gallery, "a", load_photo(ALICE)).pseudonym
    client.enroll(gallery, "a", load_photo(ALICE, 1), if_pseudonym=pseudonym)
    run_before_commit(server, monkeypatch, lambda: client.delete_subject(gallery, "a"))
    with assert_raises_reason(NotFoundError, "SUBJECT_NOT_FOUND"):
        client.enroll(gallery, "a", load_photo(ALICE, 2), if_pseudonym=pseudonym)
    assert client.get_gallery(gallery).subjects == 0
    client.enroll(gallery, "a", load_photo(BOB))
    with assert_raises_reason(NotFoundError, "SUBJECT_NOT_FOUND"):
        client.enroll(gallery, "a", load_photo(ALICE, 2), if_pseudonym=pseudonym)


def test_if_new_rejects_concurrently_created_subject(server, client, gallery, monkeypatch):
    run_before_commit(server, monkeypatch, lambda: client.enroll(gallery, "a", load_photo(BOB)))
    with assert_raises_reason(AlreadyExistsError):
        client.enroll(gallery, "a", load_photo(ALICE), if_new=True)
    assert len(client.get_subject(gallery, "a").photos) == 1


def test_retry_of_if_new_enrollment_succeeds(client, gallery, monkeypatch):
    with monkeypatch.context() as patch:  # Both calls get one idempotency key, as retries do.
        patch.setattr("standoff.client.os", SimpleNamespace(urandom=bytes))
        results = [client.enroll(gallery, "a", load_photo(ALICE), if_new=True) for _ in range(2)]
    assert [get_outcomes(result) for result in results] == [["enrolled"], ["duplicate"]]
    with assert_raises_reason(AlreadyExistsError):
        client.enroll(gallery, "a", load_photo(ALICE), if_new=True)
