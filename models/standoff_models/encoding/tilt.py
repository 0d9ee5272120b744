"""Tilt fields: the geometric component of turbulence (Nikhal & Riggan, 2023).

A field is an (H, W, 2) array of pixel displacements, x then y, such that
`warped[p] = original[p + field[p]]`.
"""

from functools import lru_cache

import cv2
import numpy as np

from standoff_models.arrays import Floats, Pixels
from standoff_models.detection.alignment import estimate_similarity, transform_points

KOLMOGOROV_EXPONENT = 5 / 3
INVERSION_ITERATIONS = 3


@lru_cache(maxsize=16)
def get_pixel_grid(height: int, width: int) -> Floats:
    """Return the (x, y) coordinates of every pixel, with shape (`height`, `width`, 2)."""
    y, x = np.mgrid[:height, :width].astype(np.float32)
    return np.dstack([x, y])


def resize_field(field: Floats, shape: tuple[int, ...]) -> Floats:
    """Interpolate `field` onto a grid of `shape`, without rescaling its displacements."""
    return cv2.resize(field, (shape[1], shape[0]), interpolation=cv2.INTER_CUBIC)


def _synthesize_field(rng: np.random.Generator, amplitude: Floats, rms: float) -> Floats:
    """Sample a zero-mean field with the `amplitude` spectrum and `rms` pixels on each axis."""
    from scipy import fft  # A slow import, which only simulation needs.

    noise = rng.standard_normal((2, *amplitude.shape, 2), np.float32).view(np.complex64)[..., 0]
    field = np.dstack(fft.ifft2(noise * amplitude).real)
    field -= field.mean(axis=(0, 1))
    scaled: Floats = (field * (rms / field.std(axis=(0, 1)))).astype(np.float32)
    return scaled


def _compute_wavenumbers(shape: tuple[int, ...], step: int) -> Floats:
    """Return wavenumbers in radians per pixel, for one sample every `step` pixels."""
    y, x = (2 * np.pi * np.fft.fftfreq(max(2, -(-side // step)), step) for side in shape[:2])
    wavenumbers: Floats = np.hypot(y[:, None], x).astype(np.float32)
    return wavenumbers


def sample_power_law_field(
    rng: np.random.Generator, shape: tuple[int, ...], rms: float, correlation: float
) -> Floats:
    """Sample the paper's field: a 1/k^(5/3) spectrum, flat at scales above `correlation` px."""
    squared_wavenumbers = _compute_wavenumbers(shape, 4) ** 2 + correlation**-2
    amplitude = squared_wavenumbers ** (-KOLMOGOROV_EXPONENT / 2)
    return resize_field(_synthesize_field(rng, amplitude, rms), shape)


def sample_gaussian_field(
    rng: np.random.Generator, shape: tuple[int, ...], rms: float, sigma: float
) -> Floats:
    """Sample a field of white noise smoothed by a Gaussian of `sigma` px."""
    amplitude = np.exp(-0.5 * (_compute_wavenumbers(shape, 4) * sigma) ** 2)
    return resize_field(_synthesize_field(rng, amplitude, rms), shape)


def remove_similarity(field: Floats) -> Floats:
    """Subtract from `field` the translation, rotation and scale that misalignment explains."""
    points = get_pixel_grid(*field.shape[:2]).reshape(-1, 2)
    misalignment = transform_points(points, estimate_similarity(points, field.reshape(-1, 2)))
    return field - misalignment.reshape(field.shape)


def compute_tilt_rms(field: Floats) -> float:
    """Return the RMS displacement per axis, in pixels, after `remove_similarity`."""
    return float(remove_similarity(field).std())


def to_sampling_grid(field: Floats) -> Floats:
    """Convert `field` to an ONNX GridSample input, with coordinates in [-1, 1]."""
    height, width = field.shape[:2]
    positions = (get_pixel_grid(height, width) + field) / (width - 1, height - 1)
    return (2 * positions[None] - 1).astype(np.float32)  # type: ignore[no-any-return]


def warp_image(image: Pixels, field: Floats, interpolation: int = cv2.INTER_LINEAR) -> Pixels:
    positions = get_pixel_grid(*field.shape[:2]) + field
    return cv2.remap(image, positions, None, interpolation, borderMode=cv2.BORDER_REPLICATE)


def invert_field(field: Floats) -> Floats:
    """Return the inverse of `field`, by fixed-point iteration."""
    inverse = -field
    for _ in range(INVERSION_ITERATIONS):
        inverse = -warp_image(field, inverse)
    return inverse


def unwarp_chip(chip: Pixels, field: Floats | None) -> Pixels:
    """Remove the tilt `field`, which may be on a coarser grid, from `chip`. None is no tilt."""
    if field is None:
        return chip
    step = len(chip) / len(field)
    inverse = resize_field(invert_field(field / step) * step, chip.shape)
    return warp_image(chip, inverse, cv2.INTER_CUBIC)
