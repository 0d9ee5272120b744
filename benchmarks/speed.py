"""Throughput and latency through gRPC, compared with OpenCV and flat FAISS in process."""

import argparse
import io
import itertools
import os
import queue
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import Lock

import cv2
import faiss
import numpy as np

from benchmarks import common, results
from benchmarks.baseline import OpenCvPipeline
from benchmarks.load import LoadTiming, Workload, run_load
from standoff import Client
from standoff_models.detection.people import InputImage
from standoff_models.errors import FaceNotFoundError
from standoff_models.evaluation.trials import map_parallel
from standoff_models.imaging.images import read_image
from standoff_models.modalities import Modality
from standoff_models.packs.roles import Role
from standoff_models.runtime.devices import get_core_count
from standoff_server.commands.launch import ServerProcess, launch_server

IMPORT_BLOCK_SIZE = 100_000
ROUNDS = 3
BATCH = 64  # what the SDK sends in one call
AGREEMENT_PROBE_COUNT = 200


def list_columns(args):
    return (
        (f"{args.callers} callers", "{label}"),
        ("Calls a second", "{rate:.1f}"),
        ("p50 / p99, ms", "{p50_ms:.1f} / {p99_ms:.0f}"),
        ("Baseline", "{baseline_rate:.1f}"),
        ("Ratio", "{baseline_ratio:.2f} ({baseline_low:.1f}-{baseline_high:.1f})"),
        (f"Ratio to {args.against}", "{other_ratio:.2f} ({other_low:.1f}-{other_high:.1f})"),
        ("API process, ms a probe", "{api_ms:.2f} ({loop_ms:.2f})"),
        (f"The same at {args.against}", "{other_api_ms:.2f}"),
    )


@dataclass(frozen=True)
class Target:
    """A running server, and a client of it."""

    server: ServerProcess
    client: Client

    def read_api_cpu_seconds(self):
        """Return the CPU seconds of the API process, and of its event loop thread."""
        pid = self.server.process.pid
        return np.array([common.read_cpu_seconds(pid, thread) for thread in (None, pid)])


@contextmanager
def start_target(data_directory, flags, commit=None):
    """Start a server of this checkout, or of `commit`."""
    with tempfile.TemporaryDirectory() as checkout:
        environment = {}
        if commit:
            packages = ("client", "models", "server")
            archive = io.BytesIO(results.run_git("archive", commit, *packages))
            with tarfile.open(fileobj=archive) as files:
                files.extractall(checkout)
            environment["PYTHONPATH"] = os.pathsep.join(f"{checkout}/{name}" for name in packages)
        with (
            launch_server(data_directory, *flags, environment=environment) as server,
            Client(server.address, server.key) as client,
        ):
            yield Target(server, client)


def compare_rates(prefix, rounds, other_rounds):
    """Return the result fields of `other_rounds`, with the ratio of rates and its range."""
    ratios = [timing.rate / other.rate for timing, other in zip(rounds, other_rounds, strict=True)]
    other_rate = LoadTiming.merge_rounds(other_rounds).rate
    return {
        f"{prefix}_rate": other_rate,
        f"{prefix}_ratio": LoadTiming.merge_rounds(rounds).rate / other_rate,
        f"{prefix}_low": min(ratios),
        f"{prefix}_high": max(ratios),
    }


def split_batches(items, size):
    cycled = itertools.cycle(items)
    return [list(itertools.islice(cycled, size)) for _ in range(0, len(items), size)]


def build_flat_index(*blocks):
    index = faiss.IndexFlatIP(blocks[0].shape[1])
    for block in blocks:
        index.add(block)
    return index


