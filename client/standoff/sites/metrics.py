"""The watcher's Prometheus metrics, read from its counters at each scrape."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from standoff.cameras.sightings import CAMERA_STATES, CameraStatus
from standoff.errors import InvalidArgumentError
from standoff.sites.router import AlertRouter

_CAMERA_COUNTERS = {
    "received": ("frames_received", "Frames received from the camera"),
    "frames": ("frames_examined", "Frames examined by the server"),
    "missing": ("frames_missing", "Frames that never arrived, by their timestamps"),
    "damaged": ("frames_damaged", "Frames decoded from an incomplete reference"),
    "small_faces": ("small_faces", "Detections ignored as narrower than min_face"),
    "gaps": ("gaps", "Intervals in which no frame was examined"),
}


class WatcherCollector(Collector):
    def __init__(
        self, list_cameras: Callable[[], Sequence[CameraStatus]], router: AlertRouter
    ) -> None:
        self._list_cameras, self._router = list_cameras, router

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_cameras(self._list_cameras())
        yield from self._collect_alerts()

    @staticmethod
    def _collect_cameras(cameras: Sequence[CameraStatus]) -> Iterator[Metric]:
        states = GaugeMetricFamily(
            "standoff_camera_state", "1 for the camera's state", labels=("camera", "state")
        )
        skipped = CounterMetricFamily(
            "standoff_camera_frames_skipped", "Frames not examined", labels=("camera", "cause")
        )
        for camera in cameras:
            for state in CAMERA_STATES if camera.live else ():
                states.add_metric((camera.name, state), camera.state == state)
            for cause, count in camera.skipped.items():
                skipped.add_metric((camera.name, cause), count)
        yield from (states, skipped)
        for attribute, (name, description) in _CAMERA_COUNTERS.items():
            counter = CounterMetricFamily(f"standoff_camera_{name}", description, labels=["camera"])
            for camera in cameras:
                counter.add_metric([camera.name], getattr(camera, attribute))
            yield counter

    def _collect_alerts(self) -> Iterator[Metric]:
        labels = ["transport"]
        queued = GaugeMetricFamily("standoff_alerts_queued", "Undelivered alerts", labels=labels)
        delivered = CounterMetricFamily("standoff_alerts_delivered", "Alerts sent", labels=labels)
        dropped = CounterMetricFamily("standoff_alerts_dropped", "Alerts given up", labels=labels)
        all_senders = self._router.senders.items()
        for transport in ("webhook", "mqtt"):
            senders = [sender for item, sender in all_senders if item.transport == transport]
            queued.add_metric([transport], sum(sender.count_pending() for sender in senders))
            delivered.add_metric([transport], sum(sender.delivered_count for sender in senders))
            dropped.add_metric([transport], sum(sender.dropped_count for sender in senders))
        yield from (queued, delivered, dropped)


@contextmanager
def serve_metrics(address: str, collector: Collector) -> Iterator[None]:
    """Serve the metrics of `collector` at `address`, which is HOST:PORT."""
    registry = CollectorRegistry()
    registry.register(collector)
    host, _, port = address.rpartition(":")
    try:
        server, _ = start_http_server(int(port), host.strip("[]"), registry)
    except OSError as error:
        raise InvalidArgumentError(
            f"metrics_listen: cannot listen on {address}: {error.strerror}"
        ) from None
    with server:
        try:
            yield
        finally:
            server.shutdown()
