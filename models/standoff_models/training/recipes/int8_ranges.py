"""Measurement of int8 activation ranges for any model that can run in int8."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from standoff_models.arrays import Pixels
from standoff_models.detection.alignment import resize_chip
from standoff_models.detection.people import resize_body_chip
from standoff_models.errors import InputError
from standoff_models.modalities import Modality
from standoff_models.packs.manifest import MANIFEST_FILENAME, Preprocessing
from standoff_models.packs.registry import ModelRegistry
from standoff_models.packs.roles import Role, Task
from standoff_models.training import export
from standoff_models.training.data.pairs import align_pristine_chip
from standoff_models.training.data.portraits import read_portraits
from standoff_models.training.data.stream import PairStream
from standoff_models.training.job import TrainingJob
from standoff_models.training.recipes.infrared_adapter import simulate_adapter_input

PUBLISHED_ROLES = (Role.FACE_ENCODER, Role.BODY_ENCODER, Role.BODY_DETECTOR)
QUANTIZABLE_ROLES = (
    *PUBLISHED_ROLES,
    *(role for role in Role if role.task in (Task.ADAPTER, Task.TILT)),
)
_PORTRAIT_COUNT = 128
_SCENE_COUNT = 8
_PHOTOS_PER_SCENE = 40


def compose_scenes(photos: Sequence[Pixels], size: Preprocessing) -> Pixels:
    """Return scenes of `size`, each a seeded collage of `photos` from large to small."""
    rng = np.random.default_rng(0)
    scenes = np.empty((_SCENE_COUNT, size.height, size.width, 3), np.uint8)
    for scene in scenes:
        scene[:] = cv2.resize(photos[int(rng.integers(len(photos)))], (size.width, size.height))
        for side in np.geomspace(0.8, 0.05, _PHOTOS_PER_SCENE) * min(size.height, size.width):
            photo = cv2.resize(photos[int(rng.integers(len(photos)))], (int(side), int(side)))
            top, left = rng.integers(np.subtract(scene.shape[:2], len(photo)))
            scene[top : top + len(photo), left : left + len(photo)] = photo
    return scenes


def _simulate_inputs(registry: ModelRegistry, role: Role, stream: PairStream) -> list[Pixels]:
    """Return images like those that the model of `role` gets in serving."""
    canvases = [portrait.canvas for portrait in stream.portraits]
    preprocessing = registry.get_preprocessing(role)
    if role is Role.BODY_DETECTOR:
        return [*compose_scenes(canvases, preprocessing)]
    if role.modality is Modality.BODY:
        return [resize_body_chip(canvas, preprocessing) for canvas in canvases]
    if role.modality is not Modality.FACE:
        rng = np.random.default_rng(0)
        return [simulate_adapter_input(rng, face, role.modality) for face in stream.portraits]
    if role is Role.FACE_ENCODER:
        chips = [*map(align_pristine_chip, stream.portraits)]
        chips += [pair.degraded for pair in stream.sample_batch(0, len(canvases) // 4)[1]]
    else:
        chips = [pair.degraded for pair in stream.sample_batch(0, len(canvases))[1]]
    return [resize_chip(chip, preprocessing) for chip in chips]


def measure_int8_ranges(
    job: TrainingJob, directories: Sequence[Path], roles: Sequence[Role]
) -> None:
    """Measure the activation ranges of `roles` on synthesized faces, and add them to the pack.

    A model that the output pack already holds takes precedence over the loaded ones.
    """
    is_existing_pack = (job.output_directory / MANIFEST_FILENAME).exists()
    registry = job.load_output_registry() if is_existing_pack else job.registry
    if missing_roles := [role for role in roles if role not in registry.entries]:
        raise InputError(f"--roles must name loaded models, got {', '.join(missing_roles)}")
    detector = job.load_network(Role.FACE_DETECTOR)
    stream = PairStream(read_portraits(directories, detector), detector, _PORTRAIT_COUNT)
    for role in roles:
        images = np.array(_simulate_inputs(registry, role, stream))
        export.add_int8_ranges(job.output_directory, role, images, registry)
