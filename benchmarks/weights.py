"""Rebuild every shipped network, its int8 ranges and the calibrations, from the base weights.

Each stage is a seeded command with a fixed number of steps. Running this again skips the finished
stages, and resumes an interrupted one from its checkpoint.
"""

import argparse
import hashlib
import json
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from benchmarks import calibrate, cohort_centroids, common, populations
from benchmarks.datasets import CACHE_DIRECTORY
from standoff.cli.main import main as run_cli
from standoff_models.imaging.directories import list_photos
from standoff_models.packs.files import compute_sha256
from standoff_models.packs.manifest import Provenance, add_to_pack, read_manifest
from standoff_models.packs.registry import BUILTIN_DIRECTORY
from standoff_models.training.export import copy_model_files
from standoff_models.training.tensors import DEVICE

DATASETS = ("LFW", "FAIRFACE", "CFP", "PUJ", "LONDON", "ORL")
AUXILIARY_FILE_KEYS = ("int8_ranges", "front", "crowds")
COMPLETED_STAGES_FILENAME = "stages.json"


@dataclass(frozen=True)
class Stage:
    """A command whose upper-case words name datasets, and its step counts for each size."""

    command: str
    cpu_steps: int | None = None
    gpu_steps: int | None = None


_ADAPTER_COMMAND = "standoff train adapter LONDON ORL ADULTS --from-scratch --average 0.1"
# In order of dependency: the adapters need the int8 teacher, and quality to select their photos.
STAGES = {
    "ranges": Stage("standoff train ranges LONDON ORL"),
    "quality": Stage("standoff train quality LONDON ORL", 2500, 6000),
    "input-checks": Stage("standoff train input-checks LONDON ORL ADULTS", 1000, 4000),
    "face-adapter": Stage(_ADAPTER_COMMAND, 8000, 20_000),
    "thermal-detector": Stage("standoff train thermal-detector LONDON ORL", 1000, 3000),
    "thermal-adapter": Stage(f"{_ADAPTER_COMMAND} --modality thermal", 2000, 6000),
    "polarimetric-adapter": Stage(f"{_ADAPTER_COMMAND} --modality polarimetric", 1000, 3000),
    "cohort-centroids": Stage("python -m benchmarks.cohort_centroids FAIRFACE"),
    "calibrations": Stage("python -m benchmarks.calibrate LFW FAIRFACE CFP PUJ LONDON"),
}


def link_adult_photos(fairface, directory):
    """Fill `directory` with links to the FairFace photos that may train shipped weights."""
    directory.mkdir(parents=True, exist_ok=True)
    for link in directory.iterdir():
        link.unlink()
    for group, paths in populations.read_fairface_groups(fairface, "centroids").items():
        if group not in (populations.CHILDREN, populations.TEENAGERS):
            for path in paths:
                (directory / path.name).symlink_to(path.resolve())
    return directory


def compute_dataset_checksum(directory):
    """Return the SHA-256 of the relative paths and checksums of the photos in `directory`."""
    listing = "".join(
        f"{compute_sha256(path)}  {path.relative_to(directory).as_posix()}\n"
        for path in list_photos(directory)
    )
    return hashlib.sha256(listing.encode()).hexdigest()


@cache
def describe_commit():
    """Return the checkout's commit, with the suffix `-dirty` if it has uncommitted changes."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.check_output(command, cwd=Path(__file__).parent, text=True).strip()


def run_stage_command(command, directories, pack):
    """Run `command` in this process, with its datasets at `directories`, writing to `pack`."""
    words = [str(directories.get(word, word)) for word in command.split()] + ["--out", str(pack)]
    if words[0] == "python":
        {module.__name__: module for module in (calibrate, cohort_centroids)}[words[2]].main(
            words[3:]
        )
    elif status := run_cli(
        [*words[1:], "--pack", str(pack), "--models", str(common.MODELS_DIRECTORY)]
    ):
        raise SystemExit(status)


def record_provenance(pack, provenance):
    """Record `provenance` for each file of `pack` that has none, and that is not a hub's."""

    def annotate_file(file):
        return file and file.model_copy(update={"provenance": file.provenance or provenance})

    models = [
        (model if model.hub else annotate_file(model)).model_copy(
            update={key: annotate_file(getattr(model, key)) for key in AUXILIARY_FILE_KEYS}
        )
        for model in read_manifest(pack).models
    ]
    add_to_pack(pack, models)


def install_pack(pack, destination):
    """Replace the models and calibrations of the pack `destination` with those of `pack`."""
    manifest = read_manifest(pack)
    for model in manifest.models:
        copy_model_files(model, pack, destination)
    add_to_pack(destination, manifest.models, manifest.calibration)


def build_pack(directories, pack, size, steps=None):
    """Run each stage that `pack` lacks. `steps` overrides the step counts of `size`."""
    add_to_pack(pack)
    state_path = pack / COMPLETED_STAGES_FILENAME
    completed = json.loads(state_path.read_text()) if state_path.exists() else {}
    get_checksum = cache(lambda name: compute_dataset_checksum(directories[name]))
    for name, stage in STAGES.items():
        command = stage.command
        if step_count := stage.gpu_steps if size == "gpu" else stage.cpu_steps:
            command += f" --steps {steps or step_count}"
        checksums = " ".join(get_checksum(word) for word in command.split() if word in directories)
        inputs = {"command": command, "data_sha256": hashlib.sha256(checksums.encode()).hexdigest()}
        if name not in completed:
            print(f"Stage {name}: {command}", flush=True)
            run_stage_command(command, directories, pack)
            record_provenance(pack, Provenance(commit=describe_commit(), **inputs))
            completed[name] = inputs
            temporary_path = state_path.with_suffix(".tmp")
            temporary_path.write_text(json.dumps(completed, indent=1))
            temporary_path.replace(state_path)
        elif completed[name] != inputs:
            raise SystemExit(
                f"stage {name} of {pack} was built from {completed[name]}, but now has {inputs}: "
                "delete the directory, or pass another --out"
            )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    for name in DATASETS:
        parser.add_argument(name, type=Path)
    parser.add_argument(
        "--size",
        choices=("cpu", "gpu"),
        default="gpu" if DEVICE.type == "cuda" else "cpu",
        help="the step counts; default: %(default)s",
    )
    parser.add_argument("--steps", type=int, help="steps for every stage, for a trial run")
    parser.add_argument(
        "--out", type=Path, default=CACHE_DIRECTORY / "weights", help="default: %(default)s"
    )
    parser.add_argument("--install", action="store_true", help="replace the built-in pack's files")
    args = parser.parse_args(arguments)
    directories = {name: getattr(args, name) for name in DATASETS}
    for name, directory in directories.items():
        if not directory.is_dir():
            parser.error(f"{name} must be a directory, got {directory}")
    directories["ADULTS"] = link_adult_photos(args.FAIRFACE, args.out / "adults")
    build_pack(directories, args.out, args.size, args.steps)
    if args.install:
        install_pack(args.out, BUILTIN_DIRECTORY)


if __name__ == "__main__":
    main()
