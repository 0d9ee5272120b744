"""Train a pack that `standoff serve --pack` loads. The same command resumes a stopped run.

Example:
    standoff train identity people/ --minutes 10 --out site
"""

import argparse
import math
from pathlib import Path

from standoff_models.commands import common
from standoff_models.commands.simulate import parse_positive_float
from standoff_models.imaging.directories import list_photos
from standoff_models.modalities import Modality
from standoff_models.packs.roles import Role
from standoff_models.training.job import TrainingJob
from standoff_models.training.optim.loop import TrainingBudget
from standoff_models.training.recipes import (
    adapter,
    cross_spectral,
    identity,
    infrared_adapter,
    input_checks,
    int8_ranges,
    quality,
    thermal_detector,
    tilt,
)

EXPECTED_ERRORS = common.EXPECTED_ERRORS
_RECIPES = {  # name: (summary, default minutes)
    "identity": ("an encoder, from a few labelled people", 4),
    "tilt": ("a tilt predictor, from pristine photos", 10),
    "thermal": ("a cross-spectrum encoder, from pairs or from photos to simulate", 10),
    "adapter": ("the long-range or an infrared adapter, from thousands of portrait photos", 60),
    "quality": ("the face quality meter, from pristine photos", 3),
    "thermal-detector": ("the thermal face detector, from pristine photos", 8),
    "input-checks": ("the spectrum and distortion classifiers, from thousands of photos", 60),
    "ranges": ("int8 ranges, from photos of faces", 0),
}


def parse_fraction(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise ValueError(f"value must be in (0, 1], got {text}")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="recipe", required=True, help="what to train")
    recipe_parsers = {}
    for name, (summary, minutes) in _RECIPES.items():
        recipe_parsers[name] = recipe_parser = subparsers.add_parser(
            name,
            help=summary,
            description=f"Train {summary}.",
            epilog=f"Example: standoff train {name} photos/ --out site",
        )
        recipe_parser.add_argument(
            "directories", type=Path, nargs="+", metavar="FOLDER", help="image directory"
        )
        recipe_parser.add_argument(
            "--out", type=Path, required=True, metavar="PACK", help="output directory"
        )
        budget_group = recipe_parser.add_mutually_exclusive_group()
        budget_group.add_argument(
            "--minutes",
            type=parse_positive_float,
            default=minutes,
            help="duration; default: %(default)s",
        )
        budget_group.add_argument(
            "--steps", type=common.parse_positive_int, help="instead of --minutes"
        )
        common.add_model_flags(recipe_parser)
    for name, choices in (
        ("identity", [Modality.FACE, Modality.BODY]),
        ("tilt", [Modality.FACE, Modality.BODY]),
        ("adapter", [Modality.FACE, Modality.THERMAL, Modality.POLARIMETRIC]),
        ("thermal", [Modality.THERMAL, Modality.POLARIMETRIC]),
    ):
        recipe_parsers[name].add_argument(
            "--modality",
            type=Modality,
            choices=choices,
            default=choices[0],
            help="what the images show; default: %(default)s",
        )
    for name in ("identity", "thermal"):
        recipe_parsers[name].add_argument(
            "--held-out",
            type=Path,
            metavar="FOLDER",
            help="validation subjects; default: a fifth of the training subjects",
        )
    for name in ("tilt", "adapter"):
        recipe_parsers[name].add_argument(
            "--from-scratch",
            action="store_true",
            help="start from the publishers' weights; default: fine-tune the loaded model",
        )
    recipe_parsers["adapter"].add_argument(
        "--average",
        type=parse_fraction,
        metavar="FRACTION",
        help="export the mean of the weights over this final fraction of the steps",
    )
    recipe_parsers["ranges"].add_argument(
        "--roles",
        nargs="+",
        type=Role,  # type: ignore[arg-type]  # An enum class looks a member up by its value.
        choices=int8_ranges.QUANTIZABLE_ROLES,
        default=int8_ranges.PUBLISHED_ROLES,
        metavar="ROLE",
        help="the models to measure; default: the two encoders and the body detector",
    )
    recipe_parsers["tilt"].add_argument(
        "--encoder",
        choices=("compact", "resnet50"),
        default="compact",
        help="resnet50 is the paper's, and much slower; default: %(default)s",
    )
    recipe_parsers["identity"].add_argument(
        "--unlabelled", type=Path, metavar="FOLDER", help="more images, to pseudo-label"
    )
    recipe_parsers["thermal"].add_argument(
        "--method",
        choices=cross_spectral.METHODS,
        default="adapter",
        help="how the spectra are bridged; default: %(default)s",
    )
    recipe_parsers["thermal"].add_argument(
        "--simulate", action="store_true", help="FOLDER has visible photos only"
    )


def run_command(args: argparse.Namespace) -> None:
    """Run the recipe `args.recipe`, and write its pack to `args.out`."""
    photos = [
        (str(path), path.stat().st_size)
        for directory in args.directories
        for path in list_photos(directory)
    ]
    options = vars(args).copy()
    options["folders"] = options.pop("directories")  # The key is hashed into checkpoint file names.
    settings, warm_start = repr((sorted(options.items()), photos)), not options.get("from_scratch")
    job = TrainingJob(args.out, args.pack, args.models, settings, warm_start)
    steps, seconds = (args.steps, math.inf) if args.steps else (math.inf, args.minutes * 60)
    budget = TrainingBudget(steps, seconds, options.get("average") or 0)
    match args.recipe:
        case "identity":
            identity.train_identity(
                job, args.directories, args.modality, budget, args.held_out, args.unlabelled
            )
        case "tilt" if args.modality is Modality.BODY:
            tilt.train_body_tilt(job, args.directories, args.encoder, budget)
        case "tilt":
            tilt.train_face_tilt(job, args.directories, args.encoder, budget)
        case "thermal":
            cross_spectral.train_cross_spectral(
                job,
                args.directories,
                args.modality,
                args.method,
                budget,
                args.simulate,
                args.held_out,
            )
        case "adapter" if args.modality is not Modality.FACE:
            infrared_adapter.train_infrared_adapter(job, args.directories, args.modality, budget)
        case "adapter":
            adapter.train_adapter(job, args.directories, budget)
        case "quality":
            quality.train_quality(job, args.directories, budget)
        case "thermal-detector":
            thermal_detector.train_thermal_detector(job, args.directories, budget)
        case "input-checks":
            input_checks.train_input_checks(job, args.directories, budget)
        case "ranges":
            int8_ranges.measure_int8_ranges(job, args.directories, args.roles)
    job.delete_checkpoints()
    print(f"Wrote {args.out}. Serve it with: standoff serve --pack {args.out}")
