"""Renewal of the TLS certificate without a restart."""

import ssl

import pytest

from standoff_server.errors import SetupError
from standoff_server.middleware.certificates import CertificateReloader
from standoff_server.settings import Settings
from tests.support import run_server, write_self_signed_certificate


def test_grpc_serves_a_renewed_certificate_once_both_files_are_complete(pipeline, tmp_path):
    cert_path, key_path = write_self_signed_certificate(tmp_path, "first")
    first = cert_path.read_text()
    renewed, renewed_key = (
        path.read_text() for path in write_self_signed_certificate(tmp_path, "renewed")
    )
    with run_server(pipeline, tmp_path / "data", tls_cert=cert_path, tls_key=key_path) as server:
        host, port = server.address.split(":")

        def fetch_certificate():
            return ssl.get_server_certificate((host, int(port)))

        assert fetch_certificate() == first
        for partial_contents in ("", renewed[:200], renewed):  # The last lacks its key.
            cert_path.write_text(partial_contents)
            assert fetch_certificate() == first
        key_path.unlink()
        assert fetch_certificate() == first
        key_path.write_text(renewed_key)
        assert fetch_certificate() == renewed


def test_mismatched_key_is_a_setup_error(tmp_path):
    cert_path, _ = write_self_signed_certificate(tmp_path, "first")
    _, key_path = write_self_signed_certificate(tmp_path, "second")
    with pytest.raises(SetupError, match="tls_key does not match tls_cert"):
        CertificateReloader(Settings(tls_cert=cert_path, tls_key=key_path))
