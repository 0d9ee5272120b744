"""Detection of whole people with a DETR-style network: a fixed set of queries, and no NMS."""

from dataclasses import dataclass

import cv2
import numpy as np

from standoff_models.arrays import Floats, Pixels
from standoff_models.errors import ModelError
from standoff_models.packs.roles import Role
from standoff_models.runtime.loading import NetworkCache

DEFAULT_PERSON_CONFIDENCE = 0.9


@dataclass(frozen=True)
class DetectedBody:
    box: Floats  # x, y, width and height in pixels of the image, clipped to it
    confidence: float


def letterbox_image(
    image: Pixels, height: int, width: int, fill: tuple[float, ...]
) -> tuple[Pixels, float]:
    """Scale `image` to fit the top left of a `fill` canvas. Return the canvas and the scale."""
    scale = min(height / image.shape[0], width / image.shape[1])
    scaled_height, scaled_width = (max(1, round(side * scale)) for side in image.shape[:2])
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    canvas = np.full((height, width, 3), fill, np.uint8)
    canvas[:scaled_height, :scaled_width] = cv2.resize(
        image, (scaled_width, scaled_height), interpolation=interpolation
    )
    return canvas, scale


def _compute_person_confidences(logits: Floats, person_class: int, activation: str) -> Floats:
    """Return each query's probability of `person_class`, from (queries, classes) `logits`."""
    if not person_class < logits.shape[1]:
        raise ModelError(
            f"the body_detector's person_class must be < {logits.shape[1]}, got {person_class}"
        )
    if activation == "sigmoid":
        confidences: Floats = 0.5 + 0.5 * np.tanh(logits[:, person_class] / 2)
    else:
        exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
        confidences = exponentials[:, person_class] / exponentials.sum(axis=1)
    return confidences


def detect_bodies(
    networks: NetworkCache, image: Pixels, min_confidence: float = DEFAULT_PERSON_CONFIDENCE
) -> list[DetectedBody]:
    """Return the people in the BGR `image`, most confident first.

    The image is letterboxed to the manifest's input size, so every call costs the same.
    """
    model = networks.registry.entries[Role.BODY_DETECTOR].model
    size = model.preprocessing
    fill = size.mean[::-1] if size.channels == "rgb" else size.mean
    canvas, scale = letterbox_image(image, size.height, size.width, fill)
    logits, boxes = (output[0] for output in networks[Role.BODY_DETECTOR](canvas[None])[:2])
    confidences = _compute_person_confidences(logits, model.person_class, model.class_activation)
    centers, sizes = np.split(boxes * np.tile([size.width, size.height], 2) / scale, 2, axis=1)
    top_left, bottom_right = (
        np.clip(centers + sign * sizes / 2, 0, image.shape[1::-1]) for sign in (-1, 1)
    )
    pixel_boxes = np.hstack([top_left, bottom_right - top_left]).astype(np.float32)
    return [
        DetectedBody(pixel_boxes[index], float(confidences[index]))
        for index in np.argsort(-confidences)
        if confidences[index] >= min_confidence and pixel_boxes[index, 2:].min() >= 1
    ]
