"""Interrupts and waits on asyncio."""

from __future__ import annotations

import sys
from _thread import _local
from asyncio import CancelledError, _get_running_loop, current_task, sleep
from contextvars import Context
from time import monotonic_ns
from weakref import ref

from ..._typing import TYPE_CHECKING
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


def running_task() -> AsyncioTask | None:
    loop = _get_running_loop()
    if loop is None or (native := current_task(loop)) is None:
        return None
    task = AsyncioTask()
    task.loop, task.native = loop, native
    return task


class AsyncioTask(Task):
    __slots__ = ("alarm", "baseline", "idle_cancels", "loop", "timer")

    interrupts_once = True
    loop: asyncio.AbstractEventLoop
    native: asyncio.Task[object]
    idle_cancels: int

    def open(self) -> None:
        self.baseline = self.native.cancelling()  # the cancels that were under way before
        self.alarm: _Alarm | None = None
        self.timer: asyncio.TimerHandle | None = None

    def close(self, token: Node, error: BaseException | None) -> BaseException | None:
        if self.alarm is not None:
            self.alarm.tasks.pop(self, None)
            if self.timer is not None:
                self.timer.cancel()
        task = self.native
        if self.interrupts:
            for _ in range(self.interrupts):
                task.uncancel()
        if error is None:
            return None
        if sys.version_info < (3, 13) and task.cancelling() > self.baseline:
            take_back_leaked_cancels(task, error, self.interrupts and self.idle_cancels)
        if task.cancelling() > self.baseline and not anyio_will_cancel_again(task, error, token):
            # Somebody else has cancelled too, and goes first. They may be inside an outer scope.
            if self.interrupts and self.outer is not None:
                self.outer.interrupt_again()
            return hidden_cancellation(error, token) or error
        if self.interrupts and isinstance(error, CancelledError):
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
            self.loop.call_soon_threadsafe(callback)  # which also wakes the loop for a signal
        except RuntimeError:
            return False
        return True

    def wake_at(self, due: int) -> bool:
        alarm = _thread_state.alarm()
        if alarm is None or alarm.loop is not self.loop or alarm.due > due:
            alarm = _Alarm(self.loop, due)
        alarm.tasks[self] = due
        self.alarm = alarm
        return True

    def ring_at(self, due: int) -> None:
        # The loop's own clock may be coarser than ours, so its timers can be early.
        if (left := due - monotonic_ns()) > 0:
            self.timer = self.loop.call_later(block_seconds(left), self.ring_at, due)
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
        tasks, self.tasks = self.tasks, {}
        for task, due in tasks.items():
            task.ring_at(due)


class _ThreadState(_local):
    def __init__(self) -> None:
        self.alarm: Callable[[], _Alarm | None] = lambda: None


_thread_state = _ThreadState()


class _Parking:
    __slots__ = ("future", "task")

    def __init__(self, task: AsyncioTask) -> None:
        self.task = task
        self.future = task.loop.create_future()

    async def wait(self, seconds: float | None) -> None:
        timer = None if seconds is None else self.task.loop.call_later(seconds, self.wake)
        try:
            await self.future
        finally:
            if timer is not None:
                timer.cancel()
        self.future = self.task.loop.create_future()

    def wake(self) -> None:
        if not self.future.done():
            self.future.set_result(None)

    def wake_soon(self) -> None:
        self.task.call_soon(self.wake)
