"""Multi-frame image fusion. Tilt is zero-mean, so a track's mean geometry is undistorted."""

from collections.abc import Sequence

import cv2
import numpy as np

from standoff_models.arrays import Floats, Pixels, l2_normalize, to_pixels
from standoff_models.encoding import tilt

MIN_FUSION_CHIPS = 3  # Two frames estimate the mean geometry too poorly to justify an encoding.
_FLOW_SIZE = 56  # Tilt is smooth, so half the chip size resolves it, at a quarter of the cost.
_FLOW_SIGMA = 1.5  # pixels at `_FLOW_SIZE`
_REGISTRATION_ITERATIONS = 2  # The second registers to a sharper mean.
_FACE_REGION = np.s_[18:52, 12:44]
# Unwarped frames of a stationary head have a higher correlation, even after heavy tilt.
_MIN_POSE_CORRELATION = 0.7


def _to_flow_input(chip: Pixels) -> Pixels:
    gray = cv2.cvtColor(chip, cv2.COLOR_BGR2GRAY)
    return cv2.resize(gray, (_FLOW_SIZE, _FLOW_SIZE), interpolation=cv2.INTER_AREA)


def _select_dominant_pose(images: Pixels) -> list[int]:
    """Return the indices of the `images` that correlate with their medoid."""
    faces = np.array(
        [cv2.GaussianBlur(image, (0, 0), 1.5)[_FACE_REGION].ravel() for image in images]
    )
    normalized = l2_normalize(faces - faces.mean(axis=1, keepdims=True))
    correlations = normalized @ normalized.T
    medoid = correlations.sum(axis=1).argmax()
    return [int(index) for index in np.flatnonzero(correlations[medoid] > _MIN_POSE_CORRELATION)]


def _estimate_flows(images: Pixels) -> Floats:
    """Return the optical flow from the mean geometry of `images` to each image."""
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    estimator.setFinestScale(0)
    estimator.setVariationalRefinementIterations(0)  # Smoothing is as accurate, and cheaper.
    flows = np.zeros((*images.shape, 2), np.float32)
    for _ in range(_REGISTRATION_ITERATIONS):
        mean = to_pixels(np.mean([*map(tilt.warp_image, images, flows, strict=True)], axis=0))
        raw_flows = (estimator.calc(mean, image, None) for image in images)  # type: ignore[call-overload]
        flows = np.array([cv2.GaussianBlur(flow, (0, 0), _FLOW_SIGMA) for flow in raw_flows])
        flows -= flows.mean(axis=0)
    return flows


def unwarp_jointly(chips: Sequence[Pixels], fields: Sequence[Floats]) -> list[Pixels]:
    """Unwarp one face's `chips` by their `fields`, preserving the component common to all.

    The predictor mistakes an unusual facial feature for tilt in every frame. True tilt averages
    out, so the mean field is attributed to the face's shape.
    """
    distortions = np.array([tilt.remove_similarity(field) for field in fields])
    mean_distortion = distortions.mean(axis=0)
    # Nearly identical frames share the same turbulence, which has not averaged out.
    variation = float((distortions - mean_distortion).std() / (mean_distortion.std() + 1e-6))
    shape_bias = mean_distortion * min(1 - 1 / len(fields), variation)
    return [
        tilt.unwarp_chip(chip, field - shape_bias)
        for chip, field in zip(chips, fields, strict=True)
    ]


def compute_registered_mean(chips: Sequence[Pixels]) -> Pixels | None:
    """Register one face's unwarped `chips` to their mean geometry, and return their mean.

    Chips in another pose are excluded. Return None if fewer than `MIN_FUSION_CHIPS` remain.
    """
    if len(chips) < MIN_FUSION_CHIPS:
        return None
    images = np.array([_to_flow_input(chip) for chip in chips])
    indices = _select_dominant_pose(images)
    if len(indices) < MIN_FUSION_CHIPS:
        return None
    pixel_sum = np.zeros(chips[0].shape, np.float32)
    for index, flow in zip(indices, _estimate_flows(images[indices]), strict=True):
        field = tilt.resize_field(flow * (len(pixel_sum) / _FLOW_SIZE), pixel_sum.shape)
        pixel_sum += tilt.warp_image(chips[index], field, cv2.INTER_CUBIC)
    return to_pixels(pixel_sum / len(indices))
