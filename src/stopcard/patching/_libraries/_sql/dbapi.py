"""The calls that a framework makes on a connection of any driver.

Each function takes the driver's connection or cursor, and the call to make.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from stopcard import Cancelled, shield

from ..._stoppable import stoppable
from . import postgres
from .lost import LOST
from .postgres_drivers import BETWEEN_STATEMENTS, Psycopg2, driver_for

_Call = Callable[[], Any]


def execute(connection: Any, call: _Call, *, takes_locks: bool = True) -> Any:
    """Make a call that a stop refuses, or cancels in the database."""
    if (calls := stoppable()) is None:
        return call()
    connection = _unwrapped(connection)
    if _is_sqlite(connection):
        return sqlite_calls().run(connection, calls, call, takes_locks=takes_locks)
    if not isinstance(driver := driver_for(connection), Psycopg2):
        return call()  # psycopg is patched itself, and so are the sockets of other drivers
    try:
        with postgres.watch_for(driver, calls, checks=True, cancels=True):
            return call()
    except Cancelled:
        postgres.note_stop(driver)
        raise


def fetch(cursor: Any, call: _Call) -> Any:
    return execute(cursor.connection, call, takes_locks=False)


def fetches_lazily(cursor: Any) -> bool:
    """Whether `cursor` needs `fetch`. Others have their rows already, or are patched themselves."""
    connection = _unwrapped(getattr(cursor, "connection", None))
    return _is_sqlite(connection) or (
        isinstance(driver_for(connection), Psycopg2) and cursor.name is not None
    )


def tidy(connection: Any, call: _Call) -> Any:
    """Make a call that only a server that does not answer may end, such as a rollback."""
    if (calls := stoppable()) is None:
        return call()
    connection = _unwrapped(connection)
    if _is_sqlite(connection):
        with shield(None):
            return call()
    if (driver := driver_for(connection)) is None:
        return call()
    with postgres.watch_for(driver, calls, checks=False, cancels=False):
        return call()


def commit(connection: Any, call: _Call) -> Any:
    """After a commit that was stopped, both frameworks take the transaction to be over."""
    connection = _unwrapped(connection)
    if error := _lost_transaction(connection):
        tidy(connection, connection.rollback)
        raise error(LOST)
    try:
        return execute(connection, call)
    except Cancelled:
        with suppress(Exception):  # the connection is broken, which has the same effect
            tidy(connection, connection.rollback)
        raise


def is_sound(connection: Any) -> bool:
    """Whether `connection` is known to be in step with its database after a `Cancelled`."""
    connection = _unwrapped(connection)
    driver = driver_for(connection)
    return _is_sqlite(connection) or (driver is not None and driver.status() in BETWEEN_STATEMENTS)


def _lost_transaction(connection: Any) -> type[Exception] | None:
    """The driver's class of error, if a stop has taken a part of the open transaction."""
    if _is_sqlite(connection):
        return connection.OperationalError if sqlite_calls().forget_stop(connection) else None
    driver = driver_for(connection)
    return connection.InternalError if driver and postgres.forget_stop(driver) else None


def _unwrapped(connection: Any) -> Any:
    """Tracing libraries hand a framework a proxy."""
    return getattr(connection, "__wrapped__", connection)


def _is_sqlite(connection: Any) -> bool:
    return isinstance(connection, getattr(sys.modules.get("_sqlite3"), "Connection", ()))


@cache
def sqlite_calls() -> Any:
    from . import sqlite  # late, since Python can be built without it

    return sqlite
