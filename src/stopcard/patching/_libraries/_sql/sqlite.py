"""Ends the statement of an SQLite connection after a request to stop.

It uses the progress handler and never `interrupt()`, which is lost just before a statement, and
otherwise fails every statement, a rollback too, while any cursor of the connection is open.
"""

import math
import os
import sqlite3
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from ...._tokens.durations import MILLISECOND
from ...._tokens.errors import broke_connection
from ...._tokens.lowlevel import ns_left
from ..._calls import Calls
from ..._stdlib.readiness import wait_in_slices
from . import error_code, own_calls

T = TypeVar("T")

Ask = Callable[[], Calls | None]
"""Gives the `Calls` of the running statement, or None if nothing stops that."""

STEPS = 20_000  # instructions between two looks. Each takes the GIL, so fewer is not free
_ROUND_TO = 5  # ms, for a busy timeout, so that a run of statements seldom changes it

# SQLite rolls back the whole transaction of an interrupted write, and a framework cannot tell. So
# this savepoint begins another, which holds any later writes, and which may not be committed.
_MARK = "stopcard_lost_the_transaction"
_marked: set[int] = set()  # the ids of the connections that may have it

open_blocks: ContextVar[tuple[Any, ...]] = ContextVar("stopcard.sqlite", default=())
"""The `interruptible`s around the caller, innermost first. Each has its `connection`."""


class Handlers:
    """What the calls under way have set on one connection, which each method is given.

    A Python callback holds SQLite's mutex and wants the GIL, and most of `sqlite3` does the
    reverse. So that no two threads deadlock, they take turns, also for calls outside any block.
    """

    def __init__(self) -> None:
        self._turn = threading.RLock()
        self._asks: list[Ask] = []  # of the calls that can be stopped, innermost last
        self._progress = self._keeping_errors(self._must_stop).__next__
        self._tracers = 0
        self._failure: BaseException | None = None  # which ends any statement
        self._busy_timeout: tuple[int, int] | None = None  # the usual and the current one, in ms

    def run(self, connection: sqlite3.Connection, call: Callable[[], T], ask: Ask | None) -> T:
        """Make the call in the thread's turn. Raises the stop if that has ended it."""
        taken = self.enter(connection, ask)
        try:
            in_transaction = connection.in_transaction
            try:
                return call()
            except Exception as error:
                if ask is None or not is_interruption(error):
                    raise
                ending = error  # `ask` would take a call in this clause for cleanup
            if (calls := ask()) is None or not has_stopped(calls):
                raise ending
            stop = calls.stop()
            if in_transaction and not connection.in_transaction:
                sqlite3.Cursor(connection).execute(f"SAVEPOINT {_MARK}")
                _marked.add(id(connection))
                broke_connection(stop)  # a rollback to one of the old savepoints will fail
            raise stop from ending
        finally:
            self.leave(connection, ask, taken=taken)

    def enter(self, connection: sqlite3.Connection, ask: Ask | None) -> bool:
        """Begin a call, or a block of them. Return whether it has taken the turn."""
        taken = self._turn.acquire(False) or self._wait_for_turn(connection, ask)
        if ask is not None:
            self._asks.append(ask)
            if len(self._asks) == 1:
                try:
                    connection.set_progress_handler(self._progress, STEPS)
                except BaseException:
                    self.leave(connection, ask, taken=taken)
                    raise
        return taken

    def leave(self, connection: sqlite3.Connection, ask: Ask | None, *, taken: bool) -> None:
        failure, self._failure = self._failure, None
        try:
            if ask is not None:
                self._asks.remove(ask)
                if not self._asks:
                    busy_timeout, self._busy_timeout = self._busy_timeout, None
                    connection.set_progress_handler(None, 0)
                    if busy_timeout is not None:
                        _restore_busy_timeout(connection, *busy_timeout)
        except sqlite3.ProgrammingError:
            pass  # it has been closed
        finally:
            if taken:
                self._turn.release()
        if failure is not None:
            raise failure from None

    @contextmanager
    def tracing(
        self, connection: sqlite3.Connection, trace: Callable[[str], bool]
    ) -> Iterator[None]:
        """A block in which `trace` is told of each statement. Overlapping ones share it."""
        if not self._tracers:
            connection.set_trace_callback(self._keeping_errors(trace).send)
        self._tracers += 1
        try:
            yield
        finally:
            self._tracers -= 1
            if not self._tracers:
                with suppress(sqlite3.ProgrammingError):  # it has been closed
                    connection.set_trace_callback(None)

    def look_every(self, connection: sqlite3.Connection, steps: int) -> None:
        connection.set_progress_handler(self._progress, steps)

    def cap_lock_waits(self, connection: sqlite3.Connection, ns: int | None) -> None:
        """No callback runs while SQLite waits for a lock, so its busy timeout keeps the deadline.

        After one call with a time, it is safe in a callback.
        """
        if ns is None and self._busy_timeout is None:
            return
        usual, current = self._busy_timeout or (_busy_timeout(connection),) * 2
        wanted = usual
        if ns is not None:
            wanted = min(usual, math.ceil(ns / MILLISECOND / _ROUND_TO) * _ROUND_TO)
        self._busy_timeout = usual, wanted
        if wanted != current:
            compile_only(connection, f"PRAGMA busy_timeout = {wanted}")

    def abandon(self, connection: sqlite3.Connection, error: BaseException) -> None:
        """End a statement that a block leaves running in another thread, as a stopped await does.

        Unlike most calls, `backup` releases the GIL while it waits. Then it fails harmlessly.
        """
        earlier, self._failure = self._failure, error
        try:
            with suppress(sqlite3.Error), closing(sqlite3.connect(":memory:")) as nowhere:
                connection.backup(nowhere, name="stopcard has no such database")
        finally:
            self._failure = earlier

    def _keeping_errors(self, callback: Callable[[Any], bool]) -> Generator[bool, Any, None]:
        """A generator that answers each `send` with `callback`, and keeps an error for `leave`.

        `sqlite3` discards what a callback raises. A generator resumes inside its `try`, so it also
        catches the `KeyboardInterrupt` that a function would raise before its first line.
        """

        def answers() -> Generator[bool, Any, None]:
            answer = False
            while True:
                try:
                    while True:
                        answer = callback((yield answer))
                except GeneratorExit:
                    raise
                except BaseException as error:
                    answer, self._failure = True, error

        generator = answers()
        next(generator)
        return generator

    def _must_stop(self, _: None) -> bool:
        return self._failure is not None or has_stopped(self._asks[-1]())

    def _wait_for_turn(self, connection: sqlite3.Connection, ask: Ask | None) -> bool:
        if any(block.connection is connection for block in open_blocks.get()):
            return False  # the block that has the turn has handed its work to this thread
        if ask is None or (calls := own_calls()) is None:
            return self._turn.acquire()
        return wait_in_slices(calls, lambda seconds: self._turn.acquire(timeout=seconds), None)


