"""An ONNX interpreter in torch, for fine-tuning published models through weight deltas."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from standoff_models.arrays import Floats
from standoff_models.errors import ModelError
from standoff_models.packs.manifest import Preprocessing
from standoff_models.runtime import graphs
from standoff_models.training.networks.onnx_validation import validate_node

NodeAttributes = dict[str, Any]


class _FrozenPRelu(torch.autograd.Function):
    """PReLU with frozen slopes. On CPU, torch's backward pass costs more than all convolutions."""

    @staticmethod
    def forward(context: Any, x: Tensor, slopes: Tensor) -> Tensor:
        context.save_for_backward(x, slopes)
        return functional.prelu(x, slopes.flatten())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        x, slopes = context.saved_tensors
        gradient = gradients[0].contiguous(memory_format=torch.channels_last)
        return torch.ops.aten.threshold_backward(gradient, x, 0).lerp_(gradient, slopes), None


def _apply_convolution(
    x: Tensor, kernel: Tensor, bias: Any, stride: Any, pads: Any, groups: int
) -> Tensor:
    if groups == 1 or x.is_cuda or not torch.is_grad_enabled():
        return functional.conv2d(x, kernel, bias, stride, pads, 1, groups)
    # The CPU has no fast bfloat16 backward pass for depthwise kernels.
    with torch.autocast(x.device.type, enabled=False):
        return functional.conv2d(x.float(), kernel, bias, stride, pads, 1, groups).to(x.dtype)


def _run_conv(
    attributes: NodeAttributes, x: Tensor, kernel: Tensor, bias: Tensor | None = None
) -> Tensor:
    stride, pads = attributes.get("strides", 1), attributes.get("pads", [0, 0])[:2]
    return _apply_convolution(x, kernel, bias, stride, pads, attributes.get("group", 1))


def _run_prelu(_: NodeAttributes, x: Tensor, slopes: Tensor) -> Tensor:
    if x.requires_grad and not torch.compiler.is_exporting():
        return _FrozenPRelu.apply(x, slopes.to(x.dtype))  # type: ignore[no-any-return]
    return functional.prelu(x, slopes.flatten().to(x.dtype))


def _run_batch_norm(attributes: NodeAttributes, x: Tensor, *parameters: Tensor) -> Tensor:
    scale, bias, mean, variance = parameters
    training, epsilon = attributes.get("training", False), attributes.get("epsilon", 1e-5)
    return functional.batch_norm(x, mean, variance, scale, bias, training, eps=epsilon)


# The operator subsets that SFace, YuNet and ResNet use. `validate_node` rejects everything else.
_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Add": lambda _, x, y: x + y,
    "Sub": lambda _, x, y: x - y,
    "Mul": lambda _, x, y: x * y,
    "Relu": lambda _, x: torch.relu(x),
    "Sigmoid": lambda _, x: torch.sigmoid(x.float()),
    "PRelu": _run_prelu,
    "Conv": _run_conv,
    "BatchNormalization": _run_batch_norm,
    "Gemm": lambda attributes, x, w, b=None: functional.linear(
        x, w if attributes.get("transB") else w.T, b
    ),
    "Flatten": lambda _, x: x.flatten(1),
    "Reshape": lambda _, x, shape: x.reshape(len(x), *shape.tolist()[1:]),
    "Transpose": lambda attributes, x: x.permute(attributes["perm"]),
    "Resize": lambda _, x, *rest: functional.interpolate(x, scale_factor=2),
    "MaxPool": lambda attributes, x: functional.max_pool2d(
        x,
        attributes["kernel_shape"],
        attributes.get("strides", 1),
        attributes.get("pads", [0, 0])[:2],
    ),
}


