"""Device and execution provider names, importable without loading an inference library."""

import os
from typing import Literal

Device = Literal["auto", "cpu", "cuda"]
CUDA = "CUDAExecutionProvider"
OPENVINO = "OpenVINO"
ORT_CPU = "CPUExecutionProvider"
NO_CUDA_PROVIDER_MESSAGE = (
    "device is 'cuda', but this ONNX Runtime has no CUDA provider: install the gpu extra "
    "instead of cpu"
)


def get_core_count() -> int:
    """Return the number of CPU cores available to this process."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
