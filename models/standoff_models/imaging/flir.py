"""Extraction of sensor counts from a FLIR radiometric JPEG, whose own pixels are only a preview.

The JPEG's APP1 segments that begin with "FLIR" concatenate into one "FFF" file. That file has a
directory of records, one of which is the raw image. ExifTool's page of FLIR tags gives the layout.
"""

import math
import struct

import cv2
import numpy as np
from PIL import ExifTags, JpegImagePlugin

from standoff_models.errors import ImageError
from standoff_models.imaging import files
from standoff_models.imaging.files import Raster
from standoff_models.imaging.limits import MAX_INFRARED_PIXELS, check_size

_SEGMENT_SIGNATURE, _SEGMENT_HEADER_SIZE = b"FLIR\0", 8
_VERSION_OFFSET, _DIRECTORY_OFFSET = 20, 24
_VALID_VERSIONS = range(100, 200)
_ENTRY_SIZE, _RAW_RECORD_TYPE, _RAW_HEADER_SIZE = 32, 1, 32
_PNG_SIGNATURE = b"\x89PNG"


def read_counts(data: bytes) -> Raster | None:
    """Return the upright sensor counts, or None if `data` is not a radiometric JPEG.

    The counts are resized to the preview's size, so that a box applies to both.
    """
    jpeg = files.read_header(data, MAX_INFRARED_PIXELS)
    if not isinstance(jpeg, JpegImagePlugin.JpegImageFile):
        return None
    segments = [segment for _, segment in jpeg.applist if segment.startswith(_SEGMENT_SIGNATURE)]
    if not segments:
        return None
    try:
        record = _find_raw_record(b"".join(segment[_SEGMENT_HEADER_SIZE:] for segment in segments))
        if record is None:
            return None
        counts: Raster = _decode_raw_record(record).astype(np.float32)
    except struct.error, ValueError:
        raise ImageError("the FLIR file's radiometric data is truncated or corrupt") from None
    height, width = counts.shape
    if math.isclose(width / height, jpeg.width / jpeg.height, rel_tol=0.02):
        counts = cv2.resize(counts, jpeg.size, interpolation=cv2.INTER_CUBIC)
    return files.apply_exif_orientation(counts, jpeg.getexif().get(ExifTags.Base.Orientation))


def _find_raw_record(fff_data: bytes) -> bytes | None:
    big_endian = struct.unpack_from(">I", fff_data, _VERSION_OFFSET)[0] in _VALID_VERSIONS
    byte_order = ">" if big_endian else "<"
    entries_offset, entry_count = struct.unpack_from(f"{byte_order}II", fff_data, _DIRECTORY_OFFSET)
    for index in range(entry_count):
        record_type, offset, length = struct.unpack_from(
            f"{byte_order}H10xII", fff_data, entries_offset + index * _ENTRY_SIZE
        )
        if record_type == _RAW_RECORD_TYPE:
            return fff_data[offset : offset + length]
    return None


def _decode_raw_record(record: bytes) -> Raster:
    byte_order = "<" if record.startswith(b"\2\0") else ">"  # The first uint16 is always 2.
    width, height = struct.unpack_from(f"{byte_order}2xHH", record)
    check_size(width, height, MAX_INFRARED_PIXELS)
    payload = record[_RAW_HEADER_SIZE:]
    if not payload.startswith(_PNG_SIGNATURE):
        return np.frombuffer(payload, f"{byte_order}u2", width * height).reshape(height, width)
    counts = files.decode_image(payload, MAX_INFRARED_PIXELS).reshape(height, width)
    # Most cameras byte-swap the PNG's samples, and no field records it: use the smoother image.
    return min(counts, counts.byteswap(), key=_compute_mean_gradient)


def _compute_mean_gradient(counts: Raster) -> float:
    return float(np.abs(np.diff(counts.astype(np.float32))).mean())
