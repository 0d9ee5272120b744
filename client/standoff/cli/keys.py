"""List API keys, create one, or revoke one.

Example:
    standoff keys create gate-2 --role match --gallery staff
"""

import argparse

from standoff.cli import common
from standoff.errors import InvalidArgumentError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=("list", "create", "revoke"),
        default="list",
        help="default: list",
    )
    parser.add_argument("name", nargs="?", help="the key's name, as the audit log will show it")
    parser.add_argument(
        "--role",
        action="append",
        default=[],
        help="admin, enroll, match, review, audit or export; repeat it for more",
    )
    parser.add_argument("--gallery", action="append", default=[], help="limit it to this gallery")
    parser.add_argument(
        "--rate-limit",
        type=float,
        default=0,
        metavar="CALLS_PER_SECOND",
        help="on each replica; default: no limit",
    )
    common.add_connection_flags(parser)


def run_command(args: argparse.Namespace) -> None:
    if args.action != "list" and args.name is None:
        raise InvalidArgumentError(f"action {args.action!r} requires a key name")
    with common.create_client(args) as client:
        if args.action == "create":
            secret = client.create_key(
                args.name, args.role, galleries=args.gallery, rate_limit=args.rate_limit
            )
            (common.print_json if args.json else print)(secret)
            return
        if args.action == "revoke":
            client.revoke_key(args.name)
        fields = ("name", "roles", "galleries", "deleted_galleries", "rate_limit", "revoked")
        common.print_records(args, client.list_keys(), fields)
