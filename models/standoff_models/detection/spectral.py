"""Alignment and intensity normalization of infrared faces."""

import cv2
import numpy as np

from standoff_models.arrays import Floats, Pixels, to_pixels
from standoff_models.detection.alignment import CHIP_SIZE, estimate_chip_transform, warp_square

_INNER_FACE = np.s_[36:104, 30:82]


def align_infrared_chip(image: Floats, landmarks: Floats) -> Pixels:
    """Return the aligned chip of counts or Stokes planes, invariant to camera gain and offset.

    Green is S0. Red and blue add S1 and S2 to it, so a chip with no polarization is gray.
    """
    matrix = estimate_chip_transform(landmarks)
    chip = np.atleast_3d(warp_square(image, matrix, CHIP_SIZE, cv2.BORDER_REPLICATE))
    # Upper percentiles set the scale, since glasses and a cold nose distort the lower ones.
    midpoint, high = np.percentile(chip[_INNER_FACE][..., 0], (60, 96))
    level = (chip[..., 0] - midpoint) / max(high - midpoint, 1e-9)
    gray = 150 + np.where(level > 0, 65 * np.tanh(level / 1.6), 110 * np.tanh(level / 2.7))
    if chip.shape[2] == 1:
        return cv2.cvtColor(to_pixels(gray), cv2.COLOR_GRAY2BGR)
    polarization = chip[..., 1:] - np.median(chip[_INNER_FACE][..., 1:], axis=(0, 1))
    polarization_scale = max(3 * polarization[_INNER_FACE].std(), 1e-9)
    s1, s2 = 38 * np.tanh(polarization / polarization_scale).transpose(2, 0, 1)
    return to_pixels(np.dstack([gray + s2, gray, gray + s1]))
