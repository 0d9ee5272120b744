"""Quality and pose measurements of face and body chips."""

import math
from dataclasses import dataclass

import cv2

from standoff_models.arrays import Floats, Pixels
from standoff_models.detection.alignment import (
    CHIP_LANDMARKS,
    estimate_chip_transform,
    transform_points,
)

_MIN_TILT_RMS, _SEVERE_TILT_RMS = 1.1, 1.7  # pixels; a prediction below the first is mostly noise
GOOD_QUALITY = 0.84  # the overall quality above which a face gains nothing from the adapter
_NOSE_DEPTH = 16  # chip pixels by which the nose tip protrudes from the plane of the face
# Nine in ten turbulent probes have a lower sharpness, and most noisy or occluded ones a higher.
_BLUR_THRESHOLD = 0.58
FULL_SHARPNESS = 0.4  # the sharpness of a typical photo


@dataclass(frozen=True)
class QualityScores:
    overall: float
    size: float
    sharpness: float
    yaw: float
    roll: float
    turbulence: float | None

    @property
    def is_degraded(self) -> bool:
        """Whether the quality is low enough for a face to gain from the adapter."""
        return self.overall < GOOD_QUALITY

    @property
    def tilt_severity(self) -> float:
        """The severity in [0, 1]: 0 for negligible tilt, 1 where it is the main degradation."""
        excess = (self.turbulence or 0) - _MIN_TILT_RMS
        return min(1.0, max(0.0, excess / (_SEVERE_TILT_RMS - _MIN_TILT_RMS)))

    @property
    def is_blurred(self) -> bool:
        """Whether the chip is degraded by blur, as at long range, rather than by occlusion."""
        return self.overall < GOOD_QUALITY and self.sharpness < _BLUR_THRESHOLD


@dataclass(frozen=True)
class Chip:
    """An encoder input, with the measurements that need the source image."""

    pixels: Pixels
    box: Floats
    size: float  # a face's width or a body's height, in source image pixels
    yaw: float = 0.0
    roll: float = 0.0
    undetected: bool = False  # whether the detector found no face in the caller's box
    crop_jpeg: bytes | None = None  # for review, if `keep_crop` was set
    confidence: float = 1.0  # the face detector's; 1 if it did not run


def estimate_pose(landmarks: Floats) -> tuple[float, float]:
    """Return the yaw and roll, in degrees, of the face at `landmarks`."""
    matrix = estimate_chip_transform(landmarks)
    nose_offset = transform_points(landmarks[2], matrix)[0] - CHIP_LANDMARKS[2, 0]
    yaw, roll = math.atan2(nose_offset, _NOSE_DEPTH), math.atan2(matrix[0, 1], matrix[0, 0])
    return math.degrees(yaw), math.degrees(roll)


def measure_quality(
    chip: Chip, saturation_size: float, overall: float | None, turbulence: float | None
) -> QualityScores:
    """Return the scores of `chip`. If `overall` is None, derive it from size and sharpness."""
    gray = cv2.cvtColor(chip.pixels, cv2.COLOR_BGR2GRAY)
    smoothed = cv2.GaussianBlur(gray, (5, 5), 0)
    fine_detail = cv2.norm(gray, smoothed, cv2.NORM_L1)
    total_detail = cv2.norm(gray, cv2.blur(smoothed, (9, 9)), cv2.NORM_L1)
    sharpness = min(1.0, 2 * fine_detail / max(total_detail, 1))
    if overall is None:
        size_factor = min(1, chip.size / saturation_size)
        overall = math.sqrt(size_factor * min(1, sharpness / FULL_SHARPNESS))
    if total_detail < gray.size / 4:  # A blank chip is outside every model's training data.
        overall = 0.0
    overall = min(1.0, max(0.0, overall))
    return QualityScores(overall, chip.size, sharpness, chip.yaw, chip.roll, turbulence)
