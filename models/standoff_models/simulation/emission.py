"""Simulation of long-wave infrared images from a visible portrait.

In this band a face emits radiation and reflects almost none, so shading and pigmentation are
removed. Eyebrows, hair, the nose and glasses are cooler; skin folds and the inner eye corners are
warmer. Emission from an oblique surface is polarized along its gradient, which gives S1 and S2. The
model is a coarse approximation for training and tests: results on it do not predict accuracy on a
real camera.
"""

import cv2
import numpy as np

from standoff_models.arrays import Floats
from standoff_models.simulation.canvas import (
    CANVAS_SIZE,
    COARSE_GRID,
    DEPTH_MAP,
    Portrait,
    compute_squared_distance,
    sample_smooth_noise,
    upsample_to_canvas,
)

_SKIN_TEMPERATURE = 34.0  # degrees Celsius


def _blur_image(image: Floats, sigma: float) -> Floats:
    return cv2.GaussianBlur(image, (0, 0), sigma)


def _make_gaussian_mask(centers: Floats, radii: tuple[float, float]) -> Floats:
    return np.max(
        [np.exp(-compute_squared_distance(center, radii)) for center in np.atleast_2d(centers)],
        axis=0,
    )


def _compute_log_brightness(portrait: Portrait) -> Floats:
    """Return log brightness relative to the skin median, removing skin tone and exposure."""
    gray = np.log(cv2.cvtColor(portrait.canvas, cv2.COLOR_BGR2GRAY) + np.float32(12))
    relative: Floats = gray - np.median(gray[75:135, 70:122])
    return relative


def _sample_perfusion(rng: np.random.Generator, landmarks: Floats) -> Floats:
    """Sample the temperature offsets caused by blood perfusion, in degrees Celsius."""
    eyes, nose, mouth = landmarks[:2], landmarks[2], landmarks[3:].mean(axis=0)
    eye_midpoint = eyes.mean(axis=0)
    cheeks = eyes + (eyes - eye_midpoint) * 0.3 + (0, 27)
    offsets: Floats = (
        rng.uniform(0.4, 1.4)
        * _make_gaussian_mask(eye_midpoint + (eyes - eye_midpoint) * 0.45, (7, 8))
        + rng.uniform(0, 0.9) * _make_gaussian_mask(eye_midpoint - (0, 32), (40, 16))
        + rng.uniform(-0.5, 0.8) * _make_gaussian_mask(mouth, (22, 9))
        - rng.triangular(-0.3, 0.8, 5)
        * _make_gaussian_mask(nose - (0, 4), (rng.uniform(8, 13), rng.uniform(9, 20)))
        - rng.triangular(-0.2, 0.8, 2.4) * _make_gaussian_mask(cheeks, (17, 18))
        - rng.uniform(0, 0.7) * _make_gaussian_mask(eyes, (8, 4))
        - rng.uniform(-0.3, 1) * _make_gaussian_mask(mouth + np.array([0, 26]), (20, 12))
    )
    return upsample_to_canvas(
        offsets + 0.2 * sample_smooth_noise(rng, 8) + 0.09 * sample_smooth_noise(rng, 22)
    )


def _sample_feature_offsets(
    rng: np.random.Generator, landmarks: Floats, brightness: Floats
) -> Floats:
    """Convert dark image detail to temperature offsets: negative for hair, positive for folds."""
    eyes, mouth = landmarks[:2], landmarks[3:].mean(axis=0)
    gain = rng.uniform(-1.8, 0.5) + 0.5 * sample_smooth_noise(rng, 6)
    for region_mask, region_gain in (
        (_make_gaussian_mask(mouth, (26, 10)), rng.uniform(-2.2, 1.2)),
        (_make_gaussian_mask(landmarks[2] + (0, 7), (14, 6)), rng.uniform(-1.5, 3)),
        (_make_gaussian_mask(eyes - (0, 15), (24, 9)), rng.uniform(1, 4)),
        (_make_gaussian_mask(eyes, (12, 5)), rng.uniform(-0.7, 0.9)),
    ):
        gain += np.minimum(1.4 * region_mask, 1) * (region_gain - gain)
    detail = np.clip(brightness - _blur_image(brightness, rng.uniform(3, 7)), -0.45, 0.25)
    offsets: Floats = upsample_to_canvas(gain) * detail * rng.uniform(1, 2.2)
    return offsets


def _sample_glasses_mask(rng: np.random.Generator, eyes: Floats) -> Floats:
    mask = np.zeros((CANVAS_SIZE, CANVAS_SIZE), np.float32)
    half_size = np.array([rng.uniform(13, 17), rng.uniform(4, 11)])
    corners = np.array([[-1, -1], [1, -1], [0.8, 1], [-0.8, 1]]) * half_size
    for center in eyes + (eyes - eyes.mean(axis=0)) * 0.12 + (0, rng.uniform(0, 5)):
        lens = (center + corners).astype(np.int32)
        cv2.polylines(cv2.fillConvexPoly(mask, lens, (1.0,)), [lens], True, (1.0,), 6)
    temples = eyes + (eyes - eyes.mean(axis=0)) * 1.4 - (0, 4)
    cv2.polylines(mask, [temples.astype(np.int32)], False, (1.0,), 2)
    return mask


