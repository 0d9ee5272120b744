"""The state of a live camera, derived from its connection, its dropped frames and its picture."""

import math
import time
import zlib
from collections import deque
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from standoff.cameras.sightings import CameraStatus, HealthEvent

FROZEN_SECONDS = 20.0
DARK_SECONDS = 10.0
_SILENCE_SECONDS = 10.0
_INTERVAL_DECAY = 0.995  # per frame, of the longest recent interval between frames
_OVERLOAD_WINDOW_SECONDS, _OVERLOAD_RECOVERY_SECONDS = 5.0, 10.0
_OVERLOAD_FRACTION, _MIN_OVERLOAD_FRAMES = 0.25, 5
_MAX_DARK_LEVEL = 10  # of the brightest part of the picture, in gray levels
_MIN_EDGE_CONTRAST = 4  # gray levels between adjacent cells of a coarse grid
_EDGE_PERCENTILE = 95  # A time overlay on a covered picture makes a few percent of edges.
_COARSE_COLUMNS = 32
# A frozen picture that is encoded again cycles through the variants of one GOP.
_REMEMBERED_PICTURES = 600
_MAX_DETAIL_LENGTH = 256  # the contract's limit


def is_featureless(luma: NDArray[np.float32]) -> bool:
    """Return whether the cell means `luma` show a black picture, or one with no edges."""
    step = max(luma.shape[1] // _COARSE_COLUMNS, 1)
    rows, columns = luma.shape[0] // step, luma.shape[1] // step
    if min(rows, columns) < 2:
        return False
    coarse = luma[: rows * step, : columns * step].reshape(rows, step, columns, step).mean((1, 3))
    edges = np.maximum(np.abs(np.diff(coarse, axis=0))[:, 1:], np.abs(np.diff(coarse, axis=1))[1:])
    contrast = np.percentile(edges, _EDGE_PERCENTILE)
    return bool(coarse.max() < _MAX_DARK_LEVEL or contrast < _MIN_EDGE_CONTRAST)


class HealthMonitor:
    """Tracks one camera's state, and emits an event for each change."""

    def __init__(
        self,
        status: CameraStatus,
        emit_event: Callable[[HealthEvent], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.detail = ""
        self._status, self._emit_event, self._clock = status, emit_event, clock
        self._down_cause = ""
        self._last_frame_time = self._last_change_time = self._last_feature_time = clock()
        self._longest_interval = 0.0
        self._last_overload_time = self._last_inspection_time = -math.inf
        self._is_featureless = False
        self._picture_checksums = deque[int](maxlen=_REMEMBERED_PICTURES)
        self._counter_history = deque[tuple[float, int, int]]()  # (time, examined, dropped)

    def record_outage(self, cause: str) -> None:
        """Mark the camera as down until the next examined frame."""
        self._down_cause = cause
        self.update_state()

    def record_frame(
        self, luma: NDArray[np.float32] | None, check_darkness: bool, has_people: bool
    ) -> None:
        """Record an examined frame. `luma` holds its cell means, if the client decoded it."""
        now = self._clock()
        if self._down_cause:
            self._last_change_time = self._last_feature_time = now
            self._counter_history.clear()
        else:
            interval = min(now - self._last_frame_time, _SILENCE_SECONDS)
            self._longest_interval = max(interval, _INTERVAL_DECAY * self._longest_interval)
        self._down_cause, self._last_frame_time = "", now
        if luma is None:
            self._last_change_time = now
        elif (checksum := zlib.crc32(luma.tobytes())) not in self._picture_checksums:
            self._picture_checksums.append(checksum)
            self._last_change_time = now
        if check_darkness and luma is not None and now - self._last_inspection_time >= 1:
            self._is_featureless, self._last_inspection_time = is_featureless(luma), now
        if has_people or not self._is_featureless:
            self._last_feature_time = now
        self.update_state()

    def update_state(self) -> None:
        """Reevaluate the state. Call it periodically, also while no frame arrives."""
        if not self._status.live:
            return
        state, detail = self._evaluate_state(self._clock())
        previous_state = self._status.state
        if state and state != previous_state:
            self._status.state, self.detail = state, detail[:_MAX_DETAIL_LENGTH]
            self._emit_event(
                HealthEvent(self._status.name, state, previous_state, time.time(), self.detail)
            )

    def _evaluate_state(self, now: float) -> tuple[str | None, str]:
        if self._down_cause:
            return "down", self._down_cause
        if self._is_overloaded(now):
            return "overloaded", "frames arrive faster than they can be examined"
        # Segmented streams and slow snapshots deliver their frames at long intervals.
        if now - self._last_frame_time > _SILENCE_SECONDS + 2 * self._longest_interval:
            return "down", f"no frame was examined for {now - self._last_frame_time:.0f} s"
        if self._last_frame_time - self._last_feature_time >= DARK_SECONDS:
            return "dark", "the picture is too dark, or the lens is covered"
        if self._last_frame_time - self._last_change_time >= FROZEN_SECONDS:
            return "frozen", f"the picture has not changed for {FROZEN_SECONDS:g} s"
        return "up" if self._status.frames else None, ""

    def _is_overloaded(self, now: float) -> bool:
        history = self._counter_history
        examined_total, dropped_total = self._status.frames, self._status.skipped["overload"]
        history.append((now, examined_total, dropped_total))
        while len(history) > 1 and history[1][0] <= now - _OVERLOAD_WINDOW_SECONDS:
            history.popleft()
        examined_count = examined_total - history[0][1]
        dropped_count = dropped_total - history[0][2]
        threshold = _OVERLOAD_FRACTION * (examined_count + dropped_count)
        if dropped_count >= max(threshold, _MIN_OVERLOAD_FRAMES):
            self._last_overload_time = now
        return now - self._last_overload_time < _OVERLOAD_RECOVERY_SECONDS
