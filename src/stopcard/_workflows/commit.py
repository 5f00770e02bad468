"""`budget.commit`: the point of no return."""

from __future__ import annotations

from _thread import allocate_lock

from .._core import changes, log
from .._core.clock import SYSTEM
from .._core.durations import SECOND, optional_ns, show
from .._core.errors import DeadlineExceeded, stop_for
from .._core.node import STOPPED
from .._scopes.current import OUTSIDE, current_scope
from .._scopes.shield import leave_shield, open_shield
from .._typing import TYPE_CHECKING
from .arguments import require_name
from .stage import outcome_of, reach_budget

if TYPE_CHECKING:
    from types import TracebackType

    from .._core.durations import Duration
    from .._core.token import CancellationToken
    from .._scopes.current import Scope
    from .boundary import Boundary
    from .records import Began, Outcome

# Another task's await may be the one that brings it the commit's result. To interrupt it at once
# would report a stop for a payment that went through, and never to do so could hang.
_HAND_OVER = SECOND

_lock = allocate_lock()


class Commit:
    """A shield that also takes the budget's own ways of stopping away, for good."""

    __slots__ = ("_around", "_began", "_budget", "_grace", "_held", "_name", "_scope", "_unused")

    def __init__(self, budget: Boundary, name: str, grace: Duration | None) -> None:
        self._unused = False
        self._budget = budget
        self._name = require_name(name)
        self._grace = optional_ns(grace, "grace")
        if self._grace is not None and self._grace <= 0:
            raise ValueError(f"grace must be positive, or None for no limit, not {grace!r}")
        self._unused = True

    def __del__(self) -> None:
        if self._unused:  # the work after it was taken for protected, and was not
            log.warning("commit %r did nothing: write `with budget.commit(...):`", self._name)

    def __enter__(self) -> CancellationToken:
        budget, self._unused = self._budget, False
        base = reach_budget(budget, current_scope().token)
        if budget._commit is None:
            base.check()
        with _lock:
            if budget._commit is not None:
                raise RuntimeError("a budget has one point of no return: commit() was used already")
            budget._commit = self._name
        while not _disarm(budget, base):
            if base._poll() is STOPPED:
                budget._commit = None
                raise stop_for(base)
        self._around = {*current_scope().chain(), *(budget._scope or OUTSIDE).chain()}
        self._held = [scope for scope in self._around if scope.task is not None]
        _hold(self._held, +1)
        now = budget._token._clock.now_ns()
        self._began: Began = (self._name, now, None, None, self._grace and now + self._grace)
        budget._journal.append(self._began)
        self._scope = open_shield(self._grace, budget._token)
        return self._scope.token

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        budget, token = self._budget, self._budget._token
        outcome: Outcome = "completed" if error is None else outcome_of(error)
        try:
            if leave_shield(self._scope, error):
                outcome = "timed-out"
                raise DeadlineExceeded(
                    f"commit {self._name!r} did not finish within its grace of "
                    f"{show((self._grace or 0) / SECOND)}, so its effect is unknown"
                ) from error
        finally:
            budget._journal.append((self._began, token._clock.now_ns(), outcome))
            held, others = self._held, []
            if outcome == "completed":
                for scope in self._around:
                    scope.committed = True
                if others := [scope for scope in held if not scope.is_calling()]:
                    held = [scope for scope in held if scope.is_calling()]
                    SYSTEM.call_at(SYSTEM.now_ns() + _HAND_OVER, lambda: _release(others))
            if budget._around and token._poll() is not STOPPED:
                changes.set_parents(token, budget._around)
            _release(held)
            _wake(others)


def _disarm(budget: Boundary, base: CancellationToken) -> bool:
    """Cut the budget and its open stages off from every request. If one got in first, undo that.

    Another thread may have seen a request and be about to record it. Looking once more, after the
    cut, at what could have made one is what rules that out.
    """
    token = budget._token
    parents = token._parents
    nearest = base._poll()
    if nearest is STOPPED:
        return False
    owned = [token, *(entry[3] for entry in budget._journal.copy() if len(entry) == 5)]
    deadlines = [(each, each._deadline) for each in owned if each and each._deadline is not None]
    for each, _ in deadlines:
        if each._poll() is not STOPPED:
            changes.set_deadline(each, None)
    changes.set_parents(token, ())
    in_time = nearest is None or base._clock.now_ns() < nearest
    if in_time and all(each._poll() is not STOPPED for each in (base, *parents)):
        return True
    changes.set_parents(token, parents)
    for each, due in deadlines:
        changes.set_deadline(each, due)
    return False


def _hold(scopes: list[Scope], change: int) -> None:
    """The commit may be in a child task, which an interrupt of a task further out would cancel."""
    for scope in scopes:
        with _lock:
            scope.held += change


def _release(scopes: list[Scope]) -> None:
    _hold(scopes, -1)
    _wake(scopes)


def _wake(scopes: list[Scope]) -> None:
    """Pass on what came meanwhile: to a scope that is still held too, for the sake of its wait."""
    for scope in scopes:
        if scope.token._poll() is STOPPED:
            scope.wake()
