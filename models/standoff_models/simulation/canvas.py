"""Aligned square face images (canvases) with a margin around the chip, and soft masks for them.

Masks are computed on `COARSE_GRID`, at a quarter of the canvas resolution, and upsampled once.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from standoff_models.arrays import Floats, Pixels
from standoff_models.detection.alignment import (
    compute_crop_landmarks,
    estimate_similarity,
    transform_points,
    warp_square,
)
from standoff_models.encoding import tilt

CANVAS_SIZE = 192
CANVAS_LANDMARKS = compute_crop_landmarks(CANVAS_SIZE)

_PIXEL_GRID = tilt.get_pixel_grid(CANVAS_SIZE, CANVAS_SIZE)
COARSE_GRID = cv2.resize(_PIXEL_GRID, (48, 48), interpolation=cv2.INTER_AREA)


@dataclass(frozen=True)
class Portrait:
    """An aligned canvas and its five facial landmarks, in canvas coordinates."""

    canvas: Pixels
    landmarks: Floats

    @classmethod
    def from_image(cls, image: Pixels, landmarks: Floats) -> Portrait:
        """Align the face at `landmarks` in `image` to the canvas reference landmarks."""
        matrix = estimate_similarity(landmarks, CANVAS_LANDMARKS)
        canvas = warp_square(image, matrix, CANVAS_SIZE, cv2.BORDER_REPLICATE)
        return cls(canvas, transform_points(landmarks, matrix))

    def flip_horizontal(self) -> Portrait:
        """Return the mirror image, with the left and right landmarks swapped."""
        landmarks = self.landmarks[[1, 0, 2, 4, 3]] * (-1, 1) + (CANVAS_SIZE - 1, 0)
        return Portrait(cv2.flip(self.canvas, 1), landmarks.astype(np.float32))


def compute_squared_distance(
    center: Sequence[float] | Floats, radii: Sequence[float], grid: Floats = COARSE_GRID
) -> Floats:
    """Return each `grid` point's squared distance from `center`, in units of `radii`."""
    squared: Floats = ((grid[..., 0] - center[0]) / radii[0]) ** 2
    return squared + ((grid[..., 1] - center[1]) / radii[1]) ** 2


def upsample_to_canvas(coarse: Floats) -> Floats:
    """Resize a coarse-grid array to the canvas size, as float32."""
    return cv2.resize(coarse.astype(np.float32), (CANVAS_SIZE, CANVAS_SIZE))


def sample_smooth_noise(
    rng: np.random.Generator, cell_count: int, channel_count: int = 1
) -> Floats:
    """Sample Gaussian noise of `cell_count` cells per side, interpolated to the coarse grid."""
    values = rng.standard_normal((cell_count, cell_count, channel_count), np.float32)
    return cv2.resize(values, (48, 48), interpolation=cv2.INTER_CUBIC)


EYE_SOCKET_MASK = sum(
    np.exp(-compute_squared_distance(eye, (15, 10))) for eye in CANVAS_LANDMARKS[:2]
)


def _build_depth_map() -> Floats:
    """Build the depth map of a generic head, in canvas pixels toward the camera."""
    head = 46 * np.exp(-(compute_squared_distance((95.5, 96), (56, 90)) ** 1.5))
    nose = 17 * np.exp(-compute_squared_distance((95.5, 106), (10, 17)))
    lips = 5 * np.exp(-compute_squared_distance((95.5, 134), (20, 16)))
    depth: Floats = (head + nose + lips - 6 * EYE_SOCKET_MASK).astype(np.float32)
    return depth


DEPTH_MAP = _build_depth_map()
