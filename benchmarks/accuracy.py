"""Rank-1 errors and match rates, compared with OpenCV's pipeline on the same probes."""

import argparse
import hashlib
import threading
from pathlib import Path

import cv2
import numpy as np

from benchmarks import baseline, chokepoint, common, datasets, footage
from benchmarks.common import print_header, print_row
from standoff_models.detection.people import InputImage
from standoff_models.errors import InputError
from standoff_models.evaluation.metrics import NO_FACE_SCORE, ScoreMatrix
from standoff_models.evaluation.trials import map_parallel
from standoff_models.imaging.directories import list_photos_by_subject
from standoff_models.matching.galleries import InMemoryGallery
from standoff_models.matching.searches import RerankRule, SearchParameters
from standoff_models.modalities import Modality

FACE, FPIR = Modality.FACE, 0.01
DRAWS, TRACK_DRAWS = 4, 1
NO_SUBJECT = -1


def read_lfw_subjects(source, part):
    """Return each subject's enrollment photo as bytes, and the path of their probe photo."""
    people = list_photos_by_subject(datasets.split_lfw(source) / part).values()
    return [photos[0].read_bytes() for photos in people], [photos[1] for photos in people]


def simulate_draws(paths, condition, draws):
    """Return each photo's simulated frames, for each of `draws` turbulence realizations."""
    return [
        frames
        for index in range(draws)
        for frames in datasets.simulate_condition(paths, condition, index)
    ]


def enroll_gallery(pipeline, photos, subjects):
    """Build a gallery from `photos`, skipping those with no face. Quality is not checked."""

    def encode_photo(photo):
        try:
            return pipeline.encode_reference(FACE, InputImage(photo))
        except InputError:
            return None

    encoded = zip(subjects, map_parallel(encode_photo, photos, "Enrolling"), strict=True)
    owners, references = zip(
        *((subject, reference) for subject, reference in encoded if reference), strict=True
    )
    vectors = np.concatenate([reference.vectors for reference in references])
    return InMemoryGallery(
        vectors, np.array(owners), [reference.crops[0] for reference in references]
    )


def identify_probes(pipeline, gallery, probes, rules=(RerankRule.FUSED,)):
    """Return the rank-1 and the matched subject as a (rule, probe, 2) array.

    A rejected probe has `NO_SUBJECT` in both, and so counts as an error.
    """

    def identify_probe(frames):
        try:
            probe = pipeline.encode_probe(FACE, map(InputImage, frames))
        except InputError:
            return [(NO_SUBJECT, NO_SUBJECT)] * len(rules)
        results = (
            pipeline.identify([probe], {FACE: gallery}, SearchParameters(1, FPIR, rule))[0]
            for rule in rules
        )
        return [
            (result.candidates[0].subject, result.match.subject if result.match else NO_SUBJECT)
            for result in results
        ]

    return np.array(map_parallel(identify_probe, probes, "Identifying")).transpose(1, 0, 2)


def to_percent(flags):
    return 100 * float(np.mean(flags))


def encode_with_opencv(probes):
    """Return OpenCV's template of each probe, cached by the probes and the baseline's code."""
    key = hashlib.sha256(cv2.__version__.encode() + Path(baseline.__file__).read_bytes())
    for frames in probes:
        key.update(b"".join([b"probe", *frames]))
    cache_path = datasets.CACHE_DIRECTORY / "opencv" / f"{key.hexdigest()}.npy"
    thread_state = threading.local()

    def encode_frames(frames):
        if not hasattr(thread_state, "pipeline"):
            thread_state.pipeline = baseline.OpenCvPipeline()
        return thread_state.pipeline.encode_track(frames)

    if not cache_path.exists():
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        np.save(cache_path, map_parallel(encode_frames, probes, "OpenCV"))
    return np.load(cache_path)


