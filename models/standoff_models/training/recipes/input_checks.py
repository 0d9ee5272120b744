"""Training of the classifiers that reject a chip of the wrong spectrum, or a distorted one."""

import math
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from standoff_models.arrays import Floats, Pixels, l2_normalize
from standoff_models.detection.exposure import apply_gain, compute_face_gain
from standoff_models.encoding.input_checks import append_norms
from standoff_models.errors import InputError
from standoff_models.evaluation.trials import map_parallel
from standoff_models.imaging.directories import list_photos
from standoff_models.packs.manifest import ModelSpec, add_to_pack
from standoff_models.packs.roles import Role
from standoff_models.runtime.sessions import Network
from standoff_models.simulation.canvas import Portrait
from standoff_models.training import export
from standoff_models.training.data.distortions import distort_canvases
from standoff_models.training.data.pairs import align_pristine_chip
from standoff_models.training.data.portraits import read_portrait
from standoff_models.training.data.spectra import simulate_spectrum_chip
from standoff_models.training.data.stream import generate_samples
from standoff_models.training.job import TrainingJob
from standoff_models.training.networks.classifiers import SpectrumClassifier
from standoff_models.training.optim.loop import TrainingBudget, fit_model
from standoff_models.training.optim.muon import create_muon_optimizers
from standoff_models.training.tensors import DEVICE, chips_to_tensor, tensor_to_chips

_BATCH_SIZE = 64
_MAX_PHOTO_COUNT = 5000
_SPECTRUM_CHIPS_PER_PORTRAIT = 2
_PORTRAITS_PER_DISTORTED_BATCH = 40
_THERMAL_HEAD_STRIDE = 12  # One portrait in this many is simulated in each spectrum.
_HEAD_WIDTH, _HEAD_STEPS, _HEAD_BATCH_SIZE = 128, 800, 128
_HEAD_INPUT_NOISE = 0.7  # standard deviations; it keeps the head from memorizing identities
_VALIDATION_STRIDE = 4  # One portrait in this many is held out, to set the distortion threshold.
_FALSE_REJECTION_RATE = 0.005  # of the held-out, undistorted portraits


def _halve_image(image: Pixels) -> Pixels:
    return cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


def _read_portraits(job: TrainingJob, directories: Sequence[Path]) -> list[Portrait]:
    """Read an even sample of the faces in `directories`, of any pose and quality."""
    detector = job.load_network(Role.FACE_DETECTOR)
    paths = [path for directory in directories for path in list_photos(directory)]
    paths = paths[:: max(1, math.ceil(len(paths) / _MAX_PHOTO_COUNT))]
    faces = map_parallel(lambda path: read_portrait(path, detector), paths, "Reading")
    portraits = [*filter(None, faces)]
    if len(portraits) < 2:
        raise InputError(f"training requires at least 2 portrait photos, got {len(portraits)}")
    return portraits


def _train_spectrum(
    job: TrainingJob, portraits: Sequence[Portrait], budget: TrainingBudget
) -> SpectrumClassifier:
    def make_example(rng: np.random.Generator) -> tuple[Pixels, bool]:
        portrait, is_thermal = portraits[int(rng.integers(len(portraits)))], rng.random() < 0.4
        return _halve_image(
            simulate_spectrum_chip(rng, portrait, is_thermal=is_thermal)
        ), is_thermal

    examples = generate_samples(make_example, 0, _SPECTRUM_CHIPS_PER_PORTRAIT * len(portraits))
    chips = torch.from_numpy(np.array([chip for chip, _ in examples])).to(DEVICE)
    labels = torch.tensor([float(label) for _, label in examples], device=DEVICE)

    torch.manual_seed(0)
    classifier = SpectrumClassifier().to(DEVICE)

    def compute_loss(step: int) -> Tensor:
        rows = torch.randint(len(chips), (_BATCH_SIZE,)).to(DEVICE)
        batch = chips[rows].roll(torch.randint(-2, 3, (2,)).tolist(), (1, 2))[:, None].float()
        logits = classifier.classify_luma(batch.flip(3) if step % 2 else batch)[:, 0]
        # Label smoothing bounds the logits, which serving compares with fixed thresholds.
        return functional.binary_cross_entropy_with_logits(logits, labels[rows] * 0.99 + 0.005)

    optimizers = create_muon_optimizers(classifier, 6e-3)
    fit_model(
        classifier, optimizers, compute_loss, budget, job.get_checkpoint_path(Role.FACE_SPECTRUM)
    )
    return classifier


def _embed_chips(encoder: Network, chips: Sequence[Pixels] | Pixels) -> Floats:
    """Return the embeddings of `chips`, with the exposure correction that serving applies."""
    return encoder(np.array([apply_gain(chip, compute_face_gain(chip)) for chip in chips]))[0]


def _embed_distortions(encoder: Network, portraits: Sequence[Portrait]) -> tuple[Floats, Floats]:
    """Return the embeddings of randomly distorted `portraits`, and their weights."""
    embeddings, weights = [], []
    for seed in range(math.ceil(len(portraits) / _PORTRAITS_PER_DISTORTED_BATCH)):
        torch.manual_seed(seed)
        rows = torch.randint(len(portraits), (_BATCH_SIZE,)).tolist()
        chips, weight = distort_canvases(chips_to_tensor([portraits[row].canvas for row in rows]))
        embeddings.append(_embed_chips(encoder, tensor_to_chips(chips)))
        weights.append(weight.cpu().numpy())
    return np.concatenate(embeddings), np.concatenate(weights)


