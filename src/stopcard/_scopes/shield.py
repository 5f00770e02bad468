"""`shield`: hold off the scopes around a block."""

from __future__ import annotations

import sys

from .._core import log
from .._core.changes import retire
from .._core.durations import SECOND, optional_ns, show
from .._core.errors import DeadlineExceeded, take_stops
from .._core.node import STOPPED
from .._core.token import CancellationToken
from .._typing import TYPE_CHECKING
from .current import Scope, current_scope

if TYPE_CHECKING:
    from types import TracebackType

    from .._core.durations import Duration
    from .._core.node import Node


def open_shield(grace: int | None, beside: Node) -> Scope:
    """Open a scope that follows no other, on the clock that a child of `beside` would have."""
    distance = beside._clock_distance
    token = CancellationToken((), None if distance is None else beside._clock, grace)
    token._clock_distance = None if distance is None else distance + 1
    outer = current_scope()
    opened = Scope(token, outer, None, private=True, armed=True)
    if opened.task is not None:
        opened.shields = True
        if any(each.task is not None and each.interrupts for each in outer.chain()):
            opened.loop.hold_off(opened)
    return opened


def leave_shield(opened: Scope, error: BaseException | None) -> bool:
    """End such a scope. Return whether its own grace is what stopped the block."""
    leaving = opened.leave(error, None, False)
    if opened.lapsed:
        retire(opened.token, ())
    if leaving is None:
        return False
    if take_stops(leaving, opened.token):
        return True
    if leaving is not error:
        raise leaving
    return False


class shield:  # noqa: N801
    """Hold off the scopes around a block, for at most `grace` (None: for as long as it takes).

        finally:
            with shield(2):
                await connection.close()

    Entry gives the block's own token. If the grace runs out while a stop, the framework's
    cancellation or Ctrl-C is on its way, a warning is logged and that goes on. Otherwise it raises
    `DeadlineExceeded`. It does not hold off the framework's own cancellation.
    """

    __slots__ = ("_grace", "_scope", "_unwinding")

    def __init__(self, grace: Duration | None) -> None:
        self._grace = optional_ns(grace, "grace")
        self._scope: Scope | None = None

    def __enter__(self) -> CancellationToken:
        if self._scope is not None:
            raise RuntimeError("this shield is open already: call shield(grace) for each block")
        self._unwinding = _is_stopping(sys.exception())
        self._scope = open_shield(self._grace, current_scope().token)
        return self._scope.token

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        ended, self._scope = self._scope, None
        if ended is None:
            raise RuntimeError("this shield is not open")
        if not leave_shield(ended, error):
            return False
        problem = f"the shield's grace of {show(max(0, self._grace or 0) / SECOND)} ran out"
        around = current_scope().token
        if not self._unwinding and around._poll() is not STOPPED:
            raise DeadlineExceeded(problem) from error
        log.warning("%s while the work around it was stopping; its block did not finish", problem)
        if not self._unwinding:
            around.check()
        return True


def _is_stopping(error: BaseException | None) -> bool:
    """Whether the program is handling, at any depth, what `except Exception` lets pass."""
    while isinstance(error, Exception) and not error.__suppress_context__:
        error = error.__context__
    return error is not None and not isinstance(error, Exception)
