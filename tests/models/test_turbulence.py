import json
from itertools import islice

import cv2
import numpy as np
import pytest

from standoff_models.detection.people import InputImage
from standoff_models.encoding import encoders, tilt
from standoff_models.modalities import Modality
from standoff_models.packs.roles import Role
from standoff_models.simulation import turbulence
from tests.support import ENROLLED, PHOTO_PATHS, load_photo

BLANK_IMAGE = np.zeros((64, 64, 3), np.uint8)


def simulate_tilt_fields(atmosphere, seed, count):
    frames = turbulence.simulate_frames(BLANK_IMAGE, atmosphere, np.random.default_rng(seed))
    return np.array([field for _, field in islice(frames, count)])


def test_power_law_field_has_kolmogorov_spectrum():
    rng = np.random.default_rng(0)
    samples = np.array(
        [tilt.sample_power_law_field(rng, (512, 512), 3, 400)[..., 0] for _ in range(12)]
    )
    amplitude = np.abs(np.fft.rfft2(samples))[:, 0, 3:24].mean(axis=0)
    assert np.polyfit(np.log(np.arange(3, 24)), np.log(amplitude), 1)[0] == pytest.approx(
        -5 / 3, abs=0.25
    )
    assert samples.std() == pytest.approx(3, rel=0.05)


def test_inverse_field_reverses_warp():
    field = tilt.sample_gaussian_field(np.random.default_rng(0), (180, 180), 2, 12)
    image = cv2.GaussianBlur(load_photo(ENROLLED[0]), (0, 0), 2).astype(np.float32)
    warped = tilt.warp_image(image, field)
    assert (
        np.abs(tilt.warp_image(warped, tilt.invert_field(field)) - image).mean()
        < np.abs(warped - image).mean() / 6
    )


def test_tilt_variance_matches_kolmogorov_theory():
    """Per-axis variance is 0.182 (D/r0)^(5/3) (lambda/D)^2 in theory, less with finite screens."""
    samples = np.array(
        [simulate_tilt_fields(turbulence.Atmosphere(3), seed, 1) for seed in range(40)]
    )
    assert 0.6 < np.sqrt((samples**2).mean()) / (2 * np.sqrt(0.182 * 3 ** (5 / 3))) < 1.05


def test_psf_peak_decreases_with_d_over_r0():
    peaks = [
        turbulence.sample_point_spread_functions(np.random.default_rng(0), d_over_r0, 50)[
            :, 16, 16
        ].mean()
        for d_over_r0 in (1, 3, 6)
    ]
    assert peaks[0] > 1.5 * peaks[1] > 3 * peaks[2]


def test_wind_decorrelates_frames():
    def measure_frame_difference(wind):
        return np.abs(
            np.diff(simulate_tilt_fields(turbulence.Atmosphere(3, wind_m_per_s=wind), 0, 4), axis=0)
        ).mean()

    assert (
        measure_frame_difference(0)
        == 0
        < measure_frame_difference(0.1)
        < measure_frame_difference(3)
    )


def test_builtin_tilt_predictor_correlates_with_ground_truth(pipeline):
    rng, correlations = np.random.default_rng(0), []
    for name in ENROLLED:
        chip = (
            pipeline.modalities[Modality.FACE]
            .locator.locate_primary(InputImage(load_photo(name)))
            .extract_chip(pipeline.registry.get_preprocessing(Role.FACE_TILT))
        )
        field = tilt.sample_gaussian_field(rng, chip.shape, 2.5, 7)
        (predicted,) = encoders.predict_tilt(
            pipeline.networks,
            Role.FACE_TILT,
            [cv2.GaussianBlur(tilt.warp_image(chip, field), (0, 0), 1.2)],
        )
        expected = cv2.resize(field, predicted.shape[:2])
        correlations.append(
            np.corrcoef(expected[10:25, 7:21].ravel(), predicted[10:25, 7:21].ravel())[0, 1]
        )
    assert np.mean(correlations) > 0.5


def test_simulate_command_writes_distinct_identifiable_frames(run_cli, tmp_path):
    photo_path = PHOTO_PATHS[ENROLLED[0]][1]
    status, _, _ = run_cli("simulate", photo_path, "--out", "frames", "--frames", 3, "--cn2", 5e-14)
    assert status == 0
    frames = sorted((tmp_path / "frames").iterdir())
    assert len({frame.read_bytes() for frame in frames}) == 3
    (result,) = json.loads(
        run_cli("identify", *frames, "--track", "--gallery", "staff", "--json")[1]
    )
    assert result["candidates"][0]["subject_id"] == ENROLLED[0]
