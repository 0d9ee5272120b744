"""Validation and encoding of enrollment photos."""

from dataclasses import replace

import cv2
import numpy as np

from standoff_models.arrays import Floats, Pixels
from standoff_models.detection.alignment import align_chip
from standoff_models.detection.bodies import check_crop_shape
from standoff_models.detection.face_detector import (
    compute_weighted_area,
    estimate_face_from_landmarks,
)
from standoff_models.detection.locators import FaceLocator, ThermalLocator
from standoff_models.detection.people import (
    Crop,
    InputImage,
    LocatedBody,
    LocatedFace,
    LocatedPerson,
)
from standoff_models.encoding import input_checks, quality
from standoff_models.encoding.modalities import FaceModels, ModalityModels
from standoff_models.encoding.photos import EnrollmentPhoto
from standoff_models.encoding.quality import QualityScores
from standoff_models.errors import (
    QUALITY_FLAG_MESSAGES,
    FaceNotFoundError,
    ImageError,
    InputError,
    UnusableImageError,
    build_spectrum_error,
)
from standoff_models.modalities import Modality
from standoff_models.packs.roles import Role

_MAX_SECOND_FACE_RATIO = 0.6  # of the first face's weighted area; above it, a photo is ambiguous
_MIN_SIZE = {Modality.FACE: 24, Modality.THERMAL: 24, Modality.BODY: 48}  # pixels
_MIN_QUALITY = {Modality.FACE: 0.5, Modality.THERMAL: 0.3, Modality.BODY: 0.3}
_MAX_FRONTAL_YAW = 25  # degrees; landmarks underestimate yaw, and a profile measures about 35
# The quality model was trained on frontal faces, and underrates a sharp non-frontal one.
_MIN_NON_FRONTAL_QUALITY = 0.3
# Detector confidences: to be a face at all, to be enrolled, and to get the higher uniformity limit.
_MIN_FACE_CONFIDENCE, _MIN_ENROLLMENT_CONFIDENCE, _VERY_HIGH_CONFIDENCE = 0.5, 0.72, 0.9
# Real skin is shaded: about 3 photos in 1,000 have this fraction of it in one uniform tone.
_MAX_UNIFORM_FRACTION, _MAX_UNIFORM_FRACTION_IF_UNCERTAIN = 0.3, 0.2
_INNER_FACE, _CHEEKS = np.s_[40:104, 28:84], np.s_[64:100, 28:84]
_MIN_DRAWING_CONTRAST = 60  # gray levels; a hazy photo is also uniform, but has no dark lines
_UNCLIPPED_LEVELS = np.s_[16:250]  # Clipped shadows and highlights are uniform in photos too.
_MAX_STORED_GAIN = 3  # A crop that needs more gain produced an uninformative template.
_MAX_STORED_ROLL = 45  # degrees


