"""The settings of a watcher, from its flags and its site file. Errors name the offending key."""

import argparse
import difflib
import json
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
)

from standoff.cameras.addresses import parse_scheme, redact_address
from standoff.cameras.settings import DEFAULT_FRAME_RATE, CameraSettings, build_annotation_path
from standoff.errors import InvalidArgumentError
from standoff.sites import mqtt, webhook

_MAX_FILE_BYTES = 2**20
_CONNECTION_KEYS = ("server", "ca", "cert", "key", "plaintext", "timeout", "purpose")


def expand_env_reference(text: str) -> str:
    """Return the environment variable's value if `text` is `env:NAME`, or else `text`."""
    if not text.startswith("env:"):
        return text
    if not (value := os.environ.get(text.removeprefix("env:"), "").strip()):
        raise ValueError(f"{redact_address(text)}: environment variable is not set")
    return value


def _resolve_path(value: Any, info: ValidationInfo) -> Any:
    """Resolve a path against the directory in the validation context."""
    if not isinstance(value, str | Path):
        raise ValueError(f"expected a path in quotes, got {value!r}")
    return Path(info.context or "") / Path(value).expanduser()


def _parse_source(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str):
        return value
    text = expand_env_reference(value)
    if text.isdecimal():
        return int(text)
    is_path = not parse_scheme(text) and redact_address(text) == text
    return str(_resolve_path(text, info)) if is_path else text


def _check_box(box: list[float]) -> list[float]:
    if len(box) != 4 or min(box[2:]) < 1:
        raise ValueError(f"expected [x, y, width, height] of at least one pixel, got {box}")
    return box


def _check_rotation(degrees: int) -> int:
    if degrees % 90:
        raise ValueError(f"expected 0, 90, 180 or 270, got {degrees}")
    return degrees


def _check_listen_address(address: str) -> str:
    match = re.fullmatch(r".+:(\d{1,5})", address)
    if not match or int(match[1]) > 65535:
        raise ValueError(f"expected HOST:PORT, got {redact_address(address)!r}")
    return address


