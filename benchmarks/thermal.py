"""The shipped thermal models on real long-wave infrared, none of which they were trained on."""

import argparse
from pathlib import Path

import cv2
import numpy as np

from benchmarks import common, datasets
from benchmarks.common import print_header, print_row
from standoff_models import thermal
from standoff_models.calibration.fitting import measure_false_match_rates
from standoff_models.detection.people import InputImage
from standoff_models.errors import FaceNotFoundError
from standoff_models.evaluation.datasets import ImageSample, read_visible_subjects
from standoff_models.evaluation.metrics import ScoreMatrix
from standoff_models.evaluation.non_mated import build_population
from standoff_models.evaluation.trials import Trial
from standoff_models.imaging.directories import list_photos
from standoff_models.modalities import Modality
from standoff_models.packs.manifest import Preprocessing
from standoff_models.packs.roles import Role

MODALITY, TARGET_RATES = Modality.THERMAL, (1e-2, 1e-3, 1e-4)


def locate_face(pipeline, source):
    try:
        return pipeline.modalities[MODALITY].locator.locate_primary(InputImage(source))
    except FaceNotFoundError:
        return None


def is_detected_when_moved(pipeline, person, counts, rng):
    """Return whether the face is detected at its position in a frame three times as large."""
    (height, width), background = counts.shape, np.percentile(counts, 5)
    top, left = rng.integers(2 * height), rng.integers(2 * width)
    frame = rng.normal(background, 1, (3 * height, 3 * width)).astype(np.float32)
    frame[top : top + height, left : left + width] = counts
    moved = locate_face(pipeline, frame)
    error = moved and np.abs(moved.landmarks - (left, top) - person.landmarks).mean()
    return bool(moved and error < 0.1 * person.box[2])


def report_detection(pipeline, paths, contact_sheet_path):
    located = [locate_face(pipeline, path.read_bytes()) for path in paths]
    rng = np.random.default_rng(0)
    moved = sum(
        is_detected_when_moved(pipeline, person, thermal.read_thermal(path.read_bytes()), rng)
        for path, person in zip(paths, located, strict=True)
        if person
    )
    blank = np.zeros((112, 112, 3), np.uint8)
    chips = [person.extract_chip(Preprocessing()) if person else blank for person in located]
    chips += [blank] * (-len(chips) % 20)
    cv2.imwrite(
        str(contact_sheet_path),
        np.vstack([np.hstack(chips[index : index + 20]) for index in range(0, len(chips), 20)]),
    )
    print(
        f"Found {sum(map(bool, located))} of {len(paths)} faces, and {moved} when moved. "
        f"See {contact_sheet_path}"
    )


def report_pairs(pipelines, directory, non_mated):
    print_header(
        "8 real pairs", "Rank-1 of 8", "Mean rank among strangers", "Genuine", "Impostor", "AUC"
    )
    names = [f"t2v_{index}.png" for index in range(1, 9)]
    for label, pipeline in pipelines.items():
        located = [
            pipeline.modalities[Modality.FACE].locator.locate_for_enrollment(
                InputImage((directory / "visible" / name).read_bytes())
            )[0]
            for name in names
        ]
        gallery = np.array(
            [
                pipeline.modalities[Modality.FACE].encode_gallery_template(person)
                for person in located
            ]
        )
        probes = np.array(
            [
                pipeline.encode_probe(
                    MODALITY, [InputImage((directory / "thermal" / name).read_bytes())]
                ).template
                for name in names
            ]
        )
        scores, with_distractors = (
            ScoreMatrix(probes @ templates.T, np.arange(8))
            for templates in (gallery, np.vstack([gallery, non_mated]))
        )
        means = (
            f"{values.mean():.3f}" for values in (scores.mated_scores, scores.non_mated_scores)
        )
        print_row(
            label,
            (scores.ranks == 1).sum(),
            with_distractors.ranks.mean(),
            *means,
            100 * scores.compute_roc().auc,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lfw", type=Path)
    parser.add_argument("puj", type=Path, help="the PUJ thermal faces")
    parser.add_argument("speakingfaces", type=Path, help="with thermal/, visible/ and tfw/")
    args = parser.parse_args()
    pipeline = common.create_pipeline()
    speakingfaces_paths = [
        *list_photos(args.speakingfaces / "thermal"),
        *list_photos(args.speakingfaces / "tfw"),
    ]
    people = read_visible_subjects(datasets.split_lfw(args.lfw) / "test", 1)
    report_detection(
        pipeline,
        [*list_photos(args.puj), *speakingfaces_paths],
        datasets.CACHE_DIRECTORY / "thermal-faces.png",
    )
    trial = Trial(pipeline, MODALITY, people)
    pipelines = {
        "unadapted": common.create_pipeline(without=[Role.THERMAL_ADAPTER]),
        "adapter": pipeline,
    }
    report_pairs(pipelines, args.speakingfaces, trial.gallery.vectors)
    print_header(
        "Held-out thermal impostors",
        "Enrolled",
        "Searches",
        *(f"At {rate:g}" for rate in TARGET_RATES),
    )
    for label, paths in (
        ("PUJ", list_photos(args.puj / "ProbeNPristine")),
        ("SpeakingFaces", speakingfaces_paths),
    ):
        attempts = trial.encode_attempts([("", ImageSample((path,))) for path in paths], "clean")
        estimator, non_mated = pipeline.get_estimator(MODALITY), build_population(trial, attempts)
        for size in (1, 128):
            rates, count = measure_false_match_rates(
                estimator.calibration, estimator.centroids, non_mated, TARGET_RATES, size
            )
            print_row(label, size, count, *(f"{rate:.1e}" for rate in rates))


if __name__ == "__main__":
    main()
