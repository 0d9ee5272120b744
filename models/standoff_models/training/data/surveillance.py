"""Surveillance camera simulation: turbulence, adverse lighting, low resolution, compression."""

from typing import NamedTuple

import cv2
import numpy as np

from standoff_models.arrays import Floats, Pixels, to_pixels
from standoff_models.encoding import tilt
from standoff_models.simulation import turbulence
from standoff_models.simulation.canvas import (
    CANVAS_SIZE,
    compute_squared_distance,
    sample_smooth_noise,
    upsample_to_canvas,
)
from standoff_models.training.data.degradation import (
    SimulatedCapture,
    apply_jpeg_compression,
    apply_random_blur,
    sample_heavy_tailed_field,
    sample_tilt_field,
)
from standoff_models.training.data.video import apply_video_compression


class _CaptureProfile(NamedTuple):
    """A kind of capture: its share of the examples, and the ranges of its parameters."""

    probability: float
    scale: tuple[float, float]  # A face is 92 px wide at scale 1.
    tilt_rms: tuple[float, float]  # canvas pixels
    blur_sigma: tuple[float, float]  # image pixels
    artifact_probability: float  # of each lighting or camera artifact
    video_probability: float
    heavy_tail_probability: float


_CAPTURE_PROFILES = (
    _CaptureProfile(0.04, (0.5, 1.0), (0.0, 0.8), (0.2, 0.9), 0.4, 0.4, 0.3),  # barely degraded
    _CaptureProfile(0.24, (0.17, 0.38), (0.0, 0.8), (0.25, 0.8), 0.4, 0.6, 0.3),  # 16 to 34 px
    _CaptureProfile(0.22, (0.38, 0.75), (0.3, 2.8), (0.7, 1.8), 0.1, 0.15, 0.3),  # small, blurred
    _CaptureProfile(0.11, (0.8, 1.0), (0.3, 2.4), (1.2, 2.6), 0.1, 0.05, 0.3),  # large, blurred
    _CaptureProfile(0.20, (0.8, 1.0), (2.2, 4.4), (0.9, 2.1), 0.1, 0.05, 0.0),  # large, warped
    _CaptureProfile(0.19, (0.7, 1.0), (2.0, 4.6), (0.9, 2.1), 0.1, 0.05, 1.0),  # 250 to 500 m
)


def _normalize_exposure(rng: np.random.Generator, canvas: Pixels) -> Pixels:
    """Brighten an underexposed `canvas`, which sensor noise would otherwise dominate."""
    levels = np.sort(canvas[60:150:4, 56:136:4], axis=None, kind="stable")
    highlight_level = int(levels[len(levels) * 98 // 100]) + 1
    return cv2.convertScaleAbs(canvas, alpha=np.clip(rng.uniform(130, 230) / highlight_level, 1, 3))


def _add_head_occlusion(rng: np.random.Generator, canvas: Pixels, occluder: Pixels) -> Pixels:
    """Overlay the edge of the head in `occluder` on `canvas`, from one side or from below."""
    angle = rng.uniform(-0.3, np.pi + 0.3)
    offset = np.array([np.cos(angle) * 85, np.sin(angle) * 120]) * rng.uniform(0.9, 1.15)
    shifted = cv2.warpAffine(
        occluder, np.column_stack([np.eye(2), offset]), (CANVAS_SIZE, CANVAS_SIZE)
    )
    alpha = upsample_to_canvas(
        np.clip((1 - compute_squared_distance(offset + CANVAS_SIZE / 2, (58, 80))) * 10, 0, 1)
    )
    return cv2.blendLinear(shifted, canvas, alpha, 1 - alpha)


def _apply_adverse_lighting(rng: np.random.Generator, canvas: Pixels) -> Pixels:
    """Apply non-uniform illumination, then either backlighting or overexposure."""
    illuminated = canvas * upsample_to_canvas(np.exp(0.22 * sample_smooth_noise(rng, 3)))[..., None]
    if rng.random() < 0.5:
        return to_pixels(illuminated * rng.uniform(1.1, 2.0))
    background_mask = upsample_to_canvas(
        np.clip(compute_squared_distance((CANVAS_SIZE / 2, CANVAS_SIZE / 2), (62, 95)) - 1, 0, 1)
    )[..., None]
    glare = rng.uniform(0, 45) + background_mask * rng.uniform(0, 220)
    return to_pixels(illuminated * rng.uniform(0.3, 0.8) + glare)


def _sample_anisotropic_field(
    rng: np.random.Generator, shape: tuple[int, ...], profile: _CaptureProfile
) -> Floats:
    """Sample a tilt field with a randomized correlation length and unequal x and y amplitudes."""
    scale = shape[0] / CANVAS_SIZE
    rms = rng.uniform(*profile.tilt_rms) * scale
    if rng.random() < profile.heavy_tail_probability:
        field = sample_heavy_tailed_field(rng, shape, rms)
    else:
        correlation_scale = scale * (rng.uniform(0.6, 2.2) if rng.random() < 0.35 else 1)
        field = sample_tilt_field(rng, shape, rms, correlation_scale)
    gain = np.exp(rng.normal(0.03, 0.12))
    return cv2.transform(field, np.diag([gain, 1 / gain]))


def simulate_surveillance_capture(
    rng: np.random.Generator, canvas: Pixels, occluder: Pixels
) -> SimulatedCapture:
    """Simulate a distant surveillance camera's capture of `canvas`. Grayscale stays grayscale."""
    probabilities = [profile.probability for profile in _CAPTURE_PROFILES]
    profile = _CAPTURE_PROFILES[rng.choice(len(probabilities), p=probabilities)]
    scale, blur_sigma = rng.uniform(*profile.scale), rng.uniform(*profile.blur_sigma)
    artifact_probability = profile.artifact_probability
    is_grayscale = np.array_equal(canvas[::8, ::8, 0], canvas[::8, ::8, 2])
    canvas = _normalize_exposure(rng, canvas)
    if rng.random() < artifact_probability / 3:
        canvas = _add_head_occlusion(rng, canvas, occluder)
    if rng.random() < artifact_probability:
        canvas = _apply_adverse_lighting(rng, canvas)
    image = turbulence.rescale_image(canvas, scale)
    if is_grayscale:
        image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    field = _sample_anisotropic_field(rng, image.shape, profile)
    irradiance = np.atleast_3d(apply_random_blur(rng, tilt.warp_image(image, field), blur_sigma))
    # Chroma noise and white balance error.
    if not is_grayscale and rng.random() < artifact_probability:
        chroma_noise = cv2.GaussianBlur(
            rng.standard_normal(irradiance.shape, np.float32), (0, 0), 0.8
        )
        irradiance = irradiance * rng.uniform(0.88, 1.12, 3) + chroma_noise * rng.uniform(3, 14)
    image = turbulence.add_sensor_noise(
        irradiance, rng.uniform(0.5, 3 if rng.random() < 0.85 else 6), rng
    )
    if rng.random() < artifact_probability:  # in-camera sharpening
        amount = rng.uniform(0.3, 1.3)
        blurred = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.8, 1.6))
        image = cv2.addWeighted(image, 1 + amount, blurred, -amount, 0)
    if rng.random() < profile.video_probability:
        image = apply_video_compression(rng, image)
    elif rng.random() < artifact_probability:  # Motion JPEG
        image = apply_jpeg_compression(image, rng.uniform(30, 70))
    return SimulatedCapture(canvas, apply_jpeg_compression(image, rng.uniform(75, 98)), field)
