"""A constant-velocity motion model, and the association of detections with tracks."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from standoff_models.arrays import Floats
from standoff_models.tracking.geometry import get_center

_VELOCITY_SMOOTHING = 0.5  # the weight of the latest measurement in the moving average
_MAX_PREDICTION_SECONDS = 0.5  # People turn and stop, so longer extrapolation adds error.
# The gating radius around the predicted position, in face widths, and its growth per second.
_GATE_RADIUS, _GATE_GROWTH = 0.5, 2.0
_INITIAL_GATE_GROWTH = 10.0  # while the velocity is unknown; allows a fast walk across the frame
_MAX_SCALE_CHANGE = 1.6  # between consecutive detections
_HISTORY_LENGTH, _SPEED_WINDOW_SECONDS = 64, 2.0
_SPEED_NOISE = 0.1  # in face widths per second, from the jitter of boxes
_MAX_START_DIFFERENCE_SECONDS = 1.0  # between a face and its reflection, if neither moves
# A face that stays within this many widths of its first position for this long may be a picture.
_STATIONARY_RADIUS, _STATIONARY_SECONDS = 0.15, 1.0


def _compute_displacement(first: Floats, second: Floats) -> float:
    """Return the distance between two boxes' centers and widths, in widths of the first."""
    offset = get_center(second) - get_center(first)
    return float(np.linalg.norm([*offset, second[2] - first[2]]) / first[2])


class MotionModel:
    """A face's last box, detection time and smoothed velocity."""

    def __init__(self, box: Floats, time: float) -> None:
        self.box, self.time = box, time
        self.interrupted = False  # whether another face was detected at the predicted position
        self.start_box, self.start_time = box, time
        self._velocity: Floats | None = None
        self._history = deque([(time, box)], _HISTORY_LENGTH)
        self._has_moved = False

    @property
    def is_stationary(self) -> bool:
        """Whether the face has been observed for some time, and has never moved."""
        return not self._has_moved and self.time - self.start_time >= _STATIONARY_SECONDS

    def update_state(self, box: Floats, time: float) -> None:
        """Update the position and velocity with a detection of `box` at `time`."""
        if time > self.time:
            measured = (get_center(box) - get_center(self.box)) / (time - self.time)
            previous = measured if self._velocity is None else self._velocity
            self._velocity = previous + _VELOCITY_SMOOTHING * (measured - previous)
        self.box, self.time = box, time
        self._history.append((time, box))
        self._has_moved |= _compute_displacement(self.start_box, box) > _STATIONARY_RADIUS

    def is_moving_at(self, time: float) -> bool:
        """Return whether the face moved in the `_SPEED_WINDOW_SECONDS` up to `time`."""
        samples = [item for item in self._history if 0 <= time - item[0] <= _SPEED_WINDOW_SECONDS]
        if self.is_stationary or not samples:
            return False
        (first_time, first_box), (last_time, last_box) = samples[0], samples[-1]
        return _compute_displacement(first_box, last_box) > _SPEED_NOISE * (last_time - first_time)

    def can_continue_as(self, later: MotionModel) -> bool:
        """Return False if this face never moved, and `later` began elsewhere."""
        return not self.is_stationary or _compute_displacement(self.box, later.start_box) <= 1

    def compute_association_costs(self, boxes: Floats, time: float) -> Floats:
        """Return each box's cost: 0 at the predicted box, and above 1 outside the gate."""
        elapsed = time - self.time
        centers = boxes[:, :2] + boxes[:, 2:] / 2
        predicted = get_center(self.box)
        if self._velocity is None:
            radius = _GATE_RADIUS + _INITIAL_GATE_GROWTH * elapsed
        else:
            predicted = predicted + self._velocity * min(elapsed, _MAX_PREDICTION_SECONDS)
            radius = _GATE_RADIUS + _GATE_GROWTH * elapsed
        position_costs = np.linalg.norm(centers - predicted, axis=1) / (radius * self.box[2])
        scale_costs = np.abs(np.log(boxes[:, 2] / self.box[2])) / np.log(_MAX_SCALE_CHANGE)
        costs: Floats = np.hypot(position_costs, scale_costs)
        return costs


def is_same_pass(first: MotionModel, second: MotionModel) -> bool:
    """Return whether two tracks of one subject are consecutive, or move at the same time.

    A picture of the subject in view does neither.
    """
    first, second = sorted((first, second), key=lambda motion: motion.start_time)
    if first.time < second.start_time:
        return first.can_continue_as(second)
    end_time = min(first.time, second.time)
    # A reflection's speed in the image depends on its angle and distance, so speeds may differ.
    is_first_moving, is_second_moving = first.is_moving_at(end_time), second.is_moving_at(end_time)
    if is_first_moving or is_second_moving:
        return is_first_moving and is_second_moving
    return second.start_time - first.start_time <= _MAX_START_DIFFERENCE_SECONDS


def associate_detections(
    motions: Sequence[MotionModel], boxes: Sequence[Floats], time: float
) -> dict[int, int]:
    """Assign `boxes` to `motions` at minimum cost, and return motion indices by box index."""
    if not (motions and boxes):
        return {}
    from scipy.optimize import linear_sum_assignment  # Slow to import, and only tracking needs it.

    box_array = np.array(boxes)
    costs = np.array([motion.compute_association_costs(box_array, time) for motion in motions])
    # A track with missed detections has a wider gate, and must not take a box from a current track.
    staleness = np.array([[time - motion.time] for motion in motions])
    staleness -= staleness.min()
    gated_costs = np.where(costs <= 1, costs + staleness, 2 + staleness.max())
    pairs = zip(*linear_sum_assignment(gated_costs), strict=True)
    return {int(column): int(row) for row, column in pairs if costs[row, column] <= 1}
