"""Interrupts and waits on asyncio."""

from __future__ import annotations

import sys
from _thread import _local
from asyncio import CancelledError, sleep
from contextvars import Context
from time import monotonic_ns
from weakref import ref

from ..._typing import TYPE_CHECKING
from ..clock import SYSTEM
from ..durations import SECOND, block_seconds
from ..errors import Cancelled, stop_for
from .asyncio_cancels import (
    OURS,
    anyio_will_cancel_again,
    awaited_future,
    call_off_repeated_cancel,
    cancel_is_on_its_way,
    hidden_cancellation,
    take_back_leaked_cancels,
)
from .task import Task

if TYPE_CHECKING:
    import asyncio
    from collections.abc import Callable

    from ..node import Node


class AsyncioTask(Task):
    interrupts_once = True

    native: asyncio.Task[object]
    baseline: int  # the cancels that were under way at entry
    alarm: dict[AsyncioTask, int] | None
    timer: asyncio.TimerHandle | None = None
    idle_cancels = 0

    def open(self, native: asyncio.Task[object], private: Node | None) -> bool:
        self.native = native
        self.baseline = native.cancelling()
        self.alarm = None
        if private is None or (due := private._deadline) is None:
            return private is not None
        if private._clock is not SYSTEM:
            return False
        alarm = _thread_state.alarm()
        if alarm is None or alarm.loop is not native.get_loop() or alarm.due > due:
            alarm = _Alarm(native.get_loop(), due)
        self.alarm = tasks = alarm.tasks
        tasks[self] = due
        return True

    def close(self, token: Node, error: BaseException | None) -> BaseException | None:
        if self.alarm is not None:
            self.alarm.pop(self, None)
            if self.timer is not None:
                self.timer.cancel()
        if error is None and not self.interrupts:
            return None
        task = self.native
        for _ in range(self.interrupts):
            task.uncancel()
        if error is None:
            return None
        if sys.version_info < (3, 13) and task.cancelling() > self.baseline:
            take_back_leaked_cancels(task, error, self.idle_cancels)
        if task.cancelling() > self.baseline and not anyio_will_cancel_again(task, error, token):
            # Somebody else has cancelled too, and goes first. They may be inside an outer scope,
            # whose stop must then come again.
            error = hidden_cancellation(error, token) or error
            if self.outer is not None and (self.interrupts or isinstance(error, CancelledError)):
                self.outer.interrupt_again()
        elif self.interrupts and isinstance(error, CancelledError):
            return stop_for(token)
        return error

    def interrupt(self) -> None:
        if sys.version_info < (3, 13):
            others = self.native.cancelling() - self.baseline - (self.interrupts - 1)
            self.idle_cancels = 0 if others <= 0 or cancel_is_on_its_way(self.native) else others
        self.native.cancel(OURS)

    def hold_off(self) -> None:
        outer = list(self.chain())
        if self.baseline == sum(hold.interrupts for hold in outer):  # none is from elsewhere
            call_off_repeated_cancel(self.native)
            if not self.native.cancelling():
                self.baseline = 0
                for hold in outer:
                    hold.interrupts = 0

    def has_result(self) -> bool:
        waiter = awaited_future(self.native)
        if waiter is None or not waiter.done():
            return False
        if not waiter.cancelled() and isinstance(stop := waiter.exception(), Cancelled):
            self.note_stop(stop.token)
        return True

    def call_soon(self, callback: Callable[[], object]) -> bool:
        try:
            self.native.get_loop().call_soon_threadsafe(callback)  # wakes it for a signal too
        except RuntimeError:
            return False
        return True

    def ring_at(self, due: int) -> None:
        # The loop's own clock may be coarser than ours, so its timers can be early.
        if (left := due - monotonic_ns()) > 0:
            self.timer = self.native.get_loop().call_later(block_seconds(left), self.ring_at, due)
        else:
            self.deliver()

    def parking(self) -> _Parking:
        return _Parking(self)

    async def pause(self, seconds: float) -> None:
        await sleep(seconds)


class _Alarm:
    """One loop timer for many scopes. Most leave before it rings, and never need their own."""

    __slots__ = ("__weakref__", "due", "loop", "tasks")

    def __init__(self, loop: asyncio.AbstractEventLoop, due: int) -> None:
        now = monotonic_ns()
        self.loop: asyncio.AbstractEventLoop | None = loop
        self.due = min(due, now + SECOND)  # soon enough that later scopes can join it
        self.tasks: dict[AsyncioTask, int] = {}
        loop.call_later(block_seconds(self.due - now), self.ring, context=Context())
        _thread_state.alarm = ref(self)  # weakly, so that a closed loop can go

    def ring(self) -> None:
        self.loop = None
        while self.tasks:
            task, due = self.tasks.popitem()
            task.ring_at(due)


class _ThreadState(_local):
    def __init__(self) -> None:
        self.alarm: Callable[[], _Alarm | None] = lambda: None


_thread_state = _ThreadState()


class _Parking:
    __slots__ = ("future", "loop", "task")

    def __init__(self, task: AsyncioTask) -> None:
        self.task = task
        self.loop = task.native.get_loop()
        self.future = self.loop.create_future()

    async def wait(self, seconds: float | None) -> None:
        timer = None if seconds is None else self.loop.call_later(seconds, self.wake)
        try:
            await self.future
        finally:
            if timer is not None:
                timer.cancel()
        self.future = self.loop.create_future()

    def wake(self) -> None:
        if not self.future.done():
            self.future.set_result(None)

    def wake_soon(self) -> None:
        self.task.call_soon(self.wake)
