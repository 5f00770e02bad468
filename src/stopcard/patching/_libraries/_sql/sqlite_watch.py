"""Ends the statements of an SQLite connection once a token is requested.

It uses callbacks and never `interrupt()`, which is lost just before a statement, and otherwise
fails every statement, a rollback too, for as long as any cursor of the connection is open.
"""

import math
import re
import sqlite3
import threading
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from contextvars import ContextVar
from typing import Any, Self

from stopcard import CancellationToken, current_token

from .errors import error_code
from .sqlite_lock_waits import LockWaits

# Virtual machine instructions between two looks. Each look takes the GIL, so fewer is not free.
_STEPS = 20_000
_STOPS = (sqlite3.SQLITE_INTERRUPT, sqlite3.SQLITE_BUSY)
_ENDS_A_TRANSACTION = re.compile(r"\s*(ROLLBACK|RELEASE|COMMIT|END)\b", re.IGNORECASE)

_innermost: ContextVar["Watch | None"] = ContextVar("stopcard.sqlite", default=None)


class Watch:
    """A block that turns the error of a statement that it has ended into `Cancelled`.

    It makes no check of its own. It needs `many_statements` unless it holds a single call, and
    is cheaper without `takes_locks`, as for a fetch.
    """

    def __init__(
        self,
        connection: sqlite3.Connection,
        token: CancellationToken,
        *,
        many_statements: bool = False,
        takes_locks: bool = True,
    ) -> None:
        self._connection = connection
        self._token = token
        self._many_statements = many_statements
        self._takes_locks = takes_locks
        self._interrupted = False
        self._in_older_transaction = many_statements and connection.in_transaction
        self._abandoned = False  # an exception has left it
        self._error: BaseException | None = None  # from a signal handler, during a callback

    def __enter__(self) -> Self:
        self._hooks = _Hooks.take(self._connection)
        self._outer = _innermost.get()
        try:
            _innermost.set(self)
            self._hooks.install(follow_statements=self._many_statements)
            if self._takes_locks:
                self._hooks.cap_lock_waits()
        except BaseException:
            self._leave()
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is not None:
                self._abandoned = True
                _outwait_other_threads(self._connection)
        finally:
            self._leave()
        if self._error is not None:
            raise self._error from None
        if error is None:
            stopped = self._interrupted  # the block caught the error, and has half of the rows
        else:
            code = error_code(error, "sqlite_errorcode")
            stopped = isinstance(code, int) and code & 0xFF in _STOPS
        if stopped and self._token.requested:
            current_token().check()  # which the owner knows, even if `_token` only times a cleanup

    def _leave(self) -> None:
        _innermost.set(self._outer)
        self._hooks.give_back()

    def lost_transaction(self) -> bool:
        """With `many_statements`: whether it has ended a transaction that began before it."""
        older = self._interrupted and self._in_older_transaction
        return older and not self._connection.in_transaction

    def note_statement(self) -> None:
        if self._in_older_transaction and not self._interrupted:
            self._in_older_transaction = self._connection.in_transaction

    def must_stop(self) -> bool:
        if self._abandoned or self._error is not None:
            return True
        # The current token differs from the block's inside a shield.
        return self._token.requested and current_token().requested

    def interrupts(self) -> bool:
        stop = self.must_stop()
        self._interrupted |= stop
        return stop

    def time_left(self) -> float:
        """The seconds after which `must_stop` will hold, as far as deadlines tell."""
        return max(_time_left(self._token), _time_left(current_token()))

    def fail(self, error: BaseException) -> None:
        self._error = error


def _outwait_other_threads(connection: sqlite3.Connection) -> None:
    """Wait for a statement that the block has left running, as a cancelled `await` does.

    Most calls wait for the connection's mutex while they hold the GIL, which the statement's
    callbacks need: a deadlock. This one releases it, and then fails without touching the file.
    """
    with suppress(sqlite3.Error), closing(sqlite3.connect(":memory:")) as nowhere:
        connection.backup(nowhere, name="stopcard has no such database")


def _time_left(token: CancellationToken) -> float:
    left = 0 if token.requested else token.remaining
    return math.inf if left is None else left


class _Hooks:
    """What the open watches of one connection have set on it. Each acts for the innermost watch."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._lock_waits = LockWaits(connection)
        self._users = 0
        self._follows = False
        self._eager = False  # the progress handler is asked at every instruction
        self._spared = False  # the running statement ends a transaction
        self._progress: Callable[[], bool] | None = None

    @classmethod
    def take(cls, connection: sqlite3.Connection) -> "_Hooks":
        new = _hooks.get(id(connection)) or cls(connection)
        with _hooks_lock:
            hooks = _hooks.setdefault(id(connection), new)
            hooks._users += 1
        return hooks

    def give_back(self) -> None:
        with _hooks_lock:
            self._users -= 1
            if last := not self._users:
                del _hooks[id(self._connection)]
        if not last:
            self.cap_lock_waits()
            return
        with suppress(sqlite3.ProgrammingError):  # closed in the block
            self._connection.set_progress_handler(None, 0)
            if self._follows:
                self._connection.set_trace_callback(None)
        self._progress = None  # a cycle, which would keep the connection open
        self._lock_waits.restore()

    def install(self, *, follow_statements: bool) -> None:
        if self._progress is None:
            self._progress = _keeping_errors(self._on_progress).__next__
            self._connection.set_progress_handler(self._progress, _STEPS)
        if follow_statements and not self._follows:
            self._follows = True
            self._lock_waits.load_schema()
            self._connection.set_trace_callback(_keeping_errors(self._on_statement).send)

    def cap_lock_waits(self) -> None:
        watch = _innermost.get()
        self._lock_waits.cap(math.inf if watch is None else watch.time_left())

    def _on_progress(self, _: None) -> bool:
        watch = _innermost.get()
        return watch is not None and not self._spared and watch.interrupts()

    def _on_statement(self, sql: str) -> bool:
        self.cap_lock_waits()
        if (watch := _innermost.get()) is not None:
            watch.note_statement()
        # SQLite counts instructions for each statement, so it never asks during a short one.
        eager = watch is not None and watch.must_stop()
        self._spared = eager and _ENDS_A_TRANSACTION.match(sql) is not None
        if eager != self._eager:
            self._eager = eager
            self._connection.set_progress_handler(self._progress, 1 if eager else _STEPS)
        return False


_hooks: dict[int, _Hooks] = {}  # by the id of the connection
_hooks_lock = threading.Lock()


def _keeping_errors(callback: Callable[[Any], bool]) -> Generator[bool, Any, None]:
    """A generator that answers each `send` with `callback`, and gives an error to the watch.

    `sqlite3` discards what a callback raises. A generator resumes inside its `try`, so it catches
    the `KeyboardInterrupt` that a function would raise before its first line.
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
                answer = True
                if watch := _innermost.get():
                    watch.fail(error)

    generator = answers()
    next(generator)
    return generator
