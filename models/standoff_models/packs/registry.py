"""The model registry: the model for each role, with operator packs overriding the built-in one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from standoff_models.errors import ModelError, ModelNotDownloadedError
from standoff_models.modalities import Modality
from standoff_models.packs.calibration import (
    RANKING_VERSION,
    RULE_VERSION,
    Calibration,
    CalibrationBasis,
    CosineCalibration,
    ModelChecksums,
)
from standoff_models.packs.files import (
    OFFLINE_INSTRUCTIONS,
    describe_hub_file,
    download_hub_file,
    find_cached_file,
    verify_file,
)
from standoff_models.packs.manifest import ModelSpec, Preprocessing, overlay_roles, read_manifest
from standoff_models.packs.roles import Role, Task

BUILTIN_DIRECTORY = Path(__file__).parent.parent / "builtin"
_ENCODER_CHANGE_LOSSES = {
    Role.FACE_ADAPTER: "long-range faces are unwarped, but not deblurred or adapted",
    Role.THERMAL_ADAPTER: "thermal probes are not adapted, so seldom match visible photos",
    Role.POLARIMETRIC_ADAPTER: "polarimetric probes are not adapted, so seldom match",
    Role.FACE_EMBEDDING_CHECKS: "distorted photos are not detected",
}


@dataclass(frozen=True)
class RegistryEntry:
    """A model, and the directory of the pack that defines it."""

    model: ModelSpec
    directory: Path


def _format_weights_name(encoder: ModelSpec) -> str:
    return f"{encoder.space}@{encoder.sha256[:8]}"


@cache
def _load_builtin_preprocessing() -> dict[str, Preprocessing]:
    """Return the preprocessing of each built-in encoder, keyed by `_format_weights_name`."""
    return {
        _format_weights_name(model): model.preprocessing
        for model in read_manifest(BUILTIN_DIRECTORY).models
        if model.role.task is Task.ENCODER
    }


def _format_space_name(encoder: ModelSpec) -> str:
    """Return the template space name, which identifies both weights and preprocessing."""
    name = _format_weights_name(encoder)
    if _load_builtin_preprocessing().get(name) == encoder.preprocessing:
        return name
    return f"{name}+{encoder.preprocessing.checksum[:6]}"


def _format_legacy_space_name(encoder: ModelSpec) -> str | None:
    """Return the space name that format 1 stored for `encoder`.

    Return None for built-in weights, whose name still denotes the built-in preprocessing.
    """
    name = _format_weights_name(encoder)
    return None if name in _load_builtin_preprocessing() else name


class ModelRegistry:
    """Resolves roles to models and calibrations, without loading any. Later packs override."""

    def __init__(
        self,
        packs: Sequence[Path] = (),
        models_directory: Path | None = None,
        *,
        may_download: bool = True,
    ) -> None:
        self.models_directory, self._may_download = models_directory, may_download
        self.entries: dict[Role, RegistryEntry] = {}
        manifests = {path: read_manifest(path) for path in (BUILTIN_DIRECTORY, *packs)}
        for directory, manifest in manifests.items():
            overrides = {
                model.role: RegistryEntry(model.drop_outdated_ranges(), directory)
                for model in manifest.models
            }
            if Role.FACE_DETECTOR in overrides:
                self.entries.pop(Role.THERMAL_DETECTOR, None)
            self.entries = overlay_roles(self.entries, overrides)
        self.disabled_models: dict[Role, str] = {}  # what is lost with each, for the operator
        self._remove_incompatible_models()
        self._spaces = {
            role: _format_space_name(entry.model)
            for role, entry in self.entries.items()
            if role.task in (Task.ENCODER, Task.GALLERY_ENCODER)
        }
        self._gallery_roles = {
            modality: self.find_role(modality, Task.GALLERY_ENCODER)
            or (Role.BODY_ENCODER if modality is Modality.BODY else Role.FACE_ENCODER)
            for modality in Modality
        }
        self.calibrations: dict[Modality, Calibration] = {}
        self.stale_calibrations: dict[Modality, str] = {}  # why the last calibration was rejected
        for manifest in manifests.values():
            for modality, calibration in manifest.calibration.items():
                self._register_calibration(modality, calibration, manifest.name)

    def _register_calibration(
        self, modality: Modality, calibration: Calibration | CosineCalibration, pack_name: str
    ) -> None:
        """Use `calibration` if it matches the models, or else record why it is stale."""
        mismatch = calibration.describe_mismatch(self.get_calibration_basis(modality))
        if isinstance(calibration, Calibration) and not mismatch:
            self.calibrations[modality] = calibration
            self.stale_calibrations.pop(modality, None)
            return
        fallback = self.calibrations.get(modality)
        effect = (
            f"{fallback.source!r} is used instead"
            if fallback
            else "each gallery's own scores are used instead"
        )
        self.stale_calibrations[modality] = (
            f"{calibration.source!r} in pack {pack_name!r} no longer fits: {mismatch}. "
            f"Until standoff calibrate is run again, {effect}"
        )

    def _remove_incompatible_models(self) -> None:
        """Remove built-in models for another encoder's space. Raise for an operator's model."""
        encoder = self.entries[Role.FACE_ENCODER].model
        space = _format_space_name(encoder)
        for role, entry in list(self.entries.items()):
            if role not in _ENCODER_CHANGE_LOSSES or entry.model.space == space:
                continue
            if entry.directory == BUILTIN_DIRECTORY:
                del self.entries[role]
                self.disabled_models[role] = _ENCODER_CHANGE_LOSSES[role]
            elif entry.model.space != _format_legacy_space_name(encoder):
                raise ModelError(
                    f"the {role} in {entry.directory} is for template space "
                    f"{entry.model.space!r}, but the encoder's is {space!r}"
                )

    def find_role(self, modality: Modality, task: Task) -> Role | None:
        """Return the role for `modality` and `task`, or None if it has no model."""
        return next(
            (role for role in self.entries if (role.modality, role.task) == (modality, task)), None
        )

    def get_preprocessing(self, role: Role) -> Preprocessing:
        """Return the preprocessing of `role`, or of its base role if it has one."""
        return self.entries[role.base_role or role].model.preprocessing

    def get_probe_role(self, modality: Modality) -> Role:
        """Return the role that encodes a good-quality probe of `modality`."""
        role = self.find_role(modality, Task.ENCODER) or self.find_role(modality, Task.ADAPTER)
        return role or Role.FACE_ENCODER

    def get_gallery_role(self, modality: Modality) -> Role:
        """Return the role that encodes the gallery photos for probes of `modality`."""
        return self._gallery_roles[modality]

    def get_space(self, role: Role) -> str:
        """Return the name of the template space of the encoder `role`."""
        return self._spaces[role]

    def get_search_space(self, modality: Modality) -> str:
        """Return the name of the template space that probes of `modality` search."""
        space = self.get_space(self.get_gallery_role(modality))
        # The face encoder also encodes thermal photos, but not comparably with visible ones.
        return f"{space}+thermal" if modality is Modality.THERMAL_TO_THERMAL else space

    def get_gallery_spaces(self, gallery_modality: Modality) -> dict[str, Role]:
        """Return the role for each space in which such a photo is enrolled, its own space first."""
        return {
            self.get_search_space(modality): self.get_gallery_role(modality)
            for modality in Modality
            if modality.gallery_modality is gallery_modality
        }

    @property
    def renamed_spaces(self) -> dict[str, str]:
        """The current name of each space that database format 1 named by its weights alone."""
        return {
            legacy_name: space
            for role, space in self._spaces.items()
            if (legacy_name := _format_legacy_space_name(self.entries[role].model))
        }

    def get_calibration_basis(self, modality: Modality) -> CalibrationBasis:
        """Return the versions and checksums that a calibration of `modality` must match."""
        probe_role = self.get_probe_role(modality)
        used_roles = {probe_role.base_role, probe_role, self.get_gallery_role(modality)}
        if modality is Modality.THERMAL_TO_THERMAL:
            used_roles.add(Role.THERMAL_DETECTOR)
        models = {
            role: ModelChecksums(
                weights=entry.model.sha256[:16],
                preprocessing=self.get_preprocessing(role).checksum[:16],
                front=entry.model.front.sha256[:16] if entry.model.front else None,
                crowds=entry.model.crowds.sha256[:16] if entry.model.crowds else None,
            )
            for role, entry in self.entries.items()
            # The body detector only proposes boxes, as a caller's own detector would.
            if (role.modality is modality or role in used_roles)
            and role is not Role.BODY_DETECTOR
            and not role.is_input_check
        }
        return CalibrationBasis(rule=RULE_VERSION, ranking=RANKING_VERSION, models=models)

    def get_cohort_centroids_path(self, modality: Modality) -> Path | None:
        """Return the verified cohort centroids file for the search space of `modality`, if any."""
        if modality is Modality.THERMAL_TO_THERMAL:
            return None  # The encoder's centroids were computed from visible faces only.
        entry = self.entries[self.get_gallery_role(modality)]
        return entry.model.crowds.resolve_path(entry.directory) if entry.model.crowds else None

    def _find_hub_file(self, model: ModelSpec) -> Path | None:
        """Return the local path of a hub model: in `models_directory`, or else in the hub cache."""
        if self.models_directory and (path := self.models_directory / model.file).is_file():
            return path
        return None if self._requires_models_directory(model) else find_cached_file(model)

    def _requires_models_directory(self, model: ModelSpec) -> bool:
        # A directory with only the face models does not prevent the body models' download.
        return self.models_directory is not None and model.role.modality is not Modality.BODY

    def resolve_weights(self, entry: RegistryEntry) -> Path:
        """Return the verified weights file of `entry`, downloading it from the hub if needed."""
        model = entry.model
        if model.hub is None:
            return model.resolve_path(entry.directory)
        if path := self._find_hub_file(model):
            return verify_file(path, model.sha256)
        cause = f"{describe_hub_file(model)} is not in {self.models_directory}"
        if not self._requires_models_directory(model):
            if not self._may_download:
                raise ModelNotDownloadedError(model.role.value)
            try:
                return download_hub_file(model)
            except ModelError as error:
                cause = str(error)
        # Name the modality's other missing files, so that the operator can fetch them at once.
        also_missing = [
            describe_hub_file(other)
            for other in self.hub_models
            if other != model
            and other.role.modality is model.role.modality
            and not self._find_hub_file(other)
        ]
        if also_missing:
            cause += f"; also missing: {', '.join(also_missing)}"
        raise ModelError(f"{cause}. {OFFLINE_INSTRUCTIONS}")

    @property
    def hub_models(self) -> list[ModelSpec]:
        """The models whose weights are hosted on the Hugging Face hub."""
        return [entry.model for entry in self.entries.values() if entry.model.hub]