def _compute_uniform_fraction(chip: Pixels) -> float:
    """Return the largest fraction of the cheek region that has one uniform tone."""
    gray = cv2.cvtColor(chip, cv2.COLOR_BGR2GRAY)
    if np.ptp(np.percentile(gray[_INNER_FACE], (2, 98))) < _MIN_DRAWING_CONTRAST:
        return 0
    cheeks: Pixels = gray[_CHEEKS]
    gradient = cv2.morphologyEx(cheeks, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    histogram = np.bincount(cheeks[gradient <= 4], minlength=256)[_UNCLIPPED_LEVELS]
    return float(np.convolve(histogram, np.ones(5)).max() / cheeks.size)


def _is_drawing(face: LocatedFace) -> bool:
    is_certain = face.confidence >= _VERY_HIGH_CONFIDENCE
    limit = _MAX_UNIFORM_FRACTION if is_certain else _MAX_UNIFORM_FRACTION_IF_UNCERTAIN
    if face.gain != 1:
        return False
    return _compute_uniform_fraction(align_chip(face.image, face.landmarks)) > limit


def _check_confidence(face: LocatedFace, min_confidence: float) -> None:
    if face.confidence < min_confidence:
        message = (
            f"no real face was detected: confidence {face.confidence:.2f}, below {min_confidence}"
        )
        raise UnusableImageError(message, "NOT_A_FACE")


def _has_wrong_spectrum(models: ModalityModels, person: LocatedPerson) -> bool:
    if not isinstance(person, LocatedFace):
        return False
    return models.find_wrong_spectra([models.align_chip(person)], is_gallery_photo=True)[0]


def _check_spectrum(models: ModalityModels, person: LocatedPerson) -> None:
    if _has_wrong_spectrum(models, person):
        raise build_spectrum_error(models.modality)


def _encode_undistorted(models: ModalityModels, person: LocatedPerson, role: Role) -> Floats:
    """Return the gallery template of `person`, or raise if it is of a distorted face."""
    template, is_distorted = models.encode_gallery_photo(person, role)
    if is_distorted:
        message = (
            "the face is distorted by a lens, a wrong aspect ratio or an obstruction, so other "
            "people photographed in the same way would match it"
        )
        raise UnusableImageError(message, "DISTORTED")
    return template


def check_quality(scores: QualityScores, modality: Modality) -> None:
    """Raise UnusableImageError if `scores` is below the enrollment limits of `modality`."""
    noun = "body" if modality is Modality.BODY else "face"
    if scores.size < (min_size := _MIN_SIZE[modality]):
        message = f"the {noun} is {scores.size:.0f} px; enrolment needs {min_size}"
        raise UnusableImageError(message, "POOR_QUALITY")
    cause, min_quality = "too blurred, noisy or hidden", _MIN_QUALITY[modality]
    if abs(scores.yaw) > _MAX_FRONTAL_YAW:
        cause, min_quality = "turned too far aside", _MIN_NON_FRONTAL_QUALITY
    if scores.overall < min_quality:
        message = f"the {noun} is {cause}: quality {scores.overall:.2f}, below {min_quality}"
        raise UnusableImageError(message, "POOR_QUALITY")


def _validate_person(models: ModalityModels, person: LocatedPerson) -> QualityScores:
    """Run the enrollment checks on `person`, and return the quality scores.

    The most basic check runs first, so that a rejection reports the root cause.
    """
    ((scores, _),) = models.assess_quality([models.align_chip(person)])
    if not isinstance(person, LocatedFace):
        check_quality(scores, models.modality)
        return scores
    _check_confidence(person, _MIN_FACE_CONFIDENCE)
    # Thermal skin is uniform and thermal confidences are low, so the other checks do not apply.
    if models.modality is Modality.THERMAL:
        check_quality(scores, models.modality)
        return scores
    if scores.sharpness > quality.FULL_SHARPNESS and _is_drawing(person):
        message = "the face looks drawn or painted over, not photographed"
        raise UnusableImageError(message, "NOT_A_FACE")
    check_quality(scores, models.modality)
    _check_confidence(person, _MIN_ENROLLMENT_CONFIDENCE)
    return scores


def _has_face_of_other_spectrum(models: ModalityModels, image: InputImage) -> bool:
    """Return whether the other spectrum's detector finds a face of that spectrum in `image`."""
    if models.modality is Modality.BODY:
        return False
    is_visible = models.modality is Modality.FACE
    locator = (ThermalLocator if is_visible else FaceLocator)(models.networks)
    try:
        face = locator.locate_primary(InputImage(image.source, image.box))
    except InputError:
        return False
    if is_visible:
        color_chip = align_chip(models.locator.read_pixels(image), face.landmarks)
        # The confidence is the thermal detector's, so it is no evidence of a visible face.
        return _has_wrong_spectrum(
            models, replace(face, confidence=1.0)
        ) and not input_checks.has_skin_colors(color_chip)
    return face.confidence >= _VERY_HIGH_CONFIDENCE and not _has_wrong_spectrum(
        FaceModels(models.networks), replace(face, confidence=1.0)
    )


def locate_dominant_person(models: ModalityModels, image: InputImage) -> tuple[LocatedPerson, bool]:
    """Return the primary person in `image`, and whether another is similarly prominent.

    The detector also runs on a `landmarks` or `aligned` hint, to supply its confidence. Raise
    UnusableImageError if the face is of the other spectrum.
    """
    try:
        person, *others = models.locator.locate_for_enrollment(image)
    except FaceNotFoundError, ImageError:  # A photo's colors may fit no thermal palette.
        if _has_face_of_other_spectrum(models, image):
            raise build_spectrum_error(models.modality) from None
        raise
    if isinstance(person, LocatedFace) and image.has_hint and image.box is None:
        redetected = models.locate_primary(InputImage(image.source, person.box))
        assert isinstance(redetected, LocatedFace)
        person = replace(person, confidence=redetected.confidence)
    _check_spectrum(models, person)
    # A visible photo is more evident before it is normalized as a thermal image.
    if models.modality is not Modality.FACE and _has_face_of_other_spectrum(models, image):
        raise build_spectrum_error(models.modality)
    max_area = _MAX_SECOND_FACE_RATIO * compute_weighted_area(person.box, person.image)
    return person, any(
        compute_weighted_area(other.box, person.image) > max_area for other in others
    )


def locate_reference(models: ModalityModels, image: InputImage) -> LocatedPerson:
    """Locate the person in a verification reference. Its quality is not checked."""
    person, _ = locate_dominant_person(models, image)
    if isinstance(person, LocatedFace):
        _check_confidence(person, _MIN_FACE_CONFIDENCE)
    return person


def encode_enrollment_photo(models: ModalityModels, image: InputImage) -> EnrollmentPhoto:
    """Validate `image` and encode it in every gallery space of its modality.

    Raise UnusableImageError unless it shows one dominant, real person at sufficient quality.
    """
    person, is_ambiguous = locate_dominant_person(models, image)
    if is_ambiguous:
        is_face = isinstance(person, LocatedFace)
        noun, reason = ("faces", "SEVERAL_FACES") if is_face else ("people", "SEVERAL_PEOPLE")
        message = f"the photo shows several {noun} of similar size; crop it or give a box"
        raise UnusableImageError(message, reason)
    return _encode_person(models, person)


def encode_detected_body(models: ModalityModels, body: LocatedPerson) -> EnrollmentPhoto:
    """Validate and encode a `body` that was found for a face, and may be mostly out of frame."""
    assert isinstance(body, LocatedBody)
    check_crop_shape(body.crop_to_box())  # A head and shoulders say little about clothing.
    return _encode_person(models, body)


def _encode_person(models: ModalityModels, person: LocatedPerson) -> EnrollmentPhoto:
    """Validate a located `person`, and encode them in every gallery space of the modality."""
    scores = _validate_person(models, person)
    spaces = models.networks.registry.get_gallery_spaces(models.modality)
    templates = {space: _encode_undistorted(models, person, role) for space, role in spaces.items()}
    return EnrollmentPhoto(templates, person.extract_crop().to_bytes(), person.box, scores)


def _redetect_stored_person(models: ModalityModels, person: LocatedPerson) -> LocatedPerson:
    """Locate the person of a stored crop again. Raise if the crop is underexposed or rotated."""
    if not isinstance(person, LocatedFace):
        check_crop_shape(person.image)
        return person
    if person.gain > _MAX_STORED_GAIN:
        raise UnusableImageError(QUALITY_FLAG_MESSAGES["DARK"], "DARK")
    box = estimate_face_from_landmarks(person.landmarks).box
    redetected = models.locate_primary(InputImage(person.image, box))
    assert isinstance(redetected, LocatedFace)
    if abs(quality.estimate_pose(redetected.landmarks)[1]) > _MAX_STORED_ROLL:
        raise UnusableImageError(QUALITY_FLAG_MESSAGES["NOT_UPRIGHT"], "NOT_UPRIGHT")
    return replace(person, confidence=redetected.confidence)


def check_stored_crop(models: ModalityModels, crop: Crop) -> UnusableImageError | None:
    """Return the error with which the current checks would reject `crop`, or None."""
    person = crop.to_person(models.modality)
    try:
        if models.modality is Modality.THERMAL:
            _check_spectrum(models, person)
            return None
        redetected = _redetect_stored_person(models, person)
        # A face that is not detected again is checked at its stored landmarks.
        is_detected = isinstance(redetected, LocatedFace) and redetected.confidence > 0
        _check_spectrum(models, redetected if is_detected else person)
        _validate_person(models, redetected)
        if models.modality is Modality.FACE:
            _encode_undistorted(models, person, models.gallery_role)
    except UnusableImageError as error:
        return error
    return None
