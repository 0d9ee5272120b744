"""Resolving a caller's secret to an API key."""

import asyncio
import hmac
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from standoff.connection import get_local_key_path
from standoff_server.errors import AuthenticationError
from standoff_server.services.api_keys import ADMIN_KEY
from standoff_server.store.db.database import Database
from standoff_server.store.repositories import api_keys
from standoff_server.store.repositories.api_keys import ApiKeyRecord


def load_local_admin_secret() -> str:
    """Return this OS account's admin secret, creating its owner-only file on first use."""
    path = get_local_key_path()
    if not path.exists():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with (
            tempfile.NamedTemporaryFile("w", dir=path.parent) as temporary_file,
            suppress(FileExistsError),  # A concurrently starting server created the file.
        ):
            temporary_file.write(api_keys.generate_secret() + "\n")
            temporary_file.flush()
            os.fsync(temporary_file.fileno())
            path.hardlink_to(Path(temporary_file.name))
    return path.read_text().strip()


class Authenticator:
    def __init__(self, database: Database, admin_secret: str) -> None:
        self._database, self._admin_hash = database, api_keys.hash_secret(admin_secret)
        # A dedicated thread, so that no key lookup queues behind a write.
        self._lookup_executor = ThreadPoolExecutor(1, "keys")

    async def authenticate_secret(self, secret: str) -> ApiKeyRecord:
        """Return the key for `secret`, or raise `AuthenticationError`.

        Keys are not cached, so a revocation takes effect immediately on all replicas.
        """
        if not secret:
            raise AuthenticationError("the request has no API key; set STANDOFF_API_KEY")
        if hmac.compare_digest(api_keys.hash_secret(secret), self._admin_hash):
            return ADMIN_KEY
        lookups = self._database.lookups
        if self._database.shared:
            lookup = self._lookup_executor.submit(api_keys.find_key, lookups, secret)
            key = await asyncio.wrap_future(lookup)
        else:  # A SQLite read never blocks, and costs less than a thread switch.
            key = api_keys.find_key(lookups, secret)
        if key is None:
            raise AuthenticationError("the API key is wrong or revoked")
        return key

    def close(self) -> None:
        self._lookup_executor.shutdown(cancel_futures=True)
