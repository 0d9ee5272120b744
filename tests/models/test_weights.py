"""`make weights` on a few photos: reproducibility, resumption, provenance and int8 ranges."""

import json
import re
import shutil

import numpy as np
import pytest
import torch

from benchmarks import calibrate, cohort_centroids, weights
from standoff_models.encoding import encoders
from standoff_models.packs.manifest import add_to_pack, read_manifest
from standoff_models.packs.registry import BUILTIN_DIRECTORY, ModelRegistry
from standoff_models.packs.roles import Role
from standoff_models.runtime.devices import OPENVINO
from standoff_models.runtime.loading import NetworkCache
from standoff_models.runtime.sessions import Runtime
from standoff_models.training.data import portraits
from standoff_models.training.export import copy_model_files
from standoff_models.training.optim import loop
from standoff_models.training.recipes import adapter, infrared_adapter
from tests.models.training_support import load_face, shrink_recipes, write_subject_photos
from tests.support import MODELS_DIRECTORY, encode_image

ADULT_COUNT, CHILD_COUNT = 3, 5


def write_fairface(directory):
    (directory / "train").mkdir(parents=True)
    rows = ["file,age,gender,race"]
    for index in range(1, ADULT_COUNT + CHILD_COUNT + 1):
        (directory / "train" / f"{index}.png").write_bytes(encode_image(load_face(index + 4, 0)))
        rows.append(f"train/{index}.png,{'20-29' if index <= ADULT_COUNT else '03-Sep'},Male,White")
    (directory / "fairface_label_train.csv").write_text("\n".join(rows))
    return directory


def read_pack_files(pack):
    """Return the manifest record of each file that `pack` holds, by name."""
    return {
        file.file: file
        for model in read_manifest(pack).models
        for file in (None if model.hub else model, model.int8_ranges, model.front, model.crowds)
        if file
    }


def test_recipe_builds_identical_pack_twice_despite_interruption(
    tmp_path, monkeypatch, capsys, body_backbone
):
    shrink_recipes(monkeypatch)
    # SOAP's eigendecompositions for the wide, later convolutions take seconds in each stage.
    for recipe in (adapter, infrared_adapter):
        monkeypatch.setattr(recipe, "ALL_CONVOLUTIONS", 7)
    # After two steps, the quality model rates no photo as sharp.
    monkeypatch.setattr(portraits, "_MIN_QUALITY", 0)
    monkeypatch.setattr(cohort_centroids, "MEAN_MEMBERS", 2)
    monkeypatch.setattr(cohort_centroids, "MIN_MEMBERS", 1)
    # A calibration needs thousands of subjects, so only its arguments are checked.
    calibration_calls = []
    monkeypatch.setattr(calibrate, "main", calibration_calls.append)
    people = write_subject_photos(tmp_path / "people", load_face, 2, 1)
    datasets = dict.fromkeys(weights.DATASETS, people)
    datasets["FAIRFACE"] = write_fairface(tmp_path / "fairface")

    def build_pack(name):
        weights.main([*map(str, datasets.values()), "--steps", "2", "--out", str(tmp_path / name)])
        return read_pack_files(tmp_path / name)

    def save_then_interrupt(path, state, save_checkpoint=loop._save_checkpoint):
        if path.name.startswith(Role.FACE_ADAPTER):
            save_checkpoint(path, state)
            raise KeyboardInterrupt

    files = build_pack("first")
    with monkeypatch.context() as patch:
        patch.setattr(loop, "_CHECKPOINT_INTERVAL_SECONDS", -1)
        patch.setattr(loop, "_save_checkpoint", save_then_interrupt)
        with pytest.raises(SystemExit, match="130"):
            build_pack("second")
    (checkpoint_path,) = (tmp_path / "second").glob("*.pt")
    assert torch.load(checkpoint_path)["step"] == 1
    capsys.readouterr()
    assert build_pack("second") == files
    stage_names = list(weights.STAGES)
    resumed_stages = re.findall(r"^Stage (\S+):", capsys.readouterr().out, re.MULTILINE)
    assert resumed_stages == stage_names[stage_names.index("face-adapter") :]

    builtin_files = read_pack_files(BUILTIN_DIRECTORY)
    assert files.keys() >= builtin_files.keys()
    for name, file in files.items():
        assert name not in builtin_files or file.sha256 != builtin_files[name].sha256
        assert re.fullmatch("[0-9a-f]{40}(-dirty)?", file.provenance.commit)
    assert files["face_encoder-crowds.npz"].provenance.command.endswith("centroids FAIRFACE")
    assert files["thermal_adapter.npz"].provenance.command.endswith("thermal --steps 2")
    assert len(list((tmp_path / "first" / "adults").iterdir())) == ADULT_COUNT
    assert calibration_calls[0][-2:] == ["--out", str(tmp_path / "first")]

    installed = shutil.copytree(BUILTIN_DIRECTORY, tmp_path / "installed")
    weights.install_pack(tmp_path / "first", installed)
    assert read_pack_files(installed) == files
    assert all(file.resolve_path(installed) for file in files.values())

    (people / "0" / "0.tiff").write_bytes(encode_image(load_face(0, 1), ".tiff"))
    with pytest.raises(SystemExit, match=r"stage ranges of .* was built from"):
        build_pack("first")


def test_pack_with_outdated_ranges_runs_in_float_until_remeasured(run_cli, tmp_path, monkeypatch):
    shrink_recipes(monkeypatch)
    role, pack = Role.THERMAL_ADAPTER, tmp_path / "site"
    (model,) = (model for model in read_manifest(BUILTIN_DIRECTORY).models if model.role is role)
    add_to_pack(pack, [model.model_copy(update={"int8_rule": 1})])
    copy_model_files(model, BUILTIN_DIRECTORY, pack)
    assert "int8_rule" not in json.loads((pack / "manifest.json").read_text())["models"][0]

    def encode_chip():
        networks = NetworkCache(ModelRegistry([pack], MODELS_DIRECTORY), Runtime(OPENVINO))
        (template,) = encoders.encode_chips(networks, role, [load_face(0, 0)[34:146, 34:146]])
        return networks[role].precision, template

    precision, float_template = encode_chip()
    assert precision == "float32"
    people = write_subject_photos(tmp_path / "people", load_face, 3, 1)
    status, _, stderr = run_cli("train", "ranges", people, "--out", pack, "--roles", role)
    assert status == 0, stderr
    precision, int8_template = encode_chip()
    assert precision == "int8"
    assert np.dot(float_template, int8_template) > 0.95
    status, _, stderr = run_cli("train", "ranges", people, "--out", pack, "--roles", "body_tilt")
    assert (status, "--roles must name loaded models, got body_tilt" in stderr) == (1, True)
