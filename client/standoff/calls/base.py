"""`UnaryCall`, and the argument conversions that all request builders share."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from google.protobuf.message import Message

from standoff.errors import InvalidArgumentError
from standoff.inputs import MODALITIES
from standoff.v1 import standoff_pb2 as pb

# For RPCs that read or write a whole gallery or audit log.
BULK_TIMEOUT_MULTIPLIER = 20

# A page's content and the next page's token, which is 0 after the last page.
type Page[T] = tuple[T, int]


@dataclass(frozen=True)
class UnaryCall[T]:
    """A request, and the function that converts its response to a result of type `T`."""

    request: Message
    parse_response: Callable[[Any], T]
    timeout_multiplier: float = 1

    @property
    def rpc_name(self) -> str:
        """The name of the RPC, derived from the request type."""
        return type(self.request).__name__.removesuffix("Request")


@contextmanager
def convert_argument_errors() -> Iterator[None]:
    """Re-raise `TypeError` and `ValueError` as `InvalidArgumentError`. Usable as a decorator.

    Protobuf raises those for a field value of the wrong type or out of range.
    """
    try:
        yield
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"invalid argument: {error}") from error


def discard_response(response: Message) -> None:
    """Parse a response that has no fields."""


def encode_modality(modality: str) -> pb.Modality.ValueType:
    """Convert a modality name to its enum value."""
    if modality not in MODALITIES:
        raise InvalidArgumentError(
            f"modality must be one of {', '.join(MODALITIES)}, got {modality!r}"
        )
    return pb.Modality.Value(f"MODALITY_{modality.upper()}")


def encode_metadata(metadata: Mapping[str, Any] | None) -> str:
    """Serialize `metadata` as a JSON object. None gives "", which keeps the stored metadata."""
    return "" if metadata is None else json.dumps({**metadata}, ensure_ascii=False, allow_nan=False)


def encode_timestamp(timestamp: datetime | None) -> Any:
    """Convert `timestamp` to UTC for a `Timestamp` field.

    A naive datetime is local time, as elsewhere in Python; protobuf would treat it as UTC.
    """
    return None if timestamp is None else timestamp.astimezone(UTC)
