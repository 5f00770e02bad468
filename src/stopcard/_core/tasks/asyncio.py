"""Interrupts and waits on asyncio."""

from __future__ import annotations

import sys
from _thread import _local
from asyncio import CancelledError, TaskGroup, _get_running_loop, current_task, sleep
from contextvars import Context
from time import monotonic_ns
from traceback import walk_tb
from weakref import ref

from ..._typing import TYPE_CHECKING
from ..durations import SECOND, block_seconds
from ..errors import stop_for, without_stops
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
    __slots__ = ("alarm", "baseline", "loop", "timer")

    interrupts_once = True
    loop: asyncio.AbstractEventLoop
    native: asyncio.Task[object]

    def open(self) -> None:
        self.baseline = self.native.cancelling()  # the cancels that were under way before
        self.alarm: _Alarm | None = None
        self.timer: asyncio.TimerHandle | None = None

    def close(self, token: Node, error: BaseException | None) -> BaseException | None:
        if self.alarm is not None:
            self.alarm.tasks.pop(self, None)
            if self.timer is not None:
                self.timer.cancel()
        if self.interrupts:
            for _ in range(self.interrupts):
                self.native.uncancel()
        if error is None:
            return None
        if sys.version_info < (3, 13) and self.native.cancelling() > self.baseline:
            _finish_task_group(self.native, error)
        if self.native.cancelling() > self.baseline:  # somebody else has cancelled too
            return _hidden_cancellation(error, token) or error
        if self.interrupts and isinstance(error, CancelledError):
            return stop_for(token)
        return error

    def interrupt(self) -> None:
        self.native.cancel()

    def has_result(self) -> bool:
        # Private, and absent from some third-party tasks, which then lose such a result.
        waiter = getattr(self.native, "_fut_waiter", None)
        return waiter is not None and waiter.done()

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


def _hidden_cancellation(error: BaseException, token: Node) -> CancelledError | None:
    """The cancellation from elsewhere that `error` has replaced, if it is only `token`'s stops."""
    if without_stops(error, token) is not None:
        return None
    if isinstance(error, BaseExceptionGroup):
        # A task group drops it for its children's errors. From 3.13 it cancels again by itself.
        return CancelledError() if sys.version_info < (3, 13) else None
    context = error.__context__  # a check in a `finally`, say
    while context is not None and not isinstance(context, CancelledError):
        context = context.__context__
    return context


def _finish_task_group(task: asyncio.Task[object], error: BaseException) -> None:
    """Take back the cancel that a task group leaves on its task before Python 3.13.

    It does so when a child fails while the group is waiting at the end of its block, as a child
    that is stopped does. Every scope around would take that for a cancellation from elsewhere.
    """
    for frame, _ in walk_tb(error.__traceback__):
        if frame.f_code is TaskGroup.__aexit__.__code__ and frame.f_locals.get("et") is None:
            group = frame.f_locals.get("self")
            if getattr(group, "_parent_cancel_requested", False):
                group._parent_cancel_requested = False  # type: ignore[union-attr]
                task.uncancel()
