"""The SDK's result types. The files in `proto/standoff/v1` describe each field."""

import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from typing import Any, NamedTuple, Self

from numpy.typing import NDArray

from standoff import arrays
from standoff.errors import StandoffError, build_input_error
from standoff.v1 import reviews_pb2, watch_pb2
from standoff.v1 import standoff_pb2 as pb


@cache
def _get_enum_name(enum: Any, number: int) -> str:
    """Return the lowercase name of an enum value, without its one-word prefix."""
    return str(enum.Name(number)).partition("_")[2].lower()


def _get_optional_field(message: Any, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


def _parse_time(message: Any, name: str) -> datetime | None:
    return getattr(message, name).ToDatetime(UTC) if message.HasField(name) else None


def _parse_expiry(message: Any) -> datetime | None:
    return _parse_time(message, "expires_at")


class Box(NamedTuple):
    """A bounding box, in pixels of the upright image."""

    x: float
    y: float
    width: float
    height: float

    @classmethod
    def from_proto(cls, box: pb.Box) -> Self:
        return cls(*(round(value, 1) for value in (box.x, box.y, box.width, box.height)))


@dataclass(frozen=True)
class Quality:
    """Quality measures of a face or body."""

    overall: float
    size: float
    sharpness: float
    yaw: float
    roll: float
    turbulence: float | None

    @classmethod
    def from_proto(cls, quality: pb.Quality) -> Self:
        return cls(
            quality.overall,
            quality.size,
            quality.sharpness,
            quality.yaw,
            quality.roll,
            _get_optional_field(quality, "turbulence"),
        )


@dataclass(frozen=True)
class Candidate:
    """A gallery subject with its scores for a probe."""

    subject_id: str
    score: float
    first_pass_score: float
    false_match_probability: float | None
    extrapolated: bool
    metadata: dict[str, Any]
    photo_id: int
    face_score: float | None
    body_score: float | None
    evidence: str
    crop: bytes | None = field(repr=False)

    @classmethod
    def from_proto(cls, candidate: pb.Candidate) -> Self:
        return cls(
            candidate.subject_id,
            candidate.score,
            candidate.first_pass_score,
            _get_optional_field(candidate, "false_match_probability"),
            candidate.extrapolated,
            json.loads(candidate.metadata_json) if candidate.metadata_json else {},
            candidate.photo_id,
            _get_optional_field(candidate, "face_score"),
            _get_optional_field(candidate, "body_score"),
            _get_enum_name(pb.Modality, candidate.evidence),
            candidate.crop or None,
        )


@dataclass(frozen=True)
class Identification:
    """The decision and the ranked candidates for one person in a probe."""

    decision: str  # "match", "unknown" or "undecided"
    match: Candidate | None
    candidates: list[Candidate]
    box: Box
    quality: Quality
    fpir: float
    reason: str
    reranked: bool
    frames: int
    tilt: NDArray[Any] | None = field(repr=False, compare=False)
    rate_basis: str  # "calibration", "camera" or "gallery"; empty if undecided

    @classmethod
    def from_proto(cls, result: pb.Identification) -> Self:
        candidates = [Candidate.from_proto(candidate) for candidate in result.candidates]
        return cls(
            _get_enum_name(pb.Decision, result.decision),
            candidates[0] if result.decision == pb.DECISION_MATCH else None,
            candidates,
            Box.from_proto(result.box),
            Quality.from_proto(result.quality),
            result.fpir,
            result.reason,
            result.reranked,
            result.frames,
            arrays.decode_array(result.tilt) if result.HasField("tilt") else None,
            result.rate_basis,
        )


@dataclass(frozen=True)
class Verification:
    """The result of a 1:1 comparison."""

    is_match: bool
    decision: str
    score: float
    first_pass_score: float
    false_match_probability: float | None
    extrapolated: bool
    box: Box
    quality: Quality
    fmr: float
    reason: str
    reranked: bool
    rate_basis: str

    @classmethod
    def from_proto(cls, response: pb.VerifyResponse) -> Self:
        result = Identification.from_proto(response.result)
        reference = result.candidates[0]
        return cls(
            result.match is not None,
            result.decision,
            reference.score,
            reference.first_pass_score,
            reference.false_match_probability,
            reference.extrapolated,
            result.box,
            result.quality,
            result.fpir,
            result.reason,
            result.reranked,
            result.rate_basis,
        )


@dataclass(frozen=True)
class TrackUpdate:
    """A track's cumulative result after one frame, or that frame's error."""

    camera: str
    track: str
    result: Identification | None
    error: StandoffError | None  # why this frame was unusable

    @classmethod
    def from_proto(cls, update: pb.IdentifyStreamResponse) -> Self:
        if update.error_reason:
            error = build_input_error(update.error_reason, update.error_message)
            return cls(update.camera, update.track, None, error)
        return cls(update.camera, update.track, Identification.from_proto(update.result), None)


@dataclass(frozen=True)
class PhotoResult:
    """The enrollment outcome of one photo."""

    status: str  # "enrolled", "duplicate" or "refused"
    photo_id: int | None
    reason: str
    message: str
    box: Box | None
    quality: Quality | None
    matches_subject_id: str | None
    contradicts_subject: bool
    matches_photo_id: int | None
    conflict: str  # "MISFILED" or "SEVERAL_PEOPLE", also if `insist` overrode it
    conflicting_input_index: int | None
    input_index: int  # in the `photos` argument
    frame_index: int | None  # in a clip's sampled frames
    modality: str
    crop: bytes | None = field(repr=False)  # in a dry run, the JPEG that would be stored

    @classmethod
    def from_proto(cls, photo: pb.PhotoResult) -> Self:
        return cls(
            _get_enum_name(pb.PhotoResult.Status, photo.status),
            photo.photo_id or None,
            photo.reason,
            photo.message,
            Box.from_proto(photo.box) if photo.HasField("box") else None,
            Quality.from_proto(photo.quality) if photo.HasField("quality") else None,
            photo.matches_subject_id or None,
            photo.contradicts_subject,
            photo.matches_photo_id or None,
            photo.conflict,
            _get_optional_field(photo, "conflicting_input_index"),
            photo.input_index,
            _get_optional_field(photo, "frame_index"),
            _get_enum_name(pb.Modality, photo.modality),
            photo.crop or None,
        )


@dataclass(frozen=True)
class Enrollment:
    """The outcomes of an `enroll` call, in the order of its photos."""

    subject_id: str
    photos: list[PhotoResult]
    pseudonym: str  # empty after a dry run for a new subject


@dataclass(frozen=True)
class Detection:
    """A face or body that `detect` found."""

    box: Box
    landmarks: list[tuple[float, float]]  # eyes, nose tip and mouth corners; empty for a body
    confidence: float | None
    quality: Quality
    template: NDArray[Any] | None = field(repr=False, compare=False)
    space: str  # the template space, if there is a template

    @classmethod
    def from_proto(cls, detection: pb.Detection, space: str) -> Self:
        coordinates = [round(value, 1) for value in detection.landmarks]
        return cls(
            Box.from_proto(detection.box),
            list(zip(coordinates[::2], coordinates[1::2], strict=True)),
            _get_optional_field(detection, "confidence"),
            Quality.from_proto(detection.quality),
            arrays.decode_array(detection.template) if detection.HasField("template") else None,
            space,
        )


@dataclass(frozen=True)
class Space:
    """The templates of one model in a gallery."""

    name: str
    modality: str
    templates: int
    ready: bool


@dataclass(frozen=True)
class Gallery:
    """A gallery's settings and size."""

    name: str
    subjects: int
    spaces: list[Space]
    default_fpir: float
    expires_at: datetime | None
    body_lifetime_seconds: float
    review_seconds: float
    sighting_seconds: float
    revision: int

    @classmethod
    def from_proto(cls, gallery: pb.Gallery) -> Self:
        return cls(
            gallery.name,
            gallery.subjects,
            [
                Space(
                    space.name,
                    _get_enum_name(pb.Modality, space.modality),
                    space.templates,
                    space.ready,
                )
                for space in gallery.spaces
            ],
            gallery.default_fpir,
            _parse_expiry(gallery),
            gallery.body_lifetime_seconds,
            gallery.review_seconds,
            gallery.sighting_seconds,
            gallery.revision,
        )


@dataclass(frozen=True)
class Photo:
    """An enrolled photo or an imported template."""

    id: int
    modality: str
    digest: str
    imported: bool
    expires_at: datetime | None


@dataclass(frozen=True)
class Subject:
    """An enrolled person."""

    subject_id: str
    metadata: dict[str, Any]
    photos: list[Photo]
    expires_at: datetime | None
    pseudonym: str
    revision: int

    @classmethod
    def from_proto(cls, subject: pb.Subject) -> Self:
        photos = [
            Photo(
                photo.id,
                _get_enum_name(pb.Modality, photo.modality),
                photo.digest,
                photo.imported,
                _parse_expiry(photo),
            )
            for photo in subject.photos
        ]
        metadata = json.loads(subject.metadata_json or "{}")
        return cls(
            subject.subject_id,
            metadata,
            photos,
            _parse_expiry(subject),
            subject.pseudonym,
            subject.revision,
        )


@dataclass(frozen=True)
class FlaggedPhoto:
    """A stored photo that fails the current enrollment checks."""

    subject_id: str
    photo_id: int
    reason: str
    message: str
    matches_subject_id: str | None
    matches_photo_id: int | None


@dataclass(frozen=True)
class FlaggedPhotos:
    """The flagged photos of a gallery."""

    photos: list[FlaggedPhoto]
    unchecked: int  # photos that the server has not checked yet

    @classmethod
    def from_proto(cls, page: pb.ListFlaggedPhotosResponse) -> Self:
        photos = [
            FlaggedPhoto(
                photo.subject_id,
                photo.photo_id,
                photo.reason,
                photo.message,
                photo.matches_subject_id or None,
                photo.matches_photo_id or None,
            )
            for photo in page.photos
        ]
        return cls(photos, page.unchecked)


class Templates(NamedTuple):
    """Exported templates: one subject id for each row of `vectors`."""

    subject_ids: list[str]
    vectors: NDArray[Any]


@dataclass(frozen=True)
class ModelInfo:
    """A loaded model and its execution provider."""

    role: str
    file: str
    provider: str
    precision: str


@dataclass(frozen=True)
class Info:
    """The version, devices, models and calibrations that a server uses."""

    version: str
    device: str
    index_device: str
    models: list[ModelInfo]
    spaces: dict[str, str]
    calibrations: dict[str, str]
    stale_calibrations: dict[str, str]  # by modality, why it does not fit the models in use
    disabled_models: dict[str, str]  # by role, what is lost with the face encoder in use
    rate_bases: dict[str, str]  # by modality, what its stated rates rest on
    gallery_devices: dict[str, str]  # by gallery, what scans most of its templates: cpu or cuda
    device_fallback: str  # why the server uses the CPU although the gpu extra is installed

    @classmethod
    def from_proto(cls, info: pb.GetInfoResponse) -> Self:
        models = [
            ModelInfo(model.role, model.file, model.provider, model.precision)
            for model in info.models
        ]
        return cls(
            info.version,
            info.device,
            info.index_device,
            models,
            dict(sorted(info.spaces.items())),
            dict(info.calibrations),
            dict(info.stale_calibrations),
            dict(sorted(info.disabled_models.items())),
            dict(info.rate_bases),
            dict(sorted(info.gallery_devices.items())),
            info.device_fallback,
        )


@dataclass(frozen=True)
class Key:
    """An API key's permissions, without its secret."""

    name: str
    roles: list[str]
    galleries: list[str]
    rate_limit: float
    revoked: bool
    deleted_galleries: list[str] = field(default_factory=list)  # no longer accessible

    @classmethod
    def from_proto(cls, key: pb.Key) -> Self:
        return cls(
            key.name,
            list(key.roles),
            list(key.galleries),
            key.rate_limit,
            key.revoked,
            list(key.deleted_galleries),
        )


@dataclass(frozen=True)
class AuditEntry:
    """One entry of the audit log."""

    sequence: int
    time: datetime
    key: str
    action: str
    gallery: str
    purpose: str
    outcome: str
    pseudonyms: list[str]
    request_id: str
    hash: str
    camera: str
    involved: dict[str, list[str]]  # pseudonyms, by their relation to the call
    calls: int
    detail: str
    traced: dict[str, list[str]]  # the part of `involved` that the subject filter selected

    @classmethod
    def from_proto(cls, entry: pb.AuditEntry) -> Self:
        return cls(
            entry.sequence,
            entry.time.ToDatetime(UTC),
            entry.key,
            entry.action,
            entry.gallery,
            entry.purpose,
            entry.outcome,
            list(entry.pseudonyms),
            entry.request_id,
            entry.hash,
            entry.camera,
            {group.how: list(group.pseudonyms) for group in entry.involved},
            entry.calls,
            entry.detail,
            {group.how: list(group.pseudonyms) for group in entry.traced},
        )


@dataclass(frozen=True)
class AuditGallery:
    """A gallery in the audit log. `generation` distinguishes galleries of the same name."""

    name: str
    generation: int
    created_at: datetime | None
    deleted: bool
    deleted_at: datetime | None

    @classmethod
    def from_proto(cls, gallery: pb.AuditGallery) -> Self:
        return cls(
            gallery.name,
            gallery.generation,
            _parse_time(gallery, "created_at"),
            gallery.deleted,
            _parse_time(gallery, "deleted_at"),
        )


@dataclass(frozen=True)
class AuditCheck:
    """The result of verifying the audit log's hash chain."""

    intact: bool
    entries: int
    head: str
    broken_at: int | None
    archived: int

    @classmethod
    def from_proto(cls, response: pb.VerifyAuditResponse) -> Self:
        return cls(
            not response.broken_at,
            response.entries,
            response.head,
            response.broken_at or None,
            response.archived,
        )


@dataclass(frozen=True)
class Review:
    """A match that is retained for a person to check."""

    id: int
    subject_id: str
    time: datetime
    camera: str
    modality: str
    score: float
    false_match_probability: float
    extrapolated: bool
    photo_id: int
    state: str  # "waiting", "confirmed" or "rejected"
    reviewer: str
    note: str
    decided_at: datetime | None
    expires_at: datetime
    gallery: str
    recording: bool
    offset: float | None  # seconds into the recording
    recorded_at: datetime | None

    @classmethod
    def from_proto(cls, review: reviews_pb2.Review) -> Self:
        return cls(
            review.id,
            review.subject_id,
            review.time.ToDatetime(UTC),
            review.camera,
            _get_enum_name(pb.Modality, review.modality),
            review.score,
            review.false_match_probability,
            review.extrapolated,
            review.photo_id,
            reviews_pb2.ReviewState.Name(review.state).removeprefix("REVIEW_STATE_").lower(),
            review.reviewer,
            review.note,
            _parse_time(review, "decided_at"),
            review.expires_at.ToDatetime(UTC),
            review.gallery,
            review.recording,
            _get_optional_field(review, "offset"),
            _parse_time(review, "recorded_at"),
        )


@dataclass(frozen=True)
class SightingRecord:
    """A matched sighting in a gallery's record. `id` is also the id of its review."""

    subject_id: str
    camera: str
    start: datetime | None  # None for a recording with no `recorded_at`
    end: datetime | None
    rejected: bool
    recording: bool
    start_offset: float | None  # seconds into the recording
    end_offset: float | None
    id: int

    @classmethod
    def from_proto(cls, sighting: reviews_pb2.SightingRecord) -> Self:
        return cls(
            sighting.subject_id,
            sighting.camera,
            _parse_time(sighting, "start"),
            _parse_time(sighting, "end"),
            sighting.rejected,
            sighting.recording,
            _get_optional_field(sighting, "start_offset"),
            _get_optional_field(sighting, "end_offset"),
            sighting.id,
        )


@dataclass(frozen=True)
class PhotoCrop:
    """The JPEG crop of an enrolled photo."""

    photo_id: int
    crop: bytes = field(repr=False)


@dataclass(frozen=True)
class Comparison:
    """A review, with the probe crop and the enrolled crops to compare."""

    review: Review
    picture: bytes | None = field(repr=False)
    photos: list[PhotoCrop]
    metadata: dict[str, Any]

    @classmethod
    def from_proto(cls, response: reviews_pb2.GetReviewResponse) -> Self:
        return cls(
            Review.from_proto(response.review),
            response.picture or None,
            [PhotoCrop(photo.photo_id, photo.crop) for photo in response.photos],
            json.loads(response.metadata_json or "{}"),
        )


@dataclass(frozen=True)
class CameraReviews:
    """The review counts of one camera, by state."""

    camera: str
    waiting: int
    confirmed: int
    rejected: int
    last_match_at: datetime
    gallery: str


@dataclass(frozen=True)
class ReviewSummary:
    """The review counts of a gallery, in total and by camera."""

    waiting: int
    confirmed: int
    rejected: int
    cameras: list[CameraReviews]

    @classmethod
    def from_proto(cls, response: reviews_pb2.SummarizeReviewsResponse) -> Self:
        cameras = [
            CameraReviews(
                counts.camera,
                counts.waiting,
                counts.confirmed,
                counts.rejected,
                counts.last_match_at.ToDatetime(UTC),
                counts.gallery,
            )
            for counts in response.cameras
        ]
        return cls(
            sum(camera.waiting for camera in cameras),
            sum(camera.confirmed for camera in cameras),
            sum(camera.rejected for camera in cameras),
            cameras,
        )


@dataclass(frozen=True)
class WatchedCamera:
    """A camera that has reported its state, or is connected to the replica."""

    gallery: str
    camera: str
    connected_at: datetime | None  # None unless it is connected to this replica
    frames: int
    state: str  # "up", "down", "overloaded", "frozen" or "dark"
    state_detail: str
    last_frame_at: datetime | None

    @classmethod
    def from_proto(cls, camera: reviews_pb2.WatchedCamera) -> Self:
        return cls(
            camera.gallery,
            camera.camera,
            _parse_time(camera, "connected_at"),
            camera.frames,
            watch_pb2.CameraState.Name(camera.state).removeprefix("CAMERA_STATE_").lower(),
            camera.state_detail,
            _parse_time(camera, "last_frame_at"),
        )


@dataclass(frozen=True)
class Status:
    """A replica's load, and the cameras' states."""

    workers: int
    calls: int
    call_limit: int
    cameras: list[WatchedCamera]

    @classmethod
    def from_proto(cls, response: reviews_pb2.GetStatusResponse) -> Self:
        cameras = [WatchedCamera.from_proto(camera) for camera in response.cameras]
        return cls(response.workers, response.calls, response.call_limit, cameras)
