"""Face detection in a camera's full frames, restricted to the regions that changed."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import cv2
import numpy as np

from standoff_models import thermal
from standoff_models.arrays import Floats, Pixels
from standoff_models.detection.face_detector import (
    FaceDetector,
    compute_overlap,
    estimate_face_from_box,
)
from standoff_models.detection.people import InputImage
from standoff_models.detection.yunet import DetectedFace
from standoff_models.tracking.bodies import BodyTracker
from standoff_models.tracking.change_detection import ChangeDetector
from standoff_models.tracking.clock import FrameCadence
from standoff_models.tracking.geometry import FrameGeometry, ViewSettings, Window, is_center_inside
from standoff_models.tracking.observations import (
    BodyObservation,
    FaceObservation,
    FrameScan,
    ScoredBox,
)
from standoff_models.tracking.orientation import OrientationSearch

if TYPE_CHECKING:  # These import ONNX Runtime, which the API process does not load.
    from standoff_models.detection.locators import Locator
    from standoff_models.encoding.modalities import ModalityModels

_MIN_RELIABLE_WIDTH, _MAX_RELIABLE_WIDTH = 16, 240  # of a face in the detector's input, in pixels
_MIN_SCAN_SIDE = 320  # Downscaling a frame's long side below this saves negligible time.
_MIN_CONFIDENCE = 0.5  # enough to continue a track, but not to start one
_MIN_COUNTED_CONFIDENCE = 0.7  # of a face that is counted as too small
_FULL_SCAN_SECONDS = 2.0  # the interval of full-frame scans, which catch subthreshold changes
# A moving scene with no face is searched at this finer scale and interval, to count small faces.
_SURVEY_SCALE_FACTOR, _SURVEY_SECONDS = 3, 2.0
_MAX_FACES = 100  # per frame; the smallest are dropped


def _detect_multiscale(
    detector: FaceDetector, image: Pixels, scale: float, quarter_turns: int
) -> list[DetectedFace]:
    """Return the faces at `scale` and coarser scales, by descending confidence.

    Each coarser pass adds the faces that were too large for the previous one.
    """
    detector = detector.with_rotation(quarter_turns)
    faces = detector.detect_at_scale(image, scale, _MIN_CONFIDENCE)
    while min(image.shape[:2]) * scale > _MAX_RELIABLE_WIDTH:
        min_width = _MAX_RELIABLE_WIDTH / scale
        scale /= 4
        for candidate in detector.detect_at_scale(image, scale, _MIN_CONFIDENCE):
            overlapping = [face for face in faces if compute_overlap(face.box, candidate.box) > 0.5]
            is_most_confident = all(candidate.confidence > face.confidence for face in overlapping)
            if candidate.box[2] > min_width and is_most_confident:
                faces = [face for face in faces if compute_overlap(face.box, candidate.box) <= 0.5]
                faces.append(candidate)
    return sorted(faces, key=lambda face: -face.confidence)


class _AreaDetector:
    """Detects the watched faces in one frame's search area."""

    def __init__(
        self, locator: Locator, geometry: FrameGeometry, pixels: Pixels | Floats, min_face: float
    ) -> None:
        self.area = geometry.extract_area(pixels)
        self.gray = (
            cv2.cvtColor(self.area, cv2.COLOR_BGR2GRAY)
            if self.area.ndim == 3
            else thermal.stretch_contrast(self.area)
        )
        self.full_window: Window = (0, 0, self.area.shape[1], self.area.shape[0])
        self.scale = max(
            _MIN_RELIABLE_WIDTH / min_face, min(_MIN_SCAN_SIDE / max(self.area.shape), 1)
        )
        self._locator, self._geometry = locator, geometry

    def detect_faces(
        self, windows: Sequence[Window], quarter_turns: int = 0, scale: float | None = None
    ) -> list[ScoredBox]:
        """Return the faces whose centers are in `windows`, at `scale` or else the default."""
        detect = partial(_detect_multiscale, scale=scale or self.scale, quarter_turns=quarter_turns)
        faces = []
        for window in windows:
            x, y, width, height = window
            image = InputImage(self.area[y : y + height, x : x + width])
            for face in self._locator.locate_with(image, detect):
                box = face.box + np.array([x, y, 0, 0], np.float32)
                if is_center_inside(box, window) and self._geometry.is_watched(box):
                    faces.append((box, face.confidence))
        return faces

    def score_face(self, quarter_turns: int, box: Floats) -> float:
        """Return the confidence of the face in `box` at a rotation, or 0 if it is not detected."""

        def redetect_face(detector: FaceDetector, image: Pixels) -> list[DetectedFace]:
            face = detector.with_rotation(quarter_turns).redetect(
                image, estimate_face_from_box(box)
            )
            return [face] if face else []

        faces = self._locator.locate_with(InputImage(self.area), redetect_face)
        return faces[0].confidence if faces else 0.0


