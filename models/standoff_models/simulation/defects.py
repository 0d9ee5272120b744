"""Simulated image defects that raise non-mated scores when both images have the same one.

Each defect takes a 180 px image with a centered face about 95 px wide. Its parameters are sampled
from `rng`, so one seed applies an identical defect to many images.
"""

from collections.abc import Callable

import cv2
import numpy as np

from standoff_models.arrays import Pixels, to_pixels
from standoff_models.imaging.images import encode_jpeg, read_image

RandomGenerator = np.random.Generator
Defect = Callable[[Pixels, RandomGenerator], Pixels]
_EYE_CENTERS, _MOUTH_CENTER = ((70, 79), (110, 79)), (90, 122)


def _sample_color(rng: RandomGenerator, low: int = 0, high: int = 255) -> list[float]:
    color: list[float] = np.clip(rng.uniform(low, high) + rng.normal(0, 20, 3), 0, 255).tolist()
    return color


def _fill_ellipse(
    image: Pixels, center: tuple[int, int], radii: list[int], color: list[float]
) -> Pixels:
    return cv2.ellipse(image, center, radii, 0, 0, 360, color, -1, cv2.LINE_AA)


def _scale_axes(image: Pixels, scale_x: float, scale_y: float) -> Pixels:
    return cv2.resize(image, None, fx=scale_x, fy=scale_y, interpolation=cv2.INTER_AREA)


def _add_sunglasses(image: Pixels, rng: RandomGenerator) -> Pixels:
    image, color = image.copy(), _sample_color(rng, 0, 30)
    radii = rng.integers((16, 10), (22, 16)).tolist()
    for eye in _EYE_CENTERS:
        _fill_ellipse(image, eye, radii, color)
    return cv2.line(image, (42, 75), (138, 75), color, 3)


def _add_eye_bar(image: Pixels, rng: RandomGenerator) -> Pixels:
    half_height = int(rng.integers(7, 14))
    return cv2.rectangle(
        image.copy(), (45, 79 - half_height), (135, 79 + half_height), _sample_color(rng), -1
    )


def _add_face_mask(image: Pixels, rng: RandomGenerator) -> Pixels:
    return _fill_ellipse(
        image.copy(), (90, 126), rng.integers((38, 24), (50, 34)).tolist(), _sample_color(rng)
    )


def _add_cap(image: Pixels, rng: RandomGenerator) -> Pixels:
    return _fill_ellipse(
        image.copy(), (90, 40), rng.integers((52, 26), (66, 36)).tolist(), _sample_color(rng)
    )


def _occlude_half(image: Pixels, rng: RandomGenerator) -> Pixels:
    center = 90 + int(rng.choice([-1, 1]) * rng.uniform(42, 58)), int(rng.uniform(80, 130))
    return _fill_ellipse(image.copy(), center, [44, 66], _sample_color(rng))


def _add_random_lines(image: Pixels, rng: RandomGenerator) -> Pixels:
    """Draw random lines over the face, to simulate paint, a stamp or another occlusion."""
    image, color = image.copy(), _sample_color(rng)
    for _ in range(rng.integers(2, 7)):
        endpoints = rng.integers(45, 140, (2, 2)).tolist()
        cv2.line(image, endpoints[0], endpoints[1], color, int(rng.integers(2, 9)), cv2.LINE_AA)
    return image


def _apply_side_lighting(image: Pixels, rng: RandomGenerator) -> Pixels:
    ramp = np.tanh(np.linspace(-1, 1, image.shape[1]) * rng.choice([-1, 1]) * rng.uniform(4, 14))
    return to_pixels(image * (0.75 + 0.68 * ramp[:, None]))


def _add_moire(image: Pixels, rng: RandomGenerator) -> Pixels:
    """Add the sinusoidal pattern that results from photographing a screen."""
    y, x = np.indices(image.shape[:2])
    angle, period = rng.uniform(0, np.pi), rng.uniform(4, 14)
    wave = np.sin((x * np.cos(angle) + y * np.sin(angle)) * 2 * np.pi / period)
    return to_pixels(image * (1 + rng.uniform(0.15, 0.4) * wave[..., None]))


