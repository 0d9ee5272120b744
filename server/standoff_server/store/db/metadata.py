"""Database-wide key-value metadata, stored in the `facts` table."""

from sqlalchemy import Connection, bindparam, delete, insert, select

from standoff_server.store.db.lookups import QueryExecutor
from standoff_server.store.db.schema import facts

SALT = "salt"
KEY_CHECK = "key_check"  # empty if the database is not encrypted
DIGESTS_ENCRYPTED = "digests_sealed"
AUDIT_ANCHOR = "audit_anchor"
RESTORE_IN_PROGRESS = "restoring"
_VALUE_BY_NAME = select(facts.c.value).where(facts.c.name == bindparam("name"))


def get_value(executor: QueryExecutor, name: str) -> bytes:
    """Return the value of `name`, or empty bytes if it is not set."""
    return next((bytes(row[0]) for row in executor.execute(_VALUE_BY_NAME, {"name": name})), b"")


def set_value(connection: Connection, name: str, value: bytes) -> None:
    connection.execute(delete(facts).where(facts.c.name == name))
    connection.execute(insert(facts).values(name=name, value=value))
