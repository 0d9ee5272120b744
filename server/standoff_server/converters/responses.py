"""Conversion of internal types to the response messages that several RPCs share."""

from datetime import UTC, datetime
from typing import Any

from standoff import arrays
from standoff.v1 import standoff_pb2 as pb
from standoff_models.arrays import Floats
from standoff_models.encoding.quality import QualityScores
from standoff_models.errors import InputError
from standoff_models.matching.searches import MatchDecision
from standoff_models.modalities import Modality
from standoff_server.converters.requests import MODALITY_BY_NUMBER
from standoff_server.converters.results import IdentificationResult, ResolvedCandidate
from standoff_server.store.repositories.subjects import SubjectRecord

_NUMBER_BY_MODALITY = {str(modality): number for number, modality in MODALITY_BY_NUMBER.items()}
NUMBER_BY_DECISION = {
    decision: pb.Decision.Value(f"DECISION_{decision.name}") for decision in MatchDecision
}


def get_modality_number(modality: str) -> Any:
    """Return the `Modality` enum value for a modality's name."""
    return _NUMBER_BY_MODALITY[modality]


def build_timestamp(unix_time: float | None) -> Any:
    """Convert Unix time to a value for a `Timestamp` field. None leaves the field unset."""
    return None if unix_time is None else datetime.fromtimestamp(unix_time, UTC)


def build_box(box: Floats) -> pb.Box:
    """Convert an (x, y, width, height) array."""
    x, y, width, height = box.tolist()
    return pb.Box(x=x, y=y, width=width, height=height)


def build_quality(quality: QualityScores) -> pb.Quality:
    return pb.Quality(
        overall=quality.overall,
        size=quality.size,
        sharpness=quality.sharpness,
        yaw=quality.yaw,
        roll=quality.roll,
        turbulence=quality.turbulence,
    )


def build_candidate(candidate: ResolvedCandidate) -> pb.Candidate:
    scored, subject = candidate.scored, candidate.subject
    face_scores = (
        score for modality, score in scored.modality_scores.items() if modality is not Modality.BODY
    )
    return pb.Candidate(
        subject_id=subject.name if subject else "",
        score=scored.score,
        first_pass_score=scored.first_pass_score,
        false_match_probability=scored.false_match_probability,
        extrapolated=scored.extrapolated,
        metadata_json=subject.metadata if subject else "",
        photo_id=candidate.photo_id,
        crop=candidate.crop,
        face_score=next(face_scores, None),
        body_score=scored.modality_scores.get(Modality.BODY),
        evidence=get_modality_number(scored.modality),
    )


def build_identification(result: IdentificationResult) -> pb.Identification:
    return pb.Identification(
        decision=NUMBER_BY_DECISION[result.decision],
        candidates=map(build_candidate, result.candidates),
        box=build_box(result.probe.best_frame.box),
        quality=build_quality(result.probe.best_frame.quality),
        fpir=result.target_fpir,
        reason=result.reason,
        reranked=result.reranked,
        rate_basis=result.rate_basis,
        frames=result.probe.frame_count,
        tilt=None if result.tilt_field is None else arrays.encode_array(result.tilt_field),
    )


def build_probe_error(error: InputError) -> pb.ProbeAnswer:
    """Build the IdentifyMany entry for a probe that could not be used."""
    return pb.ProbeAnswer(error_reason=error.reason, error_message=str(error))


def build_subject(subject: SubjectRecord) -> pb.Subject:
    return pb.Subject(
        subject_id=subject.name,
        metadata_json=subject.metadata,
        photos=[
            pb.Photo(
                id=photo.id,
                modality=get_modality_number(photo.kind),
                digest=photo.digest.hex(),
                imported=photo.imported,
                expires_at=build_timestamp(photo.expires_at),
            )
            for photo in subject.photos
        ],
        expires_at=build_timestamp(subject.expires_at),
        pseudonym=subject.pseudonym,
        revision=subject.record_id,
    )
