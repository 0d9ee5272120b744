"""Report who passes a camera, and when. Each SOURCE is decoded locally; only frames are sent.

Example:
  standoff watch rtsp://gate.example/stream --camera gate --gallery staff --gallery banned
  standoff watch --config site.toml
"""

import argparse
import hashlib
import logging
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from platformdirs import user_state_path
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from standoff.cameras.addresses import redact_address
from standoff.cameras.readers import name_sources
from standoff.cameras.settings import DEFAULT_FRAME_RATE, MODALITIES
from standoff.cameras.sightings import CameraStatus, HealthEvent, Sighting
from standoff.cameras.sources import derive_camera_names
from standoff.cli import common
from standoff.connection import Connection
from standoff.errors import InvalidArgumentError, StandoffError
from standoff.sites.alerts import erase_expired_alerts
from standoff.sites.config import SiteConfig, build_config, expand_env_reference, parse_site_file
from standoff.sites.metrics import WatcherCollector, serve_metrics
from standoff.sites.router import AlertRouter
from standoff.sites.supervisor import SiteFile, Supervisor
from standoff.sites.webhook import SECRET_VARIABLE

_logger = logging.getLogger("standoff.cameras")
_COLUMNS = ("camera", "start", "end", "decision", "subject", "gallery", "false-match probability")
_BOX_FIELDS = ("X", "Y", "WIDTH", "HEIGHT")


