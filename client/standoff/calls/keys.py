"""Calls that create, list and revoke API keys."""

from collections.abc import Sequence

from standoff.calls.base import UnaryCall, convert_argument_errors, discard_response
from standoff.errors import InvalidArgumentError
from standoff.results import Key
from standoff.v1 import standoff_pb2 as pb


@convert_argument_errors()
def build_create_key_call(
    name: str, roles: Sequence[str], *, galleries: Sequence[str], rate_limit: float
) -> UnaryCall[str]:
    """Build a CreateKey call, whose result is the secret."""
    for parameter, names in (("roles", roles), ("galleries", galleries)):
        if isinstance(names, str):
            raise InvalidArgumentError(f"{parameter} must be a list of names, got {names!r}")
    key = pb.Key(name=name, roles=roles, galleries=galleries, rate_limit=rate_limit)
    return UnaryCall(pb.CreateKeyRequest(key=key), lambda response: str(response.secret))


def _parse_key_list(response: pb.ListKeysResponse) -> list[Key]:
    return [Key.from_proto(key) for key in response.keys]


def build_list_keys_call() -> UnaryCall[list[Key]]:
    """Build a ListKeys call."""
    return UnaryCall(pb.ListKeysRequest(), _parse_key_list)


@convert_argument_errors()
def build_revoke_key_call(name: str) -> UnaryCall[None]:
    """Build a RevokeKey call."""
    return UnaryCall(pb.RevokeKeyRequest(name=name), discard_response)
