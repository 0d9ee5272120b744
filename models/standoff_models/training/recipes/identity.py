"""Weakly supervised identity training (Nikhal & Riggan, 2023), from few labeled subjects."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sklearn.cluster import AgglomerativeClustering
from torch import Tensor, nn

from standoff_models.arrays import Floats, Pixels, l2_normalize
from standoff_models.errors import InputError
from standoff_models.evaluation.metrics import ScoreMatrix
from standoff_models.imaging.directories import list_photos, list_photos_by_subject
from standoff_models.modalities import Modality
from standoff_models.packs.roles import Role, Task
from standoff_models.training import export
from standoff_models.training.data.identity import (
    BodyPhoto,
    FacePhoto,
    TrainingPhoto,
    split_subjects,
)
from standoff_models.training.data.stream import generate_samples
from standoff_models.training.job import TrainingJob
from standoff_models.training.networks.identity import (
    BodyAttentionEncoder,
    FaceAttentionEncoder,
    MemoryBank,
)
from standoff_models.training.optim.loop import TrainingBudget, fit_model
from standoff_models.training.tensors import DEVICE, autocast_bfloat16, chips_to_tensor

PhotosBySubject = list[list[TrainingPhoto]]
AttentionEncoder = BodyAttentionEncoder | FaceAttentionEncoder
_BATCH_SIZE = 32
_PSEUDO_LABEL_ROUNDS = 4
_MAX_VALIDATION_PHOTOS = 12  # per held-out subject
_RANGE_EXAMPLE_COUNT = 64
_MAX_DESCRIPTORS = 3000
_MAX_UNLABELED_PHOTOS = 5000


@torch.no_grad()
def _run_batched(network: Callable[[Tensor], Tensor], chips: Sequence[Pixels]) -> Tensor:
    return torch.cat(
        [network(chips_to_tensor(chips[index : index + 16])) for index in range(0, len(chips), 16)]
    )


def _encode_chips(encoder: nn.Module, chips: Sequence[Pixels]) -> Floats:
    return l2_normalize(_run_batched(encoder.eval(), chips).cpu().numpy())


def _score_validation_set(
    encode_chips: Callable[[Sequence[Pixels]], Floats], subjects: PhotosBySubject
) -> ScoreMatrix:
    """Score each subject's other photos and augmented copies against a gallery of first photos."""
    rng = np.random.default_rng(0)
    probes = [
        (label, chip)
        for label, photos in enumerate(subjects)
        for photo in (photos[1:_MAX_VALIDATION_PHOTOS] or photos)
        for chip in ([photo.get_pristine_chip()] if photos[1:] else [])
        + [photo.sample_augmented_chip(rng)]
    ]
    gallery = encode_chips([photos[0].get_pristine_chip() for photos in subjects])
    return ScoreMatrix(
        encode_chips([chip for _, chip in probes]) @ gallery.T,
        np.array([label for label, _ in probes]),
    )


def _get_validation_metrics(scores: ScoreMatrix) -> tuple[float, float]:
    """Return (mAP, AUC), which are compared lexicographically to select a round."""
    return scores.mean_average_precision, scores.compute_roc().auc


