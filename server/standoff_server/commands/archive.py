"""Move the audit log's oldest entries to a file, without stopping the server.

The hash chain continues across the files, so the archives and the log remain verifiable.

Example:
    standoff archive audit-2026.jsonl --before 2027-01-01 --data /srv/standoff
"""

import argparse
from contextlib import closing
from datetime import datetime
from pathlib import Path

from standoff_server import settings as configuration
from standoff_server.errors import ServiceError, SetupError
from standoff_server.store.audit import AuditLog, archive
from standoff_server.store.databases import open_databases

EXPECTED_ERRORS = (ServiceError,)


def parse_iso_time(text: str) -> float:
    """Parse an ISO 8601 date or time as a Unix timestamp."""
    return datetime.fromisoformat(text).timestamp()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", type=Path, nargs="+", metavar="FILE", help="a new file; to verify, every archive"
    )
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument(
        "--before",
        type=parse_iso_time,
        metavar="TIME",
        help="move the entries before this ISO date or time, local unless it has a UTC offset",
    )
    action.add_argument(
        "--verify",
        action="store_true",
        help="verify that the files are a complete prefix of the log",
    )
    configuration.add_flags(parser, ("data", "database_url"))


def run_command(args: argparse.Namespace) -> None:
    """Archive the entries older than `args.before`, or verify existing archives."""
    if not args.verify and len(args.files) > 1:
        raise SetupError(f"--before takes exactly one FILE, got {len(args.files)}")
    settings = configuration.load_settings(args)
    with open_databases(settings, serving=False) as (_, audit_database):
        if args.verify:
            entry_count = archive.verify_archives(audit_database, args.files)
            print(f"Intact: the first {entry_count:,} entries of the log.")
            return
        with closing(AuditLog(audit_database)) as audit_log:
            moved_count = archive.archive_entries(audit_log, args.files[0], args.before)
    if moved_count:
        print(f"Moved {moved_count:,} entries to {args.files[0]}.")
    else:
        print("No entry is that old.")
