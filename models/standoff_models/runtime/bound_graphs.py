"""A graph's sessions at fixed shapes, with inputs and outputs bound to device memory."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cv2
import numpy as np
import onnxruntime as ort

from standoff_models.arrays import Floats, Pixels
from standoff_models.errors import ModelError
from standoff_models.runtime.devices import CUDA
from standoff_models.runtime.fixed_shapes import ImageSize, NetworkDescription
from standoff_models.runtime.sessions import GRID_INPUT, PIXELS_INPUT, Network, open_session

# An output's RMS error may be this fraction of its RMS value, plus the absolute tolerance.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 0.05, 0.01
_TEST_IMAGE_COUNT = 3  # not a divisor of any batch size, so that misplaced rows are detected


def get_device_type(provider: str) -> str:
    """Return the name of `provider`'s memory in ONNX Runtime's I/O binding."""
    return "cuda" if provider == CUDA else "cpu"


class BoundSession:
    """A session for one input shape. It allocates its device buffers once."""

    def __init__(self, graph: bytes, provider: str) -> None:
        self._session, self._device_type = open_session(graph, provider), get_device_type(provider)
        self._binding = self._session.io_binding()
        self._inputs: dict[str, Any] = {}
        for output in self._session.get_outputs():  # The first run allocates these.
            self._binding.bind_output(output.name, self._device_type)

    def run_inputs(self, inputs: Mapping[str, Pixels | Floats]) -> list[Floats]:
        """Upload the contiguous `inputs`, run the graph, and return its outputs."""
        for name, array in inputs.items():
            if name not in self._inputs:
                self._inputs[name] = ort.OrtValue.ortvalue_from_shape_and_type(
                    array.shape, array.dtype.type, self._device_type
                )
                self._binding.bind_ortvalue_input(name, self._inputs[name])
            self._inputs[name].update_inplace(array)
        self._session.run_with_iobinding(self._binding)
        outputs: list[Floats] = self._binding.copy_outputs_to_cpu()
        return outputs


def _create_test_images(size: ImageSize, count: int) -> Pixels:
    coarse_images = np.random.default_rng(0).integers(0, 256, (count, 12, 12, 3), np.uint8)
    return np.array([cv2.resize(image, size[::-1]) for image in coarse_images])


def _create_test_grid(size: ImageSize) -> Floats:
    x, y = np.meshgrid(np.linspace(-0.9, 0.8, size[1]), np.linspace(-0.8, 0.9, size[0]))
    return np.stack([x, y], axis=-1)[None].astype(np.float32)


class BoundGraph:
    """One session for each input shape of a graph. Thread-safe."""

    def __init__(
        self,
        name: str,
        create_session: Callable[[], BoundSession],
        input_shapes: Mapping[ImageSize, Sequence[int]],
        reference: Network,
        *,
        provider: str,
        precision: str,
        warping: bool,
    ) -> None:
        """Open and run every session. Raise ModelError if an output differs from `reference`'s."""
        self._name, self._lock = name, threading.Lock()
        self._sessions = {
            size: {batch_size: create_session() for batch_size in batch_sizes}
            for size, batch_sizes in input_shapes.items()
        }
        self._staging_images = {
            size: np.zeros((batch_sizes[-1], *size, 3), np.uint8)
            for size, batch_sizes in input_shapes.items()
        }
        self.description = NetworkDescription(
            provider,
            precision,
            {size: batch_sizes[-1] for size, batch_sizes in input_shapes.items()},
            {size: self._verify_outputs(size, reference, warping) for size in input_shapes},
        )

    def _verify_outputs(
        self, size: ImageSize, reference: Network, warping: bool
    ) -> list[tuple[int, ...]]:
        """Compare each session of `size` with `reference`, and return one image's output shapes."""
        images = _create_test_images(size, min(_TEST_IMAGE_COUNT, max(self._sessions[size])))
        grid = _create_test_grid(size) if warping else None
        expected_outputs = reference(images, grid)
        boundaries = np.cumsum([output[0].size for output in expected_outputs[:-1]], dtype=int)
        for batch_size in self._sessions[size]:
            indices = np.arange(batch_size) % len(images)
            outputs = np.split(self.run_batch(size, [images[indices]], grid), boundaries, axis=1)
            for actual, expected in zip(outputs, expected_outputs, strict=True):
                expected = expected[indices].reshape(batch_size, -1)
                error = np.sqrt(np.square(actual - expected).mean(axis=1)).max()
                limit = _RELATIVE_TOLERANCE * np.sqrt(np.square(expected).mean())
                if not error <= limit + _ABSOLUTE_TOLERANCE:  # NaN fails too.
                    raise ModelError(
                        f"the self-test failed: {self._name} at input shape {(batch_size, *size)} "
                        f"differs from the CPU's output by {error:.3g} RMS, "
                        f"expected <= {limit + _ABSOLUTE_TOLERANCE:.3g}"
                    )
        return [output.shape[1:] for output in expected_outputs]

    def run_batch(self, size: ImageSize, parts: Sequence[Pixels], grid: Floats | None) -> Floats:
        """Run the images of all `parts` as one batch, and return each one's flattened outputs."""
        count, sessions = sum(map(len, parts)), self._sessions[size]
        batch_size = next(batch_size for batch_size in sessions if batch_size >= count)
        with self._lock:
            images = self._staging_images[size][:batch_size]  # Rows past `count` are ignored.
            np.concatenate(parts, out=images[:count])
            inputs: dict[str, Pixels | Floats] = {PIXELS_INPUT: images}
            if grid is not None:
                inputs[GRID_INPUT] = np.ascontiguousarray(grid)
            outputs = sessions[batch_size].run_inputs(inputs)
            rows = [output.reshape(batch_size, -1)[:count] for output in outputs]
            return np.concatenate(rows, axis=1, dtype=np.float32)
