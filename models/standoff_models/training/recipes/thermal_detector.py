"""Fine-tuning of the face detector on simulated thermal images.

Each scene is rendered in both visible and thermal. The detector's outputs on the visible image are
the targets for the thermal one, so no box labels are required. Black-hot scenes are negatives,
which lets serving infer a camera's polarity.
"""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from standoff_models import thermal
from standoff_models.arrays import Floats, Pixels, to_pixels
from standoff_models.packs.roles import Role
from standoff_models.simulation import emission
from standoff_models.simulation.canvas import CANVAS_SIZE, Portrait
from standoff_models.training import export
from standoff_models.training.data.stream import PairStream, generate_samples
from standoff_models.training.job import TrainingJob
from standoff_models.training.optim.loop import TrainingBudget, fit_model
from standoff_models.training.tensors import DEVICE, chips_to_tensor

_SCENE_SIZE = 128
ThermalSubject = tuple[Portrait, Floats, Floats]


def _render_background(rng: np.random.Generator) -> Floats:
    """Render a random background temperature map, in degrees Celsius."""
    scene = np.full((_SCENE_SIZE, _SCENE_SIZE), rng.uniform(14, 31), np.float32)
    if rng.random() < 0.6:
        for _ in range(rng.integers(25)):
            center = rng.integers(0, _SCENE_SIZE, 2)
            radii = rng.integers(1, rng.choice([12, 50]), 2)
            temperature = (rng.uniform(14, 36),)
            if rng.random() < 0.5:
                cv2.ellipse(
                    scene,
                    (center.tolist(), (2 * radii).tolist(), rng.uniform(0, 180)),
                    temperature,
                    -1,
                )
            else:
                cv2.rectangle(
                    scene, (center - radii).tolist(), (center + radii).tolist(), temperature, -1
                )
        cell_count = rng.integers(4, 64)
        texture = rng.normal(0, rng.uniform(0, 1.5), (cell_count, cell_count)).astype(np.float32)
        scene += cv2.resize(texture, scene.shape, interpolation=cv2.INTER_CUBIC)
    return scene


def _render_scene(
    rng: np.random.Generator, subjects: Sequence[ThermalSubject]
) -> tuple[Pixels, Pixels, bool]:
    """Return a visible image, the thermal detector input, and whether it has a white-hot face."""
    portrait, temperature, person_mask = subjects[int(rng.integers(len(subjects)))]
    scale = np.exp(rng.triangular(np.log(0.14), np.log(0.62), np.log(1.3)))
    size = round(CANVAS_SIZE * min(scale, 1))
    matrix: Floats = cv2.getRotationMatrix2D((size / 2, size / 2), rng.normal(0, 9), max(scale, 1))
    matrix[:, 2] += (_SCENE_SIZE - size) / 2 + rng.uniform(-1, 1, 2) * max(12, 64 - 50 * scale)

    def transform_layer(layer: Floats, border: int = cv2.BORDER_CONSTANT) -> Floats:
        downscaled = cv2.resize(layer, (size, size), interpolation=cv2.INTER_AREA)
        return cv2.warpAffine(downscaled, matrix, (_SCENE_SIZE, _SCENE_SIZE), borderMode=border)

    selector = rng.random()
    scene: Floats = _render_background(rng)
    if selector > 0.08:
        scene += transform_layer(person_mask) * (
            transform_layer(temperature, cv2.BORDER_REPLICATE) - scene
        )
    scene = cv2.GaussianBlur(scene, (0, 0), rng.uniform(0.3, 0.9))
    scene = scene + rng.normal(0, rng.uniform(0, 0.08), scene.shape).astype(np.float32)
    intensity = np.clip(thermal.stretch_contrast(scene) / 255, 0, 1) ** np.exp(rng.normal(0, 0.35))
    gray = to_pixels(255 * intensity * (1 if rng.random() < 0.7 else rng.uniform(0.35, 1)))
    if rng.random() < 0.3:  # Simulate the padding added to a tight crop.
        border_width = int(min(_SCENE_SIZE / 2 - 1, max(0, 64 - rng.uniform(50, 70) * scale)))
        x, y = (matrix @ (size / 2, size / 2, 1) - 64).astype(int)
        cropped = np.zeros_like(gray)
        window = np.s_[
            max(0, border_width + y) : _SCENE_SIZE - border_width + y,
            max(0, border_width + x) : _SCENE_SIZE - border_width + x,
        ]
        cropped[window] = gray[window]
        gray = cropped
    detector_input = thermal.enhance_detail(255 - gray if 0.08 < selector < 0.22 else gray)
    return transform_layer(portrait.canvas), detector_input, selector >= 0.22


def train_thermal_detector(
    job: TrainingJob, directories: Sequence[Path], budget: TrainingBudget
) -> None:
    """Distill the face detector into a thermal detector, and add its deltas to the pack."""
    stream = PairStream.from_directories(job, directories, budget)

    def make_subject(rng: np.random.Generator) -> ThermalSubject:
        portrait = stream.portraits[rng.integers(len(stream.portraits))]
        return portrait, *emission.simulate_temperature(portrait, rng, glasses=rng.random() < 0.25)

    subjects = generate_samples(make_subject, 0, len(stream.portraits))
    student = job.load_trainable(Role.FACE_DETECTOR, trainable_conv_count=99)

    def compute_loss(step: int) -> Tensor:
        photos, thermal_inputs, has_face = zip(
            *generate_samples(lambda rng: _render_scene(rng, subjects), step + 1, 16), strict=True
        )
        teacher_outputs = [
            torch.from_numpy(output).to(DEVICE) for output in stream.detector(np.array(photos))
        ]
        target_class, target_objectness, target_boxes, target_landmarks = _concatenate_strides(
            teacher_outputs
        )
        class_scores, objectness, boxes, landmarks = _concatenate_strides(
            student(chips_to_tensor(thermal_inputs))[-12:]
        )
        target_objectness = target_objectness * target_objectness.new_tensor(has_face).view(
            -1, 1, 1
        )
        weight = (target_class * target_objectness > 0.25) * target_objectness
        regression_loss = functional.smooth_l1_loss(
            torch.cat([boxes, landmarks], 2),
            torch.cat([target_boxes, target_landmarks], 2),
            reduction="none",
            beta=0.1,
        )
        positive_loss = weight * (
            regression_loss.sum(2, keepdim=True) / 2 + 4 * (class_scores - target_class) ** 2
        )
        objectness_loss = functional.binary_cross_entropy(
            objectness, target_objectness, reduction="sum"
        )
        return (objectness_loss + positive_loss.sum()) / (weight.sum() + 8)

    optimizer = torch.optim.Adam(student.parameters(), 4e-3)
    fit_model(
        student, [optimizer], compute_loss, budget, job.get_checkpoint_path(Role.THERMAL_DETECTOR)
    )
    export.add_adapter(job, Role.THERMAL_DETECTOR, student.export_deltas(), None, np.empty(0))


def _concatenate_strides(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Concatenate each of the detector's four outputs over its three strides."""
    return [torch.cat(list(outputs[index : index + 3]), dim=1) for index in (0, 3, 6, 9)]
