"""Result types of `client.watch`. `watch.proto` documents the fields of a sighting."""

import json
from dataclasses import dataclass, field
from typing import Self

from standoff.results import Box, Candidate
from standoff.v1 import standoff_pb2 as pb
from standoff.v1 import watch_pb2

CAMERA_STATES = ("up", "down", "overloaded", "frozen", "dark")
SKIP_CAUSES = ("frame_rate", "overload", "server_lost", "unusable", "replayed", "stopped")


@dataclass(frozen=True)
class GalleryMatch(Candidate):
    """A sighting's match in one gallery: a `Candidate`, with the gallery that it belongs to."""

    gallery: str
    fpir: float
    review_id: int | None  # None if the gallery keeps no reviews

    @classmethod
    def from_match_proto(cls, match: watch_pb2.GalleryMatch) -> Self:
        return cls(
            **vars(Candidate.from_proto(match.candidate)),
            gallery=match.gallery,
            fpir=match.fpir,
            review_id=match.review_id or None,
        )


@dataclass(frozen=True)
class Sighting:
    """One pass of one person. Times are seconds into a file, or Unix time for a live source.

    `match`, `gallery` and `review_id` are those of the first of `matches`, or None.
    """

    id: str
    camera: str
    start: float
    end: float
    decision: str  # "match", "unknown" or "undecided"
    match: GalleryMatch | None
    box: Box
    box_time: float
    final: bool
    fpir: float | None
    reason: str
    gallery: str | None = None
    review_id: int | None = None
    matches: tuple[GalleryMatch, ...] = ()
    body_box: Box | None = None
    recording: bool = False
    recorded_at: float | None = None  # the Unix time at which the recording began, if known

    @classmethod
    def from_proto(cls, sighting: watch_pb2.Sighting, settings: watch_pb2.WatchSettings) -> Self:
        matches = tuple(map(GalleryMatch.from_match_proto, sighting.matches))
        match = next(iter(matches), None)
        return cls(
            sighting.id,
            settings.camera,
            sighting.start,
            sighting.end,
            pb.Decision.Name(sighting.decision).removeprefix("DECISION_").lower(),
            match,
            Box.from_proto(sighting.box),
            sighting.box_time,
            sighting.final,
            sighting.fpir or None,
            sighting.reason,
            match.gallery if match else None,
            match.review_id if match else None,
            matches,
            Box.from_proto(sighting.body_box) if sighting.HasField("body_box") else None,
            settings.recording,
            settings.recorded_at.ToMilliseconds() / 1000
            if settings.HasField("recorded_at")
            else None,
        )

    def to_json(self) -> str:
        """Serialize to one JSON line, the format of `standoff watch --json` and of alerts."""
        return json.dumps({"type": "sighting", **vars(self)}, default=vars)


@dataclass(frozen=True)
class Gap:
    """An interval during which none of a camera's frames was examined."""

    camera: str
    start: float
    end: float
    lost: str  # "camera" or "server"
    cause: str


@dataclass(frozen=True)
class HealthEvent:
    """A change of a live camera's state."""

    camera: str
    state: str  # one of `CAMERA_STATES`
    previous_state: str | None  # None in a camera's first event
    time: float
    detail: str

    def to_json(self) -> str:
        """Serialize to one JSON line, the format of `standoff watch --json` and of alerts."""
        return json.dumps({"type": "health", **vars(self)})


@dataclass
class CameraStatus:
    """Progress counters for one camera, updated in place while it is watched.

    `received` equals `frames` plus the sum of `skipped`, apart from the frames still in flight.
    """

    name: str
    live: bool
    duration: float | None = None  # seconds, if the file declares it
    position: float | None = None  # timestamp of the last examined frame
    received: int = 0
    frames: int = 0  # examined by the server
    skipped: dict[str, int] = field(default_factory=lambda: dict.fromkeys(SKIP_CAUSES, 0))
    missing: int = 0  # never received, as inferred from the timestamps
    damaged: int = 0  # decoded from an incomplete reference picture
    small_faces: int = 0  # detections ignored as narrower than `min_face`
    gaps: int = 0
    lost: str = ""  # "camera" or "server", during a gap
    state: str | None = None  # one of `CAMERA_STATES`, once a live camera has one
    warnings: list[str] = field(default_factory=list)

    @property
    def dropped(self) -> int:
        """The number of frames of a live source that were discarded to bound latency."""
        return self.skipped["overload"] + self.skipped["server_lost"]

    @property
    def unusable(self) -> int:
        """The number of frames that were corrupt in the source, or rejected by the server."""
        return self.skipped["unusable"]
