"""ResNet-50 up to stage 3 as an ONNX graph, built from timm's weights without torch."""

from pathlib import Path
from typing import Any

from onnx import ModelProto, TensorProto, helper
from safetensors.numpy import load_file

from standoff_models.runtime import graphs

_BLOCK_COUNTS = (3, 4, 6)
STAGES = ("stage1", "stage2", "stage3")
STAGE_WIDTHS = (256, 512, 1024)
STRIPE_COUNT = 4


class _ResNetBuilder:
    """Accumulates ONNX nodes. Each method that adds a layer returns its output's name."""

    def __init__(self, path: Path) -> None:
        self.weights = load_file(path)
        self.nodes: list[Any] = []

    def add_node(self, op_type: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        name = name or f"{op_type.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def add_conv_norm(self, x: str, kernel: str, norm: str, stride: int = 1) -> str:
        pad = self.weights[f"{kernel}.weight"].shape[2] // 2
        x = self.add_node("Conv", x, f"{kernel}.weight", strides=[stride] * 2, pads=[pad] * 4)
        parameter_names = ("weight", "bias", "running_mean", "running_var")
        return self.add_node(
            "BatchNormalization", x, *(f"{norm}.{part}" for part in parameter_names)
        )

    def add_bottleneck(self, x: str, prefix: str, stride: int, name: str) -> str:
        y = self.add_node("Relu", self.add_conv_norm(x, f"{prefix}.conv1", f"{prefix}.bn1"))
        y = self.add_node("Relu", self.add_conv_norm(y, f"{prefix}.conv2", f"{prefix}.bn2", stride))
        y = self.add_conv_norm(y, f"{prefix}.conv3", f"{prefix}.bn3")
        if f"{prefix}.downsample.0.weight" in self.weights:
            x = self.add_conv_norm(x, f"{prefix}.downsample.0", f"{prefix}.downsample.1", stride)
        return self.add_node("Relu", self.add_node("Add", y, x), name=name)

    def add_stages(self) -> None:
        x = self.add_node("Relu", self.add_conv_norm("image", "conv1", "bn1", 2))
        x = self.add_node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage, block_count in enumerate(_BLOCK_COUNTS):
            for block in range(block_count):
                name = STAGES[stage] if block == block_count - 1 else ""
                stride = 2 if stage and not block else 1
                x = self.add_bottleneck(x, f"layer{stage + 1}.{block}", stride, name)

    def build_model(self, outputs: tuple[str, ...]) -> ModelProto:
        image = helper.make_tensor_value_info("image", TensorProto.FLOAT, ["n", 3, "h", "w"])
        output_infos = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs
        ]
        graph = helper.make_graph([], "resnet50", [image], output_infos)
        opset = [helper.make_opsetid("", graphs.OPSET)]
        model = helper.make_model(graph, opset_imports=opset, ir_version=10)
        graphs.rebuild_graph(model, self.nodes, self.weights)
        return model


def build_backbone(path: Path) -> ModelProto:
    """Build a graph of the three stages' feature maps, with batch norm unfolded for training."""
    builder = _ResNetBuilder(path)
    builder.add_stages()
    return builder.build_model(STAGES)


def build_part_pooled_encoder(path: Path, height: int) -> ModelProto:
    """Build the untrained body encoder, which average-pools stage 3 over horizontal stripes."""
    builder = _ResNetBuilder(path)
    builder.add_stages()
    window = [height // 16 // STRIPE_COUNT, height // 32]
    pooled = builder.add_node("AveragePool", STAGES[-1], kernel_shape=window, strides=window)
    builder.add_node("Flatten", pooled, name="template")
    model = builder.build_model(("template",))
    graphs.fold_batch_norm(model)
    return model
