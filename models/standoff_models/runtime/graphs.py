"""Rewrites that convert a published ONNX model to a serving graph.

OpenCV Zoo's files are block-quantized, list their weights as inputs and fix every axis, so ONNX
Runtime cannot run them unmodified. Every rewrite modifies the model in place.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import (
    ModelProto,
    NodeProto,
    TensorProto,
    compose,
    helper,
    numpy_helper,
    version_converter,
)

from standoff_models.errors import ModelError
from standoff_models.runtime.sessions import GRID_INPUT, PIXELS_INPUT

Weights = dict[str, NDArray[Any]]
OPSET = 21
_PER_CHANNEL_OPSET = 13  # the first whose DequantizeLinear takes an axis
OUTPUT_MAP = "standoff_output_map"
# Seven bits: without VNNI, x86 sums pairs of products in 16 bits, and eight would saturate.
_MAX_QUANTIZED_WEIGHT = 63


def read_weights(model: ModelProto) -> Weights:
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def get_attributes(node: NodeProto) -> dict[str, Any]:
    return {item.name: helper.get_attribute_value(item) for item in node.attribute}


def rebuild_graph(model: ModelProto, nodes: Sequence[NodeProto], weights: Weights) -> None:
    """Replace the graph of `model` with `nodes`, keeping only the `weights` that they use."""
    graph = model.graph
    used_names = {name for node in nodes for name in node.input}
    constant_names = weights.keys() | {tensor.name for tensor in graph.initializer}
    new_graph = helper.make_graph(
        nodes,
        graph.name,
        [
            value
            for value in graph.input
            if value.name not in constant_names and value.name in used_names
        ],
        graph.output,
        [
            numpy_helper.from_array(array, name)
            for name, array in weights.items()
            if name in used_names
        ],
    )
    graph.CopyFrom(new_graph)


def dequantize_weights(model: ModelProto) -> None:
    """Replace block-quantized constants with float32 initializers."""
    weights = read_weights(model)
    nodes = []
    for node in model.graph.node:
        is_constant = all(name in weights for name in node.input)
        if (
            is_constant
            and node.op_type == "DequantizeLinear"
            and "block_size" in get_attributes(node)
        ):
            values, scale, zero_point = (weights[name].astype(np.float32) for name in node.input)
            axis = get_attributes(node).get("axis", 1)
            block_size = get_attributes(node)["block_size"]
            block_indices = np.arange(values.shape[axis]) // block_size
            scale, zero_point = (
                np.atleast_1d(part).take(block_indices, axis) for part in (scale, zero_point)
            )
            weights[node.output[0]] = (values - zero_point) * scale
        elif is_constant and node.op_type == "Reshape":
            weights[node.output[0]] = weights[node.input[0]].reshape(weights[node.input[1]])
        else:
            nodes.append(node)
    rebuild_graph(model, nodes, weights)


def bind_pixel_mask(model: ModelProto) -> None:
    """Replace DETR's `pixel_mask` input, if there is one, with a constant that masks nothing."""
    for value in model.graph.input:
        if value.name == "pixel_mask":
            tensor_type = value.type.tensor_type
            shape = [dimension.dim_value or 1 for dimension in tensor_type.shape.dim]
            mask = np.ones(shape, helper.tensor_dtype_to_np_dtype(tensor_type.elem_type))
            rebuild_graph(model, list(model.graph.node), read_weights(model) | {value.name: mask})
            return


def fold_batch_norm(model: ModelProto) -> None:
    """Merge each batch norm into the Conv or Gemm that feeds it, and drop dropout."""
    weights = read_weights(model)
    consumed_names = [name for node in model.graph.node for name in node.input]
    producers: dict[str, NodeProto] = {}
    nodes = []
    for node in model.graph.node:
        source = producers.get(node.input[0]) if node.input else None
        if source is None or consumed_names.count(node.input[0]) > 1:
            nodes.append(node)
        elif node.op_type == "Dropout" or (
            node.op_type == "BatchNormalization" and _fold_into_layer(source, node, weights)
        ):
            source.output[0] = node.output[0]
            node = source
        else:
            nodes.append(node)
        producers[node.output[0]] = node
    used_names = {name for node in nodes for name in node.input}
    nodes = [node for node in nodes if node.op_type != "Constant" or node.output[0] in used_names]
    rebuild_graph(model, nodes, weights)


