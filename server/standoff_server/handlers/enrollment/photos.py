"""The state and the result of each photo of an Enroll request, and a clip's frame selection."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from standoff.v1 import standoff_pb2 as pb
from standoff_models.detection.people import Crop
from standoff_models.encoding.photos import EnrollmentPhoto
from standoff_models.errors import InputError, UnusableImageError
from standoff_models.matching.conflicts import PhotoTemplate
from standoff_models.modalities import Modality
from standoff_server.converters import responses
from standoff_server.jobs.enrollment import EnrollmentConflict

SEVERAL_PEOPLE = "SEVERAL_PEOPLE"
_FRAMES_PER_CLIP = 3


@dataclass(eq=False)
class PhotoState:
    """The progress of one distinct photo. Identical photos in a request share one instance."""

    modality: Modality
    digest: bytes
    image: pb.Image
    encoded: EnrollmentPhoto | None = None
    encoding_error: InputError | None = None
    # Each attempt sets the following fields again.
    conflict: EnrollmentConflict | None = None
    conflict_error: UnusableImageError | None = None  # also set if `insist` overrides it
    conflicting_input_index: int | None = None
    is_insisted: bool = False
    photo_id: int = 0
    is_duplicate: bool = False  # The subject already has this photo.

    @property
    def error(self) -> InputError | None:
        """Why the photo is refused, or None if it is not."""
        if self.is_duplicate:
            return None
        return self.encoding_error or (None if self.is_insisted else self.conflict_error)

    @property
    def is_new(self) -> bool:
        return not (self.is_duplicate or self.error)

    @property
    def template(self) -> PhotoTemplate:
        """The template of an encoded photo, in the primary space of its modality."""
        assert self.encoded
        vector = next(iter(self.encoded.templates.values()))
        return PhotoTemplate.from_quality(vector, self.encoded.quality)


@dataclass(frozen=True)
class PhotoEntry:
    """A photo, with its position in the request."""

    photo: PhotoState
    input_index: int
    frame_index: int | None = None

    def build_result(self, *, is_repeated: bool, include_crop: bool) -> pb.PhotoResult:
        """Build the photo's result. `is_repeated` means that it occurs earlier in the request."""
        photo = self.photo
        result = pb.PhotoResult(
            photo_id=photo.photo_id,
            input_index=self.input_index,
            frame_index=self.frame_index,
            conflicting_input_index=photo.conflicting_input_index,
            modality=responses.get_modality_number(photo.modality),
        )
        if encoded := photo.encoded:
            result.box.CopyFrom(responses.build_box(encoded.box))
            result.quality.CopyFrom(responses.build_quality(encoded.quality))
            result.crop = Crop.from_bytes(encoded.crop).jpeg if include_crop else b""
        if conflict := photo.conflict:
            result.contradicts_subject = conflict.comparison.contradicts_subject
            if conflict.matched_subject:
                result.matches_subject_id = conflict.matched_subject.name
                result.matches_photo_id = conflict.matched_photo_id or 0
        if photo.conflict_error:
            result.conflict, result.message = photo.conflict_error.reason, str(photo.conflict_error)
        if photo.error:
            result.status = pb.PhotoResult.STATUS_REFUSED
            result.reason, result.message = photo.error.reason, str(photo.error)
        elif photo.is_duplicate or is_repeated:
            result.status = pb.PhotoResult.STATUS_DUPLICATE
        else:
            result.status = pb.PhotoResult.STATUS_ENROLLED
        return result


def compute_digest(image: pb.Image) -> bytes:
    """Return the SHA-256 of the image file, or of the whole message if it has any other field."""
    is_plain_file = [descriptor.name for descriptor, _ in image.ListFields()] == ["encoded"]
    content = image.encoded if is_plain_file else image.SerializeToString(deterministic=True)
    return hashlib.sha256(content).digest()


def has_ambiguous_frame(frames: Sequence[PhotoEntry]) -> bool:
    """Return whether any of a clip's `frames` shows several people of similar prominence."""
    errors = (frame.photo.encoding_error for frame in frames)
    return any(error and error.reason in ("SEVERAL_FACES", SEVERAL_PEOPLE) for error in errors)


def select_best_frames(frames: Sequence[PhotoEntry]) -> list[PhotoEntry]:
    """Return the best distinct frames of a clip, in order. If none is usable, return one refused.

    That one has the clip's most common error, disregarding frames that show nobody.
    """
    scores: dict[PhotoState, tuple[float, PhotoEntry]] = {}
    for frame in frames:
        if encoded := frame.photo.encoded:
            quality = encoded.quality
            score = quality.overall * math.cos(math.radians(quality.yaw)) * quality.size**0.1
            scores.setdefault(frame.photo, (score, frame))
    if scores:
        best = sorted(scores.values(), key=lambda pair: -pair[0])[:_FRAMES_PER_CLIP]
        return sorted((frame for _, frame in best), key=lambda frame: frame.frame_index or 0)
    reasons = [error.reason for frame in frames if (error := frame.photo.encoding_error)]
    counts = Counter(reason for reason in reasons if reason not in ("NO_FACE", "NOT_A_BODY"))
    return [frames[reasons.index(counts.most_common(1)[0][0]) if counts else 0]]
