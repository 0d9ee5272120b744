"""Server lifecycle: startup, shutdown, health checks, worker crashes and a full disk."""

import json
import os
import resource
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from benchmarks.common import list_child_pids, read_cpu_seconds
from benchmarks.postgres import find_free_port
from standoff import Client, DeadlineExceededError, StandoffError, UnavailableError
from standoff.connection import get_local_key_path
from standoff_models.errors import ModelError
from standoff_server.commands.launch import launch_server
from standoff_server.errors import SetupError
from standoff_server.rpc.server import SERVICE_NAME
from standoff_server.settings import Settings
from standoff_server.workers import scheduler
from standoff_server.workers.connection import launch_worker_process
from tests.support import (
    ENROLLED,
    MODELS_DIRECTORY,
    assert_raises_reason,
    encode_image,
    load_photo,
    make_unit_vectors,
    run_server,
    wait_until,
    write_pooling_pack,
)

SUBJECT_ID = ENROLLED[0]


def test_first_start_creates_private_admin_key_that_sdk_loads(pipeline, tmp_path):
    with (
        run_server(pipeline, tmp_path / "data", api_key=None) as server,
        Client(server.address) as client,
    ):
        assert client.list_galleries() == []
    assert stat.S_IMODE(get_local_key_path().stat().st_mode) == 0o600
    assert stat.S_IMODE((tmp_path / "data").stat().st_mode) == 0o700


def test_server_exposes_health_reflection_and_info(server):
    with grpc.insecure_channel(server.address) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=SERVICE_NAME)
        )
        assert health.status == health.SERVING
        assert SERVICE_NAME in ProtoReflectionDescriptorDatabase(channel).get_services()
    info = server.client.info()
    assert (info.device, info.index_device) == ("cpu", "cpu")
    assert {"face_encoder", "face_tilt"} <= {model.role for model in info.models}
    assert set(info.calibrations) == {"face", "thermal"}
    assert "gallery" in info.rate_bases["body"]


def test_two_servers_cannot_share_data_directory_or_port(server, pipeline, tmp_path):
    with (
        assert_raises_reason(SetupError, match="another Standoff"),
        run_server(pipeline, server.settings.data),
    ):
        pass
    with (
        assert_raises_reason(SetupError, match="in use"),
        run_server(pipeline, tmp_path, listen=server.address),
    ):
        pass


@pytest.mark.parametrize(
    ("config", "expected_message"),
    [
        ('listen = "0.0.0.0:50051"', "needs TLS"),
        ('lisen = "127.0.0.1:1"', "lisen"),
        ('tls_key = "a.pem"', "both"),
        ("listen: 1", "TOML"),
    ],
)
def test_invalid_config_error_states_cause(run_cli, tmp_path, config, expected_message):
    (tmp_path / "standoff.toml").write_text(config)
    status, _, stderr = run_cli("serve", "--config", "standoff.toml")
    assert status == 1
    assert expected_message in stderr


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except FileNotFoundError, ProcessLookupError:
        return False


def fetch_metrics(address):
    return build_opener(ProxyHandler({})).open(f"http://{address}").read().decode()


def test_server_survives_full_disk_and_workers_exit_when_it_is_killed(pipeline, tmp_path):
    metrics_address, data_directory = f"127.0.0.1:{find_free_port()}", tmp_path / "data"
    with (
        launch_server(
            data_directory, "--workers", "2", "--metrics-listen", metrics_address
        ) as server,
        Client(server.address, server.key) as client,
    ):
        client.create_gallery("g")
        client.enroll("g", "a-subjects-name", load_photo(SUBJECT_ID))
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (2**20, -1))
        with assert_raises_reason(StandoffError, match="disk|write"):
            client.import_templates(
                "g", [str(index) for index in range(5000)], make_unit_vectors(5000)
            )
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (-1, -1))
        assert client.import_templates("g", ["later"], make_unit_vectors(1)) == 1
        assert client.identify("g", load_photo(SUBJECT_ID, 1)).match
        metrics_text = fetch_metrics(metrics_address)
        assert 'standoff_stage_seconds_count{stage="search"}' in metrics_text
        worker_pids = list_child_pids(server.process.pid)
        assert len(worker_pids) == 2
        server.process.kill()
        wait_until(lambda: not any(map(is_running, worker_pids)))
    log = (tmp_path / "data.log").read_text()
    assert "a-subjects-name" not in log + metrics_text
    assert any("request_id" in json.loads(line) for line in log.splitlines())

    with run_server(pipeline, data_directory) as server:
        assert [subject.subject_id for subject in server.client.list_subjects("g")] == [
            "a-subjects-name",
            "later",
        ]


