"""When a request interrupts a task. How it does so is left to each framework's adapter."""

from __future__ import annotations

from time import monotonic_ns

from ..._typing import TYPE_CHECKING
from ..clock import SYSTEM
from ..node import STOPPED
from ..watch import unwatch, watch
from .alarm import Alarm, latest

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any, ClassVar, Protocol

    from ..clock import TimerHandle
    from ..node import Node
    from ..wait import Wait

    class Parking(Protocol):
        """Where a task waits."""

        async def wait(self, seconds: float | None) -> None: ...

        def wake(self) -> None:
            """End the wait, from the framework's own thread."""

        def wake_soon(self) -> None:
            """End the wait, from any thread."""


class Task:
    """A handle on a task. Between `enter` and `leave` it is one scope's hold on that task.

    The holds on a task form a chain. When any of them is requested, the innermost one that is
    affected takes the interrupt, and all that are requested by then have spent theirs. Only
    `wake` may be called from another thread.
    """

    parked: ClassVar[dict[int, Callable[[], Wait | None]]] = {}
    """By task id, the stopcard wait that it is in. Weakly, since a closed loop abandons tasks."""

    interrupts_once: ClassVar[bool]

    native: Any  # the framework's own object for the task
    loop: Any  # and for its event loop
    token: Node | None  # None once left
    outer: Task | None
    watched: tuple[Node, ...]
    alarm: dict[Task, int] | None

    # Most holds never change these, and defaults cost nothing to set up.
    inner: Task | None = None
    timer: TimerHandle | None = None
    armed = True  # whether this scope's token interrupts
    shields = False
    spent = False
    interrupts = 0  # how many this scope has taken
    held = 0  # by this many commits in child tasks, which an interrupt would cancel

    def enter(self, token: Node, outer: Task | None, private: bool, armed: bool) -> None:
        """Begin to interrupt for `token`, which the caller has checked.

        A `private` token is requested only by its parents and by the deadline that it has now.
        """
        self.token = token
        self.watched = ()
        self.outer = self.alarm = covered = None
        if outer is not None and outer.native is self.native:  # a child task inherits no interrupts
            self.outer, outer.inner = outer, self
            if outer.armed:
                covered = outer.token  # whoever hears of its request finds this scope too
        elif outer is not None and outer.loop is self.loop:
            outer.keep_watch()
        if not armed:
            self.armed = False
            return
        sources, due = token._parents, token._deadline
        if not private or (due is not None and token._clock is not SYSTEM):
            sources = (token,)
        elif due is not None:
            alarm = latest.alarm()
            if alarm is None or alarm.loop is not self.loop or alarm.due > due:
                alarm = Alarm(self, due)
            self.alarm = alarm.tasks
            alarm.tasks[self] = due
        for source in sources:
            if source is not covered:
                self.watched += (source,)
                watch(source, self)
                if source._poll() is STOPPED:
                    self.wake()

    def leave(self, token: Node, error: BaseException | None) -> BaseException | None:
        """Let go of the task. Return `error`, with this scope's interrupt as `token`'s stop."""
        self.token = None
        if self.alarm is not None and not self.alarm.pop(self, None) and self.timer is not None:
            self.timer.cancel()
        for source in self.watched:
            unwatch(source, self)
        outer = self.outer
        if outer is None:
            return self.close(token, error)
        outer.inner = self.inner
        error = self.close(token, error)
        if self.interrupts and not self.interrupts_once:
            outer.interrupt_again()
        elif self.shields:
            outer.recheck()
        return error

    def keep_watch(self) -> None:
        """Keep the token's links and timer, which each scope of a child task would make anew."""
        if (token := self.token) is not None and token not in self.watched:
            self.watched += (token,)
            watch(token, self)

    def wake(self) -> None:
        self.call_soon(self.deliver)

    def chain(self) -> Iterator[Task]:
        """This hold and those around it in the same task."""
        hold: Task | None = self
        while hold is not None:
            yield hold
            hold = hold.outer

    def reach(self) -> list[Task]:
        """The scopes that can interrupt the task now and are requested, innermost first."""
        hold: Task | None = self
        while hold is not None and hold.inner is not None:
            hold = hold.inner
        requested = []
        while hold is not None:
            if hold.token is not None and not hold.held and hold.token._poll() is STOPPED:
                requested.append(hold)
            hold = None if hold.shields else hold.outer
        return requested

    def deliver(self, patient: bool = True) -> None:
        """Interrupt the task if a scope calls for it. On asyncio, only while it is suspended."""
        if self.token is None:
            return
        parked = self.parked.get(id(self.native))
        if parked and (wait := parked()) and wait.token._poll() is STOPPED:
            wait.wake_in_loop()  # it reports the stop by itself
        requested = self.reach()
        for hold in requested:
            if hold.armed and not hold.spent:
                break
        else:
            return
        if patient and self.has_result():  # which may be a stop, and then spends the interrupt
            # Once only, or a stream that is always ready would outrun its stop.
            self.call_soon(lambda: self.deliver(patient=False))
            return
        for hold in requested:
            hold.spent = True
        requested[0].interrupts += 1
        requested[0].interrupt()

    def deliver_at(self, due: int) -> None:
        # A loop's own clock may be coarser than ours, so its timers can be early.
        if self.token is not None and (left := due - monotonic_ns()) > 0:
            self.timer = self.call_later(left, lambda: self.deliver_at(due))
        else:
            self.deliver()

    def note_stop(self, token: Node) -> None:
        """A `Cancelled` is being raised in the task. If it is a scope's, that is its interrupt."""
        if self.interrupts_once:
            requested = self.reach()
            if any(hold.token and hold.token._request() is token._request() for hold in requested):
                for hold in requested:
                    hold.spent = True

    def interrupt_again(self) -> None:
        for hold in self.reach():
            hold.spent = False
        self.recheck()

    def recheck(self) -> None:
        """From inside the task: make sure that a request that is due interrupts its next await."""
        if not self.interrupts_once:
            self.deliver()
        elif requested := self.reach():
            requested[-1].wake()  # the outermost, since the others may be left before it runs

    # What an adapter provides.

    def __init__(self, native: Any) -> None:
        """Called in the task itself."""
        raise NotImplementedError

    def close(self, token: Node, error: BaseException | None) -> BaseException | None:
        raise NotImplementedError

    def interrupt(self) -> None:
        raise NotImplementedError

    def call_soon(self, callback: Callable[[], object]) -> None:
        """From any thread. It does nothing once the event loop has shut down."""
        raise NotImplementedError

    def call_later(self, ns: int, callback: Callable[[], object]) -> TimerHandle:
        """From the event loop, and in real time."""
        raise NotImplementedError

    def parking(self) -> Parking:
        raise NotImplementedError

    async def pause(self, seconds: float) -> None:
        """The framework's own sleep."""
        raise NotImplementedError

    def can_lend(self, native: object) -> bool:
        """Whether this hold can serve a block that the task `native` is about to enter."""
        return False

    def pass_exit(self, token: Node, error: BaseException | None) -> BaseException | None:
        """As `close`, for such a block. It may be in another thread, which has no use for it."""
        return error

    def has_result(self) -> bool:
        """Whether an interrupt now would replace something that the task is about to receive."""
        return False

    def hold_off(self) -> None:
        """Keep an interrupt that an outer scope has already made out of this one."""
