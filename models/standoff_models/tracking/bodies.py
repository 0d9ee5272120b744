"""Body tracking: a slow detector a few times a second, and optical flow in between.

A track number stands for one person. When two bodies overlap, each keeps its number only if its
colors tell it from the other once they separate.
"""

import math
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np

from standoff_models.arrays import Floats, Pixels
from standoff_models.tracking.body_features import (
    compute_color_distance,
    compute_color_histogram,
    compute_iou,
    crop_body,
    estimate_shifts,
)
from standoff_models.tracking.clock import FrameCadence
from standoff_models.tracking.geometry import FrameGeometry, get_center
from standoff_models.tracking.observations import BodyObservation, ScoredBox

_DETECTION_SECONDS, _OVERLOAD_DETECTION_SECONDS = 0.5, 1.0  # between passes, in a changing scene
_TIMESTAMP_TOLERANCE_SECONDS = 0.02
_START_CONFIDENCE, _CONTINUE_CONFIDENCE = 0.95, 0.75
_MIN_DETECTIONS = 2  # A single detection may be false.
# A body among confirmed ones may be a fragment of theirs, so each of its detections counts less.
_OVERLAPPED_DETECTION_WEIGHT = 0.2
_FLOW_SIDE = 320  # the long side of the image for optical flow
_VELOCITY_SMOOTHING, _COLOR_SMOOTHING = 0.5, 0.3
# The gating radius in body heights, and its growth for each second without a detection.
_GATE_RADIUS, _GATE_GROWTH = 0.25, 0.3
_MAX_SCALE_CHANGE = 1.6
_MAX_COLOR_DISTANCE, _COLOR_WEIGHT = 0.6, 2.0
_DUPLICATE_IOU = 0.5  # with an assigned detection, above which another starts no track
_OVERLAP_IOU = 0.25  # above which two tracks could be exchanged
_MIN_COLOR_MARGIN = 0.08  # by which a body must be nearer its own colors than a rival's


@dataclass(eq=False)
class _Body:
    number: int
    box: Floats
    colors: Floats  # not updated while it has rivals
    detected_box: Floats
    detection_time: float
    velocity: Floats = field(default_factory=lambda: np.zeros(2, np.float32))
    detection_count: int = 1
    detection_weight: float = 0.0  # since it got its number
    is_visible: bool = True  # whether the last detector pass found it
    rival_colors: dict[int, Floats] = field(default_factory=dict)  # of the bodies it overlapped

    @property
    def is_confirmed(self) -> bool:
        return self.detection_weight >= _MIN_DETECTIONS

    def compute_cost(self, box: Floats, colors: Floats, time: float) -> float:
        """Return the cost of assigning a detection to this body, or infinity outside the gates."""
        radius = (_GATE_RADIUS + _GATE_GROWTH * (time - self.detection_time)) * self.box[3]
        position_cost = np.linalg.norm(get_center(box) - get_center(self.box)) / radius
        scale_cost = abs(math.log(box[3] / self.box[3])) / math.log(_MAX_SCALE_CHANGE)
        motion_cost = math.hypot(position_cost, scale_cost)
        color_distance = compute_color_distance(self.colors, colors)
        if motion_cost > 1 or color_distance > _MAX_COLOR_DISTANCE:
            return math.inf
        return motion_cost + _COLOR_WEIGHT * color_distance / _MAX_COLOR_DISTANCE

    def is_distinct_from_rivals(self, colors: Floats) -> bool:
        """Return whether `colors` are clearly this body's, and not those of one it overlapped."""
        threshold = compute_color_distance(self.colors, colors) + _MIN_COLOR_MARGIN
        return all(
            compute_color_distance(rival, colors) >= threshold
            for rival in self.rival_colors.values()
        )

    def update_detection(self, box: Floats, time: float) -> None:
        if time > self.detection_time:
            measured = (get_center(box) - get_center(self.detected_box)) / (
                time - self.detection_time
            )
            smoothing = max(_VELOCITY_SMOOTHING, 1 / self.detection_count)
            self.velocity = self.velocity + smoothing * (measured - self.velocity)
        self.box = self.detected_box = box
        self.detection_time, self.is_visible = time, True
        self.detection_count += 1


