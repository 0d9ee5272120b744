"""Runs a site's cameras, and applies changes to the site file while they run."""

import logging
import queue
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from standoff import errors
from standoff.cameras.sightings import CameraStatus, HealthEvent, Sighting
from standoff.cameras.sources import SourceError
from standoff.cameras.stream import CameraStream
from standoff.cameras.watch import CameraThreads, StreamEnded
from standoff.connection import Connection
from standoff.sites.config import CameraOptions, SiteConfig, read_site_file
from standoff.sites.router import AlertRouter

_logger = logging.getLogger("standoff.cameras")
_POLL_SECONDS = 0.5
_RESTART_SECONDS = 30.0
_STARTUP_KEYS = {
    "state_directory": "state_directory",
    "metrics_listen": "metrics_listen",
    "json_output": "json",
}
_ALERT_KEYS = {"webhook", "mqtt", "mqtt_ca"}


class SiteFile:
    """Detects changes by content, which also works for a ConfigMap's swapped symbolic link."""

    def __init__(self, path: Path, parse_config: Callable[[bytes], SiteConfig]) -> None:
        self.path, self._parse_config = path, parse_config
        self._loaded = self._previous = b""

    def load_config(self) -> SiteConfig:
        self._loaded = self._previous = read_site_file(self.path)
        return self._parse_config(self._loaded)

    def poll_change(self) -> SiteConfig | None:
        """Return new contents once they are the same in two polls, so not half written."""
        try:
            contents = read_site_file(self.path)
        except errors.StandoffError:
            contents = b""
        is_stable, self._previous = contents == self._previous, contents
        if not is_stable or contents == self._loaded:
            return None
        self._loaded = contents
        return self._parse_config(contents or read_site_file(self.path))


@dataclass
class _Camera:
    options: CameraOptions
    stream: CameraStream
    start_time: float | None = 0.0  # on the monotonic clock; None once started


def _name_offending_key(camera: str, error: errors.StandoffError) -> errors.StandoffError:
    """Prefix the message of `error` with the key that it concerns."""
    message = str(error)
    if isinstance(error, errors.UnauthenticatedError):
        return error
    if isinstance(error, SourceError):
        key = ".source"
    elif isinstance(error, errors.NotFoundError | errors.PermissionDeniedError):
        key = ".galleries"
    else:
        first_word = message.split(" ")[0].rstrip(":")
        key = f".{first_word}" if first_word in CameraOptions.model_fields else ""
        message = message.removeprefix(f"{first_word}: ")
    return type(error)(f"cameras.{camera}{key}: {message}", error.reason)


class Supervisor:
    """Iterates over the sightings and health events of a changing set of cameras."""

    def __init__(
        self,
        connect: Callable[[CameraOptions], Connection],
        router: AlertRouter,
        site_file: SiteFile | None,
    ) -> None:
        self._connect, self._router, self._site_file = connect, router, site_file
        self._threads = CameraThreads()
        self._config: SiteConfig | None = None
        self._cameras: dict[str, _Camera] = {}
        self._running: dict[str, CameraStream] = {}  # includes replaced streams until they end
        self._is_stopping = False
        self._first_error: Exception | None = None

    def list_cameras(self) -> list[CameraStatus]:
        return [camera.stream.status for camera in self._cameras.values()]

    def apply_config(self, config: SiteConfig) -> None:
        """Start, replace and stop cameras to match `config`. If that raises, nothing changes."""
        is_alone = self._site_file is None and len(config.cameras) == 1
        cameras: dict[str, _Camera] = {}
        unreachable = set[Connection]()
        for name, options in config.cameras.items():
            current = self._cameras.get(name)
            if current and current.options.model_dump(exclude=_ALERT_KEYS) == options.model_dump(
                exclude=_ALERT_KEYS
            ):
                cameras[name] = current
                continue
            try:
                connection = self._connect(options)
                stream = self._create_stream(name, options, is_alone)
                if self._site_file and not (connection in unreachable or stream.check_settings()):
                    unreachable.add(connection)
            except errors.StandoffError as error:
                raise (_name_offending_key(name, error) if self._site_file else error) from None
            cameras[name] = _Camera(options, stream)
        self._router.configure(config)
        for name, camera in self._cameras.items():
            if cameras.get(name) is not camera:
                camera.stream.stop()
        self._cameras, self._config = cameras, config

    def stop(self) -> None:
        """Stop reading frames. The open sightings are finalized, and then iteration ends."""
        self._is_stopping = True
        for stream in self._running.values():
            stream.stop()

    def close(self) -> None:
        self._threads.cancel()
        self._threads.join()

    def iter_events(self) -> Iterator[Sighting | HealthEvent]:
        """Yield events until every source has ended; then raise the first error, if any."""
        next_poll_time = time.monotonic() + _POLL_SECONDS
        while self._start_due_cameras():
            try:
                event = self._threads.events.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                event = None
            if isinstance(event, Sighting | HealthEvent):
                yield event
            elif isinstance(event, StreamEnded):
                self._handle_stream_end(event)
            if time.monotonic() >= next_poll_time and not self._is_stopping:
                self._reload_site_file()
                next_poll_time = time.monotonic() + _POLL_SECONDS
        if self._first_error:
            raise self._first_error

    def _create_stream(self, name: str, options: CameraOptions, is_alone: bool) -> CameraStream:
        return options.build_settings(name).create_stream(
            self._connect(options), self._threads.emit_event, is_alone
        )

    def _start_due_cameras(self) -> bool:
        """Start each waiting camera whose predecessor has ended; return whether any remains."""
        waiting = [item for item in self._cameras.items() if item[1].start_time is not None]
        for name, camera in waiting:
            is_due = time.monotonic() >= (camera.start_time or 0)
            if is_due and name not in self._running and not self._is_stopping:
                camera.start_time, self._running[name] = None, camera.stream
                self._threads.start_stream(camera.stream)
                if self._is_stopping:  # A signal arrived in between.
                    camera.stream.stop()
        return bool(self._running or (waiting and not self._is_stopping))

    def _handle_stream_end(self, event: StreamEnded) -> None:
        """Record a failure. A site's live camera is restarted, as its gallery may come back."""
        status = event.stream.status
        del self._running[status.name]
        camera = self._cameras.get(status.name)
        if not (event.error and camera and camera.stream is event.stream):
            return
        if self._site_file and status.live and not self._is_stopping:
            message = "%s: %s; restarting it in %.0f s"
            _logger.error(message, status.name, event.error, _RESTART_SECONDS)
            try:
                camera.stream = self._create_stream(status.name, camera.options, is_alone=False)
            except errors.StandoffError as error:
                _logger.error("%s: cannot restart: %s", status.name, error)
            else:
                camera.stream.status.state = status.state
                camera.start_time = time.monotonic() + _RESTART_SECONDS
                return
        elif len(self._cameras) > 1:
            _logger.error("%s: stream failed: %s", status.name, event.error)
        self._first_error = self._first_error or event.error

    def _reload_site_file(self) -> None:
        if not (self._site_file and self._config):
            return
        path, previous_options = self._site_file.path, self._config.options
        try:
            if not (config := self._site_file.poll_change()):
                return
            self.apply_config(config)
        except (errors.StandoffError, OSError) as error:
            _logger.error("%s: %s; the running cameras are unchanged", path, error)
            return
        _logger.warning("%s: reloaded, with %d cameras", path, len(config.cameras))
        for attribute, key in _STARTUP_KEYS.items():
            if getattr(config.options, attribute) != getattr(previous_options, attribute):
                _logger.warning("%s: %s takes effect when the watcher restarts", path, key)
