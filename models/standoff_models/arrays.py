"""Array type aliases and vector operations shared by all pipeline stages."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# OpenCV's stubs return loosely typed arrays, so the aliases document the dtype without fixing it.
Pixels = NDArray[Any]  # uint8; (H, W, 3) in BGR order, or a batch of those
Floats = NDArray[Any]  # float32


def l2_normalize(vectors: Floats) -> Floats:
    """Scale `vectors` to unit L2 norm along the last axis."""
    norms = np.sqrt((vectors * vectors).sum(axis=-1, keepdims=True))
    normalized: Floats = vectors / np.maximum(norms, 1e-12)
    return normalized


def to_pixels(values: Floats) -> Pixels:
    """Round `values` to uint8, clipping to [0, 255]."""
    pixels: Pixels = np.clip(values + 0.5, 0, 255).astype(np.uint8)
    return pixels