class BodyTracker:
    """The body tracks of one camera. It holds one small gray frame, and no model."""

    def __init__(self) -> None:
        self._bodies: list[_Body] = []
        self._geometry: FrameGeometry | None = None
        self._gray: Pixels | None = None
        self._time = self._detection_time = -math.inf
        self._has_changed = False  # since the last detector pass

    @property
    def is_settled(self) -> bool:
        """Whether no detector pass is due until the scene changes."""
        return not self._has_changed and all(
            body.is_visible and body.is_confirmed for body in self._bodies
        )

    def track_bodies(
        self,
        geometry: FrameGeometry,
        area: Pixels,
        timing: FrameCadence,
        has_motion: bool,
        detect_bodies: Callable[[float], Sequence[ScoredBox]],
    ) -> list[BodyObservation]:
        """Return the bodies in the search `area`. `detect_bodies` takes a minimum confidence."""
        time = timing.time
        if geometry is not self._geometry or not timing.is_continuous:
            self._geometry, self._bodies, self._gray = geometry, [], None
            self._detection_time, has_motion = -math.inf, True
        if not self._has_changed:  # The scene has been still, so the last pass holds until now.
            for body in self._bodies:
                if body.is_visible and time - body.detection_time > timing.track_timeout / 2:
                    body.detection_time, body.velocity = time - timing.interval, body.velocity * 0
        self._has_changed |= has_motion
        self._carry_boxes(area, time - self._time, has_motion)
        self._time = time
        self._bodies = [
            body
            for body in self._bodies
            if body.is_visible
            or time - body.detection_time
            <= timing.get_body_timeout(is_overlapped=bool(body.rival_colors))
        ]
        self._record_overlaps()
        interval = _OVERLOAD_DETECTION_SECONDS if timing.is_overloaded else _DETECTION_SECONDS
        is_unconfirmed = any(body.is_visible and not body.is_confirmed for body in self._bodies)
        is_detected = (self._has_changed or is_unconfirmed) and (
            time - self._detection_time >= interval - _TIMESTAMP_TOLERANCE_SECONDS
        )
        if is_detected:
            self._detection_time, self._has_changed = time, False
            self._assign_detections(area, detect_bodies(_CONTINUE_CONFIDENCE))
        return [
            BodyObservation(
                body.number,
                body.box,
                geometry.to_frame_box(body.box),
                is_detected,
                is_confirmed=body.is_confirmed,
                is_overlapped=bool(body.rival_colors),
                crop=crop_body(area, body.box) if is_detected and not body.rival_colors else None,
            )
            for body in self._bodies
            if body.is_visible
        ]

    def _carry_boxes(self, area: Pixels, elapsed: float, has_motion: bool) -> None:
        """Move visible boxes by optical flow, and hidden or overlapped ones by their velocity."""
        if not has_motion:
            return
        scale = min(_FLOW_SIDE / max(area.shape), 1)
        size = [max(1, round(side * scale)) for side in area.shape[1::-1]]
        gray = cv2.resize(
            cv2.cvtColor(area, cv2.COLOR_BGR2GRAY), size, interpolation=cv2.INTER_AREA
        )
        previous_gray, self._gray = self._gray, gray
        shifts = {}
        if previous_gray is not None:
            isolated = [
                body
                for body in self._bodies
                if body.is_visible and not self._find_overlapping(body)
            ]
            boxes = [body.box * scale for body in isolated]
            shifts = dict(zip(isolated, estimate_shifts(previous_gray, gray, boxes), strict=True))
        for body in self._bodies:
            shift = shifts.get(body)
            shift = body.velocity * min(elapsed, 1) if shift is None else shift / scale
            body.box = body.box + np.array([*shift, 0, 0], np.float32)

    def _find_overlapping(self, body: _Body) -> list[_Body]:
        return [
            other
            for other in self._bodies
            if other is not body and compute_iou(body.box, other.box) > _OVERLAP_IOU
        ]

    def _record_overlaps(self) -> None:
        for body in self._bodies:
            body.rival_colors |= {
                other.number: other.colors for other in self._find_overlapping(body)
            }

    def _assign_detections(self, area: Pixels, detections: Sequence[ScoredBox]) -> None:
        """Update the tracks with one detector pass, and start tracks for the new bodies."""
        from scipy.optimize import linear_sum_assignment  # Slow to import.

        colors = [compute_color_histogram(area, box) for box, _ in detections]
        costs = np.array(
            [
                body.compute_cost(box, box_colors, self._time)
                for body in self._bodies
                for (box, _), box_colors in zip(detections, colors, strict=True)
            ]
        ).reshape(len(self._bodies), len(detections))
        rows, columns = linear_sum_assignment(np.minimum(costs, 1 + _COLOR_WEIGHT))
        assignment = {
            column: self._bodies[row]
            for row, column in zip(rows, columns, strict=True)
            if costs[row, column] < math.inf
        }
        for body in self._bodies:
            body.is_visible = False
        for index, body in assignment.items():
            body.update_detection(detections[index][0], self._time)
        self._bodies = [
            body for body in self._bodies if body.is_visible or body.detection_count > 1
        ]
        for index, (box, confidence) in enumerate(detections):
            if index in assignment or confidence < _START_CONFIDENCE:
                continue
            visible_boxes = (body.box for body in self._bodies if body.is_visible)
            if all(compute_iou(box, other) <= _DUPLICATE_IOU for other in visible_boxes):
                self._bodies.append(_Body(uuid.uuid4().int, box, colors[index], box, self._time))
        self._record_overlaps()
        for index, body in assignment.items():
            if not self._find_overlapping(body):
                self._verify_identity(body, colors[index])
        confirmed_numbers = {body.number for body in self._bodies if body.is_confirmed}
        for body in self._bodies:
            if body.is_visible:
                is_fragment = not confirmed_numbers.isdisjoint(body.rival_colors)
                body.detection_weight += _OVERLAPPED_DETECTION_WEIGHT if is_fragment else 1

    def _verify_identity(self, body: _Body, colors: Floats) -> None:
        """Update the colors of an isolated `body`, and renumber it if it might be a rival."""
        if body.is_distinct_from_rivals(colors):
            body.colors = body.colors + _COLOR_SMOOTHING * (colors - body.colors)
        else:
            body.number, body.colors, body.detection_weight = uuid.uuid4().int, colors, 0.0
        body.rival_colors = {}
