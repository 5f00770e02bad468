"""The scope around a piece of somebody else's code that a wait runs: one take, or a coroutine."""

from __future__ import annotations

from .._core.changes import set_deadline
from .._core.clock import SYSTEM
from .._core.durations import SECOND, show
from .._core.errors import DeadlineExceeded, stop_for, take_stops
from .._core.node import STOPPED
from .._core.token import NEVER, CancellationToken, joined
from .._core.wait import Wait
from .._scopes.current import Scope, current_scope
from .._typing import TYPE_CHECKING

if TYPE_CHECKING:
    from types import TracebackType


class Step:
    """Checks on entry but not on exit, so that a result which has arrived is kept."""

    __slots__ = ("_base", "_borrowed", "_given", "_idle", "_scope", "_wait")

    def __init__(self, token: CancellationToken, idle: int | None = None) -> None:
        self._given = token
        self._idle = idle

    def __enter__(self) -> None:
        outer = current_scope()
        token = self._base = joined(self._given, outer.token)
        token.check()
        if self._idle is not None:
            token = CancellationToken(() if token is NEVER else (token,), None, self._idle)
        self._borrowed = token is outer.token and outer.can_lend()
        if self._borrowed:
            self._scope = outer
        else:
            private = token is not self._given and token is not outer.token
            self._scope = Scope(token, outer, outer.boundary, private, True)
        self._wait = None
        if (clock := token.clock) is not SYSTEM and self._scope.is_calling():
            self._wait = Wait(token, clock, done=NEVER)  # only so that the clock can count it
            self._wait.loop, self._wait.task = self._scope.loop, self._scope.task
            clock._blocked(self._wait)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._wait is not None:
            self._wait.clock._resumed(self._wait)
        ended = self._scope
        leaving = (ended.pass_exit if self._borrowed else ended.leave)(error, None, False)
        if self._idle is not None:
            if ended.lapsed:
                set_deadline(ended.token, None)  # a generator may have kept the token
            elif (
                leaving is not None and ended.token._ran_out() and take_stops(leaving, ended.token)
            ):
                if self._base._poll() is STOPPED:
                    raise stop_for(self._base)
                idle = show(max(0, self._idle) / SECOND)
                raise DeadlineExceeded(f"no item came within the idle limit of {idle}") from leaving
        if leaving is not error and leaving is not None:
            raise leaving
