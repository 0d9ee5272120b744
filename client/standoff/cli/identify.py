"""Rank a gallery for each image. A video file counts as one person's track.

Example:
    standoff identify gate.jpg lobby.heic walk.mp4 --gallery staff --fpir 0.001
    standoff identify crowd.jpg --gallery staff --every-face --json
"""

import argparse
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from standoff import inputs
from standoff.cli import common
from standoff.client import Client
from standoff.errors import InvalidArgumentError, StandoffError
from standoff.results import Identification

FileResult = list[Identification] | StandoffError
# Batching lets results print incrementally, and overlaps file reads with matching.
_FILES_PER_BATCH, _MAX_CONCURRENT_BATCHES = 32, 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="an image or a video")
    common.add_probe_flags(parser)
    parser.add_argument(
        "--top-k", type=int, default=5, help="how many candidates to show; default: %(default)s"
    )
    parser.add_argument("--fpir", type=float, help="target false positive identification rate")
    mode_group = parser.add_mutually_exclusive_group()
    mode_group.add_argument(
        "--track", action="store_true", help="the images are frames of one person"
    )
    mode_group.add_argument(
        "--every-face", action="store_true", help="identify each face in an image"
    )
    common.add_connection_flags(parser)


def _identify_batch(
    client: Client, args: argparse.Namespace, files: Sequence[str]
) -> list[FileResult]:
    """Identify `files`; return one result per file, or a single result with `--track`."""
    option_names = ("modality", "top_k", "fpir", "rerank", "camera")
    options = {name: getattr(args, name) for name in option_names}
    try:
        if args.every_face:
            return [client.identify_all(args.gallery, files[0], **options)]
        if args.track or len(files) == 1:
            frames = [frame for name in files for frame in inputs.iterate_images(name)]
            return [[client.identify(args.gallery, frames, box=args.box, **options)]]
    except InvalidArgumentError as error:
        return [error]
    file_results = client.identify_many(args.gallery, files, **options)
    return [
        file_result if isinstance(file_result, StandoffError) else [file_result]
        for file_result in file_results
    ]


def _iter_file_results(
    client: Client, args: argparse.Namespace
) -> Iterator[tuple[str, FileResult]]:
    """Yield `(display name, result)` in input order, running batches concurrently."""
    if args.track:
        batch_size = len(args.images)
    elif args.every_face or args.box:
        batch_size = 1
    else:
        batch_size = _FILES_PER_BATCH
    batches = [
        args.images[start : start + batch_size] for start in range(0, len(args.images), batch_size)
    ]
    pool = ThreadPoolExecutor(_MAX_CONCURRENT_BATCHES)
    try:
        batch_results = pool.map(lambda files: _identify_batch(client, args, files), batches)
        for files, file_results in zip(batches, batch_results, strict=True):
            yield from zip(map(inputs.redact_url, files), file_results, strict=False)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _print_identification(name: str, result: Identification) -> None:
    decision = f"match {result.match.subject_id}" if result.match else result.decision
    reason_suffix = f": {result.reason}" if result.reason else ""
    print(common.format_printable(f"{name}: {decision} (fpir {result.fpir:g}){reason_suffix}"))
    if result.candidates:
        id_width = max(
            len("subject"), *(len(candidate.subject_id) for candidate in result.candidates)
        )
        widths = (id_width, 8, 10, 0)
        common.print_row(("subject", "score", "first pass", "false-match probability"), widths)
        for candidate in result.candidates:
            cells = (
                candidate.subject_id,
                candidate.score,
                candidate.first_pass_score,
                candidate.false_match_probability,
            )
            common.print_row(cells, widths)


def _warn_if_no_match_is_possible(gallery: str, result: Identification) -> None:
    """Print a warning if `result` shows that the gallery, not the probe, prevents a match."""
    if not result.candidates:
        cause = "it has no subject with a photo of this modality"
    elif all(candidate.false_match_probability is None for candidate in result.candidates):
        cause = result.reason
    else:
        return
    common.print_stderr(f"nobody can be matched in gallery {gallery!r}: {cause}")


def run_command(args: argparse.Namespace) -> int:
    records: list[dict[str, object]] = []
    is_first_result = True
    with common.create_client(args) as client:
        for name, file_result in _iter_file_results(client, args):
            if isinstance(file_result, StandoffError):
                common.print_stderr(f"{name}: {file_result}")
                records.append(
                    {"image": name, "error": file_result.reason, "message": str(file_result)}
                )
                continue
            if not file_result:
                common.print_stderr(f"{name}: no face")
            for result in file_result:
                if is_first_result:
                    is_first_result = False
                    _warn_if_no_match_is_possible(args.gallery, result)
                records.append({"image": name, **vars(result)})
                if not args.json:
                    _print_identification(name, result)
    if args.json:
        common.print_json(records)
    return 1 if any("error" in record for record in records) else 0
