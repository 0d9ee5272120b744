"""Aligned infrared and visible chips of the same subjects, real or simulated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from standoff_models.arrays import Floats, Pixels
from standoff_models.detection.spectral import align_infrared_chip
from standoff_models.errors import InputError
from standoff_models.evaluation.datasets import ImageSample, SubjectSamples
from standoff_models.evaluation.trials import map_parallel, skip_if_no_face
from standoff_models.matching.galleries import Ids
from standoff_models.modalities import Modality
from standoff_models.packs.manifest import Preprocessing
from standoff_models.pipeline import Pipeline
from standoff_models.runtime.sessions import Network
from standoff_models.simulation import emission
from standoff_models.simulation.canvas import Portrait
from standoff_models.training.data.pairs import align_pristine_chip
from standoff_models.training.data.stream import PairStream, generate_samples

_MAX_PAIRS_PER_SUBJECT = 60
_VIEWS_PER_FACE = 2


@dataclass(frozen=True)
class CrossSpectralPairs:
    """Parallel arrays of infrared chips, visible chips and subject labels."""

    infrared: Pixels
    visible: Pixels
    labels: Ids

    @classmethod
    def from_rows(cls, rows: Sequence[tuple[Pixels, Pixels, int]]) -> CrossSpectralPairs:
        if (subject_count := len({label for _, _, label in rows})) < 2:
            raise InputError(
                "at least 2 subjects must have usable visible and infrared images, "
                f"got {subject_count}"
            )
        return cls(*(np.array(column) for column in zip(*rows, strict=True)))

    def sample_batch(self, step: int, batch_size: int) -> tuple[Ids, Pixels]:
        """Return row indices of distinct subjects, and their randomly jittered infrared chips."""
        rng = np.random.default_rng(step)
        rows = rng.permutation(len(self.labels))[: 20 * batch_size]
        rows = rows[np.sort(np.unique(self.labels[rows], return_index=True)[1])[:batch_size]]
        return rows, np.array([_jitter_alignment(rng, chip) for chip in self.infrared[rows]])


def _jitter_alignment(rng: np.random.Generator, chip: Pixels) -> Pixels:
    matrix: Floats = cv2.getRotationMatrix2D((56, 70), rng.normal(0, 1.2), rng.normal(1, 0.012))
    matrix[:, 2] += rng.normal(0, 0.6, 2)
    return cv2.warpAffine(chip, matrix, chip.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)


def simulate_infrared_chip(
    rng: np.random.Generator, portrait: Portrait, modality: Modality
) -> Pixels:
    """Render an aligned `modality` chip of `portrait`, with landmark noise."""
    render = (
        emission.render_thermal_image
        if modality is Modality.THERMAL
        else emission.render_stokes_image
    )
    landmarks = portrait.landmarks + rng.normal(0, 1, (5, 2))
    return align_infrared_chip(render(portrait, rng, rng.random() < 0.12), landmarks)


def synthesize_training_pairs(
    portraits: Sequence[Portrait], detector: Network, modality: Modality, face_count: int
) -> CrossSpectralPairs:
    """Return training pairs for `face_count` faces synthesized from `portraits`."""

    def render_views(portrait: Portrait, rng: np.random.Generator) -> list[tuple[Pixels, Pixels]]:
        visible = align_pristine_chip(portrait)
        return [
            (simulate_infrared_chip(rng, portrait, modality), visible)
            for _ in range(_VIEWS_PER_FACE)
        ]

    indexed_portraits = list(enumerate(PairStream(portraits, detector, face_count).portraits))
    views_by_subject = map_parallel(
        lambda row: render_views(row[1], np.random.default_rng(row[0])),
        indexed_portraits,
        "Simulating",
    )
    return CrossSpectralPairs.from_rows(
        [(*pair, label) for label, pairs in enumerate(views_by_subject) for pair in pairs]
    )


def simulate_test_pairs(
    subjects: Sequence[Sequence[Portrait]], modality: Modality, count: int
) -> CrossSpectralPairs:
    """Return `count` test pairs, using different source photos where a subject has two."""

    def sample_pair(rng: np.random.Generator) -> tuple[Pixels, Pixels, int]:
        label = int(rng.integers(len(subjects)))
        order = rng.permutation(len(subjects[label]))
        source, enrollment = subjects[label][order[0]], subjects[label][order[-1]]
        return simulate_infrared_chip(rng, source, modality), align_pristine_chip(enrollment), label

    return CrossSpectralPairs.from_rows(generate_samples(sample_pair, 1, count))


def load_real_pairs(
    pipeline: Pipeline, subjects: Mapping[str, SubjectSamples], modality: Modality
) -> CrossSpectralPairs:
    """Align each infrared image with the subject's visible image at the same index, cyclically."""

    def read_chip(sample: ImageSample, sample_modality: Modality) -> Pixels | None:
        locate = partial(pipeline.modalities[sample_modality].locate_primary, sample.load_image())
        detection = skip_if_no_face(locate, sample)
        return detection.extract_chip(Preprocessing()) if detection else None

    def read_pair(row: tuple[int, ImageSample, ImageSample]) -> tuple[Pixels, Pixels, int] | None:
        infrared, visible = read_chip(row[1], modality), read_chip(row[2], Modality.FACE)
        return None if infrared is None or visible is None else (infrared, visible, row[0])

    sample_pairs = [
        (label, probe, subject.gallery[index % len(subject.gallery)])
        for label, subject in enumerate(subjects.values())
        for index, probe in enumerate(subject.probes)
        if subject.gallery and index % -(-len(subject.probes) // _MAX_PAIRS_PER_SUBJECT) == 0
    ]
    return CrossSpectralPairs.from_rows(
        [*filter(None, map_parallel(read_pair, sample_pairs, "Aligning"))]
    )
