"""Delivery of alerts to an MQTT broker, with a last will and Home Assistant discovery."""

import hashlib
import json
import threading
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from paho.mqtt.client import Client, MQTTMessageInfo
from paho.mqtt.enums import CallbackAPIVersion

from standoff.cameras.addresses import parse_host, parse_scheme, redact_address
from standoff.cameras.settings import load_tls_context
from standoff.cameras.sightings import CAMERA_STATES
from standoff.sites.alerts import Alert
from standoff.sites.delivery import DeliveryError

_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
_DEFAULT_PREFIX = "standoff"
_TIMEOUT_SECONDS, _CLOSE_TIMEOUT_SECONDS = 10.0, 2.0
_KEEPALIVE_SECONDS = 20
_MAX_RECONNECT_SECONDS = 5
_SENSORS: dict[str, dict[str, Any]] = {
    "health": {
        "name": "Health",
        "value_template": "{{ value_json.state }}",
        "device_class": "enum",
        "options": CAMERA_STATES,
    },
    "sighting": {
        "name": "Last sighting",
        "value_template": (
            "{{ value_json.match.subject_id if value_json.match else value_json.decision }}"
        ),
        "force_update": True,
    },
}


def check_url(url: str) -> str:
    """Return `url`, or raise `ValueError` if it is not an MQTT URL."""
    if parse_scheme(url) not in _DEFAULT_PORTS or not parse_host(url):
        raise ValueError(f"expected an mqtt:// or mqtts:// URL, got {redact_address(url)}")
    parts = urlsplit(url)
    if parts.port == 0 or "#" in url or set(unquote(parts.path)) & set("+#\0"):
        raise ValueError("expected a port above 0, and a topic prefix with no + or #")
    return url


class MqttTransport:
    """Publishes at QoS 1 under the URL's path, and reconnects in the background."""

    def __init__(self, url: str, ca_file: Path | None, watcher_id: str) -> None:
        parts = urlsplit(url)
        self.name = redact_address(url)
        self._prefix = unquote(parts.path).strip("/") or _DEFAULT_PREFIX
        self._status_topic = f"{self._prefix}/watchers/{watcher_id}/status"
        self._cameras: frozenset[str] = frozenset()
        self._health_by_camera: dict[str, str] = {}
        self._unacknowledged: tuple[str, MQTTMessageInfo] | None = None
        self._connected, self._connection_error = threading.Event(), "cannot connect"
        client_id = f"standoff{watcher_id}{hashlib.sha256(url.encode()).hexdigest()[:6]}"
        client = self._client = Client(CallbackAPIVersion.VERSION2, client_id)
        if parts.username:
            client.username_pw_set(unquote(parts.username), unquote(parts.password or ""))
        if parts.scheme == "mqtts":
            client.tls_set_context(load_tls_context(ca_file, "mqtt_ca"))
            self._connection_error += ", or its certificate is not trusted (see mqtt_ca)"
        client.will_set(self._status_topic, "offline", qos=1, retain=True)
        client.reconnect_delay_set(1, _MAX_RECONNECT_SECONDS)
        client.on_connect = self._handle_connection
        client.on_disconnect = lambda *_: self._connected.clear()
        port = parts.port or _DEFAULT_PORTS[parts.scheme]
        client.connect_async(parts.hostname or "", port, _KEEPALIVE_SECONDS)
        client.loop_start()

    def set_cameras(self, cameras: Collection[str]) -> None:
        """Announce `cameras` to Home Assistant, and clear the retained topics of removed ones."""
        previous_cameras, self._cameras = self._cameras, frozenset(cameras)
        for camera in previous_cameras - self._cameras:
            self._health_by_camera.pop(camera, None)
            self._publish_retained(self._build_topic(camera, "health"), "")
            for topic in self._build_discovery_messages(camera):
                self._publish_retained(topic, "")
        if self._connected.is_set():
            self._announce_cameras(self._cameras - previous_cameras)

    def send_alert(self, alert: Alert) -> None:
        if not self._connected.wait(_CLOSE_TIMEOUT_SECONDS):
            raise DeliveryError(self._connection_error, is_outage=True)
        is_state = alert.event_type == "health" and alert.camera in self._cameras
        # The client resends an unacknowledged message itself when it reconnects.
        if self._unacknowledged is None or self._unacknowledged[0] != alert.id:
            topic = self._build_topic(alert.camera, alert.event_type)
            message = self._client.publish(topic, alert.body, qos=1, retain=is_state)
            self._unacknowledged = alert.id, message
        message = self._unacknowledged[1]
        try:
            message.wait_for_publish(_TIMEOUT_SECONDS)
            is_published = message.is_published()
        except RuntimeError, ValueError:  # The connection was lost before it was sent.
            self._unacknowledged, is_published = None, False
        if not is_published:
            raise DeliveryError("the broker did not acknowledge an alert", is_outage=False)
        if is_state:
            self._health_by_camera[alert.camera] = alert.body

    def close(self) -> None:
        if self._connected.is_set():
            with suppress(RuntimeError, ValueError):
                message = self._publish_retained(self._status_topic, "offline")
                message.wait_for_publish(_CLOSE_TIMEOUT_SECONDS)
        self._client.disconnect()
        self._client.loop_stop()

    def _handle_connection(
        self, _client: Client, _data: Any, _flags: Any, reason: Any, _properties: Any
    ) -> None:
        if reason.is_failure:
            self._connection_error = f"the broker refused the connection: {reason}"
            return
        # A broker that restarted may have lost its retained messages.
        self._publish_retained(self._status_topic, "online")
        for camera, body in self._health_by_camera.copy().items():
            self._publish_retained(self._build_topic(camera, "health"), body)
        self._connected.set()
        self._announce_cameras(self._cameras)

    def _announce_cameras(self, cameras: Collection[str]) -> None:
        for camera in cameras:
            for topic, payload in self._build_discovery_messages(camera).items():
                self._publish_retained(topic, payload)

    def _publish_retained(self, topic: str, payload: str) -> MQTTMessageInfo:
        return self._client.publish(topic, payload, qos=1, retain=True)

    def _build_topic(self, camera: str, event_type: str) -> str:
        """Return the topic. Percent-encoding keeps `/`, `+` and `#` in a name from being syntax."""
        return f"{self._prefix}/cameras/{quote(camera, safe='')}/{event_type}"

    def _build_discovery_messages(self, camera: str) -> dict[str, str]:
        digest = hashlib.sha256(f"{self._prefix}/{camera}".encode()).hexdigest()
        device_id = f"standoff_{digest[:12]}"
        return {
            f"homeassistant/sensor/{device_id}/{event_type}/config": json.dumps(
                {
                    **sensor,
                    "unique_id": f"{device_id}_{event_type}",
                    "state_topic": self._build_topic(camera, event_type),
                    "json_attributes_topic": self._build_topic(camera, event_type),
                    "availability_topic": self._status_topic,
                    "qos": 1,
                    "device": {"identifiers": [device_id], "name": camera, "model": "Standoff"},
                }
            )
            for event_type, sensor in _SENSORS.items()
        }
