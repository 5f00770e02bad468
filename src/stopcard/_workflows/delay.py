"""How commits put off a boundary's deadline and caller, and the limits of the stages around."""

from collections.abc import Callable
from threading import RLock

from .._tokens import changes
from .._tokens.clock import TimerHandle
from .._tokens.lowlevel import ns_left, own_deadline
from .._tokens.token import CancellationToken

Tokens = tuple[CancellationToken, ...]


class Delay:
    """One token, from its first commit on. During a commit, a boundary's follows nothing at all.

    `callers` are the parents that are put off with the deadline, and `around` those that apply
    again as soon as the commits have ended. A stage has neither, and keeps its parent.
    """

    def __init__(
        self,
        token: CancellationToken,
        is_open: Callable[[], bool],
        parents: Callable[[], tuple[Tokens, Tokens]] | None = None,
    ) -> None:
        self._token, self.is_open, self._parents = token, is_open, parents
        self._due = own_deadline(token)
        self._lock = RLock()
        self._commits = 0  # under way
        self._until: float = token.clock.now_ns()  # on the token's clock
        self._over = False
        self._timer: TimerHandle | None = None

    def holds(self) -> bool:
        """Whether the deadline and the callers are put off now."""
        return not self._over and (self._commits > 0 or self._token.clock.now_ns() < self._until)

    def end_if_overdue(self) -> None:
        """Have the token requested if it would be by now, had nothing been put off."""
        callers, around = ((), ()) if self._parents is None else self._parents()
        late = self._due is not None and self._due <= self._token.clock.now_ns()
        if late or any(ns_left(each) == 0 for each in callers + around):
            self._over = True
            self.apply()

    def begin_commit(self) -> None:
        with self._lock:
            self._commits += 1
            self.apply()

    def end_commit(self, grace: int | None) -> None:
        """Go on putting it off for `grace` nanoseconds. None is for good."""
        with self._lock:
            self._commits -= 1
            until = float("inf") if grace is None else self._token.clock.now_ns() + grace
            self._until = max(self._until, until)
            self.apply()

    def apply(self) -> None:
        """Give the token the deadline and the parents that it should have now."""
        with self._lock:
            token, holds = self._token, self.holds()
            if self._timer is not None:
                self._timer.cancel()
            if not self.is_open() or ns_left(token) == 0:
                return
            resumes = None if self._commits or self._until == float("inf") else int(self._until)
            due = self._due
            if holds and due is not None:
                due = None if resumes is None else max(due, resumes)
            callers, around = ((), ()) if self._parents is None else self._parents()
            changes.set_deadline(token, due)
            if self._parents is not None:
                held = () if self._commits else around
                changes.set_parents(token, held if holds else callers + around)
            if holds and callers and resumes is not None:
                self._timer = token.clock.call_at(resumes, self.apply)
            if not self.is_open():  # it has ended meanwhile, in another thread
                changes.set_deadline(token, None)
                if self._parents is not None:
                    changes.set_parents(token, around)
