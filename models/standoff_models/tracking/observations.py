"""What the scanner passes to the tracker: the faces and bodies of one frame, without the frame."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import cv2
import numpy as np

from standoff_models.arrays import Floats, Pixels
from standoff_models.detection.people import InputImage, LocatedFace

if TYPE_CHECKING:  # This imports ONNX Runtime, which the API process does not load.
    from standoff_models.detection.locators import Locator

_CONTEXT_MARGIN = 0.45  # of a face's size, on each side; landmark refinement needs it
_CONTEXT_FACE_WIDTH = 96  # A larger face is downscaled toward this, which exceeds a chip's.
_THUMBNAIL_SIZE = 24

ScoredBox = tuple[Floats, float]  # a box and the detector's confidence


@dataclass(frozen=True)
class FaceObservation:
    """A detected face, with enough of the frame around it to encode it later."""

    box: Floats  # in the upright search area
    frame_box: Floats  # in the caller's frame
    confidence: float
    context: InputImage  # with the face's box as its hint
    thumbnail: Floats  # high-pass filtered, for cheap detection of appearance changes

    @classmethod
    def from_area(
        cls, pixels: Pixels | Floats, box: Floats, frame_box: Floats, confidence: float
    ) -> FaceObservation:
        """Copy the context and the thumbnail of the face at `box` from the search area `pixels`."""
        corner = np.maximum(box[:2] - _CONTEXT_MARGIN * box[2:], 0).astype(int)
        right, bottom = np.ceil(box[:2] + (1 + _CONTEXT_MARGIN) * box[2:]).astype(int)
        patch, patch_box = pixels[corner[1] : bottom, corner[0] : right], box - (*corner, 0, 0)
        if (factor := int(box[2] // _CONTEXT_FACE_WIDTH)) > 1:
            patch = cv2.resize(
                patch, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA
            )
            patch_box /= factor
        x, y, width, height = patch_box.tolist()
        center = (x + width / 2, y + height / 2)
        face = cv2.getRectSubPix(patch, (round(width), round(height)), center, patchType=cv2.CV_32F)
        resized = cv2.resize(face, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)
        gray = np.atleast_3d(resized).mean(axis=2)
        thumbnail = gray - cv2.GaussianBlur(gray, (0, 0), 2)
        context = InputImage(patch.copy(), patch_box.astype(np.float32))
        return cls(box, frame_box, confidence, context, thumbnail)

    def locate_face(self, locator: Locator) -> LocatedFace:
        """Refine the landmarks. The face was detected upright, so no rotation is tried."""
        box = self.context.box
        assert box is not None
        return locator.locate_with(
            self.context, lambda detector, patch: [detector.detect_in_box(patch, box)]
        )[0]


def compute_thumbnail_distance(first: Floats, second: Floats) -> float:
    """Return one minus the best correlation of two thumbnails over shifts of up to 2 pixels."""
    return 1 - float(cv2.matchTemplate(first, second[2:-2, 2:-2], cv2.TM_CCOEFF_NORMED).max())


@dataclass(frozen=True)
class BodyObservation:
    """A tracked body in one frame."""

    track_number: int  # changes whenever the body might have become another person's
    box: Floats  # in the upright search area
    frame_box: Floats  # in the caller's frame
    is_detected: bool  # False if the box was carried from an earlier detection by optical flow
    is_confirmed: bool  # whether the track has enough detections to be reported
    is_overlapped: bool  # whether it overlaps another body, and so might be confused with it
    crop: Pixels | None = None  # only if it is detected, and not overlapped


@dataclass(frozen=True)
class FrameScan:
    """The people in one frame."""

    faces: list[FaceObservation] = field(default_factory=list)
    bodies: list[BodyObservation] = field(default_factory=list)
    small_face_count: int = 0  # of faces ignored as narrower than `min_face`

    @property
    def has_people(self) -> bool:
        return bool(self.faces or self.bodies)
