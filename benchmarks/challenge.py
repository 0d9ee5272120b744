"""The ICME challenge's protocol for all five methods, on simulated polarimetric faces."""

import argparse
import time
from pathlib import Path

from benchmarks import common, datasets
from benchmarks.common import print_header, print_row
from standoff_models.modalities import Modality
from standoff_models.training.job import TrainingJob
from standoff_models.training.optim.loop import TrainingBudget
from standoff_models.training.recipes.cross_spectral import (
    METHODS,
    evaluate_challenge,
    simulate_datasets,
)

MODALITY = Modality.POLARIMETRIC


def report_method(name, result, seconds):
    roc = result.roc
    rates = (roc.eer, roc.auc, roc.compute_tar(0.01), roc.compute_tar(0.03))
    print_row(name, *(100 * rate for rate in rates), f"{seconds:.0f}", result.probe_milliseconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "directories", type=Path, nargs="+", help="visible photos, one directory per subject"
    )
    parser.add_argument("--seconds", type=float, default=100, help="training time per method")
    parser.add_argument("--out", type=Path, default=datasets.CACHE_DIRECTORY / "challenge")
    args = parser.parse_args()
    budget = TrainingBudget(seconds=args.seconds)
    training, held_out = simulate_datasets(
        TrainingJob(args.out, (), common.MODELS_DIRECTORY), args.directories, MODALITY, budget, None
    )
    print(
        f"{len(training.labels)} training pairs; {len(set(held_out.labels))} unseen people; "
        f"{common.describe_hardware()}"
    )
    print_header("Method", "EER", "AUC", "TPR at 1%", "TPR at 3%", "Training, s", "ms a probe")
    report_method(
        "unadapted",
        evaluate_challenge(common.create_pipeline(), held_out, MODALITY, adapted=False),
        0,
    )
    for name, train in METHODS.items():
        job, started = TrainingJob(args.out / name, (), common.MODELS_DIRECTORY), time.monotonic()
        train(job, training, MODALITY, budget)
        seconds = time.monotonic() - started
        job.delete_checkpoints()
        report_method(
            name,
            evaluate_challenge(common.create_pipeline(job.output_directory), held_out, MODALITY),
            seconds,
        )


if __name__ == "__main__":
    main()
