"""The packed segments in device memory.

FAISS's GPU indexes cannot remove a row. Each segment is therefore a float16 matrix that this module
owns and can overwrite in place, and that FAISS scans without a copy.
"""

from typing import Any

import numpy as np
from onnx import parser

from standoff_models.arrays import Floats, l2_normalize
from standoff_models.errors import ModelError
from standoff_models.matching.galleries import Ids
from standoff_models.runtime.bound_graphs import get_device_type
from standoff_models.runtime.sessions import open_session
from standoff_server.inference.accelerators import Accelerator

_COPY_GRAPH = (
    '<ir_version: 8, opset_import: ["" : 17]> '
    "copy (float16[n] source) => (float16[n] target) {target = Identity(source)}"
)
_SELF_TEST_KEY, _SELF_TEST_TOLERANCE = -1, 0.005


class DeviceIndex:
    def __init__(self, accelerator: Accelerator) -> None:
        """Raise ModelError if the device's results differ from those of an exact search."""
        self._accelerator = accelerator
        self._matrices: dict[int, Any] = {}
        copy_graph = parser.parse_model(_COPY_GRAPH).SerializeToString()
        self._copy_session = open_session(copy_graph, accelerator.provider)
        self._verify_search()

    def _verify_search(self) -> None:
        vectors = l2_normalize(np.random.default_rng(0).standard_normal((3000, 128), np.float32))
        queries, erased_rows = vectors[::100].copy(), np.array([0, 1500, 2900])
        if not self.load_segment(_SELF_TEST_KEY, vectors.astype(np.float16)):
            raise ModelError("the self-test failed: the device has no memory for the index")
        self.erase_rows(_SELF_TEST_KEY, erased_rows)
        vectors[erased_rows] = 0
        exact_scores = queries @ vectors.T
        rows = self.search_segments((_SELF_TEST_KEY,), queries, 40)[:, 0]
        expected_scores = -np.sort(-exact_scores)[:, : rows.shape[1]]
        error = np.abs(np.take_along_axis(exact_scores, rows, 1) - expected_scores).max()
        if not error <= _SELF_TEST_TOLERANCE:
            raise ModelError(
                f"the self-test failed: the index's scores differ from an exact search's by "
                f"{error:.3g}, expected <= {_SELF_TEST_TOLERANCE}"
            )
        self.free_segment(_SELF_TEST_KEY)

    def load_segment(self, key: int, vectors: Floats) -> bool:
        """Upload float16 `vectors` under `key`. Return False if they do not fit."""
        try:
            matrix = self._accelerator.allocate_matrix(vectors.shape)
        except Exception:  # ONNX Runtime's errors share no base class.
            return False  # If the context is broken instead, the next batch ends the process.
        matrix.update_inplace(vectors)
        self._matrices[key] = matrix
        return True

    def erase_rows(self, key: int, rows: Ids) -> None:
        """Zero `rows` in place, by binding each as the output of a graph that copies zeros."""
        if (matrix := self._matrices.get(key)) is None:
            return
        zeros = np.zeros(matrix.shape()[1], np.float16)
        binding = self._copy_session.io_binding()
        binding.bind_cpu_input("source", zeros)
        device_type = get_device_type(self._accelerator.provider)
        for row in rows.tolist():
            address = matrix.data_ptr() + row * zeros.nbytes
            binding.bind_output("target", device_type, 0, np.float16, zeros.shape, address)
            self._copy_session.run_with_iobinding(binding)

    def free_segment(self, key: int) -> None:
        """Zero and free a segment: CUDA does not clear freed memory."""
        if (matrix := self._matrices.pop(key, None)) is not None:
            matrix.update_inplace(np.zeros(matrix.shape(), np.float16))

    def search_segments(self, keys: tuple[int, ...], queries: Floats, count: int) -> Ids:
        """Return the best rows, in an array of shape (queries, segments, count) padded with -1."""
        rows = np.full((len(queries), len(keys), count), -1, np.int64)
        for index, key in enumerate(keys):
            # A missing segment was replaced, so the caller's view retries the search.
            if (matrix := self._matrices.get(key)) is not None:
                length = min(count, matrix.shape()[0])
                rows[:, index, :length] = self._accelerator.search_matrix(matrix, queries, length)
        return rows
