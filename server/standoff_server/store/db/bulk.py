"""Helpers for statements that involve many rows."""

from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import Connection, Table


def split_into_chunks[T](items: Sequence[T], chunk_size: int = 4096) -> Iterator[Sequence[T]]:
    """Yield slices of at most `chunk_size` items, because databases limit the size of IN lists."""
    return (items[start : start + chunk_size] for start in range(0, len(items), chunk_size))


def insert_rows(connection: Connection, table: Table, rows: Sequence[tuple[Any, ...]]) -> None:
    """Insert complete `rows`, given in column order.

    Passing tuples directly to the driver is several times faster than SQLAlchemy's dicts.
    """
    if rows:
        placeholder = "?" if connection.dialect.name == "sqlite" else "%s"
        placeholders = ", ".join([placeholder] * len(table.c))
        connection.exec_driver_sql(f"INSERT INTO {table.name} VALUES ({placeholders})", list(rows))
