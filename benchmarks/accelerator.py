"""The inference process's own cost, with a simulated accelerator in place of a GPU.

The process, its batcher and its protocol are real. Each caller is a thread with its own connection,
as a worker has.
"""

import argparse
import os
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks import common, results
from benchmarks.load import Workload, run_load
from standoff_models.detection.people import InputImage
from standoff_models.matching.galleries import InMemoryGallery
from standoff_models.matching.searches import SearchParameters
from standoff_models.modalities import Modality
from standoff_models.packs.roles import Role
from standoff_models.runtime.bound_graphs import BoundSession
from standoff_models.runtime.sessions import PIXELS_INPUT
from standoff_server.inference.accelerators import Accelerator
from standoff_server.inference.client import InferenceClient
from standoff_server.inference.pool import InferenceProcess
from standoff_server.inference.protocol import AcceleratorSpec, Command
from standoff_server.settings import Settings

BATCH_SECONDS, CHIP_SECONDS = 0.001, 0.00003
CHIP = np.zeros((1, 112, 112, 3), np.uint8)
PROBE_INPUTS = {  # the networks of a clean probe
    Role.FACE_DETECTOR: np.zeros((1, 128, 128, 3), np.uint8),
    Role.FACE_QUALITY: CHIP,
    Role.FACE_ENCODER: CHIP,
}
COLUMNS = (
    ("Simulated", "{label}"),
    ("Probes a second", "{rate:.0f}"),
    ("Mean batch size", "{batch_size:.1f}"),
    ("Inference process, ms of CPU a probe", "{cpu_ms:.3f}"),
    ("Median ms a request, beyond the accelerator's", "{overhead_ms:.2f}"),
)


class SimulatedSession(BoundSession):
    """Computes its first outputs, for the self-test. Later runs sleep, and repeat them."""

    _outputs = None

    def run_inputs(self, inputs):
        if self._outputs is None:
            self._outputs = super().run_inputs(inputs)
        else:  # Padding is charged too.
            time.sleep(BATCH_SECONDS + CHIP_SECONDS * len(inputs[PIXELS_INPUT]))
        return self._outputs


class SimulatedAccelerator(Accelerator):
    def should_preload(self, role):
        return role in PROBE_INPUTS

    def create_session(self, graph, provider):
        return SimulatedSession(graph, provider)


def measure_row(process, label, roles, caller_count, seconds):
    clients = [InferenceClient(process.connector) for _ in range(caller_count)]
    idle_networks = [
        {role: client.open_network(role, False) for role in roles} for client in clients
    ]

    def run_probe(_):
        networks = idle_networks.pop()
        for role, network in networks.items():
            network(PROBE_INPUTS[role])
        idle_networks.append(networks)

    before = process.run_command(Command.GET_STATISTICS)
    timing = run_load(run_probe, [None], caller_count, seconds)
    after = process.run_command(Command.GET_STATISTICS)
    batch_counts, row_counts, cpu_seconds = (a - b for a, b in zip(after, before, strict=True))
    row = {
        "label": label,
        "rate": timing.rate,
        "batch_size": row_counts.total() / batch_counts.total(),
        "cpu_ms": 1000 * cpu_seconds / row_counts[Role.FACE_ENCODER],
    }
    if caller_count == 1:
        request_seconds = np.median(timing.latencies) / len(roles)
        row["overhead_ms"] = 1000 * (request_seconds - BATCH_SECONDS - CHIP_SECONDS)
    return row


class TimedNetwork:
    """Adds the CPU time of each call of `network` to `durations`."""

    def __init__(self, network, durations):
        self._network, self._durations = network, durations

    def __call__(self, *inputs):
        start = time.thread_time()
        outputs = self._network(*inputs)
        self._durations.append(time.thread_time() - start)
        return outputs


def measure_worker_milliseconds(faces_directory):
    """Return the CPU time that encoding and searching a clean probe takes outside its networks."""
    workload, durations = Workload(common.create_pipeline(), faces_directory, 100), []
    pipeline = common.create_pipeline()
    for role in (*PROBE_INPUTS, Role.FACE_ADAPTER, Role.FACE_TILT):
        pipeline.networks.loaded[role] = TimedNetwork(pipeline.networks[role], durations)
    distractors = workload.simulate_distractors(1000 - len(workload.templates), 0)
    templates = np.vstack([workload.templates, distractors])
    galleries = {Modality.FACE: InMemoryGallery(templates, np.arange(1000), [None] * 1000)}
    probe_seconds = []
    for photo in workload.clean:
        durations.clear()
        start = time.thread_time()
        probe = pipeline.encode_probe(Modality.FACE, [InputImage(photo)])
        pipeline.identify([probe], galleries, SearchParameters())
        probe_seconds.append(time.thread_time() - start - sum(durations))
    return 1000 * np.median(probe_seconds)


def describe_ceiling(probe_row, worker_ms, core_count=16):
    """Return the rate at which each stage saturates, with one core each for two processes."""
    worker_count = core_count - 2
    accelerator_ms = 1000 * len(PROBE_INPUTS) * (BATCH_SECONDS / worker_count + CHIP_SECONDS)
    serial_ms = worker_ms + 1000 * len(PROBE_INPUTS) * (BATCH_SECONDS + CHIP_SECONDS)
    return (
        f"Derived for {core_count} cores, in clean probes a second. The inference process "
        f"saturates at {1000 / probe_row['cpu_ms']:,.0f}, and the accelerator at "
        f"{1000 / accelerator_ms:,.0f} with batches of {worker_count}. A worker's pipeline takes "
        f"{worker_ms:.2f} ms outside the networks, and it waits for each batch, so "
        f"{worker_count} workers that take one probe at a time reach at most "
        f"{1000 * worker_count / serial_ms:,.0f}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faces", help="DIRECTORY/<person>/<photos>")
    parser.add_argument("--seconds", type=float, default=3, help="duration of each row")
    parser.add_argument("--write", action="store_true", help="update docs/benchmarks.md")
    args = parser.parse_args()
    search_path = [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    spec = AcceleratorSpec(
        "the simulated accelerator",
        "benchmarks.accelerator:SimulatedAccelerator",
        {"PYTHONPATH": os.pathsep.join(search_path)},
    )
    with closing(InferenceProcess(spec, Settings(models=common.MODELS_DIRECTORY))) as process:
        rows = [
            measure_row(process, label, roles, caller_count, args.seconds)
            for label, roles, caller_count in (
                ("64 callers: encoder only", [Role.FACE_ENCODER], 64),
                ("64 callers: detector, quality and encoder", PROBE_INPUTS, 64),
                ("14 callers: the same", PROBE_INPUTS, 14),
                ("One caller: the same", PROBE_INPUTS, 1),
            )
        ]
    ceiling = describe_ceiling(rows[2], measure_worker_milliseconds(args.faces))
    results.report_result("accelerator", COLUMNS, rows, [ceiling], write=args.write)


if __name__ == "__main__":
    main()
