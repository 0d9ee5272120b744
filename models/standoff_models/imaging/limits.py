"""Image size limits. They are checked against a file's header, before it is decoded."""

from standoff_models.errors import ImageError

MAX_BYTES = 100 * 2**20
MAX_PIXELS = 64_000_000
# Infrared images are processed as several float planes, and their sensors are much smaller.
MAX_INFRARED_PIXELS = 16_000_000
MAX_DECODED_BYTES = 400 * 2**20  # enough for MAX_PIXELS of 16-bit color
MIN_SIDE = 8


def check_size(width: int, height: int, max_pixels: int) -> None:
    """Raise ImageError if the image exceeds `max_pixels` or has a side below `MIN_SIDE`."""
    if width * height > max_pixels:
        raise ImageError(f"the image is {width}x{height}; the limit is {max_pixels:,} pixels")
    if min(width, height) < MIN_SIDE:
        raise ImageError(f"image sides must be at least {MIN_SIDE} pixels, got {width}x{height}")