def batch_norm_to_affine(norm: NodeProto, weights: Weights) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the per-channel gain and offset of the BatchNormalization node `norm`."""
    gamma, beta, mean, variance = (weights[name] for name in norm.input[1:])
    gain = gamma / np.sqrt(variance + np.float32(get_attributes(norm).get("epsilon", 1e-5)))
    return gain, beta - mean * gain


def has_output_major_weights(node: NodeProto, weights: Weights) -> bool:
    """Return whether `node` is a Conv or Gemm with constant weights, one row per output."""
    if node.op_type == "Gemm":
        defaults = {"alpha": 1.0, "beta": 1.0, "transA": 0}
        return (
            defaults | get_attributes(node) == defaults | {"transB": 1} and node.input[1] in weights
        )
    return node.op_type == "Conv" and node.input[1] in weights


def _fold_into_layer(layer: NodeProto, norm: NodeProto, weights: Weights) -> bool:
    """Fold the batch norm `norm` into the weights of `layer`. Return False if it cannot be."""
    parameters = [*layer.input[1:], *norm.input[1:]]
    if not has_output_major_weights(layer, weights) or not weights.keys() >= set(parameters):
        return False
    gain, offset = batch_norm_to_affine(norm, weights)
    kernel = weights[layer.input[1]]
    bias = weights[layer.input[2]] if len(layer.input) > 2 else np.float32(0)
    names = [f"{layer.output[0]}.weight", f"{layer.output[0]}.bias"]
    weights[names[0]] = kernel * gain.reshape(-1, *[1] * (kernel.ndim - 1))
    weights[names[1]] = bias * gain + offset
    layer.input[1:] = names
    return True


def add_deltas(model: ModelProto, deltas: Mapping[str, NDArray[Any]]) -> None:
    """Add `deltas` to the weights of the same names.

    A matrix named OUTPUT_MAP is then folded into the last linear layer.
    """
    weights = read_weights(model)
    for name, delta in deltas.items():
        if name == OUTPUT_MAP:
            continue
        if name not in weights or weights[name].shape != delta.shape:
            raise ModelError(
                f"the base model has no weight {name!r} of the adapter's shape {delta.shape}"
            )
        weights[name] = weights[name] + delta.astype(np.float32)
    for name in model.graph.node[-1].input[1:] if OUTPUT_MAP in deltas else ():
        weights[name] = deltas[OUTPUT_MAP].astype(np.float32) @ weights[name]
    rebuild_graph(model, list(model.graph.node), weights)


def prepend_front(model: ModelProto, front: ModelProto) -> None:
    """Prepend the image-to-image network `front`, whose output has the model's input format."""
    front = compose.add_prefix(front, "front.")
    input_name = model.graph.input[0].name
    for node in model.graph.node:
        node.input[:] = [
            front.graph.output[0].name if name == input_name else name for name in node.input
        ]
    model.graph.input[0].CopyFrom(front.graph.input[0])
    rebuild_graph(
        model, [*front.graph.node, *model.graph.node], read_weights(front) | read_weights(model)
    )


def add_pixel_input(
    model: ModelProto,
    shape: Sequence[int | str],
    *,
    rgb: bool,
    mean: Sequence[float],
    std: Sequence[float],
) -> None:
    """Prepend preprocessing nodes, so that `model` takes uint8 BGR images as (N, H, W, 3)."""
    weights = read_weights(model)
    input_name = next(value.name for value in model.graph.input if value.name not in weights)
    weights |= {
        "standoff_order": np.array([2, 1, 0]),
        "standoff_mean": np.array(mean, np.float32).reshape(1, 3, 1, 1),
        "standoff_gain": 1 / np.array(std, np.float32).reshape(1, 3, 1, 1),
    }
    steps: list[tuple[str, list[str], dict[str, Any]]] = [
        ("Cast", [], {"to": TensorProto.FLOAT}),
        ("Transpose", [], {"perm": [0, 3, 1, 2]}),
    ]
    if rgb:
        steps.append(("Gather", ["standoff_order"], {"axis": 1}))
    if any(mean):
        steps.append(("Sub", ["standoff_mean"], {}))
    if set(std) != {1}:
        steps.append(("Mul", ["standoff_gain"], {}))
    names = [PIXELS_INPUT, *(f"standoff_{op_type}" for op_type, _, _ in steps[:-1]), input_name]
    prefix = [
        helper.make_node(op_type, [names[index], *extra_inputs], [names[index + 1]], **options)
        for index, (op_type, extra_inputs, options) in enumerate(steps)
    ]
    del model.graph.input[:]
    model.graph.input.append(helper.make_tensor_value_info(PIXELS_INPUT, TensorProto.UINT8, shape))
    for output in model.graph.output:
        for dimension in output.type.tensor_type.shape.dim:
            dimension.Clear()
    rebuild_graph(model, [*prefix, *model.graph.node], weights)
    model.ir_version = max(model.ir_version, onnx.IR_VERSION_2019_1_22)


