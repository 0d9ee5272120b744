"""Decoding FLIR radiometric JPEGs, synthesized from the FFF layout that the cameras write."""

import io
import struct

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from standoff_models.errors import ImageError
from standoff_models.imaging.files import apply_exif_orientation
from standoff_models.thermal import read_thermal
from tests.support import assert_raises_reason, encode_image

NOISE = np.random.default_rng(0).normal(0, 3000, (240, 320))
COUNTS = (15_000 + cv2.GaussianBlur(NOISE, (0, 0), 5)).astype(np.uint16)
PAYLOADS = {
    "plain": COUNTS.astype("<u2").tobytes(),
    "PNG": encode_image(COUNTS),
    "PNG with swapped bytes": encode_image(COUNTS.byteswap()),
}


def make_radiometric_jpeg(payload, byte_order=">", preview_size=(240, 320)):
    record = struct.pack("<HHH26x", 2, 320, 240) + payload
    header = b"FFF\0" + bytes(16) + struct.pack(f"{byte_order}III32x", 100, 64, 2)
    entries = struct.pack(f"{byte_order}H30xH10xII12x", 32, 1, 128, len(record))
    fff = header + entries + record
    chunks = [fff[offset : offset + 65_000] for offset in range(0, len(fff), 65_000)]
    segments = b"".join(
        struct.pack(">HH6sBB", 0xFFE1, len(chunk) + 10, b"FLIR\0\1", index, len(chunks) - 1) + chunk
        for index, chunk in enumerate(chunks)
    )
    preview = encode_image(np.zeros((*preview_size, 3), np.uint8), ".jpg")
    return preview[:2] + segments + preview[2:]


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("payload_format", PAYLOADS)
def test_read_thermal_returns_raw_counts_instead_of_preview(payload_format, byte_order):
    assert np.array_equal(
        read_thermal(make_radiometric_jpeg(PAYLOADS[payload_format], byte_order)), COUNTS
    )


def test_raw_counts_are_resized_to_preview_size():
    assert read_thermal(make_radiometric_jpeg(PAYLOADS["PNG"], preview_size=(480, 640))).shape == (
        480,
        640,
    )


def test_truncated_raw_counts_are_rejected():
    with assert_raises_reason(ImageError, match="FLIR"):
        read_thermal(make_radiometric_jpeg(PAYLOADS["plain"][:-100]))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_of_raw_counts_matches_pillow(orientation):
    exif, stream = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    Image.fromarray(COUNTS).save(stream, "PNG", exif=exif)
    assert np.array_equal(
        apply_exif_orientation(COUNTS, orientation), ImageOps.exif_transpose(Image.open(stream))
    )
