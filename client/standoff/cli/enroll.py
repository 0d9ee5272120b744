"""Load a watchlist: a directory of <id>.jpg or <id>/<photos>, a zip of those, or a table.

A table is a CSV file or an .xlsx workbook, with an ID column and one or more photo path columns.
A clip may stand in for any photo. Run the command again to resume.
Photos that are already enrolled are skipped.

Example:
    standoff enroll people/ --gallery staff
    standoff enroll staff.xlsx --gallery staff --id-column Badge --sync
"""

import argparse
import codecs
import dataclasses
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import track

from standoff.cli import common
from standoff.client import Client
from standoff.errors import InvalidArgumentError, NotFoundError
from standoff.watchlist import report, sync
from standoff.watchlist.loader import SubjectLoadResult, WatchlistLoader
from standoff.watchlist.rows import Watchlist, WatchlistOptions
from standoff.watchlist.sources import read_watchlist

_MAX_DISPLAYED_ITEMS = 20


def parse_encoding_flag(name: str) -> str:
    """Return the canonical codec name for the value of `--encoding`."""
    try:
        return codecs.lookup(name).name
    except LookupError:
        raise argparse.ArgumentTypeError(f"unknown encoding {name!r}") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("source", type=Path, metavar="DIRECTORY|ZIP|CSV|XLSX", help="the watchlist")
    common.add_gallery_flag(parser)
    add_argument(
        "--modality",
        choices=("face", "body", "thermal"),
        default="face",
        help="what the photos show; default: %(default)s",
    )
    add_argument(
        "--with-body", action="store_true", help="also enroll the body that each face belongs to"
    )
    add_argument("--dry-run", action="store_true", help="validate every photo, store nothing")
    add_argument(
        "--insist", action="store_true", help="enroll photos that appear mislabeled or mixed"
    )
    add_argument(
        "--refused",
        type=Path,
        default=Path("standoff-refused.csv"),
        metavar="FILE",
        help="report of refused and flagged rows; default: %(default)s",
    )
    add_argument(
        "--workers",
        type=int,
        default=8,
        choices=range(1, 65),
        metavar="1-64",
        help="subjects enrolled concurrently; default: %(default)s",
    )

    add_argument = parser.add_argument_group("reading the source").add_argument
    add_argument("--id-column", metavar="NAME", help="the column of ids")
    add_argument(
        "--image-column",
        dest="image_columns",
        action="append",
        default=[],
        metavar="NAME",
        help="a column of photos' paths; repeat it for more",
    )
    add_argument(
        "--expiry-column", metavar="NAME", help="the column of dates after which a person is erased"
    )
    add_argument(
        "--date-order", choices=("dmy", "mdy"), help="how to read a date such as 01/02/2030"
    )
    add_argument("--sheet", metavar="NAME", help="the workbook's sheet")
    add_argument(
        "--layout", choices=("flat", "folders"), help="whether files or directories are named by id"
    )
    add_argument(
        "--encoding",
        type=parse_encoding_flag,
        help="of the CSV or the zip's names; default: Unicode",
    )

    add_argument = parser.add_argument_group("erasing what the source no longer has").add_argument
    add_argument("--sync", action="store_true", help="list it, and ask whether to erase it")
    add_argument("--yes", action="store_true", help="with --sync, erase it without asking")
    add_argument(
        "--erase-up-to",
        type=int,
        metavar="PEOPLE",
        help="the maximum that --sync may erase; default: a fifth of the gallery",
    )
    common.add_connection_flags(parser)


def _has_gallery(client: Client, gallery: str) -> bool:
    try:
        client.get_gallery(gallery)
    except NotFoundError:
        return False
    return True


def _create_gallery(client: Client, args: argparse.Namespace) -> None:
    existing_names = ", ".join(
        gallery.name for gallery in client.list_galleries()[:_MAX_DISPLAYED_ITEMS]
    )
    if not args.dry_run:
        client.create_gallery(args.gallery)
    message = f"{'Would create' if args.dry_run else 'Created'} the new gallery {args.gallery}."
    common.print_stderr(
        f"{message} The others are: {existing_names}" if existing_names else message
    )


def _load_watchlist(
    client: Client, args: argparse.Namespace, watchlist: Watchlist, is_new_gallery: bool
) -> list[SubjectLoadResult]:
    subject_ids = {row.subject_id for row in watchlist.rows}
    common.print_stderr(
        f"People in {args.source}: {len(subject_ids - {''})}, with {watchlist.summary}."
    )
    loader = WatchlistLoader(
        client,
        args.gallery,
        args.modality,
        args.dry_run,
        args.insist,
        args.workers,
        is_new_gallery,
        args.with_body,
    )
    console = Console(stderr=True)
    results, hide_progress = loader.load_rows(watchlist.rows), not console.is_terminal
    return list(
        track(results, "Enrolling", len(subject_ids), console=console, disable=hide_progress)
    )


