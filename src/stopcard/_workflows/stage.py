"""Stages: what each is given when it begins, and what happens when it ends."""

from __future__ import annotations

from collections import deque
from contextvars import Context

from .._core.changes import set_deadline
from .._core.durations import SECOND, least, show, to_ns
from .._core.errors import DeadlineExceeded, stop_for, take_stops, without_stops
from .._core.node import STOPPED
from .._core.token import NEVER, CancellationToken, joined
from .._scopes.current import Scope, current_scope
from .._typing import TYPE_CHECKING, overload
from .arguments import require_bool, require_name
from .boundary import Boundary
from .records import read_journal

if TYPE_CHECKING:
    from contextlib import AbstractContextManager
    from types import TracebackType
    from typing import Any, Literal

    from .._core.durations import Duration
    from .records import Began, Outcome

    Terms = tuple[int | None, int, bool]
    RequiredStage = AbstractContextManager[CancellationToken, None]
    OptionalStage = AbstractContextManager[CancellationToken, bool]

NO_RESERVE = 0  # the very object that the default is, which needs no checking

_NOWHERE = Context().run(Boundary, None, NEVER, NEVER, None, None, True)  # for stages outside any
_NOWHERE._journal = deque(maxlen=0)  # type: ignore[assignment]


class Stage:
    """One `with` block. Given `_NOWHERE`, it belongs to the innermost boundary, if there is one."""

    __slots__ = (
        "_base",  # the token of the budget, or of the stage around
        "_began",
        "_boundary",
        "_name",
        "_outer",
        "_scope",  # None if it has borrowed `_outer`
        "_terms",  # limit, reserve and optional, unless all are the default
    )

    def __init__(
        self, budget: Boundary, name: str, limit: Duration | None, reserve: Duration, optional: bool
    ) -> None:
        self._boundary = budget
        self._name = name if type(name) is str else require_name(name)
        self._outer: Scope | None = None
        self._terms: Terms | None = None
        if limit is not None or reserve is not NO_RESERVE or optional is not False:
            self._terms = (
                None if limit is None else to_ns(limit, "limit"),
                0 if reserve is NO_RESERVE else _reserve_ns(reserve),
                optional is not False and require_bool(optional, "optional"),
            )

    def __enter__(self) -> CancellationToken:
        if self._outer is not None:
            raise RuntimeError(f"{self._title()} was entered before: call stage() for each block")
        outer = self._outer = current_scope()
        base = outer.token
        boundary = follows = self._boundary
        if not (at_home := outer is boundary._scope):
            base, boundary, follows = self._find_place(outer)
            at_home = base is outer.token and follows is outer.boundary
        self._base = base
        now = base._clock.now_ns()
        due = base._poll(now, True)
        if due is STOPPED:
            raise stop_for(base)
        if self._terms is None or (token := self._own_token(now, due, self._terms)) is None:
            self._began: Began = (self._name, now, due, None, None)
            boundary._journal.append(self._began)
            if at_home and outer.can_lend():
                self._scope: Scope | None = None
            else:
                self._scope = Scope(base, outer, follows, False, boundary._interrupt)
            return base
        self._began = (self._name, now, due, token, token._deadline)
        boundary._journal.append(self._began)
        if boundary._commit is not None:  # begun meanwhile, in another thread
            set_deadline(token, None)
        self._scope = Scope(token, outer, follows, not token._fate, boundary._interrupt)
        return token

    def _find_place(self, outer: Scope) -> tuple[CancellationToken, Boundary, Any]:
        """The base token, the boundary that records the stage, and the one that it follows."""
        base, follows = outer.token, outer.boundary
        if self._boundary is _NOWHERE:
            self._boundary = follows or _boundary_beyond_shield(outer)
        elif self._boundary is not follows:
            base, follows = reach_budget(self._boundary, base), self._boundary
        clock = base._child_clock() if self._boundary is _NOWHERE else self._boundary._token._clock
        if base._clock is not clock:  # one reading must serve the check, the share and the record
            base = CancellationToken((base,), clock)
        return base, self._boundary, follows

    def _own_token(self, now: int, due: int | None, terms: Terms) -> CancellationToken | None:
        """A token for the stage's own share, or None if nothing sets it apart from the budget's."""
        share, reserve, optional = terms
        if reserve and due is not None:
            share = least(share, due - now - reserve)
        if share is None or self._boundary._commit is not None:
            return None
        if share <= 0:
            if not optional:
                raise DeadlineExceeded(
                    self._explain_no_share(None if due is None else due - now, reserve)
                )
            share = 0
        return CancellationToken(() if self._base is NEVER else (self._base,), None, share, now)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        scope, boundary, base = self._scope, self._boundary, self._base
        now = base._clock.now_ns()
        if scope is None:
            leaving = self._outer.pass_exit(error, now, boundary._commit is None)  # type: ignore[union-attr]
        else:
            leaving = scope.leave(error, now, boundary._commit is None)
            if scope.token is not base and scope.lapsed:
                set_deadline(scope.token, None)  # from now on it follows the budget
        if leaving is None:
            boundary._journal.append((self._began, now, "completed"))
            return False
        token = base if scope is None else scope.token
        outcome = self._judge(leaving, token)
        boundary._journal.append((self._began, now, outcome))
        if token is not base and token._ran_out() and take_stops(leaving, token):
            if outcome != "timed-out":
                raise stop_for(base)  # the budget ran out too, and its stop wins
            if self._terms and self._terms[2]:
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
        budget = self._boundary._name
        return f"stage {self._name!r}" + ("" if budget is None else f" of {budget!r}")

    def _explain_expiry(self, now: int) -> str:
        (record,) = read_journal([self._began], 0, now)
        given, spent = show(record.given or 0), show(record.elapsed)
        return f"{self._title()} ran out of time: it was given {given} and spent {spent}"

    def _explain_no_share(self, left: int | None, reserve: int) -> str:
        if left is None or left > reserve:
            return f"{self._title()} cannot start: its limit is not positive"
        times = f"{show(left / SECOND)} is left, and it must leave {show(reserve / SECOND)}"
        return f"{self._title()} cannot start: {times}"


def _reserve_ns(reserve: Duration) -> int:
    ns = to_ns(reserve, "reserve")
    if ns is None or ns < 0:
        raise ValueError(f"reserve must be finite and not negative, not {reserve!r}")
    return ns


def _boundary_beyond_shield(scope: Scope) -> Boundary:
    """The innermost boundary that a shield hides or, with none, `_NOWHERE`."""
    for each in scope.chain():
        if each.boundary is not None and not each.lapsed:
            return each.boundary  # type: ignore[no-any-return]
    return _NOWHERE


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
    return Stage(_NOWHERE, name, limit, reserve, optional)
