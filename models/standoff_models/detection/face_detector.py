"""Coarse-to-fine face detection, which keeps large faces and small crops cheap."""

from collections.abc import Iterator

import cv2
import numpy as np

from standoff_models.arrays import Floats, Pixels
from standoff_models.detection.alignment import CHIP_LANDMARKS
from standoff_models.detection.yunet import DetectedFace, DetectorNetwork, detect_faces
from standoff_models.errors import InputError

_ScaledFace = tuple[DetectedFace, float]  # a face, and the scale at which it was detected

_PYRAMID_SIDES = (128, 640, 1920, 4096)  # the long side of the detector's input in each pass
_MIN_INPUT_SIDE = 72  # A smaller image is upscaled to this long side.
HIGH_CONFIDENCE = 0.75
_MEDIUM_CONFIDENCE = 0.6
_LOW_CONFIDENCE = 0.45  # sufficient for a face that fills the image, as in a tracker's crop
_HINTED_CONFIDENCE = 0.25  # sufficient inside a box that the caller supplied
# The following widths are those of a face in the detector's input, in pixels.
_OPTIMAL_WIDTH = 62  # Landmarks are most stable under blur at about this width.
_MIN_LANDMARK_WIDTH = 40  # A smaller face is upscaled to this for its landmarks.
_FULL_RESOLUTION_WIDTH = 200
_MIN_RELIABLE_WIDTH = 16  # Below this, a finer pass may still detect a more prominent face.
_MAX_DETECTABLE_WIDTH = 320
_BOX_LANDMARKS = (CHIP_LANDMARKS - (17, 8)) / (78, 106)  # relative to the detector's box


def estimate_face_from_box(box: Floats) -> DetectedFace:
    """Return an upright face with mean landmark positions in `box`, and confidence 0."""
    return DetectedFace(box, (box[:2] + _BOX_LANDMARKS * box[2:]).astype(np.float32), 0.0)


def estimate_face_from_landmarks(landmarks: Floats) -> DetectedFace:
    """Return a face with a box estimated from `landmarks`, and confidence 1."""
    spread = float(np.linalg.norm(landmarks - landmarks.mean(axis=0)))
    if spread < 2:
        raise InputError(f"landmarks must have a spread of at least 2 pixels, got {spread:.2g}")
    size = np.array([78, 106]) * spread / np.linalg.norm(CHIP_LANDMARKS - CHIP_LANDMARKS.mean(0))
    corner = landmarks.mean(axis=0) - _BOX_LANDMARKS.mean(axis=0) * size
    return DetectedFace(np.concatenate([corner, size]).astype(np.float32), landmarks, 1.0)


def compute_weighted_area(box: Floats, image: Pixels) -> float:
    """Return the area of `box`, discounted by its distance from the center of `image`."""
    offset = (box[:2] + box[2:] / 2) / image.shape[1::-1] - 0.5
    return float(box[2] * box[3] * (1 - np.hypot(*offset)))


def _compute_prominence(face: DetectedFace, image: Pixels) -> float:
    return compute_weighted_area(face.box, image) * face.confidence**2


def compute_overlap(first: Floats, second: Floats) -> float:
    """Return the intersection area of two boxes divided by the area of the smaller."""
    sides = np.minimum(first[:2] + first[2:], second[:2] + second[2:])
    sides = np.maximum(sides - np.maximum(first[:2], second[:2]), 0)
    return float(sides.prod() / max(min(first[2:].prod(), second[2:].prod()), 1e-6))


