"""Frame accounting for one camera: what was received, examined and skipped, and the gaps."""

import logging
import math
import threading
import time
from collections import deque
from dataclasses import replace

from standoff.cameras.sightings import CameraStatus, Gap

_logger = logging.getLogger("standoff.cameras")
_MAX_UNEXAMINED_SECONDS = 2.0
_LOG_INTERVAL_SECONDS = 60.0
_GAP_CAUSES = {
    "overload": ("server", "frames were dropped because examining them was too slow"),
    "server_lost": ("server", "frames were dropped while the server was unavailable"),
    "unusable": ("camera", "the frames were unusable"),
    "": ("camera", "the source has no usable frames in this interval"),
}


class FrameLedger:
    """Updates a `CameraStatus`. The reader's thread and the stream's thread both call it."""

    def __init__(self, name: str, live: bool) -> None:
        self.status = CameraStatus(name, live)
        self._lock = threading.Lock()
        self._is_closed = False
        self._recent_skips = deque[tuple[float, str]](maxlen=1024)  # (timestamp, cause)
        self._recent_timestamps = deque[float](maxlen=4)
        self._interruption: Gap | None = None
        self._examined_until: float | None = None
        self._last_gap_end = -math.inf
        self._logged_summary, self._last_log_time = "", time.monotonic()

    def count_received(self, count: int = 1) -> None:
        with self._lock:
            if not self._is_closed:
                self.status.received += count

    def count_skipped(self, cause: str, count: int = 1, timestamp: float | None = None) -> None:
        """Count frames that will not be examined. `timestamp` attributes a gap to `cause`."""
        with self._lock:
            if not self._is_closed:
                self.status.skipped[cause] += count
            if timestamp is not None:
                self._recent_skips.append((timestamp, cause))

    def record_decoded(self, timestamp: float, is_damaged: bool) -> None:
        """Count a damaged frame, and the frames that are missing from a regular sequence."""
        self.status.damaged += is_damaged
        self._recent_timestamps.append(timestamp)
        if len(self._recent_timestamps) == 4:
            first, second, third, fourth = self._recent_timestamps
            interval = second - first
            if interval > 0 and math.isclose(interval, fourth - third, rel_tol=0.05):
                self.status.missing += max(int((third - second) / interval - 0.9), 0)

    def set_start(self, timestamp: float) -> None:
        """Declare when the source began, so that a delay before its first frame is a gap."""
        if self._examined_until is None:
            self._examined_until = timestamp

    def record_interruption(self, lost: str, cause: str) -> None:
        """Open a gap, which the next examined frame closes however short it is."""
        self.status.lost = lost
        if self._interruption is None:
            start = self._examined_until
            if start is None:
                start = time.time() if self.status.live else 0.0
            self._interruption = Gap(self.status.name, start, start, lost, cause)

    def record_examined(self, timestamp: float) -> Gap | None:
        """Count an examined frame, and return the gap that it ends, if any."""
        gap = self._close_gap(timestamp)
        self.status.position = self._examined_until = timestamp
        self.status.frames += 1
        if time.monotonic() - self._last_log_time > _LOG_INTERVAL_SECONDS:
            self._log_summary()
        return gap

    def close(self, end_time: float, is_complete: bool) -> Gap | None:
        """Return the last gap. Unless `is_complete`, count the frames in flight as stopped."""
        status = self.status
        with self._lock:
            self._is_closed = True
            if not is_complete:
                in_flight_count = status.received - status.frames - sum(status.skipped.values())
                status.skipped["stopped"] += in_flight_count
            end_time = max([end_time, *(timestamp for timestamp, _ in self._recent_skips)])
        gap = self._close_gap(end_time)
        self._log_summary()
        return gap

    def _close_gap(self, end: float) -> Gap | None:
        start = self._examined_until
        if self._interruption:
            gap = replace(self._interruption, end=max(end, self._interruption.start))
        elif start is not None and round(end - start, 3) > _MAX_UNEXAMINED_SECONDS:
            with self._lock:
                causes = [
                    cause for timestamp, cause in self._recent_skips if start < timestamp <= end
                ]
            cause = max(sorted(set(causes)), key=causes.count, default="")
            gap = Gap(self.status.name, start, end, *_GAP_CAUSES[cause])
        else:
            return None
        # In a time-lapse each frame ends a gap, so only the first of a series is logged.
        if self._interruption or gap.start != self._last_gap_end:
            offset = "" if self.status.live else f" from {gap.start:.1f} s"
            seconds = gap.end - gap.start
            message = "%s: gap of %.1f s%s (%s lost): %s"
            _logger.warning(message, gap.camera, seconds, offset, gap.lost, gap.cause)
        self._interruption, self._last_gap_end = None, gap.end
        self.status.gaps += 1
        self.status.lost = ""
        return gap

    def _log_summary(self) -> None:
        """Log the counters, if any loss has been added since they were last logged."""
        status = self.status
        losses = {
            "dropped to bound latency": status.dropped,
            "unusable": status.unusable,
            "missing from the source": status.missing,
            "damaged": status.damaged,
            "gaps": status.gaps,
        }
        summary = ", ".join(f"{count:,} {label}" for label, count in losses.items() if count)
        self._last_log_time = time.monotonic()
        if summary != self._logged_summary:
            self._logged_summary = summary
            message = "%s: %d frames received, %d examined, %s"
            _logger.warning(message, status.name, status.received, status.frames, summary)
