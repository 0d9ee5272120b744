"""Shared test helpers: face images, an in-process gRPC server and minimal model packs."""

import asyncio
import datetime
import ipaddress
import json
import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from standoff import Client
from standoff_models.evaluation.conditions import simulate_probe
from standoff_models.imaging.directories import list_photos_by_subject
from standoff_models.packs.files import compute_sha256
from standoff_server.application import ServerApplication
from standoff_server.rpc.server import serve_grpc
from standoff_server.settings import Settings
from standoff_server.workers.fair_queue import WorkloadClass
from standoff_server.workers.process import run_worker

REPOSITORY_ROOT = Path(__file__).parent.parent
MODELS_DIRECTORY = Path(os.environ.get("STANDOFF_MODELS", REPOSITORY_ROOT / ".cache" / "models"))
FACES_DIRECTORY = REPOSITORY_ROOT / ".cache" / "faces"
PHOTO_PATHS = {
    subject_id: paths
    for subject_id, paths in list_photos_by_subject(FACES_DIRECTORY).items()
    if len(paths) >= 4
}
SUBJECT_IDS = list(PHOTO_PATHS)
ENROLLED, NON_MATED = SUBJECT_IDS[:20], SUBJECT_IDS[20:]
ADMIN_KEY = "the-tests-admin-key"
# Threads are reused because each one creates its own inference sessions.
_WORKER_THREAD_POOL = ThreadPoolExecutor(32)


def load_photo(subject_id, index=0):
    """Load a BGR photo, 180 px square with a face about 95 px wide, as `simulate_probe` expects."""
    face = cv2.resize(cv2.imread(str(PHOTO_PATHS[subject_id][index])), (112, 136))
    return cv2.copyMakeBorder(face, 22, 22, 34, 34, cv2.BORDER_REPLICATE)


def load_degraded_photo(subject_id, condition, index=1, seed=0):
    """Return the frames of a probe simulated under `condition` from one of the subject's photos."""
    return simulate_probe(load_photo(subject_id, index), condition, np.random.default_rng(seed))


def encode_image(image, suffix=".png"):
    return cv2.imencode(suffix, image)[1].tobytes()


def make_unit_vectors(count, seed=0, dimension=128):
    rows = np.random.default_rng(seed).standard_normal((count, dimension), np.float32)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def make_body_image(outfit, seed=0):
    """Generate a body crop of eight color stripes, seeded by `outfit`, with noise from `seed`."""
    stripes = np.random.default_rng(outfit).integers(0, 256, (8, 1, 3))
    noise = np.random.default_rng([outfit, seed]).normal(0, 12, (128, 64, 3))
    return np.clip(stripes.repeat(16, 0) + noise, 0, 255).astype(np.uint8)


def write_pooling_pack(directory, role, height, width):
    """Write a custom model pack whose encoder average-pools 16x16 cells; return `directory`."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        own (float[1, 3, {height}, {width}] image) => (float[1, n] features) {{
            cells = AveragePool <kernel_shape = [16, 16], strides = [16, 16]> (image)
            features = Flatten(cells)
        }}""")
    directory.mkdir(parents=True)
    onnx.save(model, directory / "own.onnx")
    entry = {
        "role": role,
        "file": "own.onnx",
        "sha256": compute_sha256(directory / "own.onnx"),
        "licence": "CC0",
        "space": "cells",
        "preprocessing": {"height": height, "width": width, "mean": [128] * 3, "std": [64] * 3},
    }
    (directory / "manifest.json").write_text(
        json.dumps({"format": 1, "name": "own", "models": [entry]})
    )
    return directory


def write_self_signed_certificate(directory, name):
    """Write a certificate for 127.0.0.1 and its private key, and return both paths."""
    key = ec.generate_private_key(ec.SECP256R1())
    now = datetime.datetime.now(datetime.UTC)
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    one_day = datetime.timedelta(1)
    alternative_names = x509.SubjectAlternativeName(
        [x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    )
    builder = x509.CertificateBuilder(
        subject, subject, key.public_key(), 1, now - one_day, now + one_day
    )
    certificate = builder.add_extension(alternative_names, False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    paths = (directory / f"{name}.crt", directory / f"{name}.key")
    paths[0].write_bytes(certificate.public_bytes(pem))
    paths[1].write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return paths


@dataclass
class RunningServer:
    address: str
    service: ServerApplication
    settings: Settings
    client: Client
    loop: asyncio.AbstractEventLoop

    def connect(self, key=ADMIN_KEY, **options):
        return Client(self.address, key, **options)


def run_on_server_loop(server, coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, server.loop).result()


def launch_worker_thread(pipeline, connection, index):
    return _WORKER_THREAD_POOL.submit(run_worker, connection, index, lambda *_: pipeline).result


@contextmanager
def run_server(pipeline, data_directory, launch_worker=None, **options):
    """Run a server whose API process and workers are threads of this process.

    Tests can therefore share loaded models and monkeypatch either side. Use `launch_server` for
    real subprocesses.
    """
    defaults = {
        "data": data_directory,
        "listen": "127.0.0.1:0",
        "api_key": ADMIN_KEY,
        "workers": 1,
        "queue": 16,
    }
    settings = Settings(**defaults | options)
    service = ServerApplication(
        settings, pipeline.registry, launch_worker or partial(launch_worker_thread, pipeline)
    )
    started, stop = Future(), threading.Event()

    async def serve_until_stopped():
        try:
            async with (
                service.run_services(),
                serve_grpc(service.dispatcher, settings, lambda: service.is_ready) as address,
            ):
                started.set_result((address, asyncio.get_running_loop()))
                await asyncio.to_thread(stop.wait)
        except Exception as error:
            started.set_exception(error)

    thread = threading.Thread(target=asyncio.run, args=(serve_until_stopped(),))
    thread.start()
    try:
        address, loop = started.result()
        with Client(address, ADMIN_KEY) as client:
            yield RunningServer(address, service, settings, client, loop)
    finally:
        stop.set()
        thread.join()


_BLOCKING_EVENTS = {}


def _block_until_released(worker, address):
    started, release = _BLOCKING_EVENTS[address]
    started.set()
    release.wait(60)


@contextmanager
def block_worker(server):
    """Block the server's only worker for the duration of the context, so that requests queue."""
    started, release = _BLOCKING_EVENTS[server.address] = threading.Event(), threading.Event()
    job = server.service.scheduler.submit(
        WorkloadClass.ADMIN, _block_until_released, server.address
    )
    future = asyncio.run_coroutine_threadsafe(job, server.loop)
    started.wait(60)
    try:
        yield
    finally:
        release.set()
        future.result()


@contextmanager
def assert_raises_reason(error_type, reason=None, match=None):
    """Assert that the block raises `error_type`, with `reason` and `match` checked if given."""
    with pytest.raises(error_type, match=match) as exc_info:
        yield
    assert reason in (None, exc_info.value.reason)


def wait_until(condition):
    """Poll `condition` until it is true, and fail after 25 seconds.

    The timeout only prevents a hang; no test may depend on execution speed.
    """
    deadline = time.monotonic() + 25
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def format_storage_flags(data_directory, database_url):
    return ["--data", data_directory, *(["--database-url", database_url] if database_url else [])]


def build_storage_flags(server):
    """Return the CLI flags that select the data directory and database of `server`."""
    url = server.settings.database_url
    return format_storage_flags(server.settings.data, url and url.get_secret_value())


def read_all_files(directory):
    """Return the concatenated bytes of every file under `directory`."""
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())
