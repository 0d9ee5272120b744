"""Conditional and partial updates, renaming and merging."""

from datetime import UTC, datetime

import numpy as np
import pytest

from standoff import (
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
)
from standoff_server.settings import Settings
from standoff_server.store.backup.create import create_backup
from standoff_server.store.backup.restore import restore_backup
from standoff_server.store.db.text_folding import fold_text
from tests.support import (
    ENROLLED,
    assert_raises_reason,
    load_photo,
    make_unit_vectors,
    read_all_files,
    run_server,
)

DISTANT_EXPIRY = datetime(2200, 1, 1, tzinfo=UTC)


def assert_stale():
    return assert_raises_reason(FailedPreconditionError, "REVISION_MISMATCH")


def test_stale_gallery_write_changes_nothing(client, gallery):
    stale = client.get_gallery(gallery).revision
    client.import_templates(gallery, ["a", "b"], make_unit_vectors(2))
    current = client.update_gallery(gallery, review_seconds=60, if_revision=stale)
    assert client.update_gallery(gallery, review_seconds=60, if_revision=stale) == current
    with assert_stale():
        client.update_gallery(gallery, review_seconds=0, if_revision=stale)
    for condition in ({"if_revision": stale}, {"if_subjects": 0}):
        with assert_stale():
            client.delete_gallery(gallery, **condition)
    assert client.get_gallery(gallery) == current
    client.delete_gallery(gallery, if_revision=current.revision, if_subjects=2)
    assert client.create_gallery(gallery).revision not in (stale, current.revision)


def test_stale_subject_write_changes_nothing(client, gallery):
    client.import_templates(gallery, ["a"], make_unit_vectors(1))
    stale = client.update_subject(gallery, "a", metadata={"team": "day", "note": None}).revision
    current = client.update_subject(gallery, "a", expires_at=DISTANT_EXPIRY, if_revision=stale)
    assert (
        client.update_subject(gallery, "a", expires_at=DISTANT_EXPIRY, if_revision=stale) == current
    )
    with assert_stale():
        client.update_subject(gallery, "a", metadata={}, if_revision=stale)
    with assert_stale():
        client.rename_subject(gallery, "a", "b", if_revision=stale)
    with assert_stale():
        client.delete_subject(gallery, "a", if_revision=stale)
    assert client.get_subject(gallery, "a") == current

    patched = client.update_subject(gallery, "a", metadata_patch={"team": None, "floor": 1})
    assert (patched.metadata, patched.expires_at) == ({"note": None, "floor": 1}, DISTANT_EXPIRY)
    with assert_raises_reason(InvalidArgumentError, match="cannot both"):
        client.update_subject(gallery, "a", metadata={}, metadata_patch={"floor": 2})
    client.delete_subject(gallery, "a", if_revision=patched.revision)
    client.import_templates(gallery, ["a"], make_unit_vectors(1))
    with assert_stale():
        client.delete_subject(gallery, "a", if_revision=patched.revision)


def test_renamed_subject_keeps_history_and_old_id_is_erased(server, client, gallery, run_cli):
    client.update_gallery(gallery, sighting_seconds=60)
    client.enroll(gallery, "misspelled-id", photo := load_photo(ENROLLED[0]), metadata={"n": 1})
    client.import_templates(gallery, ["other"], make_unit_vectors(1))
    before = client.get_subject(gallery, "misspelled-id")
    client.identify(gallery, photo)
    with assert_raises_reason(AlreadyExistsError, match="merge"):
        client.rename_subject(gallery, "misspelled-id", "other")
    assert (
        run_cli("subjects", "rename", "misspelled-id", "--to", "new", "--gallery", gallery)[0] == 0
    )
    after = client.get_subject(gallery, "new")
    assert (after.photos, after.metadata) == (before.photos, before.metadata)
    assert client.identify(gallery, photo).match.subject_id == "new"
    assert len(client.list_sightings(gallery, subject_id="new")) == 2
    assert client.query_audit(gallery=gallery, subject_id="new")[0].action == "Enroll"
    assert b"misspelled-id" not in read_all_files(server.settings.data)


