"""`standoff train thermal`: train one of five methods, and evaluate it by the ICME protocol."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from standoff_models.encoding import encoders
from standoff_models.errors import InputError
from standoff_models.evaluation.datasets import is_paired_dataset, read_paired_subjects
from standoff_models.evaluation.metrics import RocCurve
from standoff_models.imaging.directories import list_photos_by_subject
from standoff_models.modalities import Modality
from standoff_models.packs.roles import Role
from standoff_models.pipeline import Pipeline
from standoff_models.runtime.sessions import Runtime
from standoff_models.simulation.canvas import Portrait
from standoff_models.training.cross_spectral import adapter, coupled, subspace, synthesis
from standoff_models.training.cross_spectral.pairs import (
    CrossSpectralPairs,
    load_real_pairs,
    simulate_test_pairs,
    synthesize_training_pairs,
)
from standoff_models.training.data.identity import split_subjects
from standoff_models.training.data.portraits import read_portrait
from standoff_models.training.job import TrainingJob
from standoff_models.training.optim.loop import TrainingBudget

METHODS = {
    "adapter": adapter.train_probe_adapter,
    "synthesis": synthesis.train_synthesis,
    "coupled": coupled.train_towers,
    "subspace": subspace.train_subspace,
    "baseline": coupled.train_baseline,
}
_MATED_PAIR_COUNT, _NON_MATED_PAIR_COUNT = 500, 1000
_MAX_FACE_COUNT = 5000


@dataclass(frozen=True)
class ChallengeResult:
    """Verification accuracy and encoding latency under the ICME challenge protocol."""

    roc: RocCurve
    probe_milliseconds: float  # mean encoding time

    def __str__(self) -> str:
        tpr_at_1, tpr_at_3 = (self.roc.compute_tar(fpr) for fpr in (0.01, 0.03))
        return (
            f"EER {self.roc.eer:.1%}, AUC {self.roc.auc:.1%}, TPR {tpr_at_1:.1%} at 1% FPR and "
            f"{tpr_at_3:.1%} at 3%, {self.probe_milliseconds:.1f} ms a probe"
        )


def evaluate_challenge(
    pipeline: Pipeline, pairs: CrossSpectralPairs, modality: Modality, adapted: bool = True
) -> ChallengeResult:
    """Score up to 500 mated and 1,000 non-mated `pairs`.

    If `adapted` is false, the visible face encoder encodes both spectra.
    """
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(pairs.labels))[:_MATED_PAIR_COUNT]
    roles = pipeline.registry.get_probe_role(modality), pipeline.registry.get_gallery_role(modality)
    probe_role, gallery_role = roles if adapted else (Role.FACE_ENCODER, Role.FACE_ENCODER)
    encoders.encode_chips(pipeline.networks, probe_role, pairs.infrared[:1])
    start_time = time.perf_counter()
    probes = encoders.encode_chips(pipeline.networks, probe_role, pairs.infrared[rows])
    probe_milliseconds = (time.perf_counter() - start_time) * 1000 / len(rows)
    cosines = probes @ encoders.encode_chips(pipeline.networks, gallery_role, pairs.visible[rows]).T
    non_mated_scores = cosines[pairs.labels[rows, None] != pairs.labels[rows]]
    return ChallengeResult(
        RocCurve.from_scores(
            cosines.diagonal(), rng.permutation(non_mated_scores)[:_NON_MATED_PAIR_COUNT]
        ),
        probe_milliseconds,
    )


def simulate_datasets(
    job: TrainingJob,
    directories: Sequence[Path],
    modality: Modality,
    budget: TrainingBudget,
    held_out_directory: Path | None,
) -> tuple[CrossSpectralPairs, CrossSpectralPairs]:
    """Return simulated training and validation pairs from the visible photos in `directories`."""
    detector = job.load_network(Role.FACE_DETECTOR)

    def read_subjects(sources: Sequence[Path]) -> dict[str, list[Portrait]]:
        subjects = {
            f"{directory.name}/{name}": [
                *filter(None, (read_portrait(path, detector) for path in paths[:4]))
            ]
            for directory in sources
            for name, paths in list_photos_by_subject(directory).items()
        }
        return {name: portraits for name, portraits in subjects.items() if portraits}

    training, validation = (
        (read_subjects(directories), read_subjects([held_out_directory]))
        if held_out_directory
        else split_subjects(read_subjects(directories))
    )
    face_count = max(16, int(min(budget.steps * 4, budget.seconds * 12, _MAX_FACE_COUNT)))
    portraits = [
        portrait for subject_portraits in training.values() for portrait in subject_portraits
    ]
    return (
        synthesize_training_pairs(portraits, detector, modality, face_count),
        simulate_test_pairs(
            list(validation.values()), modality, min(_MATED_PAIR_COUNT, 4 * face_count)
        ),
    )


def train_cross_spectral(
    job: TrainingJob,
    directories: Sequence[Path],
    modality: Modality,
    method: str,
    budget: TrainingBudget,
    simulate: bool,
    held_out_directory: Path | None,
) -> None:
    """Train `method`, add it to the pack, and print validation metrics before and after."""
    torch.manual_seed(0)
    base_pipeline = Pipeline(job.registry, Runtime.from_device())
    if simulate:
        training, validation = simulate_datasets(
            job, directories, modality, budget, held_out_directory
        )
    elif not all(map(is_paired_dataset, directories)):
        raise InputError(
            "FOLDER must hold paired visible and infrared images unless --simulate is passed, "
            f"got {', '.join(map(str, directories))}"
        )
    else:
        subjects = {
            name: subject
            for directory in directories
            for name, subject in read_paired_subjects(directory, modality).items()
        }
        split = (
            (subjects, read_paired_subjects(held_out_directory, modality))
            if held_out_directory
            else split_subjects(subjects)
        )
        training, validation = (
            load_real_pairs(base_pipeline, subset, modality) for subset in split
        )
    METHODS[method](job, training, modality, budget)

    baseline_result = evaluate_challenge(base_pipeline, validation, modality)
    trained_result = evaluate_challenge(
        Pipeline(job.load_output_registry(), base_pipeline.runtime), validation, modality
    )
    print(
        f"{len(set(validation.labels))} held-out people, "
        f"{'simulated' if simulate else 'real'} {modality}:"
    )
    print(f"before: {baseline_result}\nafter:  {trained_result}")
    if trained_result.roc.auc < baseline_result.roc.auc:
        print("The new pack is WORSE than the model it would replace. Do not serve it.")
    print("Until `standoff calibrate` fits it, only a gallery's own scores can decide a match.")
