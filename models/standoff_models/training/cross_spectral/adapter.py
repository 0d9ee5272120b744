"""The default method: a probe-side adapter into the frozen gallery space."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from standoff_models.arrays import Pixels, l2_normalize
from standoff_models.modalities import Modality
from standoff_models.packs.roles import Role, Task
from standoff_models.training import export
from standoff_models.training.cross_spectral.pairs import CrossSpectralPairs
from standoff_models.training.job import TrainingJob
from standoff_models.training.networks.compact import SpectrumBridge
from standoff_models.training.optim.loop import TrainingBudget, fit_model
from standoff_models.training.optim.muon import create_muon_optimizers
from standoff_models.training.tensors import DEVICE, autocast_bfloat16, chips_to_tensor

_TEMPERATURE = 0.07
_TRAINABLE_CONV_COUNT = 13
_PRETRAINING_FRACTION = 0.4


def normalize_illumination(visible: Pixels | Tensor) -> Tensor:
    """Convert `visible` chips to grayscale, removing low-frequency lighting and skin tone.

    Neither can be recovered from an infrared image.
    """
    gray = torch.log(chips_to_tensor(visible).mean(dim=1, keepdim=True) + 16)
    low_pass = functional.interpolate(
        functional.avg_pool2d(gray, 16), gray.shape[2:], mode="bicubic"
    )
    detail = gray - low_pass
    return 135 + 70 * torch.tanh(detail / (3 * detail.std(dim=(2, 3), keepdim=True) + 0.02) * 1.6)


def encode_gallery_templates(job: TrainingJob, pairs: CrossSpectralPairs) -> Tensor:
    """Encode the visible chips with the frozen encoder, once per run of identical chips."""
    is_new_chip = np.append(True, (pairs.visible[1:] != pairs.visible[:-1]).any(axis=(1, 2, 3)))
    templates = l2_normalize(job.load_network(Role.FACE_ENCODER)(pairs.visible[is_new_chip])[0])
    return torch.from_numpy(templates[is_new_chip.cumsum() - 1]).to(DEVICE)


def train_probe_adapter(
    job: TrainingJob, pairs: CrossSpectralPairs, modality: Modality, budget: TrainingBudget
) -> None:
    """Pretrain the spectrum bridge with a pixel loss, then train it jointly with the encoder."""
    role = Role.from_parts(modality, Task.ADAPTER)
    bridge = SpectrumBridge().to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
    student = job.load_trainable(Role.FACE_ENCODER, _TRAINABLE_CONV_COUNT)
    gallery = encode_gallery_templates(job, pairs)
    labels = torch.from_numpy(pairs.labels).to(DEVICE)

    def run_bridge(step: int, batch_size: int) -> tuple[Tensor, Tensor, Tensor]:
        rows, chips = pairs.sample_batch(step, batch_size)
        with autocast_bfloat16():
            images = bridge(chips_to_tensor(chips))
        error = functional.l1_loss(images[:, :1], normalize_illumination(pairs.visible[rows])) / 10
        return torch.from_numpy(rows).to(DEVICE), images, error

    def compute_identity_loss(step: int) -> Tensor:
        bridge.eval()
        rows, images, pixel_error = run_bridge(10**6 + step, 8)
        with autocast_bfloat16():
            probes = functional.normalize(student(images)[-1].float())
        cosines = probes @ gallery.T
        batch_cosines, batch_indices = cosines[:, rows], torch.arange(len(rows), device=DEVICE)
        # The gallery is frozen, so every non-mated template can serve as a negative.
        negatives = cosines.masked_fill(labels[rows, None] == labels, -1)
        logits = torch.cat([batch_cosines.diagonal()[:, None], negatives], dim=1) / _TEMPERATURE
        info_nce = functional.cross_entropy(logits, torch.zeros_like(batch_indices))
        info_nce += functional.cross_entropy(batch_cosines.T / _TEMPERATURE, batch_indices)
        return info_nce / 8 + (1 - batch_cosines.diagonal().mean()) + pixel_error / 4

    pretraining_budget, joint_budget = (
        budget.scale_limits(_PRETRAINING_FRACTION),
        budget.scale_limits(1 - _PRETRAINING_FRACTION),
    )
    pretraining_checkpoint = job.get_checkpoint_path(f"{role}-front")
    fit_model(
        bridge,
        create_muon_optimizers(bridge, 3e-3),
        lambda step: run_bridge(step, 16)[2],
        pretraining_budget,
        pretraining_checkpoint,
    )
    optimizers = [
        *create_muon_optimizers(bridge, 1e-3),
        torch.optim.Adam(student.parameters(), 1.5e-3),
    ]
    fit_model(
        nn.ModuleList([bridge, student]),
        optimizers,
        compute_identity_loss,
        joint_budget,
        job.get_checkpoint_path(role),
    )
    examples = pairs.infrared[:: max(1, len(pairs.infrared) // 64)]
    export.add_adapter(job, role, student.export_deltas(), bridge, examples)
    export.add_int8_ranges(job.output_directory, role, examples, job.load_output_registry())