def test_merge_moves_photos_matches_and_audit_trail(empty_server, run_cli):
    client = empty_server.client
    client.update_gallery("g", sighting_seconds=60, review_seconds=60)
    client.enroll("g", "first", photo := load_photo(ENROLLED[0]), metadata={"a": 1, "b": 1})
    vectors = make_unit_vectors(3)
    client.import_templates("g", ["first", "second", "second", "third"], vectors[[0, 0, 1, 2]])
    client.update_subject("g", "third", metadata={"b": 3}, expires_at=DISTANT_EXPIRY)
    assert client.identify("g", photo).match.subject_id == "first"
    first = client.get_subject("g", "first")

    assert len(client.merge_subjects("g", "first", "second").photos) == 3
    flags = "--gallery", "g", "--server", empty_server.address
    assert run_cli("subjects", "merge", "second", "--into", "third", *flags)[0] == 0
    (merged,) = client.list_subjects("g")
    assert (merged.metadata, merged.expires_at) == ({"a": 1, "b": 3}, DISTANT_EXPIRY)
    exported = client.export_templates("g")
    assert exported.subject_ids == ["third"] * 4
    np.testing.assert_allclose((vectors @ exported.vectors.T).max(1), 1, atol=1e-5)
    (candidate,) = client.identify("g", photo).candidates
    assert (candidate.subject_id, candidate.photo_id) == ("third", first.photos[0].id)
    assert len(client.list_sightings("g", subject_id="third")) == len(client.list_reviews("g")) == 2
    trail = client.query_audit(gallery="g", subject_id="third")
    assert trail[0].traced == {"enrolled": [first.pseudonym]}
    with assert_raises_reason(NotFoundError, "SUBJECT_NOT_FOUND"):
        client.merge_subjects("g", "first", "third")
    with assert_raises_reason(InvalidArgumentError, match="must differ"):
        client.merge_subjects("g", "third", "third")
    client.delete_subject("g", "third")
    assert client.query_audit(pseudonym=first.pseudonym)[-1].traced == {"erased": [first.pseudonym]}


def test_backup_from_before_merge_does_not_restore_erased_data(pipeline, tmp_path):
    with run_server(pipeline, tmp_path / "old") as server:
        client = server.client
        client.create_gallery("g")
        client.import_templates("g", ["a", "b", "c", "c", "d"], make_unit_vectors(5))
        erased_photo, kept_photo = client.get_subject("g", "c").photos
        create_backup(server.settings, tmp_path / "backup")
        client.merge_subjects("g", "a", "b")
        client.delete_subject("g", "b")
        client.merge_subjects("g", "c", "d")
        client.delete_photo("g", "d", erased_photo.id)
    erasure_logs = [server.settings.erasure_log_path]
    restore_backup(Settings(data=tmp_path / "new"), tmp_path / "backup", erasure_logs)
    with run_server(pipeline, tmp_path / "new") as server:
        assert [subject.subject_id for subject in server.client.list_subjects("g")] == ["c", "d"]
        assert server.client.get_subject("g", "c").photos == [kept_photo]


@pytest.mark.parametrize(
    ("stored", "typed"),
    [
        ("Søren ǾYE", "soren oye"),
        ("ŁUKASZ Đorđević", "lukasz dordevic"),
        ("O\u2019Neil D\u00b4Arcy Ka\u02bbiulani", "o'neil d'arcy ka'iulani"),
        ("Y\u0131ld\u0131z İnce", "yildiz ince"),
        ("Sæther\u2013Weiß", "saether-weiss"),
    ],
)
def test_find_folds_letters_and_punctuation(client, gallery, stored, typed):
    assert fold_text(stored) == typed
    client.import_templates(gallery, [stored, "other"], make_unit_vectors(2))
    subjects, _ = client.find_subjects_page(gallery, typed)
    assert [subject.subject_id for subject in subjects] == [stored]
