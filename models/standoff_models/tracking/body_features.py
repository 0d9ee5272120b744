"""The cheap measurements that body tracking uses: overlap, optical flow and clothing colors."""

from collections.abc import Sequence

import cv2
import numpy as np

from standoff_models.arrays import Floats, Pixels

# The torso and hips, as fractions of a body's box. The rest of the box is largely background.
_TORSO_COLUMNS, _TORSO_ROWS = np.linspace(0.3, 0.7, 4), np.linspace(0.15, 0.6, 6)
_TORSO_GRID = np.stack(np.meshgrid(_TORSO_COLUMNS, _TORSO_ROWS), axis=-1).reshape(-1, 2)
_FLOW_WINDOW, _MIN_FLOW_POINTS = (11, 11), 6
_MAX_ROUND_TRIP_PIXELS = 1.5  # of a point that is tracked forward, and then backward
_SAMPLE_SIZE = (16, 48)  # the width and height to which a body is resized for its histogram
_STRIPE_ROWS = ((0, 8), (8, 17), (17, 26), (26, 44))  # head, chest, waist and legs
_LAB_BINS, _LAB_RANGES = [8, 8, 8], [0, 256, 92, 164, 92, 164]
_BIN_KERNEL = np.array([0.15, 0.7, 0.15], np.float32)  # so that nearby colors share bins
_MAX_CROP_HEIGHT = 384


def compute_iou(first: Floats, second: Floats) -> float:
    """Return the intersection over union of two boxes."""
    (x1, y1, width1, height1), (x2, y2, width2, height2) = first.tolist(), second.tolist()
    width = min(x1 + width1, x2 + width2) - max(x1, x2)
    height = min(y1 + height1, y2 + height2) - max(y1, y2)
    intersection = max(width, 0) * max(height, 0)
    return float(intersection / (width1 * height1 + width2 * height2 - intersection))


def estimate_shifts(
    previous_gray: Pixels, gray: Pixels, boxes: Sequence[Floats]
) -> list[Floats | None]:
    """Return the median optical flow of the torso in each box, or None where it is lost."""
    if not boxes:
        return []
    points = np.concatenate([box[:2] + _TORSO_GRID * box[2:] for box in boxes], dtype=np.float32)
    moved, is_found, _ = cv2.calcOpticalFlowPyrLK(
        previous_gray, gray, points, points.copy(), winSize=_FLOW_WINDOW
    )
    returned, is_returned, _ = cv2.calcOpticalFlowPyrLK(
        gray, previous_gray, moved, moved.copy(), winSize=_FLOW_WINDOW
    )
    is_reliable = np.logical_and(is_found, is_returned).ravel() & (
        np.linalg.norm(returned - points, axis=1) <= _MAX_ROUND_TRIP_PIXELS
    )
    flows, masks = np.split(moved - points, len(boxes)), np.split(is_reliable, len(boxes))
    return [
        np.median(flow[mask], axis=0) if mask.sum() >= _MIN_FLOW_POINTS else None
        for flow, mask in zip(flows, masks, strict=True)
    ]


def crop_body(image: Pixels, box: Floats) -> Pixels:
    """Return a copy of the pixels in a detected `box`, at most `_MAX_CROP_HEIGHT` high."""
    left, top = np.maximum(box[:2], 0).astype(int)
    right, bottom = np.ceil(box[:2] + box[2:]).astype(int)
    crop = image[top:bottom, left:right]
    scale = min(_MAX_CROP_HEIGHT / len(crop), 1)
    size = [max(1, round(side * scale)) for side in crop.shape[1::-1]]
    return cv2.resize(crop, size, interpolation=cv2.INTER_AREA)


def compute_color_histogram(image: Pixels, box: Floats) -> Floats:
    """Return a normalized Lab histogram for each horizontal stripe of the middle of `box`."""
    middle = np.array([box[0] + box[2] / 4, box[1], box[2] / 2, box[3]], np.float32)
    sample = cv2.resize(crop_body(image, middle), _SAMPLE_SIZE, interpolation=cv2.INTER_AREA)
    lab = cv2.cvtColor(sample, cv2.COLOR_BGR2Lab)
    lab[..., 1:] = lab[..., 1:].clip(_LAB_RANGES[2], _LAB_RANGES[3] - 1)
    stripes = [lab[top:bottom] for top, bottom in _STRIPE_ROWS]
    histograms = np.array(
        [cv2.calcHist([stripe], [0, 1, 2], None, _LAB_BINS, _LAB_RANGES) for stripe in stripes]
    )
    from scipy.ndimage import convolve1d  # Slow to import.

    for axis in (1, 2, 3):
        histograms = convolve1d(histograms, _BIN_KERNEL, axis)
    rows = histograms.reshape(len(stripes), -1)
    normalized: Floats = rows / rows.sum(axis=1, keepdims=True)
    return normalized


def compute_color_distance(first: Floats, second: Floats) -> float:
    """Return the mean Hellinger distance between two bodies' stripes, in [0, 1]."""
    return float(np.sqrt(np.maximum(1 - np.sqrt(first * second).sum(axis=1), 0)).mean())
