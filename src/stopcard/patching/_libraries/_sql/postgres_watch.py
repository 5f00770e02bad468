"""Ends the statements of a PostgreSQL connection once a token is requested.

1. The server ignores a cancel that finds no statement, as when it overtakes one. So the request is
   repeated for as long as one runs.
2. A cancel names a connection, not a statement. So a watch does not end while one is on its way,
   which could hit the connection's next user.
3. When the server has kept it waiting for the grace, the watch breaks the connection.
"""

import math
import sys
import threading
from contextvars import ContextVar
from typing import Self

from stopcard import SystemClock

from ...._tokens.errors import broke_connection
from ...._tokens.system import Bell
from ..._calls import Calls
from ..._stdlib.connections import shut_down
from .errors import error_code
from .postgres_cancel import Send
from .postgres_drivers import RUNNING, Driver

GRACE = 1.0  # seconds, where the user gives none

_CLOCK = SystemClock()  # a server takes real time, whatever the token's clock
_BETWEEN_LOOKS = 20_000_000
_WHILE_LEAVING = 500_000
_QUERY_CANCELED = "57014"

_innermost: ContextVar["Watch | None"] = ContextVar("stopcard.postgres", default=None)


def open_watch(connection: object) -> "Watch | None":
    """The innermost watch around the caller, if it is on this connection."""
    watch = _innermost.get()
    return watch if watch is not None and watch.driver.connection is connection else None


class Watch:
    """A block that turns the error of a statement that it has ended into `Cancelled`.

    It makes no check of its own. With `cancels=False`, as for a rollback, it only does (3).
    """

    def __init__(self, driver: Driver, calls: Calls, grace: float, *, cancels: bool = True) -> None:
        self.driver = driver
        self._calls = calls
        self.grace = grace
        self.cancels = cancels
        self._lock = threading.Lock()  # keeps a look from overlapping the block's end
        self._leaving = False
        self._unanswered = False  # a cancel is on its way
        self._gives_up_at = math.inf  # finite while the server keeps it waiting
        self._broke = False
        self._loop: object = None

    def __enter__(self) -> Self:
        self._outer = _innermost.get()
        self._frame = sys._getframe()
        self._calls.begin(self._frame, Watch._start, self)
        _innermost.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._leave()
            while self._awaits_answer():
                Bell().wait(_WHILE_LEAVING)  # the answer may come to a thread that gevent lacks
        finally:
            self._close_if_unsafe()
        self._translate(error)

    async def __aenter__(self) -> Self:
        import asyncio

        self._loop = asyncio.get_running_loop()
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        import asyncio

        try:
            self._leave()
            while self._awaits_answer():
                await asyncio.sleep(_WHILE_LEAVING / 1e9)
        finally:
            self._close_if_unsafe()
        self._translate(error)

    @property
    def stopping(self) -> bool:
        """Whether it has taken on the ending of the running statement."""
        return self._calls.token.requested

    def _start(self) -> None:
        _CLOCK.call_at(0, self._look)  # not here, which may be an event loop or a signal handler

    def _look(self) -> None:
        """Runs on a timer's thread, from the request until the block ends."""
        send: Send | None = None
        with self._lock:
            if self._leaving or self._broke:
                return
            now, running = _CLOCK.now_ns(), self.driver.status() == RUNNING
            if running or self._unanswered:
                self._gives_up_at = min(self._gives_up_at, now + self.grace * 1e9)
            else:
                self._gives_up_at = math.inf
            if running and self.cancels and not self._unanswered:
                send = self.driver.prepare_cancel()
                self._unanswered = True
            if running and now >= self._gives_up_at:
                self._broke = True
                shut_down(self.driver.connection.fileno(), loop=self._loop)
            _CLOCK.call_at(now + _BETWEEN_LOOKS, self._look)
        if send is not None:
            send(self._answered)

    def _answered(self) -> None:
        self._unanswered = False

    def _leave(self) -> None:
        _innermost.set(self._outer)
        started = self._calls.end(self._frame)
        del self._frame
        if started:
            with self._lock:
                self._leaving = True

    def _awaits_answer(self) -> bool:
        return self._unanswered and not self._broke and _CLOCK.now_ns() < self._gives_up_at

    def _close_if_unsafe(self) -> None:
        if self._broke or self._unanswered:
            self._broke = True
            self.driver.close()  # so that a pool can tell

    def _translate(self, error: BaseException | None) -> None:
        if self._broke and isinstance(error, Exception | None):
            raise broke_connection(self._calls.stop()) from error
        # In a pipeline, the cancel may have come from the watch of an earlier call.
        cancelled = error_code(error, "sqlstate", "pgcode") == _QUERY_CANCELED
        if cancelled and self.cancels and self.stopping:
            raise self._calls.stop() from error
