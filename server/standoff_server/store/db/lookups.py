"""A fast path for the reads that every request makes, executed directly on the DBAPI driver.

SQLAlchemy compiles each query once. Its execution overhead would exceed the cost of the search.
"""

import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol

from sqlalchemy import NullPool, Select

from standoff_server.store.db.engine import DatabaseLocation, open_driver_connection, open_engine
from standoff_server.store.db.errors import get_driver_error_types, translate_storage_errors


class QueryExecutor(Protocol):
    """A `Connection`, which reads in its transaction, or a `LookupExecutor`, which has none."""

    def execute(self, query: Select[Any], parameters: Mapping[str, Any], /) -> Iterable[Any]: ...


class _CompiledQuery(NamedTuple):
    sql: str
    parameter_order: Sequence[str] | None  # set if the driver takes positional parameters
    constants: dict[str, Any]


def _pad_to_power_of_two(items: list[Any]) -> list[Any]:
    """Repeat the last item up to a power-of-two length, to limit the variants of an IN clause."""
    return items + items[-1:] * ((1 << (len(items) - 1).bit_length()) - len(items))


def _flatten_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Expand each list into one parameter per item, named as in SQLAlchemy's IN clauses."""
    flattened: dict[str, Any] = {}
    for name, value in parameters.items():
        if isinstance(value, list):
            flattened |= {f"{name}_{index}": item for index, item in enumerate(value, 1)}
        else:
            flattened[name] = value
    return flattened


class LookupExecutor:
    """Executes SELECT statements on autocommit driver connections, so it reads committed data."""

    def __init__(self, location: DatabaseLocation, *, read_only: bool = False) -> None:
        self._engine = open_engine(location, read_only=read_only, poolclass=NullPool)
        self.driver_error_types = get_driver_error_types(self._engine)
        # IndexError means that no connection is idle; a driver error, that it was disconnected.
        self._reconnect_error_types: tuple[type[Exception], ...] = (
            IndexError,
            *self.driver_error_types,
        )
        # PostgreSQL limits connections, so there all threads share one.
        self._lock = threading.Lock() if isinstance(location, str) else nullcontext()
        self._idle_connections: list[Any] = []
        self._query_cache: dict[tuple[Any, ...], _CompiledQuery] = {}

    def execute(self, query: Select[Any], parameters: Mapping[str, Any], /) -> list[Any]:
        """Run `query` and return its rows as tuples.

        Compiled queries are cached forever, so `query` must be a module-level constant.
        """
        parameters = {
            name: _pad_to_power_of_two(value) if isinstance(value, list) else value
            for name, value in parameters.items()
        }
        flattened = _flatten_parameters(parameters)
        if (cache_key := (query, *flattened)) not in self._query_cache:
            state = query.compile(self._engine).construct_expanded_state(parameters)
            constants = {
                name: value for name, value in state.parameters.items() if name not in flattened
            }
            self._query_cache[cache_key] = _CompiledQuery(
                state.statement, state.positiontup, constants
            )
        sql, parameter_order, constants = self._query_cache[cache_key]
        flattened |= constants
        bindings = [flattened[name] for name in parameter_order] if parameter_order else flattened
        with self._lock:
            try:
                return self._fetch_rows(self._idle_connections.pop(), sql, bindings)
            except self._reconnect_error_types:
                with translate_storage_errors(self.driver_error_types):
                    return self._fetch_rows(self.open_connection(), sql, bindings)

    def open_connection(self) -> Any:
        """Open a new DBAPI connection in autocommit mode."""
        return open_driver_connection(self._engine)

    def _fetch_rows(self, connection: Any, sql: str, bindings: Any) -> list[Any]:
        try:
            rows: list[Any] = connection.execute(sql, bindings).fetchall()
        except BaseException:
            connection.close()
            raise
        self._idle_connections.append(connection)
        return rows

    def close(self) -> None:
        connections, self._idle_connections = self._idle_connections, []
        while connections:
            connections.pop().close()
