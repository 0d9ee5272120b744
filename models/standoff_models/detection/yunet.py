"""YuNet inference at one scale and rotation, and decoding of its outputs."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import cv2
import numpy as np

from standoff_models.arrays import Floats, Pixels
from standoff_models.detection.exposure import create_exposures

DetectorNetwork = Callable[[Pixels], list[Floats]]
_Proposals = tuple[Floats, Floats, Floats]  # boxes, landmarks and confidences
_STRIDES = (8, 16, 32)
_NMS_IOU_THRESHOLD = 0.3
_MAX_UNTILED_SIDE = 1920  # pixels; a larger image is tiled, which bounds the network's memory
# The tiles' overlap contains any face that is too small to detect at half the scale.
_TILE_SIZE, _TILE_STRIDE = 1120, 1024


@dataclass(frozen=True)
class DetectedFace:
    box: Floats  # x, y, width, height
    landmarks: Floats  # (5, 2), in the order of CHIP_LANDMARKS
    confidence: float

    @property
    def width(self) -> float:
        """The shorter side of the box, which is the face's width at any quarter turn."""
        return float(min(self.box[2], self.box[3]))

    def translate(self, x: float, y: float) -> DetectedFace:
        """Return a copy shifted by (`x`, `y`) pixels."""
        shift = np.array([x, y, 0, 0], np.float32)
        return replace(self, box=self.box + shift, landmarks=self.landmarks + shift[:2])


@lru_cache(maxsize=64)
def _build_anchors(height: int, width: int) -> Floats:
    """Return the x, y and stride of each output row."""
    levels = []
    for stride in _STRIDES:
        y, x = np.mgrid[0:height:stride, 0:width:stride]
        levels.append(np.stack([x.ravel(), y.ravel(), np.full(x.size, stride)], axis=1))
    return np.concatenate(levels).astype(np.float32)


def _compute_proposals(network: DetectorNetwork, image: Pixels, threshold: float) -> _Proposals:
    """Run `network` and decode the proposals at or above `threshold`, before suppression."""
    height, width = image.shape[:2]
    padded = cv2.copyMakeBorder(image, 0, -height % 32, 0, -width % 32, cv2.BORDER_CONSTANT)
    outputs = network(padded[None])
    class_scores, objectness, boxes, landmarks = (
        np.concatenate(outputs[index : index + 3], axis=1)[0] for index in (0, 3, 6, 9)
    )
    squared_confidences = (class_scores * objectness).ravel()
    rows = np.flatnonzero(squared_confidences >= threshold**2)
    anchors = _build_anchors(*padded.shape[:2])[rows]
    origins, strides, boxes = anchors[:, :2], anchors[:, 2:], boxes[rows]
    sizes = np.exp(boxes[:, 2:]) * strides
    boxes = np.concatenate([origins + boxes[:, :2] * strides - sizes / 2, sizes], axis=1)
    landmarks = origins[:, None] + landmarks[rows].reshape(-1, 5, 2) * strides[:, None]
    return boxes, landmarks, np.sqrt(squared_confidences[rows])


def _iterate_tiles(image: Pixels) -> Iterator[tuple[Pixels, int, int]]:
    """Yield the network's inputs for `image`, each with its left and top offset."""
    for exposure, x, y in create_exposures(image):
        if max(exposure.shape[:2]) <= _MAX_UNTILED_SIDE:
            yield exposure, x, y
            continue
        offsets = (
            range(0, max(1, side - _TILE_SIZE + _TILE_STRIDE), _TILE_STRIDE)
            for side in exposure.shape[:2]
        )
        for top, left in itertools.product(*offsets):
            yield exposure[top : top + _TILE_SIZE, left : left + _TILE_SIZE], x + left, y + top


def _compute_tiled_proposals(
    network: DetectorNetwork, image: Pixels, threshold: float
) -> _Proposals:
    tile_proposals = []
    for tile, left, top in _iterate_tiles(image):
        boxes, landmarks, confidences = _compute_proposals(network, tile, threshold)
        if left or top:
            shift = np.array([left, top, 0, 0], np.float32)
            boxes, landmarks = boxes + shift, landmarks + shift[:2]
        tile_proposals.append((boxes, landmarks, confidences))
    if len(tile_proposals) == 1:
        return tile_proposals[0]
    boxes, landmarks, confidences = map(np.concatenate, zip(*tile_proposals, strict=True))
    return boxes, landmarks, confidences


def _undo_rotation(face: DetectedFace, quarter_turns: int, shape: tuple[int, ...]) -> DetectedFace:
    """Map `face` from the rotated image, of `shape`, to the coordinates of the unrotated one."""
    box, landmarks = face.box, face.landmarks
    height, width = shape[:2]
    for _ in range(quarter_turns):
        box = np.array([height - box[1] - box[3], box[0], box[3], box[2]], np.float32)
        landmarks = np.stack([height - 1 - landmarks[:, 1], landmarks[:, 0]], axis=1)
        height, width = width, height
    return DetectedFace(box, landmarks, face.confidence)


def detect_faces(
    network: DetectorNetwork, image: Pixels, scale: float, threshold: float, quarter_turns: int = 0
) -> list[DetectedFace]:
    """Return the faces in `image`, in its coordinates and by descending confidence.

    The network's input is `image` resized by `scale` and rotated counterclockwise `quarter_turns`.
    """
    height, width = image.shape[:2]
    size = max(1, round(width * scale)), max(1, round(height * scale))
    if size != (width, height):
        interpolation = cv2.INTER_AREA if scale < 0.6 else cv2.INTER_LINEAR
        image = cv2.resize(image, size, interpolation=interpolation)
    if quarter_turns:
        image = np.ascontiguousarray(np.rot90(image, quarter_turns))
    boxes, landmarks, confidences = _compute_tiled_proposals(network, image, threshold)
    inverse_scale = np.array([width / size[0], height / size[1]], np.float32)
    faces = []
    for index in cv2.dnn.NMSBoxes(boxes.tolist(), confidences.tolist(), 0, _NMS_IOU_THRESHOLD):
        face = DetectedFace(boxes[index], landmarks[index], float(confidences[index]))
        face = _undo_rotation(face, quarter_turns, image.shape)
        box = (face.box.reshape(2, 2) * inverse_scale).ravel()
        points = (face.landmarks + 0.5) * inverse_scale - 0.5
        faces.append(DetectedFace(box, points, face.confidence))
    return faces
