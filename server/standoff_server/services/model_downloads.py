"""Downloads of the models that are fetched on first use, outside any call's deadline."""

import logging
import threading
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from standoff_models.errors import ModelError, ModelNotDownloadedError
from standoff_models.packs.files import OFFLINE_INSTRUCTIONS, describe_hub_file, download_hub_file
from standoff_models.packs.manifest import ModelSpec
from standoff_models.packs.registry import ModelRegistry
from standoff_models.packs.roles import Role
from standoff_server.errors import ModelDownloadingError

_LOG_STEP_PERCENT = 10
log = logging.getLogger(__name__)


@dataclass
class _Download:
    percent: int = 0
    future: Future[Path] = field(init=False)


class ModelDownloader:
    """Downloads in a thread of the API process. Workers only report that a file is missing."""

    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self._downloads: dict[Role, _Download] = {}
        self._executor = ThreadPoolExecutor(1, "downloads")
        self._closed = threading.Event()

    def translate_error(self, error: Exception) -> Exception:
        """Return the error to report for `error`, starting the download of a model that it lacks.

        A failed download is reported to one call, and the next call starts it again.
        """
        if not isinstance(error, ModelNotDownloadedError):
            return error
        role = next(role for role in Role if role == error.role_name)
        model = self._registry.entries[role].model
        if (download := self._downloads.get(role)) is None:
            download = self._downloads[role] = _Download()
            download.future = self._executor.submit(self._download_model, model, download)
        elif download.future.done():
            del self._downloads[role]
            if failure := download.future.exception():
                return ModelError(f"{failure}. {OFFLINE_INSTRUCTIONS}")
        return ModelDownloadingError(
            f"the server is downloading the {role}, {describe_hub_file(model)}: "
            f"{download.percent}% done"
        )

    def _download_model(self, model: ModelSpec, download: _Download) -> Path:
        def record_progress(downloaded_bytes: int, total_bytes: int) -> None:
            if self._closed.is_set():
                raise CancelledError  # The hub client then deletes its partial file.
            previous, download.percent = download.percent, 100 * downloaded_bytes // total_bytes
            if download.percent // _LOG_STEP_PERCENT > previous // _LOG_STEP_PERCENT:
                log.info("downloading %s: %d%%", describe_hub_file(model), download.percent)

        return download_hub_file(model, record_progress)

    def close(self) -> None:
        """Cancel the downloads in progress."""
        self._closed.set()
        self._executor.shutdown(wait=False, cancel_futures=True)
