"""Multi-person tracking, which turns one camera's detections into sightings.

Faces are associated with tracks by motion, then checked by appearance: an inconsistent face starts
a new track, and a new track that matches a recently lost one is merged into it. A face track and
the body track that it sits on form one person.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from standoff_models.arrays import Floats
from standoff_models.detection.people import LocatedBody, get_image_box
from standoff_models.encoding.probes import EncodedFrame
from standoff_models.modalities import Modality
from standoff_models.tracking.clock import FrameCadence
from standoff_models.tracking.face_bodies import associate_faces, is_face_on_body
from standoff_models.tracking.face_tracks import MIN_ENCODING_CONFIDENCE, FaceTrack
from standoff_models.tracking.motion import associate_detections, is_same_pass
from standoff_models.tracking.observations import BodyObservation, FaceObservation, FrameScan
from standoff_models.tracking.person_tracks import (
    BestView,
    BodyTrack,
    PersonTrack,
    TrackDecision,
    WatchedGalleries,
)

if TYPE_CHECKING:  # This imports ONNX Runtime, which the API process does not load.
    from standoff_models.encoding.modalities import ModalityModels

MAX_TRACKS = 256
_COASTING_SECONDS = 0.6  # without a detection, after which motion is not used for association
# Frames from one camera, seconds apart, have higher cosines than a probe and a gallery photo.
_REIDENTIFICATION_THRESHOLDS = {Modality.FACE: 0.45, Modality.THERMAL: 0.6}
_OVERLOAD_ENCODING_COUNT = 2  # of tracked faces in each frame; new faces are never postponed
# Two faces on one body are different people if both have this quality and a lower cosine.
_CONFLICT_QUALITY, _CONFLICT_COSINE = 0.6, 0.36
_DETACHMENT_TOLERANCE = 0.75  # in face sizes, by which a face may stray from its body


@dataclass(frozen=True)
class TrackSighting[R: TrackDecision]:
    """A track's time span, best view and search results."""

    id: str
    start: float
    end: float
    view: BestView
    results: dict[int, R]  # by gallery index: every gallery's if `final`, or else the matches
    final: bool


@dataclass(frozen=True)
class TrackedPerson:
    """A person in the current frame, with boxes in the caller's coordinates."""

    sighting_id: str
    box: Floats  # of the face, or else of the body
    body_box: Floats | None


@dataclass
class TrackerUpdate[R: TrackDecision]:
    """The tracker's output for one frame."""

    sightings: list[TrackSighting[R]] = field(default_factory=list)
    people: list[TrackedPerson] = field(default_factory=list)
    merged: list[str] = field(default_factory=list)  # reported ids that will have no sighting

    def add_sighting(self, track: PersonTrack[R], results: dict[int, R], *, final: bool) -> None:
        ordered_results = dict(sorted(results.items()))
        self.sightings.append(
            TrackSighting(track.id, track.start, track.end, track.best_view, ordered_results, final)
        )


def _compute_cosine(first: FaceTrack, second: FaceTrack) -> float:
    return float(first.probe.template @ second.probe.template)


