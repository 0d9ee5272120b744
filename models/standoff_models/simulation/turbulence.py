"""A physical simulator of imaging through atmospheric turbulence.

Kolmogorov phase screens are spaced along the path. Light from each scene point crosses them in its
own cone, so the pupil phase, and therefore tilt and blur, vary over the image. The least-squares
plane of the phase displaces the pixels; the residual gives a short-exposure point spread function
(PSF). Wind translates the screens between frames. Scintillation is not modeled.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from scipy import fft

from standoff_models.arrays import Floats, Pixels, to_pixels
from standoff_models.encoding.tilt import warp_image

_PUPIL_SIZE = 16  # samples across the aperture
_PSF_SIZE = 2 * _PUPIL_SIZE  # samples the PSF at the Nyquist rate
_SCREEN_SIZE = 256
_PSF_SPACING = 16  # pixels between PSF grid points
_LAYER_POSITIONS = (np.arange(4) + 0.5) / 4  # fractions of the camera-subject path

_PUPIL_AXIS = (np.arange(_PUPIL_SIZE, dtype=np.float32) - (_PUPIL_SIZE - 1) / 2) / _PUPIL_SIZE
_PUPIL_XY = np.dstack(np.meshgrid(_PUPIL_AXIS, _PUPIL_AXIS))  # in aperture diameters
_APERTURE_MASK = (_PUPIL_XY**2).sum(axis=2) <= 0.25


@dataclass(frozen=True)
class Atmosphere:
    """Propagation path and optics. Pixels sample the diffraction limit at the Nyquist rate."""

    d_over_r0: float
    range_m: float = 300.0
    aperture_m: float = 0.05
    wavelength_m: float = 550e-9
    wind_m_per_s: float = 1.0
    frames_per_s: float = 30.0

    @property
    def pixel_m(self) -> float:
        """The pixel size at the subject, in meters."""
        return self.wavelength_m * self.range_m / (2 * self.aperture_m)


def compute_fried_parameter(cn2: float, range_m: float, wavelength_m: float) -> float:
    """Return r0 in meters, for a spherical wave along a path of constant Cn^2."""
    return float((0.423 * 3 / 8 * (2 * np.pi / wavelength_m) ** 2 * cn2 * range_m) ** (-3 / 5))


def _sample_phase_screen(rng: np.random.Generator) -> Floats:
    """Sample a periodic phase screen with D/r0 = 1 for an aperture of `_PUPIL_SIZE` samples."""
    frequency = fft.fftfreq(_SCREEN_SIZE, 1 / _PUPIL_SIZE).astype(np.float32)
    squared_frequency = frequency[:, None] ** 2 + frequency**2
    squared_frequency[0, 0] = np.inf
    amplitude = np.sqrt(0.023 * squared_frequency ** (-11 / 6)) * (_PUPIL_SIZE / _SCREEN_SIZE)
    noise = rng.standard_normal((_SCREEN_SIZE, _SCREEN_SIZE, 2), np.float32).view(np.complex64)[
        ..., 0
    ]
    return np.ascontiguousarray(fft.fft2(noise * amplitude).real, np.float32)


def _compute_pupil_phases(
    screens: list[Floats], atmosphere: Atmosphere, points: Floats, time_s: float
) -> Floats:
    """Return the pupil phase of each scene point, as (points, _PUPIL_SIZE, _PUPIL_SIZE)."""
    layer_weights = (1 - _LAYER_POSITIONS) ** (5 / 3)
    phases = np.zeros((len(points), _PUPIL_SIZE**2), np.float32)
    drift = np.array([atmosphere.wind_m_per_s * time_s, 0])
    for screen, position, weight in zip(
        screens, _LAYER_POSITIONS, layer_weights / layer_weights.sum(), strict=True
    ):
        centers = (points * atmosphere.pixel_m * position + drift) / (
            atmosphere.aperture_m * (1 - position)
        )
        coordinates = (centers[:, None] + _PUPIL_XY.reshape(-1, 2)) * _PUPIL_SIZE % _SCREEN_SIZE
        x, y = coordinates.astype(np.float32).transpose(2, 0, 1)
        phases += np.sqrt(weight) * cv2.remap(
            screen, x, y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_WRAP
        )
    return phases.reshape(-1, _PUPIL_SIZE, _PUPIL_SIZE) * np.float32(
        atmosphere.d_over_r0 ** (5 / 6)
    )


def _compute_tilts_and_kernels(phases: Floats) -> tuple[Floats, Floats]:
    """Decompose pupil `phases` into tilts in pixels and normalized short-exposure PSFs."""
    aperture_points = _PUPIL_XY[_APERTURE_MASK]
    slopes = phases[:, _APERTURE_MASK] @ aperture_points / (aperture_points**2).sum(axis=0)
    residual = phases - np.einsum("yxk,pk->pyx", _PUPIL_XY, slopes)
    kernels = np.abs(fft.fft2(_APERTURE_MASK * np.exp(1j * residual), (_PSF_SIZE, _PSF_SIZE))) ** 2
    kernels /= kernels.sum(axis=(1, 2), keepdims=True)
    # A slope of 2 pi across the aperture moves the image by lambda / D, which is two pixels.
    return slopes / np.pi, fft.fftshift(kernels, axes=(1, 2))


def sample_point_spread_functions(rng: np.random.Generator, d_over_r0: float, count: int) -> Floats:
    """Sample `count` short-exposure PSFs, centered on (_PUPIL_SIZE, _PUPIL_SIZE)."""
    screens = [_sample_phase_screen(rng) for _ in _LAYER_POSITIONS]
    points = rng.uniform(0, 4000, (count, 2))
    return _compute_tilts_and_kernels(
        _compute_pupil_phases(screens, Atmosphere(d_over_r0), points, 0)
    )[1]


def _apply_varying_blur(image: Floats, kernels: Floats) -> Floats:
    """Blur `image` with a (rows, columns) grid of `kernels`, `_PSF_SPACING` px apart."""
    rows, columns = kernels.shape[:2]
    height, width, channels = image.shape
    margin = _PSF_SPACING + _PUPIL_SIZE
    padding = (
        (margin, rows * _PSF_SPACING - height + margin),
        (margin, columns * _PSF_SPACING - width + margin),
    )
    padded = np.pad(image, (*padding, (0, 0)), mode="reflect")
    tile_size = 2 * margin
    windows = np.lib.stride_tricks.sliding_window_view(padded, (tile_size, tile_size), axis=(0, 1))
    ramp = (1 - np.abs(np.arange(-_PSF_SPACING, _PSF_SPACING)) / _PSF_SPACING).astype(np.float32)
    accumulator = np.zeros(
        (channels, (rows + 1) * _PSF_SPACING, (columns + 1) * _PSF_SPACING), np.float32
    )
    for row in range(rows):
        tiles = windows[row * _PSF_SPACING, : columns * _PSF_SPACING : _PSF_SPACING]
        spectra = fft.rfft2(tiles) * fft.rfft2(kernels[row], (tile_size, tile_size))[:, None]
        blurred = fft.irfft2(spectra)[..., _PSF_SIZE:, _PSF_SIZE:] * np.outer(ramp, ramp)
        for column, tile in enumerate(blurred):
            top, left = row * _PSF_SPACING, column * _PSF_SPACING
            accumulator[:, top : top + 2 * _PSF_SPACING, left : left + 2 * _PSF_SPACING] += tile
    return accumulator[
        :, _PSF_SPACING : _PSF_SPACING + height, _PSF_SPACING : _PSF_SPACING + width
    ].transpose(1, 2, 0)


def simulate_frames(
    image: Pixels, atmosphere: Atmosphere, rng: np.random.Generator
) -> Iterator[tuple[Floats, Floats]]:
    """Yield (irradiance, tilt field) for consecutive frames of a static scene, indefinitely."""
    height, width = image.shape[:2]
    rows, columns = (-(-side // _PSF_SPACING) + 1 for side in (height, width))
    points = (
        np.dstack(np.meshgrid(np.arange(columns), np.arange(rows))).reshape(-1, 2) * _PSF_SPACING
    )
    grid_to_image = np.array([[_PSF_SPACING, 0, 0], [0, _PSF_SPACING, 0]], np.float64)
    screens = [_sample_phase_screen(rng) for _ in _LAYER_POSITIONS]
    time_s = 0.0
    while True:
        tilts, kernels = _compute_tilts_and_kernels(
            _compute_pupil_phases(screens, atmosphere, points, time_s)
        )
        field = cv2.warpAffine(
            tilts.reshape(rows, columns, 2),
            grid_to_image,
            (width, height),
            flags=cv2.INTER_CUBIC,
            borderMode=cv2.BORDER_REPLICATE,
        )
        warped = warp_image(image.astype(np.float32), field)
        yield (
            _apply_varying_blur(warped, kernels.reshape(rows, columns, _PSF_SIZE, _PSF_SIZE)),
            field,
        )
        time_s += 1 / atmosphere.frames_per_s


def add_sensor_noise(irradiance: Floats, noise_sigma: float, rng: np.random.Generator) -> Pixels:
    """Add Gaussian noise of `noise_sigma` gray levels, and quantize to 8 bits.

    All channels get the same noise, so that a grayscale image stays grayscale.
    """
    return to_pixels(
        irradiance + noise_sigma * rng.standard_normal((*irradiance.shape[:2], 1), np.float32)
    )


def rescale_image(image: Pixels, scale: float) -> Pixels:
    """Resize `image` by `scale`, which simulates a range 1 / `scale` times as long."""
    height, width = image.shape[:2]
    size = max(1, round(width * scale)), max(1, round(height * scale))
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)
