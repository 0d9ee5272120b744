"""The inference process. CI runs it on the CPU provider, and `pytest -m gpu` on CUDA."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import grpc
import numpy as np
import onnxruntime
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from standoff.errors import StandoffError
from standoff_models.errors import ModelError, ModelNotDownloadedError
from standoff_models.packs.roles import Role
from standoff_models.runtime.devices import CUDA, ORT_CPU
from standoff_server.errors import InferenceUnavailableError, SetupError
from standoff_server.index.segments import SegmentFormat
from standoff_server.index.space_index import SpaceIndex
from standoff_server.inference import pool
from standoff_server.inference.accelerators import Accelerator
from standoff_server.inference.batcher import MAX_DELAY_SECONDS, Batcher
from standoff_server.inference.client import InferenceClient
from standoff_server.inference.device_index import DeviceIndex
from standoff_server.inference.protocol import AcceleratorSpec, Command
from standoff_server.rpc.server import SERVICE_NAME
from standoff_server.settings import Settings
from standoff_server.store.repositories.templates import StoredTemplates
from standoff_server.workers.connection import launch_worker_process
from tests.server.accelerators import FaultyAccelerator
from tests.support import (
    ENROLLED,
    REPOSITORY_ROOT,
    load_degraded_photo,
    load_photo,
    make_unit_vectors,
    run_server,
    wait_until,
)

HAS_CUDA = CUDA in onnxruntime.get_available_providers()
CHIPS = np.random.default_rng(0).integers(0, 256, (40, 112, 112, 3), np.uint8)
SUBJECTS = ENROLLED[:4]


def test_lone_caller_never_waits_for_a_batch():
    batcher = Batcher()
    for now in (0.0, 0.001, 0.002):
        batcher.add_request("encode", "a", 1, 32, now)
        assert batcher.take_batch(now) == ("encode", [("a", 1)])
    assert batcher.get_timeout(0.003) is None


def test_batch_closes_at_its_size_or_delay_or_when_all_callers_wait():
    batcher = Batcher()

    def add_requests(callers, row_count, now):
        for caller in callers:
            batcher.add_request("encode", caller, row_count, 8, now)

    add_requests("abcd", 1, 0.0)
    assert len(batcher.take_batch(0.0)[1]) == 4
    add_requests("ab", 1, 0.01)
    assert batcher.take_batch(0.01) is None
    assert batcher.get_timeout(0.01) == pytest.approx(MAX_DELAY_SECONDS)
    assert batcher.take_batch(0.01 + MAX_DELAY_SECONDS) == ("encode", [("a", 1), ("b", 1)])
    add_requests("abc", 3, 0.02)
    assert batcher.take_batch(0.02) == ("encode", [("a", 3), ("b", 3)])
    assert batcher.take_batch(0.02) is None
    add_requests("abd", 1, 0.02)
    assert len(batcher.take_batch(0.02)[1]) == 4
    add_requests("a", 1, 1.0)  # The other callers have long been silent.
    assert batcher.take_batch(1.0) == ("encode", [("a", 1)])


def test_erasure_zeroes_device_rows_in_place():
    index, vectors = DeviceIndex(Accelerator()), make_unit_vectors(100).astype(np.float16)
    index.load_segment(1, vectors)
    matrix = index._matrices[1]
    index.erase_rows(1, np.array([7, 99]))
    assert index._matrices[1] is matrix
    assert np.flatnonzero((matrix.numpy() != vectors).any(axis=1)).tolist() == [7, 99]
    assert not matrix.numpy()[[7, 99]].any()
    index.free_segment(1)
    assert not matrix.numpy().any()


def test_index_self_test_rejects_a_wrong_search(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT_DIRECTORY", str(tmp_path))
    (tmp_path / "wrong-search").touch()
    with pytest.raises(ModelError, match="differ from an exact search's"):
        DeviceIndex(FaultyAccelerator())


@contextmanager
def use_faulty_accelerator(fault_directory):
    environment = {
        "FAULT_DIRECTORY": str(fault_directory),
        "PYTHONPATH": os.pathsep.join(
            filter(None, [str(REPOSITORY_ROOT), os.environ.get("PYTHONPATH")])
        ),
    }
    spec = AcceleratorSpec("CPU", "tests.server.accelerators:create_small_accelerator", environment)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "find_accelerators", lambda _: [spec])
        yield


def test_wrong_output_is_fatal_under_cuda(tmp_path):
    (tmp_path / "wrong-output").touch()
    expected_message = r"self-test failed: face_quality at input shape \(4, 112, 112\)"
    with use_faulty_accelerator(tmp_path), pytest.raises(SetupError, match=expected_message):
        pool.InferencePool(Settings(device="cuda"))


def test_abort_at_start_is_a_reported_fallback_under_auto(pipeline, tmp_path, caplog):
    (tmp_path / "abort").touch()
    with use_faulty_accelerator(tmp_path), run_server(pipeline, tmp_path / "data") as server:
        info = server.client.info()
    assert (info.device, info.index_device) == ("cpu", "cpu")
    assert "exited with status -9" in info.device_fallback
    assert any(record.levelname == "ERROR" and "CPU" in record.message for record in caplog.records)


@pytest.mark.skipif(HAS_CUDA, reason="CUDA may be present")
def test_cuda_device_without_the_gpu_extra_is_a_setup_error():
    with pytest.raises(SetupError, match="install the gpu extra"):
        pool.InferencePool(Settings(device="cuda"))


def test_callers_share_batches_and_a_cuda_error_replaces_the_process(pipeline, tmp_path):
    expected = pipeline.networks[Role.FACE_QUALITY](CHIPS)[0]
    with use_faulty_accelerator(tmp_path), closing(pool.InferencePool(Settings())) as inference:
        (process,) = inference.processes
        clients = [InferenceClient(process.connector) for _ in range(8)]
        networks = [client.open_network(Role.FACE_QUALITY, False) for client in clients]

        def run_caller(index):
            return [networks[index](CHIPS[index : index + 1 + index % 3])[0] for _ in range(5)]

        with ThreadPoolExecutor(8) as executor:
            for index, outputs in enumerate(executor.map(run_caller, range(8))):
                for output in outputs:
                    assert output == pytest.approx(
                        expected[index : index + 1 + index % 3], abs=1e-3
                    )
        assert networks[0](CHIPS)[0] == pytest.approx(expected, abs=1e-3)

        (tmp_path / "full").touch()
        index, ids = SpaceIndex(inference), np.arange(20_000)
        index.append_rows(StoredTemplates(ids, ids, make_unit_vectors(len(ids))))
        index.compact_segments()
        assert [segment.shape.format for segment in index.segments] == [SegmentFormat.CODES]
        (tmp_path / "full").unlink()

        failed_process = process.process
        (tmp_path / "cuda-error").touch()
        with pytest.raises(InferenceUnavailableError):
            networks[0](CHIPS[:1])
        assert not inference.is_ready and failed_process.poll() == 1
        (tmp_path / "cuda-error").unlink()
        wait_until(lambda: inference.is_ready)
        assert networks[1](CHIPS[:3])[0] == pytest.approx(expected[:3], abs=1e-3)


def test_missing_model_is_reported_and_never_downloaded(pipeline, tmp_path, monkeypatch):
    monkeypatch.delenv("STANDOFF_MODELS")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with use_faulty_accelerator(tmp_path), closing(pool.InferencePool(Settings())) as inference:
        with pytest.raises(ModelNotDownloadedError, match="body_encoder"):
            InferenceClient(inference.connectors[0]).open_network(Role.BODY_ENCODER, False)
        assert inference.is_ready


def get_health_status(server):
    with grpc.insecure_channel(server.address) as channel:
        request = health_pb2.HealthCheckRequest(service=SERVICE_NAME)
        status = health_pb2_grpc.HealthStub(channel).Check(request).status
    return health_pb2.HealthCheckResponse.ServingStatus.Name(status)


@contextmanager
def select_provider(provider, fault_directory):
    if provider == CUDA:
        yield
    else:
        with use_faulty_accelerator(fault_directory):
            yield


@pytest.mark.parametrize(
    "provider",
    [
        ORT_CPU,
        pytest.param(
            CUDA, marks=[pytest.mark.gpu, pytest.mark.skipif(not HAS_CUDA, reason="no CUDA")]
        ),
    ],
)
def test_server_matches_the_cpu_and_survives_a_kill_under_load(
    provider, pipeline, client, gallery, tmp_path
):
    options = {"workers": 2, "device": "cuda"}
    with (
        select_provider(provider, tmp_path),
        run_server(pipeline, tmp_path / "data", launch_worker_process, **options) as server,
    ):
        remote, process = server.client, server.service.inference.processes[0]
        remote.create_gallery("small")
        remote.create_gallery("g")
        for name in SUBJECTS:
            for caller, gallery_name in ((remote, "g"), (remote, "small"), (client, gallery)):
                caller.enroll(gallery_name, name, load_photo(name))
        remote.import_templates("g", list(map(str, range(21_000))), make_unit_vectors(21_000))
        info = remote.info()
        assert {model.provider for model in info.models} == {provider}
        assert info.gallery_devices == {"g": "cuda", "small": "cpu"}

        for condition, rerank in (("clean", True), ("far", True), ("tilt-heavy", "paper")):
            probe = load_degraded_photo(SUBJECTS[1], condition)
            expected, actual = (
                {
                    candidate.subject_id: candidate.score
                    for candidate in caller.identify(name, probe, rerank=rerank).candidates
                }
                for caller, name in ((client, gallery), (remote, "small"))
            )
            assert actual == pytest.approx(expected, abs=0.08)  # The CPU's encoders are int8.

        def identify_subject(name):
            return remote.identify("g", load_photo(name, 1)).candidates[0].subject_id

        remote.delete_subject("g", SUBJECTS[0])
        assert identify_subject(SUBJECTS[0]) != SUBJECTS[0]
        assert process.run_command(Command.GET_STATISTICS)[0]["search"] > 0

        stop_event, outcomes = threading.Event(), []

        def run_caller(name):
            while not stop_event.is_set():
                try:
                    outcomes.append("correct" if identify_subject(name) == name else "wrong")
                except StandoffError as error:
                    outcomes.append(error.reason)

        with ThreadPoolExecutor(3) as executor:
            callers = [executor.submit(run_caller, name) for name in SUBJECTS[1:4]]
            try:
                wait_until(lambda: len(outcomes) >= 3)
                (tmp_path / "abort").touch()  # No replacement starts until health is checked.
                process.process.kill()
                wait_until(lambda: get_health_status(server) == "NOT_SERVING")
            finally:
                stop_event.set()
                (tmp_path / "abort").unlink(missing_ok=True)
            for caller in callers:
                caller.result()
        assert set(outcomes) <= {"correct", "INFERENCE_UNAVAILABLE"}
        wait_until(lambda: get_health_status(server) == "SERVING")
        assert identify_subject(SUBJECTS[2]) == SUBJECTS[2]
        assert identify_subject(SUBJECTS[0]) != SUBJECTS[0]
