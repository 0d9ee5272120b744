"""Five-point face alignment, for chips and for the larger crops that are stored."""

import cv2
import numpy as np

from standoff_models.arrays import Floats, Pixels
from standoff_models.packs.manifest import Preprocessing

CHIP_SIZE = 112
CROP_SCALE = 1.2  # crop pixels per chip pixel
# The reference positions of ArcFace-style encoders: eyes, nose tip and mouth corners, left to right
# in the image.
CHIP_LANDMARKS = np.array(
    [
        [38.2946, 51.6963],
        [73.5318, 51.5014],
        [56.0252, 71.7366],
        [41.5493, 92.3655],
        [70.7299, 92.2041],
    ],
    np.float32,
)


def estimate_similarity(source: Floats, target: Floats) -> Floats:
    """Return the least-squares 2x3 similarity transform from `source` points to `target`."""
    source_points, target_points = (
        np.ascontiguousarray(points, np.float64).view(np.complex128).ravel()
        for points in (source, target)
    )
    source_center = source_points.sum() / len(source_points)
    target_center = target_points.sum() / len(target_points)
    centered = source_points - source_center
    rotation = np.vdot(centered, target_points) / np.vdot(centered, centered)  # includes scale
    shift = target_center - rotation * source_center
    return np.array(
        [[rotation.real, -rotation.imag, shift.real], [rotation.imag, rotation.real, shift.imag]]
    )


def transform_points(points: Floats, matrix: Floats) -> Floats:
    """Apply the 2x3 affine `matrix` to `points`."""
    transformed: Floats = (points @ matrix[:, :2].T + matrix[:, 2]).astype(np.float32)
    return transformed


def get_scale(matrix: Floats) -> float:
    """Return the scale factor of the similarity transform `matrix`."""
    return float(np.hypot(matrix[0, 0], matrix[0, 1]))


def warp_square(
    image: Pixels, matrix: Floats, size: int, border: int = cv2.BORDER_CONSTANT
) -> Pixels:
    """Warp `image` by `matrix` to a `size` x `size` square, supersampling to avoid aliasing."""
    factor = int(1 / get_scale(matrix))
    if factor < 2:
        return cv2.warpAffine(image, matrix, (size, size), borderMode=border)
    factor = min(factor, 16)
    scaled_matrix = matrix * factor
    scaled_matrix[:, 2] += (factor - 1) / 2
    supersampled = cv2.warpAffine(
        image, scaled_matrix, (size * factor, size * factor), borderMode=border
    )
    return cv2.resize(supersampled, (size, size), interpolation=cv2.INTER_AREA)


def estimate_chip_transform(landmarks: Floats, size: int = CHIP_SIZE) -> Floats:
    """Return the similarity transform from image coordinates to a chip of `size` pixels."""
    return estimate_similarity(landmarks, CHIP_LANDMARKS * (size / CHIP_SIZE))


def align_chip(image: Pixels, landmarks: Floats, size: int = CHIP_SIZE) -> Pixels:
    """Return the aligned square chip of the face at `landmarks`."""
    return warp_square(image, estimate_chip_transform(landmarks, size), size)


def compute_crop_landmarks(size: int) -> Floats:
    """Return the reference landmarks of a `size`-pixel crop with a margin around the chip."""
    landmarks: Floats = (CHIP_LANDMARKS - (55.5, 60)) * CROP_SCALE + (size - 1) / 2
    return landmarks


def resize_chip(chip: Pixels, preprocessing: Preprocessing) -> Pixels:
    """Resize `chip` to the input size in `preprocessing`, center-cropping for a narrower model."""
    height, width = preprocessing.height, preprocessing.width
    if chip.shape[:2] == (height, width):
        return chip
    margin = max(0, chip.shape[1] - len(chip) * width // height) // 2
    center_crop = chip[:, margin : chip.shape[1] - margin]
    return cv2.resize(center_crop, (width, height), interpolation=cv2.INTER_AREA)
