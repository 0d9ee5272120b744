"""Training of a tilt predictor, by MSE to the field that warped a pristine image."""

from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from standoff_models.detection.people import resize_body_chip
from standoff_models.imaging.directories import list_photos
from standoff_models.packs.roles import Role
from standoff_models.runtime import resnet
from standoff_models.training import export
from standoff_models.training.data.degradation import degrade_canvas
from standoff_models.training.data.face_synthesis import FaceMixer
from standoff_models.training.data.pairs import DegradedPair, make_surveillance_pair
from standoff_models.training.data.portraits import read_photo, read_sharp_portraits
from standoff_models.training.data.stream import generate_samples
from standoff_models.training.job import TrainingJob
from standoff_models.training.networks.compact import CompactEncoder, TiltPredictor
from standoff_models.training.networks.warm_start import warm_start_network
from standoff_models.training.optim.loop import TrainingBudget, fit_model
from standoff_models.training.optim.muon import create_muon_optimizers
from standoff_models.training.recipes.tilt_losses import (
    compute_face_field_error,
    compute_squared_error,
)
from standoff_models.training.tensors import DEVICE, autocast_bfloat16, chips_to_tensor

_BATCH_SIZE = 32


def _build_predictor(job: TrainingJob, encoder_name: str, height: int, width: int) -> nn.Module:
    if encoder_name == "compact":
        return TiltPredictor(CompactEncoder(height, width), CompactEncoder.widths)
    return TiltPredictor(job.load_resnet(trainable_conv_count=99), resnet.STAGE_WIDTHS)


def _train_predictor(
    job: TrainingJob,
    role: Role,
    encoder_name: str,
    budget: TrainingBudget,
    sample_batch: Callable[[int], list[DegradedPair]],
    compute_error: Callable[[Tensor, Tensor], Tensor],
) -> None:
    """Train a tilt predictor on batches from `sample_batch`, and add it to the pack."""
    chips = np.array([pair.degraded for step in (0, 1) for pair in sample_batch(step)])
    torch.manual_seed(0)
    predictor = _build_predictor(job, encoder_name, *chips.shape[1:3])
    predictor.to(DEVICE, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if encoder_name == "compact" and job.warm_start:
        warm_start_network(predictor, job.registry, role, chips_to_tensor(chips))

    def compute_loss(step: int) -> Tensor:
        pairs = sample_batch(step)
        fields = torch.from_numpy(np.array([pair.field for pair in pairs])).to(DEVICE)
        with autocast_bfloat16():
            predicted: Tensor = predictor(chips_to_tensor([pair.degraded for pair in pairs]))
        return compute_error(predicted.float(), fields).mean()

    fit_model(
        predictor,
        create_muon_optimizers(predictor, 2e-3),
        compute_loss,
        budget,
        job.get_checkpoint_path(role),
    )
    export.add_network(job.output_directory, role, predictor, chips)
    export.add_int8_ranges(job.output_directory, role, chips, job.load_output_registry())


def train_face_tilt(
    job: TrainingJob, directories: Sequence[Path], encoder_name: str, budget: TrainingBudget
) -> None:
    """Train the face tilt predictor on simulated surveillance captures."""
    face_mixer, detector = (
        FaceMixer(read_sharp_portraits(job, directories)),
        job.load_network(Role.FACE_DETECTOR),
    )

    def sample_pair(rng: np.random.Generator) -> DegradedPair:
        return make_surveillance_pair(rng, face_mixer.sample_portrait(rng), face_mixer, detector)

    def sample_batch(step: int) -> list[DegradedPair]:
        return generate_samples(sample_pair, step, _BATCH_SIZE)

    _train_predictor(
        job, Role.FACE_TILT, encoder_name, budget, sample_batch, compute_face_field_error
    )


def train_body_tilt(
    job: TrainingJob, directories: Sequence[Path], encoder_name: str, budget: TrainingBudget
) -> None:
    """Train the body tilt predictor on degraded body crops."""
    preprocessing = job.registry.entries[Role.BODY_ENCODER].model.preprocessing
    paths = [path for directory in directories for path in list_photos(directory)]
    chips = [resize_body_chip(read_photo(path), preprocessing) for path in paths]

    def sample_pair(rng: np.random.Generator) -> DegradedPair:
        chip = chips[rng.integers(len(chips))]
        _, image, field = degrade_canvas(rng, chip)
        coarse_field = (
            cv2.resize(field, (preprocessing.width // 4, preprocessing.height // 4))
            * len(chip)
            / len(image)
        )
        return DegradedPair(resize_body_chip(image, preprocessing), chip, coarse_field)

    def sample_batch(step: int) -> list[DegradedPair]:
        return [sample_pair(np.random.default_rng([step, index])) for index in range(_BATCH_SIZE)]

    _train_predictor(job, Role.BODY_TILT, encoder_name, budget, sample_batch, compute_squared_error)
