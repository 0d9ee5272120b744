"""A change, its audit entry and its erasure record commit atomically."""

import random
import resource
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from benchmarks.soak.ledger import ChangeLedger
from benchmarks.soak.servers import list_server_pids
from standoff import StandoffError

_DELIVERY_SECONDS = 3  # A server retries failed log writes once a second.


def _apply_changes_until_error(ledger, client):
    with suppress(StandoffError):
        while True:
            ledger.apply_random_change(client)


def run_kills(context, count):
    ledger, logs = ChangeLedger(context.workload), [context.directory / "data" / "erasures.log"]
    for number in range(count + 1):
        with context.start_server(timeout=10) as (server, client), ThreadPoolExecutor(3) as pool:
            if not number:
                client.create_gallery("g")
            ledger.verify_state(client, logs)
            if number < count:
                ledger.apply_random_change(client)
                writers = [
                    pool.submit(_apply_changes_until_error, ledger, client) for _ in range(3)
                ]
                workers = list_server_pids(server)[1:]
                time.sleep(random.uniform(0.05, 0.35))
                server.process.kill()
                for writer in writers:
                    writer.result()
                assert not any(map(_is_running, workers)), "a worker outlived the server"
    return f"{count} kill -9s during {ledger}: none lost, half made, unaudited or brought back"


def _is_running(pid):
    """Return whether `pid` still runs. The writers' two seconds of retries gave it time to exit."""
    with suppress(OSError):
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    return False


def run_failing_disk(context, count):
    """Make writes fail `count` times, simulating a full disk with RLIMIT_FSIZE."""
    ledger, reasons, data = ChangeLedger(context.workload), Counter(), context.directory / "data"
    with context.start_server("data", "--log-level", "ERROR", timeout=10) as (server, client):
        client.create_gallery("g")
        original_limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        for _ in range(count):
            for _ in range(10):
                ledger.apply_random_change(client)
            size_limit = random.randrange(2**17, 2 * (data / "standoff.db").stat().st_size)
            resource.prlimit(
                server.process.pid, resource.RLIMIT_FSIZE, (size_limit, original_limits[1])
            )
            for _ in range(15):
                try:
                    ledger.apply_random_change(client)
                except StandoffError as error:
                    reasons[error.reason] += 1
            resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, original_limits)
            time.sleep(_DELIVERY_SECONDS)
            ledger.verify_state(client, [data / "erasures.log"])
    assert reasons, "no write failed under the file size limit"
    with context.start_server() as (_, client):
        ledger.verify_state(client, [data / "erasures.log"])
    return f"{ledger}, with failures {dict(reasons)}: each answer was true, and each change audited"


def run_loader(context, count):
    photos = context.list_photos(count)
    rows = [f'"{name}","{file.resolve()}",{len(name)}' for name, file in photos]
    (context.directory / "list.csv").write_text("\n".join(["id,image,team", *rows]))

    def read_contents(gallery):
        subjects = client.list_subjects(gallery)
        return {
            subject.subject_id: (subject.metadata, {photo.digest for photo in subject.photos})
            for subject in subjects
        }

    def start_loader(gallery):
        return context.start_command(server, "enroll", "list.csv", "--gallery", gallery, "--insist")

    with context.start_server() as (server, client):
        started = time.monotonic()
        status = start_loader("whole").wait()
        seconds, reference = time.monotonic() - started, client.get_gallery("whole")
        assert reference.subjects, "the loader enrolled 0 subjects"
        client.create_gallery("resumed")
        with start_loader("resumed") as process:
            while client.get_gallery("resumed").subjects < reference.subjects / 2:
                assert process.poll() is None, "the loader ended early"
                time.sleep(0.1)
            process.kill()
        templates_at_kill = client.get_gallery("resumed").spaces[0].templates
        assert start_loader("resumed").wait() == status
        assert read_contents("resumed") == read_contents("whole")
    return (
        f"{reference.spaces[0].templates:,} of {len(photos):,} photos of "
        f"{reference.subjects:,} people "
        f"loaded in {seconds:.0f} s; "
        f"killed at {templates_at_kill:,}, a second run gave the same gallery"
    )
