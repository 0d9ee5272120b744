"""Exposure correction of dark images, in which underexposure dominates the networks' outputs."""

import cv2
import numpy as np

from standoff_models.arrays import Pixels, to_pixels

_DARK_SCENE_LEVEL = 24  # mean gray level; above it, detector confidence does not depend on exposure
_DARK_FACE_LEVEL = 50  # mean gray level; well-lit faces of any skin tone are above it
_TARGET_LEVEL = 110  # mean gray level after correction
_MAX_GAIN = 32  # a higher gain amplifies only noise
_WASHED_OUT_LEVEL = 200  # after brightening; a face above it has too little contrast to detect
_MIN_LIT_PIXELS = 36  # the area of the smallest detectable face
_LIT_REGION_MARGIN = 32  # pixels; a multiple of the detector's strides
_GRAY_LEVELS = np.arange(256, dtype=np.float32)


def _compute_mean_level(image: Pixels) -> float:
    return float(np.mean(cv2.mean(image)[: image.shape[2] if image.ndim == 3 else 1]))


def _compute_gain(image: Pixels, dark_level: float) -> float:
    """Return the gain to `_TARGET_LEVEL`, or 1 if the mean level is at least `dark_level`."""
    level = _compute_mean_level(image)
    return 1.0 if level >= dark_level else min(_MAX_GAIN, _TARGET_LEVEL / max(level, 1e-3))


def get_face_center(chip: Pixels) -> Pixels:
    """Return the part of `chip` that is skin, without background or hair."""
    height, width = chip.shape[:2]
    return chip[height * 3 // 8 : height * 7 // 8, width // 4 : width * 3 // 4]


def compute_face_gain(chip: Pixels) -> float:
    """Return the gain for `chip`, metered on its center to exclude backlight and dark hair."""
    return _compute_gain(get_face_center(chip), _DARK_FACE_LEVEL)


def apply_gain(image: Pixels, gain: float) -> Pixels:
    return image if gain == 1 else cv2.convertScaleAbs(image, alpha=gain)


def _build_tone_curve(gain: float) -> Pixels:
    """Return a lookup table that applies `gain` to shadows, and compresses highlights."""
    return to_pixels(_GRAY_LEVELS * gain / (1 + (gain - 1) * _GRAY_LEVELS / 255))


def create_exposures(image: Pixels) -> list[tuple[Pixels, int, int]]:
    """Return the exposures of `image` to detect faces in, each with its left and top offset.

    A dark scene is brightened. If that washes out a lit region, as at a floodlit gate, the region
    follows at its own exposure.
    """
    if (gain := _compute_gain(image, _DARK_SCENE_LEVEL)) == 1:
        return [(image, 0, 0)]
    brightened = cv2.LUT(image, _build_tone_curve(gain))
    green = brightened if image.ndim == 2 else cv2.extractChannel(brightened, 1)
    is_lit = green > _WASHED_OUT_LEVEL
    if np.count_nonzero(is_lit) < _MIN_LIT_PIXELS:
        return [(brightened, 0, 0)]
    x, y, width, height = cv2.boundingRect(is_lit.view(np.uint8))
    margin = _LIT_REGION_MARGIN
    left, top = (max(0, (start // margin - 1) * margin) for start in (x, y))
    region = image[top : y + height + margin, left : x + width + margin]
    lit_gain = max(1.0, _TARGET_LEVEL / float(np.median(image[is_lit])))
    return [(brightened, 0, 0), (cv2.LUT(region, _build_tone_curve(lit_gain)), left, top)]