class SpeedComparison:
    def __init__(self, args):
        self.args, self._idle = args, queue.SimpleQueue()
        self.targets = []  # this checkout's server, then the other commit's if there is one
        self.rows = []
        for _ in range(get_core_count()):
            self._idle.put(OpenCvPipeline())

    def time_baseline(self, call, items, callers, seconds, first, set_thread_count):
        def call_with_pipeline(item):
            faiss.omp_set_num_threads(get_core_count() // callers)
            call(pipeline := self._idle.get(), item)
            self._idle.put(pipeline)

        set_thread_count(get_core_count() // callers)
        timing = run_load(call_with_pipeline, items, callers, seconds, first)
        set_thread_count(1)
        return timing

    def compare_calls(
        self,
        label,
        items,
        standoff_call,
        baseline_call=None,
        callers=None,
        set_thread_count=cv2.setNumThreads,
        batch=1,
    ):
        """Time `standoff_call` on each target and `baseline_call` in turns, and record a row.

        The baseline is the faster of one caller on all cores, and a caller for each core. With
        `batch`, `standoff_call` takes a list of that many items, and its rate is in items.
        """
        callers, seconds = callers or self.args.callers, self.args.seconds / ROUNDS
        baseline_rounds = {count: [] for count in (1, min(callers, get_core_count()))}
        target_rounds = [[] for _ in self.targets]
        call_counters = [itertools.count() for _ in self.targets]
        api_seconds = np.zeros((len(self.targets), 2))
        calls = items if batch == 1 else split_batches(items, batch)

        def call_and_count(index, item):
            next(call_counters[index])
            standoff_call(self.targets[index].client, item)

        for first in np.linspace(0, len(items), ROUNDS, endpoint=False, dtype=int):
            for caller_count, rounds in baseline_rounds.items() if baseline_call else ():
                rounds.append(
                    self.time_baseline(
                        baseline_call, items, caller_count, seconds / 2, first, set_thread_count
                    )
                )
            for index, target in enumerate(self.targets):
                api_seconds[index] -= target.read_api_cpu_seconds()
                call = partial(call_and_count, index)
                timing = run_load(call, calls, callers, seconds, first // batch)
                target_rounds[index].append(replace(timing, batch=batch))
                api_seconds[index] += target.read_api_cpu_seconds()
        api_ms = 1000 * api_seconds / [[next(counter) * batch] for counter in call_counters]
        timing = LoadTiming.merge_rounds(target_rounds[0])
        p50_ms, p99_ms = np.percentile(timing.latencies, (50, 99)) * 1000
        row = {"label": label, "rate": timing.rate, "p50_ms": p50_ms, "p99_ms": p99_ms}
        row |= {"api_ms": api_ms[0, 0], "loop_ms": api_ms[0, 1]}
        if baseline_call:
            fastest = max(baseline_rounds.values(), key=lambda r: LoadTiming.merge_rounds(r).rate)
            row |= compare_rates("baseline", target_rounds[0], fastest)
        if len(self.targets) > 1:
            row |= compare_rates("other", *target_rounds) | {"other_api_ms": api_ms[1, 0]}
        self.rows.append(row)
        print(f"{label}: {timing}", flush=True)

    def compare_identify(self, label, index, probes, callers=None, batch=1):
        def baseline_call(opencv, frames):
            index.search(opencv.encode_track(frames)[None], 5)

        def standoff_call(client, item):
            (client.identify if batch == 1 else client.identify_many)("g", item)

        self.compare_calls(label, probes, standoff_call, baseline_call, callers, batch=batch)

    def compare_clean_identify(self, size, index, workload):
        clean = [[probe] for probe in workload.clean]
        self.compare_identify(f"Identify, {size:,} templates", index, clean)
        self.compare_identify("The same, one caller", index, clean, callers=1)
        label = f"The same, `identify_many` of {BATCH}"
        self.compare_identify(label, index, clean, callers=get_core_count(), batch=BATCH)

    def report_rows(self, name, notes):
        rows, self.rows = self.rows, []
        results.report_result(name, list_columns(self.args), rows, notes, write=self.args.write)


def compare_enrollment(comparison, workload):
    """Enroll each photo as a new person, with every check. Each pass fills a new gallery."""
    counters, lock = {target.client: itertools.count() for target in comparison.targets}, Lock()

    def enroll_next_photo(client, _):
        with lock:
            gallery_number, index = divmod(next(counters[client]), len(workload.enrolled))
            if not index:
                client.create_gallery(f"bulk-{gallery_number}")
        client.enroll(f"bulk-{gallery_number}", str(index), workload.enrolled[index])

    comparison.compare_calls(
        "Enrollment",
        workload.enrolled,
        enroll_next_photo,
        lambda pipeline, photo: build_flat_index(pipeline.encode_track([photo])[None]),
    )


def report_faces(comparison, workload):
    index = build_flat_index(
        workload.templates, workload.simulate_distractors(1000 - len(workload.names), 0)
    )
    comparison.compare_clean_identify(1000, index, workload)
    if comparison.args.quick:
        return
    for condition, max_subjects in (
        ("near", 100),
        ("far", 100),
        ("tilt-heavy", 100),
        ("track", 30),
    ):
        probes = workload.simulate_condition(condition, max_subjects)
        comparison.compare_identify(f"Simulated {condition}", index, probes)
    comparison.compare_identify(
        "1080p, 1 face", index, [[workload.render_scene(1, seed)] for seed in range(12)]
    )
    comparison.compare_calls(
        "1080p, 20 faces",
        [workload.render_scene(20, seed) for seed in range(6)],
        lambda client, frame: client.identify_all("g", frame),
        lambda pipeline, frame: index.search(
            np.array(pipeline.encode_file(frame, all_faces=True)), 5
        ),
    )
    comparison.compare_calls(
        "Verify, two images",
        list(zip(workload.clean, workload.enrolled, strict=True)),
        lambda client, pair: client.verify(*pair),
        lambda pipeline, pair: pipeline.encode_track(pair[:1]) @ pipeline.encode_track(pair[1:]),
    )
    comparison.compare_calls(
        "Simulated thermal",
        workload.simulate_thermal(50),
        lambda client, frame: client.identify("g", frame, modality="thermal"),
    )
    compare_enrollment(comparison, workload)


def report_bodies(comparison, workload, pipeline):
    """Time body Identify. Timing does not depend on content, so photo strips serve as crops."""
    import torch

    from standoff_models.runtime import resnet
    from standoff_models.training.networks.onnx_module import OnnxModule

    entry = pipeline.registry.entries[Role.BODY_ENCODER]
    graph = resnet.build_backbone(pipeline.registry.resolve_weights(entry))
    backbone = OnnxModule(graph, entry.model.preprocessing, return_activations=False).eval()
    crops = [cv2.imencode(".jpg", image[26:154, 58:122])[1].tobytes() for image in workload.images]

    def search_with_torch(_, crop):
        with torch.inference_mode():
            stage = backbone(torch.from_numpy(read_image(crop)).permute(2, 0, 1)[None].float())[-1]
            index.search(
                torch.nn.functional.adaptive_avg_pool2d(stage, (4, 1)).flatten(1).numpy(), 5
            )

    for target in comparison.targets:
        target.client.create_gallery("bodies")
        for position, crop in enumerate(crops[:200]):
            target.client.enroll("bodies", str(position), crop, modality="body", insist=True)
    index = build_flat_index(np.ones((len(crops[:200]), 4096), np.float32))
    comparison.compare_calls(
        "Body, against eager PyTorch",
        crops,
        lambda client, crop: client.identify("bodies", crop, modality="body"),
        search_with_torch,
        set_thread_count=torch.set_num_threads,
    )


def time_commands(server, workload, directory):
    """Return a sentence with the median durations of a remote and an embedded command."""
    (directory / "a.jpg").write_bytes(workload.clean[0])
    (directory / "b.jpg").write_bytes(workload.enrolled[0])
    environment = os.environ | {
        "STANDOFF_API_KEY": server.key,
        "STANDOFF_SERVER": server.address,
        "STANDOFF_MODELS": str(common.MODELS_DIRECTORY.resolve()),
    }

    def run_command(arguments):
        command = [sys.executable, "-m", "standoff", *arguments.split()]
        subprocess.run(command, cwd=directory, env=environment, check=True, capture_output=True)

    remote, local = (
        np.median(run_load(run_command, [arguments], 1, seconds).latencies)
        for arguments, seconds in (
            ("identify a.jpg --gallery g", 2),
            ("verify a.jpg b.jpg --local", 6),
        )
    )
    return (
        f"Start-up included, `standoff identify` takes {remote:.2f} s, and "
        f"`standoff verify --local` {local:.2f} s."
    )


def measure_agreement(client, pipeline, index, get_subject_id, probes, modality=Modality.FACE):
    """Return the fraction of `probes` whose rank-1 candidate equals that of an exact search."""

    def is_same_rank1(probe):
        with suppress(FaceNotFoundError):
            template = pipeline.encode_probe(modality, [InputImage(probe)]).template
            exact = index.search(template[None], 1)[1].item()
            result = client.identify("g", probe, modality=modality, rerank=False)
            return result.candidates[0].subject_id == get_subject_id(exact)

    return np.mean(
        [item for item in map_parallel(is_same_rank1, probes, "Comparing") if item is not None]
    )


def report_small_gallery(comparison, workload, pipeline, directory, flags):
    with ExitStack() as stack:
        comparison.targets = [
            stack.enter_context(start_target(directory / f"small-{index}", flags, commit))
            for index, commit in enumerate(dict.fromkeys([None, comparison.args.against]))
        ]
        server, notes = comparison.targets[0].server, []
        idle_megabytes = common.read_resident_megabytes(server.process)
        distractors = workload.simulate_distractors(1000 - len(workload.names), 0)
        for target in comparison.targets:
            workload.enroll_subjects(target.client, "g")
            target.client.import_templates("g", [*map(str, range(len(distractors)))], distractors)
        report_faces(comparison, workload)
        if not comparison.args.quick:
            report_bodies(comparison, workload, pipeline)
            notes.append(time_commands(server, workload, directory))
        notes.append(
            f"The models ran on {comparison.targets[0].client.info().device}. The idle server "
            f"holds {idle_megabytes:.0f} MB at its start, and "
            f"{common.read_resident_megabytes(server.process):.0f} MB after these rows."
        )
    comparison.report_rows("speed", notes)


def measure_large_gallery(comparison, workload, pipeline, data, flags, size):
    """Record the rows of a gallery of `size` templates, and return a note on its other costs."""
    # Above this size, the baseline's flat index and the server do not both fit in memory.
    compared = size <= 2_000_000
    with start_target(data, flags) as target:
        comparison.targets, server, client = [target], target.server, target.client
        workload.enroll_subjects(client, "g")
        enrolled, import_seconds = client.export_templates("g"), 0.0
        index = build_flat_index(enrolled.vectors)
        for start in range(len(enrolled.subject_ids), size, IMPORT_BLOCK_SIZE):
            block = workload.simulate_distractors(min(IMPORT_BLOCK_SIZE, size - start), start)
            names = [str(start + position) for position in range(len(block))]
            started = time.monotonic()
            client.import_templates("g", names, block)
            import_seconds += time.monotonic() - started
            if compared:
                index.add(block)
        if compared:
            comparison.compare_clean_identify(size, index, workload)
        else:
            comparison.compare_calls(
                f"Identify, {size:,} templates",
                workload.clean,
                lambda client, probe: client.identify("g", probe),
            )

        def get_subject_id(position):
            return (
                enrolled.subject_ids[position]
                if position < len(enrolled.subject_ids)
                else str(position)
            )

        notes = []
        checked = compared and not comparison.args.quick
        for condition in ("clean", "far", "tilt-heavy") if checked else ():
            probes = [
                frames[0]
                for frames in workload.simulate_condition(condition, AGREEMENT_PROBE_COUNT)
            ]
            notes.append(
                f"{condition} "
                f"{measure_agreement(client, pipeline, index, get_subject_id, probes):.1%}"
            )
        if checked:
            agreement = measure_agreement(
                client,
                pipeline,
                index,
                get_subject_id,
                workload.simulate_thermal(AGREEMENT_PROBE_COUNT),
                Modality.THERMAL,
            )
            notes.append(f"thermal {agreement:.1%}")
        memory = [common.read_resident_megabytes(server.process, peak) for peak in (False, True)]
    started = time.monotonic()
    with start_target(data, flags) as target:
        target.client.identify("g", workload.clean[0])
        restart = time.monotonic() - started
    return (
        f"{size:,} templates: import {import_seconds:.0f} s, restart {restart:.1f} s, resident "
        f"{memory[0]:.0f} MB (peak {memory[1]:.0f}). Same first candidate as exact search: "
        f"{', '.join(notes) or 'not measured'}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faces", help="DIRECTORY/<person>/<photos>")
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda")
    parser.add_argument("--callers", type=int, default=8, help="threads that call at once")
    parser.add_argument("--seconds", type=float, default=10, help="duration of each row")
    parser.add_argument(
        "--sizes",
        type=int,
        nargs="*",
        default=[1_000_000, 10_000_000],
        help="template counts of the large galleries",
    )
    parser.add_argument("--quick", action="store_true", help="only the clean Identify rows")
    parser.add_argument("--large-only", action="store_true", help="leave out the small gallery")
    parser.add_argument("--against", metavar="COMMIT", help="take turns with a server of COMMIT")
    parser.add_argument("--write", action="store_true", help="update docs/benchmarks.md")
    args = parser.parse_args()
    pipeline = common.create_pipeline()
    flags = ("--models", common.MODELS_DIRECTORY, "--device", args.device)
    comparison, workload = SpeedComparison(args), Workload(pipeline, args.faces)
    with tempfile.TemporaryDirectory() as directory:
        if not args.large_only:
            report_small_gallery(comparison, workload, pipeline, Path(directory), flags)
        notes = [
            measure_large_gallery(
                comparison, workload, pipeline, Path(directory) / str(size), flags, size
            )
            for size in args.sizes
        ]
        if notes:
            comparison.report_rows("large-galleries", notes)


if __name__ == "__main__":
    main()
