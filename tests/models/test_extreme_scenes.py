"""Face detection in scenes whose extremes would otherwise set the exposure or the contrast."""

import cv2
import numpy as np
import pytest

from standoff_models import thermal
from standoff_models.arrays import to_pixels
from standoff_models.detection.exposure import create_exposures
from standoff_models.detection.people import Crop, InputImage
from standoff_models.modalities import Modality
from standoff_models.simulation import emission
from standoff_models.simulation.canvas import Portrait
from tests.support import ENROLLED, PHOTO_PATHS, load_photo


def paste_face(subject_id, background_level, face_gain=1.0):
    frame = np.full((720, 1280, 3), background_level, np.uint8)
    frame[300:412, 800:892] = to_pixels(cv2.imread(str(PHOTO_PATHS[subject_id][0])) * face_gain)
    return frame


def encode_template(pipeline, modality, image):
    return pipeline.encode_probe(modality, [InputImage(image)]).template


@pytest.mark.parametrize(("background_level", "face_gain"), [(0, 1.0), (3, 1.4), (1, 0.4)])
def test_lit_face_is_found_in_black_frame(pipeline, background_level, face_gain):
    for subject_id in ENROLLED[:4]:
        frame = paste_face(subject_id, background_level, face_gain)
        expected = encode_template(pipeline, Modality.FACE, load_photo(subject_id))
        assert encode_template(pipeline, Modality.FACE, frame) @ expected > 0.6


def test_dark_face_is_found_beside_lamp(pipeline):
    frame = cv2.circle(paste_face(ENROLLED[0], 2, 0.06), (200, 150), 30, (255, 255, 255), -1)
    face = pipeline.modalities[Modality.FACE].locate_primary(InputImage(frame))
    assert 780 < face.box[0] < 830


def test_ordinary_photo_has_one_unchanged_exposure():
    photo = load_photo(ENROLLED[0])
    ((exposure, left, top),) = create_exposures(photo)
    assert exposure is photo
    assert (left, top) == (0, 0)


@pytest.fixture(scope="module")
def thermal_counts(pipeline):
    """Return a simulated 16-bit frame in hundredths of a kelvin, as a Lepton core gives."""
    face = pipeline.modalities[Modality.FACE].locate_primary(InputImage(load_photo(ENROLLED[0])))
    portrait = Portrait.from_image(face.image, face.landmarks)
    celsius = emission.render_thermal_image(portrait, np.random.default_rng(0))
    padded = cv2.copyMakeBorder(celsius, 24, 24, 64, 64, cv2.BORDER_REPLICATE)
    return ((padded + 273.15) * 100).astype(np.uint16)


@pytest.mark.parametrize("row_count", [1, 2, 3])
@pytest.mark.parametrize("is_header", [True, False])
@pytest.mark.parametrize("nonzero_fraction", [0.1, 1])
def test_telemetry_rows_are_masked(thermal_counts, row_count, is_header, nonzero_fraction):
    rng, shape = np.random.default_rng(0), (row_count, thermal_counts.shape[1])
    rows = rng.integers(2**16, size=shape, dtype=np.uint16) * (rng.random(shape) < nonzero_fraction)
    frame = np.vstack([rows, thermal_counts] if is_header else [thermal_counts, rows])
    counts = thermal.read_thermal(frame)
    assert (counts.min(), counts.max()) == (thermal_counts.min(), thermal_counts.max())
    assert np.array_equal(counts[row_count:] if is_header else counts[:-row_count], thermal_counts)


def test_thermal_frame_without_telemetry_is_unchanged(thermal_counts):
    assert np.array_equal(thermal.read_thermal(thermal_counts), thermal_counts)


def test_thermal_face_is_enrolled_beside_very_hot_object(pipeline, thermal_counts):
    frame = thermal_counts.copy()
    frame[40:60, 10:30] = 65_000
    plain, beside_object = (
        pipeline.encode_enrollment_photo(Modality.THERMAL, InputImage(counts))
        for counts in (thermal_counts, frame)
    )
    ((space, expected),) = plain.templates.items()
    assert beside_object.templates[space] @ expected > 0.85
    crop = Crop.from_bytes(beside_object.crop)
    assert pipeline.encode_stored_crop(Modality.THERMAL, space, crop) @ expected > 0.85
