"""The state of one sighting in progress: a face, a body or both, and their searches."""

import math
import uuid
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

from standoff_models.arrays import Floats
from standoff_models.encoding.probes import Probe
from standoff_models.modalities import Modality
from standoff_models.tracking.aggregation import FpirBudget
from standoff_models.tracking.clock import FrameCadence
from standoff_models.tracking.face_tracks import MIN_FRAMES, FaceTrack
from standoff_models.tracking.observations import BodyObservation

# Each early search spends part of the target FPIR, so it requires more weight or higher quality.
_SEARCH_WEIGHT_RATIO, _SEARCH_QUALITY_GAIN = 1.8, 0.05
_REPEAT_SEARCH_SECONDS = 1.0  # between searches that only a changed gallery prompts
# A track that is too short to report is not counted as a sighting, but could still match falsely.
_UNREPORTED_PENALTY = 10
# Bodies are encoded at every detection up to this count, and then at this interval.
_INITIAL_BODY_FRAME_COUNT, _BODY_ENCODING_INTERVAL_SECONDS = 4, 2.0


class TrackDecision(Protocol):
    """A search result. The tracker reads only `subject`, and returns the object in a sighting."""

    @property
    def subject(self) -> int | None:
        """The matched subject, or None if the decision is not a match."""


class WatchedGalleries[R: TrackDecision](Protocol):
    """The galleries of one camera, as they are at the current frame."""

    @property
    def revisions(self) -> Sequence[Hashable]:
        """For each gallery, a value that changes when its contents do."""

    @property
    def keeps_crops(self) -> bool:
        """Whether encoded frames need a JPEG crop, for the review of a match."""

    @property
    def has_bodies(self) -> bool:
        """Whether any gallery has body templates."""

    def search_gallery(
        self, index: int, probes: Sequence[Probe], fpir_divisor: float, *, is_first: bool
    ) -> R:
        """Search gallery `index`. `is_first` is true for one search of each tracked face."""


class BodyTrack:
    """One tracked body: its latest observation and its fused probe."""

    def __init__(self, observation: BodyObservation, time: float) -> None:
        self.observation, self.start, self.end = observation, time, time
        self.probe = Probe(Modality.BODY)
        self.best_box, self.best_time = observation.frame_box, time  # the largest unoccluded view
        self.overlap_time = self._encoded_time = -math.inf
        self._best_area = 0.0

    def add_observation(self, observation: BodyObservation, time: float) -> None:
        self.observation, self.end = observation, time
        if observation.is_overlapped:
            self.overlap_time = time
        area = float(observation.box[2:].prod())
        if observation.crop is not None and area > self._best_area:
            self.best_box, self.best_time, self._best_area = observation.frame_box, time, area

    def schedule_encoding(self, time: float) -> bool:
        """Return whether to encode the observation at `time`, and if so record that it was."""
        is_due = (
            self.probe.frame_count < _INITIAL_BODY_FRAME_COUNT
            or time - self._encoded_time >= _BODY_ENCODING_INTERVAL_SECONDS
        )
        if not is_due or self.observation.crop is None:
            return False
        self._encoded_time = time
        return True


@dataclass(frozen=True)
class BestView:
    """The frame that a sighting reports, with boxes in the caller's coordinates."""

    quality: float  # of the face, or -1 if there is none
    time: float
    box: Floats  # of the face, or else of the body
    body_box: Floats | None


