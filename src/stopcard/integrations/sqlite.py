"""Stopping a running SQLite statement."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from stopcard import Cancelled, current_token

from ..patching._libraries._sql.optional import optional_stage_ran_out
from ..patching._libraries._sql.sqlite_watch import Watch

__all__ = ["interruptible"]

C = TypeVar("C", bound=sqlite3.Connection)

_LOST = (
    "a stop has ended a write in an optional stage, and SQLite has rolled back the whole "
    "transaction. Commit the earlier writes before that stage"
)


@contextmanager
def interruptible(connection: C) -> Iterator[C]:
    """Stop a statement that runs on `connection` when the token current at entry is requested.

        with interruptible(connection):
            rows = connection.execute(query).fetchall()

    Raises `Cancelled` on entry and for such a stop, and `TypeError` if `connection` is not an
    `sqlite3.Connection`. SQLite rolls back the whole transaction of an interrupted write. In an
    optional stage, which would hide that, it raises `sqlite3.OperationalError` if the transaction
    began before the block. The block uses the connection's one progress handler and one trace
    callback, and leaves none. Blocks nest.
    """
    if not isinstance(connection, sqlite3.Connection):
        raise TypeError(f"connection must be an sqlite3.Connection, not {connection!r}")
    token = current_token()
    token.check()
    # With `autocommit=False` a transaction is always open, and `commit` itself reports its loss.
    silent = getattr(connection, "autocommit", True)
    watch = Watch(connection, token, many_statements=True)
    try:
        with watch:
            yield connection
    except Cancelled as stop:
        if silent and watch.lost_transaction() and optional_stage_ran_out():
            raise sqlite3.OperationalError(_LOST) from stop
        raise
