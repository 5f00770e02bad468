"""Blocking a thread until a token is requested, time is up, or something is done."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .clock import SYSTEM, Clock, TimerHandle
from .durations import least
from .node import Node
from .watch import unwatch, watch


class Wait:
    """One wait, used once. Afterwards the caller reads the tokens to learn why it ended.

    It ends when `token` or `done` is requested, or after `timeout` nanoseconds on `clock`. One
    without `done` waits for nothing but time and requests, which makes it a sleep.
    """

    __slots__ = (
        "__weakref__",
        "_signal",
        "_timer",
        "clock",
        "done",
        "loop",  # None in a thread, as is `task`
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
        self.loop: Any = None
        self.task: object = None
        self.woken = False
        self._signal: Callable[[], object] | None = None
        self._timer: TimerHandle | None = None

    def wake(self) -> None:
        self.woken = True
        if (signal := self._signal) is not None:
            signal()

    def block(self) -> None:
        bell = self.clock._hooks.bell()
        self._signal = bell.ring
        try:
            watch(self.token, self)
            self._begin()
            while (patience := self.patience()) != 0:
                bell.wait(patience)
        finally:
            self._end()

    def patience(self) -> int | None:
        """For how many real nanoseconds to block: 0 if the wait is over, None until woken."""
        left = self.token._time_left()
        if self.woken or left == 0 or (self.done is not None and self.done._time_left() == 0):
            return 0
        if self.until is not None:
            left = least(left, max(0, self.until - self.clock.now_ns()))
        # On the system clock a wait times itself, which is quicker than hearing from a timer.
        return left if self.clock is SYSTEM or left == 0 else None

    def _begin(self) -> None:
        if self.done is not None:
            watch(self.done, self)
        if self.clock is not SYSTEM and self.patience() != 0:
            if self.until is not None:
                self._timer = self.clock.call_at(self.until, self.wake)
            self.clock._hooks.blocked(self)

    def _end(self) -> None:
        unwatch(self.token, self)
        if self.done is not None:
            unwatch(self.done, self)
        if self._timer is not None:
            self._timer.cancel()
        self._signal = self._timer = None
        self.clock._hooks.resumed(self)
