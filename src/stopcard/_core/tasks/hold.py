"""When a request interrupts a task. How it does so is left to each framework's `Loop`."""

from __future__ import annotations

from time import monotonic_ns

from ..._typing import TYPE_CHECKING
from ..clock import SYSTEM
from ..node import STOPPED
from ..watch import unwatch, watch
from . import adapter_for, running_loop

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from ..clock import TimerHandle
    from ..node import Node
    from ..wait import Wait
    from .loop import Loop

parked: dict[int, Callable[[], Wait | None]] = {}
"""By task id, the stopcard wait that it is in. Weakly, since a closed loop abandons tasks."""


class Hold:
    """The side of a scope that interrupts the task it was entered in, from `take` to `let_go`.

    The holds on a task form a chain. When any of them is requested, the innermost one that is
    affected takes the interrupt, and all that are requested by then have spent theirs. Only
    `wake` may be called from another thread.
    """

    token: Node
    task: Any  # the framework's own object; None outside a task, and once left
    loop: Loop
    grip: Any  # whatever the loop's `open` wants to find again
    watched: tuple[Node, ...]

    # Most holds never change these, and defaults cost nothing to set up.
    around: Hold | None = None  # in the same task
    inner: Hold | None = None
    timer: TimerHandle | None = None
    armed = True  # whether this scope's token interrupts
    shields = False
    spent = False
    interrupts = 0  # how many this scope has taken
    idle_cancels = 0  # see `asyncio_cancels`
    held = 0  # by this many commits, which an interrupt would cancel
    dropped = False  # for good, whatever becomes of the token

    def take(self, native_loop: object, outer: Hold, private: bool, armed: bool) -> None:
        """Begin to interrupt the calling task for `token`, which the caller checks.

        A `private` token is requested only by its parents and by the deadline that it has now.
        """
        self.loop = loop = adapter_for(native_loop)
        self.task = task = loop.open(self)
        if task is None:
            return
        token, covered = self.token, None
        if outer.task is not None:
            covered = self._join(outer)
        sources, due = token._parents, token._deadline
        if not armed:
            self.armed, sources = False, ()
        elif not private or token._clock is not SYSTEM:
            sources = (token,)
        elif due is not None:
            if loop.alarm is None or loop.alarm > due:
                loop.set_alarm(due)
            loop.deadlines[self] = due
        self.watched = sources
        for source in sources:
            if source is not covered:
                watch(source, self)
                if source._view is not None and source._poll() is STOPPED:
                    self.wake()

    def _join(self, outer: Hold) -> Node | None:
        """Return the token that needs no watching, since `outer` will find this hold too."""
        if outer.task is self.task:
            self.around, outer.inner = outer, self
            return outer.token if outer.armed else None
        # A child task inherits no interrupts. Each of its scopes would make the links and the timer
        # of the parent's token anew, so the parent keeps them up.
        if outer.loop is self.loop and outer.token not in outer.watched:
            outer.watched += (outer.token,)
            watch(outer.token, outer)
        return None

    def let_go(self, error: BaseException | None) -> BaseException | None:
        """Return `error`, with this scope's interrupt as its token's stop."""
        loop, around = self.loop, self.around
        if not loop.deadlines.pop(self, None) and self.timer is not None:
            self.timer.cancel()
        for source in self.watched:
            unwatch(source, self)
        if around is not None:
            around.inner = self.inner
        error = loop.close(self, error, around)
        self.task = None
        if around is not None:
            if self.interrupts and not loop.interrupts_once:
                around.interrupt_again()
            elif self.shields:
                around.recheck()
        return error

    def is_calling(self) -> bool:
        """Whether this is a hold on the task that calls."""
        if self.task is None or running_loop() is not self.loop.native:
            return False
        return self.loop.current_task() is self.task

    def wake(self) -> None:
        self.loop.call_soon(self.deliver)

    def holds_around(self) -> Iterator[Hold]:
        hold = self.around
        while hold is not None:
            yield hold
            hold = hold.around

    def reach(self) -> list[Hold]:
        """The scopes that can interrupt the task now and are requested, innermost first."""
        hold: Hold | None = self
        while hold is not None and hold.inner is not None:
            hold = hold.inner
        requested = []
        while hold is not None:
            active = hold.task is not None and not (hold.held or hold.dropped)
            if active and hold.token._poll() is STOPPED:
                requested.append(hold)
            hold = None if hold.shields else hold.around
        return requested

    def deliver(self, patient: bool = True) -> None:
        """Interrupt the task if a scope calls for it. On asyncio, only while it is suspended."""
        if self.task is None:
            return
        waiting = parked.get(id(self.task))
        if waiting and (wait := waiting()) and wait.token._poll() is STOPPED:
            wait.wake_in_loop()  # it reports the stop by itself
        requested = self.reach()
        for hold in requested:
            if hold.armed and not hold.spent:
                break
        else:
            return
        if patient and self.loop.has_result(self):  # which may be a stop, and spend the interrupt
            # Once only, or a stream that is always ready would outrun its stop.
            self.loop.call_soon(lambda: self.deliver(patient=False))
            return
        for hold in requested:
            hold.spent = True
        requested[0].interrupts += 1
        self.loop.interrupt(requested[0])

    def deliver_at(self, due: int) -> None:
        # A loop's own clock may be coarser than ours, so its timers can be early.
        if self.task is not None and (left := due - monotonic_ns()) > 0:
            self.timer = self.loop.call_later(left, lambda: self.deliver_at(due))
        else:
            self.deliver()

    def note_stop(self, token: Node) -> None:
        """A `Cancelled` is being raised in the task. If it is a scope's, that is its interrupt."""
        if self.loop.interrupts_once:
            requested = self.reach()
            if any(hold.token._request() is token._request() for hold in requested):
                for hold in requested:
                    hold.spent = True

    def interrupt_again(self) -> None:
        for hold in self.reach():
            hold.spent = False
        self.recheck()

    def recheck(self) -> None:
        """From inside the task: make sure that a request that is due interrupts its next await."""
        if not self.loop.interrupts_once:
            self.deliver()
        elif requested := self.reach():
            requested[-1].wake()  # the outermost, since the others may be left before it runs
