"""Synthesis of many diverse training faces from fewer portraits.

Learning to invert degradation requires diversity but no identity labels. Facial regions of several
subjects are therefore spliced together, then deformed, rotated, relit and composited on a random
background.
"""

from collections.abc import Sequence

import cv2
import numpy as np
from sklearn.neighbors import NearestNeighbors

from standoff_models.arrays import Floats, Pixels, to_pixels
from standoff_models.encoding import tilt
from standoff_models.simulation.canvas import (
    CANVAS_SIZE,
    COARSE_GRID,
    DEPTH_MAP,
    EYE_SOCKET_MASK,
    Portrait,
    compute_squared_distance,
    sample_smooth_noise,
    upsample_to_canvas,
)


def _warp_to_landmarks(portrait: Portrait, landmarks: Floats) -> Floats:
    """Warp the canvas of `portrait` so that its five landmarks move to `landmarks`."""
    weights = np.dstack([np.exp(-compute_squared_distance(point, (26, 26))) for point in landmarks])
    field = weights @ (portrait.landmarks - landmarks) / (weights.sum(2, keepdims=True) + 0.05)
    return tilt.warp_image(portrait.canvas, upsample_to_canvas(field)).astype(np.float32)


def _splice_regions(rng: np.random.Generator, base: Portrait, donors: Sequence[Portrait]) -> Floats:
    """Blend the eyes, nose or mouth of `donors` into `base`, preserving its skin tone."""
    image: Floats = base.canvas.astype(np.float32)
    left_eye, right_eye, nose, *mouth = base.landmarks
    regions = [((left_eye + right_eye) / 2 - (0, 6), (44, 19)), (nose - (0, 5), (21, 19))]
    regions.append((np.mean(mouth, axis=0) + np.array([0, 7]), (34, 21)))
    for center, radii in regions:
        if rng.random() < 0.65:
            donor = _warp_to_landmarks(donors[int(rng.integers(len(donors)))], base.landmarks)
            low_pass = [
                cv2.GaussianBlur(
                    cv2.resize(source, (24, 24), interpolation=cv2.INTER_AREA), (0, 0), 2
                )
                for source in (image, donor)
            ]
            donor *= upsample_to_canvas((low_pass[0] + 8) / (low_pass[1] + 8))
            mask = upsample_to_canvas(
                np.exp(-(compute_squared_distance(center, radii) ** 3))
                * min(1, rng.uniform(0.5, 1.6))
            )
            image = cv2.blendLinear(donor, image, mask, 1 - mask)
    return image


_DEPTH_GRADIENTS = np.dstack(
    [np.gradient(DEPTH_MAP, CANVAS_SIZE / 48, axis=axis) for axis in (1, 0)]
)


def _replace_background(rng: np.random.Generator, image: Floats) -> Floats:
    """Replace the background, and sometimes the top of the head, with random polygons."""
    background: Floats = np.full((CANVAS_SIZE, CANVAS_SIZE, 3), rng.uniform(0, 230), np.float32)
    for _ in range(rng.integers(14)):
        color = (rng.uniform(0, 255) + rng.normal(0, 25, 3)).tolist()
        polygon = rng.integers(-40, CANVAS_SIZE + 40, (rng.integers(3, 6), 2), np.int32)
        cv2.fillConvexPoly(background, polygon, color)
    background = cv2.GaussianBlur(background, (0, 0), rng.uniform(0.5, 2.5))
    radii = rng.uniform(56, 76), rng.uniform(76, 110)
    head_distance = compute_squared_distance(
        (95.5, rng.uniform(88, 108)), radii
    ) + 0.06 * sample_smooth_noise(rng, 8)
    mask = np.clip(upsample_to_canvas(1 - head_distance) * 9 + 0.5, 0, 1)
    return cv2.blendLinear(image, background, mask, 1 - mask)


def _add_hair(rng: np.random.Generator, image: Floats) -> Floats:
    """Add synthetic hair or a hat, which photos cropped at the forehead lack."""
    face_distance = compute_squared_distance(
        (rng.normal(95.5, 4), 105), (rng.uniform(52, 85), rng.uniform(52, 76))
    )
    alpha = np.clip((face_distance + 0.08 * sample_smooth_noise(rng, 10) - 1) * 7, 0, 1)
    alpha = upsample_to_canvas(
        alpha * np.clip((rng.uniform(60, 150) - COARSE_GRID[..., 1]) / 20, 0, 1)
    )
    color = rng.triangular(0, 25, 190) * np.exp(rng.normal((-0.1, 0, 0.1), 0.06))
    texture = np.exp(
        0.25 * sample_smooth_noise(rng, 6) + rng.uniform(0, 0.3) * sample_smooth_noise(rng, 40)
    )
    return cv2.blendLinear(upsample_to_canvas(texture[..., None] * color), image, alpha, 1 - alpha)


def _relight_face(rng: np.random.Generator, image: Floats) -> Floats:
    """Apply random directional lighting and local contrast changes."""
    light_direction = rng.normal((0, 0.35), (0.35, 0.35)).astype(np.float32)
    log_shading = np.tanh(_DEPTH_GRADIENTS @ light_direction) * 0.7 + rng.uniform(
        0, 0.2
    ) * sample_smooth_noise(rng, int(rng.integers(3, 9)))
    log_shading -= rng.uniform(0, 0.4) * EYE_SOCKET_MASK
    # Scale the existing shading and fine detail, to simulate deep-set eyes and skin folds.
    for sigma, max_gain in ((5.0, 0.6), (1.5, 0.4)):
        blurred = cv2.GaussianBlur(image, (0, 0), sigma)
        gain = rng.uniform(-0.3, max_gain)
        image = cv2.addWeighted(image, 1 + gain, blurred, -gain, 0)
    return cv2.multiply(
        image, cv2.cvtColor(upsample_to_canvas(np.exp(log_shading)), cv2.COLOR_GRAY2BGR)
    )


