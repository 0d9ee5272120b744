"""Fast, randomized degradations, diverse enough to prevent overfitting to one simulator."""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from scipy import fft

from standoff_models.arrays import Floats, Pixels
from standoff_models.encoding import tilt
from standoff_models.imaging.images import encode_jpeg
from standoff_models.simulation import turbulence
from standoff_models.simulation.canvas import sample_smooth_noise

_D_OVER_R0_VALUES = np.linspace(1, 7, 13)
# Heavy-tailed fields are synthesized on a grid that spans the canvas, with 4 px between samples.
_FREQUENCIES = (2 * np.pi * fft.fftfreq(48, 4)).astype(np.float32)
_WAVE_VECTORS = np.array(np.meshgrid(_FREQUENCIES, _FREQUENCIES))
_SQUARED_WAVENUMBERS = (_WAVE_VECTORS**2).sum(axis=0)
_WAVE_DIRECTIONS = _WAVE_VECTORS / np.sqrt(_SQUARED_WAVENUMBERS + 1e-12)


class SimulatedCapture(NamedTuple):
    """A degraded image, with the scene and the tilt field that produced it."""

    scene: Pixels  # after lighting, before turbulence and sensor
    image: Pixels
    field: Floats  # tilt, at the resolution of `image`


@cache
def _get_psf_bank() -> Floats:
    """Return short-exposure PSFs as an array of shape (D/r0, sample, 21, 21)."""
    rng = np.random.default_rng(0)
    uncropped = [
        turbulence.sample_point_spread_functions(rng, d_over_r0, 200)
        for d_over_r0 in _D_OVER_R0_VALUES
    ]
    kernels = np.stack(uncropped)[..., 6:27, 6:27]
    return (kernels / kernels.sum(axis=(2, 3), keepdims=True)).astype(np.float32)  # type: ignore[no-any-return]


def apply_random_blur(rng: np.random.Generator, image: Pixels, blur_sigma: float) -> Pixels:
    """Blur `image` with an optical, motion or Gaussian kernel of about `blur_sigma` pixels."""
    selector = rng.random()
    if selector < 0.5 and blur_sigma > 0.8:
        d_over_r0 = np.clip((blur_sigma - 0.7) * 3.6, 1, 7)
        bank = _get_psf_bank()[np.abs(_D_OVER_R0_VALUES - d_over_r0).argmin()]
        first, second = (cv2.filter2D(image, -1, kernel) for kernel in rng.choice(bank, 2))
        alpha = cv2.resize(rng.random((4, 4), np.float32), image.shape[1::-1])
        return cv2.blendLinear(first, second, alpha, 1 - alpha)
    if selector > 0.92:
        motion_kernel = np.zeros((15, 15), np.float32)
        angle = rng.uniform(0, np.pi)
        x, y = (
            (np.array([np.cos(angle), np.sin(angle)]) * min(7, 2 * blur_sigma)).round().astype(int)
        )
        cv2.line(motion_kernel, (7 - x, 7 - y), (7 + x, 7 + y), (1.0,))
        image, blur_sigma = (
            cv2.filter2D(image, -1, motion_kernel / motion_kernel.sum()),
            blur_sigma / 2,
        )
    sigma_x, sigma_y = blur_sigma * np.exp(rng.normal(0, 0.1, 2))
    return cv2.GaussianBlur(image, (0, 0), sigma_x, sigmaY=sigma_y)


def sample_tilt_field(
    rng: np.random.Generator, shape: tuple[int, ...], rms: float, scale: float
) -> Floats:
    """Sample a tilt field with either a Gaussian-filtered or a power-law spectrum."""
    if rng.random() < 0.5:
        return tilt.sample_gaussian_field(rng, shape, rms, rng.triangular(5.5, 7.5, 20) * scale)
    return tilt.sample_power_law_field(rng, shape, rms * 0.85, rng.triangular(6, 12, 60) * scale)


def sample_heavy_tailed_field(
    rng: np.random.Generator, shape: tuple[int, ...], rms: float
) -> Floats:
    """Sample a tilt field over a canvas of `shape`, with the statistics of real turbulence.

    Optical flow in footage at 250 and 500 m differs from a Gaussian field in three ways. It
    stretches 1.3 to 1.5 times as much as it shears. Its gradients have a kurtosis of 9 or more,
    not 3. Its RMS varies between frames, with a log standard deviation of 0.2.
    """
    noise = rng.standard_normal((2, 48, 48, 2), np.float32).view(np.complex64)[..., 0]
    curl_free = _WAVE_DIRECTIONS * (_WAVE_DIRECTIONS * noise).sum(axis=0)
    outer_scale, inner_scale = rng.uniform(22, 55), rng.uniform(1.5, 4.5)
    spectrum = (
        (curl_free + rng.uniform(0.3, 0.7) * (noise - curl_free))
        * (_SQUARED_WAVENUMBERS + outer_scale**-2) ** (-tilt.KOLMOGOROV_EXPONENT / 2)
        * np.exp(-0.5 * _SQUARED_WAVENUMBERS * inner_scale**2)
    )
    spectrum[:, 0, 0] = 0
    low_pass = np.exp(-0.5 * _SQUARED_WAVENUMBERS * 10**2)
    coarse, fine = fft.ifft2([spectrum * low_pass, spectrum * (1 - low_pass)]).real
    # A log-normal envelope makes the fine scales intermittent.
    log_sigma = rng.uniform(0.35, 0.95)
    envelope = np.exp(log_sigma * sample_smooth_noise(rng, 8) - log_sigma**2 / 2)
    field = np.dstack(coarse + fine * envelope)
    field *= rms * rng.lognormal(0, 0.2) / field.std()
    return tilt.resize_field(field.astype(np.float32), shape)


def apply_jpeg_compression(image: Pixels, quality: float) -> Pixels:
    """Encode `image` as JPEG at `quality`, and decode it to three channels."""
    encoded = np.frombuffer(encode_jpeg(image, int(quality)), np.uint8)
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))


def degrade_canvas(rng: np.random.Generator, canvas: Pixels) -> SimulatedCapture:
    """Apply random downscaling, tilt, blur, noise and JPEG compression to `canvas`."""
    selector = rng.random()
    if selector < 0.1:  # barely degraded
        scale = rng.uniform(0.6, 1)
        rms = rng.uniform(0, 0.8)
        blur_sigma = rng.uniform(0.2, 0.9)
    elif selector < 0.55:  # small and blurred
        scale = rng.uniform(0.3, 0.8)
        rms = rng.uniform(0.3, 2.6)
        blur_sigma = rng.uniform(0.7, 2.0)
    else:  # large and warped
        scale = rng.uniform(0.7, 1)
        rms = rng.uniform(1, 4.2)
        blur_sigma = rng.uniform(0.6, 2.5)
    image = turbulence.rescale_image(canvas, scale)
    scale = len(image) / len(canvas)
    is_grayscale = np.array_equal(image[::8, ::8, 0], image[::8, ::8, 2])
    if is_grayscale:
        image = np.ascontiguousarray(image[..., 0])  # Process one channel, not three.
    field = sample_tilt_field(rng, image.shape, rms * scale, scale)
    irradiance = np.atleast_3d(apply_random_blur(rng, tilt.warp_image(image, field), blur_sigma))
    image = turbulence.add_sensor_noise(
        irradiance, rng.uniform(0.5, 3 if rng.random() < 0.8 else 7), rng
    )
    quality = rng.integers(75, 98) if rng.random() < 0.8 else rng.integers(35, 75)
    return SimulatedCapture(canvas, apply_jpeg_compression(image, int(quality)), field)
