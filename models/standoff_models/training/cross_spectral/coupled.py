"""Two coupled-network methods, each with its own template space.

WVU's has two VGG-16-like towers. The challenge baseline maps local features to a common embedding.
Templates are L2-normalized, so Euclidean distance and cosine give the same ranking.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from standoff_models.modalities import Modality
from standoff_models.packs.roles import Role, Task
from standoff_models.training import export
from standoff_models.training.cross_spectral.pairs import CrossSpectralPairs
from standoff_models.training.job import TrainingJob
from standoff_models.training.networks.compact import (
    ConvBlock,
    standardize_grayscale,
    unpack_stokes_planes,
)
from standoff_models.training.optim.loop import TrainingBudget, fit_model
from standoff_models.training.optim.muon import create_muon_optimizers
from standoff_models.training.tensors import DEVICE, chips_to_tensor

_MARGIN = 1.3
_VGG_STAGE_WIDTHS = ((8, 8), (16, 16), (32, 32, 32), (64, 64, 64), (96, 96, 96))
_ORIENTATION_COUNT = 6


class _InputPlanes(nn.Module):
    def __init__(self, infrared: bool) -> None:
        super().__init__()
        self.infrared = infrared

    def forward(self, chips: Tensor) -> Tensor:
        planes = unpack_stokes_planes(chips) if self.infrared else standardize_grayscale(chips)
        return functional.avg_pool2d(planes[:, :, 16:112, 8:104], 2)


class _LocalGradients(nn.Module):
    """Histograms of unsigned gradient orientation, on a grid of cells."""

    def forward(self, planes: Tensor) -> Tensor:
        gradient_x = planes[:, :, 1:-1, 2:] - planes[:, :, 1:-1, :-2]
        gradient_y = planes[:, :, 2:, 1:-1] - planes[:, :, :-2, 1:-1]
        angles = (math.pi * index / _ORIENTATION_COUNT for index in range(_ORIENTATION_COUNT))
        energy = torch.cat(
            [
                (gradient_x * math.cos(angle) + gradient_y * math.sin(angle)).abs()
                for angle in angles
            ],
            1,
        )
        cells = functional.avg_pool2d(energy, 3, 2)
        return (cells / (cells.mean(dim=(2, 3), keepdim=True) + 0.01) + 0.01).sqrt()


def _build_vgg_tower(infrared: bool) -> nn.Module:
    layers: list[nn.Module] = [_InputPlanes(infrared)]
    width = 3 if infrared else 1
    for stage, widths in enumerate(_VGG_STAGE_WIDTHS):
        layers += [nn.MaxPool2d(2)] if stage else []
        for out_channels in widths:
            layers.append(ConvBlock(width, out_channels))
            width = out_channels
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 64), nn.BatchNorm1d(64))
    return nn.Sequential(*layers, *head)


def _build_local_feature_encoder(infrared: bool) -> nn.Module:
    return nn.Sequential(
        _InputPlanes(infrared),
        _LocalGradients(),
        ConvBlock(_ORIENTATION_COUNT * (3 if infrared else 1), 48, stride=2, kernel_size=4),
        ConvBlock(48, 48, kernel_size=1),
        nn.Conv2d(48, 6, 1),
        nn.Flatten(),
        nn.BatchNorm1d(6 * 11 * 11, affine=False),
    )


def _compute_contrastive_loss(cosines: Tensor, mated_mask: Tensor) -> Tensor:
    squared_distances = (2 - 2 * cosines).clamp(min=1e-6)
    margin_violations = (_MARGIN - squared_distances[~mated_mask].sqrt()).relu().square()
    return squared_distances[mated_mask].mean() / 2 + 4 * margin_violations.mean() / 2


def _compute_cosine_loss(cosines: Tensor, mated_mask: Tensor) -> Tensor:
    return 1 - cosines[mated_mask].mean() + 8 * cosines[~mated_mask].square().mean()


def add_encoder_pair(
    job: TrainingJob,
    pairs: CrossSpectralPairs,
    modality: Modality,
    name: str,
    networks: list[nn.Module],
) -> None:
    """Add `networks`, an infrared and a visible encoder, to the pack as template space `name`."""
    infrared, visible = networks
    export.add_network(
        job.output_directory,
        Role.from_parts(modality, Task.GALLERY_ENCODER),
        visible,
        pairs.visible[:4],
        name,
    )
    export.add_network(
        job.output_directory,
        Role.from_parts(modality, Task.ENCODER),
        infrared,
        pairs.infrared[:4],
        name,
    )


def _make_trainer(
    name: str,
    build_network: Callable[[bool], nn.Module],
    loss_function: Callable[[Tensor, Tensor], Tensor],
) -> Callable[[TrainingJob, CrossSpectralPairs, Modality, TrainingBudget], None]:
    """Return a function that trains one network per spectrum with `loss_function`."""

    def train_coupled_networks(
        job: TrainingJob, pairs: CrossSpectralPairs, modality: Modality, budget: TrainingBudget
    ) -> None:
        networks = nn.ModuleList([build_network(True), build_network(False)]).to(DEVICE)

        def compute_loss(step: int) -> Tensor:
            rows, chips = pairs.sample_batch(step, 48)
            probes = functional.normalize(networks[0](chips_to_tensor(chips)))
            gallery = functional.normalize(networks[1](chips_to_tensor(pairs.visible[rows])))
            return loss_function(
                probes @ gallery.T, torch.eye(len(rows), dtype=torch.bool, device=DEVICE)
            )

        fit_model(
            networks,
            create_muon_optimizers(networks, 3e-3),
            compute_loss,
            budget,
            job.get_checkpoint_path(name),
        )
        add_encoder_pair(job, pairs, modality, name, list(networks))

    return train_coupled_networks


train_towers = _make_trainer("coupled", _build_vgg_tower, _compute_contrastive_loss)
train_baseline = _make_trainer("baseline", _build_local_feature_encoder, _compute_cosine_loss)
