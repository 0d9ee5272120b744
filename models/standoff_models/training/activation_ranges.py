"""Activation ranges for int8 serving, measured on example chips."""

import copy

import numpy as np
import onnx

from standoff_models.arrays import Pixels
from standoff_models.packs.manifest import Preprocessing
from standoff_models.runtime import graphs
from standoff_models.runtime.devices import ORT_CPU
from standoff_models.runtime.preparing import build_serving_graph
from standoff_models.runtime.sessions import Network

_IMAGE_CHANNEL_COUNT = 3


def measure_activation_ranges(
    model: onnx.ModelProto, preprocessing: Preprocessing, chips: Pixels
) -> graphs.Weights:
    """Return the (low, high) input range of each Conv and Gemm node on `chips`.

    Ranges are per channel for depthwise convolutions, where that has no inference cost.
    """
    weights = graphs.read_weights(model)
    layers = [node for node in model.graph.node if graphs.has_output_major_weights(node, weights)]
    instrumented = copy.deepcopy(model)
    del instrumented.graph.output[:]
    instrumented.graph.output.extend(
        onnx.helper.make_empty_tensor_value_info(layer.input[0]) for layer in layers
    )
    graph = build_serving_graph(instrumented, preprocessing, [1, *chips.shape[1:]])
    network = Network(graph, ORT_CPU)
    layer_extrema: list[list[object]] = [[] for _ in layers]
    black_and_white = [np.full_like(chips[0], level) for level in (0, 255)]
    for chip in (*chips, *black_and_white):
        for extrema, tensor in zip(layer_extrema, network(chip[None]), strict=True):
            channels = tensor.reshape(tensor.shape[1], -1)
            extrema.append([channels.min(axis=1), channels.max(axis=1)])
    ranges = {}
    for layer, extrema in zip(layers, layer_extrema, strict=True):
        low, high = np.array(extrema).transpose(1, 0, 2)
        is_depthwise = graphs.get_attributes(layer).get("group", 1) == low.shape[1]
        if is_depthwise:
            limits = [low.min(axis=0), high.max(axis=0)]
        elif low.shape[1] <= _IMAGE_CHANNEL_COUNT:
            # Keep an image's full range: clipping shadows raises non-mated scores.
            limits = [low.min(), high.max()]
        else:
            limits = [low.min(axis=1).mean(), high.max(axis=1).mean()]
        ranges[layer.input[0]] = np.array(limits)
    return ranges
