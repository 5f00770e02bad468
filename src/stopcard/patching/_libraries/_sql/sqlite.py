"""What a stop does to one call on an SQLite connection."""

import sqlite3
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from stopcard import Cancelled

from ...._tokens.errors import broke_connection
from ..._calls import Calls
from ..._stoppable import stoppable
from .sqlite_watch import Watch

# SQLite rolls back the whole transaction of an interrupted write, and a framework cannot tell. So
# this savepoint begins another, which holds any later writes, and which may not be committed.
_MARK = "stopcard_lost_the_transaction"
_marked: set[int] = set()  # the ids of the connections that may have it


class _Watch(Watch):
    def must_stop(self) -> bool:
        return super().must_stop() and stoppable() is not None


def run(
    connection: sqlite3.Connection, calls: Calls, call: Callable[[], Any], *, takes_locks: bool
) -> Any:
    calls.check()
    in_transaction = connection.in_transaction
    try:
        with _Watch(connection, calls.token, takes_locks=takes_locks):
            return call()
    except Cancelled as stop:
        if in_transaction and not connection.in_transaction:
            sqlite3.Cursor(connection).execute(f"SAVEPOINT {_MARK}")
            _marked.add(id(connection))
            broke_connection(stop)  # a rollback to one of the old savepoints will fail
        raise


def connect(calls: Calls, open_and_set_up: Callable[[Any], Any], factory: Any) -> Any:
    """Call `open_and_set_up(factory)`, whose first statements may wait for a lock."""
    with ExitStack() as stack:

        def watched(*args: Any, **options: Any) -> Any:
            connection = (factory or sqlite3.Connection)(*args, **options)
            stack.push(lambda kind, *_: kind and connection.close())
            stack.enter_context(_Watch(connection, calls.token))
            return connection

        return open_and_set_up(watched)


def forget_stop(connection: sqlite3.Connection) -> bool:
    """For the end of a transaction. Return whether a stop has lost a part of it."""
    if id(connection) in _marked:
        _marked.discard(id(connection))
        with suppress(sqlite3.OperationalError):
            sqlite3.Cursor(connection).execute(f"ROLLBACK TO {_MARK}")
            return True
    return False
