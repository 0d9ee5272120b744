"""The classifier that tells a thermal chip from a visible one."""

import torch
from torch import Tensor, nn

from standoff_models.training.networks.compact import ConvBlock

_INNER_FACE = ..., slice(20, 50), slice(14, 42)


class SpectrumClassifier(nn.Module):
    """Returns the logit that a half-size chip is thermal. It is small, as every probe runs it."""

    def __init__(self) -> None:
        super().__init__()
        self.trunk = nn.Sequential(
            ConvBlock(1, 16, stride=2, kernel_size=4),
            ConvBlock(16, 32, stride=2),
            ConvBlock(32, 32),
            ConvBlock(32, 48, stride=2),
            ConvBlock(48, 48),
        )
        self.head = nn.Linear(48 * 6 * 6, 1)
        nn.init.normal_(self.head.weight, std=0.002)

    def classify_luma(self, luma: Tensor) -> Tensor:
        """Return the logits of gray chips, which are standardized on the inner face."""
        mean = luma[_INNER_FACE].mean(dim=(2, 3), keepdim=True)
        contrast = (luma[_INNER_FACE] - mean).abs().mean(dim=(2, 3), keepdim=True) + 1
        face = 3 * torch.tanh((luma[:, :, 8:56, 4:52] - mean) / (3 * contrast))
        features = self.trunk(face.contiguous(memory_format=torch.channels_last))
        logits: Tensor = self.head(features.flatten(1) / 4)
        return logits

    def forward(self, images: Tensor) -> Tensor:
        weights = images.new_tensor([0.299, 0.587, 0.114]).view(3, 1, 1)
        return self.classify_luma((images * weights).sum(dim=1, keepdim=True))
