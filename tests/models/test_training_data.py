"""The simulated training examples: tilt statistics, video compression and turned heads."""

import cv2
import numpy as np
import pytest

from standoff_models.simulation.canvas import CANVAS_LANDMARKS, CANVAS_SIZE, Portrait
from standoff_models.training.data.degradation import sample_heavy_tailed_field
from standoff_models.training.data.face_synthesis import turn_head
from standoff_models.training.data.video import apply_video_compression
from tests.models.training_support import load_face


def test_heavy_tailed_fields_have_measured_statistics():
    rng = np.random.default_rng(0)
    fields = np.array([sample_heavy_tailed_field(rng, (96, 96), 3) for _ in range(200)])
    rms = fields.std(axis=(1, 2, 3))
    gradients = np.diff(fields / rms[:, None, None, None], axis=2)
    assert np.median(rms) == pytest.approx(3, rel=0.05)
    assert np.log(rms).std() == pytest.approx(0.2, abs=0.03)
    assert 1.3 < gradients[..., 0].std() / gradients[..., 1].std() < 1.5
    assert (gradients**4).mean() / (gradients**2).mean() ** 2 > 8


@pytest.mark.parametrize("channel_count", [1, 3])
def test_video_compression_is_lossy_registered_and_seeded(channel_count):
    image = np.ascontiguousarray(load_face(0, 0)[::3, 3::3, :channel_count])
    for seed in range(8):
        first, second = (
            apply_video_compression(np.random.default_rng(seed), image) for _ in range(2)
        )
        assert np.array_equal(first, second)
        decoded = first.reshape(image.shape).astype(int)
        shifted_errors = [
            (decoded - np.roll(image, shift, axis)).std() for shift in (-1, 1) for axis in (0, 1)
        ]
        assert 0.5 < (decoded - image).std() < min(shifted_errors)


def test_turned_head_landmarks_move_with_the_pixels():
    canvas = np.zeros((CANVAS_SIZE, CANVAS_SIZE, 3), np.uint8)
    landmarks = CANVAS_LANDMARKS.round()
    for label, center in enumerate(landmarks.astype(int).tolist(), 1):
        cv2.circle(canvas, center, 3, (50 * label,) * 3, -1)
    max_shift = 0
    for seed in range(12):
        turned = turn_head(np.random.default_rng(seed), Portrait(canvas, landmarks))
        columns, rows = turned.landmarks.round().astype(int).T
        assert turned.canvas[rows, columns, 0].tolist() == [50, 100, 150, 200, 250]
        max_shift = max(max_shift, np.abs(turned.landmarks - landmarks).max())
    assert max_shift > 5