def _add_camera_flags(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument_group("cameras").add_argument
    add_argument(
        "--gallery",
        action="append",
        dest="galleries",
        metavar="GALLERY",
        help="a gallery to search; repeat it for several (default: default)",
    )
    add_argument(
        "--camera", action="append", metavar="NAME", help="a name for each source, in order"
    )
    add_argument(
        "--fpir", type=float, help="target false positive identification rate per sighting"
    )
    add_argument("--modality", choices=MODALITIES, help="what the cameras see (default: face)")
    add_argument("--bodies", action="store_true", help="track whole people as well as faces")
    add_argument(
        "--region", type=float, nargs=4, metavar=_BOX_FIELDS, help="region of interest, in pixels"
    )
    add_argument(
        "--exclude",
        action="append",
        type=float,
        nargs=4,
        metavar=_BOX_FIELDS,
        help="ignore faces in this box, such as a poster; repeat it for several",
    )
    add_argument(
        "--min-face", type=float, metavar="PIXELS", help="ignore narrower faces (default: 32)"
    )
    add_argument(
        "--frame-rate",
        type=float,
        help=f"frames to examine per second (default: {DEFAULT_FRAME_RATE:g})",
    )
    add_argument(
        "--rotate",
        type=int,
        metavar="DEGREES",
        help="rotate the frames clockwise by 0, 90, 180 or 270 (default: detect it)",
    )
    add_argument("--camera-ca", metavar="PEM", help="trust this authority for the cameras' TLS")
    add_argument(
        "--recorded-at",
        metavar="TIME",
        help="when a recording began, such as 2030-06-30T18:00; local unless it has a zone",
    )


def _add_output_flags(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument_group("output").add_argument
    add_argument("--webhook", metavar="URL", help=f"POST each event, signed with {SECRET_VARIABLE}")
    add_argument("--mqtt", metavar="URL", help="publish each event to this mqtt(s):// broker")
    add_argument("--mqtt-ca", metavar="PEM", help="trust this authority for the broker's TLS")
    add_argument("--state-directory", metavar="DIR", help="where undelivered alerts are kept")
    add_argument("--metrics-listen", metavar="HOST:PORT", help="serve Prometheus metrics")
    add_argument(
        "--annotate", metavar="OUT", help="write a video with boxes and names, such as out.mp4"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="*",
        metavar="SOURCE",
        help="a video file, an rtsp:// or http:// URL, a local camera's index, or env:NAME "
        "for a source in that variable, which keeps its password out of the process list",
    )
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="a TOML file of cameras, instead of SOURCE; it is reloaded when it changes",
    )
    _add_camera_flags(parser)
    _add_output_flags(parser)
    common.add_connection_flags(parser)
    original_error = parser.error

    def exit_with_redacted_error(message: str) -> NoReturn:
        """Redact `message` first: argparse echoes arguments, which may be URLs with passwords."""
        original_error(" ".join(map(redact_address, message.split(" "))))

    parser.error = exit_with_redacted_error  # type: ignore[method-assign]


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(common.format_printable(record.getMessage()), file=sys.stderr, flush=True)


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    _logger.addHandler(handler := _StderrHandler())
    try:
        yield
    finally:
        _logger.removeHandler(handler)


@contextmanager
def _stop_on_signals(supervisor: Supervisor) -> Iterator[None]:
    """Stop gracefully on the first SIGINT or SIGTERM; a second uses the previous handler.

    A signal is the normal way to end a live source. If no source is live, the input was not read to
    its end, so this raises `KeyboardInterrupt`.
    """
    signal_numbers = (signal.SIGINT, signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    stopped = threading.Event()
    previous_handlers = {
        signal_number: signal.getsignal(signal_number) for signal_number in signal_numbers
    }

    def restore_handlers() -> None:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)

    def handle_signal(*_: object) -> None:
        restore_handlers()
        stopped.set()
        supervisor.stop()

    for signal_number in signal_numbers:
        signal.signal(signal_number, handle_signal)
    try:
        yield
    finally:
        restore_handlers()
    if stopped.is_set() and not any(camera.live for camera in supervisor.list_cameras()):
        raise KeyboardInterrupt


def _format_time(seconds: float, live: bool) -> str:
    """Format `seconds` as a local date and time if `live`, or else as an offset into the file."""
    if live:
        return datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M:%S")
    whole_seconds, tenths = divmod(round(seconds * 10), 10)
    return f"{timedelta(seconds=whole_seconds)}.{tenths}"


def _render_progress(cameras: Sequence[CameraStatus]) -> Table:
    table = Table.grid(padding=(0, 2))
    for camera in cameras:
        if camera.live:
            state = f"waiting for the {camera.lost}" if camera.lost else camera.state or ""
            counts = f"{camera.frames:,} frames, {camera.dropped:,} dropped, {camera.gaps} gaps"
            table.add_row(common.format_printable(camera.name), state, counts)
        else:
            bar = ProgressBar(camera.duration, camera.position or 0, width=30)
            table.add_row(
                common.format_printable(camera.name), bar, _format_time(camera.position or 0, False)
            )
    return table


class _SightingTable:
    """A table that prints each row immediately, so that memory use stays constant."""

    def __init__(self, config: SiteConfig) -> None:
        cameras = config.cameras
        self._name_width = max(6, *map(len, cameras))
        self._gallery_width = max(
            7, *(len(name) for item in cameras.values() for name in item.galleries)
        )
        self.row_count = 0

    def print_sighting(self, sighting: Sighting) -> None:
        """Print a row for each gallery that matched, or one row if none did."""
        is_dated = not sighting.recording or sighting.recorded_at is not None
        start, end = (
            _format_time(seconds + (sighting.recorded_at or 0), is_dated)
            for seconds in (sighting.start, sighting.end)
        )
        widths = (self._name_width, len(start), len(start), 12, 16, self._gallery_width, 0)
        if not self.row_count:
            common.print_row(_COLUMNS, widths)
        results: list[tuple[object, ...]] = [
            (
                "match (body)" if match.evidence == "body" else "match",
                match.subject_id,
                match.gallery,
                match.false_match_probability,
            )
            for match in sighting.matches
        ]
        for cells in results or [(sighting.decision, "", "", sighting.reason)]:
            times = (start, end if sighting.final else "in view")
            common.print_row((sighting.camera, *times, *cells), widths)
            self.row_count += 1
        sys.stdout.flush()


def _describe_empty_result(cameras: Sequence[CameraStatus]) -> str:
    if gap_count := sum(camera.gaps for camera in cameras):
        return f"Nobody was seen in the examined frames, but there were gaps: {gap_count}."
    if any(camera.small_faces for camera in cameras):
        return "Nobody was seen, apart from faces narrower than --min-face."
    return "Nobody was seen."


def _report_events(supervisor: Supervisor, router: AlertRouter, config: SiteConfig) -> None:
    """Deliver and print each event. A recording's early sightings are omitted."""
    table, as_json = _SightingTable(config), config.options.json_output
    for event in supervisor.iter_events():
        if isinstance(event, Sighting) and event.recording and not event.final:
            continue
        router.publish_event(event)
        if isinstance(event, HealthEvent):
            if (event.previous_state, event.state) == (None, "up"):
                continue
            _logger.warning(
                "%s is %s", event.camera, ": ".join(filter(None, (event.state, event.detail)))
            )
        if as_json:
            print(event.to_json(), flush=True)
        elif isinstance(event, Sighting):
            table.print_sighting(event)
    if not (table.row_count or as_json):
        print(_describe_empty_result(supervisor.list_cameras()))


def _build_flag_config(args: argparse.Namespace) -> SiteConfig:
    try:
        addresses = list(map(expand_env_reference, args.sources))
    except ValueError as error:
        raise InvalidArgumentError(str(error)) from None
    names = args.camera or derive_camera_names(
        [int(text) if text.isdecimal() else text for text in addresses]
    )
    sources = name_sources(addresses, names)
    return build_config(args, {"cameras": {name: {"source": sources[name]} for name in sources}})


def _select_state_directory(args: argparse.Namespace, config: SiteConfig) -> Path:
    """Return `state_directory`, or else one that is specific to the site file or the sources."""
    if config.options.state_directory:
        return config.options.state_directory
    parent_directory = user_state_path("standoff") / "watchers"
    erase_expired_alerts(parent_directory)
    sources = {name: (item.source, item.galleries) for name, item in config.cameras.items()}
    identity = str(args.config.absolute()) if args.config else repr(sources)
    return parent_directory / hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:16]


