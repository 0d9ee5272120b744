"""The Standoff SDK."""

from standoff.cameras.sightings import GalleryMatch, Gap, HealthEvent, Sighting
from standoff.cameras.sources import SourceError
from standoff.client import AsyncClient, Client
from standoff.connection import Tls
from standoff.errors import (
    AlreadyExistsError,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    NoFaceError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
    StandoffError,
    UnauthenticatedError,
    UnavailableError,
)
from standoff.inputs import NEVER, Clip, Frame, Stokes, TrackFrame
from standoff.local_server import embedded
from standoff.results import (
    Box,
    Candidate,
    Comparison,
    Detection,
    Enrollment,
    Gallery,
    Identification,
    Quality,
    Review,
    ReviewSummary,
    SightingRecord,
    Subject,
    TrackUpdate,
    Verification,
)
from standoff.video import read_video

__all__ = [
    "NEVER",
    "AlreadyExistsError",
    "AsyncClient",
    "Box",
    "Candidate",
    "Client",
    "Clip",
    "Comparison",
    "DeadlineExceededError",
    "Detection",
    "Enrollment",
    "FailedPreconditionError",
    "Frame",
    "Gallery",
    "GalleryMatch",
    "Gap",
    "HealthEvent",
    "Identification",
    "InvalidArgumentError",
    "NoFaceError",
    "NotFoundError",
    "PermissionDeniedError",
    "Quality",
    "ResourceExhaustedError",
    "Review",
    "ReviewSummary",
    "Sighting",
    "SightingRecord",
    "SourceError",
    "StandoffError",
    "Stokes",
    "Subject",
    "Tls",
    "TrackFrame",
    "TrackUpdate",
    "UnauthenticatedError",
    "UnavailableError",
    "Verification",
    "embedded",
    "read_video",
]
