"""Thermal camera simulation, randomized well beyond real sensors (domain randomization)."""

import itertools

import cv2
import numpy as np

from standoff_models.arrays import Floats, Pixels
from standoff_models.detection.spectral import align_infrared_chip
from standoff_models.encoding import tilt
from standoff_models.simulation import emission
from standoff_models.simulation.canvas import (
    CANVAS_SIZE,
    Portrait,
    sample_smooth_noise,
    upsample_to_canvas,
)

_CHEEK_REGION = np.s_[95:125:2, 68:124:2]


def _estimate_skin_mask(rng: np.random.Generator, colors: Floats) -> Floats:
    """Estimate a skin mask from similarity to the cheek color.

    It follows the subject's own jawline, hairline and eyebrows.
    """
    offsets = cv2.GaussianBlur(colors, (0, 0), 1.2) - np.median(colors[_CHEEK_REGION], axis=(0, 1))
    tolerance = np.array([55, 11, 11], np.float32) * np.float32(rng.uniform(0.8, 1.6))
    skin_mask: Floats = np.exp(-(np.square(offsets / tolerance).sum(axis=2) ** 2))
    return skin_mask


def _sample_visible_texture(rng: np.random.Generator, luma: Floats) -> Floats:
    """Return three band-pass levels of `luma` as temperature offsets of random local sign."""
    levels = [cv2.GaussianBlur(luma, (0, 0), sigma) for sigma in (0.8, 2, 5, 12)]
    texture = np.zeros_like(luma)
    for finer, coarser in itertools.pairwise(levels):
        band = np.tanh((finer - coarser) / 12)
        band = np.abs(band) if rng.random() < 0.3 else band
        texture += band * upsample_to_canvas(
            rng.normal(0, 0.25) + 0.25 * sample_smooth_noise(rng, int(rng.integers(3, 9)))
        )
    return texture


def _render_temperature_map(rng: np.random.Generator, portrait: Portrait) -> Floats:
    temperature, person_mask = emission.simulate_temperature(
        portrait, rng, glasses=rng.random() < 0.12
    )
    colors = cv2.cvtColor(portrait.canvas, cv2.COLOR_BGR2YCrCb).astype(np.float32)
    temperature += rng.uniform(0, 1.2) * _sample_visible_texture(rng, colors[..., 0])
    temperature += rng.uniform(0, 0.25) * upsample_to_canvas(
        sample_smooth_noise(rng, 14) + 0.6 * sample_smooth_noise(rng, 40)
    )  # blood vessels
    if rng.random() < 0.6:
        temperature -= rng.uniform(0.5, 4) * (1 - _estimate_skin_mask(rng, colors))
    ambient = rng.uniform(12, 30) + rng.uniform(0, 1.5) * upsample_to_canvas(
        sample_smooth_noise(rng, 6)
    )
    scene: Floats = (ambient + person_mask * (temperature - ambient)).astype(np.float32)
    return scene


def simulate_thermal_chip(rng: np.random.Generator, portrait: Portrait) -> Pixels:
    """Render an aligned thermal chip of `portrait` with random sensor characteristics."""
    scene = _render_temperature_map(rng, portrait)
    # Simulate the viewpoint and session differences from the enrollment photo.
    scene = tilt.warp_image(
        scene, tilt.sample_gaussian_field(rng, scene.shape, rng.uniform(0.1, 1.2), 22)
    )
    sensor_size = int(CANVAS_SIZE * rng.uniform(0.35, 1))
    downscaled = cv2.resize(scene, (sensor_size, sensor_size), interpolation=cv2.INTER_AREA)
    image = cv2.GaussianBlur(downscaled, (0, 0), rng.uniform(0.3, 1.4)).astype(np.float32)
    image += rng.uniform(0.01, 0.12) * rng.standard_normal(image.shape, np.float32)
    # Column fixed-pattern noise of the sensor.
    image += rng.uniform(0, 0.04) * rng.standard_normal(sensor_size, np.float32)
    if rng.random() < 0.3:  # in-camera detail enhancement
        image += rng.uniform(0.3, 1.5) * (image - cv2.GaussianBlur(image, (0, 0), 3))
    if rng.random() < 0.5:  # 8-bit output, with clipping and gamma
        low, high = rng.uniform(20, 31), rng.uniform(35.5, 38)
        image = np.round(255 * np.clip((image - low) / (high - low), 0, 1) ** rng.uniform(0.6, 2))
    landmarks = portrait.landmarks + rng.normal(0, rng.uniform(0.5, 2.5), (5, 2))
    return align_infrared_chip(
        image.astype(np.float32), (landmarks + 0.5) * sensor_size / CANVAS_SIZE - 0.5
    )