def _wrap_single_name(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _wrap_single_box(value: Any) -> Any:
    return (
        [value] if isinstance(value, list) and value and not isinstance(value[0], list) else value
    )


def _parse_time(value: Any) -> Any:
    return datetime.fromisoformat(value) if isinstance(value, str) else value


_Path = Annotated[Path, BeforeValidator(_resolve_path)]
_Box = Annotated[list[float], AfterValidator(_check_box)]
_Reference = Annotated[str, AfterValidator(expand_env_reference)]
_WebhookUrl = Annotated[_Reference, AfterValidator(webhook.check_url)]
_MqttUrl = Annotated[_Reference, AfterValidator(mqtt.check_url)]


class SharedOptions(BaseModel):
    """The keys that a camera's table may set, and the top level may set for all cameras."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    galleries: Annotated[list[str], BeforeValidator(_wrap_single_name)] = Field(
        ["default"], min_length=1, max_length=16
    )
    fpir: float | None = Field(None, gt=0, lt=1)
    modality: Literal["face", "thermal"] = "face"
    region: _Box | None = None
    exclude: Annotated[list[_Box], BeforeValidator(_wrap_single_box)] = Field([], max_length=64)
    min_face: float | None = Field(None, ge=12, le=10_000)
    frame_rate: float = Field(DEFAULT_FRAME_RATE, ge=1)
    rotate: Annotated[int, AfterValidator(_check_rotation)] | None = None
    bodies: bool = False
    camera_ca: _Path | None = None
    recorded_at: Annotated[datetime, BeforeValidator(_parse_time)] | None = None
    annotate: _Path | None = None
    webhook: _WebhookUrl | None = None
    mqtt: _MqttUrl | None = None
    mqtt_ca: _Path | None = None
    server: _Reference | None = None
    ca: _Path | None = None
    cert: _Path | None = None
    key: _Path | None = None
    plaintext: bool = False
    timeout: float = Field(30, gt=0)
    purpose: str = ""


class CameraOptions(SharedOptions):
    """One `[cameras.NAME]` table."""

    source: Annotated[Any, BeforeValidator(_parse_source)]

    def build_settings(self, name: str) -> CameraSettings:
        names = {field.name for field in fields(CameraSettings)}
        return CameraSettings(name, **{key: value for key, value in self if key in names})

    def get_connection_options(self) -> tuple[tuple[str, Any], ...]:
        return tuple((key, getattr(self, key)) for key in _CONNECTION_KEYS)


class WatcherOptions(SharedOptions):
    """The top level, which adds the keys that concern the whole process."""

    state_directory: _Path | None = None
    metrics_listen: Annotated[str, AfterValidator(_check_listen_address)] | None = None
    json_output: bool = Field(False, alias="json")


@dataclass(frozen=True)
class SiteConfig:
    options: WatcherOptions
    cameras: dict[str, CameraOptions]


def _list_keys(model: type[BaseModel]) -> list[str]:
    return [field.alias or name for name, field in model.model_fields.items()]


def _normalize_keys(table: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Accept each key as its flag is spelled too: `min-face`, and `gallery` for `galleries`."""
    normalized: dict[str, Any] = {}
    for key, value in table.items():
        name = "galleries" if key == "gallery" else key.replace("-", "_")
        if name in normalized:
            raise InvalidArgumentError(f"{prefix}{key}: {name} is set twice")
        normalized[name] = value
    return normalized


def _validate_table[T: BaseModel](
    model: type[T], table: Mapping[str, Any], prefix: str, directory: Path | None
) -> T:
    """Validate `table`. The message names the key, and no value that may be a credential."""
    try:
        return model.model_validate(table, context=directory)
    except ValidationError as error:
        problem = max(error.errors(), key=lambda item: item["type"] == "extra_forbidden")
    key, message = str(problem["loc"][0]), problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        suggestions = difflib.get_close_matches(key, [*_list_keys(model), "cameras"], 1)
        message = "unknown key" + "".join(f"; did you mean {name}?" for name in suggestions)
        if key in _list_keys(WatcherOptions):
            message = "this key belongs at the top of the file, before the first table"
    elif problem["type"] == "missing":
        message = "this key is required"
    elif problem["type"] != "value_error":
        message = f"{message[0].lower()}{message[1:]}, got {redact_address(repr(problem['input']))}"
    raise InvalidArgumentError(f"{prefix}{key}: {message}")


def build_config(
    args: argparse.Namespace, document: Mapping[str, Any], directory: Path | None = None
) -> SiteConfig:
    """Combine the flags, the top level of `document` and each camera's table; the last one wins.

    Relative paths in `document` are resolved against `directory`.
    """
    flags = {key: getattr(args, key) for key in _list_keys(WatcherOptions)}
    given_flags = {key: value for key, value in flags.items() if value is not None}
    top_level = _normalize_keys(document, "")
    tables = top_level.pop("cameras", {})
    options = _validate_table(WatcherOptions, given_flags, "", None)
    overrides = _validate_table(WatcherOptions, top_level, "", directory)
    options = options.model_copy(update=overrides.model_dump(exclude_unset=True))
    if not isinstance(tables, dict) or not tables:
        raise InvalidArgumentError("cameras: expected at least one [cameras.NAME] table")
    shared = options.model_dump(include=set(SharedOptions.model_fields))
    cameras = {}
    for name, table in tables.items():
        prefix = f"cameras.{name}." if directory else ""
        if not isinstance(table, dict):
            raise InvalidArgumentError(f"cameras.{name}: expected a [cameras.NAME] table")
        camera = _validate_table(CameraOptions, _normalize_keys(table, prefix), prefix, directory)
        if isinstance(camera.source, bool) or not isinstance(camera.source, str | int):
            raise InvalidArgumentError(f"{prefix}source: expected one URL, path or device index")
        inherited = {key: shared[key] for key in shared.keys() - camera.model_fields_set}
        if inherited.get("annotate") and (directory or len(tables) > 1):
            inherited["annotate"] = build_annotation_path(inherited["annotate"], name)
        cameras[name] = camera.model_copy(update=inherited)
    return SiteConfig(options, cameras)


def read_site_file(path: Path) -> bytes:
    """Return the contents of the site file at `path`."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidArgumentError(f"cannot read it: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise InvalidArgumentError(f"a site file must be <= {_MAX_FILE_BYTES:,} bytes")
    return data


def parse_site_file(data: bytes) -> dict[str, Any]:
    """Parse TOML in UTF-8 or UTF-16, with or without a byte order mark."""
    try:
        return tomllib.loads(data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise InvalidArgumentError(f"line {line_number} is not UTF-8; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1]
        key = "".join(re.findall(r"^\s*([\w.-]+)\s*=", line))
        hint = "; put a Windows path in 'single quotes'" if "\\" in line else ""
        raise InvalidArgumentError(f"{key}{': ' if key else ''}{error}{hint}") from None
