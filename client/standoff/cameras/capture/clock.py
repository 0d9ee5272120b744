"""Capture times for a live stream's frames: its own timestamps, anchored to the Unix clock."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

# Drift and a lasting delay are absorbed after this long. A stall counts as one short pause.
_ANCHOR_WINDOW_SECONDS, _MAX_PAUSE_SECONDS = 5.0, 0.5
_MAX_DELAY_SECONDS = 30.0  # also for how long a burst's delay is allowed for
_MAX_FRAME_INTERVAL_SECONDS = 1.0


class FrameTiming(NamedTuple):
    position: float  # seconds on the stream's clock, for sampling
    time: float  # the estimated Unix time of capture
    due_time: float  # the Unix time after which the frame is late, allowing for recent bursts


def _update_window(
    window: deque[tuple[float, float]], seconds: float, now: float, value: float
) -> list[float]:
    """Add `value` to `window`, and return the values of the last `seconds`."""
    window.append((now, value))
    while window[0][0] < now - seconds:
        window.popleft()
    return [value for _, value in window]


class LiveClock:
    """Anchors a stream at its least delayed frame, so a delayed burst keeps its original times."""

    def __init__(self) -> None:
        self._latest_time = -math.inf
        self._offsets = deque[tuple[float, float]]()  # (active time, arrival minus position)
        self._active_seconds = self._previous_arrival = 0.0
        self._delays = deque[tuple[float, float]]()  # (arrival, arrival minus capture time)
        self._frame_interval = 0.1

    def reset_anchor(self) -> None:
        """Start a new connection, whose positions are unrelated to the previous one's."""
        self._offsets.clear()

    def assign_times(
        self, arrivals: Sequence[float], positions: Sequence[float] | None
    ) -> list[FrameTiming]:
        """Return the timing of frames that arrived together. Motion JPEG has no `positions`."""
        now = arrivals[-1]
        if now < self._latest_time - 1:  # The system clock was set back.
            self._latest_time = -math.inf
            self._offsets.clear()
            self._delays.clear()
        if positions is None:
            positions = times = self._spread_arrivals(arrivals)
        else:
            times = self._anchor_positions(arrivals, positions)
        self._latest_time = max(self._latest_time, *times)
        delay = min(arrivals[0] - times[0], _MAX_DELAY_SECONDS)
        max_delay = max(_update_window(self._delays, _MAX_DELAY_SECONDS, now, delay))
        return [
            FrameTiming(position, time, max(time + max_delay, arrival))
            for position, time, arrival in zip(positions, times, arrivals, strict=True)
        ]

    def _anchor_positions(
        self, arrivals: Sequence[float], positions: Sequence[float]
    ) -> list[float]:
        newest = max(range(len(positions)), key=positions.__getitem__)
        self._active_seconds += min(abs(arrivals[-1] - self._previous_arrival), _MAX_PAUSE_SECONDS)
        self._previous_arrival = arrivals[-1]
        offset = arrivals[newest] - positions[newest]
        offset = min(
            _update_window(self._offsets, _ANCHOR_WINDOW_SECONDS, self._active_seconds, offset)
        )
        times = [position + offset for position in positions]
        first, last = min(times), max(times)
        if not first < self._latest_time < last:
            return times
        # The anchor moved back, so fit the burst into the time since the previous frame.
        scale = (last - self._latest_time) / (last - first)
        return [last - (last - time) * scale for time in times]

    def _spread_arrivals(self, arrivals: Sequence[float]) -> list[float]:
        """Space a burst at the stream's usual interval, ending at its last arrival."""
        elapsed = arrivals[-1] - self._latest_time
        if len(arrivals) == 1 and elapsed < math.inf:
            interval = min(elapsed, _MAX_FRAME_INTERVAL_SECONDS)
            self._frame_interval += 0.1 * (interval - self._frame_interval)
        interval = min(self._frame_interval, elapsed / len(arrivals))
        return [
            arrivals[-1] - (len(arrivals) - 1 - index) * interval for index in range(len(arrivals))
        ]
