"""When a request interrupts a task. How it does so is left to each framework's subclass."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any, ClassVar, Protocol

from .._tokens.clock import TimerHandle
from .._tokens.durations import SECOND
from .._tokens.lowlevel import ns_left, request_of
from .._tokens.node import Node
from .._tokens.system import monotonic_ns
from .._tokens.token import CancellationToken, Cancelled
from .._tokens.watch import unwatch, watch
from .loop import Loop

# Another task's await may be the one that brings it a commit's outcome. To interrupt it at once
# would report a stop for a payment that went through, and never to do so could hang.
_HAND_OVER = SECOND


class Mode(Enum):
    ARMED = auto()  # a request will interrupt the task
    FIRED = auto()  # it has, or a `Cancelled` in the task has served instead
    QUIET = auto()  # `interrupt=False`: it only turns the interrupts of others into its stop
    OFF = auto()  # its block has been released


ARMED, FIRED, QUIET, OFF = Mode


class LoopWait(Protocol):
    token: Node

    def wake_in_loop(self) -> None: ...


class Interrupter:
    """The part of a block that interrupts its task, from construction until `leave`.

    The interrupters of one task form a chain. When any is requested, the innermost one that is
    affected takes the interrupt, and all that are requested by then have fired. Only `wake` and the
    methods for commits may be called from another thread.
    """

    interrupts_once: ClassVar[bool]

    # Most interrupters never change these.
    wait: LoopWait | None = None  # the stopcard wait that the task is in, if this is the innermost
    # Set by the middleware. If it returns True, do not cancel the task until the next `deliver`.
    put_off: Callable[[Interrupter], bool] | None = None
    _inner: Interrupter | None = None
    _timer: TimerHandle | None = None

    def __init__(
        self,
        loop: Loop,
        task: Any,
        token: CancellationToken,
        outer: Interrupter | None,
        mode: Mode,
        sources: tuple[tuple[Node, ...], int | None],
    ) -> None:
        """`sources` are the tokens to watch for `token`, and the system time to wake at."""
        self.loop = loop
        self.task = task  # the framework's own object; None once left
        self.token = token
        self.mode = mode
        self.count = 0  # of the interrupts that it has made and not taken back
        self._commits: list[object] = []  # under way inside the block, in any task
        self._outer: Interrupter | None = None  # in the same task
        self._shields = False
        self._open()
        covered = None  # needs no watching, since `outer` will find this one too
        if outer is not None and outer.task is task:
            self._outer, outer._inner = outer, self
            covered = None if outer.mode is QUIET else outer.token
        elif outer is not None and outer.loop is loop:
            # A child task inherits no interrupts. Each of its blocks would make the links and the
            # timer of the parent's token anew, so the parent keeps them up.
            outer.watch_token()
        self._watched, due = sources
        if due is not None:
            loop.add_deadline(self, due)
        for source in self._watched:
            if source is not covered:
                watch(source, self)
                if ns_left(source) == 0:
                    self.wake()

    def leave(self, error: BaseException | None) -> BaseException | None:
        """Return `error`, with the interrupt that this one made as its token's stop."""
        outer = self._outer
        if not self.loop.forget_deadline(self, None) and self._timer is not None:
            self._timer.cancel()
        for source in self._watched:
            unwatch(source, self)
        if outer is not None:
            outer._inner = self._inner
        error = self._close(error)
        self.task = None
        if self._shields and outer is not None:
            outer.recheck()
        return error

    def is_calling(self) -> bool:
        return self.task is not None and self.loop.current_task() is self.task

    def shield(self) -> None:
        """Keep the interrupters further out from reaching the task until this one is left."""
        self._shields = True

    def note_wait(self, wait: LoopWait | None) -> None:
        self.wait = wait

    def turn_off(self) -> None:
        self.mode = OFF

    def watch_token(self) -> None:
        """Hear of the token itself from now on, whatever becomes of its deadline and parents."""
        if self.task is not None and self.token not in self._watched:
            self._watched += (self.token,)
            watch(self.token, self)

    def wake(self) -> None:
        self.loop.call_soon(self.deliver)

    def deliver(self, *, patient: bool = True) -> None:
        """Interrupt the task if a block calls for it. On asyncio, only while it is suspended."""
        if self.task is None:
            return
        innermost = self._innermost()
        if innermost.wait is not None and ns_left(innermost.wait.token) == 0:
            innermost.wait.wake_in_loop()  # it reports the stop by itself
        requested = innermost._requested()
        if ARMED not in [each.mode for each in requested]:
            return
        if patient and self._has_result():  # which may be a stop, and serve as the interrupt
            # Once only, or a stream that is always ready would outrun its stop.
            self.loop.call_soon(lambda: self.deliver(patient=False))
            return
        if (put_off := requested[0].put_off) is not None and put_off(requested[0]):
            return
        _switch(requested, ARMED, FIRED)
        requested[0].count += 1
        requested[0]._interrupt()

    def deliver_at(self, due: int) -> None:
        # A loop's own clock may be coarser than ours, so its timers can be early.
        if self.task is not None and (left := due - monotonic_ns()) > 0:
            self._timer = self.loop.call_later(left, lambda: self.deliver_at(due))
        else:
            self.deliver()

    def note_stop(self, token: CancellationToken) -> None:
        """A `Cancelled` is being raised in the task. If it is a block's, that is its interrupt."""
        if self.interrupts_once:
            requested, request = self._innermost()._requested(), request_of(token)
            if any(request_of(each.token) is request for each in requested):
                _switch(requested, ARMED, FIRED)

    def note_raised(self, stop: Cancelled) -> None:
        """As `note_stop`, for a stop that may be an `Interrupted`, which the task may swallow."""

    def interrupt_again(self) -> None:
        _switch(self._innermost()._requested(), FIRED, ARMED)
        self.recheck()

    def recheck(self) -> None:
        """From inside the task: make sure that a request that is due interrupts its next await."""
        if not self.interrupts_once:
            self.deliver()
        elif requested := self._innermost()._requested():
            requested[-1].wake()  # the outermost, since the others may be left before it runs

    def hold(self, commit: object) -> None:
        """Make no interrupt until `end_hold`, since `commit` is beginning inside the block."""
        self._commits.append(commit)

    def end_hold(self, commit: object, waiting: list[Interrupter]) -> None:
        """Interrupt again: now in the commit's own task, and after the hand-over in any other.

        `waiting` are the other tasks' interrupters. Their stop waits in the commit's task too.
        """

        def resume() -> None:
            self._commits.remove(commit)
            if ns_left(self.token) == 0:
                self.wake()  # not at once: on trio that could not be undone by a release

        def hand_over() -> None:
            self.watch_token()  # the commit may have moved its deadline
            self.deliver()  # for a wait, which stops at once
            self.loop.call_later(_HAND_OVER, resume)

        theirs = [request_of(each.token) for each in waiting if ns_left(each.token) == 0]
        if self.is_calling() and not (
            ns_left(self.token) == 0 and request_of(self.token) in theirs
        ):
            self.watch_token()
            resume()
        else:
            self.loop.call_soon(hand_over)

    def _stop_in_place_of(self, interrupt: BaseException) -> Cancelled:
        stop = Cancelled(self.token)
        stop.__context__ = interrupt  # which shows the await that it struck
        return stop

    def _innermost(self) -> Interrupter:
        while self._inner is not None:
            self = self._inner
        return self

    def _around(self) -> Iterator[Interrupter]:
        each = self
        while each._outer is not None:
            yield (each := each._outer)

    def _requested(self) -> list[Interrupter]:
        """From this interrupter outwards, each that is requested and can reach the task now."""
        found: list[Interrupter] = []
        each: Interrupter | None = self
        while each is not None:
            if each.task is not None and each.mode is not OFF and ns_left(each.token) == 0:
                found.append(each)
                if each._commits:  # so its request waits, in the blocks inside it too
                    held = request_of(each.token)
                    found = [other for other in found if request_of(other.token) is not held]
            each = None if each._shields else each._outer
        return found

    # What each framework provides.

    def can_stand_in(self) -> bool:
        """Whether an interrupter inside this one, for the same token, can wait to be made."""
        return False

    def take_over(self) -> None:
        """Take over the cancel counts of the outer interrupter, which has stood in for this one."""

    def defer_cancellation(self, is_inside: Callable[[], bool]) -> Callable[[], object]:
        """Keep the framework's cancellation from outside until the function returned is called.

        `is_inside()` tells whether its caller runs inside the block. Raises the framework's
        cancellation if one is due already, or a series of commits could keep it off for ever.
        """
        raise NotImplementedError

    def cancellation_that_cut(self) -> BaseException | None:
        """For a commit's exit: the framework's error, if a cancellation has got at its tasks."""
        return None

    def _open(self) -> None:
        raise NotImplementedError

    def _close(self, error: BaseException | None) -> BaseException | None:
        raise NotImplementedError

    def _interrupt(self) -> None:
        raise NotImplementedError

    def _has_result(self) -> bool:
        """Whether an interrupt now would replace something that the task is about to receive."""
        return False


def _switch(interrupters: list[Interrupter], old: Mode, new: Mode) -> None:
    for each in interrupters:
        if each.mode is old:
            each.mode = new
