"""Rejection of faces in the wrong spectrum, and of distorted references and enrollment photos."""

import cv2
import numpy as np
import pytest

from benchmarks.false_alarms import add_fisheye
from standoff import InvalidArgumentError
from standoff_models.arrays import to_pixels
from standoff_models.detection.people import InputImage
from standoff_models.modalities import Modality
from tests.support import ENROLLED, assert_raises_reason, load_photo

SAMPLE_IDS = ENROLLED[:6]


@pytest.fixture(scope="module")
def thermal_paths(shared_data):
    """Return one real thermal photo of each of six people."""
    directory = shared_data("puj-thermal") / "GalleryPristine"
    return [min(directory.glob(f"S{person:02}_*")) for person in range(1, 7)]


@pytest.fixture(scope="module")
def color_paths(shared_data):
    return sorted(shared_data("london").glob("*/neutral.jpg"))[:6]


def test_thermal_photo_is_not_enrolled_as_face(client, gallery, thermal_paths):
    for path in thermal_paths:
        with assert_raises_reason(InvalidArgumentError, "WRONG_MODALITY", "modality 'thermal'"):
            client.enroll(gallery, path.name, path)
        client.enroll(gallery, path.name, path, modality="thermal")


def test_visible_photo_is_not_enrolled_as_thermal(client, gallery, color_paths):
    for photo in (*color_paths, *map(load_photo, SAMPLE_IDS)):
        with assert_raises_reason(InvalidArgumentError, "WRONG_MODALITY", "modality 'face'"):
            client.enroll(gallery, "a", photo, modality="thermal")


def test_probe_and_reference_of_wrong_spectrum_are_rejected(client, thermal_paths):
    visible_photo = load_photo(ENROLLED[0])
    for call in (
        lambda: client.identify("staff", thermal_paths[0]),
        lambda: client.identify("staff", visible_photo, modality="thermal"),
        lambda: client.verify(visible_photo, thermal_paths[0]),
    ):
        with assert_raises_reason(InvalidArgumentError, "WRONG_MODALITY"):
            call()


def test_simulated_near_infrared_photo_is_a_face(client, gallery, color_paths):
    for path in color_paths:
        pale_red_channel = to_pixels(255 * (cv2.imread(str(path))[..., 2] / 255) ** 0.7)
        client.enroll(gallery, path.parent.name, pale_red_channel)


def test_stored_thermal_photo_is_flagged_under_face_modality(pipeline, thermal_paths):
    face = pipeline.modalities[Modality.FACE].locate_primary(
        InputImage(thermal_paths[0].read_bytes())
    )
    assert (
        pipeline.find_quality_issue(Modality.FACE, face.extract_crop()).reason == "WRONG_MODALITY"
    )


def test_fisheye_reference_is_mostly_undecided(client):
    def count_undecided(photos):
        pairs = zip(photos, np.roll(photos, 1, axis=0), strict=True)
        return sum(client.verify(*pair, fmr=0.01).decision == "undecided" for pair in pairs)

    photos = [load_photo(subject_id) for subject_id in ENROLLED[:12]]
    assert count_undecided(photos) == 0
    assert count_undecided([*map(add_fisheye, photos)]) >= 8


def test_distorted_photo_is_not_enrolled(client, gallery):
    with assert_raises_reason(InvalidArgumentError, "DISTORTED"):
        client.enroll(gallery, "a", add_fisheye(load_photo(ENROLLED[0])))


def test_squeezed_photo_is_not_enrolled(client, gallery, color_paths):
    squeezed = [cv2.resize(cv2.imread(str(path)), None, fx=0.5, fy=1) for path in color_paths[1:4]]
    photos = client.enroll(gallery, "a", [color_paths[0], *squeezed]).photos
    assert [photo.reason for photo in photos] == ["", *["DISTORTED"] * 3]
