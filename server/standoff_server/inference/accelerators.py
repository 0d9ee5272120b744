"""The device-specific steps of an inference process."""

from functools import cached_property
from typing import Any, override

import numpy as np
import onnxruntime as ort

from standoff_models.arrays import Floats
from standoff_models.errors import ModelError
from standoff_models.matching.galleries import Ids
from standoff_models.packs.roles import Role
from standoff_models.runtime.bound_graphs import BoundSession, get_device_type
from standoff_models.runtime.devices import CUDA, ORT_CPU
from standoff_models.runtime.sessions import initialize_cuda
from standoff_server.index.codes import load_faiss

_FAISS_SCRATCH_BYTES = 256 * 2**20  # FAISS would otherwise take up to 1.5 GiB.


class Accelerator:
    """ONNX Runtime's CPU provider and FAISS on the CPU, on which CI runs the inference process."""

    provider = ORT_CPU

    def should_preload(self, role: Role) -> bool:
        """Return whether to load and verify `role` at start-up, instead of on first use."""
        return True

    def create_session(self, graph: bytes, provider: str) -> BoundSession:
        return BoundSession(graph, provider)

    def allocate_matrix(self, shape: tuple[int, ...]) -> Any:
        """Return an uninitialized float16 `OrtValue` in the device's memory."""
        device_type = get_device_type(self.provider)
        return ort.OrtValue.ortvalue_from_shape_and_type(shape, np.float16, device_type)

    def search_matrix(self, matrix: Any, queries: Floats, count: int) -> Ids:
        """Return each query's `count` rows of `matrix` by descending inner product."""
        faiss, vectors = load_faiss(), matrix.numpy().astype(np.float32)
        rows: Ids = faiss.knn(queries, vectors, count, faiss.METRIC_INNER_PRODUCT)[1]
        return rows


class CudaAccelerator(Accelerator):
    """Device 0 of CUDA_VISIBLE_DEVICES."""

    provider = CUDA

    def __init__(self) -> None:
        initialize_cuda()
        if not hasattr(load_faiss(), "StandardGpuResources"):
            raise ModelError("this FAISS is built without CUDA: install only the gpu extra")

    @cached_property
    def _resources(self) -> Any:
        resources = load_faiss().StandardGpuResources()
        resources.setTempMemory(_FAISS_SCRATCH_BYTES)
        return resources

    @override
    def search_matrix(self, matrix: Any, queries: Floats, count: int) -> Ids:
        # `faiss.knn_gpu` makes this call too, but takes only host arrays.
        faiss = load_faiss()
        half_queries = np.ascontiguousarray(queries, np.float16)  # Both types must be equal.
        scores = np.empty((len(queries), count), np.float32)
        rows = np.empty((len(queries), count), np.int64)
        search = faiss.GpuDistanceParams()
        search.metric, search.k, search.device = faiss.METRIC_INNER_PRODUCT, count, 0
        search.numVectors, search.dims = matrix.shape()
        search.vectors = faiss.cast_integer_to_void_ptr(matrix.data_ptr())
        search.numQueries, search.queries = len(queries), faiss.swig_ptr(half_queries)
        search.vectorType = search.queryType = faiss.DistanceDataType_F16
        search.vectorsRowMajor = search.queriesRowMajor = True
        search.outDistances, search.outIndices = faiss.swig_ptr(scores), faiss.swig_ptr(rows)
        search.outIndicesType, search.use_cuvs = faiss.IndicesDataType_I64, False
        faiss.bfKnn(self._resources, search)
        return rows
