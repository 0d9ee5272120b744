"""The pack manifest's schema, and functions to read and update it. Field names are JSON keys."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, ValidationError, model_validator

from standoff_models.errors import ModelError
from standoff_models.modalities import Modality
from standoff_models.packs.calibration import Calibration, CosineCalibration, StrictModel
from standoff_models.packs.files import compute_sha256, verify_file
from standoff_models.packs.roles import Role, Task

MANIFEST_FILENAME = "manifest.json"
MANIFEST_FORMAT = 2
# The version of the rule by which int8 ranges are measured. Rule 1 clipped the input's gray levels.
INT8_RULE = 2


class Provenance(StrictModel):
    """The command that wrote a file, its source commit, and the checksum of its input data."""

    command: str
    commit: str
    data_sha256: str


class FileSpec(StrictModel):
    """The name and checksum of a file in a pack."""

    file: str
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    provenance: Provenance | None = None

    @classmethod
    def from_path(cls, path: Path) -> FileSpec:
        return FileSpec(file=path.name, sha256=compute_sha256(path))

    def resolve_path(self, directory: Path) -> Path:
        """Return the file's path in `directory`, after verifying its checksum."""
        return verify_file(directory / self.file, self.sha256)


class Preprocessing(StrictModel):
    """A network's input format: (pixel - mean) / std for pixels in [0, 255], as (N, 3, H, W)."""

    height: Annotated[int, Field(ge=32, le=1536)] = 112
    width: Annotated[int, Field(ge=32, le=1536)] = 112
    channels: Literal["rgb", "bgr"] = "rgb"
    mean: tuple[float, float, float] = (0, 0, 0)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (1, 1, 1)

    @property
    def checksum(self) -> str:
        numbers = (self.height, self.width, *self.mean, *self.std)
        text = " ".join([self.channels, *(f"{number:.6g}" for number in numbers)])
        return hashlib.sha256(text.encode()).hexdigest()


class ModelSpec(FileSpec):
    """A model's weights file, role and auxiliary files."""

    role: Role
    licence: str
    hub: str | None = None
    revision: str | None = None  # the commit of `hub`; by default, its main branch
    space: str | None = None
    preprocessing: Preprocessing = Preprocessing()
    batched: bool = False
    int8_ranges: FileSpec | None = None
    int8_rule: int = 1  # Unless it is `INT8_RULE`, the ranges are ignored: the model runs in float.
    front: FileSpec | None = None  # an adapter's image-to-image network, run before the encoder
    crowds: FileSpec | None = None  # an encoder's cohort centroids; see calibration.centroids
    person_class: NonNegativeInt = 1  # a body detector's class index for a person
    class_activation: Literal["softmax", "sigmoid"] = "softmax"  # of a body detector's logits

    @model_validator(mode="after")
    def _require_space(self) -> Self:
        if self.role.produces_templates and not self.space:
            raise ValueError(f"role {self.role} requires a template space in the field 'space'")
        return self

    def drop_outdated_ranges(self) -> Self:
        """Return this model, without its int8 ranges if they were measured by another rule."""
        if self.int8_rule == INT8_RULE:
            return self
        return self.model_copy(update={"int8_ranges": None})


class Manifest(StrictModel):
    """The contents of manifest.json. Pydantic copies the mutable defaults per instance."""

    format: Literal[1, 2]
    name: str
    models: list[ModelSpec] = []  # noqa: RUF012
    calibration: dict[Modality, Calibration | CosineCalibration] = {}  # noqa: RUF012


def format_validation_error(error: ValidationError) -> str:
    """Format `error` as one line that names each invalid field."""
    return "; ".join(
        f"{'.'.join(map(str, item['loc'])) or 'file'}: {item['msg']}" for item in error.errors()
    )


def read_manifest(directory: Path) -> Manifest:
    """Read and validate the manifest of the pack in `directory`, or raise ModelError."""
    path = directory / MANIFEST_FILENAME
    try:
        return Manifest.model_validate_json(path.read_text("utf-8-sig"))
    except ValidationError as error:
        details = format_validation_error(error)
        raise ModelError(f"{path} is not a valid manifest: {details}") from None
    except (OSError, UnicodeError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None


def add_to_pack(
    directory: Path,
    models: Sequence[ModelSpec] = (),
    calibration: Mapping[Modality, Calibration] | None = None,
) -> None:
    """Write `models` and `calibration` to the manifest in `directory`, creating it if needed.

    They replace any existing entries for the same roles and modalities.
    """
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / MANIFEST_FILENAME
    if path.exists():
        manifest = read_manifest(directory)
    else:
        manifest = Manifest(format=MANIFEST_FORMAT, name=directory.resolve().name)
    models_by_role = overlay_roles(
        {model.role: model for model in manifest.models}, {model.role: model for model in models}
    )
    changes = {
        "format": MANIFEST_FORMAT,
        "models": [*models_by_role.values()],
        "calibration": {**manifest.calibration, **(calibration or {})},
    }
    text = manifest.model_copy(update=changes).model_dump_json(indent=1, exclude_defaults=True)
    text = re.sub(r"\n +(?=[-\d])|(?<=\d)\n +(?=\])", " ", text)  # One line per list of numbers.
    path.write_text(text + "\n", "utf-8")


def overlay_roles[T](base: Mapping[Role, T], overrides: Mapping[Role, T]) -> dict[Role, T]:
    """Return `base` updated with `overrides`.

    An infrared modality has either an adapter or a pair of encoders, so each replaces the other.
    """
    replaced_modalities = {
        role.modality
        for role in overrides
        if role.task in (Task.ADAPTER, Task.GALLERY_ENCODER) and role.modality is not Modality.FACE
    }
    retained = {
        role: item
        for role, item in base.items()
        if not (role.modality in replaced_modalities and role.produces_templates)
    }
    return {**retained, **overrides}