def _sample_head_rotation(rng: np.random.Generator) -> Floats:
    """Sample the coarse-grid sampling field of a random yaw and pitch, in canvas pixels."""
    angles = rng.normal(0, (0.28, 0.13)).clip(-0.65, 0.65)
    rotation_field = (DEPTH_MAP[..., None] - 42) * np.sin(angles) + (COARSE_GRID - 95.5) * (
        np.cos(angles) - 1
    ) / 2
    # The field is inverted on the coarse grid, where one pixel spans four canvas pixels.
    return 4 * tilt.invert_field((rotation_field / 4).astype(np.float32))


def _deform_face(rng: np.random.Generator, image: Floats) -> Floats:
    """Apply a random symmetric deformation to the face, then a random yaw and pitch."""
    shape_field = sample_smooth_noise(rng, int(rng.integers(4, 10)), 2) * rng.uniform(0.2, 1.1)
    shape_field += shape_field[:, ::-1] * (-1, 1)
    shape_field += (COARSE_GRID - 95.5) * (rng.normal(0, 0.025), 0)
    # Simulate a long lens, which shows more of the cheeks and jaw than a close-up does.
    shape_field -= (
        (COARSE_GRID - 95.5) * np.clip(1 - DEPTH_MAP[..., None] / 46, 0, 0.7) * rng.uniform(0, 0.24)
    )
    return tilt.warp_image(image, upsample_to_canvas(shape_field + _sample_head_rotation(rng)))


def turn_head(rng: np.random.Generator, portrait: Portrait) -> Portrait:
    """Return `portrait` with a random yaw and pitch, rendered on a generic head's depth map."""
    field = upsample_to_canvas(_sample_head_rotation(rng))
    landmarks = portrait.landmarks
    for _ in range(tilt.INVERSION_ITERATIONS):
        columns, rows = landmarks.round().astype(int).clip(0, CANVAS_SIZE - 1).T
        landmarks = portrait.landmarks - field[rows, columns]
    return Portrait(tilt.warp_image(portrait.canvas, field), landmarks)


def _randomize_exposure(rng: np.random.Generator, image: Floats) -> Pixels:
    """Apply a random gain, white balance, black level and gamma, and quantize to 8 bits."""
    skin_level = image[70:130, 70:120].mean()
    gains = rng.uniform(80, 170) / max(skin_level, 1) * np.exp(rng.normal(0, 0.06, 3))
    levels = np.clip(np.arange(256)[:, None] / 0.7 * gains, 0, 255) / 255
    black_level = rng.uniform(0, 25)
    curves = black_level + (255 - black_level) * levels ** np.exp(rng.normal(0, 0.2))
    return cv2.LUT(cv2.convertScaleAbs(cv2.max(image, 0.0), alpha=0.7), to_pixels(curves)[None])


def _randomize_grayscale(
    rng: np.random.Generator, pixels: Pixels, probability: float = 0.5
) -> Pixels:
    """Convert `pixels` to three-channel grayscale with the given `probability`."""
    if rng.random() < probability:
        return cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)
    return pixels


def synthesize_face(rng: np.random.Generator, portraits: Sequence[Portrait]) -> Pixels:
    """Return an approximately aligned canvas of a synthetic identity."""
    image = _splice_regions(rng, portraits[int(rng.integers(len(portraits)))], portraits)
    if rng.random() < 0.8:
        image = _replace_background(rng, image)
    return _randomize_grayscale(
        rng, _randomize_exposure(rng, _deform_face(rng, _relight_face(rng, image)))
    )


class FaceMixer:
    """Synthesizes faces from thousands of photos, whose poses are diverse without deformation."""

    _DONOR_COUNT = 200  # nearest neighbors by pose, per portrait

    def __init__(self, portraits: Sequence[Portrait]) -> None:
        self._portraits = [*portraits, *(portrait.flip_horizontal() for portrait in portraits)]
        poses = np.array([portrait.landmarks.ravel() for portrait in self._portraits])
        neighbors = NearestNeighbors(
            n_neighbors=min(self._DONOR_COUNT, len(portraits)), algorithm="brute"
        )
        self._donors = neighbors.fit(poses).kneighbors(return_distance=False)

    def sample_canvas(self, rng: np.random.Generator) -> Pixels:
        """Return the unmodified canvas of a random source portrait."""
        return self._portraits[int(rng.integers(len(self._portraits)))].canvas

    def sample_portrait(
        self, rng: np.random.Generator, grayscale_probability: float = 0.5
    ) -> Portrait:
        """Splice a random portrait with donors of similar pose, and augment the result."""
        index = int(rng.integers(len(self._portraits)))
        base = self._portraits[index]
        image = base.canvas.astype(np.float32)
        if rng.random() < 0.85:
            image = _splice_regions(
                rng, base, [self._portraits[donor] for donor in self._donors[index]]
            )
        if rng.random() < 0.6:
            image = _add_hair(rng, image)
        if rng.random() < 0.3:
            image = _replace_background(rng, image)
        if rng.random() < 0.2:
            image = _relight_face(rng, image)
        pixels = _randomize_exposure(rng, image) if rng.random() < 0.6 else to_pixels(image)
        return Portrait(_randomize_grayscale(rng, pixels, grayscale_probability), base.landmarks)
