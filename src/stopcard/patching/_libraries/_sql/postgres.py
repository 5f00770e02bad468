"""Ends the statement of a PostgreSQL connection, of psycopg or psycopg2, after a request to stop.

1. The server ignores a cancel that finds no statement, as when it overtakes one. So the cancel is
   repeated, a few times only, since each takes a connection from a server that may be full.
2. A cancel names a connection, not a statement. So a call does not end while one is on its way,
   which could hit the connection's next user.
3. When the server has kept the call waiting for the grace, the connection is broken.
"""

import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NoReturn, Self
from weakref import WeakSet

from ...._tokens.clock import SYSTEM  # a server takes real time, whatever the token's clock
from ...._tokens.durations import MILLISECOND, SECOND
from ...._tokens.errors import broke_connection, errors_in
from ...._tokens.lowlevel import raise_stop
from ...._tokens.system import Bell
from ..._calls import Calls
from ..._stdlib.connections import shut_down
from ..._stoppable import stoppable
from .. import _sql
from .postgres_cancel import Send, for_psycopg, for_psycopg2

# Values of libpq's `PQtransactionStatus`, which another thread may read during a statement.
IDLE, RUNNING, IN_TRANSACTION, FAILED, CLOSED = range(5)

_BETWEEN_LOOKS = 20 * MILLISECOND
_AFTER_EACH_CANCEL = tuple(ms * MILLISECOND for ms in (20, 60, 180, 540, math.inf))
_WHILE_LEAVING = MILLISECOND // 2
_QUERY_CANCELED = "57014"

_graces: dict[int, float] = {}  # by the id of each connection that is in an `interruptible`
_spoiled: WeakSet[Any] = WeakSet()  # the connections whose transaction a stop has failed
_innermost: ContextVar["Canceller | None"] = ContextVar("stopcard.postgres", default=None)


def is_psycopg(connection: object) -> bool:
    """Whether `connection` is a blocking one of psycopg 3."""
    return isinstance(connection, getattr(sys.modules.get("psycopg"), "Connection", ()))


def is_psycopg2(connection: object) -> bool:
    return isinstance(connection, getattr(sys.modules.get("psycopg2._psycopg"), "connection", ()))


def status(connection: Any) -> int:
    if not is_psycopg2(connection):
        return int(connection.pgconn.transaction_status)
    return CLOSED if connection.closed else int(connection.get_transaction_status())


@contextmanager
def own_connection(connection: object, grace: float) -> Iterator[None]:
    """A block in which the calls on `connection` need no `patch_blocking`, and have this grace."""
    outer = _graces.get(id(connection))
    _graces[id(connection)] = grace
    try:
        yield
    finally:
        if outer is None:
            _graces.pop(id(connection), None)
        else:
            _graces[id(connection)] = outer


def is_own(connection: object) -> bool:
    return id(connection) in _graces


def stoppable_on(connection: object) -> Calls | None:
    return _sql.own_calls() if is_own(connection) else stoppable()


def forget_stop(connection: object) -> bool:
    """For the end of a transaction. Return whether a stop has failed it."""
    with suppress(KeyError):
        _spoiled.remove(connection)
        return status(connection) in (FAILED, CLOSED)
    return False


def is_stopping(connection: object) -> bool:
    """Whether a `Canceller` around the caller has taken on the ending of the running statement."""
    inner = _innermost.get()
    return inner is not None and inner.connection is connection and inner.calls.token.requested


async def raise_in_task(calls: Calls) -> NoReturn:
    """End an await as others end: by the task's interrupt, unless that has been and gone."""
    import asyncio

    await asyncio.sleep(0)
    if calls.is_cleanup:
        raise calls.stop()
    raise_stop(calls.token)


