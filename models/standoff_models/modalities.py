"""Probe modalities, and the gallery modality that each is compared with."""

from enum import StrEnum


class Modality(StrEnum):
    FACE = "face"
    BODY = "body"
    THERMAL = "thermal"
    POLARIMETRIC = "polarimetric"
    THERMAL_TO_THERMAL = "thermal_to_thermal"  # a thermal probe, against thermal photos only

    @property
    def gallery_modality(self) -> Modality:
        """The modality of the gallery photos that a probe of this modality is compared with."""
        if self is Modality.THERMAL_TO_THERMAL:
            return Modality.THERMAL
        return self if self is Modality.BODY else Modality.FACE

    @property
    def is_enrollable(self) -> bool:
        """Whether photos of this modality can be enrolled."""
        return any(modality.gallery_modality is self for modality in Modality)

    @property
    def is_cross_spectral(self) -> bool:
        """Whether this is an infrared probe compared with visible-light photos."""
        return self in (Modality.THERMAL, Modality.POLARIMETRIC)

    @property
    def search_modalities(self) -> tuple[Modality, ...]:
        """The modalities in which such a probe searches a gallery, most accurate first."""
        return (Modality.THERMAL_TO_THERMAL, self) if self is Modality.THERMAL else (self,)
