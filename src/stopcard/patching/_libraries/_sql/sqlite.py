"""Ends the statement of an SQLite connection after a request to stop.

It uses the progress handler and never `interrupt()`, which is lost just before a statement, and
otherwise fails every statement, a rollback too, while any cursor of the connection is open.
"""

import os
import sqlite3
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from sqlite3 import Connection
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from ...._blocks.block import OUTSIDE, last_entered
from ...._tokens.durations import MILLISECOND
from ...._tokens.errors import broke_connection
from ...._tokens.lowlevel import ns_left
from ..._calls import Calls
from ..._stdlib.readiness import wait_in_slices
from ..._stoppable import stoppable
from . import error_code, own_calls

T = TypeVar("T")

Ask = Callable[[], Calls | None]
"""Gives the `Calls` of the running statement, or None if nothing stops that."""

STEPS = 20_000  # instructions between two looks. Each takes the GIL, so fewer is not free

# SQLite rolls back the whole transaction of an interrupted write, and a framework cannot tell. So
# this savepoint begins another, which holds any later writes, and which may not be committed.
_MARK = "stopcard_lost_the_transaction"
_marked: set[int] = set()  # the ids of the connections that may have it

_turns_held: ContextVar[tuple["Handlers", ...]] = ContextVar("stopcard.sqlite", default=())


