"""Training of the quality predictor, on the template similarity that survives degradation."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from standoff_models.arrays import Pixels, l2_normalize
from standoff_models.detection.alignment import CHIP_SIZE, align_chip
from standoff_models.encoding.tilt import compute_tilt_rms
from standoff_models.imaging.images import encode_jpeg, read_image
from standoff_models.packs.roles import Role
from standoff_models.simulation import turbulence
from standoff_models.simulation.canvas import CANVAS_SIZE, Portrait
from standoff_models.training import export
from standoff_models.training.data.pairs import align_pristine_chip, make_degraded_pair
from standoff_models.training.data.stream import PairStream, generate_samples
from standoff_models.training.job import TrainingJob
from standoff_models.training.networks.compact import QualityPredictor
from standoff_models.training.optim.loop import TrainingBudget, fit_model
from standoff_models.training.optim.muon import create_muon_optimizers
from standoff_models.training.tensors import DEVICE, chips_to_tensor

_EXAMPLES_PER_PORTRAIT = 4


def _simulate_typical_chip(rng: np.random.Generator, portrait: Portrait) -> Pixels:
    """Return a chip with the mild downscaling, blur and compression of a typical camera."""
    downscaled = turbulence.rescale_image(portrait.canvas, rng.uniform(0.5, 1))
    downscaled = cv2.GaussianBlur(downscaled, (0, 0), rng.uniform(0.2, 0.8))
    image = read_image(encode_jpeg(downscaled, int(rng.integers(60, 98))))
    return align_chip(image, (portrait.landmarks + 0.5) * len(image) / CANVAS_SIZE - 0.5)


def _simulate_unusable_chip(rng: np.random.Generator, portrait: Portrait) -> Pixels:
    """Return a chip of very low resolution, or a crop of the canvas that contains no face."""
    if rng.random() < 0.3:
        return align_chip(portrait.canvas, portrait.landmarks / 2 + rng.choice([0, 96], 2))
    downscaled = turbulence.rescale_image(align_pristine_chip(portrait), rng.uniform(0.04, 0.22))
    return cv2.resize(
        turbulence.add_sensor_noise(downscaled, rng.uniform(0, 10), rng), (CHIP_SIZE, CHIP_SIZE)
    )


def train_quality(job: TrainingJob, directories: Sequence[Path], budget: TrainingBudget) -> None:
    """Train the face quality predictor, and add it to the pack."""
    stream = PairStream.from_directories(job, directories, budget.scale_limits(0.5))
    encoder = job.load_network(Role.FACE_ENCODER)
    pristine_templates = l2_normalize(
        encoder(np.array([align_pristine_chip(portrait) for portrait in stream.portraits]))[0]
    )

    def make_example(rng: np.random.Generator) -> tuple[Pixels, tuple[float, float]]:
        index, selector, rms_tilt = rng.integers(len(pristine_templates)), rng.random(), 0.0
        if selector < 0.35:
            chip = (_simulate_typical_chip if selector < 0.25 else _simulate_unusable_chip)(
                rng, stream.portraits[index]
            )
        else:
            pair = make_degraded_pair(rng, stream.portraits[index], stream.detector)
            chip, rms_tilt = pair.degraded, compute_tilt_rms(pair.field)
        return chip, (
            float(l2_normalize(encoder(chip[None])[0][0]) @ pristine_templates[index]),
            rms_tilt,
        )

    examples = generate_samples(make_example, 0, _EXAMPLES_PER_PORTRAIT * len(pristine_templates))
    chips = np.array([chip for chip, _ in examples])
    labels = torch.tensor([label for _, label in examples], device=DEVICE)
    torch.manual_seed(0)
    predictor = QualityPredictor().to(DEVICE)

    def compute_loss(step: int) -> Tensor:
        rng = np.random.default_rng(step)
        rows = rng.integers(len(chips), size=64)
        batch = chips_to_tensor(np.roll(chips[rows], rng.integers(-2, 3, 2), (1, 2)))
        errors: Tensor = predictor(batch.flip(3) if step % 2 else batch) - labels[rows]
        return (errors**2 * errors.new_tensor([20, 0.5])).mean()

    fit_model(
        predictor,
        create_muon_optimizers(predictor, 3e-3),
        compute_loss,
        budget,
        job.get_checkpoint_path(Role.FACE_QUALITY),
    )
    export.add_network(job.output_directory, Role.FACE_QUALITY, predictor, chips)
