"""Fit the cohort centroids of the face template space, and write them to a pack."""

import argparse
from pathlib import Path

import cv2
import numpy as np
from sklearn.cluster import KMeans

from benchmarks import common, populations
from standoff_models.arrays import l2_normalize
from standoff_models.calibration.centroids import MIN_SUBJECTS_PER_CENTROID
from standoff_models.detection.people import InputImage
from standoff_models.errors import InputError
from standoff_models.evaluation.conditions import center_face
from standoff_models.evaluation.trials import map_parallel
from standoff_models.modalities import Modality
from standoff_models.packs.manifest import FileSpec, add_to_pack
from standoff_models.packs.registry import BUILTIN_DIRECTORY
from standoff_models.packs.roles import Role
from standoff_models.simulation.defects import DEFECTS

MIN_MEMBERS = MIN_SUBJECTS_PER_CENTROID + 4  # Allows for undetected duplicates of a subject.
MEAN_MEMBERS = 30
CLEAR_QUANTILE = 0.8  # Photos above this quantile of embedding norm count as clear.
MAX_YAW = 25  # The defects are drawn for a frontal face.
# Stored and imported templates may have been encoded without exposure or rotation correction.
UNCORRECTED = {"dark chip": DEFECTS["dark"], "upside-down chip": DEFECTS["upside-down"]}


def fit_centroids(templates):
    """Cluster `templates` by k-means, merging clusters under `MIN_MEMBERS` into their neighbors."""
    model = KMeans(len(templates) // MEAN_MEMBERS, n_init=1, max_iter=30, random_state=0)
    centroids = model.fit(templates).cluster_centers_
    affinity = templates @ centroids.T - (centroids**2).sum(axis=1) / 2
    while (
        counts := np.bincount(affinity.argmax(1), minlength=affinity.shape[1])
    ).min() < MIN_MEMBERS:
        affinity = np.delete(affinity, counts.argmin(), axis=1)
    members = affinity.argmax(axis=1)
    return np.array([templates[members == index].mean(axis=0) for index in range(len(counts))])


def encode_with_defect(pipeline, seed, path):
    """Return the embeddings of the photo and of a copy with one defect; None where no face."""
    faces, rng = pipeline.modalities[Modality.FACE], np.random.default_rng(seed)
    chips = []
    try:
        person = faces.locate_primary(InputImage(path.read_bytes()))
        chips.append((chip := faces.align_chip(person)).pixels)
        name = rng.choice([*DEFECTS, *UNCORRECTED])
        if name in UNCORRECTED:
            chips.append(UNCORRECTED[name](chip.pixels, rng))
        elif abs(chip.yaw) < MAX_YAW:
            image = center_face(person)
            if rng.random() < 0.5:
                image = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)
            chips.append(
                faces.align_chip(faces.locate_primary(InputImage(DEFECTS[name](image, rng)))).pixels
            )
    except InputError:
        pass
    embeddings = pipeline.networks[Role.FACE_ENCODER](np.array(chips))[0] if chips else []
    return [*embeddings, None, None][:2]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fairface", type=Path, help="with train/ and fairface_label_train.csv")
    parser.add_argument(
        "--out", type=Path, default=BUILTIN_DIRECTORY, help="the pack; default: the built-in one"
    )
    args = parser.parse_args(arguments)
    groups = populations.read_fairface_groups(args.fairface, "centroids")
    paths, pipeline = (
        [path for photos in groups.values() for path in photos],
        common.create_pipeline(args.out),
    )
    pairs = map_parallel(
        lambda row: encode_with_defect(pipeline, *row), [*enumerate(paths)], "Encoding"
    )
    pairs = [pair for pair in pairs if pair[0] is not None]
    clean_embeddings = np.array([pair[0] for pair in pairs])
    reference_norm = round(
        float(np.quantile(np.linalg.norm(clean_embeddings, axis=1), CLEAR_QUANTILE)), 1
    )
    pairs = [pairs[index] for index in populations.find_unique_rows(l2_normalize(clean_embeddings))]
    embedding_sets = [
        np.array([embedding for embedding in embedding_set if embedding is not None])
        for embedding_set in zip(*pairs, strict=True)
    ]
    centroids = np.concatenate(
        [fit_centroids(l2_normalize(embedding_set)) for embedding_set in embedding_sets]
    )
    path = args.out / "face_encoder-crowds.npz"
    np.savez_compressed(
        path, **{"centres": centroids.astype(np.float16), "full_strength": reference_norm}
    )
    encoder = pipeline.registry.entries[Role.FACE_ENCODER].model
    add_to_pack(args.out, [encoder.model_copy(update={"crowds": FileSpec.from_path(path)})])
    print(
        f"{len(centroids)} centroids, from {len(embedding_sets[0])} photos "
        f"and {len(embedding_sets[1])} with a defect"
    )


if __name__ == "__main__":
    main()
