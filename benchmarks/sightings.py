"""The record of sightings: the latency of a page, and the memory of a CSV export.

The sightings are synthetic: 100 days of 2,000 subjects at 40 cameras, in an encrypted database.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from itertools import batched
from pathlib import Path
from statistics import median

from benchmarks import postgres
from benchmarks.common import MODELS_DIRECTORY, describe_hardware, print_header, print_row
from standoff import Client
from standoff_server.commands.launch import launch_server
from standoff_server.settings import Settings
from standoff_server.store.repositories import galleries
from standoff_server.store.repositories.matches import MatchDetails, NewMatch, SightingSpan
from standoff_server.store.store import Store

FIRST_DAY, DURATION = datetime(2026, 1, 1, tzinfo=UTC), timedelta(days=100)
SUBJECT_IDS = [f"person-{number}" for number in range(2000)]
DAY = {"since": FIRST_DAY + timedelta(days=10), "until": FIRST_DAY + timedelta(days=11)}
QUERIES = {
    "No filter": {},
    "A person": {"subject_id": "person-7"},
    "Part of a name": {"subject_query": "SON-199"},
    "A camera": {"camera": "camera-3"},
    "A camera with no sightings": {"camera": "absent"},
    "A day": DAY,
    "A camera on a day": {"camera": "camera-3", **DAY},
    "A person at a camera": {"subject_id": "person-7", "camera": "camera-3"},
}


def populate_store(settings, sighting_count):
    rng, interval = random.Random(0), DURATION.total_seconds() / sighting_count
    with closing(Store(settings, serving=True)) as store:
        with store.database.begin_write() as connection:
            gallery = galleries.create_gallery(connection, "g")
            galleries.update_gallery(connection, gallery, {"sighting_seconds": 1e7})
            gallery = galleries.get_gallery(connection, "g")
            subjects = store.subjects.ensure_subjects(connection, gallery, SUBJECT_IDS)
        subject_ids = list(subjects.ids_by_name.values())
        for indexes in batched(range(sighting_count), 20_000, strict=False):
            starts = (FIRST_DAY.timestamp() + index * interval for index in indexes)
            details = (
                MatchDetails(f"camera-{rng.randrange(40)}", SightingSpan(start, start + 3))
                for start in starts
            )
            matches = [NewMatch(rng.choice(subject_ids), b"", each) for each in details]
            with store.database.begin_write() as connection:
                store.matches.add_matches(connection, gallery, matches)


def measure_pages(client):
    print_header("Filter", "Rows", "Median ms", "Slowest ms")
    for name, filters in QUERIES.items():
        durations = []
        for _ in range(9):
            start = time.perf_counter()
            page, _ = client.list_sightings_page("g", **filters)
            durations.append(1000 * (time.perf_counter() - start))
        print_row(name, len(page), f"{median(durations):.0f}", f"{max(durations):.0f}")


def read_peak_megabytes(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024


def measure_export(server, sighting_count):
    """Export every sighting, and print both processes' peak memory after 5% and 95% of the rows."""
    command = [sys.executable, "-m", "standoff", "sightings", "--gallery", "g", "--csv"]
    environment = os.environ | {"STANDOFF_SERVER": server.address, "STANDOFF_API_KEY": server.key}
    print_header("Rows exported", "Seconds", "Command's peak MB", "API process's peak MB")
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        for row_count, _ in enumerate(process.stdout):
            if row_count in (sighting_count // 20, sighting_count * 19 // 20):
                peaks = map(read_peak_megabytes, (process.pid, server.process.pid))
                print_row(f"{row_count:,}", f"{time.perf_counter() - start:.0f}", *peaks)
    assert row_count == sighting_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sightings", type=int, default=1_000_000)
    parser.add_argument("--postgresql", action="store_true", help="use it instead of SQLite")
    parser.add_argument("--no-export", dest="export", action="store_false")
    args = parser.parse_args()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (key_path := directory / "key").write_text(os.urandom(32).hex())
        flags, url = ["--encryption-key", key_path, "--models", MODELS_DIRECTORY], None
        if args.postgresql:
            url = stack.enter_context(postgres.start_cluster(fsync=False)).create_database()
            flags += ["--database-url", url]
        settings = Settings(data=directory / "data", encryption_key=key_path, database_url=url)
        populate_store(settings, args.sightings)
        print(f"{describe_hardware()}; {args.sightings:,} sightings")
        server = stack.enter_context(launch_server(settings.data, "--workers", "1", *flags))
        measure_pages(stack.enter_context(Client(server.address, server.key)))
        if args.export:
            measure_export(server, args.sightings)


if __name__ == "__main__":
    main()
