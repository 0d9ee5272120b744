"""The Rutgers method: a GAN synthesizes a visible face, which the visible encoder embeds.

The generator is part of the probe encoder's graph, so the synthesized image is never output.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from standoff_models.modalities import Modality
from standoff_models.packs.roles import Role, Task
from standoff_models.training import export
from standoff_models.training.cross_spectral.adapter import normalize_illumination
from standoff_models.training.cross_spectral.pairs import CrossSpectralPairs
from standoff_models.training.job import TrainingJob
from standoff_models.training.networks.compact import ConvBlock, unpack_stokes_planes
from standoff_models.training.optim.loop import TrainingBudget, fit_model
from standoff_models.training.optim.muon import create_muon_optimizers
from standoff_models.training.tensors import DEVICE, chips_to_tensor

_BATCH_SIZE = 12
# A subset of each batch: the face encoder costs five times as much as the other networks.
_ENCODER_BATCH_SIZE = 2
_FEATURE_LOSS_DEPTHS = (0.45, 0.65, 0.8, 0.95)


class _DenseResidual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(ConvBlock(width + 12 * index, 12) for index in range(2))
        self.merge = ConvBlock(width + 24, width, kernel_size=1)

    def forward(self, x: Tensor) -> Tensor:
        features = x
        for layer in self.layers:
            features = torch.cat([features, layer(features)], dim=1)
        return x + self.merge(features)  # type: ignore[no-any-return]


class Generator(nn.Module):
    """An encoder stream for each Stokes image, fused as features, with a coarse guidance image."""

    def __init__(self) -> None:
        super().__init__()
        self.streams = nn.ModuleList(
            nn.Sequential(ConvBlock(1, 20, stride=4, kernel_size=8), _DenseResidual(20))
            for _ in range(3)
        )
        self.fuse = ConvBlock(60, 48, kernel_size=1)
        self.deep = nn.Sequential(
            ConvBlock(48, 48, stride=2), _DenseResidual(48), _DenseResidual(48)
        )
        self.guidance = nn.Conv2d(48, 1, 3, padding=1)
        self.decoder = nn.Sequential(
            ConvBlock(97, 40), ConvBlock(40, 40), nn.Conv2d(40, 16, 3, padding=1)
        )

    def generate_images(self, chips: Tensor) -> tuple[Tensor, Tensor]:
        """Return the synthesized grayscale faces and their low-resolution guidance images."""
        planes = zip(self.streams, unpack_stokes_planes(chips).split(1, dim=1), strict=True)
        fused = self.fuse(torch.cat([stream(plane) for stream, plane in planes], dim=1))
        deep = self.deep(fused)
        guide = self.guidance(deep)
        upsampled = functional.interpolate(torch.cat([deep, guide], dim=1), scale_factor=2)
        face = functional.pixel_shuffle(self.decoder(torch.cat([fused, upsampled], dim=1)), 4)
        return 135 + 24 * face, 135 + 24 * guide

    def forward(self, chips: Tensor) -> Tensor:
        return torch.cat([self.generate_images(chips)[0]] * 3, dim=1)


class Discriminator(nn.Module):
    """A patch discriminator at three scales."""

    def __init__(self) -> None:
        super().__init__()
        self.scales = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(1, 16, 4, 4),
                nn.LeakyReLU(0.2),
                nn.Conv2d(16, 32, 3, 2),
                nn.LeakyReLU(0.2),
                nn.Conv2d(32, 1, 3),
            )
            for _ in range(3)
        )

    def forward(self, images: Tensor, target: float) -> Tensor:
        """Return the least-squares GAN loss of `images` against the label `target`."""
        pyramid = (functional.avg_pool2d((images - 135) / 48, 2**index) for index in range(3))
        patch_scores = (network(level) for network, level in zip(self.scales, pyramid, strict=True))
        return torch.stack([(scores - target).square().mean() for scores in patch_scores]).mean()


def _compute_feature_loss(student: Sequence[Tensor], teacher: Sequence[Tensor]) -> Tensor:
    """Return the cosine distance between activations, averaged over `_FEATURE_LOSS_DEPTHS`."""
    depths = [int(fraction * (len(teacher) - 1)) for fraction in _FEATURE_LOSS_DEPTHS]
    cosines = [
        functional.cosine_similarity(
            student[index].float().flatten(1), teacher[index].float().flatten(1)
        )
        for index in depths
    ]
    return 1 - torch.stack(cosines).mean()


def train_synthesis(
    job: TrainingJob, pairs: CrossSpectralPairs, modality: Modality, budget: TrainingBudget
) -> None:
    """Train the generator adversarially, and add it to the pack as an adapter's front network."""
    role = Role.from_parts(modality, Task.ADAPTER)
    generator, discriminator = Generator().to(DEVICE), Discriminator().to(DEVICE)
    encoder = job.load_trainable(Role.FACE_ENCODER)

    def compute_loss(step: int) -> Tensor:
        rows, chips = pairs.sample_batch(step, _BATCH_SIZE)
        real = normalize_illumination(pairs.visible[rows])
        fake, guide = generator.generate_images(chips_to_tensor(chips))
        pixel_loss = functional.l1_loss(fake, real) + functional.l1_loss(
            guide, functional.avg_pool2d(real, 8)
        )
        with torch.no_grad():
            real_features = encoder(real[:_ENCODER_BATCH_SIZE].expand(-1, 3, -1, -1))
        fake_features = encoder(fake[:_ENCODER_BATCH_SIZE].expand(-1, 3, -1, -1))
        identity_loss = (
            1 - functional.cosine_similarity(fake_features[-1], real_features[-1]).mean()
        )
        adversarial_loss = discriminator.requires_grad_(False)(fake, 1)
        discriminator_loss = discriminator.requires_grad_(True)(real, 1) + discriminator(
            fake.detach(), 0
        )
        loss: Tensor = (
            pixel_loss / 10
            + _compute_feature_loss(fake_features, real_features)
            + identity_loss / 4
            + adversarial_loss / 20
            + discriminator_loss
        )
        return loss

    optimizers = [
        *create_muon_optimizers(generator, 3e-3),
        torch.optim.Adam(discriminator.parameters(), 1e-3),
    ]
    fit_model(
        nn.ModuleList([generator, discriminator]),
        optimizers,
        compute_loss,
        budget,
        job.get_checkpoint_path(role),
    )
    export.add_adapter(job, role, {}, generator, pairs.infrared[:4])