class Canceller:
    """A block around a call on `connection`, which raises the stop if that has ended the call.

    It makes no check of its own. With `cancels=False`, as for a rollback, it only does (3). It
    does nothing for as long as `spares()` holds.
    """

    def __init__(
        self, connection: Any, calls: Calls, *, cancels: bool, spares: Callable[[], bool] = bool
    ) -> None:
        self.connection = connection
        self.calls = calls
        self._had_transaction = status(connection) != IDLE
        self._cancels = cancels
        self._spares = spares
        self._lock = threading.Lock()  # keeps a look from overlapping the block's end
        self._leaving = False
        self._attempts = 0  # to cancel the running statement
        self._next_attempt_at = 0.0
        self._unanswered = False  # a cancel is on its way
        self._gives_up_at = math.inf  # finite while the server keeps the call waiting
        self._broke = False
        self._loop: object = None

    def __enter__(self) -> Self:
        self._outer = _innermost.get()
        self._frame = sys._getframe()
        self.calls.begin(self._frame, Canceller._start, self)
        _innermost.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._leave()
            while self._awaits_answer():
                Bell().wait(_WHILE_LEAVING)  # the answer may come to a thread that gevent lacks
        finally:
            stopped = self._settle(error)
        if stopped:
            stop = self.calls.stop()
            raise (broke_connection(stop) if self._broke else stop) from error

    async def __aenter__(self) -> Self:
        self._loop = sys.modules["asyncio"].get_running_loop()
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._leave()
            while self._awaits_answer():
                await sys.modules["asyncio"].sleep(_WHILE_LEAVING / SECOND)
        finally:
            stopped = self._settle(error)
        if stopped:
            await raise_in_task(self.calls)

    def _start(self) -> None:
        SYSTEM.call_at(0, self._look)  # not here, which may be an event loop or a signal handler

    def _look(self) -> None:
        """Runs on a timer's thread, from the request until the block ends."""
        send: Send | None = None
        with self._lock:
            if self._leaving or self._broke:
                return
            now, connection = SYSTEM.now_ns(), self.connection
            running = status(connection) == RUNNING and not self._spares()
            if running or self._unanswered:
                self._gives_up_at = min(self._gives_up_at, now + self._grace() * SECOND)
            else:
                self._gives_up_at, self._attempts, self._next_attempt_at = math.inf, 0, 0
            if running and self._cancels and not self._unanswered and now >= self._next_attempt_at:
                send = (for_psycopg2 if is_psycopg2(connection) else for_psycopg)(connection)
                self._next_attempt_at = now + _AFTER_EACH_CANCEL[self._attempts]
                self._attempts += 1
                self._unanswered = True
            if running and now >= self._gives_up_at:
                self._broke = True
                shut_down(connection.fileno(), loop=self._loop)
            SYSTEM.call_at(now + _BETWEEN_LOOKS, self._look)
        if send is not None:
            send(self._answered)

    def _grace(self) -> float:
        had_time = self.calls.is_cleanup and not self._cancels  # the one second of a cleanup
        return _graces.get(id(self.connection), 0 if had_time else _sql.GRACE)

    def _answered(self) -> None:
        self._unanswered = False

    def _leave(self) -> None:
        _innermost.set(self._outer)
        started = self.calls.end(self._frame)
        del self._frame
        if started:
            with self._lock:
                self._leaving = True

    def _awaits_answer(self) -> bool:
        return self._unanswered and not self._broke and SYSTEM.now_ns() < self._gives_up_at

    def _settle(self, error: BaseException | None) -> bool:
        """Close the connection if it is unsafe. Return whether the stop replaces `error`."""
        connection = self.connection
        if self._broke or self._unanswered:
            self._broke = True
            if self._had_transaction:
                _spoiled.add(connection)
            # psycopg's own `close` may be async, or give the connection to a pool.
            connection.close() if is_psycopg2(connection) else connection.pgconn.finish()
            return error is None or errors_in(error) is not None
        if error is None or not self._cancels or not self.calls.token.requested or self._spares():
            return False
        # In a pipeline, the cancel may have been sent for an earlier call.
        cancelled = _sql.error_code(error, "sqlstate", "pgcode") == _QUERY_CANCELED
        if (cancelled or errors_in(error) is None) and status(connection) == FAILED:
            _spoiled.add(connection)
        return cancelled
