"""The sightings in progress at one camera, which the client finalizes if the server is lost."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

from standoff.cameras.sightings import Sighting
from standoff.results import Candidate
from standoff.v1 import standoff_pb2 as pb
from standoff.v1 import watch_pb2

_SERVER_LOST_REASON = "the server was lost while the person was in view"
_MAX_INTERRUPTION_SECONDS = 10.0  # After a longer one, the person is on another pass.
_REAPPEARANCE_SECONDS = 2.0  # as long as the tracker keeps a lost track


def _get_subjects(sighting: Sighting) -> set[tuple[str, str]]:
    return {(match.gallery, match.subject_id) for match in sighting.matches}


class OpenSightings:
    """Emits a camera's sightings, and joins a match that a failover split in two."""

    def __init__(self, emit_sighting: Callable[[Sighting], None]) -> None:
        self._emit_sighting = emit_sighting
        self._open: dict[str, Sighting] = {}  # by the server's id, as last reported or seen
        self._interrupted: list[Sighting] = []  # matches of a lost stream, awaiting a successor
        self._predecessors: dict[str, Sighting] = {}  # by the id of the successor
        self._interruption_time = 0.0
        self._resume_timestamp = math.inf

    def find_match(self, sighting_id: str) -> Candidate | None:
        return sighting.match if (sighting := self._open.get(sighting_id)) else None

    def process_response(
        self,
        response: watch_pb2.WatchResponse,
        settings: watch_pb2.WatchSettings,
        timestamp: float,
    ) -> None:
        """Emit the sightings in `response`, which answers the frame at `timestamp`."""
        self._resume_timestamp = min(self._resume_timestamp, timestamp)
        for face in response.faces:
            if face.sighting not in self._open:
                # This is what is emitted if the server fails before it decides.
                undecided = watch_pb2.Sighting(
                    id=face.sighting,
                    start=timestamp,
                    decision=pb.DECISION_UNDECIDED,
                    box=face.box,
                    box_time=timestamp,
                    reason=_SERVER_LOST_REASON,
                )
                self._open[face.sighting] = Sighting.from_proto(undecided, settings)
            self._open[face.sighting] = replace(self._open[face.sighting], end=timestamp)
        for merged_id in response.merged:
            self._open.pop(merged_id, None)
            if predecessor := self._predecessors.pop(merged_id, None):
                self._interrupted.append(predecessor)
        for message in response.sightings:
            self._report_sighting(Sighting.from_proto(message, settings))
        deadline = self._resume_timestamp + _REAPPEARANCE_SECONDS
        if timestamp > deadline and (
            timestamp > deadline + _MAX_INTERRUPTION_SECONDS
            or all(item.match or item.start > deadline for item in self._open.values())
        ):
            self._finalize_interrupted()

    def interrupt(self) -> None:
        """Handle a lost stream: finalize the undecided sightings, and hold the matches."""
        if self._open:
            self._interruption_time = time.monotonic()
        for sighting in self._open.values():
            if sighting.match:
                self._interrupted.append(sighting)
            else:
                self._emit_sighting(replace(sighting, final=True))
        self._open, self._predecessors, self._resume_timestamp = {}, {}, math.inf
        if time.monotonic() - self._interruption_time > _MAX_INTERRUPTION_SECONDS:
            self._finalize_interrupted()

    def finalize_all(self) -> None:
        self.interrupt()
        self._finalize_interrupted()

    def _finalize_interrupted(self) -> None:
        while self._interrupted:
            self._emit_sighting(replace(self._interrupted.pop(0), final=True))

    def _report_sighting(self, sighting: Sighting) -> None:
        server_id, subjects = sighting.id, _get_subjects(sighting)
        if server_id not in self._predecessors:
            for candidate in self._interrupted:
                is_recent = sighting.start - candidate.end <= _MAX_INTERRUPTION_SECONDS
                if is_recent and subjects & _get_subjects(candidate):
                    self._interrupted.remove(candidate)
                    self._predecessors[server_id] = candidate
                    break
        predecessor = self._predecessors.get(server_id)
        if predecessor:
            sighting = replace(sighting, id=predecessor.id, start=predecessor.start)
        if sighting.final:
            self._open.pop(server_id, None)
            self._predecessors.pop(server_id, None)
        else:
            self._open[server_id] = sighting
        is_repeat = predecessor is not None and subjects <= _get_subjects(predecessor)
        if sighting.final or not is_repeat:
            self._emit_sighting(sighting)
