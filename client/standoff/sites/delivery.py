"""The retry schedule of one destination's alerts."""

import heapq
import logging
import threading
import time
from dataclasses import dataclass, field
from typing import Protocol

from standoff.sites.alerts import Alert, AlertStore

_logger = logging.getLogger("standoff.cameras")
MAX_QUEUE_SIZE = 100_000
_INITIAL_BACKOFF_SECONDS = 0.1
_MAX_PAUSE_SECONDS = 5.0
_IN_ORDER_SECONDS = 2.0  # For this long, a failing alert keeps later ones waiting.
# A rejected alert's backoff is capped at a fraction of its age, within these bounds.
_BACKOFF_AGE_FRACTION, _MIN_BACKOFF_CAP_SECONDS, _MAX_BACKOFF_CAP_SECONDS = 0.05, 10.0, 600.0
_MAX_RETRY_AFTER_SECONDS = 3600.0


class DeliveryError(Exception):
    """One attempt failed. The message contains no credential."""

    def __init__(self, message: str, *, is_outage: bool, retry_after: float = 0.0) -> None:
        """`is_outage` means that the alert never reached the receiver, so it is not the cause."""
        super().__init__(message)
        self.is_outage, self.retry_after = is_outage, retry_after


class Transport(Protocol):
    name: str  # for logs and metrics

    def send_alert(self, alert: Alert) -> None:
        """Deliver `alert`, or raise `DeliveryError`."""

    def close(self) -> None: ...


@dataclass(order=True)
class _Entry:
    due_time: float
    alert_id: str
    alert: Alert = field(compare=False)
    failure_count: int = field(default=0, compare=False)


def _compute_backoff(failure_count: int, maximum: float) -> float:
    return min(_INITIAL_BACKOFF_SECONDS * 2.0 ** min(failure_count - 1, 20), maximum)


class RetrySchedule:
    """Orders alerts by when they are due. An outage pauses all; a rejection delays only one."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []  # a heap
        self.outage_count = 0  # consecutive
        self._paused_until = 0.0

    def add_alert(self, alert: Alert, now: float) -> None:
        heapq.heappush(self.entries, _Entry(now, alert.id, alert))

    def get_wait_seconds(self, now: float) -> float | None:
        """Return the time until the next attempt is due, or None if there is no alert."""
        return max(self.entries[0].due_time, self._paused_until) - now if self.entries else None

    def record_failure(self, entry: _Entry, error: DeliveryError, now: float) -> None:
        """Reschedule `entry`, which has been taken from `entries`."""
        age = time.time() - entry.alert.created_at
        pause = 0.0
        if error.is_outage:
            self.outage_count += 1
            pause = _compute_backoff(self.outage_count, _MAX_PAUSE_SECONDS)
        else:
            entry.failure_count += 1
            cap = max(age * _BACKOFF_AGE_FRACTION, _MIN_BACKOFF_CAP_SECONDS)
            backoff = _compute_backoff(entry.failure_count, min(cap, _MAX_BACKOFF_CAP_SECONDS))
            if age + backoff < _IN_ORDER_SECONDS:
                pause = backoff
            else:
                entry.due_time = now + backoff
        self._paused_until = now + max(pause, min(error.retry_after, _MAX_RETRY_AFTER_SECONDS))
        heapq.heappush(self.entries, entry)

    def remove_expired(self) -> list[Alert]:
        expired = [entry.alert for entry in self.entries if entry.alert.is_expired()]
        if expired:
            expired_ids = {alert.id for alert in expired}
            self.entries = sorted(
                entry for entry in self.entries if entry.alert_id not in expired_ids
            )
        return expired


class AlertSender:
    """Delivers one destination's alerts from a background thread, and erases each afterwards."""

    def __init__(self, transport: Transport, store: AlertStore) -> None:
        self.transport, self._store = transport, store
        self.delivered_count = self.dropped_count = 0
        self._schedule = RetrySchedule()
        self._in_flight: Alert | None = None
        self._last_failure = ""
        self._condition, self._is_closed = threading.Condition(), False
        threading.Thread(target=self._process_queue, name="standoff-alerts", daemon=True).start()

    def count_pending(self) -> int:
        with self._condition:
            return len(self._schedule.entries) + (self._in_flight is not None)

    def enqueue_alert(self, alert: Alert) -> None:
        """Schedule `alert`, which the store already has."""
        with self._condition:
            if len(self._schedule.entries) >= MAX_QUEUE_SIZE:
                oldest = heapq.heappop(self._schedule.entries).alert
                self._drop_alert(oldest, f"the queue is full ({MAX_QUEUE_SIZE:,} alerts)")
            self._schedule.add_alert(alert, time.monotonic())
            self._condition.notify_all()

    def close(self, timeout: float) -> list[Alert]:
        """Keep delivering for at most `timeout` seconds; return the alerts that remain."""
        with self._condition:
            self._condition.wait_for(lambda: not self.count_pending(), timeout)
            self._is_closed = True
            self._condition.notify_all()
            alerts = [entry.alert for entry in sorted(self._schedule.entries)]
            remaining = [self._in_flight, *alerts] if self._in_flight else alerts
        self.transport.close()
        return remaining

    def _take_due_entry(self) -> _Entry | None:
        """Wait for the next attempt; return None once closed."""
        with self._condition:
            while not self._is_closed:
                wait_seconds = self._schedule.get_wait_seconds(time.monotonic())
                if wait_seconds is not None and wait_seconds <= 0:
                    entry = heapq.heappop(self._schedule.entries)
                    self._in_flight = entry.alert
                    return entry
                self._condition.wait(wait_seconds)
        return None

    def _process_queue(self) -> None:
        while entry := self._take_due_entry():
            try:
                self.transport.send_alert(entry.alert)
            except DeliveryError as error:
                self._handle_failure(entry, error)
                continue
            except Exception as error:  # One alert must not end the thread that delivers the rest.
                self._handle_failure(entry, DeliveryError(type(error).__name__, is_outage=False))
                continue
            self._store.erase_alert(entry.alert)
            with self._condition:
                self._in_flight, self._schedule.outage_count = None, 0
                self.delivered_count += 1
                if not self._schedule.entries:
                    self._last_failure = ""
                self._condition.notify_all()

    def _handle_failure(self, entry: _Entry, error: DeliveryError) -> None:
        with self._condition:
            if self._is_closed:
                return
            if str(error) != self._last_failure:
                self._last_failure = str(error)
                _logger.warning("%s: %s; retrying", self.transport.name, error)
            self._in_flight = None
            self._schedule.record_failure(entry, error, time.monotonic())
            if entry.alert.is_expired():
                for alert in self._schedule.remove_expired():
                    self._drop_alert(alert, f"it failed for a day: {error}")
            self._condition.notify_all()

    def _drop_alert(self, alert: Alert, cause: str) -> None:
        self._store.erase_alert(alert)
        self.dropped_count += 1
        _logger.error("%s: dropped an alert of %s: %s", self.transport.name, alert.camera, cause)