def _pixelate_image(image: Pixels, rng: RandomGenerator) -> Pixels:
    downscaled = _scale_axes(image, *[1 / rng.uniform(3, 7)] * 2)
    return cv2.resize(downscaled, image.shape[1::-1], interpolation=cv2.INTER_NEAREST)


def _oversharpen_image(image: Pixels, rng: RandomGenerator) -> Pixels:
    gain, blurred = rng.uniform(2, 6), cv2.GaussianBlur(image, (0, 0), rng.uniform(1.5, 4))
    return cv2.addWeighted(image, 1 + gain, blurred, -gain, 0)


def _posterize_image(image: Pixels, rng: RandomGenerator) -> Pixels:
    step = 255 / rng.integers(1, 5)
    return to_pixels(np.rint(image / step) * step)


def draw_cartoon_face(rng: RandomGenerator) -> Pixels:
    """Draw a random 180 px cartoon avatar."""
    image, hair_color = (
        np.full((180, 180, 3), _sample_color(rng, 100), np.uint8),
        _sample_color(rng, 0, 120),
    )
    skin_color = (np.array([0.62, 0.78, 1]) * rng.uniform(110, 255)).tolist()
    _fill_ellipse(image, (90, 72), rng.integers((48, 46), (58, 58)).tolist(), hair_color)
    _fill_ellipse(image, (90, 96), rng.integers((42, 50), (50, 60)).tolist(), skin_color)
    eye_radii = rng.integers((6, 4), (11, 8)).tolist()
    for x, y in _EYE_CENTERS:
        _fill_ellipse(
            _fill_ellipse(image, (x, y), eye_radii, [255, 255, 255]), (x, y), [4, 4], hair_color
        )
        cv2.line(image, (x - 10, y - 13), (x + 10, y - 13), hair_color, 3, cv2.LINE_AA)
    _fill_ellipse(
        image, (90, 102), [6, int(rng.integers(3, 9))], [0.8 * channel for channel in skin_color]
    )
    return _fill_ellipse(
        image, _MOUTH_CENTER, rng.integers((10, 2), (20, 8)).tolist(), [70, 60, 160]
    )


DEFECTS: dict[str, Defect] = {
    "dark": lambda image, rng: to_pixels(image * rng.uniform(0.05, 0.2)),
    "overexposed": lambda image, rng: to_pixels(image * rng.uniform(1.8, 3)),
    "hazy": lambda image, rng: to_pixels(image * rng.uniform(0.1, 0.3) + rng.uniform(60, 170)),
    "side-lit": _apply_side_lighting,
    "tinted": lambda image, rng: to_pixels(image * rng.permutation([0.25, rng.random(), 1.3])),
    "negative": lambda image, _: cv2.bitwise_not(image),
    "upside-down": lambda image, _: cv2.rotate(image, cv2.ROTATE_180),
    "squeezed": lambda image, rng: _scale_axes(image, rng.uniform(0.45, 0.7), 1),
    "flattened": lambda image, rng: _scale_axes(image, 1, rng.uniform(0.45, 0.7)),
    "blurred": lambda image, rng: cv2.GaussianBlur(image, (0, 0), rng.uniform(1.5, 3.5)),
    "noisy": lambda image, rng: to_pixels(image + rng.normal(0, rng.uniform(15, 45), image.shape)),
    "compressed": lambda image, rng: read_image(encode_jpeg(image, int(rng.integers(3, 10)))),
    "pixelated": _pixelate_image,
    "oversharpened": _oversharpen_image,
    "posterised": _posterize_image,
    "striped": _add_moire,
    "sunglasses": _add_sunglasses,
    "eye-bar": _add_eye_bar,
    "mask": _add_face_mask,
    "cap": _add_cap,
    "half-hidden": _occlude_half,
    "scribble": _add_random_lines,
    "drawn": lambda _, rng: draw_cartoon_face(rng),
}
