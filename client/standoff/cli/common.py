"""Flags and output helpers shared by the client subcommands."""

import argparse
import base64
import dataclasses
import json
import os
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from standoff.client import Client
from standoff.connection import DEFAULT_ADDRESS, Tls
from standoff.inputs import MODALITIES, NEVER
from standoff.local_server import embedded

_TEMPORARY_DATA = object()  # the value of --local with no directory


def _parse_data_directory(text: str) -> Path:
    if (path := Path(text)).is_file():
        raise argparse.ArgumentTypeError(
            f"expected a data directory, got the file {text!r}; put --local after the files"
        )
    return path


def add_connection_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("connection", "The key comes from STANDOFF_API_KEY.")
    address = os.environ.get("STANDOFF_SERVER", DEFAULT_ADDRESS)
    target = group.add_mutually_exclusive_group()
    target.add_argument("--server", default=address, help="HOST:PORT, or several with commas")
    target.add_argument(
        "--local",
        nargs="?",
        const=_TEMPORARY_DATA,
        type=_parse_data_directory,
        metavar="DATA_DIRECTORY",
        help="use a private server of this command's own; with no directory, it keeps nothing",
    )
    group.add_argument("--ca", help="use TLS, and trust this PEM authority")
    group.add_argument("--cert", help="PEM certificate for mutual TLS")
    group.add_argument("--key", help="its private key")
    group.add_argument("--plaintext", action="store_true", help="no TLS, even beyond loopback")
    group.add_argument("--timeout", type=float, default=30, help="seconds for each call")
    group.add_argument("--purpose", default="", help="why, for the audit log")
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_gallery_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gallery", default="default", help="its name; default: %(default)s")


def add_probe_flags(parser: argparse.ArgumentParser) -> None:
    add_gallery_flag(parser)
    parser.add_argument(
        "--modality", choices=MODALITIES, default="face", help="of the probe; default: %(default)s"
    )
    parser.add_argument(
        "--no-rerank",
        dest="rerank",
        action="store_false",
        help="keep the first-pass scores, without turbulence correction",
    )
    parser.add_argument(
        "--box",
        type=float,
        nargs=4,
        metavar=("X", "Y", "WIDTH", "HEIGHT"),
        help="the person's bounding box, in pixels; default: detect it",
    )
    parser.add_argument("--camera", default="", help="the camera's name, for the audit log")


def parse_expiry_flag(text: str) -> datetime:
    """Parse the value of `--expires`: an ISO 8601 time, or "never"."""
    try:
        return NEVER if text.lower() == "never" else datetime.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected an ISO 8601 time or 'never', got {text!r}"
        ) from None


def add_expiry_flag(parser: argparse.ArgumentParser, target: str) -> None:
    parser.add_argument(
        "--expires",
        type=parse_expiry_flag,
        metavar="ISO_TIME|never",
        help=f"when {target} is erased, such as 2030-06-30T18:00; local unless it has a zone",
    )


def create_client(args: argparse.Namespace, *, is_stateless: bool = False) -> Client:
    """Create the client that the connection flags describe.

    A command that `is_stateless` makes one call that needs no stored data.
    """
    if args.local is not None:
        data_directory = None if args.local is _TEMPORARY_DATA else args.local
        if data_directory is None and not is_stateless:
            print_stderr("--local has no DATA_DIRECTORY: it starts empty, and keeps nothing")
        workers = 1 if is_stateless else None
        return embedded(data_directory, workers=workers, timeout=args.timeout, purpose=args.purpose)
    tls_files = Tls(args.ca, args.cert, args.key) if args.ca or args.cert or args.key else None
    tls = False if args.plaintext else tls_files
    return Client(args.server, tls=tls, timeout=args.timeout, purpose=args.purpose)


def _to_json_value(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return vars(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime) else str(value)


def print_json(value: Any) -> None:
    print(json.dumps(value, default=_to_json_value, indent=1))


def format_duration(seconds: float) -> str:
    """Format `seconds` as days, hours, minutes and seconds, such as "1d 2h" or "1m 30.5s"."""
    duration = timedelta(seconds=seconds)
    hours, remainder = divmod(duration.seconds + duration.microseconds / 1e6, 3600)
    amounts = zip((duration.days, hours, *divmod(remainder, 60)), "dhms", strict=True)
    return " ".join(f"{amount:g}{unit}" for amount, unit in amounts if amount) or "0s"


def format_printable(value: object) -> str:
    """Format `value` with control characters escaped, to prevent terminal escape injection."""
    if isinstance(value, float):
        value = f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
    text = "" if value is None else str(value)
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )


def print_stderr(message: str) -> None:
    """Print a diagnostic to stderr, leaving stdout for machine-readable output."""
    print(format_printable(message), file=sys.stderr)


def is_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def prompt_user(prompt: str) -> str:
    """Print `prompt` and return the user's reply, or "" if stdin is not a terminal."""
    print_stderr(prompt)
    return sys.stdin.readline().strip() if is_interactive() else ""


def print_json_list(values: Iterable[Any]) -> None:
    """Print `values` as one JSON array, streaming each element as it is produced."""
    print("[", end="")
    for index, value in enumerate(values):
        print("," if index else "", json.dumps(value, default=_to_json_value), sep="\n ", end="")
    print("\n]")


def print_row(cells: Iterable[object], widths: Iterable[int]) -> None:
    """Print one fixed-width row without truncating cells. Faster than `print_table`."""
    padded = (
        format_printable(cell).ljust(width) for cell, width in zip(cells, widths, strict=True)
    )
    print("  ".join(padded).rstrip())


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(name, overflow="fold") for name in columns), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(format_printable, row))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # Do not wrap rows when the output is piped.
    console.print(table)


def _get_cell(record: Any, field_name: str) -> object:
    value = getattr(record, field_name)
    return format_duration(value) if field_name.endswith("_seconds") and value else value


def print_records(args: argparse.Namespace, records: Sequence[Any], fields: Sequence[str]) -> None:
    """Print `records` as JSON if `args.json` is set, or else as a table of `fields`."""
    if args.json:
        print_json(records)
    else:
        print_table(fields, ([_get_cell(record, name) for name in fields] for record in records))