class OnnxModule(nn.Module):
    """Runs a graph's nodes in order, with trainable deltas on its first convolutions.

    `forward` returns the graph's outputs, preceded by the output of every ReLU and PReLU if
    `return_activations` is set. Raises ModelError for an operator or attribute that is not
    implemented.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        preprocessing: Preprocessing,
        trainable_conv_count: int = 0,
        *,
        return_activations: bool = True,
    ) -> None:
        super().__init__()
        self.nodes = [
            (
                node.op_type,
                [*filter(None, node.input)],
                node.output[0],
                graphs.get_attributes(node),
            )
            for node in model.graph.node
        ]
        if unsupported := {op_type for op_type, *_ in self.nodes} - _OPERATORS.keys():
            operators = ", ".join(sorted(unsupported))
            raise ModelError(f"cannot train a model with unsupported operators: {operators}")
        self.preprocessing = preprocessing
        normalization = torch.tensor([preprocessing.mean, preprocessing.std], dtype=torch.float32)
        self.register_buffer("normalization", normalization.view(2, 3, 1, 1), persistent=False)
        arrays = graphs.read_weights(model)
        for node in model.graph.node:
            validate_node(node, arrays)
        self.input_name = next(
            value.name for value in model.graph.input if value.name not in arrays
        )
        activation_names = [
            output
            for op_type, _, output, _ in self.nodes
            if return_activations and op_type in ("PRelu", "Relu")
        ]
        self.output_names = [*activation_names, *(value.name for value in model.graph.output)]
        self.buffer_names = {name: f"weight{index}" for index, name in enumerate(arrays)}
        running_statistics = {
            name
            for op_type, input_names, *_ in self.nodes
            if "Norm" in op_type
            for name in input_names[3:]
        }
        self.train_batch_norm = bool(trainable_conv_count) and not return_activations
        for name, array in arrays.items():
            persistent = self.train_batch_norm and name in running_statistics
            self.register_buffer(
                self.buffer_names[name], torch.tensor(array), persistent=persistent
            )

        self.deltas = nn.ParameterDict()
        for op_type, input_names, _, _ in self.nodes:
            trainable_conv_count -= op_type == "Conv"
            if trainable_conv_count >= 0 and (
                op_type == "Conv" or ("Norm" in op_type and self.train_batch_norm)
            ):
                for name in input_names[1:3]:
                    self._make_trainable(self.buffer_names[name], arrays[name])

    def _make_trainable(self, buffer_name: str, array: Floats) -> None:
        """Register a zero delta for a weight, scaled by the RMS of each output channel."""
        self.deltas[buffer_name] = nn.Parameter(torch.zeros(array.shape))
        # Folded batch norms leave channels on very different scales.
        rows = array.reshape(len(array), -1)
        rms = np.sqrt((rows**2).mean(axis=1 if rows.shape[1] > 1 else None))
        scale = torch.tensor(rms).reshape(-1, *[1] * (array.ndim - 1))
        self.register_buffer(f"{buffer_name}_scale", scale, persistent=False)

    def _get_delta(self, buffer_name: str) -> Tensor:
        delta: Tensor = self.deltas[buffer_name] * getattr(self, f"{buffer_name}_scale")
        return delta

    def _get_weight(self, name: str) -> Tensor:
        buffer_name = self.buffer_names[name]
        base: Tensor = getattr(self, buffer_name)
        return base + self._get_delta(buffer_name) if buffer_name in self.deltas else base

    @property
    def output_bias_name(self) -> str:
        """The name of the final linear layer's bias."""
        op_type, input_names, *_ = self.nodes[-1]
        if op_type != "Gemm" or len(input_names) < 3:
            raise ModelError(
                "an adapter's base encoder must end in a Gemm node with a bias, "
                f"got {op_type} with {len(input_names)} inputs"
            )
        return input_names[2]

    @torch.no_grad()
    def load_deltas(self, deltas: graphs.Weights) -> None:
        """Initialize the trainable deltas from the output of `export_deltas`."""
        for name, buffer_name in self.buffer_names.items():
            if buffer_name in self.deltas and name in deltas:
                scale = getattr(self, f"{buffer_name}_scale")
                delta = torch.tensor(deltas[name]).to(scale)
                self.deltas[buffer_name].copy_(torch.where(scale > 0, delta / scale, 0))

    def export_deltas(self) -> graphs.Weights:
        """Return the weight deltas in float16, keyed by ONNX initializer name."""
        return {
            name: self._get_delta(buffer_name).detach().cpu().numpy().astype(np.float16)
            for name, buffer_name in self.buffer_names.items()
            if buffer_name in self.deltas
        }

    def forward(self, images: Tensor) -> list[Tensor]:
        if self.preprocessing.channels == "bgr":
            images = images.flip(1)
        mean, std = self.get_buffer("normalization")
        values = {self.input_name: (images - mean) / std}
        mode = {"training": self.training and self.train_batch_norm}
        for op_type, input_names, output, attributes in self.nodes:
            inputs = (
                values[name] if name in values else self._get_weight(name) for name in input_names
            )
            values[output] = _OPERATORS[op_type](attributes | mode, *inputs)
        return [values[name] for name in self.output_names]
