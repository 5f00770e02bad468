"""Interrupts and waits on asyncio."""

from __future__ import annotations

import sys
from asyncio import CancelledError, _get_running_loop, current_task, sleep
from contextlib import suppress
from contextvars import Context

from ..._typing import TYPE_CHECKING
from ..durations import block_seconds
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
    loop: asyncio.AbstractEventLoop
    idle_cancels = 0

    def __init__(self, native: asyncio.Task[object]) -> None:
        self.native = native
        self.loop = native.get_loop()
        self.baseline = native.cancelling()

    def close(self, token: Node, error: BaseException | None) -> BaseException | None:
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

    def can_lend(self, native: object) -> bool:
        if native is not self.native or not self.armed or self.interrupts:
            return False
        return self.native.cancelling() == self.baseline

    def pass_exit(self, token: Node, error: BaseException | None) -> BaseException | None:
        if _get_running_loop() is not self.loop or current_task() is not self.native:
            return error
        inner = AsyncioTask(self.native)  # the hold that the block would have had
        inner.outer, inner.baseline, inner.idle_cancels = self, self.baseline, self.idle_cancels
        inner.interrupts, self.interrupts = self.interrupts, 0
        return inner.close(token, error)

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

    def call_soon(self, callback: Callable[[], object]) -> None:
        loop = self.loop
        if _get_running_loop() is loop and current_task(loop) is not None:
            loop.call_soon(callback)
        else:  # another thread, or a signal handler while the loop is asleep
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(callback)

    def call_later(self, ns: int, callback: Callable[[], object]) -> asyncio.TimerHandle:
        return self.loop.call_later(block_seconds(ns), callback, context=Context())

    def parking(self) -> _Parking:
        return _Parking(self)

    async def pause(self, seconds: float) -> None:
        await sleep(seconds)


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