def _write_report(args: argparse.Namespace, notes: Sequence[dict[str, str]]) -> None:
    """Write `notes` to the `--refused` file, or remove a stale report if there are none."""
    path: Path = args.refused
    if path.resolve() == args.source.resolve():
        path = path.with_stem(f"{path.stem}-again")
    if notes:
        if not args.json:
            common.print_table(
                report.COLUMNS, (list(note.values()) for note in notes[:_MAX_DISPLAYED_ITEMS])
            )
        report.write_report(path, notes)
        common.print_stderr(f"All {len(notes)} refused, expired and flagged rows are in {path}")
    elif report.remove_stale_report(path):
        common.print_stderr(f"Nothing was refused, so the earlier {path} was removed.")


def _confirm_sync(args: argparse.Namespace, plan: sync.SyncPlan) -> bool:
    """Return whether the user confirms `plan`.

    Sets `plan.abort_reason` if `--yes` was passed but the plan exceeds the removal limit.
    """
    removed_count = plan.removed_subject_count
    if args.erase_up_to is None and plan.exceeds_removal_limit:
        excess = f"it would erase {removed_count}, more than a fifth of the gallery's people"
        if not args.yes and common.is_interactive():
            reply = common.prompt_user(f"To confirm, type the number: {excess}.")
            return reply == str(removed_count)
    elif args.erase_up_to is not None and removed_count > args.erase_up_to:
        excess = f"it would erase {removed_count} people, more than {args.erase_up_to}"
    else:
        prompt = f"Erase these {len(plan.removals)}? Type yes, or pass --yes."
        return args.yes or common.prompt_user(prompt).lower() in ("y", "yes")
    advice = f"{excess}. If that is right, pass --erase-up-to {removed_count}"
    if args.yes:
        plan.abort_reason = advice
    else:
        common.print_stderr(f"Nothing was erased: {advice} --yes")
    return False


def _apply_sync(client: Client, args: argparse.Namespace, plan: sync.SyncPlan) -> int:
    """Print `plan` and apply it if confirmed; return the count of erased subjects and photos."""
    for subject_id, reason in plan.retained.items():
        common.print_stderr(f"kept subject {subject_id}: {reason}")
    for removal in plan.removals:
        target = f"photo {removal.photo_id} of" if removal.photo_id else "subject"
        common.print_stderr(f"not in the source: {target} {removal.subject_id}")
    if plan.removals and not args.dry_run and _confirm_sync(args, plan):
        sync.apply_removals(client, args.gallery, plan.removals)
        return len(plan.removals)
    if plan.abort_reason:
        common.print_stderr(f"The sync erased nothing, because {plan.abort_reason}")
    return 0


def run_command(args: argparse.Namespace) -> int:
    options = WatchlistOptions(
        **{field.name: getattr(args, field.name) for field in dataclasses.fields(WatchlistOptions)}
    )
    if args.with_body and args.modality != "face":
        raise InvalidArgumentError(f"--with-body requires --modality face, got {args.modality}")
    watchlist, plan = read_watchlist(args.source, options), sync.SyncPlan()
    with common.create_client(args) as client:
        gallery_exists = _has_gallery(client, args.gallery)
        if not gallery_exists:
            _create_gallery(client, args)
        enrolled = client.list_subjects(args.gallery) if args.sync and gallery_exists else []
        subject_results = _load_watchlist(
            client, args, watchlist, is_new_gallery=not gallery_exists
        )
        row_results = [
            row_result
            for subject_result in subject_results
            for row_result in subject_result.row_results
        ]
        notes = [report.format_note(row_result) for row_result in row_results if row_result.reason]
        _write_report(args, notes)
        counts = Counter(row_result.status for row_result in row_results)
        totals = {name: counts[name] for name in ("enrolled", "duplicate", "refused", "expired")}
        if args.sync:
            plan = sync.plan_sync(enrolled, watchlist, subject_results, args.modality)
            totals |= {"stale": len(plan.removals), "removed": _apply_sync(client, args, plan)}

    ids_with_unlisted_photos = [
        subject_result.subject_id
        for subject_result in subject_results
        if subject_result.unlisted_photo_ids
    ]
    if ids_with_unlisted_photos and not args.sync:
        displayed_ids = ", ".join(ids_with_unlisted_photos[:_MAX_DISPLAYED_ITEMS])
        common.print_stderr(
            "People who keep earlier photos that this source does not list: "
            f"{len(ids_with_unlisted_photos)} ({displayed_ids}). "
            "If those were replaced, erase them with --sync."
        )
    if args.json:
        details = {
            "new_gallery": not gallery_exists,
            "with_unlisted_photos": ids_with_unlisted_photos,
            "notes": notes,
        }
        if args.sync:
            details |= {"kept": plan.retained, "sync_refused": plan.abort_reason or None}
        common.print_json({**totals, "dry_run": args.dry_run, **details})
    else:
        summary = ", ".join(f"{count} {status}" for status, count in totals.items())
        print(f"{summary} (dry run: nothing was changed)" if args.dry_run else summary)
    return 1 if plan.abort_reason or counts["refused"] == len(row_results) else 0
