import cv2
import numpy as np
import pytest
from sqlalchemy import delete, update

from standoff import InvalidArgumentError, NotFoundError
from standoff_models.detection.people import Crop
from standoff_models.encoding.enrollment import check_quality
from standoff_models.encoding.quality import QualityScores
from standoff_models.errors import QUALITY_FLAG_MESSAGES, UnusableImageError
from standoff_models.imaging.images import encode_jpeg, read_image
from standoff_models.modalities import Modality
from standoff_server.store.db import schema
from tests.support import ENROLLED, assert_raises_reason, load_photo, wait_until

SUBJECT_A, SUBJECT_B, SUBJECT_C = ENROLLED[:3]


def test_enroll_returns_per_photo_results_and_is_idempotent(client, gallery):
    two_faces = np.hstack([load_photo(SUBJECT_A, 1), load_photo(SUBJECT_B)])
    photos = [
        load_photo(SUBJECT_A),
        b"not a photo",
        two_faces,
        np.zeros((90, 90), np.uint8),
        load_photo(SUBJECT_A),
    ]
    results = client.enroll(gallery, SUBJECT_A, photos).photos
    assert [result.reason or result.status for result in results] == [
        *("enrolled", "BAD_IMAGE", "SEVERAL_FACES", "NO_FACE", "duplicate")
    ]
    retry_results = client.enroll(gallery, SUBJECT_A, photos).photos
    assert (retry_results[0].status, retry_results[0].photo_id) == (
        "duplicate",
        results[0].photo_id,
    )
    assert len(client.get_subject(gallery, SUBJECT_A).photos) == 1


def test_enroll_rejects_low_quality_photo_without_creating_subject(client, gallery):
    with assert_raises_reason(InvalidArgumentError, "POOR_QUALITY", "blurred"):
        client.enroll(gallery, SUBJECT_A, cv2.GaussianBlur(load_photo(SUBJECT_A), (0, 0), 5))
    with assert_raises_reason(InvalidArgumentError, "POOR_QUALITY", "px"):
        client.enroll(
            gallery, SUBJECT_A, cv2.resize(load_photo(SUBJECT_A), (40, 40), interpolation=3)
        )
    with assert_raises_reason(NotFoundError):
        client.get_subject(gallery, SUBJECT_A)


def test_enroll_rejects_misfiled_photo_unless_insist_is_set(client, gallery):
    client.enroll(gallery, SUBJECT_A, load_photo(SUBJECT_A))
    client.enroll(gallery, SUBJECT_B, load_photo(SUBJECT_B))
    with assert_raises_reason(InvalidArgumentError, "MISFILED", SUBJECT_B):
        client.enroll(gallery, SUBJECT_A, load_photo(SUBJECT_B, 1))
    mated, misfiled = client.enroll(
        gallery, SUBJECT_A, [load_photo(SUBJECT_A, 1), load_photo(SUBJECT_B, 1)]
    ).photos
    assert (mated.status, mated.matches_subject_id, mated.contradicts_subject) == (
        "enrolled",
        None,
        False,
    )
    assert (misfiled.reason, misfiled.matches_subject_id) == ("MISFILED", SUBJECT_B)
    assert len(client.get_subject(gallery, SUBJECT_A).photos) == 2
    assert client.list_flagged_photos(gallery).photos == []

    (forced,) = client.enroll(gallery, SUBJECT_A, load_photo(SUBJECT_B, 1), insist=True).photos
    assert (forced.matches_subject_id, forced.contradicts_subject) == (SUBJECT_B, True)
    (flagged,) = client.list_flagged_photos(gallery).photos
    assert (flagged.photo_id, flagged.reason) == (forced.photo_id, "MISFILED")


def test_enroll_cross_checks_photos_of_new_subject(client, gallery):
    client.enroll(gallery, SUBJECT_B, load_photo(SUBJECT_B))
    results = client.enroll(
        gallery, SUBJECT_A, [load_photo(SUBJECT_B, 1), load_photo(SUBJECT_A)]
    ).photos
    assert [result.reason or result.status for result in results] == ["MISFILED", "enrolled"]


def test_unchecked_photos_are_assessed_in_background(empty_server):
    client, store = empty_server.client, empty_server.service.store
    valid, low_quality = client.enroll(
        "g", SUBJECT_A, [load_photo(SUBJECT_A), load_photo(SUBJECT_A, 1)]
    ).photos
    client.enroll("g", SUBJECT_B, load_photo(SUBJECT_B))
    (misfiled,) = client.enroll(
        "g", SUBJECT_C, [load_photo(SUBJECT_C), load_photo(SUBJECT_B, 1)], insist=True
    ).photos[1:]
    with store.database.begin_write() as connection:
        crop = Crop.from_bytes(store.vault.get_values(connection, [valid.photo_id])[valid.photo_id])
        blurred = Crop(
            encode_jpeg(cv2.GaussianBlur(read_image(crop.jpeg), (0, 0), 12), 90), crop.landmarks
        )
        connection.execute(delete(schema.vault).where(schema.vault.c.id == low_quality.photo_id))
        store.vault.insert_values(connection, [(low_quality.photo_id, blurred.to_bytes())])
        connection.execute(update(schema.photos).values(flaw=None))
    wait_until(lambda: not client.list_flagged_photos("g").unchecked)
    flagged = {photo.photo_id: photo.reason for photo in client.list_flagged_photos("g").photos}
    assert flagged.pop(low_quality.photo_id) in QUALITY_FLAG_MESSAGES
    assert flagged.pop(misfiled.photo_id) == "MISFILED"
    assert not flagged


def test_low_quality_profile_face_is_rejected_for_pose():
    profile_quality = QualityScores(
        overall=0.2, size=90, sharpness=0.6, yaw=-50, roll=0, turbulence=None
    )
    with pytest.raises(UnusableImageError, match="turned"):
        check_quality(profile_quality, Modality.FACE)


def test_dry_run_stores_nothing(client, gallery):
    (result,) = client.enroll(gallery, SUBJECT_C, load_photo(SUBJECT_C), dry_run=True).photos
    assert result.quality.overall > 0.8
    assert client.get_gallery(gallery).subjects == 0


def test_enroll_rejects_probe_only_modality(client, gallery):
    with assert_raises_reason(InvalidArgumentError, match="for probes"):
        client.enroll(gallery, SUBJECT_A, load_photo(SUBJECT_A), modality="polarimetric")
