"""Labeled training photos, as pristine chips and as randomly degraded chips."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np

from standoff_models.arrays import Floats, Pixels
from standoff_models.detection.people import resize_body_chip
from standoff_models.errors import InputError
from standoff_models.packs.manifest import Preprocessing
from standoff_models.runtime.sessions import Network
from standoff_models.simulation.canvas import Portrait
from standoff_models.training.data.degradation import degrade_canvas
from standoff_models.training.data.pairs import align_pristine_chip, make_degraded_pair
from standoff_models.training.data.portraits import read_photo, read_portrait

MIN_SUBJECT_COUNT = 2


class TrainingPhoto(Protocol):
    def get_pristine_chip(self) -> Pixels: ...

    def sample_augmented_chip(self, rng: np.random.Generator) -> Pixels:
        """Sample a pristine or a turbulent chip, so that both train the same class center."""


@dataclass(frozen=True)
class FacePhoto:
    portrait: Portrait
    detector: Network

    @classmethod
    def from_file(cls, path: Path, detector: Network) -> FacePhoto | None:
        """Read and align the face in `path`. Return None if no face is detected."""
        portrait = read_portrait(path, detector)
        return cls(portrait, detector) if portrait else None

    def get_pristine_chip(self) -> Pixels:
        return align_pristine_chip(self.portrait)

    def sample_augmented_chip(self, rng: np.random.Generator) -> Pixels:
        portrait = self.portrait.flip_horizontal() if rng.random() < 0.5 else self.portrait
        if rng.random() < 0.3:
            return align_pristine_chip(portrait)
        return make_degraded_pair(rng, portrait, self.detector).degraded


@dataclass(frozen=True)
class BodyPhoto:
    chip: Pixels
    preprocessing: Preprocessing

    @classmethod
    def from_file(cls, path: Path, preprocessing: Preprocessing) -> BodyPhoto:
        return cls(resize_body_chip(read_photo(path), preprocessing), preprocessing)

    def get_pristine_chip(self) -> Pixels:
        return self.chip

    def sample_augmented_chip(self, rng: np.random.Generator) -> Pixels:
        height, width = self.chip.shape[:2]
        matrix: Floats = cv2.getRotationMatrix2D(
            (width / 2, height / 2), 0, rng.uniform(0.94, 1.06)
        )
        matrix[:, 2] += rng.normal(0, (width / 24, height / 48))
        chip = self.chip[:, :: rng.choice([1, -1])]
        chip = cv2.warpAffine(chip, matrix, (width, height), borderMode=cv2.BORDER_REPLICATE)
        chip = cv2.convertScaleAbs(chip, alpha=rng.uniform(0.87, 1.13))
        return (
            resize_body_chip(degrade_canvas(rng, chip).image, self.preprocessing)
            if rng.random() < 0.25
            else chip
        )


def split_subjects[T](subjects: Mapping[str, T]) -> tuple[dict[str, T], dict[str, T]]:
    """Split `subjects` deterministically into a training set and a held-out fifth."""
    if len(subjects) < 2 * MIN_SUBJECT_COUNT:
        raise InputError(
            f"training requires at least {2 * MIN_SUBJECT_COUNT} subjects, got {len(subjects)}"
        )
    names: Sequence[str] = np.random.default_rng(0).permutation(sorted(subjects)).tolist()
    held_out = set(names[: max(MIN_SUBJECT_COUNT, len(names) // 5)])
    return {name: samples for name, samples in subjects.items() if name not in held_out}, {
        name: subjects[name] for name in sorted(held_out)
    }
