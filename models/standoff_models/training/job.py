"""The context passed to every recipe: base models, output directory and checkpoint paths."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from standoff_models.packs.registry import ModelRegistry
from standoff_models.packs.roles import Role
from standoff_models.runtime import resnet
from standoff_models.runtime.loading import load_network
from standoff_models.runtime.preparing import build_float_graph
from standoff_models.runtime.sessions import Network, Runtime
from standoff_models.training.networks.onnx_module import OnnxModule
from standoff_models.training.tensors import DEVICE


@dataclass(frozen=True)
class TrainingJob:
    """One training run, which writes a pack to `output_directory`."""

    output_directory: Path
    packs: Sequence[Path] = ()
    models_directory: Path | None = None
    # All other inputs that affect the result. A checkpoint is resumed only if they match.
    settings: str = ""
    warm_start: bool = True  # If false, recipes start from the publishers' weights only.

    @cached_property
    def registry(self) -> ModelRegistry:
        return ModelRegistry(self.packs, self.models_directory)

    def load_output_registry(self) -> ModelRegistry:
        """Load the base models, overridden by those written to `output_directory` so far."""
        return ModelRegistry([*self.packs, self.output_directory], self.models_directory)

    def load_network(self, role: Role) -> Network:
        """Load the model for `role` for CPU inference."""
        return load_network(self.registry, role, Runtime.from_device("cpu"))

    def load_trainable(self, role: Role, trainable_conv_count: int = 0) -> OnnxModule:
        """Load the model for `role` in torch, with its first convolutions trainable."""
        preprocessing = self.registry.entries[role].model.preprocessing
        module = OnnxModule(
            build_float_graph(self.registry, role), preprocessing, trainable_conv_count
        )
        return module.to(DEVICE)

    def load_resnet(self, trainable_conv_count: int) -> OnnxModule:
        """Load ImageNet ResNet-50, returning the feature maps of its first three stages."""
        builtin_registry = ModelRegistry((), self.models_directory)
        entry = builtin_registry.entries[Role.BODY_ENCODER]
        graph = resnet.build_backbone(builtin_registry.resolve_weights(entry))
        return OnnxModule(
            graph, entry.model.preprocessing, trainable_conv_count, return_activations=False
        ).to(DEVICE)

    def get_checkpoint_path(self, name: str) -> Path:
        """Return the path of checkpoint `name`, which includes a hash of `settings`."""
        settings_hash = hashlib.sha256(self.settings.encode()).hexdigest()[:8]
        return self.output_directory / f"{name}.{settings_hash}.pt"

    def delete_checkpoints(self) -> None:
        """Delete the checkpoints that were written with the current `settings`."""
        for path in self.output_directory.glob(self.get_checkpoint_path("*").name):
            path.unlink()
