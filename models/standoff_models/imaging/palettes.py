"""False-color palettes of thermal cameras, and their inversion to intensity."""

from functools import cache

import cv2
import numpy as np

from standoff_models.arrays import Floats, Pixels, to_pixels
from standoff_models.errors import ImageError

_LUMA_WEIGHTS = np.array([0.114, 0.587, 0.299])
_COLOR_STOPS = {  # RGB, evenly spaced from cold to hot
    "iron": [
        (0, 0, 0), (36, 0, 130), (125, 0, 157), (186, 14, 140), (224, 60, 55),
        (243, 112, 0), (253, 170, 0), (255, 222, 35), (255, 255, 245),
    ],
    "rainbow": [
        (0, 0, 40), (0, 50, 160), (0, 135, 215), (60, 175, 70), (210, 210, 0),
        (255, 150, 20), (245, 35, 60), (255, 130, 110), (255, 240, 225),
    ],
}  # fmt: skip
_OPENCV_COLORMAPS = {
    "inferno": cv2.COLORMAP_INFERNO,
    "hot": cv2.COLORMAP_HOT,
    "jet": cv2.COLORMAP_JET,
    "turbo": cv2.COLORMAP_TURBO,
    "spectrum": cv2.COLORMAP_RAINBOW,
}
PALETTE_NAMES = (*_COLOR_STOPS, *_OPENCV_COLORMAPS)
_MAX_GRAY_CHROMA = 6  # the range of a gray pixel's channels, allowing for compression
_MAX_PALETTE_DISTANCE = 60  # the mean color distance above which an image is not in a palette
_MIN_SKIN_CHROMA = 20
# Skin is further from every palette than a quarter of its chroma, clipped to this range.
_SKIN_DISTANCE_RANGE = (20, 40)


@cache
def get_palette(name: str) -> Pixels:
    """Return the 256 BGR colors of the palette `name`."""
    if name in _OPENCV_COLORMAPS:
        levels = np.arange(256, dtype=np.uint8)
        return cv2.applyColorMap(levels, _OPENCV_COLORMAPS[name]).reshape(256, 3)
    stops = np.array(_COLOR_STOPS[name])[:, ::-1].T
    positions = np.linspace(0, 255, stops.shape[1])
    return to_pixels(np.stack([np.interp(range(256), positions, row) for row in stops], axis=1))


def _find_nearest_colors(colors: Pixels, name: str) -> tuple[Floats, Floats]:
    """Return each color's nearest index in the palette `name`, and its distance from it."""
    palette = get_palette(name).astype(np.float32)
    distances, indices = cv2.batchDistance(
        colors.astype(np.float32), palette, -1, normType=cv2.NORM_L2, K=1
    )
    return indices.ravel(), distances.ravel()


@cache
def _build_lookup_table(name: str) -> Floats:
    """Return the nearest palette index for every color, at five bits per channel."""
    color_cube = np.indices((32, 32, 32)).reshape(3, -1).T * 8 + 4
    return _find_nearest_colors(color_cube, name)[0].reshape(32, 32, 32).astype(np.float32)


def has_natural_colors(face: Pixels) -> bool:
    """Return whether the skin in `face` is colored, and not with the colors of any palette."""
    sample = cv2.resize(face, (8, 8), interpolation=cv2.INTER_AREA).reshape(-1, 3)
    chroma = float(np.median(np.ptp(sample, axis=1)))
    min_distance = np.clip(chroma / 4, *_SKIN_DISTANCE_RANGE)
    return chroma > _MIN_SKIN_CHROMA and all(
        _find_nearest_colors(sample, name)[1].mean() > min_distance for name in PALETTE_NAMES
    )


def recover_intensity(image: Pixels) -> Floats:
    """Map each pixel of the 8-bit color `image` to its index in the best-fitting palette."""
    sample = cv2.resize(image, (24, 24), interpolation=cv2.INTER_NEAREST).reshape(-1, 3)
    luma = cv2.cvtColor(image.astype(np.float32), cv2.COLOR_BGR2GRAY)
    chroma = np.ptp(sample, axis=1)
    if np.percentile(chroma, 98) <= _MAX_GRAY_CHROMA:
        return luma
    colored = sample[chroma > _MAX_GRAY_CHROMA]
    distances = {name: _find_nearest_colors(colored, name)[1].mean() for name in PALETTE_NAMES}
    name = min(distances, key=distances.__getitem__)
    if (chroma / 2).mean() < _find_nearest_colors(sample, name)[1].mean():
        return luma  # A gray image with a tint or a colored overlay.
    if distances[name] > _MAX_PALETTE_DISTANCE:
        raise ImageError(
            "the image's colors match no known thermal palette; send a thermal image as "
            "grayscale, or a visible-light photo with modality 'face'"
        )
    palette_luma = get_palette(name) @ _LUMA_WEIGHTS
    if np.diff(palette_luma).min() > -1:
        # Luma is monotonic in this palette, and JPEG preserves it better than chroma.
        return np.interp(luma, np.maximum.accumulate(palette_luma), range(256)).astype(np.float32)
    indices: Floats = _build_lookup_table(name)[tuple((image >> 3).transpose(2, 0, 1))]
    return indices
