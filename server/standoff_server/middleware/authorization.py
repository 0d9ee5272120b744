"""Role checks, gallery restrictions and per-key rate limits."""

import threading
import time

from standoff_server.errors import AuthorizationError, CapacityExceededError
from standoff_server.store.repositories.api_keys import ApiKeyRecord


def authorize_key(
    key: ApiKeyRecord,
    role: str | None,
    gallery_name: str | None = None,
    *,
    requires_all_galleries: bool = False,
) -> None:
    """Raise `AuthorizationError` unless `key` has `role` and may access `gallery_name`."""
    if role and not {role, "admin"} & set(key.roles):
        raise AuthorizationError(f"key {key.name!r} lacks the {role} role")
    if gallery_name in key.deleted_galleries:
        raise AuthorizationError(
            f"the access of key {key.name!r} to gallery {gallery_name!r} ended when that gallery "
            "was deleted; create a new key"
        )
    is_other_gallery = gallery_name is not None and not key.can_access(gallery_name)
    if key.galleries and (requires_all_galleries or is_other_gallery):
        raise AuthorizationError(f"key {key.name!r} is limited to other galleries")


class RateLimiter:
    """A token bucket for each key, whose capacity is one second of requests."""

    def __init__(self) -> None:
        self._buckets: dict[str, tuple[float, float]] = {}  # token count and update time
        self._lock = threading.Lock()

    def consume_token(self, key: ApiKeyRecord) -> None:
        """Take one token from the bucket of `key`, or raise `CapacityExceededError`."""
        if not key.rate_limit:
            return
        with self._lock:
            now, capacity = time.monotonic(), max(1.0, key.rate_limit)
            token_count, updated_at = self._buckets.get(key.name, (capacity, now))
            token_count = min(capacity, token_count + (now - updated_at) * key.rate_limit)
            if token_count < 1:
                raise CapacityExceededError(
                    f"key {key.name!r} exceeded its rate_limit of {key.rate_limit:g} calls "
                    "per second",
                    "RATE_LIMITED",
                )
            self._buckets[key.name] = token_count - 1, now
