"""The one boundary behind `observe`, budgets and commands: it turns its own stop into a report."""

from __future__ import annotations

from types import CoroutineType

from .._core import changes
from .._core.errors import stop_absorbed, stop_for, without_stops
from .._core.source import abandon
from .._core.token import NEVER, CancellationToken, require_token
from .._scopes.current import Scope, current_scope
from .._typing import TYPE_CHECKING, TypeVar
from .listeners import listeners, publish
from .report import SUCCESS, StopKind, StopReport

if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable
    from typing import Any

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

    __slots__ = (
        "__weakref__",
        "_allowance",
        "_around",  # the tokens of the scopes that it was made and entered in
        "_caller",
        "_commits",  # not empty once a commit has begun; the first entry is that commit
        "_deadline",
        "_ended",
        "_interrupt",
        "_journal",
        "_limits",  # the tokens of open stages that have a share of their own
        "_name",
        "_report",
        "_scope",
        "_started",
        "_token",
    )

    def __init__(
        self,
        allowance: int | None,
        caller: CancellationToken,
        deadline: CancellationToken,
        clock: Clock | None,
        name: str | None,
        interrupt: bool,
    ) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string or None, not {name!r}")
        if interrupt is not True and interrupt is not False:
            raise TypeError(f"interrupt must be True or False, not {interrupt!r}")
        around = current_scope().token
        self._around: tuple[Node, ...] = () if around is NEVER else (around,)
        parents: tuple[Node, ...] = self._around
        if deadline is not NEVER:
            parents = (require_token(deadline, "deadline"), *parents)
        if caller is not NEVER:
            parents = (require_token(caller, "caller"), *parents)
        self._token = token = CancellationToken(parents, clock)
        self._started = now = token._clock.now_ns()
        if allowance is not None:
            changes.expire_in(token, allowance, now)
        self._allowance = allowance
        self._caller = caller
        self._deadline = deadline
        self._name = name
        self._interrupt = interrupt
        self._journal: Journal = []
        self._limits: dict[Node, None] = {}
        self._commits: list[object] = []
        self._scope: Scope | None = None
        self._ended: int | None = None
        self._report: StopReport[Any] | None = None

    def _run(self, operation: Callable[[A], T], argument: A, what: str) -> StopReport[T]:
        self._open()
        value = None
        try:
            self._token.check()
            value = operation(argument)
            if type(value) is CoroutineType:
                CoroutineType.close(value)  # type: ignore[arg-type]
                raise TypeError(f"{what} is async: await the _async form of this call")
        except BaseException as error:
            if (report := self._close(error, None)) is None:
                raise
            return report
        return self._close(None, value)  # type: ignore[return-value]

    async def _run_async(
        self, operation: Callable[[A], Awaitable[T]], argument: A, what: str
    ) -> StopReport[T]:
        self._open()
        try:
            self._token.check()
            awaitable = operation(argument)
            if type(awaitable) is not CoroutineType and not hasattr(awaitable, "__await__"):
                raise TypeError(
                    f"{what} must be async here, but it returned {type(awaitable).__name__}: "
                    "use the form of this call without _async"
                )
            value = await awaitable
        except BaseException as error:
            if (report := self._close(error, None)) is None:
                raise
            return report
        return self._close(None, value)  # type: ignore[return-value]

    def _open(self) -> None:
        if self._scope is not None or self._ended is not None:
            raise RuntimeError("a budget is spent once: make a new one for each run")
        outer = current_scope()
        if outer.token is not NEVER and outer.token not in self._around:
            self._follow(outer.token)
        self._scope = Scope(self._token, outer, self, True, self._interrupt)

    def _follow(self, around: CancellationToken) -> None:
        """Link the scope that the boundary is entered in, since it was made in another."""
        token = self._token
        if around is token:
            return
        if token in around._lineage():
            raise RuntimeError("a budget cannot be entered inside one of its own stages or scopes")
        self._around += (around,)
        if token._left() != 0:
            changes.set_parents(token, (*token._parents, around))

    def _close(self, error: BaseException | None, value: object) -> StopReport[Any] | None:
        """Return the report, or None to let `error` go on. Raise anything else that must."""
        scope, token = self._scope, self._token
        assert scope is not None
        self._scope = None
        now = token._clock.now_ns()
        leaving = scope.leave(error, now, True)
        report = self._report  # if it was released
        if report is None:
            self._ended = now
        elif leaving is None:
            if report:
                return report._with_value(value)
            leaving = stop_for(token)
        if leaving is None or isinstance(leaving, GeneratorExit):
            if scope.lapsed:
                changes.retire(token, self._around)
            return None if leaving else self._publish(SUCCESS, value, None, now)
        rest = without_stops(leaving, token)
        if rest is not None:
            abandon(token, rest)
            scope.lapsed = scope.dropped  # else child tasks keep the token, now requested
            if rest is error:
                return None
            if rest is not leaving:
                stop_absorbed()
            raise rest from rest.__cause__
        if report is None:
            report = self._publish(self._observe(now), None, token.reason, now)
        if report or report.kind is StopKind.LINKED_REQUESTED:
            if leaving is error and not isinstance(error, BaseExceptionGroup):
                return None
            raise stop_for(token)
        stop_absorbed()
        return report

    def _release(self) -> None:
        if self._ended is not None:
            return
        scope, token = self._scope, self._token
        if scope is None:
            raise RuntimeError("a budget can be released only while it is running")
        self._ended = now = token._clock.now_ns()
        late = token._left(now) == 0 and not scope.committed
        inside = list(current_scope().chain())
        scope.drop()
        if late:
            for inner in inside[: inside.index(scope)] if scope in inside else ():
                if inner.token._left() == 0 and inner.token._request() is token._request():
                    inner.drop()  # it would go on raising the same stop
            self._publish(self._observe(now), None, token.reason, now)
        else:
            changes.retire(token, self._around)
            self._publish(SUCCESS, None, None, now)

    def _observe(self, now: int) -> StopKind:
        if self._commits:  # neither can have stopped anything
            return StopKind.LINKED_REQUESTED
        expired = self._allowance is not None and now - self._started >= self._allowance
        # `now` was read a moment before the token was, so the token may know better.
        expired = expired or self._token._ran_out() or self._deadline._left() == 0
        return _KINDS[self._caller._left() == 0, expired]

    def _publish(self, kind: StopKind, value: object, reason: object, now: int) -> StopReport[Any]:
        report: StopReport[Any] = _new(StopReport)
        report._kind = kind
        report._value = value
        report._reason = reason
        report._name = self._name
        report._caller = self._caller
        report._allowance = self._allowance
        report._started = self._started
        report._ended = now
        report._journal = self._journal
        report._entries = len(self._journal)
        report._stages = None
        self._report = report
        if listeners:
            publish(report)
        return report


def require_callable(function: object, name: str) -> None:
    if not callable(function):
        hint = ""
        if type(function) is CoroutineType:
            function.close()
            hint = ": pass the async function itself, without calling it"
        raise TypeError(f"{name} must be callable, not {function!r}{hint}")
