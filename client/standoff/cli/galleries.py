"""List, create, update or erase galleries. Erasing a gallery erases all of its subjects.

Example:
    standoff galleries create visitors --fpir 0.001 --expires 2030-06-30
    standoff galleries delete visitors
"""

import argparse

from standoff.cli import common
from standoff.client import Client
from standoff.errors import InvalidArgumentError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument(
        "action", nargs="?", choices=("list", "create", "update", "delete"), help="default: list"
    )
    add_argument("name", nargs="?", help="the gallery's name")
    add_argument("--fpir", type=float, help="default false positive identification rate")
    common.add_expiry_flag(parser, "the gallery")
    add_argument(
        "--body-lifetime",
        type=float,
        metavar="SECONDS",
        help="how long body photos are kept; 0 is as long as their subject",
    )
    add_argument(
        "--review-seconds",
        type=float,
        metavar="SECONDS",
        help="how long a match is kept for a person to review; 0 keeps none",
    )
    add_argument(
        "--sighting-seconds",
        type=float,
        metavar="SECONDS",
        help="how long the record of who was matched, where and when, is kept; 0 keeps none",
    )
    add_argument("--yes", action="store_true", help="delete without asking")
    common.add_connection_flags(parser)


def _confirm_deletion(client: Client, name: str) -> int:
    """Ask the user to confirm, and return the number of subjects that they were told of."""
    subject_count = client.get_gallery(name).subjects
    prompt = f"Erase {name} and its {subject_count} subjects for good? Type yes, or pass --yes."
    if common.prompt_user(prompt).lower() not in ("y", "yes"):
        raise InvalidArgumentError(
            f"deletion of gallery {name!r} was not confirmed; nothing was erased"
        )
    return subject_count


def run_command(args: argparse.Namespace) -> None:
    if args.action not in (None, "list") and args.name is None:
        raise InvalidArgumentError(f"action {args.action!r} requires a gallery name")
    with common.create_client(args) as client:
        if args.action == "delete":
            should_ask = common.is_interactive() and not args.yes
            subject_count = _confirm_deletion(client, args.name) if should_ask else None
            client.delete_gallery(args.name, if_subjects=subject_count)
        elif args.action in ("create", "update"):
            (client.create_gallery if args.action == "create" else client.update_gallery)(
                args.name,
                default_fpir=args.fpir,
                expires_at=args.expires,
                body_lifetime_seconds=args.body_lifetime,
                review_seconds=args.review_seconds,
                sighting_seconds=args.sighting_seconds,
            )
        fields = (
            "name",
            "subjects",
            "default_fpir",
            "expires_at",
            "review_seconds",
            "sighting_seconds",
        )
        common.print_records(args, client.list_galleries(), fields)
