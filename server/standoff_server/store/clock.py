"""The clock for erasing expired data. A forward jump of the wall clock must not erase anyone."""

import threading
import time

JUMP_CONFIRMATION_SECONDS = 600.0  # long enough for NTP to correct a wrong clock
_MAX_DRIFT_SECONDS = 2.0  # A larger change in the offset is a jump.


class ErasureClock:
    """Detects wall clock jumps by comparison with the monotonic clock.

    The downtime since `last_known_time` also counts as a jump.
    """

    def __init__(self, last_known_time: float) -> None:
        self._offset = last_known_time - time.monotonic()
        self._unconfirmed_jumps: list[tuple[float, float]] = []  # (detected at, previous offset)
        self._lock = threading.Lock()

    def get_confirmed_time(self) -> float:
        """Return the time, excluding forward jumps newer than `JUMP_CONFIRMATION_SECONDS`."""
        with self._lock:
            monotonic_time, wall_time = time.monotonic(), time.time()
            if abs(wall_time - monotonic_time - self._offset) > _MAX_DRIFT_SECONDS:
                self._unconfirmed_jumps.append((monotonic_time, self._offset))
                self._offset = wall_time - monotonic_time
            self._unconfirmed_jumps = [
                (detected_at, offset)
                for detected_at, offset in self._unconfirmed_jumps
                if monotonic_time - detected_at < JUMP_CONFIRMATION_SECONDS
            ]
            pre_jump_times = (monotonic_time + offset for _, offset in self._unconfirmed_jumps)
            return min([wall_time, *pre_jump_times])
