"""Training chips for the spectrum classifier: real visible faces, and simulated thermal ones.

Both classes get the same random rendering, so that only the face's own structure separates them.
"""

import cv2
import numpy as np

from standoff_models.arrays import Floats, Pixels, to_pixels
from standoff_models.detection.alignment import CHIP_SIZE, align_chip
from standoff_models.detection.spectral import align_infrared_chip
from standoff_models.imaging.palettes import PALETTE_NAMES, get_palette
from standoff_models.simulation.canvas import CANVAS_SIZE, Portrait, sample_smooth_noise
from standoff_models.simulation.defects import DEFECTS
from standoff_models.training.data.degradation import apply_jpeg_compression, degrade_canvas
from standoff_models.training.data.thermal_camera import simulate_thermal_chip

_VISIBLE_DEFECTS = ("sunglasses", "mask", "cap", "overexposed", "side-lit", "noisy", "eye-bar")
_ROWS, _COLUMNS = np.indices((CHIP_SIZE, CHIP_SIZE))


def _simulate_near_infrared(rng: np.random.Generator, portrait: Portrait) -> Pixels:
    """Approximate an active near-infrared camera: pale skin and lips, and sometimes lit pupils."""
    pale = to_pixels(255 * (portrait.canvas[..., 2] / 255) ** rng.uniform(0.35, 0.8))
    if rng.random() < 0.5:
        for eye in portrait.landmarks[:2].round().astype(int).tolist():
            cv2.circle(pale, eye, int(rng.integers(1, 4)), (255,), -1, cv2.LINE_AA)
    return cv2.cvtColor(pale, cv2.COLOR_GRAY2BGR)


def _simulate_visible_chip(rng: np.random.Generator, portrait: Portrait) -> Pixels:
    canvas, selector = portrait.canvas, rng.random()
    if selector < 0.15:
        canvas = _simulate_near_infrared(rng, portrait)
    elif selector < 0.3:
        canvas = DEFECTS[rng.choice(_VISIBLE_DEFECTS)](canvas, rng)
    if rng.random() < 0.4:
        canvas = degrade_canvas(rng, canvas).image
    landmarks = portrait.landmarks + rng.normal(0, rng.uniform(0.5, 3), (5, 2))
    landmarks = (landmarks + 0.5) * len(canvas) / CANVAS_SIZE - 0.5
    gray = cv2.cvtColor(canvas, cv2.COLOR_BGR2GRAY)
    if rng.random() < 0.3:  # A visible photo that was sent as thermal, and read in either polarity.
        polarity = np.float32(rng.choice([-1, 1]))
        return align_infrared_chip(gray * polarity, landmarks)[..., 0]
    return align_chip(gray, landmarks)


def _render_thermal_chip(rng: np.random.Generator, portrait: Portrait) -> Pixels:
    """Return a thermal chip as white-hot, black-hot, or the luma of a false-color palette."""
    chip, selector = simulate_thermal_chip(rng, portrait)[..., 0], rng.random()
    if selector < 0.45:  # Undo the compression of cold areas that alignment applies.
        level = np.arctanh(np.clip((chip - 150.0) / 110, -0.999, 0.999))
        chip = to_pixels(rng.uniform(150, 225) + level * rng.uniform(40, 110))
    if rng.random() < 0.15:
        return cv2.bitwise_not(chip)
    if rng.random() < 0.2:
        return cv2.cvtColor(get_palette(rng.choice(PALETTE_NAMES))[chip], cv2.COLOR_BGR2GRAY)
    return chip


def _sample_face_mask(rng: np.random.Generator) -> Floats:
    """Sample the mask of a face on a black background, as segmentation or a flash leaves it."""
    distance = ((_COLUMNS - rng.normal(56, 3)) / rng.uniform(33, 52)) ** 2
    distance += ((_ROWS - rng.normal(62, 4)) / rng.uniform(48, 70)) ** 2
    distance += 0.05 * cv2.resize(sample_smooth_noise(rng, 12), (CHIP_SIZE, CHIP_SIZE))
    mask: Floats = np.clip((1 - distance) * rng.uniform(3, 30), 0, 1)
    return mask


def simulate_spectrum_chip(
    rng: np.random.Generator, portrait: Portrait, *, is_thermal: bool
) -> Pixels:
    """Return a single-channel chip of `portrait` in one spectrum, with a random tone curve."""
    chip = (_render_thermal_chip if is_thermal else _simulate_visible_chip)(rng, portrait)
    knots = np.cumsum([0, *np.exp(rng.normal(0, 0.3, 4))])
    low = rng.uniform(0, 170) * (rng.random() < 0.3)
    curve = np.interp(range(256), np.linspace(0, 255, 5), low + knots / knots[-1] * (255 - low))
    levels = curve[chip]
    if rng.random() < 0.25:
        levels *= _sample_face_mask(rng)
    if rng.random() < 0.3:
        levels += rng.normal(0, rng.uniform(0.5, 4), levels.shape)
    if rng.random() < 0.3:
        return apply_jpeg_compression(to_pixels(levels), rng.uniform(40, 95))[..., 0]
    return to_pixels(levels)
