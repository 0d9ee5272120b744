"""The search for the orientation of a camera that is mounted sideways or upside down.

The detector misses most rotated faces, and reports the rest as upright with a lower confidence. So
until it detects a confident face, moving parts of the scene are also searched at other rotations.
"""

import math
from collections.abc import Callable, Sequence

from standoff_models.arrays import Floats
from standoff_models.tracking.observations import ScoredBox

_CONCLUSIVE_CONFIDENCE = 0.9  # Under 1% of rotated faces reach this.
_MIN_CANDIDATE_CONFIDENCE = 0.7
# To adopt a rotation. Most cameras are upright, so returning to upright needs less evidence.
_MIN_ROTATED_CONFIDENCE, _MIN_UPRIGHT_CONFIDENCE = 0.85, 0.7
_MIN_CONFIDENCE_GAIN = 0.02
_TRUST_SECONDS = 10.0  # after a conclusive face
# The interval between searches grows while they find nothing, as on a street of distant people.
_MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS, _INTERVAL_GROWTH = 0.3, 1.0, 1.1

# Both take quarter turns relative to the current orientation.
type RotatedDetection = Callable[[Sequence[int]], Sequence[ScoredBox]]
type RotatedScoring = Callable[[int, Floats], float]


class OrientationSearch:
    """The orientation of one camera, and the schedule for testing the other three."""

    def __init__(self) -> None:
        self.quarter_turns = 0  # counterclockwise, to make a frame upright
        self.is_pending = False  # whether the scene has changed since the last search
        self._trust_time = self._search_time = -math.inf
        self._interval = _MIN_INTERVAL_SECONDS
        self._had_face = False

    def update_orientation(
        self,
        time: float,
        has_motion: bool,
        faces: Sequence[ScoredBox],
        detect_rotated: RotatedDetection,
        score_rotated: RotatedScoring,
    ) -> bool:
        """Search other orientations if it is due, and return whether `quarter_turns` changed.

        Args:
            time: The frame's timestamp.
            has_motion: Whether the frame differs from the previous one.
            faces: The faces at the current orientation.
            detect_rotated: Returns the faces at some rotations, wherever the scene has changed.
            score_rotated: Returns the confidence of the face in a box at a rotation.
        """
        top_confidence = max((confidence for _, confidence in faces), default=0.0)
        if top_confidence >= _CONCLUSIVE_CONFIDENCE:
            self._trust_time = time
        has_face = top_confidence >= _MIN_CANDIDATE_CONFIDENCE
        is_new_face, self._had_face = has_face and not self._had_face, has_face
        is_trusted = 0 <= time - self._trust_time < _TRUST_SECONDS
        # Upright is always searched, so that one person lying down cannot hide everyone else.
        rotations = [-self.quarter_turns % 4] if is_trusted else [1, 2, 3]
        self.is_pending = (self.is_pending or has_motion) and rotations != [0]
        is_due = is_new_face or not 0 <= time - self._search_time < self._interval
        if not (self.is_pending and is_due):
            return False
        self.is_pending, self._search_time = False, time
        self._interval = min(self._interval * _INTERVAL_GROWTH, _MAX_INTERVAL_SECONDS)
        candidates = [] if is_trusted else list(faces)
        if is_trusted or not has_face:
            candidates += detect_rotated(rotations)
        box, confidence = max(candidates, key=lambda face: face[1], default=(None, 0.0))
        if box is None or confidence < _MIN_CANDIDATE_CONFIDENCE:
            return False
        return self._adopt_best_rotation(
            time, {turns: score_rotated(turns, box) for turns in range(4)}
        )

    def _adopt_best_rotation(self, time: float, confidences: dict[int, float]) -> bool:
        """Adopt the rotation with the highest of one face's `confidences`, if it is convincing."""
        best_turns = max(confidences, key=confidences.__getitem__)
        quarter_turns = (self.quarter_turns + best_turns) % 4
        threshold = _MIN_ROTATED_CONFIDENCE if quarter_turns else _MIN_UPRIGHT_CONFIDENCE
        if best_turns:
            threshold = max(threshold, confidences[0] + _MIN_CONFIDENCE_GAIN)
        if confidences[best_turns] < threshold:
            return False
        self.quarter_turns, self._interval = quarter_turns, _MIN_INTERVAL_SECONDS
        if confidences[best_turns] >= _MIN_ROTATED_CONFIDENCE:
            self._trust_time = time
        return bool(best_turns)
