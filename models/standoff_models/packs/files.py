"""Resolution, download and checksum verification of model files."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from standoff_models.errors import ModelError

OFFLINE_INSTRUCTIONS = (
    "Run `standoff models fetch DIR` on a machine that reaches the hub, copy DIR here, and pass "
    "it as --models"
)
# Receives the bytes downloaded so far and the file's size. An exception cancels the download.
ProgressCallback = Callable[[int, int], None]

# The hub client reads this when it is imported, which the functions below do lazily.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


class HubFile(Protocol):
    """The manifest fields of a file hosted on the Hugging Face hub."""

    @property
    def hub(self) -> str | None: ...
    @property
    def revision(self) -> str | None: ...
    @property
    def file(self) -> str: ...
    @property
    def sha256(self) -> str: ...


def compute_sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def describe_hub_file(model: HubFile) -> str:
    return f"{model.file} (huggingface.co/{model.hub})"


def find_cached_file(model: HubFile) -> Path | None:
    """Return the path of `model` in the hub client's cache, or None."""
    from huggingface_hub import try_to_load_from_cache

    cached_path = try_to_load_from_cache(str(model.hub), model.file, revision=model.revision)
    return Path(cached_path) if isinstance(cached_path, str) else None


def _create_progress_class(on_progress: ProgressCallback) -> Any:
    from tqdm import tqdm

    class ProgressReporter(tqdm):  # type: ignore[misc]
        def __init__(self, **options: Any) -> None:
            super().__init__(total=options["total"], initial=options["initial"], disable=True)

        def update(self, byte_count: int) -> None:
            self.n += byte_count
            on_progress(self.n, self.total or self.n)

    return ProgressReporter


def download_hub_file(model: HubFile, on_progress: ProgressCallback | None = None) -> Path:
    """Download `model` to the hub client's cache, and return its verified path.

    Without `on_progress`, the client draws its own progress bar on a terminal.
    """
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    repository = str(model.hub)
    progress_class = _create_progress_class(on_progress) if on_progress else None
    try:
        # Fail fast on an unreachable hub: the download would retry slowly and log every attempt.
        get_hf_file_metadata(hf_hub_url(repository, model.file, revision=model.revision))
        path = hf_hub_download(
            repository, model.file, revision=model.revision, tqdm_class=progress_class
        )
    except Exception as error:  # The hub client's errors share no base class.
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"HTTP {status}" if status else type(error).__name__
        raise ModelError(f"the download of {describe_hub_file(model)} failed ({cause})") from None
    return verify_file(Path(path), model.sha256)


def verify_file(path: Path, sha256: str) -> Path:
    """Return `path`. Raise ModelError if it is missing or its checksum is not `sha256`."""
    if not path.is_file():
        raise ModelError(f"model file {path} does not exist")
    if (actual := compute_sha256(path)) != sha256:
        raise ModelError(f"{path} has SHA-256 {actual}, but its manifest specifies {sha256}")
    return path
