"""How commits put off a boundary's deadline and caller, and the limits of the stages around."""

from collections.abc import Callable
from math import inf
from threading import RLock
from typing import NamedTuple

from .._tokens import changes
from .._tokens.clock import TimerHandle
from .._tokens.durations import SECOND
from .._tokens.lowlevel import ns_left, own_deadline
from .._tokens.token import CancellationToken

Tokens = tuple[CancellationToken, ...]

# Enough to hand a commit's result over, and little enough that a stop button keeps working.
_CALLER_WAITS = SECOND


class Parents(NamedTuple):
    """What a boundary's token follows, by when each applies again after a commit."""

    callers: Tokens = ()  # a second later
    deadlines: Tokens = ()  # the grace later, as its own deadline does
    around: Tokens = ()  # at once

    def together(self) -> Tokens:
        return self.callers + self.deadlines + self.around


class Delay:
    """One token, from its first commit on. During a commit, a boundary's follows nothing at all.

    A stage has no `parents` to give, and keeps the one that it has.
    """

    def __init__(
        self,
        token: CancellationToken,
        is_open: Callable[[], bool],
        parents: Callable[[], Parents] | None = None,
    ) -> None:
        self._token, self.is_open, self._parents = token, is_open, parents
        self._due = own_deadline(token)
        self._lock = RLock()
        self._commits = 0  # under way
        self._deadline_resumes = self._caller_resumes = -inf  # on the token's clock
        self._over = False
        self._timer: TimerHandle | None = None

    def holds_deadline(self) -> bool:
        return self._holds(self._deadline_resumes)

    def holds_caller(self) -> bool:
        return self._holds(self._caller_resumes)

    def end_if_overdue(self) -> None:
        """Have the token requested if it would be by now, had nothing been put off."""
        parents = () if self._parents is None else self._parents().together()
        late = self._due is not None and self._due <= self._token.clock.now_ns()
        if late or any(ns_left(each) == 0 for each in parents):
            self._over = True
            self.apply()

    def begin_commit(self) -> None:
        with self._lock:
            self._commits += 1
            self.apply()

    def end_commit(self, grace: int | None) -> None:
        """`grace` is in nanoseconds: None for good, and 0 for a commit that never began."""
        with self._lock:
            self._commits -= 1
            if grace != 0:
                now = self._token.clock.now_ns()
                until = inf if grace is None else now + grace
                self._deadline_resumes = max(self._deadline_resumes, until)
                self._caller_resumes = now + _CALLER_WAITS
            self.apply()

    def apply(self) -> None:
        """Give the token the deadline and the parents that it should have now."""
        with self._lock:
            token, due = self._token, self._due
            if self._timer is not None:
                self._timer.cancel()
            if not self.is_open() or ns_left(token) == 0:
                return
            if due is not None and self.holds_deadline():
                for_good = self._commits or self._deadline_resumes == inf
                due = None if for_good else max(due, int(self._deadline_resumes))
            changes.set_deadline(token, due)
            if self._parents is not None:
                self._follow(self._parents())
            if not self.is_open():  # it has ended meanwhile, in another thread
                changes.set_deadline(token, None)
                if self._parents is not None:
                    changes.set_parents(token, self._parents().around)

    def _holds(self, until: float) -> bool:
        return not self._over and (self._commits > 0 or self._token.clock.now_ns() < until)

    def _follow(self, parents: Parents) -> None:
        if self._commits and not self._over:
            changes.set_parents(self._token, ())
            return
        followed, next_change = parents.around, inf
        put_off = (
            (parents.deadlines, self._deadline_resumes),
            (parents.callers, self._caller_resumes),
        )
        for tokens, resumes in put_off:
            if tokens and self._holds(resumes):
                next_change = min(next_change, resumes)
            else:
                followed = tokens + followed
        changes.set_parents(self._token, followed)
        if next_change != inf:
            self._timer = self._token.clock.call_at(int(next_change), self.apply)
