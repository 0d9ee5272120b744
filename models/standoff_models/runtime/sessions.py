"""Inference sessions on the selected device, with no silent fallback to another."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnxruntime as ort

from standoff_models.arrays import Floats, Pixels
from standoff_models.errors import ModelError
from standoff_models.packs.roles import Role
from standoff_models.runtime import int8
from standoff_models.runtime.devices import (
    CUDA,
    NO_CUDA_PROVIDER_MESSAGE,
    OPENVINO,
    ORT_CPU,
    Device,
)

PIXELS_INPUT = "standoff_pixels"
GRID_INPUT = "standoff_grid"
# One arena holds the weights and activations of all of a process's CUDA sessions.
CUDA_ARENA_BYTES = 4 * 2**30
_CUDA_SETTINGS = {
    "cudnn_conv_algo_search": "HEURISTIC",  # EXHAUSTIVE takes 0.6 s per shape.
    "cudnn_conv_use_max_workspace": "0",
}
logger = logging.getLogger(__name__)


class CallableNetwork(Protocol):
    """A network that takes a batch of uint8 BGR images, and optionally a sampling grid."""

    provider: str
    precision: str
    thread_count: int

    def __call__(self, images: Pixels, grid: Floats | None = None) -> list[Floats]: ...


@dataclass(frozen=True)
class Runtime:
    """The preferred execution provider."""

    provider: str
    # If set, networks run in another process. It takes a role, and whether the network warps.
    open_remote_network: Callable[[Role, bool], CallableNetwork] | None = None

    @classmethod
    def from_device(cls, device: Device = "auto") -> Runtime:
        """Select the fastest provider for `device`. Raise ModelError if "cuda" is unusable."""
        if device == "cuda" or (device == "auto" and CUDA in ort.get_available_providers()):
            try:
                initialize_cuda()
                return cls(CUDA)
            except ModelError as error:
                if device == "cuda":
                    raise
                logger.error(
                    "the GPU build is installed, but models will run on the CPU: %s", error
                )
        return cls(OPENVINO if int8.is_installed() else ORT_CPU)


@cache
def initialize_cuda() -> None:
    """Load the CUDA libraries, and create the shared arena. Raise ModelError on failure."""
    if CUDA not in ort.get_available_providers():
        raise ModelError(NO_CUDA_PROVIDER_MESSAGE)
    from onnx import parser

    ort.preload_dlls()
    test_model = parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> trial (float[1] x) => (float[1] y) {y = Relu(x)}'
    )
    open_session(test_model.SerializeToString(), CUDA)
    memory = ort.OrtMemoryInfo(
        "Cuda", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    # Strategy 1 extends the arena by the requested size, instead of doubling it.
    arena = ort.OrtArenaCfg({"max_mem": CUDA_ARENA_BYTES, "arena_extend_strategy": 1})
    ort.create_and_register_allocator_v2(CUDA, memory, {}, arena)


def open_session(graph: bytes, provider: str) -> Any:
    """Open `graph` on ONNX Runtime's `provider`, or raise ModelError."""
    options = ort.SessionOptions()
    options.log_severity_level = 3
    # These networks are too small for intra-op parallelism, so requests run concurrently instead.
    options.intra_op_num_threads = 1
    settings = {}
    if provider == CUDA:
        settings = _CUDA_SETTINGS
        options.add_session_config_entry("session.use_env_allocators", "1")
    else:
        options.enable_mem_pattern = False  # A pattern would be cached for every image size.
    try:
        session = ort.InferenceSession(graph, options, [(provider, settings)], enable_fallback=0)
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise ModelError(f"{provider} cannot load the model: {error}") from error
    if session.get_providers()[0] != provider:
        raise ModelError(f"{provider} failed to initialize; check its driver and libraries")
    return session


class _ThreadLocalSessions(threading.local):
    """One thread's sessions, since OpenVINO's are not thread-safe."""

    def __init__(self) -> None:
        self.by_thread_count: dict[int, Any] = {}


class Network:
    """A graph on the CPU, which runs a batch of uint8 BGR images one image at a time."""

    def __init__(
        self, graph: bytes, provider: str, cache_path: Path | None = None, thread_count: int = 1
    ) -> None:
        """With the `cache_path` of `graph`, OpenVINO's compiled models are cached beside it."""
        self.provider, self._cache_path = provider, cache_path
        self.precision = "int8" if provider == OPENVINO else "float32"
        self.thread_count = thread_count  # per inference; only OpenVINO uses more than one
        self._graph, self._sessions = graph, _ThreadLocalSessions()
        self._get_session()  # Fail at load time on an invalid graph.

    def _get_session(self) -> Any:
        thread_count = self.thread_count if self.provider == OPENVINO else 1
        sessions = self._sessions.by_thread_count
        if thread_count not in sessions:
            sessions[thread_count] = (
                int8.Int8Session(self._graph, thread_count, self._cache_path)
                if self.provider == OPENVINO
                else open_session(self._graph, self.provider)
            )
        return sessions[thread_count]

    def __call__(self, images: Pixels, grid: Floats | None = None) -> list[Floats]:
        session, grid_input = self._get_session(), {} if grid is None else {GRID_INPUT: grid}
        image_outputs: list[list[Floats]] = [
            session.run(None, {PIXELS_INPUT: image[None], **grid_input})
            for image in np.ascontiguousarray(images)
        ]
        if len(images) == 1:
            return image_outputs[0]
        return [np.concatenate(outputs) for outputs in zip(*image_outputs, strict=True)]
