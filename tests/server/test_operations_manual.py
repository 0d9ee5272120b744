"""Behavior documented in docs/operations.md that no other test module covers."""

import argparse
import base64
import re
import subprocess
import sys

import grpc
import pytest
from google.protobuf.json_format import ParseDict
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client import generate_latest

from benchmarks.postgres import find_free_port
from standoff.v1 import standoff_pb2 as pb
from standoff.v1.standoff_pb2_grpc import StandoffServiceStub
from standoff_server import settings
from standoff_server.rpc.server import SERVICE_NAME
from standoff_server.services.api_keys import ROLES
from standoff_server.store.audit import Involvement
from tests.support import (
    ADMIN_KEY,
    ENROLLED,
    REPOSITORY_ROOT,
    encode_image,
    load_photo,
    make_unit_vectors,
    run_server,
    wait_until,
)

MANUAL = (REPOSITORY_ROOT / "docs" / "operations.md").read_text()


def test_manual_lists_every_flag_role_involvement_and_metric(server):
    parser = argparse.ArgumentParser(add_help=False)
    settings.add_flags(parser)
    for term in (*re.findall(r"--[a-z-]+", parser.format_usage()), *ROLES, *Involvement):
        assert f"`{term}`" in MANUAL
    exported_metrics = re.findall(r"# TYPE (standoff_\w+)", generate_latest().decode())
    documented_metrics = re.findall(r"`(standoff_\w+)`", MANUAL)
    assert set(documented_metrics) == {
        name for name in exported_metrics if not name.endswith("_created")
    }


def test_settings_precedence_is_flag_then_environment_then_file(tmp_path, monkeypatch):
    (tmp_path / "file").write_text('workers = 1\nqueue = 1\nlog-level = "ERROR"')
    monkeypatch.setenv("STANDOFF_WORKERS", "2")
    monkeypatch.setenv("STANDOFF_QUEUE", "2")
    parser = argparse.ArgumentParser()
    settings.add_flags(parser)
    arguments = parser.parse_args(["--config", str(tmp_path / "file"), "--workers", "3"])
    resolved = settings.load_settings(arguments)
    assert (resolved.workers, resolved.queue, resolved.log_level) == (3, 2, "ERROR")


def test_health_port_and_erasure_log_path_are_configurable(pipeline, tmp_path):
    address, log_path = f"127.0.0.1:{find_free_port()}", tmp_path / "elsewhere.log"
    with (
        run_server(
            pipeline, tmp_path / "data", health_listen=address, erasure_log=log_path
        ) as server,
        grpc.insecure_channel(address) as channel,
    ):
        check, request = health_pb2_grpc.HealthStub(channel).Check, health_pb2.HealthCheckRequest
        serving_status = health_pb2.HealthCheckResponse.SERVING
        wait_until(lambda: check(request(service=SERVICE_NAME)).status == serving_status)
        server.client.create_gallery("g")
        server.client.import_templates("g", ["a"], make_unit_vectors(1))
        pseudonym = server.client.get_subject("g", "a").pseudonym
        server.client.delete_subject("g", "a")
        assert log_path.read_text().split() == ["subject", pseudonym]


def test_grpcurl_requests_work_and_errors_carry_request_id(server, gallery):
    def make_image_json(index):
        return {"encoded": base64.b64encode(encode_image(load_photo(ENROLLED[0], index))).decode()}

    with grpc.insecure_channel(server.address) as channel:

        def call_rpc(method, **fields):
            request = ParseDict({"gallery": gallery, **fields}, getattr(pb, f"{method}Request")())
            headers = [("authorization", f"Bearer {ADMIN_KEY}")]
            return getattr(StandoffServiceStub(channel), method)(request, metadata=headers)

        call_rpc("Enroll", subject_id="s01", photos=[make_image_json(0)])
        assert (
            call_rpc("Identify", frames=[make_image_json(1)]).results[0].candidates[0].subject_id
            == "s01"
        )
        with pytest.raises(grpc.RpcError) as exc_info:
            call_rpc("CreateGallery")
    (entry,) = server.client.query_audit(gallery=gallery, outcome="ALREADY_EXISTS")
    assert dict(exc_info.value.trailing_metadata())["standoff-request-id"] == entry.request_id


IMPORT_HOOK_SCRIPT = """
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)

def report(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)

sys.addaudithook(report)
import standoff_models.pipeline
"""


def test_onnx_runtime_telemetry_is_disabled_before_import():
    assert subprocess.check_output([sys.executable, "-c", IMPORT_HOOK_SCRIPT]).strip() == b"1"
