"""The table that holds the subjects' personal data, optionally encrypted.

SQLite leaves stale copies of rows when it rebalances pages, even with secure_delete. The vault is
therefore append-only, which moves no rows, and erasure overwrites a row in place at the same size.
"""

import hashlib
import hmac
import os
from collections.abc import Sequence
from pathlib import Path

from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV
from sqlalchemy import Connection, bindparam, delete, func, select, update

from standoff_server.errors import SetupError
from standoff_server.store.db import metadata
from standoff_server.store.db.bulk import insert_rows, split_into_chunks
from standoff_server.store.db.counters import advance_counter, get_counter, set_counter
from standoff_server.store.db.database import Database
from standoff_server.store.db.lookups import QueryExecutor
from standoff_server.store.db.schema import free_slots, slots, vault

TEMPLATE_DTYPE = "<f4"
SHA256_BYTES = 32
_NONCE_BYTES, _TAG_BYTES = 12, 16
_LIVE_MARKER = b"\x01"  # the first byte of every row that is not erased
IS_LIVE_ROW = func.substr(vault.c.data, 1, 1) == _LIVE_MARKER
_MIN_ONLINE_ERASED_BYTES, _MAX_ONLINE_LIVE_BYTES = 64 * 2**20, 512 * 2**20
_FREE_SLOT_BYTES = select(func.sum(free_slots.c.size))
_ROWS_BY_ID = select(vault).where(vault.c.id.in_(bindparam("ids", expanding=True)))


def _read_secret(key_file: Path | None) -> bytes:
    secret = key_file.read_bytes().strip() if key_file else b""
    if key_file and len(secret) < 32:
        raise SetupError(
            f"--encryption-key {key_file} must contain at least 32 random bytes, got {len(secret)}"
        )
    return secret


def _derive_key(salt: bytes, secret: bytes, purpose: bytes) -> bytes:
    return hmac.digest(salt + secret, purpose, "sha256")


def _compute_key_check(salt: bytes, secret: bytes) -> bytes:
    return _derive_key(salt, secret, b"check") if secret else b""


def initialize_vault(database: Database, key_file: Path | None) -> None:
    """Bind a new database to the key in `key_file`, or mark it unencrypted if that is None."""
    if metadata.get_value(database.lookups, metadata.SALT):
        return
    salt, secret = os.urandom(32), _read_secret(key_file)
    with database.begin_write() as connection:
        if not metadata.get_value(connection, metadata.SALT):  # Another replica may have set it.
            metadata.set_value(connection, metadata.SALT, salt)
            metadata.set_value(connection, metadata.KEY_CHECK, _compute_key_check(salt, secret))
            metadata.set_value(connection, metadata.DIGESTS_ENCRYPTED, b"yes")


