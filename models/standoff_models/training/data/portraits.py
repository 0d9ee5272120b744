"""Loading of pristine photos from directories, as aligned portraits."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from standoff_models.arrays import Floats, Pixels
from standoff_models.detection.alignment import estimate_similarity, warp_square
from standoff_models.detection.face_detector import HIGH_CONFIDENCE, FaceDetector
from standoff_models.detection.yunet import detect_faces
from standoff_models.encoding import encoders
from standoff_models.errors import InputError
from standoff_models.evaluation.trials import map_parallel
from standoff_models.imaging.directories import list_photos
from standoff_models.imaging.images import read_image
from standoff_models.packs.roles import Role
from standoff_models.runtime.loading import NetworkCache
from standoff_models.runtime.sessions import CallableNetwork, Runtime
from standoff_models.simulation.canvas import CANVAS_LANDMARKS, CANVAS_SIZE, Portrait
from standoff_models.training.data.pairs import align_pristine_chip, detect_central_landmarks
from standoff_models.training.job import TrainingJob

_DETECTION_SIZE = 160  # pixels, of the photo's longer side
_MIN_QUALITY = 0.68
_LANDMARK_SCALES = 1.0, 0.83


def read_photo(path: Path) -> Pixels:
    """Decode the image at `path`, including `path` in any InputError."""
    try:
        return read_image(path.read_bytes())
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def read_portrait(path: Path, detector: CallableNetwork) -> Portrait | None:
    """Read and align the primary face in `path`. Return None if no face is detected."""
    image = read_photo(path)
    faces = FaceDetector(detector).detect_for_enrollment(image)
    return Portrait.from_image(image, faces[0].landmarks) if faces else None


def read_portraits(directories: Sequence[Path], detector: CallableNetwork) -> list[Portrait]:
    """Read all faces in `directories`, oversampling small directories to about equal weight."""
    groups = []
    for directory in directories:
        groups.append(
            [face for path in list_photos(directory) if (face := read_portrait(path, detector))]
        )
        if not groups[-1]:
            raise InputError(f"no face was found in {directory}")
    max_group_size = max(map(len, groups))
    return [portrait for group in groups for portrait in group * round(max_group_size / len(group))]


def _align_with_blurred_border(image: Pixels, landmarks: Floats) -> Pixels:
    """Align `image` to a canvas, blurring the area outside the image.

    Otherwise the streaks from border replication would reveal the edge of a tight crop.
    """
    canvas = Portrait.from_image(image, landmarks).canvas
    ones = np.ones(image.shape[:2], np.float32)
    valid_mask = warp_square(ones, estimate_similarity(landmarks, CANVAS_LANDMARKS), CANVAS_SIZE)
    alpha = cv2.blur(valid_mask, (9, 9))
    return cv2.blendLinear(canvas, cv2.blur(canvas, (21, 21)), alpha, 1 - alpha)


def _average_landmarks(detector: CallableNetwork, canvas: Pixels) -> Portrait | None:
    """Average landmarks over scales and flips. Return None unless most detections succeed.

    A single detection has 1-2 px of error, which would add noise to the tilt predictor's targets.
    """
    estimates, flipped = [], cv2.flip(canvas, 1)
    for scale in _LANDMARK_SCALES:
        if (landmarks := detect_central_landmarks(detector, canvas, scale)) is not None:
            estimates.append(landmarks)
        if (landmarks := detect_central_landmarks(detector, flipped, scale)) is not None:
            estimates.append(Portrait(flipped, landmarks).flip_horizontal().landmarks)
    return (
        Portrait(canvas, np.mean(estimates, axis=0))
        if len(estimates) > len(_LANDMARK_SCALES)
        else None
    )


def read_sharp_portraits(job: TrainingJob, directories: Sequence[Path]) -> list[Portrait]:
    """Read the portraits in `directories` whose predicted quality is at least `_MIN_QUALITY`.

    The template of a low-quality photo is a poor distillation target.
    """
    networks = NetworkCache(job.registry, Runtime.from_device("cpu"))

    def read_if_sharp(path: Path) -> Portrait | None:
        image = read_photo(path)
        faces = detect_faces(
            networks[Role.FACE_DETECTOR], image, _DETECTION_SIZE / max(image.shape), HIGH_CONFIDENCE
        )
        if not faces:
            return None
        canvas = _align_with_blurred_border(
            image, max(faces, key=lambda face: face.box[2]).landmarks
        )
        if (portrait := _average_landmarks(networks[Role.FACE_DETECTOR], canvas)) is None:
            return None
        ((quality, _),) = encoders.predict_quality(networks, [align_pristine_chip(portrait)])
        return portrait if quality >= _MIN_QUALITY else None

    paths = [path for directory in directories for path in list_photos(directory)]
    portraits = [*filter(None, map_parallel(read_if_sharp, paths, "Reading"))]
    if len(portraits) < 2:
        raise InputError(
            f"training requires at least 2 sharp portrait photos, got {len(portraits)}"
        )
    return portraits