def _fit_distortion_head(natural: Floats, distorted: Floats, weights: Floats) -> dict[str, Floats]:
    """Fit a two-layer classifier of embeddings, with a threshold from held-out `natural` ones."""
    negatives, positives = (torch.from_numpy(append_norms(rows)) for rows in (natural, distorted))
    mean, deviation = negatives.mean(dim=0), negatives.std(dim=0) + 1e-6
    negatives, positives = (negatives - mean) / deviation, (positives - mean) / deviation
    is_held_out = torch.arange(len(negatives)) % _VALIDATION_STRIDE == 0
    held_out, negatives = negatives[is_held_out], negatives[~is_held_out]
    torch.manual_seed(0)
    hidden, output = nn.Linear(len(mean), _HEAD_WIDTH), nn.Linear(_HEAD_WIDTH, 1)
    head = nn.Sequential(hidden, nn.ReLU(), output)
    optimizer = torch.optim.Adam(head.parameters(), 4e-3, weight_decay=1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, _HEAD_STEPS)
    labels = torch.arange(2.0).repeat_interleave(_HEAD_BATCH_SIZE)
    for _ in range(_HEAD_STEPS):
        negative_rows = torch.randint(len(negatives), (_HEAD_BATCH_SIZE,))
        positive_rows = torch.multinomial(torch.from_numpy(weights), _HEAD_BATCH_SIZE, True)
        batch = torch.cat([negatives[negative_rows], positives[positive_rows]])
        logits = head(batch + _HEAD_INPUT_NOISE * torch.randn_like(batch))[:, 0]
        optimizer.zero_grad()
        functional.binary_cross_entropy_with_logits(logits, labels).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        matrix = (hidden.weight / deviation).T
        tensors = {
            "hidden": matrix,
            "hidden_bias": hidden.bias - mean @ matrix,
            "distortion": output.weight[0],
            "distortion_bias": output.bias - head(held_out).quantile(1 - _FALSE_REJECTION_RATE),
        }
    return {name: tensor.detach().numpy() for name, tensor in tensors.items()}


def _embed_spectra(encoder: Network, portraits: Sequence[Portrait]) -> list[Floats]:
    """Return the embeddings of simulated thermal chips, and of simulated visible ones."""
    rng, embeddings = np.random.default_rng(0), []
    for is_thermal in (True, False):
        chips = [
            simulate_spectrum_chip(rng, portrait, is_thermal=is_thermal)
            for portrait in portraits[int(is_thermal) :: _THERMAL_HEAD_STRIDE]
        ]
        embeddings.append(encoder(np.array(chips)[..., None].repeat(3, axis=3))[0])
    return embeddings


def _fit_thermal_head(thermal: Floats, visible: Floats, natural: Floats) -> dict[str, Floats]:
    """Fit a shrunken linear discriminant between thermal templates and visible ones."""
    positives = l2_normalize(thermal)
    negatives = l2_normalize(np.vstack([visible, natural[: len(visible)]]))
    covariance = sum(np.cov(rows.T, bias=True) for rows in (positives, negatives)) / 2
    difference = positives.mean(axis=0) - negatives.mean(axis=0)
    shrinkage = np.eye(len(difference)) * np.trace(covariance) / len(difference)
    direction = np.linalg.solve(covariance + shrinkage, difference)
    direction *= direction @ difference / (direction @ covariance @ direction)
    bias = -direction @ (negatives.mean(axis=0) + difference / 2)
    return {"thermal": direction.astype(np.float32), "thermal_bias": np.array(bias, np.float32)}


def _add_embedding_checks(job: TrainingJob, heads: dict[str, Floats]) -> None:
    role = Role.FACE_EMBEDDING_CHECKS
    file = export.write_arrays(heads, job.output_directory / f"{role}.npz")
    space = job.registry.get_space(Role.FACE_ENCODER)
    model = ModelSpec(**file.model_dump(), role=role, licence=export.LICENSE, space=space)
    add_to_pack(job.output_directory, [model])


def train_input_checks(
    job: TrainingJob, directories: Sequence[Path], budget: TrainingBudget
) -> None:
    """Train the spectrum classifier within `budget`, fit the embedding heads, and add both."""
    portraits = _read_portraits(job, directories)
    chips = [align_pristine_chip(portrait) for portrait in portraits]
    classifier = _train_spectrum(job, portraits, budget)
    sample_chips = np.array([*map(_halve_image, chips[:4])])
    export.add_network(job.output_directory, Role.FACE_SPECTRUM, classifier, sample_chips)
    encoder = job.load_network(Role.FACE_ENCODER)
    natural = _embed_chips(encoder, chips)
    thermal, visible = _embed_spectra(encoder, portraits)
    heads = _fit_distortion_head(natural, *_embed_distortions(encoder, portraits))
    _add_embedding_checks(job, heads | _fit_thermal_head(thermal, visible, natural))
