"""Conversion of a registry entry to a serialized serving graph."""

from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from standoff_models.errors import ModelError
from standoff_models.packs.manifest import Preprocessing
from standoff_models.packs.registry import ModelRegistry
from standoff_models.packs.roles import Role
from standoff_models.runtime import graphs, resnet
from standoff_models.runtime.devices import CUDA, OPENVINO, ORT_CPU


def read_arrays(path: Path) -> graphs.Weights:
    """Read all arrays of the .npz file at `path`."""
    with np.load(path) as archive:
        return dict(archive)


def read_graph(path: Path) -> onnx.ModelProto:
    """Read an ONNX file, dequantize its weights and fold its batch normalization."""
    try:
        model = onnx.load_from_string(path.read_bytes())
    except DecodeError:
        raise ModelError(f"{path} is not an ONNX file") from None
    graphs.dequantize_weights(model)
    graphs.fold_batch_norm(model)
    graphs.bind_pixel_mask(model)
    return model


def build_float_graph(registry: ModelRegistry, role: Role) -> onnx.ModelProto:
    """Build the float32 graph of `role`, adding its deltas to its base role's if it has one."""
    entry = registry.entries[role]
    path = registry.resolve_weights(entry)
    if role.base_role:
        model = build_float_graph(registry, role.base_role)
        graphs.add_deltas(model, read_arrays(path))
        if entry.model.front:
            graphs.prepend_front(model, read_graph(entry.model.front.resolve_path(entry.directory)))
        return model
    if path.suffix == ".safetensors":
        return resnet.build_part_pooled_encoder(path, entry.model.preprocessing.height)
    return read_graph(path)


def build_serving_graph(
    model: onnx.ModelProto,
    preprocessing: Preprocessing,
    shape: list[int | str],
    *,
    warping: bool = False,
    provider: str = ORT_CPU,
) -> bytes:
    """Add `preprocessing` and optional `warping` to `model`, and serialize it for `provider`."""
    rgb = preprocessing.channels == "rgb"
    if provider == CUDA:
        from onnxruntime.transformers.float16 import convert_float_to_float16

        # The input stays float32, and so does GridSample, which has no float16 CUDA kernel.
        model = convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=True)
    graphs.add_pixel_input(model, shape, rgb=rgb, mean=preprocessing.mean, std=preprocessing.std)
    if warping:
        # CUDA has Microsoft's GridSample in every operator set; OpenVINO only the standard one.
        domain = "" if provider == OPENVINO else "com.microsoft"
        graphs.add_grid_input(model, preprocessing.height, preprocessing.width, domain)
    serialized: bytes = model.SerializeToString()
    return serialized


def prepare_graph(
    registry: ModelRegistry, role: Role, provider: str, batched: bool, warping: bool
) -> bytes:
    """Return the serialized serving graph of `role`, quantized if `provider` is OpenVINO."""
    entry, preprocessing = registry.entries[role], registry.get_preprocessing(role)
    model = build_float_graph(registry, role)
    if provider == OPENVINO and entry.model.int8_ranges:
        ranges = read_arrays(entry.model.int8_ranges.resolve_path(entry.directory))
        graphs.quantize_layers(model, ranges)
    spatial_shape: list[int | str] = [preprocessing.height, preprocessing.width]
    if role.has_variable_input_size:
        spatial_shape = ["height", "width"]
    shape = ["batch" if batched else 1, *spatial_shape, 3]
    return build_serving_graph(model, preprocessing, shape, warping=warping, provider=provider)
