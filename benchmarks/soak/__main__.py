"""Crashes, failover, memory and growth, against real servers on loopback."""

import argparse
import sys
import tempfile
import traceback
from pathlib import Path

from benchmarks import common
from benchmarks.soak import durability, growth, memory, overload, replicas, uploads
from benchmarks.soak.servers import TrialContext

# Each trial's function, default size, and the unit of that size.
TRIALS = {
    "kills": (durability.run_kills, 100, "kills"),
    "failing-disk": (durability.run_failing_disk, 20, "times that the disk fails"),
    "loader": (durability.run_loader, 5000, "photos"),
    "failover": (replicas.run_failover, 6, "seconds between failures"),
    "paused": (replicas.run_paused, 3, "pauses"),
    "connections": (replicas.run_connections, 10, "replicas"),
    "overload": (overload.run_overload, 15, "seconds"),
    "abandoned": (overload.run_abandoned, 2, "calls"),
    "mixed-calls": (memory.run_mixed_calls, 100_000, "calls"),
    "enrolments": (memory.run_enrollments, 2000, "photos"),
    "keyless": (memory.run_keyless, 12, "calls of 255 MiB at once"),
    "slow-uploads": (uploads.run_slow_uploads, 12, "uploads of 200 MiB at once"),
    "largest-calls": (memory.run_largest_calls, 100, "percent of each call's limit"),
    "bodies": (growth.run_bodies, 130_000, "body templates"),
    "deletion": (growth.run_deletion, 1_000_000, "templates"),
    "tenfold": (growth.run_tenfold, 500_000, "templates in the larger gallery"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faces", type=Path, help="DIRECTORY/<person>/<photos>")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=TRIALS,
        default=list(TRIALS),
        metavar="TRIAL",
        help="the trials to run",
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplies the default sizes")
    for name, (_, default_size, unit) in TRIALS.items():
        parser.add_argument(
            f"--{name}", dest=name, type=int, metavar="N", help=f"{unit}; default {default_size:,}"
        )
    args, failed = parser.parse_args(), []
    context = TrialContext(args.faces)
    print(common.describe_hardware())
    for name in args.only:
        trial, default_size, _ = TRIALS[name]
        size = vars(args)[name] or max(1, round(default_size * args.scale))
        with tempfile.TemporaryDirectory() as directory:
            context.directory = Path(directory)
            try:
                print(f"{name}: {trial(context, size)}", flush=True)
            except Exception:
                traceback.print_exc()
                failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
