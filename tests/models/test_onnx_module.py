"""The training ONNX interpreter must match ONNX semantics, or reject the node."""

import re

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from standoff_models.errors import ModelError
from standoff_models.packs.manifest import Preprocessing
from standoff_models.runtime import graphs
from standoff_models.training.networks.onnx_module import OnnxModule

WEIGHTS = {
    "kernel": np.random.default_rng(0).standard_normal((4, 3, 3, 3), np.float32),
    "matrix": np.ones((8, 8), np.float32),
    "scale_2": np.array([1, 1, 2, 2], np.float32),
    "scale_3": np.array([1, 1, 3, 3], np.float32),
    "sizes": np.array([1, 3, 20, 20]),
    "shape_with_zero": np.array([1, 0, -1]),
    "shape_without_batch": np.array([3, -1]),
}


def build_model(op_type, weight_names, attributes):
    node = helper.make_node(op_type, ["x", *weight_names], ["y"], "layer", **attributes)
    graph = helper.make_graph(
        [node],
        "single_node",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 3, 8, 8])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(WEIGHTS[name], name) for name in weight_names if name],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", graphs.OPSET)])


@pytest.mark.parametrize(
    ("op_type", "weight_names", "attributes", "expected"),
    [
        ("Conv", ["kernel"], {"dilations": [2, 2]}, "dilations=[2, 2]"),
        ("Conv", ["kernel"], {"pads": [0, 0, 1, 1]}, "pads=[0, 0, 1, 1]"),
        ("Conv", ["kernel"], {"auto_pad": "SAME_UPPER"}, "auto_pad='SAME_UPPER'"),
        ("MaxPool", [], {"kernel_shape": [2, 2], "dilations": [1, 2]}, "dilations=[1, 2]"),
        ("MaxPool", [], {"kernel_shape": [2, 2], "ceil_mode": 1}, "ceil_mode=1"),
        ("Resize", ["", "scale_3"], {}, "scales=[1.0, 1.0, 3.0, 3.0]"),
        ("Resize", ["", "", "sizes"], {}, "sizes=[1, 3, 20, 20]"),
        ("Resize", ["", "scale_2"], {"mode": "linear"}, "mode='linear'"),
        ("Resize", ["", "scale_2"], {"nearest_mode": "floor"}, "nearest_mode='floor'"),
        ("Gemm", ["matrix"], {"alpha": 2.0}, "alpha=2.0"),
        ("Gemm", ["matrix"], {"transA": 1}, "transA=1"),
        ("Flatten", [], {"axis": 2}, "axis=2"),
        ("Reshape", ["shape_with_zero"], {}, "shape=[1, 0, -1]"),
        ("Reshape", ["shape_without_batch"], {}, "shape=[3, -1]"),
        ("Transpose", [], {}, "perm=None"),
        ("Relu", [], {"unknown": 1}, "unknown=1"),
    ],
)
def test_unimplemented_attribute_is_rejected(op_type, weight_names, attributes, expected):
    model = build_model(op_type, weight_names, attributes)
    with pytest.raises(ModelError, match=re.escape(f"{op_type} node 'layer': {expected} is not")):
        OnnxModule(model, Preprocessing())


def test_unimplemented_operator_is_rejected():
    with pytest.raises(ModelError, match="unsupported operators: Tanh"):
        OnnxModule(build_model("Tanh", [], {}), Preprocessing())


@pytest.mark.parametrize(
    ("op_type", "weight_names", "attributes"),
    [
        ("Conv", ["kernel"], {"dilations": [1, 1], "pads": [1, 0, 1, 0], "strides": [2, 1]}),
        ("MaxPool", [], {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1], "strides": [2, 2]}),
        ("MaxPool", [], {"kernel_shape": [2, 2]}),
        ("Resize", ["", "scale_2"], {}),
        ("Resize", ["", "scale_2"], {"nearest_mode": "round_prefer_ceil"}),
        ("Resize", ["", "scale_2"], {"coordinate_transformation_mode": "asymmetric"}),
        (
            "Resize",
            ["", "scale_2"],
            {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
        ),
    ],
)
def test_supported_node_matches_onnx_reference(op_type, weight_names, attributes):
    model = build_model(op_type, weight_names, attributes)
    images = np.random.default_rng(1).standard_normal((1, 3, 8, 8), np.float32)
    (expected,) = ReferenceEvaluator(model).run(None, {"x": images})
    (actual,) = OnnxModule(model, Preprocessing())(torch.from_numpy(images))
    np.testing.assert_allclose(actual.numpy(), expected, atol=1e-5)
