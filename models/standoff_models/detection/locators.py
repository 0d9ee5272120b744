"""Locators, which read an input image and find the people in it, for each camera type."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import cv2
import numpy as np

from standoff_models import thermal
from standoff_models.arrays import Floats, Pixels
from standoff_models.detection.alignment import CHIP_LANDMARKS, CHIP_SIZE
from standoff_models.detection.face_detector import (
    HIGH_CONFIDENCE,
    FaceDetector,
    estimate_face_from_landmarks,
)
from standoff_models.detection.orientation import DetectFunction, wrap_with_rotation_search
from standoff_models.detection.people import (
    InputImage,
    LocatedFace,
    LocatedInfraredFace,
    LocatedPerson,
    get_image_box,
)
from standoff_models.detection.yunet import DetectedFace
from standoff_models.errors import FaceNotFoundError, InputError
from standoff_models.imaging.images import read_image
from standoff_models.packs.roles import Role
from standoff_models.runtime.loading import NetworkCache

MAX_FACES = 200
_CONCLUSIVE_CONFIDENCE = 0.85  # confirms a face at full resolution, and ends the search of views
# Below these confidences, the thermal detector produces false positives on warm objects.
_MIN_WHITE_HOT_CONFIDENCE, _MIN_BLACK_HOT_CONFIDENCE = 0.66, 0.75


@dataclass(frozen=True)
class DetectorView:
    """One interpretation of an input image, such as one thermal polarity."""

    pixels: Pixels | Floats  # the source of chips and crops
    detector_input: Pixels
    min_confidence: float = 0.0  # A face below it must be confirmed at full resolution.


def clip_box(box: Floats, image: Pixels) -> Floats:
    """Clip `box` to `image`. Raise InputError if less than one pixel remains."""
    start = np.maximum(box[:2], 0)
    end = np.minimum(box[:2] + box[2:], image.shape[1::-1])
    if (end - start).min() < 1:
        height, width = image.shape[:2]
        raise InputError(f"the box or landmarks lie outside the image, which is {width}x{height}")
    return np.concatenate([start, end - start]).astype(np.float32)


def _detect_at_hint(
    image: InputImage, detector: FaceDetector, pixels: Pixels
) -> list[DetectedFace]:
    """Return the one face that the box, landmarks or `aligned` flag of `image` specifies."""
    if image.box is not None:
        clip_box(image.box, pixels)
        return [detector.detect_in_box(pixels, image.box)]
    if image.landmarks is not None:
        face = estimate_face_from_landmarks(image.landmarks)
        clip_box(face.box, pixels)
        return [face]
    height, width = pixels.shape[:2]
    if height != width:
        raise InputError(f"an aligned chip must be square, got {width}x{height}")
    landmarks = CHIP_LANDMARKS * np.float32(width / CHIP_SIZE)
    return [DetectedFace(get_image_box(pixels), landmarks, 1.0)]


class Locator(ABC):
    """Finds people in the images of one camera type."""

    def read_pixels(self, image: InputImage) -> Pixels | Floats:
        """Decode `image`. The default reads visible light as uint8 BGR."""
        if isinstance(image.source, thermal.Planes):
            raise InputError("Stokes data requires the polarimetric modality")
        return read_image(image.source)

    @abstractmethod
    def locate_primary(self, image: InputImage) -> LocatedPerson:
        """Return the person at the hint of `image`, or else the most prominent one."""

    @abstractmethod
    def locate_all(self, image: InputImage) -> Sequence[LocatedPerson]:
        """Return all people in `image`, by descending prominence."""

    @abstractmethod
    def locate_for_enrollment(self, image: InputImage) -> Sequence[LocatedPerson]:
        """Return the primary person at full resolution, then the next most prominent if any."""

    @abstractmethod
    def locate_with(self, image: InputImage, detect: DetectFunction) -> list[LocatedFace]:
        """Return the faces that `detect` finds with this locator's detector, without rotation."""


