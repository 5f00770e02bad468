"""The one boundary behind `observe`, budgets and commands: it turns its own stop into a report."""

from __future__ import annotations

from types import CoroutineType

from .._core.changes import retire, set_parents
from .._core.errors import stop_absorbed, stop_for, without_stops
from .._core.node import STOPPED
from .._core.source import abandon
from .._core.token import NEVER, CancellationToken, require_token
from .._scopes.current import OUTSIDE, Scope, current_scope, innermost
from .._typing import TYPE_CHECKING, TypeVar
from .arguments import NOT_RUN_YET, require_bool, require_finished, require_name
from .listeners import listeners, publish
from .report import SUCCESS, StopKind, StopReport

if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable
    from typing import Any, Self

    from .._core.clock import Clock
    from .._core.node import Node
    from .records import Journal

T = TypeVar("T")
A = TypeVar("A")

_KINDS = {  # by whether the caller, and the deadline, are requested
    (True, True): StopKind.BOTH_REQUESTED,
    (True, False): StopKind.CALLER_REQUESTED,
    (False, True): StopKind.DEADLINE_REQUESTED,
    (False, False): StopKind.LINKED_REQUESTED,
}
_new = object.__new__


class Boundary:
    """One token, one scope and one journal of stages. It is entered once."""

    _role = "operation"  # what an error calls the function that it runs

    # Most boundaries never change these, and defaults cost nothing to set up.
    _deadline = NEVER
    _interrupt = True
    _commit: str | None = None  # its name, once one has begun
    _report: StopReport[Any] | None = None  # made when somebody wants it
    _written: Journal  # the journal as it was when `_kind` was set

    def __init__(
        self,
        allowance: int | None,
        caller: CancellationToken,
        deadline: CancellationToken,
        clock: Clock | None,
        name: str | None,
        interrupt: bool,
    ) -> None:
        if interrupt is not True:
            self._interrupt = require_bool(interrupt, "interrupt")
        self._name = name if name is None or type(name) is str else require_name(name)
        parents: tuple[Node, ...] = ()
        if innermost() is not OUTSIDE and (around := current_scope().token) is not NEVER:
            parents = (around,)
        self._around = parents  # the tokens of the scopes that it was made and entered in
        if deadline is not NEVER:
            self._deadline = require_token(deadline, "deadline")
            parents = (deadline, *parents)
        if caller is not NEVER:
            if type(caller) is not CancellationToken:
                require_token(caller, "caller")
            parents = (caller, *parents) if parents else (caller,)
        self._caller = caller
        self._token = token = CancellationToken(parents, clock, allowance)
        if allowance is None:
            self._started = token._clock.now_ns()
        else:  # the same reading, which nobody can have replaced yet
            self._started = token._deadline - allowance  # type: ignore[operator]
        self._allowance = allowance
        self._journal: Journal = []
        self._scope: Scope | None = None  # from entry until exit
        self._ended: int | None = None
        self._kind: StopKind | None = None

    def _run(self, operation: Callable[[A], T], argument: A, now: int | None) -> StopReport[T]:
        value = None
        if self._open(now, False) is not None:
            try:
                value = operation(argument)
                if type(value) in NOT_RUN_YET:
                    require_finished(operation, value, self._role)
            except BaseException as error:
                if not self._close(None, error, None, None, False):
                    raise
            else:
                self._close(None, None, None, value, False)
        return self._get_report(value)

    async def _run_async(
        self, operation: Callable[[A], Awaitable[T]], argument: A, now: int | None
    ) -> StopReport[T]:
        value = None
        if self._open(now, False) is not None:
            try:
                awaitable = operation(argument)
                if type(awaitable) is not CoroutineType and not hasattr(awaitable, "__await__"):
                    require_finished(operation, awaitable, self._role)
                    raise TypeError(
                        f"{self._role} must be async here, but it returned "
                        f"{type(awaitable).__name__}: use the form of this call without _async"
                    )
                value = await awaitable
            except BaseException as error:
                if not self._close(None, error, None, None, False):
                    raise
            else:
                self._close(None, None, None, value, False)
        return self._get_report(value)

    def _open(self, now: int | None = None, unwrap: bool = True) -> Self | None:
        """Enter and check. A stop ends the boundary as in `_close`, and then gives None.

        `now` is the start time, for a caller that has only just made the boundary.
        """
        if self._scope is not None or self._ended is not None:
            raise RuntimeError("a budget is spent once: make a new one for each run")
        token, outer = self._token, innermost()
        if outer is not OUTSIDE and (outer := current_scope()).token not in self._around:
            self._follow(outer.token)
        self._scope = Scope(token, outer, self, True, self._interrupt)
        if token._poll(now, True) is not STOPPED:
            return self
        if not self._close(None, stop := stop_for(token), None, None, unwrap):
            raise stop
        return None

    def _follow(self, around: CancellationToken) -> None:
        """Link the scope that the boundary is entered in, since it was made in another."""
        token = self._token
        if around is token or around is NEVER:
            return
        if token in around._lineage():
            raise RuntimeError("a budget cannot be entered inside one of its own stages or scopes")
        self._around += (around,)
        if token._poll() is not STOPPED:
            set_parents(token, (*token._parents, around))

    def _close(
        self,
        kind: object,
        error: BaseException | None,
        traceback: object,
        value: object = None,
        unwrap: bool = True,
    ) -> bool:
        """An `__exit__`: return True if there is a report, or False to let `error` go on.

        Anything else is raised, and with `unwrap` so is the outcome of a report of a stop.
        """
        scope: Scope = self._scope  # type: ignore[assignment]
        self._scope = None
        now = self._token._clock.now_ns()
        leaving = scope.leave(error, now, True)
        if self._kind is None:
            if leaving is None:
                if scope.lapsed:
                    retire(self._token, self._around)
                self._conclude(SUCCESS, now, value)
                return True
            self._ended = now
        elif leaving is None and self._kind is SUCCESS:  # it was released
            if value is not None:
                self._report = None  # the one that was published has no value
            return True
        if not self._take_stop(error, leaving or stop_for(self._token), scope, now):
            return False
        if unwrap:
            try:
                self._get_report(None).unwrap()
            except BaseException as outcome:
                raise outcome from error  # which shows where the work was
        return True

    def _take_stop(
        self, error: BaseException | None, leaving: BaseException, scope: Scope, now: int
    ) -> bool:
        token = self._token
        if isinstance(leaving, GeneratorExit):
            if scope.lapsed:
                retire(token, self._around)
            return False
        rest = without_stops(leaving, token)
        if rest is not None:
            abandon(token, rest)
            scope.lapsed = scope.dropped  # else child tasks keep the token, now requested
            if rest is error:
                return False
            if rest is not leaving:
                stop_absorbed()
            raise rest from rest.__cause__
        if self._kind is None:
            self._conclude(self._observe(now), now, None)
        if self._kind in (SUCCESS, StopKind.LINKED_REQUESTED):  # the stop is not this boundary's
            if leaving is error and not isinstance(error, BaseExceptionGroup):
                return False
            raise stop_for(token)
        stop_absorbed()
        return True

    def _release(self) -> None:
        if self._ended is not None:
            return
        scope, token = self._scope, self._token
        if scope is None:
            raise RuntimeError("a budget can be released only while it is running")
        now = token._clock.now_ns()
        late = token._poll(now) is STOPPED and not scope.committed
        scope.drop()
        if late:
            inside = list(current_scope().chain())
            for inner in inside[: inside.index(scope)] if scope in inside else ():
                if inner.token._poll() is STOPPED and inner.token._request() is token._request():
                    inner.drop()  # it would go on raising the same stop
        else:
            retire(token, self._around)
        self._conclude(self._observe(now) if late else SUCCESS, now, None)

    def _observe(self, now: int) -> StopKind:
        if self._commit is not None:  # neither can have stopped anything
            return StopKind.LINKED_REQUESTED
        expired = self._allowance is not None and now - self._started >= self._allowance
        # `now` was read a moment before the token was, so the token may know better.
        expired = expired or self._token._ran_out() or self._deadline._poll() is STOPPED
        return _KINDS[self._caller._poll() is STOPPED, expired]

    def _conclude(self, kind: StopKind, now: int, value: object) -> None:
        self._ended = now
        self._written, self._journal = self._journal, []  # a stage that ends later was running
        self._kind = kind
        if listeners:
            publish(self._get_report(value))

    def _get_report(self, value: object) -> StopReport[Any]:
        if self._report is not None:
            return self._report
        report: StopReport[Any] = _new(StopReport)
        if self._kind is SUCCESS:
            report._value, report._reason = value, None
        else:
            report._value, report._reason = None, self._token.reason
        report._kind = self._kind  # type: ignore[assignment]
        report._name = self._name
        report._caller = self._caller
        report._allowance = self._allowance
        report._started = self._started
        report._ended = self._ended  # type: ignore[assignment]
        report._stages = self._written
        self._report = report
        return report
