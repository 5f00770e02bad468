"""The boundary around one request."""

import asyncio
import gc
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from traceback import walk_tb
from types import FrameType
from typing import Any
from urllib.parse import quote

from stopcard import Cancelled, DeadlineExceeded, StopKind, StopReport, shield

from ..._blocks.block import OUTSIDE, Block
from ..._tasks.interrupter import Interrupter
from ..._tokens import log
from ..._tokens.lowlevel import ns_left
from ..._tokens.token import requested_token
from ..._workflows.boundary import Boundary
from ..._workflows.report import SUCCESS
from .stopper import Stopper, is_stop

TIMEOUT_BODY = b"Gateway Timeout"
TIMEOUT_HEADERS = (
    ("content-type", "text/plain; charset=utf-8"),
    ("content-length", str(len(TIMEOUT_BODY))),
)

serving: ContextVar["RequestBoundary | None"] = ContextVar("stopcard.request", default=None)
"""Set by the middleware around a whole app."""


class RequestBoundary(Boundary):
    """A block around the app, which limits it until its response starts.

    Entry tells whether the app may start. The request's own stop does not leave the block.
    """

    # Most requests never change these.
    stop: StopReport[Any] | None = None  # once the block has been left, unless the app was in time
    debt: Callable[[], object] | None = None  # cleanup that a framework skips if it is stopped
    _stopper: Stopper | None = None
    _told = False  # the app was listening when the client hung up
    _swallowed: BaseException | None = None  # a stop that has not ended the app
    _origin: BaseException | None = None  # during the exit, the stop that shows where the app was
    _to_log: BaseException | None = None

    def __init__(self, method: str, path: str, limit: int | None, around: Block = OUTSIDE) -> None:
        self._method, self.around_server = method, around
        Boundary.__init__(self, limit, None, None, None, _name(method, path), interrupt=True)

    def __enter__(self) -> bool:
        in_time = self._open(self._started)
        if (interrupter := self._interrupter()) is not None:
            interrupter.put_off = self._put_off
        return in_time

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        ending = error
        if isinstance(error, Exception | None) and self.is_overruled():
            ending = self._swallowed  # an error that has lost its chain is in the log all the same
        elif self._stopper is not None and self._stopper.is_echo(error):
            ending = Cancelled(self._token)
            ending.__context__ = error
        self._origin = (self._block.interruption if self._block else None) or self._childs_stop()
        try:
            if not (handled := self._close(ending)) and ending is not error and ending is not None:
                raise ending
            if self._report is not None and not self._report.ok:
                self.stop, self._to_log = self._report, self._error_to_log(error)
            return handled
        finally:
            self._swallowed = self._origin = None
            if self._stopper is not None:
                self._stopper.give_up()

    def name_by(self, route: str | None) -> None:
        if route is not None:
            self._rename(_name(self._method, route))

    def take_stop(self, error: BaseException) -> bool:
        """Whether `error`, which a framework has caught, is this request's stop. If so, keep it."""
        if taken := self._ended is None and is_stop(error, self._token):
            self._swallowed = self._swallowed or error
        return taken

    def is_overruled(self) -> bool:
        """Whether the answer will be the 504, whatever the app responds."""
        if (block := self._block) and block.interruption and not self._has_committed(math.inf):
            self._swallowed = self._swallowed or block.interruption
        return self._swallowed is not None

    def begin_response(self) -> bool:
        """End the limit, or return False if the app's response must give way to the 504."""
        if ns_left(self._token) == 0 and self._ended is None:
            if self.is_overruled() or self._is_being_cancelled():
                return False
            if self._stopper is not None:
                self._stopper.give_up()
        self._release()
        return True

    def check(self) -> None:
        self._token.check()

    def has_ended(self) -> bool:
        return self._ended is not None

    def is_in_a_task(self) -> bool:
        return self._interrupter() is not None

    def hang_up(self, *, told: bool) -> None:
        """Stop for the client. It becomes the caller only now, which saves a link and a source."""
        if self._ended is None and (interrupter := self._interrupter()) is not None:
            self._told, self._caller = told, requested_token("client disconnected")
            interrupter.watch_token()
            self._delay(None).apply()  # which gives the token its parents, unless a commit objects

    def owe(self, debt: Callable[[], object] | None) -> None:
        self.debt = debt

    def log_stop(self) -> None:
        """For a request that was stopped before its response. A mere hang-up is no news."""
        error, self._to_log = self._to_log, None
        if self.stop is not None and self.stop.kind is StopKind.DEADLINE_REQUESTED:
            _drop_locals(error, set())
            log.error("504 for %s", timeline := self.stop.timeline(), error=error)
            _tell_sentry(error, timeline)

    def _error_to_log(self, error: BaseException | None) -> BaseException:
        """An error tracker may have seen what left the app, and drops only that very object."""
        if not isinstance(error, Exception):
            error = self._swallowed or self._childs_stop() or error
        while isinstance(error, BaseExceptionGroup) and not isinstance(error, Exception):
            error = error.exceptions[0]
        if error is None or error is self._origin:
            return self._origin or Cancelled(self._token)
        if not isinstance(error, Exception | Cancelled):  # the event loop's own cancellation
            cancellation, error = error, Cancelled(self._token).with_traceback(error.__traceback__)
            error.__context__ = cancellation.__context__
        is_alone = error.__cause__ is None and error.__context__ is None
        if is_alone and self._origin and set(_frames(error)[-1:]).isdisjoint(_frames(self._origin)):
            error.__context__ = self._origin  # an earlier call, where the time may have gone
        return error

    def _stop_report(
        self, now: int, leaving: BaseException | None, *, failed: bool = False
    ) -> StopReport[Any]:
        if leaving is not None and not failed:
            leaving = self._origin or leaving
        return super()._stop_report(now, leaving, failed=failed)

    def _has_committed(self, within: float) -> bool:
        """Whether a commit has completed `within` the last so many seconds."""
        report = self._new_report(self._clock.now_ns(), SUCCESS, None)
        done = (each for each in report.commits if each.outcome == "completed")
        return any(report.elapsed - each.started - each.elapsed < within for each in done)

    def _childs_stop(self) -> BaseException | None:
        return None if self._stopper is None else self._stopper.stop

    def _interrupter(self) -> Interrupter | None:
        return None if self._block is None else self._block.interrupter

    def _put_off(self, interrupter: Interrupter) -> bool:
        if self._stopper is None and isinstance(interrupter.task, asyncio.Task):
            self._stopper = Stopper.if_needed(interrupter, self._has_committed, told=self._told)
        return self._stopper is not None and self._stopper.is_working

    def _is_being_cancelled(self) -> bool:
        """Whether a cancellation is on its way from one task of the response to another."""
        interrupter = self._interrupter()
        if interrupter is None or not isinstance(interrupter.task, asyncio.Task):
            return False
        tasks = interrupter.task, self._stopper and self._stopper.cancelled
        caller = asyncio.current_task(interrupter.task.get_loop())
        return any(task and task is not caller and task.cancelling() for task in tasks)


def _frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in walk_tb(error.__traceback__)]


def _drop_locals(error: BaseException | None, seen: set[int]) -> None:
    """An error tracker would show them, and a query set's `repr` waits for the database again."""
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        for frame in _frames(error):
            # Only a finished frame refers to its code. To clear a suspended one would close it.
            if any(each is frame.f_code for each in gc.get_referents(frame)):
                frame.clear()
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for other in error.__cause__, error.__context__, *members:
            _drop_locals(other, seen)


def _tell_sentry(error: BaseException | None, timeline: str) -> None:
    """From version 3 on, Sentry reads no log unless it is told to, and would miss every 504."""
    sentry: Any = sys.modules.get("sentry_sdk")
    if hasattr(sentry, "get_client") and sentry.get_client().get_integration("logging") is None:
        with suppress(DeadlineExceeded), shield(1):  # it may ask the database who the user is
            sentry.capture_exception(error, extras={"timeline": timeline})


def _name(method: str, path: str) -> str:
    """A report's name goes into logs, so it has no control characters."""
    name = f"{method} {path}"
    return name if name.isprintable() else quote(name, " /", errors="backslashreplace")
