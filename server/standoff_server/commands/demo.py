"""Start a server, enrol FOLDER/<person>/<photos>, and identify clean and turbulent probes.

With --http the server keeps running, with matches pending review in its console.

Example:
    standoff demo ./faces --http 127.0.0.1:8080
"""

import argparse
import signal
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from standoff import Client, Frame, Identification, InvalidArgumentError
from standoff.cli.common import print_table
from standoff_models.commands import common
from standoff_models.detection.people import InputImage, LocatedFace
from standoff_models.errors import InputError
from standoff_models.evaluation.conditions import FRAME_SIZE, center_face, simulate_probe
from standoff_models.imaging.directories import list_photos_by_subject
from standoff_models.imaging.images import read_image
from standoff_models.modalities import Modality
from standoff_models.simulation import emission
from standoff_models.simulation.canvas import Portrait
from standoff_server.commands import demo_clip, demo_picture
from standoff_server.commands.launch import ServerProcess, launch_server
from standoff_server.errors import ServiceError

EXPECTED_ERRORS = (*common.EXPECTED_ERRORS, ServiceError)
_GALLERY = "demo"
_MAX_SUBJECT_COUNT, _PROBES_PER_SUBJECT = 100, 2
_FPIR = 0.01
_NON_MATED_INTERVAL = 5  # Every fifth subject is not enrolled.
_PENDING_REVIEW_COUNT = 16  # fills one screen of the review queue
_REVIEW_SECONDS = 86_400
_CONDITIONS = {"clean": "clean", "far, simulated": "far", "tilt-heavy, simulated": "tilt-heavy"}

_NamedFaces = Sequence[tuple[str, LocatedFace]]  # (subject name, face)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", type=Path, metavar="folder", help="one subdirectory of photos per subject"
    )
    parser.add_argument(
        "--picture",
        type=Path,
        default=Path("standoff-demo.png"),
        help="path of the re-ranking figure; the clip is written beside it; default: %(default)s",
    )
    parser.add_argument("--http", metavar="HOST:PORT", help="keep serving the console there")
    common.add_model_flags(parser)


def _enroll_subjects(client: Client, photos_by_subject: Mapping[str, Sequence[Path]]) -> list[str]:
    """Create the gallery, enroll each subject's first photo, and return the enrolled names."""
    client.create_gallery(_GALLERY, default_fpir=_FPIR)
    enrolled = []
    for name, photos in photos_by_subject.items():
        try:
            client.enroll(_GALLERY, name, photos[0])
            enrolled.append(name)
        except InvalidArgumentError as error:
            print(f"Skipped {photos[0]}: {error}")
    return enrolled


def _identify_probe(client: Client, probe: bytes, rerank: bool) -> Identification:
    """Identify `probe` with a fixed box, as from a tracker, so that detection cannot fail."""
    box = np.array([42, 28, 95, 124]) * len(read_image(probe)) / FRAME_SIZE
    return client.identify(
        _GALLERY, probe, box=box, rerank=rerank, include_crops=True, include_tilt=True
    )


def _format_rate(outcomes: Sequence[bool]) -> str:
    """Format the count and percentage of true `outcomes`."""
    return (
        f"{sum(outcomes)} of {len(outcomes)} ({np.mean(outcomes):.0%})"
        if outcomes
        else "none tried"
    )


def _verify_thermal_probes(client: Client, mated: _NamedFaces, enrolled: Sequence[str]) -> None:
    """Verify each simulated thermal probe against its own subject and the previous one."""
    mated_matches: list[bool] = []
    non_mated_matches: list[bool] = []
    for seed, (name, face) in enumerate(mated):
        portrait = Portrait.from_image(face.image, face.landmarks)
        thermal_image = emission.render_thermal_image(portrait, np.random.default_rng(seed))
        frame = Frame(thermal_image, landmarks=portrait.landmarks)
        for matches, subject_id in (
            (mated_matches, name),
            (non_mated_matches, enrolled[enrolled.index(name) - 1]),
        ):
            result = client.verify(
                frame, gallery=_GALLERY, subject_id=subject_id, modality="thermal", fmr=_FPIR
            )
            matches.append(result.is_match)
    print(
        f"Simulated thermal, verified at an FMR of {_FPIR:.0%}: "
        f"{_format_rate(mated_matches)} as themselves, "
        f"{_format_rate(non_mated_matches)} as someone else"
    )


def _detect_probe_faces(
    args: argparse.Namespace,
    photos_by_subject: Mapping[str, Sequence[Path]],
    enrolled: Sequence[str],
) -> _NamedFaces:
    """Detect the face in up to `_PROBES_PER_SUBJECT` unenrolled photos of each subject."""
    locator = common.create_pipeline(args).modalities[Modality.FACE].locator
    faces = []
    for name, photos in photos_by_subject.items():
        unenrolled_photos = photos[1:] if name in enrolled else photos
        for path in unenrolled_photos[:_PROBES_PER_SUBJECT]:
            try:
                face = locator.locate_primary(InputImage(path.read_bytes()))
                assert isinstance(face, LocatedFace)
                faces.append((name, face))
            except InputError as error:
                print(f"Skipped {path}: {error}")
    return faces


