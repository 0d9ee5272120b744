"""Frozen body backbones under one linear metric. It needs `pip install transformers`."""

import sys
import time

import numpy as np
import torch
from sklearn.decomposition import PCA
from transformers import AutoModel

from benchmarks import common, datasets
from benchmarks.common import print_header, print_row
from standoff_models.arrays import l2_normalize
from standoff_models.evaluation.metrics import ScoreMatrix
from standoff_models.imaging.directories import list_photos_by_subject
from standoff_models.packs.roles import Role
from standoff_models.training.data.portraits import read_photo
from standoff_models.training.job import TrainingJob
from standoff_models.training.tensors import chips_to_tensor

JOB = TrainingJob(datasets.CACHE_DIRECTORY, (), common.MODELS_DIRECTORY)
PREPROCESSING = JOB.registry.entries[Role.BODY_ENCODER].model.preprocessing


def load_hub_backbone(name, depths):
    model = AutoModel.from_pretrained(name, use_kernels=False).eval()
    mean, std = (
        torch.tensor(part).view(3, 1, 1) for part in (PREPROCESSING.mean, PREPROCESSING.std)
    )

    def compute_feature_maps(images):
        states = model((images - mean) / std, output_hidden_states=True).hidden_states
        selected = [states[index] for index in depths]
        return [s if s.ndim == 4 else s[:, 1:].mT.unflatten(2, (9, 4)) for s in selected]

    return compute_feature_maps


@torch.no_grad()
def extract_stripe_features(backbone, directory):
    """Return eight stripes at three depths as (photos, 8, channels), and each photo's subject."""
    rows = [
        (index, p)
        for index, paths in enumerate(list_photos_by_subject(directory).values())
        for p in paths
    ]
    blocks = []
    for images in chips_to_tensor([read_photo(path) for _, path in rows]).split(25):
        pooled = (
            torch.nn.functional.adaptive_avg_pool2d(m, (8, 1))[..., 0].mT.numpy()
            for m in backbone(images)
        )
        blocks.append(
            np.concatenate([l2_normalize(np.sign(p) * np.abs(p) ** 0.5) for p in pooled], axis=2)
        )
    return np.concatenate(blocks), np.array([index for index, _ in rows])


def evaluate_backbone(backbone, root):
    started = time.perf_counter()
    (train_features, train_labels), (test_features, test_labels) = (
        extract_stripe_features(backbone, root / part) for part in ("train", "calibration")
    )
    milliseconds = 1000 * (time.perf_counter() - started) / (len(train_labels) + len(test_labels))
    mean_feature = train_features.mean(axis=0)
    axes = PCA(128, random_state=0).fit(np.vstack(train_features - mean_feature)).components_.T
    train_features, test_features = (
        ((part - mean_feature) @ axes).reshape(len(part), -1)
        for part in (train_features, test_features)
    )
    within_covariance = np.cov(
        (
            train_features
            - np.array(
                [train_features[train_labels == index].mean(axis=0) for index in train_labels]
            )
        ).T
    )
    templates = l2_normalize(
        test_features
        @ np.linalg.cholesky(
            np.linalg.inv(
                within_covariance
                + 0.6 * within_covariance.diagonal().mean() * np.eye(len(within_covariance))
            )
        )
    )
    is_gallery = np.append(True, test_labels[1:] != test_labels[:-1])
    scores = ScoreMatrix(templates[~is_gallery] @ templates[is_gallery].T, test_labels[~is_gallery])
    return (
        100 * scores.compute_rank_rate(1).value,
        100 * scores.mean_average_precision,
        milliseconds,
    )


def main(market):
    root = datasets.split_market(market)
    print_header("Backbone", "Rank-1", "mAP", "ms a crop, eager")
    print_row(
        "timm/resnet50.a1_in1k",
        *evaluate_backbone(JOB.load_resnet(trainable_conv_count=0).eval(), root),
    )
    for name, depths in (("microsoft/resnet-50", (1, 2, 3)), ("facebook/dinov2-small", (2, 5, 9))):
        print_row(name, *evaluate_backbone(load_hub_backbone(name, depths), root))


if __name__ == "__main__":
    main(sys.argv[1])
