"""Helpers that the trials share: servers, faces, and statistics over a server's processes."""

import os
import subprocess
import sys
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np

from benchmarks import common
from benchmarks.load import Workload
from standoff import Client
from standoff_models.arrays import l2_normalize
from standoff_models.imaging.directories import list_photos_by_subject
from standoff_server.commands.launch import launch_server
from standoff_server.store.repositories.api_keys import generate_secret

API_KEY = generate_secret()
LONG_TIMEOUT = 600  # seconds, for calls whose time is not what a trial checks


class TrialContext:
    directory: Path  # new for each trial

    def __init__(self, faces):
        self._faces = faces

    @cached_property
    def workload(self):
        return Workload(common.create_pipeline(), self._faces, max_subjects=200)

    def list_photos(self, count):
        """Return `count` (person, file) pairs, of as many distinct people as the directory has."""
        people = list_photos_by_subject(self._faces)
        listed = [(index, name, file) for name in people for index, file in enumerate(people[name])]
        return [(name, file) for _, name, file in sorted(listed)[:count]]

    @contextmanager
    def start_server(self, name="data", *flags, timeout=LONG_TIMEOUT):
        """Start a server on the data directory `name`, and yield it with a client."""
        with (
            launch_server(
                self.directory / name, "--models", common.MODELS_DIRECTORY, *flags, key=API_KEY
            ) as server,
            Client(server.address, API_KEY, timeout=timeout) as client,
        ):
            yield server, client

    def start_command(self, server, *arguments):
        return subprocess.Popen(
            [sys.executable, "-m", "standoff", *arguments, "--server", server.address],
            cwd=self.directory,
            env=os.environ | {"STANDOFF_API_KEY": API_KEY},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )


def generate_templates(count, dimension, seed):
    return l2_normalize(np.random.default_rng(seed).standard_normal((count, dimension), np.float32))


def fill_gallery(client, gallery, count, dimension=128, modality="face"):
    """Create `gallery` with `count` random templates, one per subject."""
    client.create_gallery(gallery)
    step = 2**22 // dimension
    for start in range(0, count, step):
        block = generate_templates(min(step, count - start), dimension, start)
        names = [str(start + index) for index in range(len(block))]
        client.import_templates(gallery, names, block, modality=modality)


def list_server_pids(server):
    """Return the pid of the API process, then those of its workers."""
    return [server.process.pid, *common.list_child_pids(server.process.pid)]


def read_server_cpu_seconds(server):
    return sum(map(common.read_cpu_seconds, list_server_pids(server)))


def read_megabytes(server):
    return round(common.read_resident_megabytes(server.process))


def read_peak_megabytes(server):
    return round(common.read_resident_megabytes(server.process, peak=True))


def reset_memory_peaks(server):
    for pid in list_server_pids(server):
        Path(f"/proc/{pid}/clear_refs").write_text("5")
