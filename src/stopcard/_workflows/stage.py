"""Stages: what each is given when it begins, and what happens when it ends."""

from __future__ import annotations

from .._core.changes import expire_in, set_deadline
from .._core.durations import SECOND, least, show, to_ns
from .._core.errors import DeadlineExceeded, stop_for, take_stops, without_stops
from .._core.token import CancellationToken, joined
from .._scopes.current import Scope, current_scope
from .._typing import TYPE_CHECKING, overload
from .arguments import require_bool, require_name

if TYPE_CHECKING:
    from contextlib import AbstractContextManager
    from types import TracebackType
    from typing import Any, Literal

    from .._core.durations import Duration
    from .boundary import Boundary
    from .records import Began, Outcome

    RequiredStage = AbstractContextManager[CancellationToken, None]
    OptionalStage = AbstractContextManager[CancellationToken, bool]

NO_RESERVE = 0  # the very object that the default is, which needs no checking


class Stage:
    """One `with` block. Without `budget` it belongs to the innermost boundary, if there is one."""

    # Most stages never change these, and defaults cost nothing to set up.
    _limit: int | None = None
    _reserve = 0
    _optional = False
    _scope: Scope | None = None

    def __init__(
        self,
        budget: Boundary | None,
        name: str,
        limit: Duration | None,
        reserve: Duration,
        optional: bool,
    ) -> None:
        self._boundary = budget
        self._name = name if type(name) is str else require_name(name)
        if limit is not None:
            self._limit = to_ns(limit, "limit")
        if reserve is not NO_RESERVE:
            self._reserve = _reserve_ns(reserve)
        if optional is not False:
            self._optional = require_bool(optional, "optional")

    def __enter__(self) -> CancellationToken:
        if self._scope is not None:
            raise RuntimeError(f"{self._title()} was entered before: call stage() for each block")
        outer = current_scope()
        base, follows, boundary = outer.token, outer.boundary, self._boundary
        if boundary is None:
            boundary = self._boundary = follows or _boundary_beyond_shield(outer)
        elif boundary is not follows:
            base, follows = reach_budget(boundary, base), boundary
        clock = CancellationToken((base,))._clock if boundary is None else boundary._token._clock
        now = clock.now_ns()
        share = base._left(now if base._clock is clock else None, True)
        if share == 0:
            raise stop_for(base)
        own, token = self._limit, None
        if self._reserve and share is not None:
            own = least(own, share - self._reserve)
        if own is not None and (boundary is None or boundary._commit is None):
            if own <= 0:
                if not self._optional:
                    raise DeadlineExceeded(self._explain_no_share(share))
                own = 0
            if share is None or own < share:
                share = own
            token = CancellationToken((base,))
            token._clock = clock
            expire_in(token, own, now)
        self._base = base  # the token of the budget, or of the stage around
        self._clock = clock
        self._began: Began = (self._name, now, share, token)
        if boundary is not None:
            boundary._journal.append(self._began)
        armed = boundary is None or boundary._interrupt
        if token is None:
            self._scope = Scope(base, outer, follows, False, armed)
            return base
        if boundary is not None and boundary._commit is not None:  # begun meanwhile, elsewhere
            set_deadline(token, None)
        self._scope = Scope(token, outer, follows, own != 0, armed)
        return token

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        scope: Scope = self._scope  # type: ignore[assignment]
        token, base, boundary = scope.token, self._base, self._boundary
        now = self._clock.now_ns()
        check = boundary is None or boundary._commit is None
        leaving = scope.leave(error, now if token._clock is self._clock else None, check)
        if token is not base and scope.lapsed:
            set_deadline(token, None)  # from now on it follows the budget
        outcome = "completed" if leaving is None else self._judge(leaving, token)
        if boundary is not None:
            boundary._journal.append((self._began, now, outcome))
        if leaving is None:
            return False
        if token is not base and token._ran_out() and take_stops(leaving, token):
            if outcome != "timed-out":
                raise stop_for(base)  # the budget ran out too, and its stop wins
            if self._optional:
                return True
            raise DeadlineExceeded(self._explain_expiry(now)) from error
        if leaving is not error:
            raise leaving
        return False

    def _judge(self, leaving: BaseException, token: CancellationToken) -> Outcome:
        if without_stops(leaving, token) is None and self._base._left() != 0:
            return "timed-out"
        return outcome_of(leaving)

    def _title(self) -> str:
        budget = None if self._boundary is None else self._boundary._name
        return f"stage {self._name!r}" + ("" if budget is None else f" of {budget!r}")

    def _explain_expiry(self, now: int) -> str:
        _, began, share, _ = self._began
        given, spent = show((share or 0) / SECOND), show((now - began) / SECOND)
        return f"{self._title()} ran out of time: it was given {given} and spent {spent}"

    def _explain_no_share(self, left: int | None) -> str:
        if left is None or left > self._reserve:
            return f"{self._title()} cannot start: its limit is not positive"
        times = f"{show(left / SECOND)} is left, and it must leave {show(self._reserve / SECOND)}"
        return f"{self._title()} cannot start: {times}"


def _reserve_ns(reserve: Duration) -> int:
    ns = to_ns(reserve, "reserve")
    if ns is None or ns < 0:
        raise ValueError(f"reserve must be finite and not negative, not {reserve!r}")
    return ns


def _boundary_beyond_shield(scope: Scope) -> Boundary | None:
    found = (each.boundary for each in scope.chain() if each.boundary and not each.lapsed)
    return next(found, None)


def reach_budget(budget: Boundary, current: CancellationToken) -> CancellationToken:
    """The token for a block of `budget` where the current token may not follow the budget's."""
    if budget._ended is not None and budget._token._left() != 0:
        raise RuntimeError("this budget has ended, so nothing more can begin in it")
    return joined(budget._token, current)


def outcome_of(error: BaseException) -> Outcome:
    """How a block ended, if `error` left it for any reason but its own share."""
    if isinstance(error, BaseExceptionGroup):
        return "failed" if error.subgroup(Exception) else "stopped"
    return "failed" if isinstance(error, Exception) else "stopped"


@overload
def stage(  # type: ignore[overload-overlap]
    name: str,
    *,
    limit: Duration | None = None,
    reserve: Duration = 0,
    optional: Literal[False] = False,
) -> RequiredStage: ...
@overload
def stage(
    name: str, *, limit: Duration | None = None, reserve: Duration = 0, optional: bool
) -> OptionalStage: ...
def stage(
    name: str, *, limit: Duration | None = None, reserve: Duration = 0, optional: bool = False
) -> Any:
    """Like `DeadlineBudget.stage`, in the innermost boundary of any kind.

    Outside any boundary it is a plain time limit:

        with stage("lookup", limit=0.5):
            await lookup()  # raises DeadlineExceeded after 0.5 s
    """
    return Stage(None, name, limit, reserve, optional)
