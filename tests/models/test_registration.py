import cv2
import numpy as np

from standoff_models.encoding import tilt
from standoff_models.encoding.registration import compute_registered_mean, unwarp_jointly
from tests.support import SUBJECT_IDS, load_photo


def load_chip(subject_index=0):
    return load_photo(SUBJECT_IDS[subject_index])[34:146, 34:146]


def make_tilted_chips(count):
    rng = np.random.default_rng(0)
    return [
        tilt.warp_image(load_chip(), tilt.sample_gaussian_field(rng, (112, 112), 2.5, 8))
        for _ in range(count)
    ]


def compute_error(image):
    return np.abs(image.astype(float) - load_chip())[16:-16, 16:-16].mean()


def measure_sharpness(image):
    return cv2.Laplacian(cv2.GaussianBlur(image.astype(np.float32), (0, 0), 1), -1).std()


def test_registered_mean_has_lower_error_than_any_frame_and_is_sharper_than_unregistered_mean():
    chips = make_tilted_chips(8)
    fused = compute_registered_mean(chips)
    assert compute_error(fused) < 0.7 * min(map(compute_error, chips))
    assert measure_sharpness(fused) > 1.15 * measure_sharpness(np.mean(chips, axis=0))


def test_joint_unwarping_removes_prediction_bias_common_to_all_frames():
    rng = np.random.default_rng(0)
    bias, *true_fields = (tilt.sample_gaussian_field(rng, (112, 112), 2, 10) for _ in range(9))
    chips, predicted = (
        [tilt.warp_image(load_chip(), field) for field in true_fields],
        [field + bias for field in true_fields],
    )
    independent_mean = np.mean([*map(tilt.unwarp_chip, chips, predicted, strict=True)], axis=0)
    assert compute_error(np.mean(unwarp_jointly(chips, predicted), axis=0)) < 0.7 * compute_error(
        independent_mean
    )


def test_joint_unwarping_corrects_duplicated_frames():
    field = tilt.sample_gaussian_field(np.random.default_rng(0), (112, 112), 2, 10)
    warped = tilt.warp_image(load_chip(), field)
    assert compute_error(unwarp_jointly([warped] * 8, [field] * 8)[0]) < 0.3 * compute_error(warped)


def test_registered_mean_excludes_chips_in_another_pose():
    chips, shifted = make_tilted_chips(6), np.roll(load_chip(), 18, axis=1)
    assert np.array_equal(
        compute_registered_mean([shifted, *chips, shifted]), compute_registered_mean(chips)
    )


def test_registered_mean_is_none_with_too_few_consistent_chips():
    assert compute_registered_mean(make_tilted_chips(2)) is None
    assert (
        compute_registered_mean([np.roll(load_chip(), shift, axis=1) for shift in (-20, 0, 20)])
        is None
    )
    assert compute_registered_mean([np.zeros_like(load_chip())] * 4) is None
