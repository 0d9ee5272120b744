"""Rejection of ONNX nodes that `OnnxModule` would compute incorrectly."""

from collections.abc import Callable
from typing import Any

import onnx

from standoff_models.errors import ModelError
from standoff_models.runtime import graphs

_Predicate = Callable[[Any], bool]
_RESIZE_SCALES = [1, 1, 2, 2]


def _accept_any(_: Any) -> bool:
    return True


def _accept_values(*supported: Any) -> _Predicate:
    return lambda value: value in supported


_WINDOW_ATTRIBUTES: dict[str, _Predicate] = {
    "auto_pad": _accept_values("NOTSET", "VALID"),
    "dilations": _accept_values([1, 1]),
    "kernel_shape": lambda shape: len(shape) == 2,
    "pads": lambda pads: pads[:2] == pads[2:],  # torch pads both ends of an axis equally.
    "strides": _accept_any,
}
# An attribute that is not listed for its operator is rejected.
_SUPPORTED_ATTRIBUTES: dict[str, dict[str, _Predicate]] = {
    "BatchNormalization": {
        "epsilon": _accept_any,
        "momentum": _accept_any,  # Has no effect unless training_mode is 1.
        "training_mode": _accept_values(0),
    },
    "Conv": _WINDOW_ATTRIBUTES | {"group": _accept_any},
    "Flatten": {"axis": _accept_values(1)},
    "Gemm": {
        "alpha": _accept_values(1),
        "beta": _accept_values(1),
        "transA": _accept_values(0),
        "transB": _accept_any,
    },
    "MaxPool": _WINDOW_ATTRIBUTES
    | {"ceil_mode": _accept_values(0), "storage_order": _accept_values(0)},
    "Reshape": {"allowzero": _accept_any},  # The shape is checked by `validate_node`.
    "Resize": {
        "antialias": _accept_values(0),
        "coordinate_transformation_mode": _accept_values("asymmetric", "half_pixel"),
        "cubic_coeff_a": _accept_any,  # Has no effect in nearest mode.
        "exclude_outside": _accept_values(0),
        "extrapolation_value": _accept_any,  # Only for tf_crop_and_resize.
        "keep_aspect_ratio_policy": _accept_values("stretch"),
        "mode": _accept_values("nearest"),
        "nearest_mode": _accept_any,  # Checked by `_validate_resize`.
    },
    "Transpose": {"perm": _accept_any},
}
# (coordinate_transformation_mode, nearest_mode) pairs that repeat each pixel at a scale of 2.
_SUPPORTED_RESIZE_MODES = {
    ("asymmetric", "floor"),
    ("asymmetric", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
    ("half_pixel", "round_prefer_floor"),
}


def _build_error(node: onnx.NodeProto, name: str, value: object) -> ModelError:
    return ModelError(
        f"cannot train {node.op_type} node {node.name or node.output[0]!r}: "
        f"{name}={value!r} is not supported"
    )


def _get_constant_input(node: onnx.NodeProto, index: int, weights: graphs.Weights) -> Any:
    """Return input `index` of `node` as a list, or None if it is absent or not an initializer."""
    name = node.input[index] if index < len(node.input) else ""
    return weights[name].tolist() if name in weights else None


def _validate_resize(
    node: onnx.NodeProto, attributes: dict[str, Any], weights: graphs.Weights
) -> None:
    """Raise ModelError unless `node` is nearest-neighbor upsampling by a constant factor of 2."""
    if sizes := _get_constant_input(node, 3, weights):
        raise _build_error(node, "sizes", sizes)
    if (scales := _get_constant_input(node, 2, weights)) != _RESIZE_SCALES:
        raise _build_error(node, "scales", scales)
    coordinate_mode = attributes.get("coordinate_transformation_mode", "half_pixel")
    nearest_mode = attributes.get("nearest_mode", "round_prefer_floor")
    if (coordinate_mode, nearest_mode) not in _SUPPORTED_RESIZE_MODES:
        raise _build_error(node, "nearest_mode", nearest_mode)


def validate_node(node: onnx.NodeProto, weights: graphs.Weights) -> None:
    """Raise ModelError if `node` has an attribute or constant input that is not implemented."""
    attributes = {
        name: value.decode() if isinstance(value, bytes) else value
        for name, value in graphs.get_attributes(node).items()
    }
    predicates = _SUPPORTED_ATTRIBUTES.get(node.op_type, {})
    for name, value in attributes.items():
        if name not in predicates or not predicates[name](value):
            raise _build_error(node, name, value)
    if any(node.output[1:]):
        raise _build_error(node, "outputs", list(node.output))
    match node.op_type:
        case "Resize":
            _validate_resize(node, attributes, weights)
        case "Reshape":
            shape = _get_constant_input(node, 1, weights)
            # `OnnxModule` replaces shape[0] with the batch size.
            if not shape or shape[0] > 1 or 0 in shape[1:]:
                raise _build_error(node, "shape", shape)
        case "Transpose" if "perm" not in attributes:
            raise _build_error(node, "perm", None)