class PersonTrack[R: TrackDecision]:
    """One person in view: their face and body tracks, matches and spent FPIR."""

    def __init__(self, face: FaceTrack | None = None, body: BodyTrack | None = None) -> None:
        self.id = uuid.uuid4().hex
        self.face, self.body = face, body
        self.start = min(part.start for part in (face, body) if part)
        self.matches: dict[int, R] = {}  # the early searches that matched, by gallery index
        self.id_reported = False  # whether the caller has received `id`
        self.budget = FpirBudget()
        self._best_view: BestView | None = None
        self._earlier_face: FaceTrack | None = None  # the best that `face` has replaced
        self._end = -math.inf  # of the parts that were removed
        self._body_only_matches: set[int] = set()  # gallery indices; a face may overrule these
        self._searched_weight = self._searched_quality = 0.0
        self._searched_body_count = 0
        self._searched_revisions: Sequence[Hashable] = ()
        self._search_time = -math.inf
        self._has_searched_face = False

    @property
    def end(self) -> float:
        """The time of the last frame with the face or the body."""
        return max([self._end, *(part.end for part in (self.face, self.body) if part)])

    @property
    def matched_fraction(self) -> float:
        """The fraction of the galleries with a match that no face can overrule."""
        settled_count = sum(map(self._is_settled, self.matches))
        return settled_count / max(len(self._searched_revisions), settled_count, 1)

    @property
    def best_view(self) -> BestView:
        assert self._best_view is not None
        return self._best_view

    @property
    def _best_face(self) -> FaceTrack | None:
        faces = filter(None, (self.face, self._earlier_face))
        return max(faces, key=lambda face: face.total_weight, default=None)

    @property
    def _probes(self) -> list[Probe]:
        face, body = self._best_face, self.body
        return [part.probe for part in (face, body) if part and part.probe.frame_count]

    def is_sighting(self, *, is_sparse: bool) -> bool:
        """Return whether the track is reported without a match, rather than taken to be false."""
        if self.matches or self.id_reported or is_sparse:
            return True
        is_body_confirmed = self.body is not None and self.body.observation.is_confirmed
        return is_body_confirmed or (self.face is not None and self.face.is_confirmed)

    def has_match(self, gallery_index: int, subject: int | None) -> bool:
        match = self.matches.get(gallery_index)
        return match is not None and match.subject == subject

    def shares_subject(self, results: dict[int, R]) -> bool:
        """Return whether one of `results` has this track's subject, and none has another."""
        agreements = [
            self.has_match(index, result.subject)
            for index, result in results.items()
            if result.subject is not None and index in self.matches
        ]
        return bool(agreements) and all(agreements)

    def update_best_view(self) -> None:
        """Record the face's best frame, or while there is no face the body's."""
        view, body = self._best_view, self.body
        if self.face and (view is None or self.face.best_frame.quality > view.quality):
            frame = self.face.best_frame
            self._best_view = BestView(frame.quality, frame.time, frame.box, None)
        elif body and (view is None or view.quality < 0):
            self._best_view = BestView(-1, body.best_time, body.best_box, body.best_box)
        view = self.best_view
        if body and view.body_box is None:
            self._best_view = BestView(
                view.quality, view.time, view.box, body.observation.frame_box
            )

    def extend_sighting(self, other: PersonTrack[R]) -> None:
        """Take the time span and the better view from `other`, a track of the same person."""
        self.start, self._end = min(self.start, other.start), max(self._end, other.end)
        views = filter(None, (self._best_view, other._best_view))
        self._best_view = max(views, key=lambda view: view.quality, default=None)

    def merge_track(self, other: PersonTrack[R], *, is_same_view: bool) -> None:
        """Take over the face, body and matches of `other`, a track of the same person.

        Unless `is_same_view`, the faces' templates differ too much to be fused.
        """
        self.extend_sighting(other)
        self.budget.absorb_spending(other.budget)
        if self.face and other.face and is_same_view:
            self.face.merge_track(other.face)
        elif other.face:
            self._earlier_face, self.face = self._best_face, other.face
        self.body = other.body or self.body
        self._has_searched_face |= other._has_searched_face
        if not self.matches:
            self.matches, self._body_only_matches = other.matches, other._body_only_matches

    def remove_body(self) -> None:
        """Detach the body, which may be another person's from now on."""
        self.update_best_view()
        self._end, self.body = self.end, None

    def split_off_body(self, time: float) -> PersonTrack[R]:
        """Return a new, unnamed track for the body that the face has left at `time`.

        The face may never have been this body's, so the time before it stays with the body.
        """
        assert self.face is not None
        assert self.body is not None
        track: PersonTrack[R] = PersonTrack(body=BodyTrack(self.body.observation, time))
        if self.start < self.face.start:
            track.start, self.start = self.start, self.face.start
        self.remove_body()
        return track

    def restart_sighting(self) -> None:
        """Take a new id and forget the matches, so that the track is announced separately."""
        assert self.face is not None
        self.id, self.id_reported, self.matches = uuid.uuid4().hex, False, {}
        self.start, self._searched_weight = self.face.start, 0.0

    def _has_improved(self, timing: FrameCadence) -> bool:
        """Return whether the probes have improved enough since the last search to repeat it."""
        min_frame_count = 1 if timing.is_sparse or timing.is_overloaded else MIN_FRAMES
        if (face := self._best_face) and face.aggregator.frame_count >= min_frame_count:
            if face.total_weight >= _SEARCH_WEIGHT_RATIO * self._searched_weight:
                return True
            if face.best_frame.quality >= self._searched_quality + _SEARCH_QUALITY_GAIN:
                return True
        body_count = self.body.probe.frame_count if self.body else 0
        return body_count >= max(MIN_FRAMES, 2 * self._searched_body_count)

    def _is_settled(self, gallery_index: int) -> bool:
        """Return whether the gallery has a match that a face seen since then cannot overrule."""
        is_open_to_face = self.face is not None and gallery_index in self._body_only_matches
        return gallery_index in self.matches and not is_open_to_face

    def _search_gallery(self, galleries: WatchedGalleries[R], index: int, penalty: float) -> R:
        is_first = self.face is not None and not self._has_searched_face
        self._has_searched_face |= is_first
        return galleries.search_gallery(index, self._probes, penalty, is_first=is_first)

    def run_early_searches(
        self, galleries: WatchedGalleries[R], timing: FrameCadence
    ) -> dict[int, R]:
        """Search the unmatched galleries if it is due, and return the new matches by index."""
        revisions = galleries.revisions
        indices = [index for index in range(len(revisions)) if not self._is_settled(index)]
        if indices and self._has_improved(timing):
            penalty = self.budget.allocate_penalty(final=False)
            if face := self._best_face:
                self._searched_weight = face.total_weight
                self._searched_quality = face.best_frame.quality
            self._searched_body_count = self.body.probe.frame_count if self.body else 0
        elif self.budget.last_penalty and timing.time - self._search_time >= _REPEAT_SEARCH_SECONDS:
            # This repeats the last search with the subjects enrolled since, so it shares its rate.
            penalty = self.budget.last_penalty
            indices = [i for i in indices if revisions[i] != self._searched_revisions[i]]
        else:
            return {}
        if not (indices and self._probes):
            return {}
        self._searched_revisions, self._search_time = revisions, timing.time
        results = {index: self._search_gallery(galleries, index, penalty) for index in indices}
        matches = {index: result for index, result in results.items() if result.subject is not None}
        if self.face:
            self._body_only_matches -= matches.keys()
        else:
            self._body_only_matches |= matches.keys()
        return matches

    def run_final_searches(
        self, galleries: WatchedGalleries[R], *, is_sighting: bool
    ) -> dict[int, R]:
        """Return the final result in every gallery. An early match stands unless overruled."""
        penalty = self.budget.allocate_penalty(final=True)
        penalty *= 1 if is_sighting else _UNREPORTED_PENALTY
        results = {}
        for index in range(len(galleries.revisions)):
            result = self._search_gallery(galleries, index, penalty)
            keeps_early_match = result.subject is None and self._is_settled(index)
            results[index] = self.matches[index] if keeps_early_match else result
        return results