class FrameScanner:
    """The detection state of one camera. It holds no model and no full frame."""

    def __init__(self, settings: ViewSettings) -> None:
        self._settings, self.reference_size = settings, settings.reference_size
        self._geometry: FrameGeometry | None = None
        cell_size = min(round(settings.min_face / 4), 16)
        self._change_detector = ChangeDetector(cell_size)
        self._orientation_changes = ChangeDetector(cell_size)  # since the last orientation search
        self._orientation = OrientationSearch()
        self._body_tracker = BodyTracker() if settings.tracks_bodies else None
        self._faces: list[ScoredBox] = []  # in the search area
        self._full_scan_time = self._survey_time = -math.inf

    @property
    def rotation(self) -> int:
        """The clockwise rotation in degrees that makes the frames upright."""
        return -90 * self._orientation.quarter_turns % 360

    @property
    def is_settled(self) -> bool:
        """Whether scanning the previous frame again would give the same result."""
        are_bodies_settled = self._body_tracker is None or self._body_tracker.is_settled
        return are_bodies_settled and not self._orientation.is_pending

    def scan_frame(
        self, models: ModalityModels, pixels: Pixels | Floats, timing: FrameCadence
    ) -> FrameScan:
        """Return the people in the frame `pixels`, reusing previous boxes where nothing changed."""
        geometry = self._update_geometry(pixels)
        min_face = self._settings.min_face
        detector = _AreaDetector(models.locator, geometry, pixels, min_face)
        is_first_scan = self._full_scan_time == -math.inf
        changed_windows = self._update_faces(detector, timing.time)
        if self._update_orientation(detector, timing.time, has_motion=bool(changed_windows)):
            return self.scan_frame(models, pixels, timing)
        counted_faces = self._faces
        if changed_windows and not (self._faces or is_first_scan):
            counted_faces = self._survey_small_faces(detector, changed_windows, timing.time)
        return FrameScan(
            faces=[
                FaceObservation.from_area(
                    detector.area, box, geometry.to_frame_box(box), confidence
                )
                for box, confidence in self._faces
                if box[2] >= min_face
            ],
            bodies=self._scan_bodies(
                models, geometry, detector.area, timing, bool(changed_windows)
            ),
            small_face_count=sum(
                bool(box[2] < min_face and confidence >= _MIN_COUNTED_CONFIDENCE)
                for box, confidence in counted_faces
            ),
        )

    def _update_orientation(
        self, detector: _AreaDetector, time: float, *, has_motion: bool
    ) -> bool:
        """Search the other orientations if it is due, and return whether one was adopted."""
        if self._settings.is_upright:
            return False

        def detect_rotated(rotations: Sequence[int]) -> list[ScoredBox]:
            windows = self._orientation_changes.find_changed_windows(
                detector.gray, [], update_all=True
            )
            return [face for turns in rotations for face in detector.detect_faces(windows, turns)]

        return self._orientation.update_orientation(
            time, has_motion, self._faces, detect_rotated, detector.score_face
        )

    def _scan_bodies(
        self,
        models: ModalityModels,
        geometry: FrameGeometry,
        area: Pixels,
        timing: FrameCadence,
        has_motion: bool,
    ) -> list[BodyObservation]:
        if self._body_tracker is None:
            return []
        # This imports ONNX Runtime, which the API process does not load.
        from standoff_models.detection import person_detector

        def detect_bodies(min_confidence: float) -> list[ScoredBox]:
            bodies = person_detector.detect_bodies(models.networks, area, min_confidence)
            return [(body.box, body.confidence) for body in bodies if geometry.is_watched(body.box)]

        return self._body_tracker.track_bodies(geometry, area, timing, has_motion, detect_bodies)

    def _update_geometry(self, pixels: Pixels | Floats) -> FrameGeometry:
        """Return the geometry of `pixels`, discarding the state if its size or rotation is new."""
        size, turns = (pixels.shape[1], pixels.shape[0]), self._orientation.quarter_turns
        geometry = self._geometry
        if geometry is None or (geometry.frame_size, geometry.quarter_turns) != (size, turns):
            self.reference_size = self.reference_size or size
            geometry = FrameGeometry(self._settings, self.reference_size, size, turns)
            self._geometry, self._faces, self._full_scan_time = geometry, [], -math.inf
            self._change_detector.reset_reference()
            self._orientation_changes.reset_reference()
        return geometry

    def _update_faces(self, detector: _AreaDetector, time: float) -> list[Window]:
        """Replace the cached faces wherever the area changed, and return the changed windows."""
        is_full_scan = not 0 <= time - self._full_scan_time < _FULL_SCAN_SECONDS
        changed_windows = self._change_detector.find_changed_windows(
            detector.gray, [box for box, _ in self._faces], update_all=is_full_scan
        )
        windows = [detector.full_window] if is_full_scan else changed_windows
        if is_full_scan:
            self._full_scan_time = time
        faces = detector.detect_faces(windows) + [
            (box, confidence)
            for box, confidence in self._faces
            if not any(is_center_inside(box, window) for window in windows)
        ]
        self._faces = sorted(faces, key=lambda face: -face[0][2])[:_MAX_FACES]
        return changed_windows

    def _survey_small_faces(
        self, detector: _AreaDetector, windows: Sequence[Window], time: float
    ) -> list[ScoredBox]:
        """Return the faces in `windows` at a finer scale, at most once in `_SURVEY_SECONDS`."""
        if detector.scale >= 1 or 0 <= time - self._survey_time < _SURVEY_SECONDS:
            return []
        self._survey_time = time
        return detector.detect_faces(windows, scale=min(_SURVEY_SCALE_FACTOR * detector.scale, 1))