def add_grid_input(model: ModelProto, height: int, width: int, domain: str) -> None:
    """Add an input grid by which the whole batch is warped. Call it after `add_pixel_input`."""
    planes = "standoff_planes"
    nodes = list(model.graph.node)
    weights = read_weights(model) | {"standoff_ones": np.ones(3, np.int64)}
    warped, nodes[1].output[0] = nodes[1].output[0], planes
    # Operator set 20 renamed this mode. Microsoft's operator has kept the old name.
    is_renamed = any(item.domain == domain and item.version >= 20 for item in model.opset_import)
    mode = "linear" if is_renamed else "bilinear"
    sampler_attributes = {
        "domain": domain,
        "mode": mode,
        "padding_mode": "border",
        "align_corners": 1,
    }
    nodes[2:2] = [
        helper.make_node("Shape", [planes], ["standoff_shape"]),
        helper.make_node("Slice", ["standoff_shape", "standoff_0", "standoff_1"], ["standoff_n"]),
        helper.make_node("Concat", ["standoff_n", "standoff_ones"], ["standoff_copies"], axis=0),
        helper.make_node("Tile", [GRID_INPUT, "standoff_copies"], ["standoff_grids"]),
        helper.make_node("GridSample", [planes, "standoff_grids"], [warped], **sampler_attributes),  # type: ignore[arg-type]
    ]
    weights |= {"standoff_0": np.array([0]), "standoff_1": np.array([1])}
    grid = helper.make_tensor_value_info(GRID_INPUT, TensorProto.FLOAT, [1, height, width, 2])
    model.graph.input.append(grid)
    if domain not in [item.domain for item in model.opset_import]:
        model.opset_import.append(helper.make_opsetid(domain, 1))
    rebuild_graph(model, nodes, weights)


def quantize_layers(model: ModelProto, ranges: Mapping[str, NDArray[Any]]) -> None:
    """Quantize to int8 each Conv and Gemm whose input has a (low, high) entry in `ranges`.

    A range holds two scalars, or two rows of per-channel values for a depthwise convolution.
    """
    if any(not opset.domain and opset.version < _PER_CHANNEL_OPSET for opset in model.opset_import):
        model.CopyFrom(version_converter.convert_version(model, _PER_CHANNEL_OPSET))
    weights = read_weights(model)
    nodes = []
    for node in model.graph.node:
        if has_output_major_weights(node, weights) and node.input[0] in ranges:
            name = node.output[0]
            low, high = ranges[node.input[0]]
            low, high = np.minimum(low, 0), np.maximum(high, 0)
            input_scale = np.maximum(high - low, 1e-6) / 255
            kernel = weights[node.input[1]]
            rows = kernel.reshape(len(kernel), -1)
            kernel_scale = np.maximum(np.abs(rows).max(axis=1), 1e-12) / _MAX_QUANTIZED_WEIGHT
            quantized = np.rint(rows / kernel_scale[:, None]).astype(np.int8)
            weights |= {
                f"{name}.step": np.asarray(input_scale, np.float32),
                f"{name}.zero": np.asarray(np.rint(-low / input_scale), np.uint8),
                f"{name}.levels": quantized.reshape(kernel.shape),
                f"{name}.kernel_step": kernel_scale.astype(np.float32),
                f"{name}.kernel_zero": np.zeros(len(kernel), np.int8),
            }
            input_parameters = [f"{name}.step", f"{name}.zero"]
            kernel_inputs = [f"{name}.levels", f"{name}.kernel_step", f"{name}.kernel_zero"]
            nodes += [
                helper.make_node(
                    "QuantizeLinear", [node.input[0], *input_parameters], [f"{name}.q"], axis=1
                ),
                helper.make_node(
                    "DequantizeLinear", [f"{name}.q", *input_parameters], [f"{name}.in"], axis=1
                ),
                helper.make_node("DequantizeLinear", kernel_inputs, [f"{name}.kernel"], axis=0),
            ]
            node.input[:2] = [f"{name}.in", f"{name}.kernel"]
        nodes.append(node)
    rebuild_graph(model, nodes, weights)
