"""TLS for the HTTP listener. A new connection uses the files' current certificate."""

import logging
import ssl

from cryptography import x509

from standoff_server.middleware.certificates import CertificateReloader, TlsCredentials
from standoff_server.settings import Settings

log = logging.getLogger(__name__)


def _parse_dns_names(cert_pem: bytes) -> set[str]:
    """Return the lowercase DNS names among a certificate's subject alternative names."""
    return {
        name.lower()
        for extension in x509.load_pem_x509_certificate(cert_pem).extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for name in extension.value.get_values_for_type(x509.DNSName)
    }


class ReloadingTlsContext:
    """Holds the listener's `SSLContext`, and replaces it in the first handshake after a renewal."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._reloader = settings, CertificateReloader(settings)
        # Only ever extended, because connections that predate a renewal still use the old names.
        self.dns_names: set[str] = set()
        self._load_credentials(self._reloader.get_credentials())

    def _load_credentials(self, credentials: TlsCredentials) -> None:
        assert self._settings.tls_cert is not None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._settings.tls_cert, self._settings.tls_key)  # It needs paths.
        if credentials.client_ca_pem:
            context.load_verify_locations(
                cadata=credentials.client_ca_pem.decode("ascii", "ignore")
            )
            context.verify_mode = ssl.CERT_REQUIRED
        context.sni_callback = self._select_context  # It is also called if the client sends no SNI.
        self.dns_names |= _parse_dns_names(credentials.cert_pem)
        self.context, self._credentials = context, credentials

    def _select_context(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        if (credentials := self._reloader.get_credentials()) is not self._credentials:
            try:
                self._load_credentials(credentials)
            except OSError as error:  # The files have changed again since they were validated.
                log.warning("keeping the previous TLS certificate for HTTP: %s", error)
        connection.context = self.context
