"""Image file decoding, with the decoder selected by format."""

import io
import math
import warnings
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import AvifImagePlugin, ExifTags, Image, ImageOps

from standoff_models.errors import ImageError
from standoff_models.imaging.limits import MAX_BYTES, MAX_DECODED_BYTES, check_size

Raster = NDArray[Any]  # (H, W), or (H, W, channels) as BGR or BGRA, of any integer or float type

_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "PPM", "AVIF", "HEIF")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JPEG_START_MARKER, _JPEG_END_MARKER = b"\xff\xd8", b"\xff\xd9"
_BAND_PIXELS = 2**20
_CORRUPT_IMAGE_MESSAGE = "the image is truncated or corrupt"

# Pillow warns about oversized and corrupt images, which this module rejects with an ImageError.
warnings.filterwarnings("ignore", module=r"PIL\.")
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
# Requests run concurrently, one per core, so library thread pools only add contention.
cv2.setNumThreads(0)
AvifImagePlugin.DEFAULT_MAX_THREADS = 1
pillow_heif.register_heif_opener(decode_threads=1, thumbnails=False, depth_images=False)


def iter_row_bands(raster: Raster) -> Iterator[slice]:
    """Yield row slices of about `_BAND_PIXELS` pixels, to bound the memory of conversions."""
    height, band_height = len(raster), max(1, _BAND_PIXELS // raster.shape[1])
    return (slice(top, min(top + band_height, height)) for top in range(0, height, band_height))


def read_header(data: bytes, max_pixels: int) -> Image.Image | None:
    """Open `data` without decoding it, and check its size limits.

    Return None for a TIFF whose sample format Pillow does not support.
    """
    if not data:
        raise ImageError("the image is empty")
    if len(data) > MAX_BYTES:
        raise ImageError(f"the image has {len(data):,} bytes; the limit is {MAX_BYTES:,}")
    try:
        header = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise ImageError(f"the image exceeds the limit of {max_pixels:,} pixels") from None
    except Exception:  # A corrupt header can raise almost any exception type.
        if data.startswith(_TIFF_SIGNATURES):
            return None
        raise ImageError(
            "the bytes are not a JPEG, PNG, TIFF, WebP, HEIC, AVIF, BMP or PGM image, "
            "or are truncated"
        ) from None
    check_size(*header.size, max_pixels)
    return header


def decode_image(data: bytes, max_pixels: int) -> Raster:
    """Decode the first image in `data` and apply its EXIF orientation."""
    header = read_header(data, max_pixels)
    if header is None:
        return _decode_with_tifffile(data, max_pixels)
    # OpenCV is fastest and preserves 16-bit color, but it lacks these codecs and ignores the EXIF
    # orientation when it decodes an alpha channel.
    if (
        header.format in ("HEIF", "AVIF")
        or header.info.get("compression") == "zstd"
        or header.has_transparency_data
    ):
        return _decode_with_pillow(header)
    raster = _decode_with_opencv(data)
    if raster is None and _lacks_only_end_marker(data):
        raster = _decode_with_opencv(data + _JPEG_END_MARKER)
    if raster is None:
        raise ImageError(_CORRUPT_IMAGE_MESSAGE)
    return raster


def _decode_with_opencv(data: bytes) -> Raster | None:
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)


def _decode_with_pillow(image: Image.Image) -> Raster:
    try:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
    except Exception:  # The codecs' errors share no base class.
        raise ImageError(_CORRUPT_IMAGE_MESSAGE) from None
    if image.mode.startswith(("I", "F")):  # more than 8 bits per sample
        return np.asarray(image)
    mode, order = ("RGBA", [2, 1, 0, 3]) if image.has_transparency_data else ("RGB", [2, 1, 0])
    pixels = np.empty((image.height, image.width, len(order)), np.uint8)
    for band in iter_row_bands(pixels):
        band_image = image.crop((0, band.start, image.width, band.stop))
        pixels[band] = np.asarray(band_image.convert(mode))[..., order]
    return pixels


def _lacks_only_end_marker(data: bytes) -> bool:
    """Return whether `data` is a complete JPEG except for its end marker.

    This needs a strict decoder: given the marker, OpenCV pads a truncated JPEG with gray.
    """
    import simplejpeg

    if not data.startswith(_JPEG_START_MARKER):
        return False
    try:
        simplejpeg.decode_jpeg(data + _JPEG_END_MARKER, strict=True)
    except ValueError:
        return False
    return True


def _decode_with_tifffile(data: bytes, max_pixels: int) -> Raster:
    """Decode a TIFF that Pillow cannot open, such as float64 or floating-point color."""
    import tifffile

    try:
        with tifffile.TiffFile(io.BytesIO(data)) as tiff:
            page = tiff.pages.first
            check_size(page.imagewidth, page.imagelength, max_pixels)
            tile_bytes = math.prod(page.chunks) * page.nbytes // page.size
            if (decoded_bytes := max(page.nbytes, tile_bytes)) > MAX_DECODED_BYTES:
                raise ImageError(
                    f"the image decodes to {decoded_bytes:,} bytes; "
                    f"the limit is {MAX_DECODED_BYTES:,}"
                )
            raster = page.asarray(maxworkers=1)
            orientation = page.tags.valueof(ExifTags.Base.Orientation)
    except ImageError:
        raise
    except Exception:  # The codecs' errors share no base class.
        raise ImageError(_CORRUPT_IMAGE_MESSAGE) from None
    if raster.dtype.kind not in "uif":
        raise ImageError(f"TIFF samples must be real numbers, got {raster.dtype}")
    if page.axes == "SYX":
        raster = np.moveaxis(raster, 0, 2)
    if raster.ndim == 3 and raster.shape[2] >= 3:
        raster[..., :3] = raster[..., 2::-1]
    return apply_exif_orientation(raster, orientation)


def apply_exif_orientation(raster: Raster, orientation: int | None) -> Raster:
    """Return `raster` upright. Orientations 5 to 8 are a transpose followed by 1 to 4."""
    if orientation in (5, 6, 7, 8):
        raster = raster.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        raster = raster[:, ::-1]
    if orientation in (3, 4, 7, 8):
        raster = raster[::-1]
    return raster
