"""Named integer counters, which allocate ids and serve as write locks."""

from sqlalchemy import Connection, bindparam, select, update

from standoff_server.store.db.schema import counters

_ADVANCE_COUNTER = (
    update(counters)
    .where(counters.c.name == bindparam("counter_name"))
    .values(value=counters.c.value + bindparam("increment"))
    .returning(counters.c.value)
)


def advance_counter(connection: Connection, name: str, increment: int) -> range:
    """Add `increment` to the counter and return the allocated values.

    The counter's row stays locked until commit, so values become visible in order.
    """
    parameters = {"counter_name": name, "increment": increment}
    last_value = connection.execute(_ADVANCE_COUNTER, parameters).scalar_one()
    return range(last_value - increment + 1, last_value + 1)


def get_counter(connection: Connection, name: str) -> int:
    return int(connection.scalars(select(counters.c.value).where(counters.c.name == name)).one())


def set_counter(connection: Connection, name: str, value: int) -> None:
    connection.execute(update(counters).where(counters.c.name == name).values(value=value))
