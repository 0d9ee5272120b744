"""Frame differencing, which restricts face detection to the changed regions of a scene."""

from collections.abc import Sequence

import cv2
import numpy as np

from standoff_models.arrays import Floats, Pixels
from standoff_models.tracking.geometry import Window

# The threshold on a cell's mean, in gray levels, interpolated by frame brightness. Sensor noise and
# flicker stay below the higher one; in a dark frame, so would a face.
_BRIGHTNESS_RANGE, _CHANGE_THRESHOLDS = (20, 70), (4, 12)
_EXPOSURE_GAINS = (0.8, 1.25)  # Within these, a change of the whole frame's exposure is not motion.
# The dilation of a change, so that a window contains all of a face that has only partly moved.
_MARGIN_CELLS = 4
_MAX_WINDOWS = 6  # Above this count, one pass over the whole frame is cheaper.


class ChangeDetector:
    """Compares each cell with its value when last searched, so that slow changes accumulate."""

    def __init__(self, cell_size: int) -> None:
        self._cell_size = cell_size
        self._reference: Pixels | None = None

    def reset_reference(self) -> None:
        """Discard the reference, so that the next frame is searched in full."""
        self._reference = None

    def find_changed_windows(
        self, gray: Pixels, face_boxes: Sequence[Floats], *, update_all: bool
    ) -> list[Window]:
        """Return the pixel windows of `gray` to search, and update the reference in them.

        Each of `face_boxes` lies entirely inside one window, or outside all. With `update_all`, the
        reference is also updated outside the windows.
        """
        height, width = gray.shape
        cell_size = self._cell_size
        row_count, column_count = max(height // cell_size, 1), max(width // cell_size, 1)
        cropped = gray[: row_count * cell_size, : column_count * cell_size]
        cells = cv2.resize(cropped, (column_count, row_count), interpolation=cv2.INTER_AREA)
        if self._reference is None or self._reference.shape != cells.shape:
            self._reference = cells
            return [(0, 0, width, height)]
        threshold = np.interp(cells.mean(), _BRIGHTNESS_RANGE, _CHANGE_THRESHOLDS)
        gain = np.median((cells[::4, ::4] + 1.0) / (self._reference[::4, ::4] + 1.0))
        expected = cv2.convertScaleAbs(self._reference, alpha=np.clip(gain, *_EXPOSURE_GAINS))
        # A cell that equals its reference is unchanged, even if a large subject shifts the gain.
        difference = cv2.min(cv2.absdiff(cells, expected), cv2.absdiff(cells, self._reference))
        change_mask = (difference >= threshold).astype(np.uint8)
        if update_all:
            self._reference = cells
        if not change_mask.any():
            return []
        rectangles = self._merge_changes(change_mask, face_boxes)
        if len(rectangles) > _MAX_WINDOWS:
            rectangles = [(0, 0, column_count, row_count)]
        windows = []
        for x, y, w, h in rectangles:
            self._reference[y : y + h, x : x + w] = cells[y : y + h, x : x + w]
            right = width if x + w == column_count else (x + w) * cell_size
            bottom = height if y + h == row_count else (y + h) * cell_size
            left, top = x * cell_size, y * cell_size
            windows.append((left, top, right - left, bottom - top))
        return windows

    def _merge_changes(self, change_mask: Pixels, face_boxes: Sequence[Floats]) -> list[Window]:
        """Return disjoint rectangles of cells that cover `change_mask` and split no face."""
        mask = cv2.dilate(change_mask, np.ones((2 * _MARGIN_CELLS + 1,) * 2, np.uint8))
        face_regions = [mask[self._to_cell_slices(box)] for box in face_boxes]
        while True:
            area = cv2.countNonZero(mask)
            for region in face_regions:
                if region.any():
                    region[:] = 1
            contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
            rectangles = [(x, y, w, h) for x, y, w, h in map(cv2.boundingRect, contours)]
            for x, y, w, h in rectangles:
                mask[y : y + h, x : x + w] = 1
            if cv2.countNonZero(mask) == area:
                return rectangles

    def _to_cell_slices(self, box: Floats) -> tuple[slice, slice]:
        """Return the cells that cover `box` with a margin of half its size."""
        left, top = np.maximum((box[:2] - box[2:] / 2) // self._cell_size, 0).astype(int)
        right, bottom = np.ceil((box[:2] + 1.5 * box[2:]) / self._cell_size).astype(int)
        return np.s_[top:bottom, left:right]
