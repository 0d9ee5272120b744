"""The job of RenderPreview."""

import cv2
import numpy as np

from standoff.v1 import standoff_pb2 as pb
from standoff_models import thermal
from standoff_models.imaging.images import encode_jpeg, read_image, read_raster
from standoff_server.workers.context import WorkerContext

_MAX_SIDE_PIXELS = 1024
_JPEG_QUALITY = 85


def render_preview(worker: WorkerContext, encoded: bytes) -> pb.RenderPreviewResponse:
    """Decode an image file, and return it upright as a JPEG of at most `_MAX_SIDE_PIXELS`."""
    raster = read_raster(encoded)
    height, width = raster.shape[:2]
    if raster.ndim == 2 and raster.dtype != np.uint8:  # Sensor counts span a narrow range.
        pixels = thermal.stretch_contrast(thermal.read_thermal(raster))
    else:
        pixels = read_image(raster)
    if (scale := _MAX_SIDE_PIXELS / max(height, width)) < 1:
        size = (max(1, round(width * scale)), max(1, round(height * scale)))
        pixels = np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), np.uint8)
    jpeg = encode_jpeg(pixels, _JPEG_QUALITY)
    return pb.RenderPreviewResponse(jpeg=jpeg, width=width, height=height)
