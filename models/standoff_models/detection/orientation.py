"""Detection of rotated faces in images that have no EXIF orientation.

The detector often reports a rotated face as upright, with lower confidence. So other rotations are
tried only when the upright confidence is low.
"""

from collections.abc import Callable

from standoff_models.arrays import Pixels
from standoff_models.detection.face_detector import HIGH_CONFIDENCE, FaceDetector, downscale_image
from standoff_models.detection.yunet import DetectedFace

DetectFunction = Callable[[FaceDetector, Pixels], list[DetectedFace]]
# By quarter turns: the 99th percentile of the upright confidence of a face with that rotation.
_MAX_ROTATED_CONFIDENCE = {2: 0.9, 1: 0.86, 3: 0.86}
_MIN_CONFIDENCE_TO_ROTATE = 0.82  # An upright face, even in profile, seldom scores lower.
_MIN_CONFIDENCE_GAIN = 0.02


def _score_rotations(
    detector: FaceDetector, image: Pixels, face: DetectedFace | None
) -> dict[int, float]:
    """Return the confidence, by quarter turns, of each rotation that `face` does not rule out."""
    upright_confidence = face.confidence if face else 0
    detectors = {
        turns: detector.with_rotation(turns)
        for turns, max_confidence in _MAX_ROTATED_CONFIDENCE.items()
        if upright_confidence < max_confidence
    }
    if face and upright_confidence >= HIGH_CONFIDENCE:
        faces = {turns: rotated.redetect(image, face) for turns, rotated in detectors.items()}
    else:
        downscaled = downscale_image(image)
        faces = {turns: rotated.detect_coarse(downscaled) for turns, rotated in detectors.items()}
    return {turns: detection.confidence for turns, detection in faces.items() if detection}


def wrap_with_rotation_search(detect: DetectFunction) -> DetectFunction:
    """Return a function that runs `detect` at the rotation with the highest confidence."""

    def detect_at_best_rotation(detector: FaceDetector, image: Pixels) -> list[DetectedFace]:
        faces = detect(detector, image)
        first_face = faces[0] if faces else None
        upright_confidence = first_face.confidence if first_face else 0
        confidences = _score_rotations(detector, image, first_face)
        best_turns = max(confidences, key=confidences.__getitem__, default=None)
        threshold = max(upright_confidence + _MIN_CONFIDENCE_GAIN, _MIN_CONFIDENCE_TO_ROTATE)
        if best_turns is None or confidences[best_turns] < threshold:
            return faces
        rotated_faces = detect(detector.with_rotation(best_turns), image)
        if rotated_faces and rotated_faces[0].confidence > upright_confidence:
            return rotated_faces
        return faces

    return detect_at_best_rotation