def _compare_conditions(
    client: Client, faces: _NamedFaces, enrolled: Sequence[str]
) -> list[demo_picture.RerankComparison]:
    """Print one row of results per condition, and return the last condition's comparisons."""
    rng, rows = np.random.default_rng(0), []
    for label, condition in _CONDITIONS.items():
        trials, non_mated_rejections = [], []
        for name, face in faces:
            (probe,) = simulate_probe(center_face(face), condition, rng)
            after = _identify_probe(client, probe, rerank=True)
            if name in enrolled:
                before = _identify_probe(client, probe, rerank=False)
                trials.append(demo_picture.RerankComparison(name, probe, before, after))
            else:
                non_mated_rejections.append(after.match is None)
        first_pass = [trial.is_rank1_correct(trial.before) for trial in trials]
        reranked = [trial.is_rank1_correct(trial.after) for trial in trials]
        matched = [
            trial.after.match is not None and trial.is_rank1_correct(trial.after)
            for trial in trials
        ]
        rows.append(
            (label, *map(_format_rate, (first_pass, reranked, matched, non_mated_rejections)))
        )
    rank_headers = ("rank-1, first pass", "rank-1, re-ranked")
    print_table(("probes", *rank_headers, "matched", "unenrolled not matched"), rows)
    return trials


def _create_pending_reviews(
    client: Client, photos_by_subject: Mapping[str, Sequence[Path]], mated: _NamedFaces
) -> None:
    """Enroll extra photos, and identify probes with a camera name to fill the review queue."""
    client.update_gallery(_GALLERY, review_seconds=_REVIEW_SECONDS)
    rng, cameras = np.random.default_rng(1), list(_CONDITIONS)
    for index, (name, face) in enumerate(list(dict(mated).items())[:_PENDING_REVIEW_COUNT]):
        if extra_photos := list(photos_by_subject[name][1 + _PROBES_PER_SUBJECT :][:2]):
            with suppress(InvalidArgumentError):
                client.enroll(_GALLERY, name, extra_photos)
        camera = cameras[index % len(cameras)]
        (probe,) = simulate_probe(center_face(face), _CONDITIONS[camera], rng)
        with suppress(InvalidArgumentError):
            client.identify(_GALLERY, probe, camera=camera)


def _serve_until_interrupted(client: Client, server: ServerProcess) -> None:
    """Print the console URL and API keys, then block until Ctrl-C or until the server exits."""
    pending_count = client.summarize_reviews(_GALLERY).waiting
    reviewer_key = client.create_key("reviewer", ["review"])
    with suppress(KeyboardInterrupt):
        print(
            f"\n{pending_count} matches are waiting. Open {server.http} and sign in with a key:\n"
            f"  everything:   {server.key}\n"
            f"  only reviews: {reviewer_key}\n"
            "Ctrl-C stops the server, and erases its data.",
            flush=True,
        )
        raise ServiceError(f"the server stopped with exit status {server.process.wait()}")


def run_command(args: argparse.Namespace) -> None:
    """Run the demo against a temporary server, whose data is deleted on exit."""
    photos_by_subject = dict(
        list(list_photos_by_subject(args.directory).items())[:_MAX_SUBJECT_COUNT]
    )
    flags = [argument for pack in args.pack for argument in ("--pack", pack)]
    if args.models:
        flags += ["--models", args.models]
    if args.http:
        flags += ["--http", args.http]
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # Each signal raises KeyboardInterrupt, so that the temporary data is deleted.
            signal.signal(signal_number, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        launch_server(Path(temporary_directory) / "data", *flags) as server,
        Client(server.address, server.key) as client,
    ):
        gallery_subjects = [
            name for index, name in enumerate(photos_by_subject, 1) if index % _NON_MATED_INTERVAL
        ]
        enrolled = _enroll_subjects(
            client, {name: photos_by_subject[name] for name in gallery_subjects}
        )
        faces = _detect_probe_faces(args, photos_by_subject, enrolled)
        mated = [(name, face) for name, face in faces if name in enrolled]
        if len(enrolled) < 2 or not mated:
            raise InputError(
                "the demo requires at least 2 enrolled subjects and 1 mated probe, "
                f"got {len(enrolled)} subjects and {len(mated)} probes"
            )
        print(f"Enrolled {len(enrolled)} people, one photo each. The stated FPIR is {_FPIR:.0%}.")
        trials = _compare_conditions(client, faces, enrolled)
        _verify_thermal_probes(client, mated, enrolled)
        demo_picture.draw_rerank_figure(trials, args.picture)
        print(f"Wrote {args.picture}")
        demo_clip.run_watch_demo(
            client, _GALLERY, faces, enrolled, args.picture.with_suffix(".mp4")
        )
        if args.http:
            _create_pending_reviews(client, photos_by_subject, mated)
            _serve_until_interrupted(client, server)