class FaceLocator(Locator):
    """Locates faces in visible-light images."""

    def __init__(self, networks: NetworkCache) -> None:
        self._networks = networks

    @cached_property
    def detector(self) -> FaceDetector:
        return FaceDetector(self._networks[Role.FACE_DETECTOR])

    def locate_primary(self, image: InputImage) -> LocatedFace:
        return self._locate_at_least_one(image, FaceDetector.detect_primary)[0]

    def locate_all(self, image: InputImage) -> list[LocatedFace]:
        if image.has_hint:
            raise InputError("every_face cannot be combined with a box, landmarks or aligned hint")
        detect = partial(FaceDetector.detect_all, max_faces=MAX_FACES)
        return self.locate_with(image, self._add_rotation_search(detect))

    def locate_for_enrollment(self, image: InputImage) -> list[LocatedFace]:
        return self._locate_at_least_one(image, FaceDetector.detect_for_enrollment)

    def locate_with(self, image: InputImage, detect: DetectFunction) -> list[LocatedFace]:
        """Run `detect` on each view of `image`, and return the faces of the most confident view."""
        best_faces: list[LocatedFace] = []
        for view in self._create_views(self.read_pixels(image)):
            faces = detect(self.detector, view.detector_input)
            if not image.has_hint:
                faces = [*filter(None, (self._confirm_face(view, face) for face in faces))]
            if not faces:
                continue
            located_faces = self._create_located_faces(image, view, faces)
            if not best_faces or located_faces[0].confidence > best_faces[0].confidence:
                best_faces = located_faces
            if located_faces[0].confidence >= _CONCLUSIVE_CONFIDENCE:
                break
        return best_faces

    def _locate_at_least_one(self, image: InputImage, detect: DetectFunction) -> list[LocatedFace]:
        detect = partial(_detect_at_hint, image) if image.has_hint else detect
        if faces := self.locate_with(image, self._add_rotation_search(detect)):
            return faces
        raise FaceNotFoundError("no face was found in the image")

    def _confirm_face(self, view: DetectorView, face: DetectedFace) -> DetectedFace | None:
        """Return `face` if it meets the view's threshold, or else its full-resolution detection.

        Downscaling removes low-contrast features, so a true face can score low in a coarse pass.
        """
        if face.confidence >= view.min_confidence:
            return face
        return self.detector.detect_full_resolution(
            view.detector_input, face, _CONCLUSIVE_CONFIDENCE
        )

    def _add_rotation_search(self, detect: DetectFunction) -> DetectFunction:
        return wrap_with_rotation_search(detect)

    def _create_views(self, pixels: Pixels | Floats) -> list[DetectorView]:
        """Return the interpretations of `pixels` to search, most likely first."""
        return [DetectorView(pixels, pixels)]

    def _create_located_faces(
        self, image: InputImage, view: DetectorView, faces: list[DetectedFace]
    ) -> list[LocatedFace]:
        return [
            LocatedFace(view.pixels, face.box, face.landmarks, face.confidence) for face in faces
        ]


class ThermalLocator(FaceLocator):
    """Locates faces in thermal images of either polarity."""

    @cached_property
    def detector(self) -> FaceDetector:
        has_thermal_detector = Role.THERMAL_DETECTOR in self._networks.registry.entries
        role = Role.THERMAL_DETECTOR if has_thermal_detector else Role.FACE_DETECTOR
        return FaceDetector(thermal.wrap_with_enhancement(self._networks[role]))

    def read_pixels(self, image: InputImage) -> Floats:
        if isinstance(image.source, thermal.Planes):
            return np.ascontiguousarray(thermal.read_stokes(image.source)[..., 0])
        return thermal.read_thermal(image.source)

    def _add_rotation_search(self, detect: DetectFunction) -> DetectFunction:
        """Return `detect` unchanged: thermal confidences are too low to indicate orientation."""
        return detect

    def _create_views(self, pixels: Floats) -> list[DetectorView]:
        """Return both polarities, since the detector is trained only on white-hot faces.

        If a very hot or cold object takes most of the contrast, an equalized view follows.
        """
        gray = thermal.stretch_contrast(pixels)
        views = [
            DetectorView(pixels, gray, _MIN_WHITE_HOT_CONFIDENCE),
            DetectorView(-pixels, cv2.bitwise_not(gray), _MIN_BLACK_HOT_CONFIDENCE),
        ]
        if thermal.is_low_contrast(gray):
            views.append(DetectorView(pixels, thermal.equalize_contrast(pixels), HIGH_CONFIDENCE))
        return views

    def _create_located_faces(
        self, image: InputImage, view: DetectorView, faces: list[DetectedFace]
    ) -> list[LocatedFace]:
        """Assign the first face's confidence, which selects the polarity, to all `faces`."""
        first_face = faces[0]
        if image.aligned or image.landmarks is not None:  # These hints bypass the detector.
            first_face = self.detector.detect_in_box(view.detector_input, first_face.box)
        return [
            LocatedInfraredFace(view.pixels, face.box, face.landmarks, first_face.confidence)
            for face in faces
        ]


class PolarimetricLocator(ThermalLocator):
    """Locates faces in the S0 plane of Stokes data."""

    def read_pixels(self, image: InputImage) -> Floats:
        if not isinstance(image.source, thermal.Planes):
            raise InputError("a polarimetric probe must be Stokes data")
        return thermal.read_stokes(image.source)

    def _create_views(self, pixels: Floats) -> list[DetectorView]:
        """Return one view: Stokes data is radiometric, and so always white-hot."""
        gray = thermal.stretch_contrast(np.ascontiguousarray(pixels[..., 0]))
        return [DetectorView(pixels, gray, _MIN_WHITE_HOT_CONFIDENCE)]
