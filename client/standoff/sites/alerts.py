"""Alerts, and the private directory that holds each one until it is delivered."""

import json
import logging
import os
import secrets
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from standoff.cameras.sightings import HealthEvent, Sighting
from standoff.errors import StandoffError

_logger = logging.getLogger("standoff.cameras")
RETRY_SECONDS = 24 * 3600.0


@dataclass(frozen=True)
class Alert:
    """One event on its way to one destination."""

    id: str  # sorts by creation time, and is the same in every attempt
    created_at: float
    transport: str  # "webhook" or "mqtt"
    destination_id: str  # a digest of the URL, which may contain a password
    camera: str
    event_type: str  # "sighting" or "health"
    body: str

    @classmethod
    def from_event(cls, event: Sighting | HealthEvent, transport: str, destination_id: str) -> Self:
        return cls(
            f"msg_{time.time_ns():020}{secrets.token_hex(4)}",
            time.time(),
            transport,
            destination_id,
            event.camera,
            "sighting" if isinstance(event, Sighting) else "health",
            event.to_json(),
        )

    def is_expired(self) -> bool:
        return time.time() - self.created_at > RETRY_SECONDS


def _open_private_file(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _erase_file(path: Path) -> None:
    """Overwrite the file at `path` with zeros, and delete it."""
    with suppress(FileNotFoundError):
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
            file.flush()
            os.fsync(file.fileno())
        path.unlink()


def erase_expired_alerts(parent_directory: Path) -> None:
    """Erase the expired alerts of the state directories in `parent_directory` that are unused."""
    for alerts_directory in parent_directory.glob("*/alerts"):
        with suppress(Timeout, OSError), FileLock(alerts_directory / "lock", blocking=False):
            for path in alerts_directory.glob("msg_*"):
                if time.time() - path.stat().st_mtime > RETRY_SECONDS:
                    _erase_file(path)


class AlertStore:
    """One file for each undelivered alert. It locks its directory against other watchers."""

    def __init__(self, state_directory: Path) -> None:
        self.directory = state_directory / "alerts"
        state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.directory.mkdir(mode=0o700, exist_ok=True)
        self._lock = FileLock(self.directory / "lock", mode=0o600, thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise StandoffError(
                f"state_directory: another watcher is using {state_directory}", "BAD_FILE"
            ) from None
        id_path = self.directory / "watcher-id"
        id_path.touch(mode=0o600)
        if not id_path.read_text():
            id_path.write_text(secrets.token_hex(4))
        self.watcher_id = id_path.read_text()

    def load_alerts(self) -> list[Alert]:
        """Return the stored alerts, oldest first, and erase any that a crash left incomplete."""
        alerts = []
        for path in sorted(self.directory.glob("msg_*")):
            try:
                alerts.append(Alert(**json.loads(path.read_bytes())))
            except ValueError, TypeError:
                _logger.warning("erasing %s, which is not a complete alert", path)
                _erase_file(path)
        return alerts

    def save_alert(self, alert: Alert) -> None:
        """Write `alert` durably. If that fails, it can still be delivered from memory."""
        try:
            with open(self.directory / alert.id, "xb", opener=_open_private_file) as file:
                file.write(json.dumps(asdict(alert)).encode())
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            _logger.error("cannot store an alert in %s: %s", self.directory, error.strerror)

    def erase_alert(self, alert: Alert) -> None:
        try:
            _erase_file(self.directory / alert.id)
        except OSError as error:
            _logger.error("cannot erase an alert in %s: %s", self.directory, error.strerror)

    def close(self) -> None:
        self._lock.release()
