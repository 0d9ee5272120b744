"""Rank-1 errors on LFW test people with each part of the face pipeline in turn."""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import common, datasets
from benchmarks.accuracy import (
    DRAWS,
    FACE,
    enroll_gallery,
    identify_probes,
    read_lfw_subjects,
    simulate_draws,
    to_percent,
)
from benchmarks.common import print_header, print_row
from standoff_models.matching.searches import RerankRule
from standoff_models.packs.roles import Role
from standoff_models.training.job import TrainingJob
from standoff_models.training.optim.loop import TrainingBudget
from standoff_models.training.recipes.identity import train_identity

CONDITIONS = ("far", "tilt-heavy")
RULES = {
    "SFace alone": RerankRule.OFF,
    "Top 5 tilted (the paper's rule)": RerankRule.PAPER,
    "Top 5 blurred": RerankRule.PAPER_BLUR,
    "Top 5 tilted and blurred": RerankRule.PAPER_BOTH,
    "Un-warping, no adapter": RerankRule.FUSED,
}
FRAME_COUNTS = (1, 2, 4, 8)


def measure_rank1_errors(pipeline, gallery, probes, subject_count, rules=(RerankRule.FUSED,)):
    mates = np.arange(len(probes)) % subject_count
    return [
        to_percent(ranked[:, 0] != mates)
        for ranked in identify_probes(pipeline, gallery, probes, rules)
    ]


def report_rules(pipeline, photos, probes, rules):
    gallery = enroll_gallery(pipeline, photos, range(len(photos)))
    columns = [
        measure_rank1_errors(pipeline, gallery, condition_probes, len(photos), [*rules.values()])
        for condition_probes in probes
    ]
    for cells in zip(rules, *columns, strict=True):
        print_row(*cells)


def report_frames(pipeline, photos, tracks):
    gallery = enroll_gallery(pipeline, photos, range(len(photos)))
    truncated = ([frames[:count] for frames in tracks] for count in FRAME_COUNTS)
    print_header("Far frames", *FRAME_COUNTS)
    print_row(
        "Rank-1 errors, %",
        *(
            measure_rank1_errors(pipeline, gallery, truncated_tracks, len(photos))[0]
            for truncated_tracks in truncated
        ),
    )


def train_attention_pack(root, subject_count, temporary_directory):
    """Train a temporary pack with an attention head on `subject_count` development subjects."""
    people = sorted((root / "development").iterdir())
    for part, selected in (("train", people[:subject_count]), ("held", people[-10:])):
        for photo in (photo for person in selected for photo in person.iterdir()):
            (directory := temporary_directory / part / photo.parent.name).mkdir(
                parents=True, exist_ok=True
            )
            (directory / photo.name).symlink_to(photo)
    with contextlib.redirect_stdout(sys.stderr):
        job = TrainingJob(temporary_directory / "pack", (), common.MODELS_DIRECTORY)
        train_identity(
            job,
            [temporary_directory / "train"],
            FACE,
            TrainingBudget(30),
            temporary_directory / "held",
        )
    return temporary_directory / "pack"


def main(args):
    photos, paths = read_lfw_subjects(args.lfw, "test")
    probes = [simulate_draws(paths, condition, args.draws) for condition in CONDITIONS]
    print_header("Rank-1 errors, %", *CONDITIONS)
    report_rules(common.create_pipeline(without=[Role.FACE_ADAPTER]), photos, probes, RULES)
    report_rules(common.create_pipeline(), photos, probes, {"The default": RerankRule.FUSED})
    for count in args.attention:
        with tempfile.TemporaryDirectory() as temporary_directory:
            pack = train_attention_pack(
                datasets.split_lfw(args.lfw), count, Path(temporary_directory)
            )
            rules = {f"Attention head, {count} people": RerankRule.OFF}
            report_rules(common.create_pipeline(pack), photos, probes, rules)
    report_frames(common.create_pipeline(), photos, simulate_draws(paths, "track", 1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lfw", help="the directory of LFW's people")
    parser.add_argument("--draws", type=int, default=DRAWS, help="of each degraded still")
    parser.add_argument(
        "--attention",
        type=int,
        nargs="*",
        default=[5, 10, 20],
        metavar="PEOPLE",
        help="how many to train each attention head on; none skips them",
    )
    main(parser.parse_args())
