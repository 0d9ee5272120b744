"""Creating, listing and revoking API keys."""

import math
from contextlib import suppress

from standoff_models.errors import InputError
from standoff_server.converters import validation
from standoff_server.store.audit import PendingAuditEntry
from standoff_server.store.repositories import api_keys, idempotency_keys
from standoff_server.store.repositories.api_keys import ApiKeyRecord
from standoff_server.store.repositories.idempotency_keys import DuplicateRequestError
from standoff_server.store.store import Store

ROLES = ("admin", "enroll", "match", "audit", "export", "review")
ADMIN_KEY = ApiKeyRecord("admin", ("admin",))  # the server's own key, which is not stored


def _validate_key(key: ApiKeyRecord) -> None:
    if validation.validate_name(key.name, "name") == ADMIN_KEY.name:
        raise InputError(f"name {key.name!r} is reserved for the server's own key")
    if not key.roles or set(key.roles) - set(ROLES):
        raise InputError(f"roles must be one or more of {', '.join(ROLES)}, got {list(key.roles)}")
    if not 0 <= key.rate_limit < math.inf:
        raise InputError(f"rate_limit must be finite and >= 0, got {key.rate_limit}")
    for gallery_name in key.galleries:
        validation.validate_name(gallery_name, "each name in galleries")


def _describe_key(key: ApiKeyRecord) -> str:
    galleries = ", ".join(map(repr, key.galleries)) or "all"
    rate_limit = f"; rate limit {key.rate_limit:g}" if key.rate_limit else ""
    return f"key {key.name!r}: roles {', '.join(key.roles)}{rate_limit}; galleries {galleries}"


class ApiKeyService:
    def __init__(self, store: Store) -> None:
        self._store = store

    def create_key(self, key: ApiKeyRecord, audit_entry: PendingAuditEntry) -> str:
        """Store `key` and return its secret.

        Secrets are not stored, so a retry derives the same one from its idempotency key.
        """
        audit_entry.detail = _describe_key(key)
        _validate_key(key)
        if audit_entry.idempotency_key:
            secret = api_keys.derive_secret(audit_entry.idempotency_key + key.name.encode())
        else:
            secret = api_keys.generate_secret()
        with suppress(DuplicateRequestError), self._store.begin_change(audit_entry) as connection:
            idempotency_keys.claim_key(connection, audit_entry, vars(key))
            api_keys.create_key(connection, key, secret)
        return secret

    def list_keys(self) -> list[ApiKeyRecord]:
        with self._store.database.begin_read() as connection:
            return api_keys.list_keys(connection)

    def revoke_key(self, key_name: str, audit_entry: PendingAuditEntry) -> None:
        """Revoke a key, and log that as an erasure so that restoring a backup does not undo it."""
        with self._store.begin_change(audit_entry) as connection:
            handle = api_keys.revoke_key(connection, validation.validate_name(key_name, "name"))
            audit_entry.detail = f"key {key_name!r}"  # An unknown name could be a pasted secret.
            audit_entry.erasures.append(f"key {handle}")
