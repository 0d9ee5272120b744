"""The roles that a model can have in a pack."""

from enum import StrEnum
from typing import Self

from standoff_models.modalities import Modality


class Task(StrEnum):
    DETECTOR = "detector"
    ENCODER = "encoder"
    GALLERY_ENCODER = "gallery_encoder"  # the visible-light encoder of a cross-spectral pair
    ADAPTER = "adapter"  # maps a probe into the face encoder's space
    TILT = "tilt"
    QUALITY = "quality"
    SPECTRUM = "spectrum"  # classifies a chip as thermal or visible
    EMBEDDING_CHECKS = "embedding_checks"  # arrays that classify the encoder's embeddings


class Role(StrEnum):
    """A modality and a task, serialized in a manifest as, for example, `face_encoder`."""

    modality: Modality
    task: Task

    def __new__(cls, modality: Modality, task: Task) -> Self:
        role = str.__new__(cls, f"{modality}_{task}")
        role._value_, role.modality, role.task = f"{modality}_{task}", modality, task
        return role

    FACE_DETECTOR = Modality.FACE, Task.DETECTOR
    FACE_ENCODER = Modality.FACE, Task.ENCODER
    FACE_ADAPTER = Modality.FACE, Task.ADAPTER
    FACE_TILT = Modality.FACE, Task.TILT
    FACE_QUALITY = Modality.FACE, Task.QUALITY
    BODY_DETECTOR = Modality.BODY, Task.DETECTOR
    FACE_SPECTRUM = Modality.FACE, Task.SPECTRUM
    FACE_EMBEDDING_CHECKS = Modality.FACE, Task.EMBEDDING_CHECKS
    BODY_ENCODER = Modality.BODY, Task.ENCODER
    BODY_TILT = Modality.BODY, Task.TILT
    THERMAL_DETECTOR = Modality.THERMAL, Task.DETECTOR
    THERMAL_ADAPTER = Modality.THERMAL, Task.ADAPTER
    THERMAL_ENCODER = Modality.THERMAL, Task.ENCODER
    THERMAL_GALLERY_ENCODER = Modality.THERMAL, Task.GALLERY_ENCODER
    POLARIMETRIC_ADAPTER = Modality.POLARIMETRIC, Task.ADAPTER
    POLARIMETRIC_ENCODER = Modality.POLARIMETRIC, Task.ENCODER
    POLARIMETRIC_GALLERY_ENCODER = Modality.POLARIMETRIC, Task.GALLERY_ENCODER

    @classmethod
    def from_parts(cls, modality: Modality, task: Task) -> Role:
        return next(role for role in cls if (role.modality, role.task) == (modality, task))

    @property
    def base_role(self) -> Role | None:
        """The role to whose weights this role's deltas are added, or None for full weights."""
        if self is Role.THERMAL_DETECTOR:
            return Role.FACE_DETECTOR
        return Role.FACE_ENCODER if self.task is Task.ADAPTER else None

    @property
    def has_variable_input_size(self) -> bool:
        """Whether the network takes images of any size, not only of its preprocessing's size."""
        return self in (Role.FACE_DETECTOR, Role.THERMAL_DETECTOR)

    @property
    def is_network(self) -> bool:
        """Whether the role's model runs on images, rather than being plain arrays."""
        return self.task is not Task.EMBEDDING_CHECKS

    @property
    def is_input_check(self) -> bool:
        """Whether the role only rejects inputs, and so changes no score."""
        return self.task in (Task.SPECTRUM, Task.EMBEDDING_CHECKS)

    @property
    def produces_templates(self) -> bool:
        return self.task in (Task.ENCODER, Task.GALLERY_ENCODER, Task.ADAPTER)
