"""Prometheus metrics and JSON logs. Neither contains an image, a template or a subject's name."""

import json
import logging
import sys
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate

from prometheus_client import REGISTRY, Counter, Gauge
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

_log = logging.getLogger(__name__)
_BUCKET_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0)


class DurationHistogram:
    """A duration histogram with one label. Not thread-safe: only the event loop updates it."""

    def __init__(self, name: str, description: str, label: str) -> None:
        self._name, self._description, self._label = name, description, label
        self._counts: dict[str, list[int]] = defaultdict(lambda: [0] * (len(_BUCKET_SECONDS) + 1))
        self._sums: dict[str, float] = defaultdict(float)

    def observe_duration(self, label: str, seconds: float) -> None:
        self._counts[label][bisect_left(_BUCKET_SECONDS, seconds)] += 1
        self._sums[label] += seconds

    def build_metric_family(self) -> Metric:
        family = HistogramMetricFamily(self._name, self._description, labels=[self._label])
        bounds = [*map(str, _BUCKET_SECONDS), "+Inf"]
        for label, total in list(self._sums.items()):
            buckets = zip(bounds, accumulate(self._counts[label]), strict=True)
            family.add_metric([label], list(buckets), total)
        return family


class _RequestMetricsCollector(Collector):
    """Exports the per-request metrics from plain counters.

    The metric classes of prometheus_client would cost 10% of the API process's CPU time.
    """

    def collect(self) -> Iterator[Metric]:
        labels = "method", "outcome"
        call_counter = CounterMetricFamily(
            "standoff_calls", "Calls by RPC and outcome", labels=labels
        )
        for values, count in list(CALL_COUNTS.items()):
            call_counter.add_metric(values, count)
        yield from (
            call_counter,
            CALL_SECONDS.build_metric_family(),
            STAGE_SECONDS.build_metric_family(),
        )


CALL_COUNTS: dict[tuple[str, str], int] = defaultdict(int)
CALL_SECONDS = DurationHistogram("standoff_call_seconds", "Time in the server", "method")
STAGE_SECONDS = DurationHistogram("standoff_stage_seconds", "Time in a stage", "stage")
REGISTRY.register(_RequestMetricsCollector())
ADMITTED_CALLS = Gauge("standoff_admitted_calls", "Calls that are running or queued")
OPEN_STREAMS = Gauge("standoff_open_streams", "Streams that are open")
STREAM_FRAMES = Counter("standoff_stream_frames", "Frames that streams have sent")
READY_WORKERS = Gauge("standoff_workers", "Worker processes that are ready")
WORKER_DEATHS = Counter("standoff_worker_deaths", "Worker processes that had to be replaced")
INFERENCE_DEATHS = Counter("standoff_inference_deaths", "GPU processes that had to be replaced")


@lru_cache(maxsize=1)
def _format_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def _format_time(timestamp: float) -> str:
    """Return `timestamp` in ISO 8601, in UTC and with milliseconds."""
    second, millisecond = divmod(int(timestamp * 1000), 1000)
    return f"{_format_second(second)}.{millisecond:03}+00:00"


@lru_cache(maxsize=256)
def _format_json_string(text: str) -> str:
    return json.dumps(text)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        line = {
            "time": _format_time(record.created),
            "level": record.levelname,
            "message": record.getMessage(),
        }
        return json.dumps(line | fields)


def record_call(method: str, outcome: str, seconds: float, request_id: str, key: str) -> None:
    """Update the metrics for a finished request and log it.

    The log line is written directly to stderr, at a fraction of the cost of `logging`.
    """
    CALL_COUNTS[method, outcome] += 1
    CALL_SECONDS.observe_duration(method, seconds)
    if _log.isEnabledFor(logging.INFO):
        line = (
            f'{{"time": "{_format_time(time.time())}", "level": "INFO", '
            f'"message": {_format_json_string(method)}, "request_id": "{request_id}", '
            f'"key": {_format_json_string(key)}, "outcome": {_format_json_string(outcome)}, '
            f'"ms": {seconds * 1000:.1f}}}\n'
        )
        with suppress(OSError):  # A full disk or a closed pipe must not fail the call.
            sys.stderr.write(line)


def configure_json_logging(level: str) -> None:
    """Log JSON lines to stderr: the server's at `level`, libraries' at WARNING."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("standoff_server").setLevel(level)
