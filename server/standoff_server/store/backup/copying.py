"""Table copying, shared by backup and restore. It works on every format.

Rows are copied verbatim, so an encrypted store produces an encrypted backup. Reviews and sightings
are excluded, so that no backup retains them after their expiry or rejection.
"""

from collections.abc import Iterable

from sqlalchemy import ColumnElement, Connection, MetaData, Table, exists, select

from standoff_server.store.db import schema
from standoff_server.store.db.bulk import insert_rows
from standoff_server.store.db.counters import set_counter
from standoff_server.store.db.vault import IS_LIVE_ROW

_AUDIT_TABLE_NAMES = {table.name for table in schema.AUDIT_TABLES}
_EXCLUDED_TABLE_NAMES = {"counters", "reviews", "slots", "free_slots"}
_BATCH_SIZE_BY_TABLE = {"audit": 100}  # One entry can list 100,000 subjects.
_DEFAULT_BATCH_SIZE = 2000


def _reflect_tables(connection: Connection) -> dict[str, Table]:
    """Return the Standoff tables of a database, with the columns of its own format."""
    metadata = MetaData()
    metadata.reflect(connection, only=lambda name, _: name in schema.metadata.tables)
    return dict(metadata.tables)


def _copy_table(
    source: Connection, target: Connection, table: Table, *conditions: ColumnElement[bool]
) -> None:
    query = select(table).where(*conditions).order_by(*table.primary_key)
    batch_size = _BATCH_SIZE_BY_TABLE.get(table.name, _DEFAULT_BATCH_SIZE)
    for rows in source.execute(query.execution_options(yield_per=batch_size)).partitions():
        insert_rows(target, table, [tuple(row) for row in rows])


def _copy_counters(source: Connection, target: Connection, names: Iterable[str]) -> None:
    query = select(schema.counters).where(schema.counters.c.name.in_(names))
    for name, value in source.execute(query):
        set_counter(target, name, value)


def copy_data_tables(source: Connection, target: Connection) -> None:
    """Copy everything but the audit log into `target`, which has the same format."""
    tables, vault, reviews = _reflect_tables(target), schema.vault, schema.reviews
    for name in sorted(tables.keys() - _AUDIT_TABLE_NAMES - _EXCLUDED_TABLE_NAMES - {vault.name}):
        _copy_table(source, target, tables[name])
    conditions = [IS_LIVE_ROW]
    if reviews.name in tables and schema.slots.name not in tables:  # as in format 2
        conditions += [
            ~exists().where(column == vault.c.id) for column in (reviews.c.id, reviews.c.record_id)
        ]
    _copy_table(source, target, vault, *conditions)
    _copy_counters(source, target, ("id", "held_time"))


def copy_audit_tables(source: Connection, target: Connection) -> None:
    for name, table in _reflect_tables(target).items():
        if name in _AUDIT_TABLE_NAMES:
            _copy_table(source, target, table)
    _copy_counters(source, target, ("audit",))
