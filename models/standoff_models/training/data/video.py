"""Compression of a training image by the video codecs that surveillance cameras use."""

from fractions import Fraction
from typing import cast

import av
import cv2
import numpy as np

from standoff_models.arrays import Pixels

_FRAME_COUNT = 3  # an intra frame, then predicted frames
_MACROBLOCK_SIZE = 16
_MAX_SPEED = 1.5  # pixels per frame


def _sample_encoder(rng: np.random.Generator) -> tuple[str, dict[str, str]]:
    """Return the name and options of an H.264 or MPEG-4 Part 2 encoder at a random quantizer."""
    if rng.random() < 0.8:
        quantizer = str(rng.integers(20, 37))
        return "libx264", {"preset": "veryfast", "tune": "zerolatency", "qp": quantizer}
    quantizer = str(rng.integers(2, 10))
    return "mpeg4", {"qmin": quantizer, "qmax": quantizer}


def apply_video_compression(rng: np.random.Generator, image: Pixels) -> Pixels:
    """Encode a short clip that pans to `image`, and return its last frame as decoded.

    `image` is BGR or single-channel, and gets a random offset from the macroblock grid.
    """
    top, left = rng.integers(_MACROBLOCK_SIZE, size=2).tolist()
    height, width = image.shape[:2]
    size = [side + -side % _MACROBLOCK_SIZE for side in (width + left, height + top)]
    pixel_format = "bgr24" if image.shape[2:] == (3,) else "gray"
    codec_name, options = _sample_encoder(rng)
    encoder = cast(av.VideoCodecContext, av.CodecContext.create(codec_name, "w"))
    encoder.width, encoder.height = size
    encoder.pix_fmt, encoder.time_base = "yuv420p", Fraction(1, 25)
    encoder.options = {**options}
    decoder = cast(av.VideoCodecContext, av.CodecContext.create(encoder.codec.canonical_name, "r"))
    encoder.thread_count = decoder.thread_count = 1
    velocity, packets = rng.uniform(-_MAX_SPEED, _MAX_SPEED, 2), []
    for index in range(_FRAME_COUNT):
        shift = np.column_stack([np.eye(2), (left, top) + velocity * (_FRAME_COUNT - 1 - index)])
        pixels: Pixels = cv2.warpAffine(image, shift, size, borderMode=cv2.BORDER_REPLICATE)
        frame = av.VideoFrame.from_ndarray(pixels, pixel_format).reformat(
            format="yuv420p", dst_color_range="MPEG", threads=1
        )
        frame.pts = index
        packets += encoder.encode(frame)
    packets += encoder.encode(None)
    frames = [frame for packet in (*packets, None) for frame in decoder.decode(packet)]
    decoded = frames[-1].to_ndarray(format=pixel_format, threads=1)
    return np.ascontiguousarray(decoded[top : top + height, left : left + width])
