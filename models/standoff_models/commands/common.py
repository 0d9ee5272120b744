"""The shared flags that select models and labeled photos."""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from standoff_models.errors import InputError, ModelError
from standoff_models.evaluation.conditions import CONDITIONS
from standoff_models.evaluation.trials import Trial
from standoff_models.modalities import Modality
from standoff_models.packs.calibration import Calibration
from standoff_models.packs.registry import ModelRegistry
from standoff_models.pipeline import Pipeline
from standoff_models.runtime.sessions import Runtime

EXPECTED_ERRORS = (InputError, ModelError)


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise ValueError(f"value must be >= 1, got {text}")
    return int(text)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--models",
        type=Path,
        default=os.environ.get("STANDOFF_MODELS"),
        metavar="DIR",
        help="the publishers' files; default: download them",
    )
    parser.add_argument(
        "--pack",
        type=Path,
        action="append",
        default=[],
        metavar="DIR",
        help="a pack to load; may be repeated",
    )


def add_trial_flags(parser: argparse.ArgumentParser, default_probe_count: int) -> None:
    parser.add_argument(
        "directory",
        metavar="folder",
        type=Path,
        help="FOLDER/<person>/<photos>, or across spectra a paired folder",
    )
    parser.add_argument(
        "--modality",
        type=Modality,
        choices=list(Modality),
        default=Modality.FACE,
        help="what the probes are; default: face",
    )
    parser.add_argument(
        "--condition",
        nargs="+",
        choices=CONDITIONS,
        default=["clean"],
        help="simulated turbulence to put the probes through; default: clean, which is none",
    )
    parser.add_argument(
        "--probes",
        type=parse_positive_int,
        default=default_probe_count,
        help="at most, of each person; default: %(default)s",
    )
    parser.add_argument(
        "--searches-per-day",
        type=parse_positive_int,
        metavar="N",
        help="searches of strangers on a typical day, to print the false alarms a day at each rate",
    )
    add_model_flags(parser)


def create_pipeline(args: argparse.Namespace) -> Pipeline:
    return Pipeline(ModelRegistry(args.pack, args.models), Runtime.from_device())


def find_prior_calibration(
    pipeline: Pipeline, modality: Modality, packs: Sequence[Path]
) -> Calibration | None:
    """Return the calibration that `packs` give `modality`, if it fits the models of `pipeline`."""
    prior = ModelRegistry(packs, pipeline.registry.models_directory).calibrations.get(modality)
    basis = pipeline.registry.get_calibration_basis(modality)
    return prior if prior and not prior.describe_mismatch(basis) else None


def report_rejections(trial: Trial) -> None:
    """Print to stderr the count of rejected gallery photos for each reason, with an example."""
    examples = {error.reason: (sample, error) for sample, error in reversed(trial.rejected_samples)}
    for reason, count in Counter(error.reason for _, error in trial.rejected_samples).items():
        sample, error = examples[reason]
        print(
            f"Not enrolled, {reason}: {count}, such as {sample.paths[0]}: {error}", file=sys.stderr
        )
