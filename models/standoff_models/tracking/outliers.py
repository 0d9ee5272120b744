"""Removal of other people's frames from a multi-frame probe."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from standoff_models.arrays import Floats
from standoff_models.encoding.probes import EncodedFrame
from standoff_models.errors import UnusableImageError

# The expected cosine of two good mated frames. It is scaled by the qualities of poorer ones.
_MATED_COSINE = 0.6
# Two clusters are different people if the mean and the maximum cosine between them are below these
# fractions of the cosine within them. The maximum keeps a gradually turning head in one cluster.
_MEAN_COSINE_RATIO, _MAX_COSINE_RATIO = 0.42, 0.65
_MIN_QUALITY = 0.3  # A poorer frame has no identity information, and a negligible weight.
_FRAMES_PER_OUTLIER = 10  # One more outlier is tolerated for each this many frames.


def _find_outlier_cluster(cosines: Floats, qualities: Floats) -> NDArray[np.bool_] | None:
    """Split the frames in two, and return the smaller cluster's mask if it is another person."""
    medoid = cosines.sum(axis=1).argmax()
    mask = cosines[cosines[medoid].argmin()] > cosines[medoid]
    if mask.all() or not mask.any():
        return None
    same_cluster = (mask[:, None] == mask) & ~np.eye(len(mask), dtype=bool)
    within_cosine = _MATED_COSINE * qualities[mask].mean() * qualities[~mask].mean()
    if same_cluster.any():
        # A low-quality cluster has a lower cosine with a good one than the good one has internally.
        quality_ratio = min(qualities[mask].mean(), qualities[~mask].mean()) / qualities.mean()
        within_cosine = max(within_cosine, cosines[same_cluster].mean() * quality_ratio)
    between_cosines = cosines[mask][:, ~mask]
    if (
        between_cosines.mean() >= _MEAN_COSINE_RATIO * within_cosine
        or between_cosines.max() >= _MAX_COSINE_RATIO * within_cosine
    ):
        return None
    smaller_cluster: NDArray[np.bool_] = mask if 2 * mask.sum() <= len(mask) else ~mask
    return smaller_cluster


def remove_outlier_frames(frames: Sequence[EncodedFrame]) -> Sequence[EncodedFrame]:
    """Return the dominant person's `frames`. Raise UnusableImageError on too many outliers."""
    qualities = np.array([frame.quality.overall for frame in frames])
    indices = np.flatnonzero(qualities >= _MIN_QUALITY)
    max_outliers = 0 if len(indices) < 3 else 1 + len(indices) // _FRAMES_PER_OUTLIER
    outlier_indices: list[int] = []
    while len(indices) > 1:
        templates = np.array([frames[index].template for index in indices.tolist()])
        if (mask := _find_outlier_cluster(templates @ templates.T, qualities[indices])) is None:
            break
        outlier_indices, indices = [*outlier_indices, *indices[mask]], indices[~mask]
        if len(outlier_indices) > max_outliers:
            message = "the frames show several people; send each person's frames separately"
            raise UnusableImageError(message, "SEVERAL_PEOPLE")
    return [frame for index, frame in enumerate(frames) if index not in outlier_indices]