def _extract_descriptors(
    encoder: BodyAttentionEncoder, subjects: PhotosBySubject, first_label: int = 0
) -> tuple[Tensor, Tensor]:
    """Return the descriptors and labels of pristine and augmented chips of `subjects`."""
    rng = np.random.default_rng(0)
    photos_per_subject = max(2, _MAX_DESCRIPTORS // 2 // len(subjects))
    rows = [
        (first_label + label, chip)
        for label, photos in enumerate(subjects)
        for photo in photos[:photos_per_subject]
        for chip in (photo.get_pristine_chip(), photo.sample_augmented_chip(rng))
    ]
    descriptors = _run_batched(encoder.eval().extract_descriptors, [chip for _, chip in rows])
    return descriptors, torch.tensor([label for label, _ in rows], device=DEVICE)


def _train_encoder(
    encoder: AttentionEncoder,
    subjects: PhotosBySubject,
    budget: TrainingBudget,
    checkpoint_path: Path,
) -> None:
    """Train `encoder` against a memory bank of class centers."""
    bank = MemoryBank(len(subjects), encoder.embedding_size).to(DEVICE)

    def sample_example(rng: np.random.Generator) -> tuple[int, Pixels]:
        label = int(rng.integers(len(subjects)))
        return label, subjects[label][rng.integers(len(subjects[label]))].sample_augmented_chip(rng)

    def compute_loss(step: int) -> Tensor:
        labels, chips = zip(*generate_samples(sample_example, step, _BATCH_SIZE), strict=True)
        with autocast_bfloat16():
            embeddings = encoder.embed_for_training(chips_to_tensor(chips))
        loss: Tensor = bank(embeddings, torch.tensor(labels, device=DEVICE))
        return loss

    head_parameters = [
        parameter
        for name, parameter in encoder.named_parameters()
        if not name.startswith("backbone")
    ]
    groups = [
        {"params": head_parameters, "lr": 1e-3},
        {"params": [*encoder.backbone.parameters()], "lr": 4e-3},
    ]
    fit_model(
        nn.ModuleList([encoder, bank]),
        [torch.optim.Adam(groups)],
        compute_loss,
        budget,
        checkpoint_path,
    )


def _assign_pseudo_labels(
    encoder: AttentionEncoder,
    subjects: PhotosBySubject,
    unlabeled_photos: list[TrainingPhoto],
    mated_fraction: float,
) -> PhotosBySubject:
    """Cluster `unlabeled_photos`, and merge the clusters into a copy of `subjects`.

    The similarity threshold is the score that `mated_fraction` of labeled mated pairs exceed.
    """
    labeled_templates = [
        _encode_chips(
            encoder, [photo.get_pristine_chip() for photo in photos[:_MAX_VALIDATION_PHOTOS]]
        )
        for photos in subjects
    ]
    mated_scores = np.concatenate(
        [(group @ group.T)[np.triu_indices(len(group), 1)] for group in labeled_templates]
    )
    if not len(mated_scores):
        raise InputError("--unlabelled requires a labeled subject with at least 2 photos, got none")
    threshold = min(float(np.quantile(mated_scores, 1 - mated_fraction)), 0.99)
    centers = np.array([templates.mean(axis=0) for templates in labeled_templates])
    templates = _encode_chips(encoder, [photo.get_pristine_chip() for photo in unlabeled_photos])
    clusters = AgglomerativeClustering(
        None, metric="cosine", linkage="average", distance_threshold=1 - threshold
    ).fit_predict(templates)
    extended = [list(photos) for photos in subjects]
    for cluster in np.unique(clusters):
        rows = np.flatnonzero(clusters == cluster)
        similarities = centers @ templates[rows].mean(axis=0)
        photos = [unlabeled_photos[index] for index in rows]
        if similarities.max() >= threshold:
            extended[similarities.argmax()] += photos
        elif len(rows) > 1:
            extended.append(photos)
    return extended


def _read_subjects(
    directories: Sequence[Path], load_photo: Callable[[Path], TrainingPhoto | None]
) -> dict[str, list[TrainingPhoto]]:
    """Load the photos in `directories` by subject name, omitting subjects with no usable photo."""
    subjects: dict[str, list[TrainingPhoto]] = {}
    for directory in directories:
        for name, paths in list_photos_by_subject(directory).items():
            subjects.setdefault(name, []).extend(filter(None, map(load_photo, paths)))
    return {name: photos for name, photos in subjects.items() if photos}


def train_identity(
    job: TrainingJob,
    directories: Sequence[Path],
    modality: Modality,
    budget: TrainingBudget,
    held_out_directory: Path | None = None,
    unlabeled_directory: Path | None = None,
) -> None:
    """Train an identity encoder for `modality`, add it to the pack, and print validation metrics.

    Pseudo-labeling rounds stop at the first one that lowers the validation metrics.
    """
    torch.manual_seed(0)
    role = Role.from_parts(modality, Task.ENCODER)
    load_photo: Callable[[Path], TrainingPhoto | None]
    if modality is Modality.BODY:
        load_photo = partial(
            BodyPhoto.from_file, preprocessing=job.registry.entries[role].model.preprocessing
        )
    else:
        load_photo = partial(FacePhoto.from_file, detector=job.load_network(Role.FACE_DETECTOR))
    subjects_by_name = _read_subjects(directories, load_photo)
    split = (
        (subjects_by_name, _read_subjects([held_out_directory], load_photo))
        if held_out_directory
        else split_subjects(subjects_by_name)
    )
    if min(map(len, split)) < 2 or split[0].keys() & split[1].keys():
        raise InputError(
            "the training and --held-out sets must be disjoint, with at least 2 subjects each, "
            f"got {len(split[0])} and {len(split[1])} subjects, "
            f"{len(split[0].keys() & split[1].keys())} in common"
        )
    training, validation = (list(subset.values()) for subset in split)
    unlabeled_photos: list[TrainingPhoto] = (
        [*filter(None, map(load_photo, list_photos(unlabeled_directory)[:_MAX_UNLABELED_PHOTOS]))]
        if unlabeled_directory
        else []
    )
    examples = np.array(
        [
            photo.sample_augmented_chip(np.random.default_rng(index))
            for index in range(_RANGE_EXAMPLE_COUNT)
            for photo in training[index % len(training)][:1]
        ]
    )

    encoder: AttentionEncoder
    if modality is Modality.BODY:
        encoder = BodyAttentionEncoder(job.load_resnet(trainable_conv_count=99)).to(DEVICE)
    else:
        encoder = FaceAttentionEncoder(job.load_trainable(role), chips_to_tensor(examples[:2]))
    base_encoder = job.load_network(role)
    baseline_scores = _score_validation_set(
        lambda chips: l2_normalize(base_encoder(np.array(chips))[0]), validation
    )

    round_count = _PSEUDO_LABEL_ROUNDS + 1 if len(unlabeled_photos) > 1 else 1
    best_round = None
    for round_index in range(round_count):
        subjects = (
            _assign_pseudo_labels(encoder, training, unlabeled_photos, round_index / 5)
            if round_index
            else training
        )
        _train_encoder(
            encoder,
            subjects,
            budget.scale_limits(1 / round_count),
            job.get_checkpoint_path(f"{role}-round{round_index}"),
        )
        descriptors = (
            _extract_descriptors(encoder, subjects)
            if isinstance(encoder, BodyAttentionEncoder)
            else None
        )
        if descriptors and isinstance(encoder, BodyAttentionEncoder):
            encoder.fit_metric(*descriptors)
        scores = _score_validation_set(partial(_encode_chips, encoder), validation)
        print(
            f"Round {round_index}: {len(subjects)} people, "
            f"held-out mAP {scores.mean_average_precision:.1%}"
        )
        if best_round and _get_validation_metrics(scores) < _get_validation_metrics(best_round[0]):
            print("That is lower, so the round is dropped and training stops.")
            break
        best_round = scores, copy.deepcopy(encoder.state_dict()), descriptors
    assert best_round is not None
    trained_scores, state, descriptors = best_round
    encoder.load_state_dict(state)
    if descriptors and isinstance(encoder, BodyAttentionEncoder) and not held_out_directory:
        # After validation, refit the linear metric with the held-out subjects included, since it
        # improves with every additional subject.
        held_out_descriptors = _extract_descriptors(
            encoder, validation, int(descriptors[1].max()) + 1
        )
        encoder.fit_metric(
            torch.cat([descriptors[0], held_out_descriptors[0]]),
            torch.cat([descriptors[1], held_out_descriptors[1]]),
        )

    export.add_network(job.output_directory, role, encoder, examples, space=f"{modality}-attention")
    export.add_int8_ranges(job.output_directory, role, examples, job.load_output_registry())
    for label, scores in (("before", baseline_scores), ("after", trained_scores)):
        print(
            f"{len(validation)} held-out people, {label}: rank-1 {scores.compute_rank_rate(1)}%, "
            f"mAP {scores.mean_average_precision:.1%}, AUC {scores.compute_roc().auc:.1%}"
        )
    if _get_validation_metrics(trained_scores) < _get_validation_metrics(baseline_scores):
        print("The new pack is WORSE than the model it would replace. Do not serve it.")
    print("Until `standoff calibrate` fits it, only a gallery's own scores can decide a match.")
