"""The TLS files of both transports, reloaded when they change."""

import logging
import threading
from dataclasses import dataclass, field
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from standoff_server.errors import SetupError
from standoff_server.settings import Settings

_INVALID_FILE_ERRORS = (OSError, ValueError, TypeError, UnsupportedAlgorithm)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TlsCredentials:
    cert_pem: bytes
    key_pem: bytes = field(repr=False)
    client_ca_pem: bytes | None


def _parse_certificates(pem: bytes, name: str) -> list[x509.Certificate]:
    if not 0 < pem.count(b"-----BEGIN") == pem.count(b"-----END"):
        raise ValueError(f"{name} is not a complete PEM file")
    return x509.load_pem_x509_certificates(pem)


def _validate_credentials(credentials: TlsCredentials) -> None:
    leaf = _parse_certificates(credentials.cert_pem, "tls_cert")[0]
    if load_pem_private_key(credentials.key_pem, None).public_key() != leaf.public_key():
        raise ValueError("tls_key does not match tls_cert")
    if credentials.client_ca_pem is not None:
        _parse_certificates(credentials.client_ca_pem, "tls_client_ca")


class CertificateReloader:
    """Reads the TLS files of `settings` at each handshake. Thread-safe."""

    def __init__(self, settings: Settings) -> None:
        """Load the files, or raise SetupError."""
        assert settings.tls_cert is not None and settings.tls_key is not None
        self._cert_path: Path = settings.tls_cert
        self._key_path: Path = settings.tls_key
        self._client_ca_path = settings.tls_client_ca
        self._lock, self._last_error = threading.Lock(), ""
        try:
            self._valid = self._last_read = self._read_files()
            _validate_credentials(self._valid)
        except _INVALID_FILE_ERRORS as error:
            raise SetupError(f"the TLS files are invalid: {error}") from None

    def _read_files(self) -> TlsCredentials:
        client_ca_pem = self._client_ca_path.read_bytes() if self._client_ca_path else None
        return TlsCredentials(
            self._cert_path.read_bytes(), self._key_path.read_bytes(), client_ca_pem
        )

    def get_credentials(self) -> TlsCredentials:
        """Return the files' contents, or their last valid contents during a partial renewal."""
        with self._lock:
            try:
                if (credentials := self._read_files()) != self._last_read:
                    self._last_read = credentials
                    _validate_credentials(credentials)
                    self._valid, self._last_error = credentials, ""
                    log.info("reloaded the TLS certificate %s", self._cert_path)
            except _INVALID_FILE_ERRORS as error:
                if str(error) != self._last_error:
                    log.warning("keeping the previous TLS certificate: %s", error)
                self._last_error = str(error)
            return self._valid
