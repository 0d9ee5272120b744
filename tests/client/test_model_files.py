"""Downloading model files from a fake Hugging Face Hub."""

import os
import re
import subprocess
import sys

import huggingface_hub
import pytest

from standoff.cli.main import main
from standoff_models.errors import ModelError
from standoff_models.packs.registry import ModelRegistry
from standoff_models.packs.roles import Role
from tests.support import MODELS_DIRECTORY

FACE_FILES = [
    ModelRegistry().entries[role].model.file for role in (Role.FACE_DETECTOR, Role.FACE_ENCODER)
]


@pytest.fixture
def hub(monkeypatch):
    """Fake the hub; return the set of available filenames and the list of downloaded ones."""
    available, downloaded = set(), []

    def get_metadata(url):
        if url.rpartition("/")[2] not in available:
            raise ConnectionError

    def download_file(repository, name, revision, tqdm_class):
        assert re.fullmatch("[0-9a-f]{40}", revision)
        downloaded.append(name)
        return str(MODELS_DIRECTORY / name)

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", get_metadata)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    return available, downloaded


@pytest.mark.parametrize("has_directory", [False, True])
def test_missing_weights_error_names_both_files(hub, tmp_path, has_directory):
    registry = ModelRegistry((), tmp_path if has_directory else None)
    with pytest.raises(ModelError, match="standoff models fetch") as exc_info:
        registry.resolve_weights(registry.entries[Role.FACE_DETECTOR])
    assert [str(exc_info.value).count(name) for name in FACE_FILES] == [1, 1]


def test_fetch_populates_offline_directory_and_replaces_corrupt_file(hub, tmp_path):
    available, downloaded = hub
    arguments = ["models", "fetch", str(tmp_path / "offline"), "--no-bodies"]
    assert main(arguments) == 1
    available.update(FACE_FILES)
    assert main(arguments) == 0
    (tmp_path / "offline" / FACE_FILES[0]).write_bytes(b"damaged")
    assert main(arguments) == 0
    assert downloaded == [*FACE_FILES, FACE_FILES[0]]
    available.clear()
    registry = ModelRegistry((), tmp_path / "offline")
    for role in (Role.FACE_DETECTOR, Role.FACE_ENCODER):
        assert registry.resolve_weights(registry.entries[role]).parent == tmp_path / "offline"


def test_fetch_names_only_the_refused_file_and_keeps_the_other(hub, tmp_path, capsys):
    available, _ = hub
    available.add(FACE_FILES[1])
    assert main(["models", "fetch", str(tmp_path), "--no-bodies"]) == 1
    error_text = capsys.readouterr().err
    assert FACE_FILES[0] in error_text and FACE_FILES[1] not in error_text
    assert [path.name for path in tmp_path.iterdir()] == [FACE_FILES[1]]


def test_hub_client_telemetry_is_disabled():
    program = (
        "import standoff_models.packs.registry, huggingface_hub.constants as constants;"
        "assert constants.HF_HUB_DISABLE_TELEMETRY"
    )
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
