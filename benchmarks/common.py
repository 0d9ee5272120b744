"""Helpers that the benchmarks share: pipelines, servers, process statistics and tables."""

import os
import platform
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from standoff import Client
from standoff_models.packs.registry import ModelRegistry
from standoff_models.pipeline import Pipeline
from standoff_models.runtime.devices import get_core_count
from standoff_models.runtime.sessions import Runtime
from standoff_server.commands.launch import launch_server

MODELS_DIRECTORY = Path(
    os.environ.get("STANDOFF_MODELS", Path(__file__).parent.parent / ".cache" / "models")
)


def create_pipeline(*packs, without=()):
    """Return an in-process pipeline on `packs`, with the model roles in `without` removed."""
    registry = ModelRegistry(packs, MODELS_DIRECTORY)
    for role in without:
        del registry.entries[role]
    return Pipeline(registry, Runtime.from_device())


@contextmanager
def start_server(*flags):
    """Start a server on a temporary data directory, and yield it with a client."""
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        launch_server(
            Path(temporary_directory) / "data", "--models", MODELS_DIRECTORY, *flags
        ) as server,
        Client(server.address, server.key) as client,
    ):
        yield server, client


def list_child_pids(pid):
    """Return the pids of the direct children of `pid`."""
    children = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # The process exited during the scan.
            if int(stat.read_text().rpartition(")")[2].split()[1]) == pid:
                children.append(int(stat.parent.name))
    return children


def _read_megabytes(pid, file, field):
    return int(Path(f"/proc/{pid}/{file}").read_text().split(f"\n{field}:")[1].split()[0]) / 1024


def read_resident_megabytes(process, peak=False):
    """Return the proportional set size of `process` and its children, in MB.

    Shared pages count once. The kernel records peaks per process, so with `peak` the result is an
    upper bound: the sum of each process's peak.
    """
    pids = [process.pid, *list_child_pids(process.pid)]
    total = sum(_read_megabytes(pid, "smaps_rollup", "Pss") for pid in pids)
    for pid in pids if peak else ():
        total += _read_megabytes(pid, "status", "VmHWM") - _read_megabytes(pid, "status", "VmRSS")
    return total


def read_cpu_seconds(pid, thread=None):
    """Return the user and system CPU time of `pid`, or of its thread `thread`."""
    stat = Path(f"/proc/{pid}/task/{thread}/stat" if thread else f"/proc/{pid}/stat")
    fields = stat.read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def describe_hardware():
    cpu_info = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    name = cpu_info.partition("model name")[2].partition(":")[2].partition("\n")[0].strip()
    instruction_sets = (
        ("avx512_vnni", "AVX-512 VNNI"),
        ("avx_vnni", "AVX2 VNNI"),
        ("avx512f", "AVX-512 without VNNI"),
        ("avx2", "AVX2 without VNNI"),
    )
    instruction_set = next((label for flag, label in instruction_sets if flag in cpu_info), "")
    return f"{get_core_count()} cores, {name or platform.machine()}, {instruction_set}"


def print_row(*cells):
    """Print one row of a Markdown table."""
    print(
        "| " + " | ".join(f"{c:.1f}" if isinstance(c, float) else str(c) for c in cells) + " |",
        flush=True,
    )


def print_header(*cells):
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))
