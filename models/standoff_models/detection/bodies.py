"""Locating bodies: in a caller's box, in one person's crop, or with the person detector."""

from standoff_models.arrays import Pixels
from standoff_models.detection import person_detector
from standoff_models.detection.face_detector import compute_weighted_area
from standoff_models.detection.locators import Locator, clip_box
from standoff_models.detection.orientation import DetectFunction
from standoff_models.detection.people import InputImage, LocatedBody, LocatedFace, get_image_box
from standoff_models.errors import BodyNotFoundError, InputError, UnusableImageError
from standoff_models.runtime.loading import NetworkCache

# Aspect ratios are height / width. An upright person's crop exceeds the first, even with margins.
_MIN_CROP_ASPECT, _TIGHT_CROP_ASPECT = 1.1, 1.9
# In pixels. An image within the first is smaller than a camera's frame in portrait orientation.
_MAX_LOOSE_CROP_HEIGHT, _MAX_TIGHT_CROP_WIDTH = 400, 640


def _is_person_crop(pixels: Pixels) -> bool:
    """Return whether the shape of `pixels` is that of one person's crop, not of a whole photo."""
    height, width = pixels.shape[:2]
    if height <= _MAX_LOOSE_CROP_HEIGHT:
        return bool(height / width >= _MIN_CROP_ASPECT)
    return bool(height / width >= _TIGHT_CROP_ASPECT and width <= _MAX_TIGHT_CROP_WIDTH)


def check_crop_shape(pixels: Pixels) -> None:
    """Raise UnusableImageError if a crop is too wide to show one upright person."""
    height, width = pixels.shape[:2]
    if height / width < _MIN_CROP_ASPECT:
        message = f"a {width}x{height} image is not one upright person's crop"
        raise UnusableImageError(message, "NOT_A_BODY")


class BodyLocator(Locator):
    """Locates bodies. The detector runs only on a whole photo with no box."""

    def __init__(self, networks: NetworkCache) -> None:
        self._networks = networks

    def _detect_bodies(self, pixels: Pixels) -> list[LocatedBody]:
        """Return the detected people by descending prominence."""
        boxes = [body.box for body in person_detector.detect_bodies(self._networks, pixels)]
        boxes.sort(key=lambda box: -compute_weighted_area(box, pixels))
        return [LocatedBody(pixels, box) for box in boxes]

    def locate_primary(self, image: InputImage) -> LocatedBody:
        return self.locate_for_enrollment(image)[0]

    def locate_all(self, image: InputImage) -> list[LocatedBody]:
        if image.has_hint:
            raise InputError("every_face cannot be combined with a box, landmarks or aligned hint")
        return self._detect_bodies(self.read_pixels(image))

    def locate_for_enrollment(self, image: InputImage) -> list[LocatedBody]:
        if image.aligned or image.landmarks is not None:
            raise InputError("modality 'body' accepts a box or no hint, not landmarks or aligned")
        pixels = self.read_pixels(image)
        if image.box is not None:
            return [LocatedBody(pixels, clip_box(image.box, pixels))]
        if _is_person_crop(pixels):
            return [LocatedBody(pixels, get_image_box(pixels))]
        if bodies := self._detect_bodies(pixels):
            return bodies
        raise BodyNotFoundError

    def locate_with(self, image: InputImage, detect: DetectFunction) -> list[LocatedFace]:
        raise InputError("face detection is not supported for modality 'body'")