def simulate_temperature(
    portrait: Portrait, rng: np.random.Generator, glasses: bool = False
) -> tuple[Floats, Floats]:
    """Return the temperature map in degrees Celsius and the person's alpha mask."""
    landmarks, brightness = portrait.landmarks, _compute_log_brightness(portrait)
    # Under yaw, the head center and the nose are on opposite sides of the eye midpoint.
    center = np.array([95.5 - 1.1 * (landmarks[2, 0] - landmarks[:2, 0].mean()), 92])
    head_distance = upsample_to_canvas(
        compute_squared_distance(center, (rng.uniform(53, 65), rng.uniform(74, 86)))
        + 0.04 * sample_smooth_noise(rng, 9)
    )
    neck = (np.abs(COARSE_GRID[..., 0] - center[0]) < rng.uniform(30, 44)) & (
        COARSE_GRID[..., 1] > 110
    )
    collar_y = rng.uniform(165, 210)
    torso = (COARSE_GRID[..., 1] > collar_y + np.abs(COARSE_GRID[..., 0] - center[0]) / 4 - 10) * (
        rng.random() < 0.6
    )
    skin = np.maximum(
        np.clip((1 - head_distance) * 12, 0, 1),
        upsample_to_canvas(neck & (COARSE_GRID[..., 1] < collar_y)),
    )
    dark_mask = np.clip(-_blur_image(brightness, 1) * 3 - 0.9, 0, 1)
    hair = dark_mask * np.clip(head_distance * 4 - 1.8, 0, 1)
    scalp = np.clip((rng.uniform(1, 1.45) - head_distance) * 10, 0, 1) * upsample_to_canvas(
        COARSE_GRID[..., 1] < 100
    )
    person_mask = np.maximum(
        np.maximum(skin, scalp * (rng.random() < 0.7)), upsample_to_canvas(torso)
    )

    temperature = _SKIN_TEMPERATURE + _sample_perfusion(rng, landmarks) * rng.uniform(0.6, 1.2)
    temperature += (
        _sample_feature_offsets(rng, landmarks, brightness)
        - rng.uniform(0, 0.7) * np.minimum(head_distance, 1) ** 3
    )
    coverage = np.maximum(hair, 1 - skin)
    temperature += coverage * (
        _SKIN_TEMPERATURE
        - rng.uniform(2, 7)
        + brightness
        + upsample_to_canvas(sample_smooth_noise(rng, 24)) / 2
        - temperature
    )
    if glasses:
        temperature += _sample_glasses_mask(rng, landmarks[:2]) * (
            rng.uniform(24, 29) - temperature
        )
    return temperature.astype(np.float32), person_mask.astype(np.float32)


def _apply_sensor_model(
    image: Floats, rng: np.random.Generator, blur_sigma: float, noise_sigma: float
) -> Floats:
    sensor_noise: Floats = rng.standard_normal(image.shape, np.float32) * np.float32(noise_sigma)
    return _blur_image(image.astype(np.float32), blur_sigma) + sensor_noise


def render_thermal_image(
    portrait: Portrait, rng: np.random.Generator, glasses: bool = False
) -> Floats:
    """Render a thermal image in degrees Celsius, with optical blur and sensor noise."""
    temperature, person_mask = simulate_temperature(portrait, rng, glasses)
    ambient = rng.uniform(18, 27)
    return _apply_sensor_model(
        ambient + person_mask * (temperature - ambient),
        rng,
        rng.uniform(0.5, 1.5),
        rng.uniform(0.02, 0.07),
    )


def render_stokes_image(
    portrait: Portrait, rng: np.random.Generator, glasses: bool = False
) -> Floats:
    """Render the Stokes images S0, S1 and S2 as an (H, W, 3) array.

    The surface is the generic head's depth map plus a term derived from the portrait's shading.
    """
    s0 = render_thermal_image(portrait, rng, glasses)
    brightness = _compute_log_brightness(portrait)
    depth = _blur_image(upsample_to_canvas(DEPTH_MAP), 2) + rng.uniform(5, 10) * (
        _blur_image(brightness, 1.2) - _blur_image(brightness, 8)
    )
    gradient_y, gradient_x = np.gradient(depth)
    squared_normal_length = 1 + gradient_x**2 + gradient_y**2
    s1, s2 = (
        (gradient_x**2 - gradient_y**2) / squared_normal_length,
        -2 * gradient_x * gradient_y / squared_normal_length,
    )
    polarization = _apply_sensor_model(
        np.dstack([s1, s2]), rng, rng.uniform(0.7, 1.4), rng.uniform(0.04, 0.1)
    )
    return np.dstack([s0, 0.02 * s0[..., None] * polarization]).astype(np.float32)
