"""Training pairs: a degraded chip, its sharp counterpart, and the tilt field."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from standoff_models.arrays import Floats, Pixels
from standoff_models.detection.alignment import (
    CHIP_SIZE,
    align_chip,
    estimate_chip_transform,
    transform_points,
)
from standoff_models.detection.exposure import apply_gain, compute_face_gain
from standoff_models.detection.yunet import detect_faces
from standoff_models.encoding import tilt
from standoff_models.runtime.sessions import CallableNetwork
from standoff_models.simulation.canvas import CANVAS_LANDMARKS, CANVAS_SIZE, Portrait
from standoff_models.training.data.degradation import SimulatedCapture, degrade_canvas
from standoff_models.training.data.face_synthesis import FaceMixer, synthesize_face, turn_head
from standoff_models.training.data.surveillance import simulate_surveillance_capture

FIELD_SIZE = 28
_HEAD_TURN_PROBABILITY = 0.3
_FIELD_POINTS = (tilt.get_pixel_grid(FIELD_SIZE, FIELD_SIZE) + 0.5) * (CHIP_SIZE / FIELD_SIZE) - 0.5


@dataclass(frozen=True)
class DegradedPair:
    degraded: Pixels
    sharp: Pixels  # same tilt and alignment, without blur or noise
    field: Floats  # FIELD_SIZE square, in chip pixels


def detect_central_landmarks(
    detector: CallableNetwork, image: Pixels, scale: float
) -> Floats | None:
    """Detect the landmarks of the central face. Return None if none is near the reference."""
    expected = CANVAS_LANDMARKS * (len(image) / CANVAS_SIZE)
    for face in detect_faces(detector, image, scale, 0.3):
        if np.abs(face.landmarks - expected).mean() < 0.07 * len(image):
            return face.landmarks
    return None


def synthesize_portrait(
    rng: np.random.Generator, sources: Sequence[Portrait], detector: CallableNetwork
) -> Portrait:
    """Synthesize a face from `sources`, and detect its landmarks."""
    canvas = synthesize_face(rng, sources)
    landmarks = detect_central_landmarks(detector, canvas, 1)
    return Portrait(canvas, CANVAS_LANDMARKS if landmarks is None else landmarks)


def align_pristine_chip(portrait: Portrait) -> Pixels:
    """Return the aligned chip of `portrait`, with no degradation."""
    return align_chip(portrait.canvas, portrait.landmarks)


def _align_capture(
    rng: np.random.Generator,
    portrait: Portrait,
    capture: SimulatedCapture,
    detector: CallableNetwork,
) -> DegradedPair:
    """Align `capture` as serving does. The field includes landmark error as well as tilt."""
    scene, image, field = capture
    scale = len(image) / CANVAS_SIZE
    # In serving, the detector input has a face 40 to 62 px wide.
    detection_scale = np.clip(len(image), 82, 128) / len(image)
    landmarks = detect_central_landmarks(detector, image, detection_scale)
    if landmarks is None:
        landmarks = (portrait.landmarks + rng.normal(0, 3, (5, 2))) * scale
    image_points = transform_points(
        _FIELD_POINTS, cv2.invertAffineTransform(estimate_chip_transform(landmarks))
    )
    shifts = cv2.remap(field, image_points, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    canvas_points = (image_points + shifts + 0.5) / scale - 0.5
    chip = align_chip(image, landmarks)
    return DegradedPair(
        apply_gain(chip, compute_face_gain(chip)),
        cv2.remap(scene, tilt.resize_field(canvas_points, chip.shape), None, cv2.INTER_LINEAR),
        transform_points(canvas_points, estimate_chip_transform(portrait.landmarks))
        - _FIELD_POINTS,
    )


def make_degraded_pair(
    rng: np.random.Generator, portrait: Portrait, detector: CallableNetwork
) -> DegradedPair:
    """Degrade `portrait`, and return the aligned training pair."""
    return _align_capture(rng, portrait, degrade_canvas(rng, portrait.canvas), detector)


def make_surveillance_pair(
    rng: np.random.Generator, portrait: Portrait, faces: FaceMixer, detector: CallableNetwork
) -> DegradedPair:
    """Return a simulated surveillance camera's pair for `portrait`, with occluders from `faces`."""
    if rng.random() < _HEAD_TURN_PROBABILITY:
        portrait = turn_head(rng, portrait)
    capture = simulate_surveillance_capture(rng, portrait.canvas, faces.sample_canvas(rng))
    return _align_capture(rng, portrait, capture, detector)
