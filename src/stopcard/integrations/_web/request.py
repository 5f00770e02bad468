"""The boundary around one request."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from urllib.parse import quote

from ..._blocks.block import OUTSIDE, Block
from ..._tasks.interrupter import Interrupter
from ..._tokens import log
from ..._tokens.lowlevel import ns_left
from ..._tokens.token import Cancelled, requested_token
from ..._workflows.boundary import Boundary
from ..._workflows.report import StopKind, StopReport
from .errors import apps_error
from .stopper import Stopper

serving: ContextVar["Request | None"] = ContextVar("stopcard.request", default=None)
"""Set by the middleware around a whole app."""


class Request(Boundary):
    """A block around the app, which limits it until its response starts.

    Entry tells whether the app may start. The request's own stop does not leave the block.
    """

    # Most requests never change these.
    stop: StopReport[Any] | None = None  # once it has been left, unless the app was in time
    debt: Callable[[], object] | None = None  # see `owe`
    _stopper: Stopper | None = None
    _told = False  # the app was listening when the client hung up
    _displaced: BaseException | None = None  # an error that the app was handling at the stop

    def __init__(self, method: str, path: str, limit: int | None, around: Block = OUTSIDE) -> None:
        self._method, self.around_server = method, around
        Boundary.__init__(self, limit, None, None, None, _name(method, path), interrupt=True)

    def __enter__(self) -> bool:
        in_time = self._open(self._started)
        if (interrupter := self._interrupter()) is not None:
            interrupter.put_off = self._put_off
        return in_time

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        try:
            handled = self._close(None) if error is None else self._end(error)
        finally:
            if self._stopper is not None:
                self._stopper.give_up()
        if self._report is not None and not self._report.ok:
            self.stop = self._report
        return handled

    def name_by(self, route: str | None) -> None:
        if route is not None:
            self._rename(_name(self._method, route))

    def begin_response(self) -> None:
        """End the limit. Raises the stop if the response could only be cut short by now."""
        if ns_left(self._token) == 0 and self._ended is None:
            if self._is_being_cancelled():
                self._token.check()
            if self._stopper is not None:
                self._stopper.give_up()
        self._release()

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
        """Have `settle` call `debt`: cleanup that the framework skips if it is stopped."""
        self.debt = debt

    def settle(self) -> None:
        debt, self.debt = self.debt, None
        if debt is not None:
            debt()

    def log_stop(self) -> None:
        """For a request that was stopped before its response. A mere hang-up is no news."""
        report, displaced, self._displaced = self._get_report(None), self._displaced, None
        if report.kind is StopKind.DEADLINE_REQUESTED:
            log.warning("504 for %s", report.timeline(), error=displaced)
        elif displaced is not None:
            log.warning("%s", report.timeline(), error=displaced)

    def _end(self, error: BaseException) -> bool:
        stopper = self._stopper
        self._displaced = (None if stopper is None else stopper.error) or apps_error(error)
        if stopper is not None and stopper.is_echo(error):
            stop = Cancelled(self._token)
            stop.__context__ = error
            if not self._close(stop):
                raise stop
            return True
        return self._close(error)

    def _stop_report(
        self, now: int, leaving: BaseException | None, *, failed: bool = False
    ) -> StopReport[Any]:
        if leaving is not None and not failed and self._stopper is not None:
            leaving = self._stopper.stop or leaving
        return super()._stop_report(now, leaving, failed=failed)

    def _interrupter(self) -> Interrupter | None:
        return None if self._block is None else self._block.interrupter

    def _put_off(self, interrupter: Interrupter) -> bool:
        is_first = self._stopper is None and isinstance(interrupter.task, asyncio.Task)
        if is_first and (self._told or Stopper.is_needed(interrupter)):
            self._stopper = Stopper(interrupter, told=self._told)
        return self._stopper is not None and self._stopper.is_working

    def _is_being_cancelled(self) -> bool:
        """Whether a cancellation is on its way from one task of the response to another."""
        interrupter = self._interrupter()
        if interrupter is None or not isinstance(interrupter.task, asyncio.Task):
            return False
        tasks = interrupter.task, self._stopper and self._stopper.cancelled
        caller = asyncio.current_task(interrupter.task.get_loop())
        return any(task and task is not caller and task.cancelling() for task in tasks)


def _name(method: str, path: str) -> str:
    """It goes into logs, so it has no control characters."""
    name = f"{method} {path}"
    return name if name.isprintable() else quote(name, " /", errors="backslashreplace")
