"""Flags and output for the subcommands that stream a long, paginated list."""

import argparse
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from standoff.cli import common


def add_time_range_flags(parser: argparse.ArgumentParser) -> None:
    for flag, description in (("--since", "the earliest time"), ("--until", "only before this")):
        parser.add_argument(
            flag,
            type=datetime.fromisoformat,
            metavar="ISO_TIME",
            help=f"{description}; local unless it has a zone",
        )


def stream_items[T](fetch_page: Callable[..., tuple[list[T], int]], **filters: Any) -> Iterator[T]:
    """Iterate over the items of every page, holding one page at a time.

    The first page is fetched immediately, so that a rejected request precedes any output.
    """

    def iterate_items(items: list[T], page_token: int) -> Iterator[T]:
        yield from items
        while page_token:
            sys.stdout.flush()  # Flush before blocking on the next page.
            items, page_token = fetch_page(page_token=page_token, **filters)
            yield from items

    return iterate_items(*fetch_page(page_token=0, **filters))


def print_rows(column_widths: Mapping[str, int], rows: Iterable[Sequence[object]]) -> None:
    """Print a header, and then each row as it arrives."""
    common.print_row(column_widths, column_widths.values())
    for cells in rows:
        common.print_row(cells, column_widths.values())
