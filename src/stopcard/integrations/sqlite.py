"""Stopping a running SQLite statement."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

from .._tokens.lowlevel import has_run_out, ns_left, stopped_parent
from .._workflows.stage import optional_tokens
from ..patching._calls import Calls
from ..patching._libraries._sql import note_commit, own_calls, sqlite
from ..patching._stoppable import expect_own_calls

__all__ = ["interruptible"]

C = TypeVar("C", bound=sqlite3.Connection)

_ENDS_A_TRANSACTION = re.compile(r"\s*(?:ROLLBACK|RELEASE|(COMMIT|END))\b", re.IGNORECASE)
_LOST = (
    "a stop has ended a write in an optional stage, and SQLite has rolled back the whole "
    "transaction. Commit the earlier writes before that stage"
)

expect_own_calls()

# For each connection, the innermost block around the caller. Another task may have one too.
_open: ContextVar[dict[sqlite3.Connection, "_Statements"]] = ContextVar("stopcard.sqlite_blocks")


@contextmanager
def interruptible(connection: C) -> Iterator[C]:
    """Let the blocks around stop the statements of `connection`.

        with interruptible(connection):
            rows = connection.execute(query).fetchall()

    Raises `Interrupted` or `Cancelled` on entry and for a stopped statement, and `TypeError` if
    `connection` is not an `sqlite3.Connection`. SQLite rolls back the whole transaction of an
    interrupted write. In an optional stage, which would hide that, it raises
    `sqlite3.OperationalError` if the transaction began before the block. The block uses the
    connection's one progress handler and one trace callback, and leaves none. Blocks nest.
    """
    if not isinstance(connection, sqlite3.Connection):
        raise TypeError(f"connection must be an sqlite3.Connection, not {connection!r}")
    if (calls := own_calls()) is not None:
        calls.check()
    with _Statements(connection, calls).following():
        yield connection


class _Statements:
    """Those of one `interruptible`. `sqlite3` cannot be patched, so its trace tells of each."""

    def __init__(self, connection: sqlite3.Connection, calls: Calls | None) -> None:
        self._connection = connection
        self._stopped_by: Calls | None = None
        self._handlers = sqlite.handlers_of(id(connection))
        self._calls = calls
        self._ending: re.Match[str] | None = None  # the last statement ends a transaction
        self._late = False  # the last statement began after the request
        self._in_older_transaction = False  # which began before the block

    @contextmanager
    def following(self) -> Iterator[None]:
        connection = self._connection
        ask, trace = partial(_ask, connection), partial(_trace, connection)
        with ExitStack() as stack:
            stack.callback(_open.reset, _open.set({**_open.get({}), connection: self}))
            stack.enter_context(self._handlers.following(connection, ask, trace))
            self._handlers.cap_lock_waits(connection, self._time_left())
            # With `autocommit=False` a transaction is always open, and `commit` reports its loss.
            if getattr(connection, "autocommit", True):
                self._in_older_transaction = connection.in_transaction
            try:
                yield
            except Exception as error:
                if sqlite.is_interruption(error) and sqlite.has_stopped(self._calls):
                    raise self._stop() from error
                raise
            finally:
                with suppress(sqlite3.ProgrammingError):  # it has been closed
                    self._end_statement()
            if self._stopped_by is not None:  # the block caught the error, and has half the rows
                raise self._stop()

    def _stop(self) -> BaseException:
        calls = self._stopped_by or self._calls
        assert calls is not None
        dropped = (has_run_out(each) and stopped_parent(each) is None for each in optional_tokens())
        if self._in_older_transaction and any(dropped) and not self._connection.in_transaction:
            return sqlite3.OperationalError(_LOST)
        return calls.stop()

    def begin_statement(self, sql: str) -> None:
        self._end_statement()
        if self._stopped_by is None:
            self._in_older_transaction &= self._connection.in_transaction
        self._late = sqlite.has_stopped(self._calls)
        self._ending = _ENDS_A_TRANSACTION.match(sql) if self._late else None
        self._handlers.cap_lock_waits(self._connection, self._time_left())
        # SQLite counts instructions for each statement, so it would never look during a short one.
        self._handlers.look_every(self._connection, 1 if self._stopping() else sqlite.STEPS)

    def _end_statement(self) -> None:
        commits, self._ending = self._ending and self._ending[1], None
        if commits and not self._connection.in_transaction and self._stopped_by is None:
            note_commit()

    def look(self) -> Calls | None:
        calls = self._stopping()
        self._stopped_by = self._stopped_by or calls
        return calls

    def _stopping(self) -> Calls | None:
        """The `Calls` whose stop ends the running statement now, if any."""
        if self._ending or not sqlite.has_stopped(self._calls):
            return None
        calls = own_calls()  # which differ from the block's in a shield, and in cleanup
        if calls is not None and calls.is_cleanup and not self._late:
            return self._calls  # only a statement that begins after the request is cleanup
        return calls if sqlite.has_stopped(calls) else None

    def _time_left(self) -> int | None:
        """Until both the block and its current statement are stopped, as far as deadlines tell."""
        if self._calls is None or (left := ns_left(self._calls.token)) is None:
            return None
        own = ns_left(calls.token) if (calls := own_calls()) else None
        return None if own is None else max(left, own)


def _ask(connection: sqlite3.Connection) -> Calls | None:
    return block.look() if (block := _open.get({}).get(connection)) else None


def _trace(connection: sqlite3.Connection, sql: str) -> bool:
    if block := _open.get({}).get(connection):
        block.begin_statement(sql)
    return False
