"""Audit log performance: the CPU cost of an entry, and the latency of a query page.

The entries are synthetic: a month of searches that each name five of 100,000 subjects.
"""

import argparse
import random
import tempfile
import time
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np

from benchmarks import postgres
from benchmarks.common import MODELS_DIRECTORY, describe_hardware, print_header, print_row
from standoff import Client
from standoff_server.commands.launch import launch_server
from standoff_server.settings import Settings
from standoff_server.store.audit import Involvement, PendingAuditEntry, entries, index
from standoff_server.store.store import Store

DAY_SECONDS = 86_400
PSEUDONYMS = [f"{random.Random(number).getrandbits(64):016x}" for number in range(100_000)]


def create_search_entry(rng, rare, frequent):
    """Return a random search entry.

    One in ten names the frequent subject, and about one in 5,000 has each rare value.
    """

    def choose_value(rare_value, common_value):
        return rare_value if rng.random() < 1 / 5000 else common_value

    entry = PendingAuditEntry(
        choose_value("Verify", "Identify"),
        f"{rng.getrandbits(64):016x}",
        key=choose_value("rare", f"gate-{rng.randrange(4)}"),
        gallery="g",
        outcome=rng.choice(("match", "unknown")),
        camera=choose_value("rare", f"door-{rng.randrange(40)}"),
    )
    rank1_subject = frequent if rng.random() < 0.1 else choose_value(rare, rng.choice(PSEUDONYMS))
    entry.add_subjects(Involvement.CANDIDATE, [rank1_subject, *rng.choices(PSEUDONYMS, k=4)])
    return entry


def fill_audit_log(store, total, pseudonyms):
    """Write `total` entries and index them. Return the indexing CPU seconds per entry."""
    rng = random.Random(0)
    times = count(time.time() - 30 * DAY_SECONDS, 30 * DAY_SECONDS / total)
    with patch.object(entries, "time", argparse.Namespace(time=times.__next__)):
        for start in range(0, total, 5000):
            for _ in range(min(5000, total - start)):
                commit = store.audit.append_entry(create_search_entry(rng, *pseudonyms))
            commit.result()
    started = time.process_time()
    while index.index_next_run(store.audit.database):
        pass
    return (time.process_time() - started) / total


def report_write_costs(store, pseudonyms, indexing_seconds):
    print_header("Entries in a commit", "CPU for each, with its indexing (µs)")
    rng = random.Random(1)
    for batch_size in (1, 8):
        batches = [
            [create_search_entry(rng, *pseudonyms) for _ in range(batch_size)] for _ in range(500)
        ]
        started = time.process_time()
        for batch in batches:
            [store.audit.append_entry(entry) for entry in batch][-1].result()
        print_row(
            batch_size,
            round(1e6 * ((time.process_time() - started) / 500 / batch_size + indexing_seconds)),
        )


def report_query_times(client):
    def days_ago(days):
        return datetime.fromtimestamp(time.time() - days * DAY_SECONDS, UTC)

    queries = {
        "No filter": {},
        "A rare subject": {"gallery": "g", "subject_id": "rare"},
        "A frequent subject": {"gallery": "g", "subject_id": "frequent"},
        "A frequent subject at a rare camera": {
            "gallery": "g",
            "subject_id": "frequent",
            "camera": "rare",
        },
        "A rare camera": {"camera": "rare"},
        "A rare key": {"key": "rare"},
        "A rare action": {"action": "Verify"},
        "A day": {"since": days_ago(15), "until": days_ago(14)},
        "A day's matches at one camera": {
            "since": days_ago(15),
            "until": days_ago(14),
            "camera": "door-1",
            "outcome": "match",
        },
        "Nothing found": {"key": "gate-1", "outcome": "undecided"},
    }
    print_header("Query", "Entries in the page", "Oldest first (ms)", "Newest first (ms)")
    for name, filters in queries.items():
        medians = []
        for newest_first in (False, True):
            seconds = []
            for _ in range(5):
                started = time.perf_counter()
                page, _ = client.query_audit_page(**filters, newest_first=newest_first)
                seconds.append(time.perf_counter() - started)
            medians.append(round(1000 * median(seconds)))
        print_row(name, len(page), *medians)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=1_000_000, help="entries in the log")
    parser.add_argument(
        "--postgresql", action="store_true", help="use PostgreSQL instead of SQLite"
    )
    args = parser.parse_args()
    print(f"{describe_hardware()}; {args.entries:,} entries")
    with ExitStack() as stack:
        data = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "data"
        url = (
            stack.enter_context(postgres.start_cluster()).create_database()
            if args.postgresql
            else None
        )
        flags = (
            "--models",
            MODELS_DIRECTORY,
            "--workers",
            "1",
            *(("--database-url", url) if url else ()),
        )
        with launch_server(data, *flags) as server, Client(server.address, server.key) as client:
            client.create_gallery("g")
            client.import_templates("g", ["rare", "frequent"], np.eye(2, 128))
            pseudonyms = [subject.pseudonym for subject in client.list_subjects("g")]
        with closing(Store(Settings(data=data, database_url=url), serving=False)) as store:
            report_write_costs(store, pseudonyms, fill_audit_log(store, args.entries, pseudonyms))
        with launch_server(data, *flags) as server, Client(server.address, server.key) as client:
            report_query_times(client)


if __name__ == "__main__":
    main()