@lru_cache(maxsize=64)  # which keeps those of the busiest connections between calls
def handlers_of(connection_id: int) -> Handlers:
    """It goes by id, since a connection can be given neither an attribute nor a weak reference."""
    with _finding:
        return _handlers.setdefault(connection_id, Handlers())


def has_stopped(calls: Calls | None) -> bool:
    return calls is not None and ns_left(calls.token) == 0 and not calls.spares(sys._getframe(1))


def is_interruption(error: BaseException | None) -> bool:
    """Whether `error` is one that a statement would have if a stop had ended it."""
    code = error_code(error, "sqlite_errorcode")
    return isinstance(code, int) and code & 0xFF in (sqlite3.SQLITE_INTERRUPT, sqlite3.SQLITE_BUSY)


def run(connection: sqlite3.Connection, call: Callable[[], T], calls: Calls | None) -> T:
    """Make a call that the stop of `calls` refuses or ends, and that may wait for a lock."""
    handlers = handlers_of(id(connection))
    if calls is None:
        return handlers.run(connection, call, None)
    calls.check()

    def capped() -> T:
        handlers.cap_lock_waits(connection, ns_left(calls.token))
        return call()

    return handlers.run(connection, capped, lambda: calls)


def forget_stop(connection: sqlite3.Connection) -> bool:
    """For the end of a transaction. Return whether a stop has lost a part of it."""
    if id(connection) in _marked:
        _marked.discard(id(connection))
        with suppress(sqlite3.OperationalError):
            sqlite3.Cursor(connection).execute(f"ROLLBACK TO {_MARK}")
            return True
    return False


def compile_only(connection: sqlite3.Connection, sql: str) -> None:
    """Neither run the statement nor cache it, and ignore errors. A busy timeout is set by that."""
    with suppress(sqlite3.DatabaseError):
        connection(sql)


def _busy_timeout(connection: sqlite3.Connection) -> int:
    """In ms. Zero, which needs no cap, if an authorizer refuses or the connection is closed."""
    try:
        cursor = sqlite3.Cursor(connection)  # without the connection's row factory
        return int(cursor.execute("PRAGMA busy_timeout").fetchall()[0][0])
    except (sqlite3.DatabaseError, IndexError):
        return 0


def _restore_busy_timeout(connection: sqlite3.Connection, usual: int, current: int) -> None:
    if current != usual and _busy_timeout(connection) == current:  # else the user has set it
        compile_only(connection, f"PRAGMA busy_timeout = {usual}")


def _forget_turns() -> None:
    global _finding, _handlers
    _finding, _handlers = threading.RLock(), WeakValueDictionary()
    handlers_of.cache_clear()


_finding = threading.RLock()
_handlers: WeakValueDictionary[int, Handlers] = WeakValueDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_turns)
