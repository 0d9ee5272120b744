"""Networks that run only at a few input shapes, as a GPU requires.

ONNX Runtime's CUDA convolution keeps a plan for its last input shape only. Each shape therefore
has its own session, a batch is padded to the next size, and a detector's input is letterboxed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from standoff_models.arrays import Floats, Pixels
from standoff_models.errors import ModelError
from standoff_models.packs.registry import ModelRegistry
from standoff_models.packs.roles import Role

ImageSize = tuple[int, int]  # height and width
# Runs one batch of an exact size. Each row of the result is one image's flattened outputs.
BatchRunner = Callable[[ImageSize, Pixels, Floats | None], Floats]

_CHIP_BATCH_SIZES = (1, 8, 32)
_DETECTOR_BATCH_SIZES = {  # by ascending area
    (128, 128): (1, 4, 16),
    (256, 256): (1, 8),
    (384, 640): (1, 4),
    (640, 640): (1,),
    (1120, 1120): (1,),
    (1088, 1920): (1,),
    (1920, 1920): (1,),
}


def list_input_shapes(registry: ModelRegistry, role: Role) -> dict[ImageSize, tuple[int, ...]]:
    """Return the ascending batch sizes of each image size at which `role` runs."""
    if role.has_variable_input_size:
        return _DETECTOR_BATCH_SIZES
    preprocessing = registry.get_preprocessing(role)
    batched = registry.entries[role.base_role or role].model.batched
    return {(preprocessing.height, preprocessing.width): _CHIP_BATCH_SIZES if batched else (1,)}


@dataclass(frozen=True)
class NetworkDescription:
    provider: str
    precision: str
    max_batch_sizes: dict[ImageSize, int]
    output_shapes: dict[ImageSize, list[tuple[int, ...]]]  # of one image, without the batch axis


def _crop_anchor_rows(output: Floats, canvas_size: ImageSize, image_size: ImageSize) -> Floats:
    """Keep the rows of a detector's (images, anchors, values) output that lie in the image."""
    count, anchor_count, value_count = output.shape
    stride = math.isqrt(math.prod(canvas_size) // anchor_count)
    grid = output.reshape(count, canvas_size[0] // stride, -1, value_count)
    rows, columns = (side // stride for side in image_size)
    return grid[:, :rows, :columns].reshape(count, -1, value_count)


class FixedShapeNetwork:
    """Presents a `BatchRunner` as a network that takes any number of images."""

    def __init__(self, description: NetworkDescription, run_batch: BatchRunner) -> None:
        self.provider, self.precision = description.provider, description.precision
        self.thread_count = 1  # unused: no inference runs on the caller's cores
        self._description, self._run_batch = description, run_batch

    def _select_canvas_size(self, height: int, width: int) -> ImageSize:
        for size in self._description.max_batch_sizes:
            if height <= size[0] and width <= size[1]:
                return size
        raise ModelError(f"a network's input must fit {size} pixels, got {(height, width)}")

    def __call__(self, images: Pixels, grid: Floats | None = None) -> list[Floats]:
        count, height, width = images.shape[:3]
        size = self._select_canvas_size(height, width)
        if is_letterboxed := size != (height, width):  # The scale is the caller's, so only pad.
            canvas = np.zeros((count, *size, 3), np.uint8)
            canvas[:, :height, :width] = images
            images = canvas
        step = self._description.max_batch_sizes[size]
        batches = (images[start : start + step] for start in range(0, count, step))
        rows = np.concatenate([self._run_batch(size, batch, grid) for batch in batches])
        outputs, start = [], 0
        for shape in self._description.output_shapes[size]:
            end = start + math.prod(shape)
            output, start = rows[:, start:end].reshape(count, *shape), end
            if is_letterboxed:
                output = _crop_anchor_rows(output, size, (height, width))
            outputs.append(output)
        return outputs
