"""Real thermal probes against enrolled thermal photos, through the server, on the PUJ faces."""

import sys
from collections import defaultdict
from pathlib import Path

from benchmarks import common, decisions
from standoff_models.imaging.directories import list_photos


def group_by_subject(directory):
    people = defaultdict(list)
    for path in list_photos(directory):
        people[path.name.split("_")[0]].append(path)
    return people


def main(puj):
    enrolled, probes = (
        group_by_subject(puj / part) for part in ("GalleryPristine", "ProbePristine")
    )
    mated = [(name, path) for name, paths in probes.items() for path in paths]
    non_mated = list_photos(puj / "ProbeNPristine")
    decisions.print_rate_header("Photos of each person")
    with common.start_server() as (_, client):
        for count in (1, 4):
            photos = {name: paths[:count] for name, paths in enrolled.items()}
            decisions.report_rates(client, str(count), "thermal", photos, mated, non_mated)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
