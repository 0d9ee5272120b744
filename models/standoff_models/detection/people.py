"""Input images, the people located in them, and the crops stored at enrollment."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass

import cv2
import numpy as np

from standoff_models import thermal
from standoff_models.arrays import Floats, Pixels
from standoff_models.detection import exposure
from standoff_models.detection.alignment import (
    align_chip,
    compute_crop_landmarks,
    estimate_similarity,
    resize_chip,
    transform_points,
    warp_square,
)
from standoff_models.detection.spectral import align_infrared_chip
from standoff_models.errors import InputError
from standoff_models.imaging.images import Source, encode_jpeg, read_image
from standoff_models.modalities import Modality
from standoff_models.packs.manifest import Preprocessing

_MAX_HINT_COORDINATE = 1e5  # pixels
_CROP_SIZE = 256
_CROP_LANDMARKS = compute_crop_landmarks(_CROP_SIZE)
_CROP_CHIP_REGION = np.s_[56:190, 61:195]
_MAX_BODY_CROP_SIDE = 384  # pixels; larger than the input of any re-identification network


@dataclass(frozen=True)
class InputImage:
    """An image, with at most one location hint: `box`, `landmarks` or `aligned`."""

    source: Source | thermal.Planes
    box: Floats | None = None
    landmarks: Floats | None = None
    aligned: bool = False

    def __post_init__(self) -> None:
        hints = [hint for hint in (self.box, self.landmarks) if hint is not None]
        if len(hints) > 1 or (hints and self.aligned):
            raise InputError("only one of box, landmarks and aligned may be set")
        if hints and not (magnitude := np.abs(hints[0]).max()) < _MAX_HINT_COORDINATE:
            raise InputError(
                f"box and landmark values must be below {_MAX_HINT_COORDINATE:g} in magnitude "
                f"and not NaN, got {magnitude:g}"
            )
        if self.box is not None and self.box[2:].min() < 1:
            width, height = self.box[2:]
            raise InputError(
                f"box width and height must be at least one pixel, got {width:g}x{height:g}"
            )

    @property
    def has_hint(self) -> bool:
        return self.aligned or self.box is not None or self.landmarks is not None


def get_image_box(image: Pixels) -> Floats:
    """Return the box that covers all of `image`."""
    return np.array([0, 0, *image.shape[1::-1]], np.float32)


@dataclass(frozen=True)
class Crop:
    """The stored form of an enrolled photo: a JPEG around the person, and a face's landmarks."""

    jpeg: bytes
    landmarks: Floats | None

    def to_bytes(self) -> bytes:
        points = None if self.landmarks is None else self.landmarks.tolist()
        return json.dumps(points).encode() + b"\n" + self.jpeg

    @classmethod
    def from_bytes(cls, data: bytes) -> Crop:
        header, _, jpeg = data.partition(b"\n")
        points = json.loads(header)
        return cls(jpeg, None if points is None else np.array(points, np.float32))

    def to_person(self, modality: Modality = Modality.FACE) -> LocatedPerson:
        """Decode the crop as a located person of `modality`, without running a detector."""
        image = read_image(self.jpeg)
        if self.landmarks is None:
            return LocatedBody(image, get_image_box(image))
        if modality is Modality.THERMAL:
            counts = image[..., 0].astype(np.float32)
            return LocatedInfraredFace(counts, get_image_box(image), self.landmarks)
        return LocatedFace(image, get_image_box(image), self.landmarks)


@dataclass(frozen=True)
class LocatedPerson(ABC):
    """A decoded image and the box of one person in it."""

    image: Pixels | Floats
    box: Floats

    @abstractmethod
    def extract_chip(self, preprocessing: Preprocessing) -> Pixels:
        """Return the person as a network input of the size in `preprocessing`."""

    @abstractmethod
    def extract_crop(self) -> Crop:
        """Return a crop with enough margin to extract any model's chip later."""


@dataclass(frozen=True)
class LocatedFace(LocatedPerson):
    """A face in a BGR image."""

    landmarks: Floats
    confidence: float = 1.0  # 0 if the detector found no face in the box, 1 if it did not run

    def extract_chip(self, preprocessing: Preprocessing) -> Pixels:
        chip = align_chip(self.image, self.landmarks, preprocessing.height)
        chip = exposure.apply_gain(chip, exposure.compute_face_gain(chip))
        return resize_chip(chip, preprocessing)

    @property
    def gain(self) -> float:
        """The exposure correction factor, which is 1 unless the face is dark."""
        return exposure.compute_face_gain(align_chip(self.image, self.landmarks))

    def extract_crop(self) -> Crop:
        matrix = estimate_similarity(self.landmarks, _CROP_LANDMARKS)
        jpeg = encode_jpeg(self._render_crop(matrix), 92)
        return Crop(jpeg, transform_points(self.landmarks, matrix))

    def _render_crop(self, matrix: Floats) -> Pixels:
        return exposure.apply_gain(warp_square(self.image, matrix, _CROP_SIZE), self.gain)


@dataclass(frozen=True)
class LocatedInfraredFace(LocatedFace):
    """A face in white-hot sensor counts, or in Stokes planes."""

    def extract_chip(self, preprocessing: Preprocessing) -> Pixels:
        return resize_chip(align_infrared_chip(self.image, self.landmarks), preprocessing)

    def _render_crop(self, matrix: Floats) -> Pixels:
        """Stretch the contrast over the face alone, since the scene may have hotter objects."""
        intensity = np.ascontiguousarray(np.atleast_3d(self.image)[..., 0])
        crop = warp_square(intensity, matrix, _CROP_SIZE, cv2.BORDER_REPLICATE)
        return thermal.stretch_contrast(crop, _CROP_CHIP_REGION)


@dataclass(frozen=True)
class LocatedBody(LocatedPerson):
    """A body in a BGR image."""

    def crop_to_box(self) -> Pixels:
        """Return the pixels in the box, downscaled to at most `_MAX_BODY_CROP_SIDE`."""
        left, top = self.box[:2].round().astype(int)
        right, bottom = (self.box[:2] + self.box[2:]).round().astype(int)
        crop = self.image[top:bottom, left:right]
        if not crop.size:
            raise InputError(f"the box {self.box.tolist()} lies outside the image")
        scale = _MAX_BODY_CROP_SIDE / max(crop.shape[:2])
        size = max(1, round(crop.shape[1] * scale)), max(1, round(crop.shape[0] * scale))
        return cv2.resize(crop, size, interpolation=cv2.INTER_AREA) if scale < 1 else crop

    def extract_chip(self, preprocessing: Preprocessing) -> Pixels:
        return resize_body_chip(self.crop_to_box(), preprocessing)

    def extract_crop(self) -> Crop:
        return Crop(encode_jpeg(self.crop_to_box(), 95), None)


def resize_body_chip(crop: Pixels, preprocessing: Preprocessing) -> Pixels:
    """Resize `crop` to the input size in `preprocessing`, ignoring its aspect ratio."""
    height, width = preprocessing.height, preprocessing.width
    interpolation = cv2.INTER_AREA if len(crop) > height else cv2.INTER_CUBIC
    return cv2.resize(crop, (width, height), interpolation=interpolation)
