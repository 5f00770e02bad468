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
from .loop import Loop

if TYPE_CHECKING:
    import asyncio
    from collections.abc import Callable

    from .hold import Hold


class AsyncioLoop(Loop):
    """A hold's `grip` is the count of the cancels that were under way at its entry."""

    interrupts_once = True

    native: asyncio.AbstractEventLoop

    def current_task(self) -> asyncio.Task[object] | None:
        return current_task(self.native)

    def open(self, hold: Hold) -> asyncio.Task[object] | None:
        if (task := current_task(self.native)) is not None:
            hold.grip = task.cancelling()
        return task

    def close(
        self, hold: Hold, error: BaseException | None, around: Hold | None
    ) -> BaseException | None:
        if error is None and not hold.interrupts:
            return None
        task, token = hold.task, hold.token
        interrupts, hold.interrupts = hold.interrupts, 0
        for _ in range(interrupts):
            task.uncancel()
        if error is None:
            return None
        if sys.version_info < (3, 13) and task.cancelling() > hold.grip:
            take_back_leaked_cancels(task, error, hold.idle_cancels)
        if task.cancelling() > hold.grip and not anyio_will_cancel_again(task, error, token):
            # Somebody else has cancelled too, and goes first. They may be inside an outer scope,
            # whose stop must then come again.
            error = hidden_cancellation(error, token) or error
            if around is not None and (interrupts or isinstance(error, CancelledError)):
                around.interrupt_again()
        elif interrupts and isinstance(error, CancelledError):
            return stop_for(token)
        return error

    def can_lend(self, hold: Hold) -> bool:
        return not hold.interrupts and hold.grip == hold.task.cancelling()

    def close_loan(self, hold: Hold, error: BaseException | None) -> BaseException | None:
        return self.close(hold, error, hold)

    def interrupt(self, hold: Hold) -> None:
        task = hold.task
        if sys.version_info < (3, 13):
            others = task.cancelling() - hold.grip - (hold.interrupts - 1)
            hold.idle_cancels = 0 if others <= 0 or cancel_is_on_its_way(task) else others
        task.cancel(OURS)

    def hold_off(self, hold: Hold) -> None:
        around = list(hold.holds_around())
        if hold.grip == sum(each.interrupts for each in around):  # none is from elsewhere
            call_off_repeated_cancel(hold.task)
            if not hold.task.cancelling():
                hold.grip = 0
                for each in around:
                    each.interrupts = 0

    def has_result(self, hold: Hold) -> bool:
        waiter = awaited_future(hold.task)
        if waiter is None or not waiter.done():
            return False
        if not waiter.cancelled() and isinstance(stop := waiter.exception(), Cancelled):
            hold.note_stop(stop.token)
        return True

    def call_soon(self, callback: Callable[[], object]) -> None:
        loop = self.native
        if _get_running_loop() is loop and current_task(loop) is not None:
            loop.call_soon(callback)
        else:  # another thread, or a signal handler while the loop is asleep
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(callback)

    def call_later(self, ns: int, callback: Callable[[], object]) -> asyncio.TimerHandle:
        return self.native.call_later(block_seconds(ns), callback, context=Context())

    def parking(self) -> _Parking:
        return _Parking(self)

    async def pause(self, seconds: float) -> None:
        await sleep(seconds)


class _Parking:
    __slots__ = ("future", "loop")

    def __init__(self, loop: AsyncioLoop) -> None:
        self.loop = loop
        self.future = loop.native.create_future()

    async def wait(self, seconds: float | None) -> None:
        timer = None if seconds is None else self.loop.native.call_later(seconds, self.wake)
        try:
            await self.future
        finally:
            if timer is not None:
                timer.cancel()
        self.future = self.loop.native.create_future()

    def wake(self) -> None:
        if not self.future.done():
            self.future.set_result(None)

    def wake_soon(self) -> None:
        self.loop.call_soon(self.wake)
