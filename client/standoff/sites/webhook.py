"""Delivery of alerts as signed HTTP POST requests."""

import base64
import binascii
import hmac
import logging
import os
import secrets
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

import httpx2

from standoff.cameras.addresses import parse_host, parse_scheme, redact_address
from standoff.connection import get_local_key_path
from standoff.errors import InvalidArgumentError
from standoff.sites.alerts import Alert
from standoff.sites.delivery import DeliveryError

_logger = logging.getLogger("standoff.cameras")
SECRET_VARIABLE = "STANDOFF_WEBHOOK_SECRET"
_SECRET_PREFIX = "whsec_"
_TIMEOUT_SECONDS = 10.0


def check_url(url: str) -> str:
    """Return `url`, or raise `ValueError` if it is not an HTTP URL."""
    if parse_scheme(url) in ("http", "https") and parse_host(url):
        with suppress(httpx2.InvalidURL):
            httpx2.URL(url)
            return url
    raise ValueError(f"expected an http:// or https:// URL, got {redact_address(url)}")


def load_secret() -> str:
    """Return the secret from the environment, or from a per-user file created on first use."""
    if secret := os.environ.get(SECRET_VARIABLE, "").strip():
        return secret
    path = get_local_key_path().with_name("webhook.secret")
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.touch(mode=0o600)
    if not path.read_text().strip():
        path.write_text(f"{_SECRET_PREFIX}{base64.b64encode(secrets.token_bytes(32)).decode()}\n")
    _logger.warning(
        "%s is not set, so webhooks are signed with the secret in %s", SECRET_VARIABLE, path
    )
    return path.read_text().strip()


def _decode_signing_key(secret: str) -> bytes:
    """Return the Standard Webhooks key: the base64 after `whsec_`, or else the secret's bytes."""
    if not secret.startswith(_SECRET_PREFIX):
        return secret.encode()
    try:
        return base64.b64decode(secret.removeprefix(_SECRET_PREFIX) + "==")
    except binascii.Error, ValueError:
        raise InvalidArgumentError(
            f"{SECRET_VARIABLE} must be base64 after its {_SECRET_PREFIX} prefix"
        ) from None


def parse_retry_after(value: str) -> float:
    """Return the seconds in a Retry-After header, which may be an HTTP date, or 0 if invalid."""
    try:
        if value.isdecimal():
            return float(value)
        return max(parsedate_to_datetime(value).timestamp() - time.time(), 0)
    except ValueError, OverflowError:
        return 0.0


class WebhookTransport:
    """POSTs each alert. A user and password in the URL become Basic authentication."""

    def __init__(self, url: str, secret: str) -> None:
        self.name = f"webhook {redact_address(url)}"
        self._url, self._secret, self._key = url, secret, _decode_signing_key(secret)
        headers = {"Content-Type": "application/json", "User-Agent": "standoff"}
        self._client = httpx2.Client(headers=headers, timeout=_TIMEOUT_SECONDS)

    def send_alert(self, alert: Alert) -> None:
        body = alert.body.encode()
        headers = self._sign_request(alert.id, body)
        try:
            # Streaming leaves the response body unread, so its size does not matter.
            with self._client.stream("POST", self._url, content=body, headers=headers) as response:
                if response.is_success:
                    return
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            raise DeliveryError(f"cannot connect: {error}", is_outage=True) from None
        except httpx2.HTTPError as error:
            raise DeliveryError(f"no response ({type(error).__name__})", is_outage=False) from None
        raise DeliveryError(
            f"HTTP status {response.status_code}",
            is_outage=False,
            retry_after=parse_retry_after(response.headers.get("Retry-After", "")),
        )

    def close(self) -> None:
        self._client.close()

    def _sign_request(self, alert_id: str, body: bytes) -> dict[str, str]:
        """Return both signatures' headers. They cover the time, so receivers can reject replays."""
        sent_at = int(time.time())
        digest = hmac.digest(self._secret.encode(), b"%d.%s" % (sent_at, body), "sha256")
        standard_digest = hmac.digest(self._key, f"{alert_id}.{sent_at}.".encode() + body, "sha256")
        return {
            "Standoff-Signature": f"t={sent_at},v1={digest.hex()}",
            "webhook-id": alert_id,
            "webhook-timestamp": str(sent_at),
            "webhook-signature": f"v1,{base64.b64encode(standard_digest).decode()}",
        }
