"""Read the audit log, or verify its hash chain.

Example:
    standoff audit --gallery staff --subject s01 --since 2030-01-01
    standoff audit --verify
"""

import argparse
from collections.abc import Sequence

from standoff.cli import common, paging
from standoff.results import AuditEntry

# Rows are printed as pages arrive, so column widths are fixed.
_COLUMN_WIDTHS = {
    "sequence": 8,
    "time": 25,
    "key": 12,
    "action": 17,
    "gallery": 12,
    "outcome": 17,
    "camera": 8,
    "purpose": 12,
    "involved": 0,
}
_MAX_DISPLAYED_PSEUDONYMS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("--verify", action="store_true", help="check the chain; exit 1 if broken")
    add_argument(
        "--list-galleries",
        action="store_true",
        help="list the generations of each gallery name, deleted ones too",
    )
    add_argument("--gallery", default="", help="only calls on this gallery")
    add_argument("--subject", default="", help="only calls that involved this subject of --gallery")
    add_argument("--by", default="", metavar="KEY_NAME", help="only calls with this key")
    add_argument("--action", default="", help="only this RPC, such as Identify")
    add_argument("--outcome", default="", help="only this decision or reason code, such as match")
    add_argument("--camera", default="", help="only calls from this camera")
    add_argument("--pseudonym", default="", help="only calls that involved this pseudonym")
    add_argument(
        "--partial",
        action="store_true",
        help="match --subject, --by, --action, --outcome and --camera in part, ignoring case",
    )
    add_argument(
        "--generation", type=int, default=0, help="only this generation of --gallery's name"
    )
    paging.add_time_range_flags(parser)
    add_argument("--newest-first", action="store_true", help="read the log backwards")
    common.add_connection_flags(parser)


def _format_pseudonyms(pseudonyms: Sequence[str]) -> str:
    displayed = " ".join(pseudonyms[:_MAX_DISPLAYED_PSEUDONYMS])
    omitted_count = len(pseudonyms) - _MAX_DISPLAYED_PSEUDONYMS
    return f"{displayed} and {omitted_count} more" if omitted_count > 0 else displayed


def _format_cells(entry: AuditEntry) -> Sequence[object]:
    involved = "; ".join(
        f"{relation}: {_format_pseudonyms(pseudonyms)}"
        for relation, pseudonyms in (entry.traced or entry.involved).items()
    )
    return (
        entry.sequence,
        entry.time.isoformat(" ", "seconds"),
        entry.key,
        entry.action,
        entry.gallery,
        f"{entry.outcome} x{entry.calls}" if entry.calls > 1 else entry.outcome,
        entry.camera,
        entry.purpose,
        "; ".join(filter(None, [involved or _format_pseudonyms(entry.pseudonyms), entry.detail])),
    )


def run_command(args: argparse.Namespace) -> int:
    with common.create_client(args) as client:
        if args.verify:
            verification = client.verify_audit()
            fields = ("intact", "entries", "archived", "head", "broken_at")
            common.print_records(args, [verification], fields)
            return 0 if verification.intact else 1
        if args.list_galleries:
            fields = ("name", "generation", "created_at", "deleted", "deleted_at")
            common.print_records(args, client.list_audit_galleries(), fields)
            return 0
        entries = paging.stream_items(
            client.query_audit_page,
            gallery=args.gallery,
            gallery_generation=args.generation,
            subject_id=args.subject,
            pseudonym=args.pseudonym,
            key=args.by,
            action=args.action,
            outcome=args.outcome,
            camera=args.camera,
            partial_match=args.partial,
            since=args.since,
            until=args.until,
            newest_first=args.newest_first,
        )
        if args.json:
            common.print_json_list(entries)
        else:
            paging.print_rows(_COLUMN_WIDTHS, map(_format_cells, entries))
    return 0