class Vault:
    """Reads, writes and erases vault rows, encrypting them if the database has a key."""

    def __init__(self, executor: QueryExecutor, key_file: Path | None) -> None:
        secret = _read_secret(key_file)
        salt = metadata.get_value(executor, metadata.SALT)
        key_check = metadata.get_value(executor, metadata.KEY_CHECK)
        if key_check != _compute_key_check(salt, secret):
            if not key_check:
                raise SetupError(
                    f"--encryption-key {key_file} was given, but the database is not encrypted; "
                    "only a new one can take a key"
                )
            if secret:
                raise SetupError(f"the database is encrypted with a key other than {key_file}")
            raise SetupError("the database is encrypted; pass its --encryption-key")
        self.encrypted = bool(secret)
        self.overhead_bytes = len(_LIVE_MARKER) + (_NONCE_BYTES + _TAG_BYTES if secret else 0)
        self._name_hash_key = _derive_key(salt, secret, b"name")
        self._cipher = AESGCMSIV(_derive_key(salt, secret, b"seal")) if secret else None

    def hash_name(self, gallery_id: int, name: str) -> bytes:
        """Return a keyed hash of `name`, for lookup without storing the name in an index."""
        message = f"{gallery_id}/{name}".encode()
        return hashlib.blake2b(message, key=self._name_hash_key, digest_size=16).digest()

    def encrypt_value(self, row_id: int, data: bytes) -> bytes:
        """Encode `data` for storage: with a key, encrypted with `row_id` as associated data."""
        if self._cipher is None:
            return _LIVE_MARKER + data
        nonce = os.urandom(_NONCE_BYTES)
        return _LIVE_MARKER + nonce + self._cipher.encrypt(nonce, data, row_id.to_bytes(8))

    def decrypt_value(self, row_id: int, stored: bytes) -> bytes:
        """Decode the output of `encrypt_value` for the same `row_id`."""
        if self._cipher is None:
            return stored[1:]
        nonce, ciphertext = stored[1 : 1 + _NONCE_BYTES], stored[1 + _NONCE_BYTES :]
        return self._cipher.decrypt(nonce, ciphertext, row_id.to_bytes(8))

    def encrypt_digest(self, photo_id: int, digest: bytes) -> bytes:
        """Encrypt a photo's digest if the database has a key.

        A plaintext digest would reveal to anyone who has the photo that it is enrolled.
        """
        return self.encrypt_value(photo_id, digest) if self.encrypted else digest

    def decrypt_digest(self, photo_id: int, stored: bytes) -> bytes:
        return stored if len(stored) == SHA256_BYTES else self.decrypt_value(photo_id, stored)

    def insert_values(self, connection: Connection, items: Sequence[tuple[int, bytes]]) -> None:
        """Append `(row_id, data)` items. Each id must exceed all existing ids."""
        rows = [(row_id, self.encrypt_value(row_id, data)) for row_id, data in sorted(items)]
        insert_rows(connection, vault, rows)

    def get_values(self, executor: QueryExecutor, row_ids: Sequence[int]) -> dict[int, bytes]:
        """Return the decrypted values by row id, omitting erased rows."""
        return {
            row_id: self.decrypt_value(row_id, data)
            for chunk in split_into_chunks(row_ids)
            for row_id, data in executor.execute(_ROWS_BY_ID, {"ids": list(chunk)})
            if data.startswith(_LIVE_MARKER)
        }

    @staticmethod
    def erase_values(connection: Connection, row_ids: Sequence[int]) -> None:
        """Overwrite the rows with zeros on SQLite, or delete them on PostgreSQL."""
        for chunk in split_into_chunks(row_ids):
            condition, size = vault.c.id.in_(chunk), func.length(vault.c.data)
            if connection.dialect.name == "sqlite":
                byte_count = connection.scalar(select(func.sum(size)).where(condition)) or 0
                advance_counter(connection, "erased_bytes", byte_count)
                connection.execute(update(vault).where(condition).values(data=func.zeroblob(size)))
            else:
                connection.execute(delete(vault).where(condition))


def reclaim_erased_space(database: Database, database_path: Path, *, online: bool) -> None:
    """Delete erased rows and free slots, and vacuum the SQLite file, if they are half of it.

    Deleting without a vacuum would rebalance pages and leave stale copies of live rows. A vacuum
    blocks writes, so an `online` one must be both short and worthwhile.
    """
    with database.begin_read() as connection:
        erased_bytes = get_counter(connection, "erased_bytes")
        if not online:  # A running server reuses the free slots.
            erased_bytes += connection.scalar(_FREE_SLOT_BYTES) or 0
    live_bytes = database_path.stat().st_size - erased_bytes
    if erased_bytes < live_bytes:
        return
    if online and (erased_bytes < _MIN_ONLINE_ERASED_BYTES or live_bytes > _MAX_ONLINE_LIVE_BYTES):
        return
    with database.begin_write() as connection:
        connection.execute(delete(vault).where(~IS_LIVE_ROW))
        connection.execute(delete(slots).where(slots.c.id.in_(select(free_slots.c.id))))
        advance_counter(connection, "erased_bytes", connection.scalar(_FREE_SLOT_BYTES) or 0)
        connection.execute(delete(free_slots))
    database.vacuum_table(vault)
    # Reset last, so that the next start repeats a vacuum that a crash interrupted.
    with database.begin_write() as connection:
        set_counter(connection, "erased_bytes", 0)
    database.truncate_wal()
