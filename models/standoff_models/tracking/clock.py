"""The spacing of a camera's frames, which scales the tracker's timeouts."""

from collections import deque
from dataclasses import dataclass
from statistics import median_low

TRACK_TIMEOUT_SECONDS = 2.0  # without a detection, after which a track ends, at normal frame rates
_OCCLUSION_TIMEOUT_SECONDS = 4.0
_TIMEOUT_INTERVALS = 1.5  # A track survives one missed frame at any frame rate.
_SPARSE_INTERVAL_SECONDS = 0.3  # A short pass may then be in only one frame.
# A longer step than this multiple of the recent steps, or than this limit, is a discontinuity.
_MAX_STEP_RATIO, _MAX_STEP_SECONDS = 4, 30.0
_RECENT_STEP_COUNT = 3
_OVERLOAD_SECONDS = 1.0  # after a dropped frame


@dataclass(frozen=True)
class FrameCadence:
    """A frame's timestamp, and its relation to the previous frames."""

    time: float
    interval: float = 0.0  # the current frame spacing in seconds; 0 until there are two frames
    is_continuous: bool = True  # whether tracks may continue from the previous frame
    is_overloaded: bool = False  # whether the caller recently dropped frames

    @property
    def is_sparse(self) -> bool:
        return self.interval >= _SPARSE_INTERVAL_SECONDS

    @property
    def track_timeout(self) -> float:
        """The seconds without a detection after which a track ends."""
        return max(TRACK_TIMEOUT_SECONDS, _TIMEOUT_INTERVALS * self.interval)

    def get_body_timeout(self, *, is_overlapped: bool) -> float:
        """Return the timeout of a body, which is longer if it was lost behind another."""
        return max(self.track_timeout, _OCCLUSION_TIMEOUT_SECONDS if is_overlapped else 0)


class FrameClock:
    """Estimates the frame spacing of one camera, and detects discontinuities in its timestamps."""

    def __init__(self) -> None:
        self._time: float | None = None
        self._steps = deque[float](maxlen=_RECENT_STEP_COUNT)
        self._last_drop_time: float | None = None

    def time_frame(self, time: float, *, follows_drop: bool = False) -> FrameCadence:
        """Return the timing of the next frame. With `follows_drop`, frames before it were shed."""
        step, self._time = time - (time if self._time is None else self._time), time
        max_step = _MAX_STEP_SECONDS
        if self._steps and not follows_drop:
            max_step = min(max(TRACK_TIMEOUT_SECONDS, _MAX_STEP_RATIO * max(self._steps)), max_step)
        is_continuous = 0 <= step <= max_step
        if step > 0:
            self._steps.append(step)
        if follows_drop:
            self._last_drop_time = time
        interval = max(median_low(self._steps or [0.0]), step if is_continuous else 0.0)
        is_overloaded = (
            self._last_drop_time is not None
            and 0 <= time - self._last_drop_time <= _OVERLOAD_SECONDS
        )
        return FrameCadence(time, interval, is_continuous, is_overloaded)
