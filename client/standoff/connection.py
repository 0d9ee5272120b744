"""Connection settings: addresses, TLS, the API key and the retry policy."""

import ipaddress
import itertools
import logging
import os
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from platformdirs import user_config_path

from standoff.arrays import MAX_MESSAGE_BYTES
from standoff.errors import InvalidArgumentError, StandoffError, UnavailableError, convert_rpc_error

DEFAULT_ADDRESS = "127.0.0.1:50051"
API_KEY_VARIABLE = "STANDOFF_API_KEY"
PURPOSE_KEY = "standoff-purpose"
IDEMPOTENCY_KEY = "standoff-idempotency-key"
SIZE_KEY = "standoff-bytes"  # lets the server admit a request before it reads it
_UNAVAILABLE_RETRY_SECONDS = 2.0
_DOWNLOAD_POLL_SECONDS = 2.0
_CHANNEL_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 2000),
    ("grpc.enable_retries", 0),
    ("grpc.http2.max_pings_without_data", 0),  # A long call sends no data while it waits.
]
# Servers reject more frequent pings, and less frequent ones would delay failure detection.
_MIN_PING_SECONDS, _MAX_PING_SECONDS = 1.0, 10.0
logger = logging.getLogger(__name__)


def _build_keepalive_options(timeout: float) -> list[tuple[str, int]]:
    """Return channel options that detect an unresponsive server in time to fail over.

    Detection takes half of `timeout`, within the bounds on the ping interval.
    """
    seconds = min(max(timeout / 4, _MIN_PING_SECONDS), _MAX_PING_SECONDS)
    milliseconds = round(seconds * 1000)
    return [
        ("grpc.keepalive_time_ms", milliseconds),
        ("grpc.keepalive_timeout_ms", milliseconds),
        ("grpc.http2.ping_timeout_ms", milliseconds),
        ("grpc.min_reconnect_backoff_ms", 2 * milliseconds),  # gRPC uses it as the connect timeout
    ]


def get_local_key_path() -> Path:
    """Return the path of the admin key file that a server on this account creates."""
    return user_config_path("standoff") / "admin.key"


def is_loopback(address: str) -> bool:
    """Return whether the host in `address` (HOST:PORT) is a loopback address or localhost."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class Tls:
    """Paths of the PEM files for a TLS connection.

    Attributes:
        ca: The certificate authority to trust instead of the system's.
        cert: The client certificate, for mutual TLS.
        key: The private key of `cert`.
    """

    ca: str | Path | None = None
    cert: str | Path | None = None
    key: str | Path | None = None

    def load_credentials(self) -> grpc.ChannelCredentials:
        """Read the PEM files and return gRPC channel credentials."""
        if bool(self.cert) != bool(self.key):
            raise InvalidArgumentError(
                "TLS cert and key must be given together, "
                f"got only {'cert' if self.cert else 'key'}"
            )
        try:
            pem_contents = [
                Path(path).read_bytes() if path else None for path in (self.ca, self.key, self.cert)
            ]
        except OSError as error:
            raise InvalidArgumentError(f"cannot read {error.filename}: {error.strerror}") from None
        return grpc.ssl_channel_credentials(*pem_contents)


def serialize_request(request: Message) -> bytes:
    """Serialize `request`, rejecting it if it exceeds `MAX_MESSAGE_BYTES`."""
    data = request.SerializeToString()
    if len(data) > MAX_MESSAGE_BYTES:
        raise InvalidArgumentError(
            f"request size must be <= {MAX_MESSAGE_BYTES:,} bytes, got {len(data):,}", "TOO_LARGE"
        )
    return data


def create_rpc_callable(channel: Any, request_type: type[Message]) -> Any:
    """Create the callable for the RPC whose input is `request_type`. It takes serialized bytes."""
    descriptor: Any = request_type.DESCRIPTOR
    (method,) = (
        method
        for service in descriptor.file.services_by_name.values()
        for method in service.methods
        if method.input_type is descriptor
    )
    request_arity = "stream" if method.client_streaming else "unary"
    response_arity = "stream" if method.server_streaming else "unary"
    return getattr(channel, f"{request_arity}_{response_arity}")(
        f"/{method.containing_service.full_name}/{method.name}",
        response_deserializer=GetMessageClass(method.output_type).FromString,
        _registered_method=True,
    )


class Connection:
    """The settings of a client, and a channel to each of its replicas."""

    def __init__(
        self,
        grpc_module: Any,
        address: str | Sequence[str],
        api_key: str | None,
        tls: Tls | bool | None,
        timeout: float,
        purpose: str,
    ) -> None:
        addresses = address.split(",") if isinstance(address, str) else address
        self.addresses = [item.strip() for item in addresses]
        if not self.addresses or not all(self.addresses):
            raise InvalidArgumentError(f"address must be HOST:PORT, got {address!r}")
        if not timeout > 0:
            raise InvalidArgumentError(f"timeout must be > 0 seconds, got {timeout}")
        self.timeout = timeout
        self._tls = tls
        self._purpose = quote(purpose, errors="replace")
        self._api_key = (api_key or os.environ.get(API_KEY_VARIABLE, "")).strip()
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise InvalidArgumentError("api_key must be printable ASCII")
        self.channels = [self._open_channel(grpc_module, item) for item in self.addresses]
        self.round_robin_counter = itertools.count(random.randrange(len(self.addresses)))
        self.closed = False
        self._rpc_callables: dict[tuple[int, type[Message]], Any] = {}

    def open_blocking_channel(self, replica_index: int) -> grpc.Channel:
        """Open an additional blocking channel to a replica. The caller must close it."""
        channel: grpc.Channel = self._open_channel(grpc, self.addresses[replica_index])
        return channel

    def _open_channel(self, grpc_module: Any, address: str) -> Any:
        proxy_option = ("grpc.enable_http_proxy", int(not is_loopback(address)))
        options, tls = (
            [*_CHANNEL_OPTIONS, *_build_keepalive_options(self.timeout), proxy_option],
            self._tls,
        )
        if tls is False or (tls is None and is_loopback(address)):
            return grpc_module.insecure_channel(address, options)
        return grpc_module.secure_channel(
            address, (tls if isinstance(tls, Tls) else Tls()).load_credentials(), options
        )

    def get_rpc_callable(self, replica_index: int, request_type: type[Message]) -> Any:
        """Return the cached callable for `request_type` on a replica's channel."""
        if (replica_index, request_type) not in self._rpc_callables:
            self._rpc_callables[replica_index, request_type] = create_rpc_callable(
                self.channels[replica_index], request_type
            )
        return self._rpc_callables[replica_index, request_type]

    def build_metadata(self) -> tuple[tuple[str, str], ...]:
        """Return the gRPC metadata for a call: the API key and the purpose."""
        if self.closed:
            raise StandoffError("the client is closed", "CLOSED")
        # Read lazily, since a server creates the file on first start. Sent only to loopback.
        if (
            not self._api_key
            and all(map(is_loopback, self.addresses))
            and get_local_key_path().is_file()
        ):
            self._api_key = get_local_key_path().read_text().strip()
        return (("authorization", f"Bearer {self._api_key}"), (PURPOSE_KEY, self._purpose))


