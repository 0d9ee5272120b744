"""Frame differencing, so that only the changed parts of an empty scene are encoded and sent."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from standoff.cameras.sources import DecodedImage, Window
from standoff.v1 import watch_pb2

# The threshold on a cell's mean, by frame brightness. It stays below the server's own.
_BRIGHTNESS_RANGE, _CHANGE_THRESHOLDS = (20, 70), (3, 10)
# Automatic exposure scales gray levels about this black level. It is not a change of the scene,
# until the server's copy differs by `_MAX_EXPOSURE_RATIO`.
_BLACK_LEVEL, _MAX_EXPOSURE_RATIO = -20.0, 1.12
_REFRESH_SECONDS = 2.0  # A whole frame at this interval carries the subthreshold changes.
_MARGIN_CELLS = 4
_ALIGNMENT = 16  # pixels; a patch then has the same JPEG blocks as the whole frame
_MAX_PATCHES = 16  # the contract's limit
_MAX_CHANGED_FRACTION = 0.5  # Above this, the whole frame is no more expensive.


def _find_runs(mask: NDArray[np.bool_], cell_size: int, limit: int) -> Iterator[tuple[int, int]]:
    """Yield disjoint pixel ranges, padded and aligned, that cover the true cells of `mask`."""
    indices = np.flatnonzero(mask)
    starts = np.maximum(indices - _MARGIN_CELLS, 0) * cell_size // _ALIGNMENT * _ALIGNMENT
    ends = -(-(indices + 1 + _MARGIN_CELLS) * cell_size // _ALIGNMENT) * _ALIGNMENT
    breaks = starts[1:] > ends[:-1]
    if len(indices):
        for start, end in zip(starts[np.r_[True, breaks]], ends[np.r_[breaks, True]], strict=True):
            yield int(start), min(int(end), limit)


class DeltaEncoder:
    """Compares each frame with what the server last received, so that slow changes accumulate."""

    def __init__(self) -> None:
        self._reference: NDArray[np.float32] | None = None
        self._exposures = np.empty((0, 0), np.float32)  # at the time when each cell was sent
        self._size, self._refresh_time = (0, 0), 0.0

    def reset_reference(self) -> None:
        """Discard the reference, so that the next frame is sent whole."""
        self._reference = None

    def set_content(self, request: watch_pb2.WatchRequest, image: DecodedImage) -> None:
        """Set the `frame` or the `delta` of `request`, whose `time` must be set."""
        if not 0 <= request.time - self._refresh_time < _REFRESH_SECONDS:
            self.reset_reference()
        exposure = float(image.luma.mean()) - _BLACK_LEVEL
        windows = self._find_changed_windows(image, exposure)
        if windows is None or self._reference is None:
            self._reference, self._size = image.luma.copy(), image.size
            self._exposures, self._refresh_time = np.full_like(image.luma, exposure), request.time
            request.frame.CopyFrom(image.encode())
            return
        request.delta.SetInParent()
        for window in windows:
            left, top, right, bottom = (-(-edge // image.cell_size) for edge in window)
            cells = np.s_[top:bottom, left:right]
            self._reference[cells], self._exposures[cells] = image.luma[cells], exposure
            request.delta.patches.add(x=window[0], y=window[1], image=image.encode(window))

    def _find_changed_windows(self, image: DecodedImage, exposure: float) -> list[Window] | None:
        """Return the rectangles to send, or None if the whole frame must be sent."""
        reference = self._reference
        if reference is None or image.size != self._size:
            return None
        gains = exposure / self._exposures
        if not 1 / _MAX_EXPOSURE_RATIO < gains.min() <= gains.max() < _MAX_EXPOSURE_RATIO:
            return None
        # Saturated cells do not follow the exposure, so any level between the two is unchanged.
        predicted = (reference - _BLACK_LEVEL) * gains + _BLACK_LEVEL
        expected = np.clip(
            image.luma, np.minimum(reference, predicted), np.maximum(reference, predicted)
        )
        threshold = np.interp(exposure + _BLACK_LEVEL, _BRIGHTNESS_RANGE, _CHANGE_THRESHOLDS)
        mask = np.abs(image.luma - expected) >= np.float32(threshold)
        (width, height), cell_size = image.size, image.cell_size
        windows = [
            (left, top, right, bottom)
            for top, bottom in _find_runs(mask.any(axis=1), cell_size, height)
            for left, right in _find_runs(
                mask[top // cell_size : -(-bottom // cell_size)].any(axis=0), cell_size, width
            )
        ]
        area = sum((right - left) * (bottom - top) for left, top, right, bottom in windows)
        is_small = len(windows) <= _MAX_PATCHES and area <= _MAX_CHANGED_FRACTION * width * height
        return windows if is_small else None
