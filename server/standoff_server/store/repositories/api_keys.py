"""API keys. A secret has the form `so_<handle>_<random>`, and only its hash is stored."""

import base64
import hashlib
import hmac
import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, bindparam, insert, select, update

from standoff_server.errors import ResourceExistsError, ResourceNotFoundError
from standoff_server.store.db.lookups import QueryExecutor
from standoff_server.store.db.schema import api_keys

_SECRET_PATTERN = re.compile(r"so_([0-9a-f]{16})_[\w-]+")
_KEY_BY_HANDLE = select(api_keys).where(api_keys.c.handle == bindparam("handle"))


@dataclass(frozen=True)
class ApiKeyRecord:
    name: str
    roles: tuple[str, ...]
    galleries: tuple[str, ...] = ()  # Empty allows all galleries.
    rate_limit: float = 0
    revoked: bool = False
    deleted_galleries: tuple[str, ...] = ()  # those of `galleries` that are no longer accessible

    def can_access(self, gallery_name: str) -> bool:
        is_listed = not self.galleries or gallery_name in self.galleries
        return is_listed and gallery_name not in self.deleted_galleries


def generate_secret() -> str:
    return f"so_{secrets.token_hex(8)}_{secrets.token_urlsafe(32)}"


def derive_secret(seed: bytes) -> str:
    """Derive a secret deterministically from `seed`, which must be unguessable."""
    digest = hashlib.sha512(seed).digest()
    return f"so_{digest[:8].hex()}_{base64.urlsafe_b64encode(digest[8:40]).decode().rstrip('=')}"


def hash_secret(secret: str) -> bytes:
    """Return the SHA-256 of `secret`. A fast hash suffices for 256 random bits."""
    return hashlib.sha256(secret.encode()).digest()


def _parse_key_row(row: Sequence[Any]) -> ApiKeyRecord:
    _, name, _, roles, galleries, rate_limit, revoked, deleted_galleries = row
    return ApiKeyRecord(
        name,
        tuple(json.loads(roles)),
        tuple(json.loads(galleries)),
        rate_limit,
        bool(revoked),
        tuple(json.loads(deleted_galleries)),
    )


def create_key(connection: Connection, key: ApiKeyRecord, secret: str) -> None:
    if connection.scalar(select(api_keys.c.name).where(api_keys.c.name == key.name)):
        raise ResourceExistsError(f"key {key.name!r} already exists")
    json_columns = {
        name: json.dumps(getattr(key, name)) for name in ("roles", "galleries", "deleted_galleries")
    }
    row = vars(key) | json_columns | {"handle": secret.split("_")[1], "hash": hash_secret(secret)}
    connection.execute(insert(api_keys).values(**row))


def find_key(executor: QueryExecutor, secret: str) -> ApiKeyRecord | None:
    """Return the key that `secret` authenticates, or None if it is unknown or revoked."""
    if not (match := _SECRET_PATTERN.fullmatch(secret)):
        return None
    for row in executor.execute(_KEY_BY_HANDLE, {"handle": match[1]}):
        if hmac.compare_digest(row[2], hash_secret(secret)):
            key = _parse_key_row(row)
            return None if key.revoked else key
    return None


def list_keys(connection: Connection) -> list[ApiKeyRecord]:
    rows = connection.execute(select(api_keys).order_by(api_keys.c.name))
    return [_parse_key_row(row) for row in rows]


def revoke_key(connection: Connection, name: str) -> str:
    """Revoke the key called `name` and return its handle."""
    statement = update(api_keys).where(api_keys.c.name == name).values(revoked=True)
    if handle := connection.scalar(statement.returning(api_keys.c.handle)):
        return str(handle)
    raise ResourceNotFoundError(f"there is no key {name!r}", "KEY_NOT_FOUND")


def end_gallery_access(connection: Connection, gallery_name: str) -> list[str]:
    """Bar the keys limited to a deleted gallery from its successors, and return their names."""
    keys = [key for key in list_keys(connection) if key.galleries and key.can_access(gallery_name)]
    for key in keys:
        deleted_galleries = json.dumps([*key.deleted_galleries, gallery_name])
        statement = update(api_keys).where(api_keys.c.name == key.name)
        connection.execute(statement.values(deleted_galleries=deleted_galleries))
    return [key.name for key in keys]