class RetryState:
    """The deadline, replica and backoff of one call or stream frame. Every RPC is idempotent."""

    def __init__(
        self,
        connection: Connection,
        timeout_multiplier: float = 1,
        *,
        first_replica_index: int | None = None,
        wait_for_capacity: bool = True,
    ) -> None:
        self._addresses = connection.addresses
        self._first_replica_index = (
            next(connection.round_robin_counter)
            if first_replica_index is None
            else first_replica_index
        )
        self._wait_for_capacity = wait_for_capacity
        self._failure_count = 0
        self._first_failure_time = 0.0
        self._download_status = ""
        self._start_time = time.monotonic()
        self._deadline = self._start_time + connection.timeout * timeout_multiplier

    @property
    def replica_index(self) -> int:
        """The index of the replica for the next attempt."""
        return (self._first_replica_index + self._failure_count) % len(self._addresses)

    @property
    def remaining_seconds(self) -> float:
        """The time until the deadline."""
        return self._deadline - time.monotonic()

    def record_failure(self, failure: grpc.RpcError) -> float:
        """Record a failed attempt and return the backoff in seconds before the next.

        Raises:
            StandoffError: `failure` is not retryable, or too little time remains.
        """
        error = convert_rpc_error(failure, self._addresses[self.replica_index])
        if error.reason == "MODEL_DOWNLOADING":  # The download does not count against the timeout.
            if str(error) != self._download_status:
                self._download_status = str(error)
                logger.warning("%s", error)
            delay = time.monotonic() + _DOWNLOAD_POLL_SECONDS - self._start_time
            self._start_time, self._deadline = self._start_time + delay, self._deadline + delay
            return _DOWNLOAD_POLL_SECONDS
        if not self._failure_count:
            self._first_failure_time = time.monotonic()
        self._failure_count += 1
        completed_rounds, round_offset = divmod(self._failure_count, len(self._addresses))
        backoff_seconds = (
            0 if round_offset else random.uniform(0.5, 1) * 0.02 * 2 ** min(completed_rounds, 5)
        )
        if isinstance(error, UnavailableError):
            should_retry = (
                not completed_rounds
                or time.monotonic() - self._first_failure_time < _UNAVAILABLE_RETRY_SECONDS
            )
        else:
            should_retry = error.reason == "OVERLOADED" and (
                self._wait_for_capacity or not completed_rounds
            )
        # An attempt near the deadline would fail as DEADLINE_EXCEEDED, hiding the cause.
        if (
            not should_retry
            or self.remaining_seconds - backoff_seconds < (self._deadline - self._start_time) / 4
        ):
            raise error from None
        return backoff_seconds
