"""Stages: what each is given when it begins, and what happens when it ends."""

from __future__ import annotations

from .._core.changes import expire_in, set_deadline
from .._core.durations import SECOND, least, show, to_ns
from .._core.errors import DeadlineExceeded, stop_for, take_stops, without_stops
from .._core.node import STOPPED
from .._core.tasks import running_task
from .._core.token import CancellationToken, joined
from .._scopes.current import Scope, current_scope
from .._typing import TYPE_CHECKING, overload
from .arguments import require_bool, require_name
from .records import read_journal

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

    __slots__ = (
        "_base",  # the token of the budget, or of the stage around
        "_began",
        "_boundary",
        "_limit",
        "_name",
        "_optional",
        "_outer",
        "_reserve",
        "_scope",  # None if it needs none of its own
    )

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
        self._limit = None if limit is None else to_ns(limit, "limit")
        self._reserve = 0 if reserve is NO_RESERVE else _reserve_ns(reserve)
        self._optional = optional is not False and require_bool(optional, "optional")
        self._outer: Scope | None = None

    def __enter__(self) -> CancellationToken:
        if self._outer is not None:
            raise RuntimeError(f"{self._title()} was entered before: call stage() for each block")
        outer = self._outer = current_scope()
        base = outer.token
        follows = outer.boundary
        boundary = self._boundary
        if boundary is None:
            boundary = self._boundary = follows or _boundary_beyond_shield(outer)
        elif boundary is not follows:
            base, follows = reach_budget(boundary, base), boundary
        clock = CancellationToken((base,))._clock if boundary is None else boundary._token._clock
        if base._clock is not clock:  # one reading must serve the check, the share and the record
            base = CancellationToken((base,))
            base._clock = clock
        now = clock.now_ns()
        due = base._poll(now, True)
        if due is STOPPED:
            raise stop_for(base)
        self._base = base
        token = self._own_token(now, due) if self._limit is not None or self._reserve else None
        own = None if token is None else token._deadline
        self._began: Began = (self._name, now, due, token, own)
        if boundary is not None:
            boundary._journal.append(self._began)
        if token is not None:
            armed = boundary is None or boundary._interrupt
            self._scope: Scope | None = Scope(token, outer, follows, not token._fate, armed)
            if boundary is not None and boundary._commit is not None:  # meanwhile, in a thread
                set_deadline(token, None)
            return token
        if base is outer.token and follows is outer.boundary and running_task() is None:
            self._scope = None  # it would be the same as the one around
        else:
            self._scope = Scope(
                base, outer, follows, False, boundary is None or boundary._interrupt
            )
        return base

    def _own_token(self, now: int, due: int | None) -> CancellationToken | None:
        """A token for the stage's own share, or None if nothing sets it apart from the budget's."""
        share = self._limit
        if self._reserve and due is not None:
            share = least(share, due - now - self._reserve)
        if share is None or (self._boundary is not None and self._boundary._commit is not None):
            return None
        if share <= 0:
            if not self._optional:
                raise DeadlineExceeded(self._explain_no_share(None if due is None else due - now))
            share = 0
        token = CancellationToken((self._base,))
        token._clock = self._base._clock
        expire_in(token, share, now)
        return token

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        scope, boundary = self._scope, self._boundary
        token = base = self._base
        now = base._clock.now_ns()
        check = boundary is None or boundary._commit is None
        if scope is None:
            outer: Scope = self._outer  # type: ignore[assignment]
            leaving = outer.pass_exit(error, now, check)
        else:
            token = scope.token
            leaving = scope.leave(error, now, check)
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
        if without_stops(leaving, token) is None and self._base._poll() is not STOPPED:
            return "timed-out"
        return outcome_of(leaving)

    def _title(self) -> str:
        budget = None if self._boundary is None else self._boundary._name
        return f"stage {self._name!r}" + ("" if budget is None else f" of {budget!r}")

    def _explain_expiry(self, now: int) -> str:
        (record,) = read_journal([self._began], 0, now)
        given, spent = show(record.given or 0), show(record.elapsed)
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
    if budget._ended is not None and budget._token._poll() is not STOPPED:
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
