"""List a gallery's subjects; show, edit, rename, merge or erase one; or list flagged photos.

Example:
    standoff subjects --gallery staff
    standoff subjects show s01 --gallery staff
    standoff subjects edit s01 --gallery staff --set team=Night --expires 2030-06-30
    standoff subjects edit s01 --gallery staff --delete-photo 17
    standoff subjects rename s01 --to badge-4001 --gallery staff
    standoff subjects merge s01-duplicate --into s01 --gallery staff
    standoff subjects flagged --gallery staff
    standoff subjects --gallery staff --delete s01 s02
"""

import argparse
from collections.abc import Sequence

from standoff.cli import common
from standoff.client import Client
from standoff.errors import InvalidArgumentError, NotFoundError
from standoff.results import Subject


def parse_field_assignment(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not name or not separator:
        raise argparse.ArgumentTypeError(f"expected FIELD=TEXT, got {text!r}")
    return name, value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    actions = ("list", "show", "edit", "rename", "merge", "flagged")
    add_argument("action", nargs="?", choices=actions, default="list", help="default: list")
    add_argument("subject", nargs="?", help="the id to show, edit, rename or merge")
    common.add_gallery_flag(parser)
    add_argument("--to", metavar="SUBJECT", help="with rename, the new id")
    add_argument("--into", metavar="SUBJECT", help="with merge, the subject who remains")
    add_argument("--delete", nargs="+", metavar="SUBJECT", help="erase these subjects")
    add_argument(
        "--set",
        type=parse_field_assignment,
        action="append",
        default=[],
        metavar="FIELD=TEXT",
        help="with edit, set a field of the metadata, and leave the rest",
    )
    add_argument(
        "--unset", action="append", default=[], metavar="FIELD", help="with edit, remove a field"
    )
    common.add_expiry_flag(parser, "the edited subject")
    add_argument(
        "--delete-photo",
        type=int,
        action="append",
        default=[],
        metavar="PHOTO_ID",
        help="with edit, erase a photo; show lists their ids",
    )
    common.add_connection_flags(parser)


def _validate_arguments(args: argparse.Namespace) -> None:
    has_edits = bool(args.set or args.unset or args.expires or args.delete_photo)
    if (args.action == "edit") != has_edits:
        raise InvalidArgumentError(
            "--set, --unset, --expires and --delete-photo require action 'edit', which requires at "
            f"least one of them; got action {args.action!r}"
        )
    for action, flag in (("rename", "to"), ("merge", "into")):
        if (args.action == action) != (getattr(args, flag) is not None):
            raise InvalidArgumentError(
                f"action {action!r} and --{flag} require each other; got action {args.action!r}"
            )
    if (args.action not in ("list", "flagged")) != (args.subject is not None):
        requirement = "requires a" if args.subject is None else "takes no"
        raise InvalidArgumentError(f"action {args.action!r} {requirement} subject ID")
    if args.delete and args.action != "list":
        raise InvalidArgumentError(f"--delete cannot be combined with action {args.action!r}")


def _edit_subject(client: Client, args: argparse.Namespace) -> None:
    subject = client.get_subject(args.gallery, args.subject)
    # Validate before the first write, so that an invalid argument changes nothing.
    if unknown := set(args.delete_photo) - {photo.id for photo in subject.photos}:
        raise NotFoundError(
            f"--delete-photo: subject {args.subject} has no photo {min(unknown)}", "PHOTO_NOT_FOUND"
        )
    if unknown := set(args.unset) - set(subject.metadata):
        raise InvalidArgumentError(f"--unset: subject {args.subject} has no field {min(unknown)!r}")
    if args.set or args.unset or args.expires:
        patch = dict.fromkeys(args.unset) | dict(args.set)
        client.update_subject(
            args.gallery, args.subject, metadata_patch=patch, expires_at=args.expires
        )
    for photo_id in set(args.delete_photo):
        client.delete_photo(args.gallery, args.subject, photo_id)


def _print_subjects(subjects: Sequence[Subject]) -> None:
    rows = (
        (subject.subject_id, len(subject.photos), subject.expires_at, subject.metadata)
        for subject in subjects
    )
    common.print_table(("subject", "photos", "expires", "metadata"), rows)


def _show_subject(subject: Subject, args: argparse.Namespace) -> None:
    if args.json:
        common.print_json(subject)
        return
    _print_subjects([subject])
    print()
    rows = (
        (photo.id, photo.modality, photo.imported, photo.expires_at, photo.digest)
        for photo in subject.photos
    )
    common.print_table(("photo", "modality", "imported", "expires", "SHA-256"), rows)


def _list_flagged_photos(client: Client, args: argparse.Namespace) -> None:
    flagged = client.list_flagged_photos(args.gallery)
    if args.json:
        common.print_json(flagged)
        return
    common.print_records(
        args, flagged.photos, ("subject_id", "photo_id", "reason", "matches_subject_id", "message")
    )
    if flagged.unchecked:
        common.print_stderr(f"Photos that the server has not checked yet: {flagged.unchecked}")


def run_command(args: argparse.Namespace) -> None:
    _validate_arguments(args)
    with common.create_client(args) as client:
        if args.delete:
            for subject_id in args.delete:
                client.delete_subject(args.gallery, subject_id)
        elif args.action == "list":
            (common.print_json if args.json else _print_subjects)(
                client.list_subjects(args.gallery)
            )
        elif args.action == "flagged":
            _list_flagged_photos(client, args)
        elif args.action == "rename":
            _show_subject(client.rename_subject(args.gallery, args.subject, args.to), args)
        elif args.action == "merge":
            _show_subject(client.merge_subjects(args.gallery, args.subject, args.into), args)
        else:
            if args.action == "edit":
                _edit_subject(client, args)
            _show_subject(client.get_subject(args.gallery, args.subject), args)
