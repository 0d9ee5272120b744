"""Validation of encoded images and raw arrays, and their conversion to pixels."""

import cv2
import numpy as np

from standoff_models.arrays import Pixels, to_pixels
from standoff_models.errors import ImageError
from standoff_models.imaging import files
from standoff_models.imaging.limits import MAX_PIXELS, check_size

Raster = files.Raster
Source = bytes | Raster


def _flatten_alpha(bgra: Raster) -> Raster:
    """Composite `bgra` over mid-gray, so that content under transparent pixels is not searched."""
    color, alpha = bgra[..., :3], bgra[..., 3:]
    if alpha.max() <= 0:
        raise ImageError("the image is fully transparent; omit the alpha channel if it is padding")
    is_uint8 = bgra.dtype == np.uint8
    max_alpha = 255.0 if is_uint8 else float(alpha.max())
    if alpha.min() == max_alpha:
        return color
    background = (255.0 if is_uint8 else float(color.max())) / 2
    composite = np.empty(color.shape, color.dtype)
    for band in files.iter_row_bands(bgra):
        opacity = np.maximum(alpha[band], 0) / max_alpha
        composite[band] = color[band] * opacity + background * (1 - opacity)
    return composite


def read_raster(source: Source, max_pixels: int = MAX_PIXELS) -> Raster:
    """Read `source` as an upright (H, W) or (H, W, 3) array of its original sample type."""
    raster = files.decode_image(source, max_pixels) if isinstance(source, bytes) else source
    if raster.ndim != 2 and raster.shape[2:] not in ((1,), (3,), (4,)):
        raise ImageError(f"array shape must be (H, W) or (H, W, 1, 3 or 4), got {raster.shape}")
    check_size(raster.shape[1], raster.shape[0], max_pixels)
    if raster.dtype.kind == "f" and not np.isfinite(raster).all():
        raise ImageError("the image contains NaN or infinite values")
    if raster.shape[2:] == (1,):
        return raster[..., 0]
    return _flatten_alpha(raster) if raster.shape[2:] == (4,) else raster


def _scale_to_uint8(raster: Raster) -> Pixels:
    """Scale `raster` so that its maximum is 255, since its effective bit depth is unknown."""
    max_value = max(float(raster.max()), 1e-30)
    pixels = np.empty(raster.shape, np.uint8)
    for band in files.iter_row_bands(raster):
        pixels[band] = to_pixels(np.maximum(raster[band], 0) / max_value * 255)
    return pixels


def read_image(source: Source) -> Pixels:
    """Read a visible-light image as uint8 BGR."""
    raster = read_raster(source)
    pixels = np.ascontiguousarray(raster) if raster.dtype == np.uint8 else _scale_to_uint8(raster)
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR) if pixels.ndim == 2 else pixels


def encode_jpeg(image: Pixels, quality: int) -> bytes:
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()
