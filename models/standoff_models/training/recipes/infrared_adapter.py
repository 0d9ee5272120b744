"""Training of an infrared adapter from thousands of visible portraits, with no infrared data."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from standoff_models.arrays import Pixels
from standoff_models.modalities import Modality
from standoff_models.packs.roles import Role, Task
from standoff_models.simulation.canvas import Portrait
from standoff_models.training import export
from standoff_models.training.cross_spectral.adapter import normalize_illumination
from standoff_models.training.cross_spectral.pairs import simulate_infrared_chip
from standoff_models.training.data.face_synthesis import FaceMixer
from standoff_models.training.data.pairs import align_pristine_chip
from standoff_models.training.data.portraits import read_sharp_portraits
from standoff_models.training.data.thermal_camera import simulate_thermal_chip
from standoff_models.training.job import TrainingJob
from standoff_models.training.networks.compact import SpectrumBridge
from standoff_models.training.networks.warm_start import warm_start_adapter
from standoff_models.training.optim.loop import TrainingBudget, fit_model
from standoff_models.training.optim.muon import create_muon_optimizers
from standoff_models.training.recipes.distillation import (
    ALL_CONVOLUTIONS,
    FRONT_LEARNING_RATE,
    ReplayBuffer,
    create_student_optimizers,
)
from standoff_models.training.tensors import DEVICE, autocast_bfloat16, chips_to_tensor

_PIXEL_LOSS_WEIGHT = 0.02  # per gray level
_RANGE_EXAMPLE_COUNT = 128


def simulate_adapter_input(
    rng: np.random.Generator, portrait: Portrait, modality: Modality
) -> Pixels:
    """Return a `modality` chip of `portrait`. Thermal chips also get a random camera response."""
    if modality is Modality.THERMAL:
        return simulate_thermal_chip(rng, portrait)
    return simulate_infrared_chip(rng, portrait, modality)


def train_infrared_adapter(
    job: TrainingJob, directories: Sequence[Path], modality: Modality, budget: TrainingBudget
) -> None:
    """Train the adapter of `modality` on simulated chips, and add it to the pack."""
    torch.manual_seed(0)
    face_mixer = FaceMixer(read_sharp_portraits(job, directories))
    role = Role.from_parts(modality, Task.ADAPTER)

    def simulate_view(rng: np.random.Generator, portrait: Portrait) -> tuple[Pixels, Pixels]:
        return simulate_adapter_input(rng, portrait, modality), align_pristine_chip(portrait)

    sample_portrait = partial(face_mixer.sample_portrait, grayscale_probability=0)
    replay_buffer = ReplayBuffer(job, sample_portrait, simulate_view)
    bridge = SpectrumBridge().to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
    student = job.load_trainable(Role.FACE_ENCODER, ALL_CONVOLUTIONS)
    if job.warm_start:
        initial_images = replay_buffer.simulate_warm_start_images()
        warm_start_adapter(bridge, student, job.registry, role, initial_images)

    def compute_loss(step: int) -> Tensor:
        templates, *chips = replay_buffer.sample_batch(step)
        infrared, visible = (batch.flip(2) if step % 2 else batch for batch in chips)
        with autocast_bfloat16():
            images = bridge(chips_to_tensor(infrared))
            outputs = student(images)[-1]
        pixel_error = functional.l1_loss(images[:, :1], normalize_illumination(visible))
        return (
            replay_buffer.compute_identity_loss(outputs, templates)
            + _PIXEL_LOSS_WEIGHT * pixel_error
        )

    optimizers = [
        *create_muon_optimizers(bridge, FRONT_LEARNING_RATE),
        *create_student_optimizers(student),
    ]
    last_step = fit_model(
        nn.ModuleList([bridge, student]),
        optimizers,
        compute_loss,
        budget,
        job.get_checkpoint_path(role),
    )
    replay_buffer.advance_to(last_step)
    chips = replay_buffer.get_examples(_RANGE_EXAMPLE_COUNT)[1].cpu().numpy()
    export.add_adapter(job, role, student.export_deltas(), bridge, chips)
    export.add_int8_ranges(job.output_directory, role, chips, job.load_output_registry())
