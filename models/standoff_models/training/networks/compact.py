"""Compact networks for probe chips: tilt, restoration, spectrum conversion and quality."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from standoff_models.detection.alignment import CHIP_SIZE


class ConvBlock(nn.Module):
    """Convolution, batch norm and ReLU. The kernel is stored as a 2-D matrix for Muon."""

    def __init__(
        self, in_channels: int, out_channels: int, stride: int = 1, kernel_size: int = 3
    ) -> None:
        super().__init__()
        self.matrix = nn.Parameter(
            torch.randn(out_channels, kernel_size * kernel_size * in_channels)
            / kernel_size
            / in_channels**0.5
        )
        self.norm = nn.BatchNorm2d(out_channels)
        self.stride, self.kernel_size = stride, kernel_size
        self.residual = in_channels == out_channels and stride == 1

    def apply_convolution(self, x: Tensor) -> Tensor:
        kernel = self.matrix.view(len(self.matrix), self.kernel_size, self.kernel_size, -1).permute(
            0, 3, 1, 2
        )
        return functional.conv2d(
            x, kernel, None, self.stride, (self.kernel_size - self.stride + 1) // 2
        )

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(self.apply_convolution(x))
        return functional.relu(x + y if self.residual else y)


def _compute_gray_and_contrast(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return standardized grayscale images, and the contrast that each was divided by."""
    gray = images.mean(dim=1, keepdim=True)
    centered = gray - gray.mean(dim=(2, 3), keepdim=True)
    contrast = centered.abs().mean(dim=(2, 3), keepdim=True) + 2
    return centered / contrast, contrast


def standardize_grayscale(images: Tensor) -> Tensor:
    """Convert `images` to grayscale with zero mean and about unit mean absolute deviation."""
    return _compute_gray_and_contrast(images)[0]


class CompactEncoder(nn.Module):
    """A convolutional encoder that returns feature maps at strides 4, 8 and 16."""

    widths = (24, 64, 112)

    def __init__(self, height: int = CHIP_SIZE, width: int = CHIP_SIZE) -> None:
        super().__init__()
        fine, middle, coarse = self.widths
        self.stem = ConvBlock(1, fine, stride=2, kernel_size=6)
        # Tilt is a feature's offset from its canonical position, so add a position embedding.
        self.position = nn.Parameter(torch.zeros(1, middle, height // 8, width // 8))
        self.fine = ConvBlock(fine, fine)
        self.reduce = ConvBlock(fine, middle, stride=2)
        self.middle = nn.Sequential(ConvBlock(middle, middle), ConvBlock(middle, middle))
        self.coarse = nn.Sequential(
            ConvBlock(middle, coarse, stride=2), *(ConvBlock(coarse, coarse) for _ in range(4))
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        fine = self.fine(self.stem(functional.avg_pool2d(standardize_grayscale(images), 2)))
        middle = self.reduce(fine)
        middle = self.middle(middle + self.position.to(middle.dtype))
        return [fine, middle, self.coarse(middle)]


class TiltPredictor(nn.Module):
    """An encoder-decoder from a chip to its tilt field, in chip pixels at stride 4."""

    def __init__(self, encoder: nn.Module, widths: tuple[int, int, int]) -> None:
        super().__init__()
        self.encoder = encoder
        width = CompactEncoder.widths[1]
        self.lift = ConvBlock(widths[2], width, kernel_size=1)
        self.skip = (
            nn.Identity() if widths[1] == width else ConvBlock(widths[1], width, kernel_size=1)
        )
        self.decoder = nn.Sequential(ConvBlock(width, width), ConvBlock(width, width))
        self.head = nn.Conv2d(width, 8, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        _, middle, coarse = self.encoder(images)
        merged = functional.interpolate(self.lift(coarse), scale_factor=2) + self.skip(middle)
        return functional.pixel_shuffle(self.head(self.decoder(merged)), 2)


class Restorer(nn.Module):
    """Deblurs and denoises a chip by adding a predicted grayscale residual."""

    def __init__(self, channels: int = 1) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            ConvBlock(channels, 48, stride=4, kernel_size=10), ConvBlock(48, 48)
        )
        self.reduce = ConvBlock(48, 80, stride=2)
        self.position = nn.Parameter(torch.zeros(1, 80, CHIP_SIZE // 8, CHIP_SIZE // 8))
        self.coarse = nn.Sequential(
            *(ConvBlock(80, 80) for _ in range(4)), ConvBlock(80, 48, kernel_size=1)
        )
        self.decoder = nn.Sequential(ConvBlock(48, 48), ConvBlock(48, 48))
        self.head = nn.Conv2d(48, 16, 3, padding=1)
        nn.init.zeros_(self.head.weight)

    def predict_correction(self, standardized: Tensor) -> Tensor:
        fine = self.fine(standardized)
        coarse = self.coarse(self.reduce(fine) + self.position.to(fine.dtype))
        merged = self.decoder(fine + functional.interpolate(coarse, scale_factor=2))
        return functional.pixel_shuffle(self.head(merged), 4).float()

    def forward(self, images: Tensor) -> Tensor:
        gray, contrast = _compute_gray_and_contrast(images)
        return images + self.predict_correction(gray) * contrast * 0.3


def unpack_stokes_planes(chips: Tensor) -> Tensor:
    """Unpack infrared `chips` into S0, S1 and S2 planes of about unit scale."""
    red, green, blue = chips.split(1, dim=1)
    return torch.cat([(green - 128) / 48, (red - green) / 12, (blue - green) / 12], dim=1)


class SpectrumBridge(Restorer):
    """Converts a thermal or polarimetric chip to a grayscale input for a visible encoder."""

    def __init__(self) -> None:
        super().__init__(channels=3)

    def forward(self, images: Tensor) -> Tensor:
        gray = 64 + images[:, 1:2] / 2 + 24 * self.predict_correction(unpack_stokes_planes(images))
        return torch.cat([gray, gray, gray], dim=1)


class QualityPredictor(nn.Module):
    """Predicts a chip's cosine similarity to its undegraded original, and its RMS tilt in px."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            ConvBlock(1, 16, stride=2, kernel_size=4),
            ConvBlock(16, 16, stride=2),
            ConvBlock(16, 32, stride=2),
            ConvBlock(32, 48, stride=2),
            ConvBlock(48, 48),
            nn.Flatten(),
            nn.Linear(48 * 5 * 5, 2),
        )

    def forward(self, images: Tensor) -> Tensor:
        face = images[:, :, 28:108, 16:96]
        activations = torch.sigmoid(self.layers(standardize_grayscale(face)).float())
        return activations * activations.new_tensor([1.05, 5])