@contextmanager
def _prefix_errors(path: Path | None) -> Iterator[None]:
    """Name the site file in the errors that the block raises."""
    try:
        yield
    except StandoffError as error:
        raise (type(error)(f"{path}: {error}", error.reason) if path else error) from None


def _start_supervisor(
    args: argparse.Namespace, stack: ExitStack
) -> tuple[Supervisor, AlertRouter, SiteConfig]:
    site_file = None
    if args.config:
        directory = args.config.absolute().parent
        site_file = SiteFile(
            args.config, lambda data: build_config(args, parse_site_file(data), directory)
        )
    config = site_file.load_config() if site_file else _build_flag_config(args)
    router = AlertRouter(_select_state_directory(args, config))
    stack.callback(router.close, config.options.timeout)
    clients = stack.enter_context(ExitStack())

    @cache
    def connect(options: tuple[tuple[str, Any], ...]) -> Connection:
        client = common.create_client(argparse.Namespace(**vars(args) | dict(options)))
        return clients.enter_context(client)._connection

    supervisor = Supervisor(
        lambda camera: connect(camera.get_connection_options()), router, site_file
    )
    stack.callback(supervisor.close)
    supervisor.apply_config(config)
    if address := config.options.metrics_listen:
        collector = WatcherCollector(supervisor.list_cameras, router)
        stack.enter_context(serve_metrics(address, collector))
    return supervisor, router, config


def run_command(args: argparse.Namespace) -> None:
    if bool(args.sources) == bool(args.config) or (args.config and args.camera):
        raise InvalidArgumentError("expected either SOURCE (with any --camera), or --config FILE")
    with ExitStack() as stack:
        stack.enter_context(_log_to_stderr())
        with _prefix_errors(args.config):
            supervisor, router, config = _start_supervisor(args, stack)
        stack.enter_context(_stop_on_signals(supervisor))
        if sys.stderr.isatty():
            progress = Live(
                get_renderable=lambda: _render_progress(supervisor.list_cameras()),
                console=Console(stderr=True, markup=False, emoji=False, soft_wrap=True),
                transient=True,
                redirect_stdout=sys.stdout.isatty(),
            )
            stack.enter_context(progress)
        _report_events(supervisor, router, config)
