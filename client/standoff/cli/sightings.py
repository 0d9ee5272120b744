"""List or export the matched sightings that a gallery's --sighting-seconds retains, oldest first.

Example:
    standoff sightings --gallery staff --subject s01
    standoff sightings --gallery staff --since 2030-01-01 --until 2030-01-02 --csv
"""

import argparse
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from itertools import batched, chain

from standoff import csv_export
from standoff.cli import common, paging
from standoff.errors import InvalidArgumentError
from standoff.results import SightingRecord

_COLUMN_WIDTHS = {"subject": 20, "camera": 16, "start": 25, "end": 25, "marks": 0}
_CSV_BATCH_SIZE = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_gallery_flag(parser)
    parser.add_argument("--subject", default="", help="only sightings of this subject")
    parser.add_argument("--camera", default="", help="only sightings by this camera")
    paging.add_time_range_flags(parser)
    parser.add_argument("--csv", action="store_true", help="print CSV, encoded as UTF-8")
    common.add_connection_flags(parser)


def _format_time(timestamp: datetime | None, offset: float | None) -> str:
    if timestamp:
        return timestamp.isoformat(" ", "seconds")
    return f"offset {timedelta(seconds=round(offset or 0))}"


def _format_cells(sighting: SightingRecord) -> Sequence[str]:
    return (
        sighting.subject_id,
        sighting.camera,
        _format_time(sighting.start, sighting.start_offset),
        _format_time(sighting.end, sighting.end_offset),
        ", ".join(mark for mark in ("rejected", "recording") if getattr(sighting, mark)),
    )


def _print_csv(sightings: Iterable[SightingRecord]) -> None:
    batches = batched(sightings, _CSV_BATCH_SIZE, strict=False)
    for text in chain([csv_export.SIGHTINGS_HEADER], map(csv_export.format_sighting_rows, batches)):
        sys.stdout.buffer.write(text.encode())


def run_command(args: argparse.Namespace) -> None:
    if args.csv and args.json:
        raise InvalidArgumentError("--csv cannot be combined with --json")
    with common.create_client(args) as client:
        if not client.get_gallery(args.gallery).sighting_seconds:
            common.print_stderr(
                f"Gallery {args.gallery!r} retains no sightings; "
                "set --sighting-seconds with standoff galleries update."
            )
        sightings = paging.stream_items(
            client.list_sightings_page,
            gallery=args.gallery,
            subject_id=args.subject,
            camera=args.camera,
            since=args.since,
            until=args.until,
            oldest_first=True,
        )
        if args.csv:
            _print_csv(sightings)
        elif args.json:
            common.print_json_list(sightings)
        else:
            paging.print_rows(_COLUMN_WIDTHS, map(_format_cells, sightings))
