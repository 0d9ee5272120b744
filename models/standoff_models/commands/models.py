"""Download the base model files to a directory, for use on an offline machine.

Copy the directory there, and pass it as --models or set STANDOFF_MODELS to it.

Example:
    standoff models fetch models/
"""

import argparse
import shutil
from pathlib import Path

from standoff_models.errors import ModelError
from standoff_models.modalities import Modality
from standoff_models.packs.files import (
    compute_sha256,
    download_hub_file,
    find_cached_file,
    verify_file,
)
from standoff_models.packs.manifest import ModelSpec
from standoff_models.packs.registry import ModelRegistry

EXPECTED_ERRORS = (ModelError,)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("fetch",), help="the action to perform")
    parser.add_argument("directory", type=Path, metavar="DIR", help="the output directory")
    parser.add_argument(
        "--pack",
        type=Path,
        action="append",
        default=[],
        metavar="DIR",
        help="a pack that the offline machine will use; repeat it for more",
    )
    parser.add_argument(
        "--no-bodies", action="store_true", help="omit the body models, the largest files"
    )


def _fetch_model(model: ModelSpec, destination: Path) -> None:
    """Copy `model` from the hub to `destination`, unless an intact copy is there."""
    if destination.is_file() and compute_sha256(destination) == model.sha256:
        return
    cached_path = find_cached_file(model)
    source = verify_file(cached_path, model.sha256) if cached_path else download_hub_file(model)
    destination.parent.mkdir(parents=True, exist_ok=True)
    # Copy, then rename, so that `destination` is never a partial file.
    temporary_path = destination.with_name(f"{destination.name}.incomplete")
    shutil.copyfile(source, temporary_path)
    temporary_path.replace(destination)


def run_command(args: argparse.Namespace) -> None:
    """Fetch every base model that can be reached, then fail with those that cannot."""
    failures = []
    for model in ModelRegistry(args.pack).hub_models:
        if args.no_bodies and model.role.modality is Modality.BODY:
            continue
        destination = args.directory / model.file
        try:
            _fetch_model(model, destination)
        except ModelError as error:
            failures.append(str(error))
        else:
            print(f"{destination}: {model.role}, {model.licence}")
    if failures:
        raise ModelError("; ".join(failures))
