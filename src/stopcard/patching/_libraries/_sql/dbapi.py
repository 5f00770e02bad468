"""The calls that a framework makes on a connection of any driver.

Each function takes the driver's connection, and the call to make. psycopg needs little here, since
it is patched itself, and so are the sockets of drivers that are written in Python.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from stopcard import Cancelled, shield

from ..._stoppable import stoppable
from . import LOST, note_commit, postgres
from .postgres import FAILED, IDLE, IN_TRANSACTION, Canceller, is_psycopg, is_psycopg2

try:
    from sqlite3 import Connection as Sqlite

    from . import sqlite
except ImportError:  # Python can be built without it
    Sqlite = ()  # type: ignore[assignment,misc]

T = TypeVar("T")


def execute(connection: Any, call: Callable[[], T], sql: object = "") -> T:
    """Make a call that a stop refuses, or cancels in the database."""
    connection = _unwrapped(connection)
    if isinstance(connection, Sqlite):
        return sqlite.run(connection, call, stoppable(), sql)
    if not is_psycopg2(connection) or (calls := postgres.stoppable_on(connection)) is None:
        return call()
    calls.check()
    with Canceller(connection, calls, cancels=True):
        return call()


def tidy(connection: Any, call: Callable[[], T]) -> T:
    """Make a call that only a server that does not answer may end, such as a rollback."""
    connection, calls = _unwrapped(connection), stoppable()
    if isinstance(connection, Sqlite):
        call = partial(sqlite.run, connection, call, None)
        if calls is not None:
            with shield(None):
                return call()
    elif calls is not None and _is_postgres(connection):
        with Canceller(connection, calls, cancels=False), shield(None):
            return call()
    return call()


def commit(connection: Any, call: Callable[[], object], make_call: Any = execute) -> bool:
    """Make a commit that a stop refuses or cancels. Return False if it had nothing to do."""
    connection = _unwrapped(connection)
    if isinstance(connection, Sqlite):
        return sqlite.run(connection, partial(_commit, connection, call, make_call), None)
    return _commit(connection, call, make_call)


def _commit(connection: Any, call: Callable[[], object], make_call: Any) -> bool:
    if isinstance(connection, Sqlite):
        is_open, error = connection.in_transaction, connection.OperationalError
        lost = sqlite.forget_stop(connection)
    elif _is_postgres(connection):
        is_open, error = postgres.status(connection) == IN_TRANSACTION, connection.InternalError
        lost = postgres.forget_stop(connection)
    else:
        is_open, lost = True, False
    if lost:
        tidy(connection, connection.rollback)
        raise error(LOST)
    try:
        make_call(connection, call)
    except Cancelled:  # after which each framework takes the transaction to be over
        with suppress(Exception):  # the connection is broken, which has the same effect
            tidy(connection, connection.rollback)
        raise
    if is_open:
        note_commit()
    return bool(is_open)


def is_sound(connection: Any) -> bool:
    """Whether `connection` is known to be in step with its database after a stop."""
    connection = _unwrapped(connection)
    if _is_postgres(connection):
        return postgres.status(connection) in (IDLE, IN_TRANSACTION, FAILED)
    return isinstance(connection, Sqlite)


def fetcher(cursor: Any) -> Callable[[Callable[[], T]], T] | None:
    """What makes a fetch of `cursor`. None if that has its rows already, or is patched itself."""
    connection = _unwrapped(getattr(cursor, "connection", None))
    if isinstance(connection, Sqlite):
        # One row takes less time than a check would, so only the progress handler asks.
        return partial(sqlite.handlers_of(id(connection)).run, connection, stoppable)
    if is_psycopg2(connection) and cursor.name is not None:
        return partial(execute, connection)
    return None


def close(cursor: Any, call: Callable[[], T]) -> T:
    connection = _unwrapped(cursor.connection)
    if isinstance(connection, Sqlite):
        return sqlite.handlers_of(id(connection)).run(connection, None, call)
    return tidy(connection, call)


def _unwrapped(connection: Any) -> Any:
    """Tracing libraries hand a framework a proxy."""
    return getattr(connection, "__wrapped__", connection)


def _is_postgres(connection: Any) -> bool:
    return is_psycopg(connection) or is_psycopg2(connection)