class Handlers:
    """What the calls under way have set on one connection, which each method is given.

    A Python callback holds SQLite's mutex and wants the GIL, and most of `sqlite3` does the
    reverse. So that no two threads deadlock, they take turns, also for calls outside any block.
    """

    def __init__(self) -> None:
        self._turn = threading.RLock()
        self._ask: Ask | None = None  # of the innermost call that can be stopped
        self._blocks = 0  # that are `following` it
        self._progress = self._keeping_errors(self._must_stop).__next__
        self._failure: BaseException | None = None  # which ends any statement
        self._busy_timeout: tuple[int, int] | None = None  # the usual and the current one, in ms

    def run(
        self, connection: Connection, ask: Ask | None, call: Callable[[], T], ns: int | None = None
    ) -> T:
        """Make the call in the thread's turn, with `ns` for locks. Raises a stop that ends it."""
        if ask is stoppable and last_entered() is OUTSIDE:
            ask = None  # the connection keeps any progress handler of its own
        taken = self._turn.acquire(False) or self._wait_for_turn(ask)
        outer, self._ask = self._ask, ask or self._ask
        try:
            if ask is None:
                return call()
            in_transaction = connection.in_transaction
            if outer is None:
                connection.set_progress_handler(self._progress, STEPS)
            if ns is not None:
                self.cap_lock_waits(connection, ns)
            try:
                return call()
            except Exception as error:
                if not is_interruption(error):
                    raise
                ending = error  # `ask` would take a call in this clause for cleanup
            raise _stop_in_place_of(ending, connection, ask(), in_transaction=in_transaction)
        finally:
            self._ask = outer
            if outer is None and ask is not None:
                self._leave_none(connection)
            failure, self._failure = self._failure, None
            if taken:
                self._turn.release()
            if failure is not None:
                raise failure from None

    @contextmanager
    def following(
        self, connection: Connection, ask: Ask, trace: Callable[[str], bool]
    ) -> Iterator[None]:
        """As `run`, for a block of calls. Blocks that overlap share the first one's functions."""
        with ExitStack() as stack:
            if self._turn.acquire(False) or self._wait_for_turn(ask):
                stack.callback(self._turn.release)
            stack.callback(_turns_held.reset, _turns_held.set((self, *_turns_held.get())))
            self._blocks += 1
            stack.callback(self._end_block, connection)
            if self._blocks == 1:
                self._ask = ask
                connection.set_progress_handler(self._progress, STEPS)
                # A first statement would wait for the schema before any callback, so read it now.
                self.cap_lock_waits(connection, 0)
                with suppress(sqlite3.DatabaseError):
                    connection("SELECT 1 FROM sqlite_master")  # only compiles it
                connection.set_trace_callback(self._keeping_errors(trace).send)
            try:
                yield
            except BaseException as error:
                self._abandon(connection, error)
                raise

    def look_every(self, connection: Connection, steps: int) -> None:
        connection.set_progress_handler(self._progress, steps)

    def cap_lock_waits(self, connection: Connection, ns: int | None) -> None:
        """No callback runs while SQLite waits for a lock, so a timeout keeps the deadline."""
        if self._busy_timeout is None:
            usual = current = _busy_timeout(connection)
        else:
            usual, current = self._busy_timeout
        wanted = usual if ns is None or ns >= usual * MILLISECOND else ns // MILLISECOND + 1
        self._busy_timeout = usual, wanted
        if wanted != current:
            connection(f"PRAGMA busy_timeout = {wanted}")  # which acts as it is compiled

    def _end_block(self, connection: Connection) -> None:
        self._blocks -= 1
        failure, self._failure = self._failure, None
        if not self._blocks:
            self._ask = None
            with suppress(sqlite3.ProgrammingError):  # it has been closed
                connection.set_trace_callback(None)
            if self._busy_timeout and self._busy_timeout[1] != _busy_timeout(connection):
                self._busy_timeout = None  # the block has set one of its own
            self._leave_none(connection)
        if failure is not None:
            raise failure from None

    def _leave_none(self, connection: Connection) -> None:
        (usual, current), self._busy_timeout = self._busy_timeout or (0, 0), None
        try:
            connection.set_progress_handler(None, 0)
            if current != usual:
                connection(f"PRAGMA busy_timeout = {usual}")
        except sqlite3.DatabaseError:
            pass  # it has been closed

    def _abandon(self, connection: Connection, error: BaseException) -> None:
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
        """A generator that answers each `send` with `callback`, and keeps an error for the end.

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
        return self._failure is not None or has_stopped(self._ask and self._ask())

    def _wait_for_turn(self, ask: Ask | None) -> bool:
        if self._blocks and self in _turns_held.get():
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


def run(connection: Connection, call: Callable[[], T], calls: Calls | None, sql: object = "") -> T:
    """Make a call that the stop of `calls` refuses or ends, and that may wait for a lock."""
    handlers = handlers_of(id(connection))
    if calls is None:
        return handlers.run(connection, None, call)
    if (ns := ns_left(calls.token)) == 0:
        calls.check()
    if isinstance(sql, str) and "busy_timeout" in sql.lower():  # the program reads or sets its own
        ns = None
    return handlers.run(connection, lambda: calls, call, ns)


def _stop_in_place_of(
    error: Exception, connection: Connection, calls: Calls | None, *, in_transaction: bool
) -> BaseException:
    if calls is None or not has_stopped(calls):
        return error
    stop = calls.stop()
    stop.__cause__ = error
    if in_transaction and not connection.in_transaction:
        sqlite3.Cursor(connection).execute(f"SAVEPOINT {_MARK}")
        _marked.add(id(connection))
        broke_connection(stop)  # a rollback to one of the old savepoints will fail
    return stop


def forget_stop(connection: Connection) -> bool:
    """For the end of a transaction. Return whether a stop has lost a part of it."""
    if id(connection) in _marked:
        _marked.discard(id(connection))
        with suppress(sqlite3.OperationalError):
            sqlite3.Cursor(connection).execute(f"ROLLBACK TO {_MARK}")
            return True
    return False


def _busy_timeout(connection: Connection) -> int:
    """In ms. Zero, which needs no cap, if an authorizer refuses or the connection is closed."""
    try:
        cursor = sqlite3.Cursor(connection)  # without the connection's row factory
        return int(cursor.execute("PRAGMA busy_timeout").fetchall()[0][0])
    except (sqlite3.DatabaseError, IndexError):
        return 0


def _forget_turns() -> None:
    global _finding, _handlers
    _finding, _handlers = threading.RLock(), WeakValueDictionary()
    handlers_of.cache_clear()


_finding = threading.RLock()
_handlers: WeakValueDictionary[int, Handlers] = WeakValueDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_turns)
