"""The encoded form of an enrollment photo. The API process imports it, so it loads no model."""

from dataclasses import dataclass

from standoff_models.arrays import Floats
from standoff_models.encoding.quality import QualityScores


@dataclass(frozen=True)
class EnrollmentPhoto:
    """The encoded form of a photo that passed the enrollment checks."""

    templates: dict[str, Floats]  # by template space, the modality's own first
    crop: bytes
    box: Floats
    quality: QualityScores
