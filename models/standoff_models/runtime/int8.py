"""OpenVINO sessions, which run int8 graphs several times as fast as ONNX Runtime."""

import hashlib
import sys
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from standoff_models.arrays import Floats
from standoff_models.errors import ModelError
from standoff_models.runtime.cache import read_cached_file, write_cached_file

_CPU_PROPERTIES = ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")


def is_installed() -> bool:
    """Return whether OpenVINO is installed, without importing it."""
    return find_spec("openvino") is not None


@cache
def get_core() -> Any:
    """Import OpenVINO, and return the process's `Core`."""
    # Block the optional model converter, which sends telemetry to Intel on import.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    import openvino

    return openvino.Core()


def _compile_model(graph: bytes, settings: dict[str, str], graph_path: Path | None) -> Any:
    """Compile `graph`, or import an earlier compilation, which takes a sixth of the time."""
    core = get_core()
    if graph_path is None:
        return core.compile_model(core.read_model(graph), "CPU", settings)
    properties = [core.get_property("CPU", name) for name in _CPU_PROPERTIES]
    key_text = repr((version("openvino"), properties, settings))
    path = graph_path.with_suffix(f".{hashlib.sha256(key_text.encode()).hexdigest()[:16]}.model")
    if exported_model := read_cached_file(path):
        return core.import_model(exported_model, "CPU", settings)
    model = _compile_model(graph, settings, None)
    write_cached_file(path, model.export_model().getvalue())
    return model


class Int8Session:
    """An OpenVINO session with ONNX Runtime's `run` interface. It is not thread-safe."""

    def __init__(self, graph: bytes, thread_count: int, cache_path: Path | None = None) -> None:
        # A single stream runs in the calling thread, which saves two context switches per call.
        settings = {
            "INFERENCE_NUM_THREADS": str(thread_count),
            "NUM_STREAMS": "1",
            "INFERENCE_PRECISION_HINT": "f32",
            "ENABLE_CPU_PINNING": "NO",
        }
        try:
            model = _compile_model(graph, settings, cache_path)
        except RuntimeError as error:
            raise ModelError(f"OpenVINO cannot load the model: {error}") from error
        self._request = model.create_infer_request()

    def run(self, _: None, inputs: dict[str, NDArray[Any]]) -> list[Floats]:
        """Run inference on `inputs`, and return all outputs in graph order."""
        return list(self._request.infer(inputs).values())
