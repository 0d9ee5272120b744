"""First-use downloads run in the API process, outside any call's deadline. The hub is a fake."""

import threading
from concurrent.futures import CancelledError

import grpc
import huggingface_hub
import pytest

from standoff import Client
from standoff.connection import RetryState
from standoff.errors import REASON_KEY
from standoff_models.errors import ModelError, ModelNotDownloadedError
from standoff_models.packs import files
from standoff_models.packs.registry import ModelRegistry
from standoff_models.packs.roles import Role
from standoff_server.errors import CallError
from standoff_server.services.model_downloads import ModelDownloader
from tests.support import MODELS_DIRECTORY, wait_until

MISSING_DETECTOR = ModelNotDownloadedError("body_detector")


class FakeHub:
    """Serves 40% of a file, and the rest once `resume` is set."""

    def __init__(self):
        self.resume, self.download_count, self.error = threading.Event(), 0, None

    def download_file(self, repository, name, revision, tqdm_class):
        self.download_count += 1
        progress = tqdm_class(total=100, initial=0)
        progress.update(40)
        assert self.resume.wait(30)
        try:
            progress.update(60)
        except CancelledError as error:
            self.error = error
        if self.error:
            raise self.error
        return name


@pytest.fixture
def hub(monkeypatch):
    fake = FakeHub()
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda url: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fake.download_file)
    monkeypatch.setattr(files, "verify_file", lambda path, sha256: path)
    yield fake
    fake.resume.set()


def test_worker_registry_never_downloads(hub):
    registry = ModelRegistry((), MODELS_DIRECTORY, may_download=False)
    with pytest.raises(ModelNotDownloadedError, match="body_detector"):
        registry.resolve_weights(registry.entries[Role.BODY_DETECTOR])
    assert hub.download_count == 0


def test_calls_share_one_download_and_see_its_progress(hub):
    downloader = ModelDownloader(ModelRegistry())
    wait_until(lambda: "40% done" in str(downloader.translate_error(MISSING_DETECTOR)))
    call_error = CallError.from_exception(downloader.translate_error(MISSING_DETECTOR))
    assert (call_error.status, call_error.reason) == ("UNAVAILABLE", "MODEL_DOWNLOADING")
    assert hub.download_count == 1
    downloader.close()
    hub.resume.set()
    wait_until(lambda: isinstance(hub.error, CancelledError))


def test_failed_download_is_reported_then_restarted(hub):
    downloader, hub.error = ModelDownloader(ModelRegistry()), ConnectionError()
    hub.resume.set()
    wait_until(lambda: isinstance(downloader.translate_error(MISSING_DETECTOR), ModelError))
    assert downloader.translate_error(MISSING_DETECTOR).reason == "MODEL_DOWNLOADING"
    wait_until(lambda: hub.download_count == 2)


def test_download_time_does_not_count_against_client_timeout(monkeypatch):
    class DownloadingError(grpc.RpcError):
        def trailing_metadata(self):
            return ((REASON_KEY, "MODEL_DOWNLOADING"),)

        def code(self):
            return grpc.StatusCode.UNAVAILABLE

        def details(self):
            return "40% done"

    now = [0.0]
    monkeypatch.setattr(
        "standoff.connection.time", type("Clock", (), {"monotonic": lambda: now[0]})
    )
    with Client("127.0.0.1:1", timeout=5) as client:
        retry_state = RetryState(client._connection)
        while now[0] < 600:
            now[0] += retry_state.record_failure(DownloadingError())
        assert retry_state.remaining_seconds == pytest.approx(5)
