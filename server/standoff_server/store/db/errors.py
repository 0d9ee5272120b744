"""Translation of disk and database exceptions into service errors."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Engine, exc

from standoff_server.errors import CapacityExceededError, DatabaseUnavailableError, ServiceError

_STORAGE_FULL = "the server's disk is full; nothing was changed", "STORAGE_FULL"
_SQLSTATE_DISK_FULL = "53100"
_SQLSTATE_LOCK_TIMEOUT = "55P03"


class LockTimeoutError(DatabaseUnavailableError):
    """Another session held a lock for longer than `lock_timeout`."""


def get_driver_error_types(engine: Engine) -> tuple[type[Exception], ...]:
    """Return the DBAPI exceptions that indicate a database fault, not an invalid statement."""
    driver = engine.dialect.loaded_dbapi
    return driver.OperationalError, driver.InterfaceError, driver.InternalError


def _translate_driver_error(error: BaseException) -> ServiceError:
    sqlstate = getattr(error, "sqlstate", "")
    if "disk is full" in str(error) or sqlstate == _SQLSTATE_DISK_FULL:
        return CapacityExceededError(*_STORAGE_FULL)
    if sqlstate == _SQLSTATE_LOCK_TIMEOUT:
        return LockTimeoutError("timed out waiting for a database lock that another server holds")
    return DatabaseUnavailableError("the server cannot connect to or write to its database")


@contextmanager
def translate_storage_errors(
    driver_error_types: tuple[type[Exception], ...] = (),
) -> Iterator[None]:
    """Re-raise disk and database exceptions as `ServiceError`.

    Pass `driver_error_types` if the block calls the DBAPI driver directly.
    """
    try:
        yield
    except driver_error_types as error:
        raise _translate_driver_error(error) from error
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise CapacityExceededError(*_STORAGE_FULL) from error
        raise DatabaseUnavailableError(f"disk I/O failed: {error.strerror}") from error
    except (exc.OperationalError, exc.InterfaceError, exc.InternalError, exc.TimeoutError) as error:
        raise _translate_driver_error(getattr(error, "orig", error)) from error
