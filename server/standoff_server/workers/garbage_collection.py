"""A garbage collection trigger based on request size.

An exception's traceback forms reference cycles that retain the request. Python schedules cycle
collection by object count, not by size, so a few large requests could stay in memory for long.
"""

_BYTES_BETWEEN_COLLECTIONS = 128 * 2**20


class GarbageCollectionTrigger:
    """Counts the request bytes processed since the last collection."""

    def __init__(self) -> None:
        self._processed_bytes = 0

    def should_collect_after(self, request_bytes: int) -> bool:
        """Count a finished request of `request_bytes`, and return whether to collect now."""
        self._processed_bytes += request_bytes
        if self._processed_bytes < _BYTES_BETWEEN_COLLECTIONS:
            return False
        self._processed_bytes = 0
        return True
