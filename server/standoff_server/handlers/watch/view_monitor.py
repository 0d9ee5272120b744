"""Warnings about a camera's view: its orientation, and the size of its faces."""

from standoff.v1 import watch_pb2
from standoff_server.jobs.watch import ScanOutput

# A person is small while they approach, so the count of small faces is judged only after this long.
_SMALL_FACE_SECONDS = 10.0


class ViewMonitor:
    """Warns once if the camera is rotated, and once if most of its faces are too small."""

    def __init__(self, min_face: float) -> None:
        self._min_face = min_face
        self._small_count = self._usable_count = 0
        self._first_small_time: float | None = None
        self._warned_reasons: set[str] = set()

    def check_frame(self, scan: ScanOutput, frame_time: float) -> list[watch_pb2.WatchWarning]:
        """Count the faces of `scan`, and return the warnings that are now due."""
        self._small_count += scan.small_face_count
        self._usable_count += scan.face_count
        if scan.small_face_count and self._first_small_time is None:
            self._first_small_time = frame_time
        warnings = []
        if scan.rotation:
            message = f"the camera is not upright; frames are rotated {scan.rotation}° clockwise"
            warnings += self._warn_once("ROTATED", message)
        first_time = self._first_small_time
        if first_time is not None and abs(frame_time - first_time) >= _SMALL_FACE_SECONDS:
            warnings += self.check_face_sizes()
        return warnings

    def check_face_sizes(self) -> list[watch_pb2.WatchWarning]:
        """Return a warning if most of the faces since the last check were too small."""
        small_count, total_count = self._small_count, self._small_count + self._usable_count
        self._small_count, self._usable_count, self._first_small_time = 0, 0, None
        if 2 * small_count <= total_count:
            return []
        message = (
            f"{small_count} of {total_count} face detections were ignored as narrower than "
            f"min_face, {self._min_face:g} pixels; lower min_face, zoom in or raise the resolution"
        )
        return self._warn_once("FACES_TOO_SMALL", message)

    def _warn_once(self, reason: str, message: str) -> list[watch_pb2.WatchWarning]:
        if reason in self._warned_reasons:
            return []
        self._warned_reasons.add(reason)
        return [watch_pb2.WatchWarning(reason=reason, message=message)]
