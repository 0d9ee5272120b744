"""Large galleries: time and memory grow no faster than the work."""

import time
from concurrent.futures import ThreadPoolExecutor

import cv2

from benchmarks.soak.servers import (
    fill_gallery,
    read_megabytes,
    read_peak_megabytes,
    read_server_cpu_seconds,
    reset_memory_peaks,
)

_BODY_DIMENSION = 4096
_MAX_REVOCATION_SECONDS = 2  # seconds
# The maximum cost ratio for ten times the work. It is above 10 because an index repacks each row
# whenever its segment doubles. Costs below the floors are mostly noise.
_MAX_COST_RATIO, _FLOOR_SECONDS, _FLOOR_MEGABYTES = 15, 0.3, 30


def run_bodies(context, count):
    """Measure a restart after a crash (index rebuilt from the database) and after a clean stop."""
    probe, peaks = cv2.resize(context.workload.images[0], (64, 128)), []

    def identify_rank1(client):
        return client.identify("g", probe, modality="body").candidates[0].subject_id

    with context.start_server() as (server, client):
        fill_gallery(client, "g", count, _BODY_DIMENSION, "body")
        client.enroll("g", "the probe", probe, modality="body")
        assert identify_rank1(client) == "the probe"
        running_megabytes = read_megabytes(server)
        server.process.kill()
    for _ in range(2):
        started = time.monotonic()
        with context.start_server() as (server, client):
            assert identify_rank1(client) == "the probe"
            peaks.append((read_peak_megabytes(server), time.monotonic() - started))
    (crash_megabytes, crash_seconds), (stop_megabytes, stop_seconds) = peaks
    assert max(crash_megabytes, stop_megabytes) < running_megabytes + 500, (
        f"{running_megabytes} MB became {crash_megabytes} and {stop_megabytes}"
    )
    return (
        f"{count:,} bodies ran in {running_megabytes} MB, and restarted in at most "
        f"{crash_megabytes} MB after a "
        f"crash ({crash_seconds:.0f} s) and {stop_megabytes} MB after a stop ({stop_seconds:.0f} s)"
    )


def run_deletion(context, count):
    with context.start_server() as (server, client), ThreadPoolExecutor(1) as pool:
        fill_gallery(client, "g", count)
        latencies, started, full_megabytes = [], time.monotonic(), read_megabytes(server)
        deletion_future = pool.submit(client.delete_gallery, "g")
        while not deletion_future.done():
            name = f"key {len(latencies)}"
            for call in (lambda name: client.create_key(name, ["match"]), client.revoke_key):
                call_started = time.monotonic()
                call(name)
                latencies.append(time.monotonic() - call_started)
            time.sleep(0.05)
        deletion_future.result()
        seconds, final_megabytes = time.monotonic() - started, read_megabytes(server)
        assert not client.list_galleries()
    assert max(latencies) < _MAX_REVOCATION_SECONDS, f"a key waited {max(latencies):.1f} s"
    return (
        f"{count:,} templates were deleted in {seconds:.0f} s, and memory fell from "
        f"{full_megabytes} to "
        f"{final_megabytes} MB; {len(latencies) // 2} keys made and revoked meanwhile took at most "
        f"{max(latencies):.2f} s"
    )


def _measure_costs(context, count):
    """Return the CPU seconds and added megabytes of each operation on `count` templates."""
    costs, name = {}, str(count)

    def measure_cost(label, operation):
        reset_memory_peaks(server)
        seconds, before = read_server_cpu_seconds(server), read_megabytes(server)
        operation()
        costs[label] = (
            read_server_cpu_seconds(server) - seconds,
            read_peak_megabytes(server) - before,
        )

    with context.start_server(name) as (server, client):
        idle_cost = read_server_cpu_seconds(server), read_megabytes(server)
        measure_cost("import", lambda: fill_gallery(client, "g", count))
        measure_cost("search", lambda: client.identify_many("g", context.workload.clean))
        measure_cost("list", lambda: sum(1 for _ in client.list_subjects("g")))
        measure_cost("export", lambda: client.export_templates("g"))
        server.process.kill()
    with context.start_server(name) as (server, client):
        client.identify("g", context.workload.clean[0])
        costs["restart"] = (
            read_server_cpu_seconds(server) - idle_cost[0],
            read_peak_megabytes(server) - idle_cost[1],
        )
        measure_cost("delete", lambda: client.delete_gallery("g"))
    return costs


def run_tenfold(context, count):
    small, large = _measure_costs(context, count // 10), _measure_costs(context, count)
    table = "".join(
        "\n  {}: {:.1f} s and {} MB, then {:.1f} s and {} MB".format(
            operation, *small[operation], *large[operation]
        )
        for operation in large
    )
    for operation, (seconds, size) in large.items():
        assert seconds < _MAX_COST_RATIO * max(small[operation][0], _FLOOR_SECONDS), table
        assert size < _MAX_COST_RATIO * max(small[operation][1], _FLOOR_MEGABYTES), table
    return f"processor time and memory added, at {count // 10:,} and {count:,} templates:{table}"
