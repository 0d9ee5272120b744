"""Initialization of torch networks from deployed ONNX models, whose batch norms are folded."""

import onnx
import torch
from torch import Tensor, nn

from standoff_models.packs.registry import ModelRegistry
from standoff_models.packs.roles import Role
from standoff_models.runtime import graphs
from standoff_models.runtime.preparing import build_float_graph, read_arrays, read_graph
from standoff_models.training.networks.compact import ConvBlock
from standoff_models.training.networks.onnx_module import OnnxModule


def _load_layer_weights(layer: nn.Module, inputs: Tensor, kernel: Tensor, bias: Tensor) -> None:
    """Load a folded `kernel` and `bias` into `layer`, with batch norm statistics of `inputs`."""
    if isinstance(layer, nn.Conv2d):
        layer.load_state_dict({"weight": kernel, "bias": bias})
    elif isinstance(layer, ConvBlock):
        # Move the scale into the batch norm: Muon expects rows of about unit norm.
        rows = kernel.permute(0, 2, 3, 1).flatten(1)
        row_norms = rows.norm(dim=1) + 1e-8
        layer.matrix.copy_(rows / row_norms[:, None])
        variance, mean = torch.var_mean(layer.apply_convolution(inputs), dim=(0, 2, 3))
        gain = (variance + layer.norm.eps).sqrt() * row_norms
        norm_state = {"running_mean": mean, "running_var": variance, "weight": gain}
        layer.norm.load_state_dict(norm_state | {"bias": bias + mean * row_norms}, strict=False)


@torch.no_grad()
def _load_onnx_weights(module: nn.Module, model: onnx.ModelProto, images: Tensor) -> None:
    """Load the weights of `model` into `module`. Do nothing if their architectures differ."""
    weights = {name: torch.tensor(array) for name, array in graphs.read_weights(model).items()}
    nodes = model.graph.node
    conv_weights = [
        [weights[name] for name in node.input[1:]] for node in nodes if node.op_type == "Conv"
    ]
    layers = [layer for layer in module.modules() if isinstance(layer, ConvBlock | nn.Conv2d)]
    sizes = [next(layer.parameters()).numel() for layer in layers]
    if sorted(sizes) != sorted(tensors[0].numel() for tensors in conv_weights):
        return
    (position,) = (value for name, value in module.named_parameters() if name.endswith("position"))
    position.copy_(next(value for value in weights.values() if value.shape == position.shape))
    # The graph lists its convolutions in execution order.
    remaining = ([tensor.to(images.device) for tensor in tensors] for tensors in conv_weights)
    hooks = [
        layer.register_forward_pre_hook(
            lambda hooked_layer, inputs: _load_layer_weights(
                hooked_layer, inputs[0], *next(remaining)
            )
        )
        for layer in layers
    ]
    module.eval()(images)
    for hook in hooks:
        hook.remove()


def warm_start_network(
    module: nn.Module, registry: ModelRegistry, role: Role, images: Tensor
) -> None:
    """Initialize `module` from the registry's model for `role`, if there is one.

    `images` are representative inputs, used to compute the batch norm statistics.
    """
    if role in registry.entries:
        _load_onnx_weights(module, build_float_graph(registry, role), images)


def warm_start_adapter(
    front: nn.Module, student: OnnxModule, registry: ModelRegistry, role: Role, images: Tensor
) -> None:
    """Initialize `front` and `student` from the registry's adapter for `role`, if there is one."""
    if adapter := registry.entries.get(role):
        student.load_deltas(read_arrays(registry.resolve_weights(adapter)))
        if adapter.model.front:
            _load_onnx_weights(
                front, read_graph(adapter.model.front.resolve_path(adapter.directory)), images
            )
