"""A temporary PostgreSQL cluster on loopback, for the soak trials and the tests."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import psycopg


def find_bin_directory():
    """Return PostgreSQL's bin directory, or None if it is not installed."""
    candidates = [*Path("/usr/lib/postgresql").glob("*/bin/initdb"), shutil.which("initdb")]
    return Path(candidates[0]).parent if candidates[0] else None


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class PostgresCluster:
    def __init__(self, directory, fsync):
        self._fsync = "on" if fsync else "off"
        self._directory, self._port, self._numbers = directory, find_free_port(), count()
        self._prefix = []
        if os.geteuid() == 0:
            # It refuses to run as root. Popen's own `user` forks, which gRPC's threads can crash.
            self._prefix = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
            os.chown(directory, 65534, 65534)
        self._run_program("initdb", "--no-sync", "-A", "trust", "-U", "standoff", "-E", "UTF8")

    def _run_program(self, program, *arguments):
        command = [
            *self._prefix,
            find_bin_directory() / program,
            "-D",
            self._directory / "data",
            *arguments,
        ]
        subprocess.run(command, check=True, cwd="/", stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-p {self._port} -h 127.0.0.1 -k {self._directory} -c fsync={self._fsync}"
        self._run_program("pg_ctl", "start", "-o", options, "-l", self._directory / "log")

    def crash(self):
        self._run_program("pg_ctl", "stop", "-m", "immediate")

    def save_snapshot(self):
        """Copy the whole cluster, as a standby that then stops replicating would hold it."""
        self._run_program("pg_ctl", "stop", "-m", "fast")
        self._copy_directory("data", "copy")
        self.start()

    def restore_snapshot(self):
        """Replace the cluster with the snapshot, as a failover to that standby does."""
        self.crash()
        self._copy_directory("copy", "data")
        self.start()

    def _copy_directory(self, source, target):
        shutil.rmtree(self._directory / target, ignore_errors=True)
        subprocess.run(["cp", "-a", self._directory / source, self._directory / target], check=True)

    def create_database(self):
        server = f"postgresql://standoff@127.0.0.1:{self._port}"
        name = f"d{next(self._numbers)}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"


@contextmanager
def start_cluster(fsync=True):
    """Start a cluster and yield it.

    Without `fsync` it is much faster, and still loses nothing if only PostgreSQL crashes.
    """
    with tempfile.TemporaryDirectory() as directory:
        cluster = PostgresCluster(Path(directory), fsync)
        cluster.start()
        try:
            yield cluster
        finally:
            cluster.crash()
