"""Decoded frames as `DecodedImage`s: rotated, summarized by cell, and encoded on demand."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from standoff import arrays
from standoff.cameras.sources import CaptureOptions, DecodedImage, Window
from standoff.v1 import standoff_pb2 as pb

_JPEG_QUANTIZER = 3  # Approximately JPEG quality 90.
_DEFAULT_MIN_FACE = 32
_CELL_SIZES = (16, 8, 4, 2)
_COUNT_SAMPLE_STRIDE = 4

type Plane = NDArray[np.uint8]


def _view_planes(frame: av.VideoFrame) -> list[Plane]:
    return [
        np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, -1)[:, : plane.width]
        for plane in frame.planes
    ]


def _build_frame(planes: Sequence[Plane], template: av.VideoFrame) -> av.VideoFrame:
    """Return a frame with the pixels of `planes`, and the color format of `template`."""
    frame = av.VideoFrame(planes[0].shape[1], planes[0].shape[0], template.format.name)
    frame.colorspace, frame.color_range = template.colorspace, template.color_range
    for destination, source in zip(_view_planes(frame), planes, strict=True):
        destination[:] = source
    return frame


def _convert_to_jpeg_colors(frame: av.VideoFrame, converter: VideoReformatter) -> av.VideoFrame:
    return converter.reformat(
        frame,
        format="yuvj420p",
        dst_colorspace=Colorspace.ITU601,
        dst_color_range=ColorRange.JPEG,
        threads=1,
    )


class _JpegEncoder:
    """Encodes 4:2:0 frames, and reuses its codec context while their size stays the same."""

    def __init__(self) -> None:
        self._converter = VideoReformatter()
        self._context: av.VideoCodecContext | None = None

    def encode_frame(self, frame: av.VideoFrame) -> bytes:
        frame = _convert_to_jpeg_colors(frame, self._converter)
        frame.pts = None
        context = self._context
        if context is None or (context.width, context.height) != (frame.width, frame.height):
            context = self._context = av.CodecContext.create("mjpeg", "w")
            context.width, context.height = frame.width, frame.height
            context.pix_fmt, context.time_base = frame.format.name, Fraction(1, 25)
            context.qmin = context.qmax = _JPEG_QUANTIZER
            context.thread_count = 1
            context.options = {"huffman": "default"}
        return bytes(context.encode(frame)[0])


class _YuvImage:
    """An 8-bit frame, which is sent as JPEG."""

    def __init__(self, frame: av.VideoFrame, cell_size: int, encoder: _JpegEncoder) -> None:
        self._frame, self._encoder = frame, encoder
        self.size, self.cell_size = (frame.width, frame.height), cell_size
        plane = frame.planes[0]
        pixels: Any = memoryview(plane)
        row_step = min(2, frame.height)  # Averaging every second row halves the cost.
        size, stride = (frame.width, frame.height // row_step), plane.line_size * row_step
        gray = Image.frombuffer("L", size, pixels, "raw", "L", stride, 1)
        self.luma = np.asarray(gray.reduce((cell_size, cell_size // row_step)), np.float32)
        if frame.color_range != ColorRange.JPEG and frame.format.name != "yuvj420p":
            self.luma = (self.luma - 16) * np.float32(255 / 219)

    def encode(self, window: Window | None = None) -> pb.Image:
        frame = self._frame
        if window:
            left, top, right, bottom = window
            luma, *chroma = _view_planes(frame)
            half = np.s_[top // 2 : (bottom + 1) // 2, left // 2 : (right + 1) // 2]
            planes = [luma[top:bottom, left:right], *(plane[half] for plane in chroma)]
            frame = _build_frame(planes, frame)
        return pb.Image(encoded=self._encoder.encode_frame(frame))


class _CountImage:
    """A frame of raw 16-bit counts, for which 8 bits would lose thermal precision."""

    cell_size = _COUNT_SAMPLE_STRIDE

    def __init__(self, counts: NDArray[Any]) -> None:
        self._counts, self.size = counts, (counts.shape[1], counts.shape[0])
        self.luma = counts[:: self.cell_size, :: self.cell_size].astype(np.float32)

    def encode(self, window: Window | None = None) -> pb.Image:
        left, top, right, bottom = window or (0, 0, *self.size)
        return pb.Image(array=arrays.encode_array(self._counts[top:bottom, left:right]))


class ImageFactory:
    """Converts one source's frames to upright `DecodedImage`s."""

    def __init__(self, options: CaptureOptions) -> None:
        self._options = options
        max_cell_size = (options.min_face or _DEFAULT_MIN_FACE) / 4
        self._cell_size = next((size for size in _CELL_SIZES if size <= max_cell_size), 2)
        self._converter, self._encoder = VideoReformatter(), _JpegEncoder()

    def create_image(self, frame: av.VideoFrame) -> DecodedImage:
        quarter_turns = round((frame.rotation - self._options.rotation) / 90) % 4
        components = frame.format.components
        if components[0].bits > 8 and (self._options.thermal or len(components) == 1):
            return _CountImage(np.rot90(frame.to_ndarray(format="gray16le"), quarter_turns))
        if frame.format.name not in ("yuv420p", "yuvj420p"):
            frame = _convert_to_jpeg_colors(frame, self._converter)
        if quarter_turns:
            planes = [np.rot90(plane, quarter_turns) for plane in _view_planes(frame)]
            frame = _build_frame(planes, frame)
        return _YuvImage(frame, self._cell_size, self._encoder)
