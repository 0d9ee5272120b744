"""Train on 50 Market-1501 people, then identify 200 others across cameras, through the server."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks import common, datasets, decisions
from benchmarks.common import print_header, print_row
from standoff_models.evaluation.trials import map_parallel
from standoff_models.imaging.directories import list_photos_by_subject

CONDITIONS = ("clean", "weak", "medium", "strong")


def run_training(recipe, directory, pack, *flags):
    started = time.monotonic()
    command = [sys.executable, "-m", "standoff", "train", recipe, directory, "--modality", "body"]
    subprocess.run(
        [*command, "--out", pack, "--models", common.MODELS_DIRECTORY, *flags], check=True
    )
    print(
        f"train {recipe}: {(time.monotonic() - started) / 60:.1f} minutes "
        f"on {common.describe_hardware()}"
    )


def report_ranks(people, flags, variants):
    probes = [(name, photo) for name, photos in people.items() for photo in photos[6:]]
    with common.start_server(*flags) as (_, client):
        client.create_gallery("bodies")
        map_parallel(
            lambda name: client.enroll("bodies", name, people[name][:6], modality="body"),
            list(people),
            "Enrolling",
        )
        for condition in CONDITIONS:
            frames = datasets.simulate_condition([photo for _, photo in probes], condition)
            for label, rerank in variants.items():

                def find_rank(index, frames=frames, rerank=rerank):
                    result = client.identify(
                        "bodies", frames[index], modality="body", top_k=100, rerank=rerank
                    )
                    names = [candidate.subject_id for candidate in result.candidates]
                    return (
                        names.index(probes[index][0]) + 1 if probes[index][0] in names else np.inf
                    )

                ranks = np.array(map_parallel(find_rank, range(len(probes)), "Identifying"))
                print_row(
                    label,
                    condition,
                    *(
                        100 * float(np.mean(values))
                        for values in (ranks <= 1, ranks <= 3, ranks <= 5, 1 / ranks)
                    ),
                )


def report_rates(root):
    """Report the untrained encoder's decisions. The calibration subjects are the strangers."""
    people = list(list_photos_by_subject(root / "test").items())
    strangers = [paths[0] for paths in list_photos_by_subject(root / "calibration").values()]
    decisions.print_rate_header("Subjects x crops")
    with common.start_server() as (_, client):
        for subject_count, crop_count in ((200, 6), (200, 1), (20, 6)):
            enrolled = people[:subject_count]
            decisions.report_rates(
                client,
                f"{subject_count} x {crop_count}",
                "body",
                {name: paths[:crop_count] for name, paths in enrolled},
                [(name, path) for name, paths in enrolled for path in paths[6:]],
                strangers,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("market", help="the Market-1501-v15.09.15 directory")
    parser.add_argument(
        "--pack",
        type=Path,
        default=datasets.CACHE_DIRECTORY / "body-pack",
        help="trained if absent",
    )
    parser.add_argument("--rates", action="store_true", help="only the untrained false-alarm rates")
    args = parser.parse_args()
    root = datasets.split_market(args.market)
    report_rates(root)
    if args.rates:
        return
    if not (args.pack / "body_encoder.onnx").exists():
        run_training("identity", root / "train", args.pack)
    if not (args.pack / "body_tilt.onnx").exists():
        run_training("tilt", root / "train", args.pack, "--minutes", "1")
    people = list_photos_by_subject(root / "test")
    print_header("Model", "Condition", "Rank-1", "Rank-3", "Rank-5", "mAP")
    report_ranks(people, [], {"untrained": False})
    report_ranks(people, ["--pack", args.pack], {"trained": False, "re-ranked": True})


if __name__ == "__main__":
    main()