class Tracker[R: TrackDecision]:
    """The tracks of one camera. It holds no model and no full frame."""

    def __init__(self, modality: Modality) -> None:
        self._modality = modality
        self._tracks: list[PersonTrack[R]] = []
        self._timing = FrameCadence(-np.inf)
        self._update: TrackerUpdate[R] = TrackerUpdate()  # of the frame in progress

    def __len__(self) -> int:
        return len(self._tracks)

    def process_frame(
        self,
        models: Mapping[Modality, ModalityModels],
        galleries: WatchedGalleries[R],
        scan: FrameScan,
        timing: FrameCadence,
    ) -> TrackerUpdate[R]:
        """Update the tracks with the people in `scan`, and return the resulting sightings."""
        previous_time, self._timing = self._timing.time, timing
        if not timing.is_continuous:
            self._end_tracks(self._tracks, galleries, is_sparse=timing.is_sparse)
        self._track_faces(models[self._modality], scan.faces, previous_time, galleries.keeps_crops)
        if scan.bodies:
            self._track_bodies(scan.bodies)
            self._link_faces_to_bodies()
            if galleries.has_bodies:
                self._encode_bodies(models[Modality.BODY], galleries.keeps_crops)
        for track in self._tracks:
            track.update_best_view()
        for track in [track for track in self._tracks if track.end == timing.time]:
            self._run_early_searches(track, galleries)
        self._expire_lost_tracks(galleries)
        self._report_people()
        return self._take_update()

    def end_all_tracks(self, galleries: WatchedGalleries[R]) -> TrackerUpdate[R]:
        """End every track, and return the final sightings."""
        is_only_frame = not self._timing.interval
        self._end_tracks(self._tracks, galleries, is_sparse=is_only_frame or self._timing.is_sparse)
        return self._take_update()

    def _take_update(self) -> TrackerUpdate[R]:
        update, self._update = self._update, TrackerUpdate()
        return update

    def _track_faces(
        self,
        models: ModalityModels,
        detections: Sequence[FaceObservation],
        previous_time: float,
        keep_crop: bool,
    ) -> None:
        # A track detected in the previous frame stays active at any frame rate.
        cutoff = min(previous_time, self._timing.time - _COASTING_SECONDS)
        active_tracks = [
            (track, face)
            for track in self._tracks
            if (face := track.face) and face.end >= cutoff and not face.motion.interrupted
        ]
        to_encode = self._select_for_encoding(active_tracks, detections)
        faces = (detection.locate_face(models.locator) for _, detection in to_encode)
        frames = models.encode_people(faces, keep_crop=keep_crop)
        updated_tracks = [
            self._assign_frame(track, detection, frame)
            for (track, detection), frame in zip(to_encode, frames, strict=True)
        ]
        for track in updated_tracks:
            self._reidentify_face(track)

    def _select_for_encoding(
        self,
        tracks: Sequence[tuple[PersonTrack[R], FaceTrack]],
        detections: Sequence[FaceObservation],
    ) -> list[tuple[PersonTrack[R] | None, FaceObservation]]:
        """Associate `detections` with `tracks`, and return those to encode, with their tracks.

        Every other associated detection only updates its track's position.
        """
        time = self._timing.time
        assignment = associate_detections(
            [face.motion for _, face in tracks], [detection.box for detection in detections], time
        )
        to_encode: list[tuple[PersonTrack[R] | None, FaceObservation]] = []
        deferrable: list[tuple[PersonTrack[R], FaceTrack, FaceObservation]] = []
        for index, detection in enumerate(detections):
            if index not in assignment:
                if detection.confidence >= MIN_ENCODING_CONFIDENCE:
                    to_encode.append((None, detection))
                continue
            track, face = tracks[assignment[index]]
            face.check_appearance(detection, time)
            if not face.should_encode(detection, time, track.matched_fraction):
                face.update_position(detection, time)
            elif self._timing.is_overloaded and not face.may_be_other_face(detection):
                deferrable.append((track, face, detection))
            else:
                to_encode.append((track, detection))
        deferrable.sort(key=lambda item: (item[0].matched_fraction, item[1].encoded_time))
        for _, face, detection in deferrable[_OVERLOAD_ENCODING_COUNT:]:
            face.update_position(detection, time)
        return to_encode + [(item[0], item[2]) for item in deferrable[:_OVERLOAD_ENCODING_COUNT]]

    def _assign_frame(
        self, track: PersonTrack[R] | None, detection: FaceObservation, frame: EncodedFrame
    ) -> PersonTrack[R]:
        """Add `frame` to `track` if it is consistent, or else to a new track. Return that track."""
        time = self._timing.time
        if track and track.face:
            if self._is_same_face(track.face, frame):
                track.face.add_frame(detection, frame, time)
                track.face.update_position(detection, time)
                return track
            track.face.motion.interrupted = True
        face = FaceTrack(self._modality, detection, time)
        face.add_frame(detection, frame, time)
        self._tracks.append(PersonTrack(face))
        return self._tracks[-1]

    def _is_same_face(self, face: FaceTrack, frame: EncodedFrame) -> bool:
        if not face.aggregator.is_consistent(self._modality, frame):
            return False
        cosine = float(face.probe.template @ frame.template)
        return not face.switch_suspected or cosine >= _REIDENTIFICATION_THRESHOLDS[self._modality]

    def _reidentify_face(self, track: PersonTrack[R]) -> None:
        """Merge `track` into the track with the most similar lost face, if there is one."""
        if track.matches or track.body or not (face := track.face):
            return
        candidates = [
            (_compute_cosine(other.face, face), other)
            for other in self._tracks
            if other.face
            and other.face.end < face.start
            and other.face.motion.can_continue_as(face.motion)
            and other.budget.can_absorb(track.budget)
        ]
        cosine, lost_track = max(candidates, key=lambda pair: pair[0], default=(-1, track))
        if cosine >= _REIDENTIFICATION_THRESHOLDS[self._modality]:
            self._merge_tracks(lost_track, track, is_same_view=True)

    def _merge_tracks(
        self, survivor: PersonTrack[R], other: PersonTrack[R], *, is_same_view: bool
    ) -> None:
        """Merge `other` into `survivor`, keeping the id under which a match was announced."""
        if other.matches and not survivor.matches:
            survivor.id, other.id = other.id, survivor.id
            survivor.id_reported, other.id_reported = True, survivor.id_reported
        survivor.merge_track(other, is_same_view=is_same_view)
        self._tracks.remove(other)
        if other.id_reported and other.id != survivor.id:
            self._update.merged.append(other.id)

    def _track_bodies(self, observations: Sequence[BodyObservation]) -> None:
        bodies = {
            track.body.observation.track_number: track.body for track in self._tracks if track.body
        }
        for observation in observations:
            if (body := bodies.get(observation.track_number)) is None:
                body = BodyTrack(observation, self._timing.time)
                self._tracks.append(PersonTrack(body=body))
            body.add_observation(observation, self._timing.time)

    def _link_faces_to_bodies(self) -> None:
        """Separate each face from a body that it has left, and join it to one that it sits on."""
        time = self._timing.time
        faces = [
            (track, face) for track in self._tracks if (face := track.face) and face.end == time
        ]
        for track, face in faces:
            observation = track.body.observation if track.body and track.body.end == time else None
            if (
                observation
                and observation.is_detected
                and not is_face_on_body(face.motion.box, observation.box, _DETACHMENT_TOLERANCE)
            ):
                self._tracks.append(track.split_off_body(time))
        bodies = [
            (track, body) for track in self._tracks if (body := track.body) and body.end == time
        ]
        pairs = associate_faces(
            [face.motion.box for _, face in faces], [body.observation.box for _, body in bodies]
        )
        for face_index, body_index in pairs.items():
            (track, face), (owner, body) = faces[face_index], bodies[body_index]
            has_body = track.body is not None and track.body.end == time
            has_face = owner.face is not None and owner.face.end == time
            if not (has_body or has_face or body.observation.is_overlapped):
                self._join_face_to_body(track, face, owner, body)

    def _join_face_to_body(
        self, track: PersonTrack[R], face: FaceTrack, owner: PersonTrack[R], body: BodyTrack
    ) -> None:
        """Merge `track` with the `owner` of `body`, or if in doubt give it the body from now on."""
        if track.body:
            track.remove_body()
        survivor, other = (owner, track) if owner.face else (track, owner)
        are_both_announced = owner.matches and track.matches and owner.id != track.id
        is_same_person = survivor.budget.can_absorb(other.budget) and not are_both_announced
        if owner.face:
            quality = min(owner.face.best_frame.quality, face.best_frame.quality)
            is_conflict = (
                quality >= _CONFLICT_QUALITY
                and _compute_cosine(owner.face, face) < _CONFLICT_COSINE
            )
            is_same_person &= not is_conflict and body.overlap_time < owner.face.end
        if is_same_person:
            self._merge_tracks(survivor, other, is_same_view=False)
        else:
            owner.remove_body()
            track.body = BodyTrack(body.observation, self._timing.time)

    def _encode_bodies(self, models: ModalityModels, keep_crop: bool) -> None:
        time = self._timing.time
        bodies = [
            (body, crop)
            for track in self._tracks
            if (body := track.body)
            and body.end == time
            and (crop := body.observation.crop) is not None
            and body.schedule_encoding(time)
        ]
        people = (LocatedBody(crop, get_image_box(crop)) for _, crop in bodies)
        frames = models.encode_people(people, keep_crop=keep_crop)
        for (body, _), frame in zip(bodies, frames, strict=True):
            body.probe.add_frame(frame)

    def _find_same_pass(
        self, track: PersonTrack[R], results: dict[int, R]
    ) -> PersonTrack[R] | None:
        """Return another track of the subject in `results` that is part of the same pass."""
        for other in self._tracks:
            if other is track or not other.shares_subject(results):
                continue
            if track.face and other.face:
                if is_same_pass(track.face.motion, other.face.motion):
                    return other
            elif other.end < track.start or track.end < other.start:
                return other
        return None

    def _run_early_searches(self, track: PersonTrack[R], galleries: WatchedGalleries[R]) -> None:
        """Search with `track` if it is due, and report a non-final sighting on a new match."""
        matches = track.run_early_searches(galleries, self._timing)
        if all(track.has_match(index, result.subject) for index, result in matches.items()):
            return
        # Tracks of one pass, such as fragments or a mirror image, form one sighting.
        if not track.matches and (other := self._find_same_pass(track, matches)):
            self._update.merged.append(track.id)
            track.id, track.matches = other.id, dict(other.matches)
            track.start = min(track.start, other.start)
        is_new = any(not track.has_match(index, match.subject) for index, match in matches.items())
        for member in self._tracks:
            if member.id == track.id:
                member.matches |= matches
        if is_new:
            self._update.add_sighting(track, track.matches, final=False)

    def _report_people(self) -> None:
        time = self._timing.time
        for track in self._tracks:
            face_box = track.face.frame_box if track.face and track.face.end == time else None
            body = track.body.observation if track.body and track.body.end == time else None
            if body and track.matches and body.is_overlapped and not body.is_detected:
                body = None  # An extrapolated box could put the name on the other body.
            body_box = body.frame_box if body else None
            box = body_box if face_box is None else face_box
            if box is not None and track.is_sighting(is_sparse=self._timing.is_sparse):
                track.id_reported = True
                self._update.people.append(TrackedPerson(track.id, box, body_box))

    def _expire_lost_tracks(self, galleries: WatchedGalleries[R]) -> None:
        """End the tracks that timed out, and the least recently detected above `MAX_TRACKS`."""
        timing, expired = self._timing, []
        oldest_first = sorted(self._tracks, key=lambda track: track.end)
        for index, track in enumerate(oldest_first):
            is_sighting = track.is_sighting(is_sparse=timing.is_sparse)
            timeout = timing.track_timeout if is_sighting else _COASTING_SECONDS
            if track.body:
                is_overlapped = track.body.observation.is_overlapped
                timeout = timing.get_body_timeout(is_overlapped=is_overlapped)
            if timing.time - track.end > timeout or index < len(oldest_first) - MAX_TRACKS:
                expired.append(track)
        self._end_tracks(expired, galleries, is_sparse=timing.is_sparse)

    def _end_tracks(
        self, tracks: Sequence[PersonTrack[R]], galleries: WatchedGalleries[R], *, is_sparse: bool
    ) -> None:
        for track in sorted(tracks, key=lambda track: track.end):
            self._tracks.remove(track)
            if not self._hand_over_sighting(track):
                self._finalize_sighting(track, galleries, track.is_sighting(is_sparse=is_sparse))

    def _hand_over_sighting(self, track: PersonTrack[R]) -> bool:
        """Continue the sighting of the ended `track` in another with its id. Return if one did."""
        for other in [other for other in self._tracks if other.id == track.id]:
            is_picture = (
                track.face is not None
                and other.face is not None
                and other.face.start <= track.face.end < other.face.end
                and other.face.motion.is_stationary
                and not track.face.motion.is_stationary
            )
            if not is_picture:
                other.extend_sighting(track)
                return True
            other.restart_sighting()
        return False

    def _finalize_sighting(
        self, track: PersonTrack[R], galleries: WatchedGalleries[R], is_sighting: bool
    ) -> None:
        """Search with `track`, and report it unless it is a fragment or unconfirmed."""
        results = track.run_final_searches(galleries, is_sighting=is_sighting)
        matches = {index: result for index, result in results.items() if result.subject is not None}
        other = None if track.matches else self._find_same_pass(track, matches)
        if other and matches.keys() <= other.matches.keys():
            other.extend_sighting(track)
            self._update.merged.append(track.id)
        elif is_sighting or matches:
            self._update.add_sighting(track, results, final=True)
