"""Reading and preprocessing of long-wave infrared images and Stokes data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from standoff_models.arrays import Floats, Pixels, to_pixels
from standoff_models.errors import ImageError
from standoff_models.imaging import flir, palettes
from standoff_models.imaging.images import Raster, Source, read_raster
from standoff_models.imaging.limits import MAX_INFRARED_PIXELS

MOSAIC_ANGLES = (90, 45, 135, 0)
_MAX_SENSOR_COUNT = 1e12
_MAX_TELEMETRY_ROWS = 4  # at the top or the bottom; Lepton and Boson cores add one to three
_MIN_TELEMETRY_FRACTION = 0.1  # of a row's values that lie far outside the scene's range
_LOW_CONTRAST_LEVELS = 32  # the range of all but the extreme 2% of pixels at each end
_EQUALIZATION_BINS = 4096


@dataclass(frozen=True)
class Planes:
    """Polarimetric input: S0, S1 and S2; images at 0, 45, 90 and 135 degrees; or one mosaic."""

    sources: Sequence[Source]
    mosaic_angles: Sequence[int] = ()


def _to_sensor_counts(raster: Raster) -> Floats:
    """Convert `raster` to one float32 channel, averaging any color channels."""
    if np.abs(raster).max() > _MAX_SENSOR_COUNT:
        raise ImageError(f"the image has values of magnitude above {_MAX_SENSOR_COUNT:g}")
    return (raster.mean(axis=2) if raster.ndim == 3 else raster).astype(np.float32)


def _mask_telemetry_rows(counts: Floats) -> Floats:
    """Overwrite edge rows that hold camera telemetry with the nearest row of the scene."""
    edge = _MAX_TELEMETRY_ROWS
    if len(counts) <= 4 * edge:
        return counts
    low, high = np.percentile(counts[edge:-edge:2, ::2], (0.1, 99.9))
    for rows in (counts, counts[::-1]):
        is_extreme = np.abs(rows[:edge] - (low + high) / 2) > high - low
        telemetry_rows = np.flatnonzero(is_extreme.mean(axis=1) >= _MIN_TELEMETRY_FRACTION)
        if len(telemetry_rows):
            rows[: telemetry_rows[-1] + 1] = rows[telemetry_rows[-1] + 1]
    return counts


def read_thermal(source: Source) -> Floats:
    """Read radiometric counts, gray levels or false color as one intensity channel."""
    if isinstance(source, bytes) and (counts := flir.read_counts(source)) is not None:
        return np.ascontiguousarray(counts)
    raster = read_raster(source, MAX_INFRARED_PIXELS)
    if raster.ndim == 3 and raster.dtype == np.uint8:
        return palettes.recover_intensity(np.ascontiguousarray(raster))
    return _mask_telemetry_rows(_to_sensor_counts(raster))


def _split_mosaic(mosaic: Floats, angles: Sequence[int]) -> list[Floats]:
    """Return the four polarizer images, each interpolated to the full sensor resolution."""
    if sorted(angles) != [0, 45, 90, 135]:
        raise ImageError(
            f"mosaic angles must be 0, 45, 90 and 135 in any order, got {list(angles[:8])}"
        )
    height, width = mosaic.shape
    if height % 2 or width % 2:
        raise ImageError(f"mosaic width and height must be even, got {width}x{height}")
    images = []
    for angle in sorted(angles):
        row, column = divmod(list(angles).index(angle), 2)
        upsampling = np.array([[2.0, 0, column], [0, 2, row]])
        samples = np.ascontiguousarray(mosaic[row::2, column::2])
        images.append(
            cv2.warpAffine(samples, upsampling, (width, height), borderMode=cv2.BORDER_REPLICATE)
        )
    return images


def read_stokes(planes: Planes) -> Floats:
    """Read `planes` as the Stokes parameters S0, S1 and S2, with shape (H, W, 3)."""
    if len(planes.sources) not in (1, 3, 4):
        raise ImageError(
            "Stokes data must be three planes, four polarizer images or one mosaic, "
            f"got {len(planes.sources)} images"
        )
    images = [
        _to_sensor_counts(read_raster(source, MAX_INFRARED_PIXELS)) for source in planes.sources
    ]
    if len({image.shape for image in images}) > 1:
        sizes = ", ".join(f"{image.shape[1]}x{image.shape[0]}" for image in images)
        raise ImageError(f"the Stokes planes differ in size: {sizes}")
    if len(images) == 1:
        images = _split_mosaic(images[0], planes.mosaic_angles or MOSAIC_ANGLES)
    if len(images) == 4:
        i0, i45, i90, i135 = images
        images = [(i0 + i45 + i90 + i135) / 2, i0 - i90, i45 - i135]
    return np.dstack(images)


def degree_of_polarisation(stokes: Floats) -> Floats:
    """Return DoLP = sqrt(S1^2 + S2^2) / S0, or zero where S0 is not positive."""
    s0, s1, s2 = stokes.transpose(2, 0, 1)
    degree: Floats = np.divide(np.hypot(s1, s2), s0, out=np.zeros_like(s0), where=s0 > 0)
    return degree


def stretch_contrast(counts: Floats, region: tuple[slice, slice] = np.s_[:, :]) -> Pixels:
    """Rescale `counts` so that `region` spans 8 bits. A median filter excludes dead pixels."""
    low, high, *_ = cv2.minMaxLoc(cv2.medianBlur(counts[region], 3))
    return to_pixels((counts - low) * (255 / max(high - low, 1e-12)))


def is_low_contrast(gray: Pixels) -> bool:
    """Return whether nearly all of the stretched image `gray` is in a few gray levels."""
    return bool(np.ptp(np.percentile(gray[::4, ::4], (2, 98))) < _LOW_CONTRAST_LEVELS)


def equalize_contrast(counts: Floats) -> Pixels:
    """Rescale `counts` to 8 bits, giving no gray levels to ranges that few pixels are in."""
    low, high, *_ = cv2.minMaxLoc(counts)
    bins = ((counts - low) * ((_EQUALIZATION_BINS - 1) / max(high - low, 1e-12))).astype(np.intp)
    histogram = np.bincount(bins.ravel())
    # A few pixels in each of many bins are the blurred edge of a hot object.
    levels = np.cumsum(np.sqrt(np.maximum(histogram - 2, 0)))
    equalized: Pixels = to_pixels(levels * 255 / max(levels[-1], 1))[bins]
    return equalized


def enhance_detail(gray: Pixels) -> Pixels:
    """Apply local contrast normalization to `gray`, producing the thermal detector's input."""
    intensity = gray.astype(np.float32)
    detail = intensity - cv2.GaussianBlur(intensity, (0, 0), 3)
    detail /= cv2.GaussianBlur(np.abs(detail), (0, 0), 3) + 2.5
    return cv2.cvtColor(to_pixels(50 + 0.45 * intensity + 36 * detail), cv2.COLOR_GRAY2BGR)


def wrap_with_enhancement(
    network: Callable[[Pixels], list[Floats]],
) -> Callable[[Pixels], list[Floats]]:
    """Return a function that applies `enhance_detail` to a batch of one, then runs `network`."""
    return lambda batch: network(enhance_detail(batch[0])[None])
