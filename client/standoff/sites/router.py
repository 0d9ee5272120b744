"""Routes each camera's events to its destinations, through the alert store."""

import hashlib
import logging
import time
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from standoff.cameras.sightings import HealthEvent, Sighting
from standoff.errors import StandoffError
from standoff.sites.alerts import Alert, AlertStore
from standoff.sites.config import SharedOptions, SiteConfig
from standoff.sites.delivery import AlertSender, Transport
from standoff.sites.mqtt import MqttTransport
from standoff.sites.webhook import WebhookTransport, load_secret

_logger = logging.getLogger("standoff.cameras")


class Destination(NamedTuple):
    transport: str  # "webhook" or "mqtt"
    url: str
    ca_file: Path | None

    def compute_id(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:16]


def _list_destinations(options: SharedOptions) -> list[Destination]:
    candidates = (("webhook", options.webhook, None), ("mqtt", options.mqtt, options.mqtt_ca))
    return [Destination(transport, url, ca_file) for transport, url, ca_file in candidates if url]


class AlertRouter:
    """Owns a sender for each destination. It opens the store only once there is one."""

    def __init__(self, state_directory: Path) -> None:
        self.senders: dict[Destination, AlertSender] = {}
        self._state_directory = state_directory
        self._store: AlertStore | None = None
        self._routes: dict[str, list[Destination]] = {}
        self._default_destinations: list[Destination] = []
        self._unrouted_alerts: list[Alert] = []

    def configure(self, config: SiteConfig) -> None:
        """Apply the destinations of `config`. If that raises, the previous ones stay."""
        routes = {name: _list_destinations(camera) for name, camera in config.cameras.items()}
        defaults = _list_destinations(config.options)
        destinations = dict.fromkeys(
            item for items in (defaults, *routes.values()) for item in items
        )
        if not (destinations or self._store):
            return
        store = self._open_store()
        with ExitStack() as stack:
            transports = {}
            for destination in destinations.keys() - self.senders.keys():
                transports[destination] = self._create_transport(destination, store)
                stack.callback(transports[destination].close)
            stack.pop_all()
        for destination, sender in self.senders.items():
            if destination not in destinations:
                self._unrouted_alerts += sender.close(timeout=0)
        self.senders = {
            item: self.senders.get(item) or AlertSender(transports[item], store)
            for item in destinations
        }
        # A removed camera keeps its route, for the sightings that its stream has yet to finalize.
        self._routes = {
            name: [item for item in items if item in destinations] or defaults
            for name, items in self._routes.items()
        } | routes
        self._default_destinations = defaults
        for destination, sender in self.senders.items():
            if isinstance(sender.transport, MqttTransport):
                sender.transport.set_cameras(
                    [name for name in routes if destination in routes[name]]
                )
        self._reroute_alerts(store)

    def publish_event(self, event: Sighting | HealthEvent) -> None:
        """Store `event` for each of its camera's destinations, and schedule its delivery."""
        for destination in self._routes.get(event.camera, ()):
            alert = Alert.from_event(event, destination.transport, destination.compute_id())
            self._open_store().save_alert(alert)
            self.senders[destination].enqueue_alert(alert)

    def close(self, timeout: float) -> None:
        """Keep delivering for at most `timeout` seconds.

        Raises:
            StandoffError: An alert was dropped, or remains undelivered.
        """
        if self._store is None:
            return
        deadline = time.monotonic() + timeout
        senders = self.senders.values()
        queued_count = sum(len(sender.close(deadline - time.monotonic())) for sender in senders)
        self._store.close()
        if failed_count := queued_count + sum(sender.dropped_count for sender in senders):
            raise StandoffError(
                f"failed to deliver {failed_count} of the alerts; {queued_count} remain in "
                f"{self._store.directory}, and are retried when this command next runs",
                "WEBHOOK_FAILED",
            )

    def _open_store(self) -> AlertStore:
        if self._store is None:
            self._store = AlertStore(self._state_directory)
            self._unrouted_alerts = self._store.load_alerts()
        return self._store

    @staticmethod
    def _create_transport(destination: Destination, store: AlertStore) -> Transport:
        if destination.transport == "mqtt":
            return MqttTransport(destination.url, destination.ca_file, store.watcher_id)
        return WebhookTransport(destination.url, load_secret())

    def _find_destination(self, alert: Alert) -> Destination | None:
        """Return the alert's destination or, if its URL has changed, the one that replaced it."""
        candidates: Iterable[Destination] = (
            *(item for item in self.senders if item.compute_id() == alert.destination_id),
            *self._routes.get(alert.camera, self._default_destinations),
        )
        return next((item for item in candidates if item.transport == alert.transport), None)

    def _reroute_alerts(self, store: AlertStore) -> None:
        alerts, self._unrouted_alerts = self._unrouted_alerts, []
        for alert in alerts:
            if destination := self._find_destination(alert):
                self.senders[destination].enqueue_alert(alert)
            elif alert.is_expired():
                store.erase_alert(alert)
            else:
                self._unrouted_alerts.append(alert)
        if self._unrouted_alerts:
            message = "%d alerts in %s have no destination any more"
            _logger.warning(message, len(self._unrouted_alerts), store.directory)
