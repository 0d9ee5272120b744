"""Creation and configuration of SQLAlchemy engines for SQLite and PostgreSQL."""

from pathlib import Path
from typing import Any

from sqlalchemy import URL, Engine, create_engine, event

from standoff_server.errors import SetupError
from standoff_server.store.db.schema import FORMAT_VERSION

DatabaseLocation = Path | str  # a SQLite file, or a PostgreSQL URL
APPLICATION_NAME = f"standoff-format-{FORMAT_VERSION}"  # identifies sessions in pg_stat_activity
SQLITE_BUSY_TIMEOUT_MS = 20_000
# A replica that stalls in a transaction loses its locks after this timeout. The lock timeout is
# twice as long, so requests on other replicas are delayed but do not fail.
STALL_TIMEOUT_SECONDS = 5
_BUSY_TIMEOUT_PRAGMA = f"PRAGMA busy_timeout = {SQLITE_BUSY_TIMEOUT_MS}"
_SQLITE_PRAGMAS = (
    _BUSY_TIMEOUT_PRAGMA,
    "PRAGMA journal_mode = WAL",
    "PRAGMA synchronous = FULL",
    "PRAGMA secure_delete = ON",
    "PRAGMA temp_store = MEMORY",
    "PRAGMA cache_size = -8000",
)
# Without TCP keepalives, an unreachable replica's connections stay open for two hours.
_POSTGRESQL_KEEPALIVES = (
    "SET tcp_keepalives_idle = 10",
    "SET tcp_keepalives_interval = 5",
    "SET tcp_keepalives_count = 3",
)
_POSTGRESQL_OPTIONS = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 5,
    "tcp_user_timeout": 15_000,
}


def format_transaction_timeouts(idle_seconds: int = 0, lock_seconds: int = 0) -> str:
    """Return the SQL that sets the timeouts of the current PostgreSQL transaction.

    Session settings would not do: a transaction pooler runs each transaction in any session.
    An argument of 0 selects the default.
    """
    idle_seconds = idle_seconds or STALL_TIMEOUT_SECONDS
    return (
        f"SET LOCAL idle_in_transaction_session_timeout = '{idle_seconds}s'; "
        f"SET LOCAL lock_timeout = '{lock_seconds or 2 * STALL_TIMEOUT_SECONDS}s'"
    )


def _parse_postgresql_url(url: str) -> dict[str, Any]:
    """Return the connection parameters for a libpq URL, which may list several hosts."""
    url = url.replace("postgresql+psycopg://", "postgresql://", 1)
    if not url.startswith(("postgres://", "postgresql://")):
        raise SetupError("the database URL must start with postgresql://")
    import psycopg  # an optional dependency

    try:
        parameters = psycopg.conninfo.conninfo_to_dict(url)
    except psycopg.ProgrammingError, UnicodeError:  # Their messages can quote the password.
        parameters = {}
    # An unencoded "@" or "/" in a password would put part of it in the host or port, and in errors.
    host, port = (str(parameters.get(name, "")) for name in ("host", "port"))
    if not parameters or "@" in host + str(parameters.get("dbname")) or port.strip("0123456789,"):
        raise SetupError(
            "the database URL must have the form postgresql://USER:PASSWORD@HOST:PORT/NAME, with "
            "commas between several HOST:PORT, and special characters percent-encoded"
        )
    primary_only = {"target_session_attrs": "read-write"} if "," in host else {}
    return _POSTGRESQL_OPTIONS | primary_only | parameters | {"application_name": APPLICATION_NAME}


def _build_read_only_url(path: Path) -> URL:
    """Return a URL through which closing the database leaves its files as they were.

    The last read-write connection checkpoints an existing write-ahead log, and a read-only
    connection cannot remove a log that it has created.
    """
    mode = "ro" if path.with_name(f"{path.name}-wal").exists() else "rw"
    return URL.create("sqlite", database=path.absolute().as_uri(), query={"mode": mode, "uri": "1"})


def _is_behind_pooler(driver: Any) -> bool:
    """Return whether a pooler accepted the connection: it announces a process id of its own."""
    (backend_pid,) = driver.execute("SELECT pg_backend_pid()").fetchone()
    return bool(backend_pid != driver.info.backend_pid)


def open_engine(
    location: DatabaseLocation, *, read_only: bool = False, **pool_options: Any
) -> Engine:
    """Create an engine that applies our session settings to each new connection."""
    options: dict[str, Any] = {}
    setup_statements: tuple[str, ...]
    if isinstance(location, str):
        url, options = URL.create("postgresql+psycopg"), _parse_postgresql_url(location)
        # This timeout is for lookups, which run outside transactions.
        setup_statements = (
            f"SET lock_timeout = '{2 * STALL_TIMEOUT_SECONDS}s'",
            *_POSTGRESQL_KEEPALIVES,
        )
    elif read_only:
        url = _build_read_only_url(location)
        setup_statements = _BUSY_TIMEOUT_PRAGMA, "PRAGMA query_only = ON"
    else:
        url, setup_statements = URL.create("sqlite", database=str(location)), _SQLITE_PRAGMAS
    # hide_parameters keeps templates and names out of error messages, and so out of logs.
    engine = create_engine(url, connect_args=options, hide_parameters=True, **pool_options)

    @event.listens_for(engine, "connect")
    def configure_connection(driver: Any, _: Any) -> None:
        for statement in setup_statements:
            driver.execute(statement)
        if isinstance(location, str) and _is_behind_pooler(driver):
            driver.prepare_threshold = None  # A prepared statement belongs to one session.
        driver.commit()

    return engine


def open_driver_connection(engine: Engine) -> Any:
    """Open a DBAPI connection in autocommit mode, detached from the pool. The caller closes it."""
    connection = engine.raw_connection()
    driver = connection.driver_connection
    connection.detach()
    assert driver is not None
    engine.dialect.set_isolation_level(driver, "AUTOCOMMIT")
    return driver
