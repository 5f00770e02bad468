"""Blocking a thread or a task until a token is requested, time is up, or something is done."""

from __future__ import annotations

from _weakref import ref

from .._typing import TYPE_CHECKING
from .clock import SYSTEM
from .durations import block_seconds, least
from .node import STOPPED
from .tasks import adapter_for, running_loop
from .tasks.hold import parked
from .timers import Bell
from .watch import unwatch, watch

if TYPE_CHECKING:
    from collections.abc import Callable

    from .clock import Clock, TimerHandle
    from .node import Node
    from .tasks.hold import Hold
    from .tasks.loop import Loop


class Wait:
    """One wait, used once. Afterwards the caller reads the tokens to learn why it ended.

    It ends when `token` or `done` is requested, or after `timeout` nanoseconds on `clock`. One
    without `done` waits for nothing but time and requests, which makes it a sleep.
    """

    __slots__ = (
        "__weakref__",
        "_covered",  # by a scope's hold, which wakes it for `token`
        "_parking",
        "_signal",
        "_timer",
        "clock",
        "done",
        "loop",
        "task",
        "token",
        "until",
        "woken",
    )

    def __init__(
        self, token: Node, clock: Clock, timeout: int | None = None, done: Node | None = None
    ) -> None:
        self.token = token
        self.clock = clock
        self.done = done
        self.until = None if timeout is None else clock.now_ns() + timeout
        self.loop: Loop | None = None
        self.task: object = None
        self.woken = self._covered = False
        self._signal: Callable[[], object] | None = None
        self._timer: TimerHandle | None = None

    def wake(self) -> None:
        self.woken = True
        if (signal := self._signal) is not None:
            signal()

    def wake_in_loop(self, _: object = None) -> None:
        """As `wake`, from the waiting task's event loop, which spares the task a turn."""
        self.woken = True
        self._parking.wake()

    def block(self) -> None:
        bell = Bell()
        self._signal = bell.ring
        try:
            self._begin()
            while (patience := self.patience()) != 0:
                bell.wait(patience)
        finally:
            self._end()

    async def suspend(self, hold: Hold | None = None) -> None:
        """`hold` is the innermost scope's hold on the calling task, if it has one."""
        loop = self.loop = require_loop() if hold is None else hold.loop
        self.task = loop.current_task()
        if hold is not None and hold.token is self.token and self.clock is SYSTEM:
            self._covered = hold.armed
        parking = self._parking = loop.parking()
        self._signal = parking.wake_soon
        parked[id(self.task)] = ref(self)
        try:
            self._begin()
            while (patience := self.patience()) != 0:
                await parking.wait(None if patience is None else block_seconds(patience))
        finally:
            parked.pop(id(self.task), None)
            self._end()

    def patience(self) -> int | None:
        """For how many real nanoseconds to block: 0 if the wait is over, None until woken."""
        left = self.token._left()
        if self.woken or left == 0 or (self.done is not None and self.done._poll() is STOPPED):
            return 0
        if self._covered:
            left = None
        if self.until is not None:
            left = least(left, max(0, self.until - self.clock.now_ns()))
        # On the system clock a wait times itself, which is quicker than hearing from a timer.
        return left if self.clock is SYSTEM or left == 0 else None

    def _begin(self) -> None:
        if not self._covered:
            watch(self.token, self)
        if self.done is not None:
            watch(self.done, self)
        if self.clock is not SYSTEM and self.patience() != 0:
            if self.until is not None:
                self._timer = self.clock.call_at(self.until, self.wake)
            self.clock._blocked(self)

    def _end(self) -> None:
        unwatch(self.token, self)
        if self.done is not None:
            unwatch(self.done, self)
        if self._timer is not None:
            self._timer.cancel()
        self._signal = self._timer = None
        self.clock._resumed(self)


def require_loop() -> Loop:
    native = running_loop()
    if native is None or (loop := adapter_for(native)).current_task() is None:
        raise RuntimeError("stopcard's async waits must be awaited in an asyncio or trio task")
    return loop