def score_with_opencv(photos, subjects, probes, mates):
    cosines = encode_with_opencv(probes) @ encode_with_opencv([[photo] for photo in photos]).T
    best = np.full((len(probes), max(subjects) + 1), NO_FACE_SCORE)
    np.maximum.at(best.T, subjects, cosines.T)
    return ScoreMatrix(best, mates)


def report_condition(label, pipeline, gallery, probes, opencv_scores):
    rank1_subjects, matched_subjects = identify_probes(pipeline, gallery, probes)[0].T
    opencv_errors, standoff_errors = (
        to_percent(opencv_scores.ranks > 1),
        to_percent(rank1_subjects != opencv_scores.mated_columns),
    )
    opencv_match_rate = 100 * (1 - opencv_scores.compute_fnir(FPIR).value)
    error_ratio = f"{standoff_errors / opencv_errors:.2f}" if opencv_errors else "-"
    print_row(
        label,
        len(probes),
        opencv_errors,
        standoff_errors,
        error_ratio,
        opencv_match_rate,
        to_percent(matched_subjects == opencv_scores.mated_columns),
    )


def iter_lfw_conditions(paths, args):
    """Yield each condition's name and probes."""
    for condition in datasets.CONDITIONS:
        draws = args.track_draws if condition.endswith("track") else args.draws
        yield condition, simulate_draws(paths, condition, 1 if condition == "clean" else draws)
    if args.air:
        warped = (footage.warp_probes(args.air, paths, draw) for draw in range(args.draws))
        yield "real motion", [frames for probes in warped for frames in probes]


def build_chokepoint_trial(frames, labels, fairface):
    """Return the enrollment photos, their subjects, the probes and their mated subjects."""
    people = chokepoint.read_subjects(frames, labels)
    distractors = [([path.read_bytes()], []) for path in chokepoint.list_distractors(fairface)]
    enrolled = [
        (photo, index) for index, (photos, _) in enumerate(people + distractors) for photo in photos
    ]
    probes = [
        ([probe], index) for index, (_, small_faces) in enumerate(people) for probe in small_faces
    ]
    (photos, subjects), (probes, mates) = (zip(*rows, strict=True) for rows in (enrolled, probes))
    return photos, np.array(subjects), probes, np.array(mates)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lfw", help="the directory of LFW's people")
    parser.add_argument("--people", choices=("test", "development"), default="test")
    parser.add_argument(
        "--draws", type=int, default=DRAWS, help="turbulence realizations per still"
    )
    parser.add_argument(
        "--track-draws", type=int, default=TRACK_DRAWS, help="turbulence realizations per track"
    )
    parser.add_argument("--air", help="the directory of real footage, with 250m/ and 500m/")
    parser.add_argument("--chokepoint", nargs=3, metavar=("FRAMES", "LABELS", "FAIRFACE"))
    parser.add_argument(
        "--pack", type=Path, action="append", default=[], help="a model pack to evaluate"
    )
    return parser.parse_args()


def main(args):
    pipeline = common.create_pipeline(*args.pack)
    photos, paths = read_lfw_subjects(args.lfw, args.people)
    subjects = np.arange(len(photos))
    gallery = enroll_gallery(pipeline, photos, subjects)
    errors = ("OpenCV's errors, %", "Standoff's, %", "Share of OpenCV's")
    print_header("Condition", "Probes", *errors, "OpenCV matched at 1%, %", "Standoff matched, %")
    for condition, probes in iter_lfw_conditions(paths, args):
        opencv_scores = score_with_opencv(
            photos, subjects, probes, np.resize(subjects, len(probes))
        )
        report_condition(condition, pipeline, gallery, probes, opencv_scores)
    if args.chokepoint:
        photos, subjects, probes, mates = build_chokepoint_trial(*args.chokepoint)
        opencv_scores = score_with_opencv(photos, subjects, probes, mates)
        report_condition(
            "ChokePoint",
            pipeline,
            enroll_gallery(pipeline, photos, subjects),
            probes,
            opencv_scores,
        )


if __name__ == "__main__":
    main(parse_arguments())
