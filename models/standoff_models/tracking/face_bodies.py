"""The association of faces with the bodies that they sit on."""

from collections.abc import Sequence

import numpy as np

from standoff_models.arrays import Floats
from standoff_models.tracking.geometry import get_center

# From the top of the body to the center of the face, in face heights. A hat or a raised arm adds.
_MIN_DEPTH, _MAX_DEPTH = 0.1, 1.6
_MIN_HEIGHT_RATIO, _MAX_HEIGHT_RATIO = 1.1, 14  # of body to face; a close body is cropped
_MAX_OFFSET = 0.42  # from the body's vertical axis to the center of the face, in body widths


def is_face_on_body(face_box: Floats, body_box: Floats, tolerance: float = 0) -> bool:
    """Return whether the face is where the body's head would be, within `tolerance` face sizes."""
    (x, y), (face_width, face_height) = get_center(face_box), face_box[2:]
    depth = (y - body_box[1]) / face_height
    offset = abs(x - get_center(body_box)[0]) - tolerance * face_width
    return bool(
        _MIN_DEPTH - tolerance <= depth <= _MAX_DEPTH + tolerance
        and offset <= _MAX_OFFSET * body_box[2]
        and _MIN_HEIGHT_RATIO <= body_box[3] / face_height <= _MAX_HEIGHT_RATIO
    )


def associate_faces(face_boxes: Sequence[Floats], body_boxes: Sequence[Floats]) -> dict[int, int]:
    """Return body indices by face index, only for pairs in which neither has another candidate."""
    fits = np.array(
        [[is_face_on_body(face, body) for body in body_boxes] for face in face_boxes], bool
    ).reshape(len(face_boxes), len(body_boxes))
    is_unique = (fits.sum(axis=1, keepdims=True) == 1) & (fits.sum(axis=0, keepdims=True) == 1)
    return {int(face): int(body) for face, body in np.argwhere(fits & is_unique)}
