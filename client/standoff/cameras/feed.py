"""A bounded buffer that reads one source in a background thread and reconnects on failure."""

import logging
import threading
import time
from collections import deque
from contextlib import closing
from dataclasses import dataclass

from standoff.cameras.sources import CredentialsError, FrameReader, SourceError, TimedFrame

_logger = logging.getLogger("standoff.cameras")
_MAX_BUFFERED_FRAMES = 10  # 1 s at the default rate: absorbs a slow response, and bounds latency.
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.25, 5.0
# Common cameras lock an address out after five to seven failed logins.
_INITIAL_LOGIN_BACKOFF_SECONDS, _MAX_LOGIN_BACKOFF_SECONDS = 300.0, 3600.0


@dataclass(frozen=True)
class CameraLost:
    """Marks a camera disconnection. More frames follow if it reconnects."""

    cause: str


@dataclass(frozen=True)
class SourceEnded:
    """Marks the end of the source, with the error that caused it, if any."""

    error: Exception | None = None


BufferItem = TimedFrame | CameraLost | SourceEnded


class FrameBuffer:
    """When full, drops the oldest frame of a live source, and blocks the reader of any other."""

    def __init__(self, reader: FrameReader, retry_first_connection: bool) -> None:
        """Create the buffer. With `retry_first_connection`, a failed first open is retried too."""
        self.ledger, self.status = reader.ledger, reader.ledger.status
        self._reader, self._should_reconnect = reader, retry_first_connection
        self.retries_first_connection = retry_first_connection
        self._items = deque[TimedFrame | CameraLost]()
        self._end_marker: SourceEnded | None = None
        self._condition = threading.Condition()
        self._backoff_seconds = 0.0
        self._thread = threading.Thread(
            target=self._read_with_reconnect, name="standoff-read", daemon=True
        )

    def start(self) -> None:
        self._thread.start()

    def get_item(self, timeout: float) -> BufferItem | None:
        """Return the next item, or None if none arrives within `timeout` seconds."""
        with self._condition:
            self._condition.wait_for(lambda: self._items or self._end_marker, timeout)
            self._condition.notify_all()
            return self._items.popleft() if self._items else self._end_marker

    def stop(self, error: Exception | None = None) -> None:
        """Stop reading. Buffered items remain available to `get_item`."""
        with self._condition:
            self._end_marker = self._end_marker or SourceEnded(error)
            self._condition.notify_all()

    def _read_with_reconnect(self) -> None:
        try:
            while self._end_marker is None and (error := self._read_until_lost()):
                self._wait_to_reconnect(error)
        except Exception as error:
            self.stop(error)
        self.stop()

    def _wait_to_reconnect(self, error: SourceError) -> None:
        is_first_failure, cause = not self._backoff_seconds, str(error)
        is_login_failure = isinstance(error, CredentialsError)
        minimum, maximum = (
            (_INITIAL_LOGIN_BACKOFF_SECONDS, _MAX_LOGIN_BACKOFF_SECONDS)
            if is_login_failure
            else (_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
        )
        self._backoff_seconds = min(max(2 * self._backoff_seconds, minimum), maximum)
        if is_login_failure:
            message = "%s: %s; waiting %.0f minutes, as repeated failed logins lock cameras"
            _logger.warning(message, self.status.name, cause, self._backoff_seconds / 60)
        elif is_first_failure:
            _logger.warning("%s: %s; reconnecting", self.status.name, cause)
        with self._condition:
            if not (self._items and isinstance(self._items[-1], CameraLost)):
                self._items.append(CameraLost(cause))
                self._condition.notify_all()
            self._condition.wait_for(lambda: self._end_marker, self._backoff_seconds)

    def _read_until_lost(self) -> SourceError | None:
        """Buffer frames; return the cause of a disconnection, or None if the source has ended."""
        try:
            with closing(self._reader.read_frames()) as frames:
                for frame in frames:
                    self._should_reconnect, self._backoff_seconds = True, 0.0
                    if not self._put_frame(frame):
                        return None
        except SourceError as error:
            if self._reader.reconnects and self._should_reconnect:
                return error
            raise
        return SourceError("the camera ended its stream") if self._reader.reconnects else None

    def _put_frame(self, frame: TimedFrame) -> bool:
        """Append `frame`; return False if the buffer has been stopped."""
        with self._condition:
            self._condition.wait_for(
                lambda: len(self._items) < _MAX_BUFFERED_FRAMES or self._end_marker,
                frame.due_time - time.time() if self.status.live else None,
            )
            if self._end_marker:
                return False
            while len(self._items) >= _MAX_BUFFERED_FRAMES:
                self._drop_oldest_item()
            self._items.append(frame)
            self._condition.notify_all()
            return True

    def _drop_oldest_item(self) -> None:
        # Keep a leading `CameraLost` marker, so that the gap is reported.
        index = int(isinstance(self._items[0], CameraLost))
        if isinstance(item := self._items[index], TimedFrame):
            cause = "server_lost" if self.status.lost == "server" else "overload"
            self.ledger.count_skipped(cause, timestamp=item.time)
        del self._items[index]
