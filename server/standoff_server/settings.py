"""Server settings. Flags override STANDOFF_* environment variables, which override a TOML file."""

import argparse
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_origin

from platformdirs import user_data_path
from pydantic import (
    Field,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

from standoff.connection import DEFAULT_ADDRESS, is_loopback
from standoff_models.packs.manifest import format_validation_error
from standoff_models.runtime.devices import Device, get_core_count
from standoff_server.errors import SetupError

Address = Annotated[str, Field(pattern=r"^.+:\d{1,5}$")]
# Each worker holds a connection. With more, ten replicas would exceed max_connections = 100.
_MAX_POSTGRESQL_WORKERS = 5
STORE_FLAGS = ("data", "database_url", "encryption_key", "erasure_log")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="STANDOFF_", env_ignore_empty=True, extra="forbid")

    data: Path = Field(user_data_path("standoff"), description="the private data directory")
    database_url: SecretStr | None = Field(None, description="postgresql://...; default: SQLite")
    encryption_key: Path | None = Field(None, description="a file of 32 or more random bytes")
    erasure_log: Path | None = Field(
        None, description="default: erasures.log in the data directory"
    )
    models: Path | None = Field(None, description="a directory of base models; default: download")
    pack: list[Path] = Field([], description="a pack to load; may be repeated")
    device: Device = Field("auto", description="auto, cpu or cuda")
    listen: Address = Field(DEFAULT_ADDRESS, description=f"HOST:PORT; default: {DEFAULT_ADDRESS}")
    http: Address | None = Field(None, description="HOST:PORT for the HTTP API and the console")
    http_host: list[str] = Field(
        [], description="a host name that browsers may use; may be repeated"
    )
    api_key: SecretStr | None = Field(None, min_length=1)
    tls_cert: Path | None = Field(None, description="PEM certificate chain")
    tls_key: Path | None = Field(None, description="PEM private key for --tls-cert")
    tls_client_ca: Path | None = Field(None, description="require client certificates from this CA")
    behind_tls_proxy: bool = Field(False, description="a proxy terminates TLS, so allow plaintext")
    health_listen: Address | None = Field(
        None, description="a plaintext port for health checks only"
    )
    metrics_listen: Address | None = Field(None, description="HOST:PORT for Prometheus")
    workers: PositiveInt | None = Field(
        None, description="number of worker processes; default: one per core"
    )
    queue: PositiveInt | None = Field(
        None, description="concurrent requests admitted per workload class; default: 8 per worker"
    )
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR"] = Field(
        "INFO", description="INFO logs each request"
    )

    @field_validator("database_url", "api_key", mode="before")
    @classmethod
    def _strip_whitespace(cls, value: Any) -> Any:
        """Strip surrounding whitespace: a value read from a secret file often ends in a newline."""
        return value.strip() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _validate_tls_files(self) -> Self:
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise ValueError(
                "TLS needs both tls_cert and tls_key, "
                f"got tls_cert={self.tls_cert} and tls_key={self.tls_key}"
            )
        return self

    def require_safe_listener(self) -> None:
        """Raise SetupError if `listen` or `http` would serve plaintext on a non-loopback host."""
        for address in filter(None, (self.listen, self.http)):
            if not (is_loopback(address) or self.tls_cert or self.behind_tls_proxy):
                raise SetupError(
                    f"{address} is not a loopback address, so it needs TLS: pass --tls-cert and "
                    "--tls-key, or --behind-tls-proxy if a proxy terminates it"
                )

    @property
    def worker_count(self) -> int:
        if self.workers:
            return self.workers
        return (
            min(get_core_count(), _MAX_POSTGRESQL_WORKERS)
            if self.database_url
            else get_core_count()
        )

    @property
    def erasure_log_path(self) -> Path:
        return self.erasure_log or self.data / "erasures.log"


def add_flags(parser: argparse.ArgumentParser, names: tuple[str, ...] | None = None) -> None:
    """Add `--config` and a flag for each setting in `names` (default: all) to `parser`.

    `api_key` has no flag, because other accounts can read a command line.
    """
    parser.add_argument("--config", type=Path, help="a TOML file with these settings")
    for name, field in Settings.model_fields.items():
        if field.description and (names is None or name in names):
            action = "store"
            if field.annotation is bool:
                action = "store_true"
            elif get_origin(field.annotation) is list:
                action = "append"
            flag = f"--{name.replace('_', '-')}"
            parser.add_argument(flag, action=action, default=None, help=field.description)


def _read_config_file(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except (UnicodeError, tomllib.TOMLDecodeError) as error:
        raise SetupError(f"{path} is not a UTF-8 TOML file: {error}") from None
    return {name.replace("-", "_"): value for name, value in values.items()}


def load_settings(args: argparse.Namespace) -> Settings:
    """Merge the parsed flags, the environment and the `--config` file into `Settings`."""
    flags = {
        name: value
        for name, value in vars(args).items()
        if name in Settings.model_fields and value is not None
    }
    try:
        file_values = _read_config_file(args.config) if args.config else {}
        return Settings(**(file_values | EnvSettingsSource(Settings)() | flags))
    except ValidationError as error:
        raise SetupError(f"bad settings: {format_validation_error(error)}") from None
    except ValueError as error:
        raise SetupError(f"bad settings: {error}; list variables must be JSON") from None