def test_sigterm_drains_in_flight_call_and_rejects_new_calls(tmp_path):
    metrics_address = f"127.0.0.1:{find_free_port()}"
    with (
        launch_server(
            tmp_path / "data", "--workers", "1", "--metrics-listen", metrics_address
        ) as server,
        Client(server.address, server.key) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        client.create_gallery("g")
        (worker_pid,) = list_child_pids(server.process.pid)
        os.kill(worker_pid, signal.SIGSTOP)
        in_flight_call = pool.submit(client.identify, "g", [load_photo(SUBJECT_ID, 1)] * 20)
        wait_until(lambda: "standoff_admitted_calls 1.0" in fetch_metrics(metrics_address))
        for pid in (server.process.pid, worker_pid):  # Signal both, as a service manager does.
            os.kill(pid, signal.SIGTERM)
        wait_until(lambda: "draining" in (tmp_path / "data.log").read_text())
        with (
            Client(server.address, server.key) as new_client,
            assert_raises_reason(UnavailableError),
        ):
            wait_until(lambda: new_client.list_galleries() is None)
        assert not in_flight_call.done()
        os.kill(worker_pid, signal.SIGCONT)
        assert in_flight_call.result().frames == 20
        assert server.process.wait() == 0
    assert not is_running(worker_pid)


def test_shutdown_terminates_hung_call_and_worker(pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr("standoff_server.rpc.server.DRAIN_TIMEOUT_SECONDS", 0.1)
    existing_pids = set(list_child_pids(os.getpid()))
    with ThreadPoolExecutor(1) as pool:
        with run_server(
            pipeline, tmp_path, launch_worker_process, models=MODELS_DIRECTORY
        ) as server:
            server.client.create_gallery("g")
            (worker_pid,) = set(list_child_pids(os.getpid())) - existing_pids
            os.kill(worker_pid, signal.SIGSTOP)
            long_timeout_client = server.connect(timeout=3600)
            hung_call = pool.submit(long_timeout_client.identify, "g", load_photo(SUBJECT_ID))
            wait_until(lambda: server.service.admission.admitted_count)
        assert not is_running(worker_pid)
        with long_timeout_client, assert_raises_reason(UnavailableError):
            hung_call.result()


def test_killed_worker_fails_only_its_call_and_is_replaced(tmp_path):
    metrics_address = f"127.0.0.1:{find_free_port()}"
    with (
        launch_server(
            tmp_path / "data", "--workers", "1", "--metrics-listen", metrics_address
        ) as server,
        Client(server.address, server.key, timeout=120) as client,
        ThreadPoolExecutor(3) as pool,
    ):
        client.create_gallery("g")
        client.enroll("g", SUBJECT_ID, load_photo(SUBJECT_ID))
        (worker_pid,) = list_child_pids(server.process.pid)
        idle_cpu_seconds = read_cpu_seconds(worker_pid)
        blank = encode_image(np.zeros((8000, 8000), np.uint8))
        running_call = pool.submit(client.identify, "g", [blank] * 8)
        wait_until(lambda: read_cpu_seconds(worker_pid) > idle_cpu_seconds + 0.05)
        os.kill(worker_pid, signal.SIGSTOP)
        queued_calls = [
            pool.submit(client.identify, "g", load_photo(SUBJECT_ID, 1)) for _ in range(2)
        ]
        wait_until(lambda: "standoff_admitted_calls 3.0" in fetch_metrics(metrics_address))
        os.kill(worker_pid, signal.SIGKILL)
        with assert_raises_reason(StandoffError, "WORKER_DIED"):
            running_call.result()
        assert [call.result().match.subject_id for call in queued_calls] == [SUBJECT_ID] * 2

        (worker_pid,) = list_child_pids(server.process.pid)
        os.kill(worker_pid, signal.SIGSTOP)
        unstarted_call = pool.submit(client.identify, "g", load_photo(SUBJECT_ID, 1))
        wait_until(lambda: "standoff_admitted_calls 1.0" in fetch_metrics(metrics_address))
        os.kill(worker_pid, signal.SIGKILL)
        assert unstarted_call.result().match
        assert "standoff_worker_deaths_total 2.0" in fetch_metrics(metrics_address)
        outcomes = [entry.outcome for entry in client.query_audit(action="Identify")]
        assert sorted(outcomes) == ["WORKER_DIED", "match", "match", "match"]


def test_unloadable_pack_fails_startup(pipeline, tmp_path):
    pack = write_pooling_pack(tmp_path / "pack", "face_quality", 112, 112)
    (pack / "own.onnx").unlink()
    with (
        assert_raises_reason(ModelError, match="own.onnx"),
        run_server(pipeline, tmp_path / "data", launch_worker_process, pack=[pack]),
    ):
        pass


def test_health_reflects_audit_and_worker_state(pipeline, tmp_path, monkeypatch):
    def is_serving():
        request = health_pb2.HealthCheckRequest(service=SERVICE_NAME)
        response = health_pb2_grpc.HealthStub(channel).Check(request)
        return response.status == response.SERVING

    with run_server(pipeline, tmp_path) as server, grpc.insecure_channel(server.address) as channel:
        service = server.service
        for component, attribute, value in (
            (service.store.audit, "stalled", True),
            (service.scheduler, "healthy_worker_count", 0),
        ):
            wait_until(is_serving)
            with monkeypatch.context() as patch:
                patch.setattr(type(component), attribute, property(lambda _, value=value: value))
                wait_until(lambda: not is_serving())


def test_worker_ignoring_cancellation_is_replaced(pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "_STUCK_SECONDS", 0)
    existing_pids = set(list_child_pids(os.getpid()))
    with run_server(pipeline, tmp_path, launch_worker_process, models=MODELS_DIRECTORY) as server:
        server.client.create_gallery("g")
        (worker_pid,) = set(list_child_pids(os.getpid())) - existing_pids
        os.kill(worker_pid, signal.SIGSTOP)
        monkeypatch.setattr(scheduler, "_CANCEL_TIMEOUT_SECONDS", 0.1)
        with (
            server.connect(timeout=1) as short_timeout_client,
            assert_raises_reason(DeadlineExceededError),
        ):
            short_timeout_client.identify("g", load_photo(SUBJECT_ID))
        wait_until(lambda: not server.service.is_ready)
        assert server.client.identify("g", load_photo(SUBJECT_ID)).decision == "unknown"
        assert server.service.is_ready
        assert not is_running(worker_pid)


def test_trailing_newline_is_stripped_from_secret(monkeypatch):
    monkeypatch.setenv("STANDOFF_DATABASE_URL", "postgresql://standoff@db/standoff\n")
    assert Settings().database_url.get_secret_value() == "postgresql://standoff@db/standoff"


@pytest.mark.parametrize(
    ("module", "forbidden"),
    [
        ("standoff.cli.identify", "standoff_models standoff_server cv2"),
        ("standoff_models.commands.evaluate", "grpc sqlalchemy torch"),
        ("standoff_server.commands.serve", "onnxruntime standoff_models.pipeline"),
        ("standoff_server.workers.process, standoff_server.handlers.table", "torch openvino"),
        ("standoff_server.commands.serve, standoff_server.commands.demo", "torch openvino"),
    ],
)
def test_entry_points_do_not_import_forbidden_modules(module, forbidden):
    script = f"import sys, {module}; print(*sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert not set(forbidden.split()) & set(process.stdout.split())
