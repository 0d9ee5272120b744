"""The part of a camera's frame that is watched, and its mapping to upright coordinates."""

from dataclasses import dataclass

import numpy as np

from standoff_models.arrays import Floats, Pixels
from standoff_models.errors import InputError

DEFAULT_MIN_FACE, LOWEST_MIN_FACE = 32.0, 12.0
MAX_EXCLUSIONS = 64

Window = tuple[int, int, int, int]  # x, y, width and height


def get_center(box: Floats) -> Floats:
    return box[:2] + box[2:] / 2


def is_center_inside(box: Floats, area: Floats | Window) -> bool:
    x, y = get_center(box).tolist()
    return bool(area[0] <= x < area[0] + area[2] and area[1] <= y < area[1] + area[3])


def _validate_box(box: Floats, name: str) -> None:
    if not (np.isfinite(box).all() and box[2:].min() >= 1):
        raise InputError(
            f"{name} must be finite, with a width and height of at least one pixel, "
            f"got {box.tolist()}"
        )


@dataclass(frozen=True)
class ViewSettings:
    """What to detect in a camera's frames, and where."""

    region: Floats | None = None
    exclusions: tuple[Floats, ...] = ()
    # The frame width and height that the boxes refer to. None selects the first frame's.
    reference_size: tuple[int, int] | None = None
    min_face: float = DEFAULT_MIN_FACE
    is_upright: bool = False  # disables the orientation search
    tracks_bodies: bool = False

    def __post_init__(self) -> None:
        if not LOWEST_MIN_FACE <= self.min_face <= 10_000:
            raise InputError(
                f"min_face must be {LOWEST_MIN_FACE:g} to 10,000 pixels, got {self.min_face:g}"
            )
        if self.region is not None:
            _validate_box(self.region, "region")
        if len(self.exclusions) > MAX_EXCLUSIONS:
            raise InputError(
                f"exclusions must have at most {MAX_EXCLUSIONS} boxes, got {len(self.exclusions)}"
            )
        for exclusion in self.exclusions:
            _validate_box(exclusion, "an exclusion")


class FrameGeometry:
    """Maps between a frame and its search area: the padded region, rotated to be upright."""

    def __init__(
        self,
        settings: ViewSettings,
        reference_size: tuple[int, int],
        frame_size: tuple[int, int],
        quarter_turns: int,
    ) -> None:
        """Scale the boxes of `settings` from `reference_size` to `frame_size`.

        The search area is rotated counterclockwise by `quarter_turns`.
        """
        self.frame_size, self.quarter_turns = frame_size, quarter_turns
        scale = np.tile(np.divide(frame_size, reference_size), 2).astype(np.float32)
        self._exclusions = [exclusion * scale for exclusion in settings.exclusions]
        self._region = None if settings.region is None else settings.region * scale
        self._start, self._end = np.zeros(2, int), np.array(frame_size)
        if settings.region is not None and self._region is not None:
            corner, size = self._region[:2], self._region[2:]
            if (corner >= frame_size).any() or (corner + size <= 0).any():
                raise InputError(
                    f"region {settings.region.tolist()} lies outside the frame, which is "
                    f"{reference_size[0]}x{reference_size[1]}"
                )
            padding = max(2 * settings.min_face, float(size.min()) / 4)  # for faces on the boundary
            self._start = np.maximum(corner - padding, 0).astype(int)
            self._end = np.minimum(corner + size + padding, frame_size).astype(int)

    def extract_area(self, pixels: Pixels | Floats) -> Pixels | Floats:
        """Return the upright search area of the frame `pixels`."""
        (left, top), (right, bottom) = self._start, self._end
        area = pixels[top:bottom, left:right]
        if not self.quarter_turns:
            return area
        return np.ascontiguousarray(np.rot90(area, self.quarter_turns))

    def to_frame_box(self, box: Floats) -> Floats:
        """Convert `box` from the search area's coordinates to the frame's."""
        x, y, width, height = box.tolist()
        area_width, area_height = (self._end - self._start).tolist()
        if self.quarter_turns % 2:
            area_width, area_height = area_height, area_width
        for _ in range(self.quarter_turns):
            x, y, width, height = area_height - y - height, x, height, width
            area_width, area_height = area_height, area_width
        return np.array([x + self._start[0], y + self._start[1], width, height], np.float32)

    def is_watched(self, box: Floats) -> bool:
        """Return whether the center of `box`, in the search area, is in view and not excluded."""
        frame_box = self.to_frame_box(box)
        if self._region is not None and not is_center_inside(frame_box, self._region):
            return False
        return not any(is_center_inside(frame_box, exclusion) for exclusion in self._exclusions)