def downscale_image(image: Pixels) -> Pixels:
    """Downscale `image` to the second pyramid level, so that coarse passes share one resize."""
    if (scale := _PYRAMID_SIDES[1] / max(image.shape[:2])) >= 1:
        return image
    size = [max(1, round(side * scale)) for side in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def _iter_pyramid_scales(image: Pixels) -> Iterator[float]:
    """Yield the scale of each detection pass, from coarse to fine."""
    long_side = max(image.shape[:2])
    for side in _PYRAMID_SIDES:
        yield min(side / long_side, max(1, _MIN_INPUT_SIDE / long_side))
        if side >= long_side:
            return


def _is_plausible(face: DetectedFace, image: Pixels) -> bool:
    """Return whether `face` has medium confidence, or is large relative to `image`."""
    return face.confidence >= _MEDIUM_CONFIDENCE or bool(face.box[2] > 0.3 * max(image.shape[:2]))


class FaceDetector:
    """Detects faces that are upright after `quarter_turns` counterclockwise rotations."""

    def __init__(self, network: DetectorNetwork, quarter_turns: int = 0) -> None:
        self._network, self._quarter_turns = network, quarter_turns

    def with_rotation(self, quarter_turns: int) -> FaceDetector:
        """Return a detector on the same network for another rotation."""
        return FaceDetector(self._network, quarter_turns)

    def detect_at_scale(self, image: Pixels, scale: float, threshold: float) -> list[DetectedFace]:
        """Run one pass over `image` at `scale`, and return faces by descending confidence."""
        return detect_faces(self._network, image, scale, threshold, self._quarter_turns)

    def detect_coarse(self, image: Pixels) -> DetectedFace | None:
        """Return the most confident face of the first pass that detects one.

        `image` should come from `downscale_image`.
        """
        for scale in _iter_pyramid_scales(image):
            if faces := self.detect_at_scale(image, scale, HIGH_CONFIDENCE):
                return faces[0]
        return None

    def redetect(self, image: Pixels, face: DetectedFace) -> DetectedFace | None:
        """Detect `face` again, at this detector's rotation and the optimal width."""
        return self._detect_near(image, face.box, _OPTIMAL_WIDTH / face.width, _MEDIUM_CONFIDENCE)

    def detect_full_resolution(
        self, image: Pixels, face: DetectedFace, threshold: float
    ) -> DetectedFace | None:
        """Detect `face` again at full resolution, or return None if it is below `threshold`."""
        scale = min(1, _FULL_RESOLUTION_WIDTH / face.width)
        return self._detect_near(image, face.box, scale, threshold)

    def detect_most_prominent(self, image: Pixels) -> DetectedFace | None:
        """Return the most prominent face, with refined landmarks.

        The search stops at the first pass with a reliable detection: any face that this pass
        misses is too small to be more prominent.
        """
        fallback_faces: list[_ScaledFace] = []
        for scale in _iter_pyramid_scales(image):
            faces = self.detect_at_scale(image, scale, _LOW_CONFIDENCE)
            if confident := [face for face in faces if face.confidence >= HIGH_CONFIDENCE]:
                candidates = [
                    (face, scale) for face in faces if face.confidence >= _MEDIUM_CONFIDENCE
                ]
                if max(face.box[2] for face in confident) * scale >= _MIN_RELIABLE_WIDTH:
                    return self._refine_most_prominent(image, candidates)
            fallback_faces += [(face, scale) for face in faces if _is_plausible(face, image)]
        if fallback_faces:
            return self._refine_most_prominent(image, fallback_faces)
        return self._detect_with_padding(image)

    def detect_primary(self, image: Pixels) -> list[DetectedFace]:
        """Return the result of `detect_most_prominent` as a list of at most one face."""
        return [face] if (face := self.detect_most_prominent(image)) else []

    def detect_all(self, image: Pixels, max_faces: int) -> list[DetectedFace]:
        """Return all faces by descending prominence. Raise InputError above `max_faces`."""
        detections = self._detect_at_scales(image, list(_iter_pyramid_scales(image)))
        if len(detections) > max_faces:
            raise InputError(f"the frame has {len(detections)} faces; the limit is {max_faces}")
        faces = [self._refine_landmarks(image, *pair, _OPTIMAL_WIDTH) for pair in detections]
        return faces or self.detect_primary(image)

    def detect_for_enrollment(self, image: Pixels) -> list[DetectedFace]:
        """Return the most prominent face, with full-resolution landmarks, and the second if any."""
        # A face that the 640 px pass misses is much less prominent than any that it detects.
        detections = self._detect_at_scales(image, list(_iter_pyramid_scales(image))[:2])
        if not detections:
            return self.detect_primary(image)
        primary = self._refine_landmarks(image, *detections[0], _FULL_RESOLUTION_WIDTH)
        return [primary, *(face for face, _ in detections[1:2])]

    def detect_in_box(self, image: Pixels, box: Floats) -> DetectedFace:
        """Return the face in `box`. If none is detected, estimate its landmarks from `box`."""
        scale = min(
            max(1, _MIN_LANDMARK_WIDTH / box[2]),
            _OPTIMAL_WIDTH / box[2],
            4 * _OPTIMAL_WIDTH / box[3],
            8,
        )
        face = self._detect_near(image, box, float(scale), _HINTED_CONFIDENCE)
        return face or estimate_face_from_box(box)

    def _detect_at_scales(self, image: Pixels, scales: list[float]) -> list[_ScaledFace]:
        """Return the distinct high-confidence faces at `scales`, by descending prominence."""
        detections: list[_ScaledFace] = []
        # A coarser pass only adds faces that were too wide for the finer one.
        for scale in reversed(scales):
            detections += [
                (face, scale)
                for face in self.detect_at_scale(image, scale, HIGH_CONFIDENCE)
                if all(compute_overlap(face.box, other.box) < 0.5 for other, _ in detections)
            ]
            if max(image.shape) * scale <= _MAX_DETECTABLE_WIDTH:
                break
        return sorted(detections, key=lambda pair: -_compute_prominence(pair[0], image))

    def _refine_most_prominent(self, image: Pixels, detections: list[_ScaledFace]) -> DetectedFace:
        face, scale = max(detections, key=lambda pair: _compute_prominence(pair[0], image))
        return self._refine_landmarks(image, face, scale, _OPTIMAL_WIDTH)

    def _refine_landmarks(
        self, image: Pixels, face: DetectedFace, detection_scale: float, max_width: float
    ) -> DetectedFace:
        """Detect `face` again at up to `max_width` pixels, unless `detection_scale` was close."""
        target_scale = min(max_width / face.width, max(1, _MIN_LANDMARK_WIDTH / face.width))
        if 0.75 < detection_scale / target_scale < 1.4:
            return face
        return self._detect_near(image, face.box, target_scale, _LOW_CONFIDENCE) or face

    def _detect_near(
        self, image: Pixels, box: Floats, scale: float, threshold: float
    ) -> DetectedFace | None:
        """Search a window around `box`, and return the most confident face that overlaps it."""
        margin = box[2:] * 0.45
        left, top = np.maximum(box[:2] - margin, 0).astype(int)
        right, bottom = np.ceil(box[:2] + box[2:] + margin).astype(int)
        window = image[top : max(bottom, 0), left : max(right, 0)]
        if not window.size:
            return None
        for window_face in self.detect_at_scale(window, scale, threshold):
            face = window_face.translate(left, top)
            if compute_overlap(face.box, box) > 0.6 and face.box[2] > 0.35 * box[2]:
                return face
        return None

    def _detect_with_padding(self, image: Pixels) -> DetectedFace | None:
        """Detect a face cropped so tightly that the network needs a border around it."""
        downscaled = downscale_image(image)
        margin = min(downscaled.shape[:2]) // 3
        inverse_scale = np.float32(len(image) / len(downscaled))
        padded = cv2.copyMakeBorder(downscaled, *[margin] * 4, cv2.BORDER_CONSTANT)  # type: ignore[call-overload]
        scale = _PYRAMID_SIDES[0] / max(padded.shape[:2])
        if not (faces := self.detect_at_scale(padded, scale, _MEDIUM_CONFIDENCE)):
            return None
        face = faces[0].translate(-margin, -margin)
        return DetectedFace(
            face.box * inverse_scale, face.landmarks * inverse_scale, face.confidence
        )
