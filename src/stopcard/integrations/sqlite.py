"""Stopping a running SQLite statement."""

from __future__ import annotations

import sqlite3
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

from stopcard import CancellationToken, current_token

__all__ = ["interruptible"]

C = TypeVar("C", bound=sqlite3.Connection)

# Virtual machine instructions between two looks. Each look takes the GIL, so fewer is not free.
_STEPS = 20_000


class _Block:
    def __init__(self, token: CancellationToken) -> None:
        self.token = token
        self.interrupted = False
        self.abandoned = False  # an exception has left it
        self.error: BaseException | None = None  # from a signal handler, during a statement

    def must_stop(self) -> bool:
        # The current token differs from the block's inside a shield.
        stop = self.abandoned or (self.token.requested and current_token().requested)
        self.interrupted |= stop
        return stop


_innermost: ContextVar[_Block | None] = ContextVar("stopcard.sqlite", default=None)
_open: Counter[int] = Counter()  # blocks, by the id of their connection
_open_lock = threading.Lock()


@contextmanager
def interruptible(connection: C) -> Iterator[C]:
    """Stop a statement that runs on `connection` when the token current at entry is requested.

        with interruptible(connection):
            rows = connection.execute(query).fetchall()

    Raises `Cancelled` on entry and for such a stop, and `TypeError` if `connection` is not an
    `sqlite3.Connection`. SQLite rolls back the whole transaction of an interrupted write. The block
    uses the connection's one progress handler, and leaves none. Blocks nest.
    """
    if not isinstance(connection, sqlite3.Connection):
        raise TypeError(f"connection must be an sqlite3.Connection, not {connection!r}")
    token = current_token()
    token.check()
    block = _Block(token)
    with _progress_handler(connection), _lock_waits_capped(connection, token):
        outer = _innermost.get()
        _innermost.set(block)
        try:
            yield connection
        except BaseException as error:
            block.abandoned = True
            _outwait_other_threads(connection)
            if block.error is not None:
                raise block.error from None
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_INTERRUPT, sqlite3.SQLITE_BUSY):
                token.check()
            raise
        finally:
            _innermost.set(outer)
    # The block may have caught the statement's error, and gone on with half of the rows.
    if block.error is not None:
        raise block.error
    if block.interrupted:
        token.check()


@contextmanager
def _progress_handler(connection: sqlite3.Connection) -> Iterator[None]:
    key = id(connection)
    try:
        with _open_lock:
            _open[key] += 1
            first = _open[key] == 1
        if first:
            verdicts = _verdicts()
            next(verdicts)
            connection.set_progress_handler(verdicts.__next__, _STEPS)
        yield
    finally:
        with _open_lock:
            _open[key] -= 1
            if last := not _open[key]:
                del _open[key]
        if last:
            with suppress(sqlite3.ProgrammingError):  # closed in the block
                connection.set_progress_handler(None, 0)


def _outwait_other_threads(connection: sqlite3.Connection) -> None:
    """Wait for a statement that the block has left running, as a cancelled `await` does.

    Most calls wait for the connection's mutex while they hold the GIL, which the statement's
    progress handler needs: a deadlock. This one releases it, and then fails without any effect.
    """
    with suppress(sqlite3.Error):
        connection.blobopen("", "", 0, readonly=True, name="stopcard has no such database")


def _verdicts() -> Iterator[bool]:
    """Whether to stop, each time SQLite asks.

    `sqlite3` discards what a handler raises. A generator resumes inside its `try`, so it catches
    the `KeyboardInterrupt` that a function would raise before its first line.
    """
    stop = False
    while True:
        try:
            while True:
                yield stop
                block = _innermost.get()
                stop = block is not None and block.must_stop()
        except GeneratorExit:
            raise
        except BaseException as error:
            stop = True
            if block := _innermost.get():
                block.error = error


@contextmanager
def _lock_waits_capped(connection: sqlite3.Connection, token: CancellationToken) -> Iterator[None]:
    """No handler runs while SQLite waits for a lock, so its own timeout must keep the deadline."""
    usual = None
    if (left := token.as_timeout()) is not None:
        usual, cap = _busy_timeout(connection), round(left * 1000)
        if usual is not None and cap < usual:
            _busy_timeout(connection, f"= {cap}")
        else:
            usual = None
    try:
        yield
    finally:
        if usual is not None:
            _busy_timeout(connection, f"= {usual}")


def _busy_timeout(connection: sqlite3.Connection, assignment: str = "") -> int | None:
    """Read or set it, in ms. None if an authorizer refuses, or the connection is closed."""
    with suppress(sqlite3.DatabaseError):
        cursor = sqlite3.Cursor(connection)  # without the connection's row factory
        for (milliseconds,) in cursor.execute(f"PRAGMA busy_timeout {assignment}").fetchall():
            return int(milliseconds)
    return None
