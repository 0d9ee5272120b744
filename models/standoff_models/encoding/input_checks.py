"""Checks of a face itself: whether it is in the stated spectrum, and whether it is distorted.

The thresholds are in logits. docs/enrollment.md has their error rates.
"""

from collections.abc import Sequence
from functools import cached_property

import cv2
import numpy as np

from standoff_models.arrays import Floats, Pixels, l2_normalize
from standoff_models.detection.exposure import get_face_center
from standoff_models.detection.face_detector import FaceDetector
from standoff_models.encoding import encoders, quality
from standoff_models.imaging.palettes import has_natural_colors
from standoff_models.modalities import Modality
from standoff_models.packs.roles import Role
from standoff_models.runtime.loading import NetworkCache

_THERMAL_MODALITIES = (Modality.THERMAL, Modality.THERMAL_TO_THERMAL)
# Below these, the spectrum classifier alone shows a face sent as visible, or as thermal, to be
# visible. Few faces need the second test.
_CLEAR_FACE_LOGIT, _CLEAR_VISIBLE_LOGIT = -3.5, -6.5
# The evidence that shows a face sent as visible to be thermal, by the detector's confidence. A
# probe needs more: a blurred face looks alike in both spectra, and only a photo does lasting harm.
_FACE_CONFIDENCES = (0.8, 0.84, 0.88, 0.92)
_PHOTO_THRESHOLDS, _PROBE_THRESHOLDS = (-3.2, -3.2, -0.35, 2.5), (1.5, 2.5, 4.0, 4.0)
# The visible-light detector is seldom so sure of a thermal face. The second confidence suffices
# below the logit.
_VISIBLE_CONFIDENCE, _LOWER_VISIBLE_CONFIDENCE, _LIKELY_VISIBLE_LOGIT = 0.92, 0.91, -4.0
_DETECTION_SIZE = 96
# The eye distance over the eye-to-mouth distance, by yaw in degrees. About 2 undistorted faces in
# 1,000 are outside these limits.
_ASPECT_YAWS, _MIN_ASPECTS, _MAX_ASPECT = (4, 8, 16), (0.79, 0.73, 0.7), 1.3


def has_skin_colors(chip: Pixels) -> bool:
    """Return whether the face in `chip` is neither gray nor in a thermal camera's false colors."""
    return has_natural_colors(get_face_center(chip))


def has_wrong_aspect(landmarks: Floats) -> bool:
    """Return whether a frontal face is too narrow or too wide, as in anamorphic video."""
    if (yaw := abs(quality.estimate_pose(landmarks)[0])) > _ASPECT_YAWS[-1]:
        return False
    eye_distance = np.linalg.norm(landmarks[1] - landmarks[0])
    mouth_distance = np.linalg.norm(landmarks[3:].mean(axis=0) - landmarks[:2].mean(axis=0))
    min_aspect = np.interp(yaw, _ASPECT_YAWS, _MIN_ASPECTS)
    return not min_aspect * mouth_distance <= eye_distance <= _MAX_ASPECT * mouth_distance


def append_norms(embeddings: Floats) -> Floats:
    """Return the distortion head's input. A caricature, as from a fisheye, has a large norm."""
    return np.hstack([embeddings, np.linalg.norm(embeddings, axis=1, keepdims=True)])


class InputChecker:
    """Runs the checks that the registry has models for."""

    def __init__(self, networks: NetworkCache) -> None:
        self._networks = networks

    @cached_property
    def _heads(self) -> dict[str, Floats] | None:
        """The weights of the classifiers of the face encoder's embeddings, if it has any."""
        registry = self._networks.registry
        if (entry := registry.entries.get(Role.FACE_EMBEDDING_CHECKS)) is None:
            return None
        with np.load(registry.resolve_weights(entry)) as archive:
            return dict(archive)

    def is_distorted(self, embeddings: Floats) -> bool:
        """Return whether the face encoder's `embeddings` of one visible face show a distortion.

        A distortion adds an offset to every template, so strangers who share it score highly.
        """
        if (heads := self._heads) is None:
            return False
        hidden = np.maximum(append_norms(embeddings) @ heads["hidden"] + heads["hidden_bias"], 0)
        return bool((hidden @ heads["distortion"] + heads["distortion_bias"]).mean() > 0)

    def _is_thermal(self, chip: quality.Chip, logit: float, thresholds: Sequence[float]) -> bool:
        """Test a chip that was sent as visible, adding the evidence of its embedding."""
        if logit <= _CLEAR_FACE_LOGIT or has_skin_colors(chip.pixels):
            return False
        confidence = chip.confidence if chip.confidence < 1 else 0
        threshold = float(np.interp(confidence, _FACE_CONFIDENCES, thresholds))
        if (heads := self._heads) is None:
            return 2 * logit > threshold
        (embedding,) = encoders.compute_embeddings(self._networks, Role.FACE_ENCODER, [chip.pixels])
        embedding_logit = l2_normalize(embedding) @ heads["thermal"] + heads["thermal_bias"]
        return bool(logit + embedding_logit > threshold)

    def _is_visible(self, chip: Pixels, logit: float) -> bool:
        """Test a chip that was sent as thermal, and so may have been inverted."""
        if not _CLEAR_VISIBLE_LOGIT <= logit < 0:
            return logit < _CLEAR_VISIBLE_LOGIT
        detector = FaceDetector(self._networks[Role.FACE_DETECTOR])
        scale = _DETECTION_SIZE / len(chip)
        confidence = (
            _LOWER_VISIBLE_CONFIDENCE if logit < _LIKELY_VISIBLE_LOGIT else _VISIBLE_CONFIDENCE
        )
        return any(
            detector.detect_at_scale(polarity, scale, confidence)
            for polarity in (chip, cv2.bitwise_not(chip))
        )

    def find_wrong_spectra(
        self, modality: Modality, chips: Sequence[quality.Chip], *, is_gallery_photo: bool
    ) -> list[bool]:
        """Return whether each of `chips` is thermal if `modality` is face, or the reverse."""
        is_checked = modality is Modality.FACE or modality in _THERMAL_MODALITIES
        if not (is_checked and Role.FACE_SPECTRUM in self._networks.registry.entries):
            return [False] * len(chips)
        pixels = [chip.pixels for chip in chips]
        logits = encoders.predict_logits(self._networks, Role.FACE_SPECTRUM, pixels)
        if modality is not Modality.FACE:
            return [*map(self._is_visible, pixels, logits, strict=True)]
        thresholds = _PHOTO_THRESHOLDS if is_gallery_photo else _PROBE_THRESHOLDS
        return [self._is_thermal(*pair, thresholds) for pair in zip(chips, logits, strict=True)]
