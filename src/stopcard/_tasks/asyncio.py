"""Interrupts and waits on asyncio."""

import asyncio
import sys
from asyncio import CancelledError, current_task
from asyncio import _get_running_loop as running
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import partial

from .._tokens.durations import SECOND, block_seconds
from .._tokens.token import Cancelled, Interrupted
from .asyncio_cancels import (
    OURS,
    anyio_will_cancel_again,
    awaited_future,
    call_off_repeated_cancel,
    cancel_is_on_its_way,
    hidden_cancellation,
    number_of,
    take_back_leaked_cancels,
    take_task_number,
)
from .asyncio_deferral import defer_cancellation, has_lost_a_child
from .awaits import holds_an_exception
from .interrupter import ARMED, Interrupter
from .loop import Loop

__all__ = ["AsyncioLoop", "running"]

_GROUPS_REPEAT = sys.version_info >= (3, 13)  # a cancel that they drop
_LOOKS = 100  # at a task that handles an `Interrupted`, during cleanup's second


class AsyncioInterrupter(Interrupter):
    interrupts_once = True

    _cancels_before: int  # those under way at entry
    _idle_cancels = 0  # see `take_back_leaked_cancels`

    def shield(self) -> None:
        super().shield()
        around = list(self._around())
        if 0 < self._cancels_before == sum(each.count for each in around):  # none from elsewhere
            call_off_repeated_cancel(self.task)
            if not self.task.cancelling():
                self._cancels_before = 0
                for each in around:
                    each.count = 0

    def can_stand_in(self) -> bool:
        task = self.task
        try:
            is_calling = current_task() is task
        except RuntimeError:  # in a thread that was handed the block
            return False
        return is_calling and self.mode is ARMED and task.cancelling() == self._cancels_before

    def take_over(self) -> None:
        if isinstance(outer := self._outer, AsyncioInterrupter):
            self._cancels_before, self._idle_cancels = outer._cancels_before, outer._idle_cancels
            self.count, outer.count = outer.count, 0

    def defer_cancellation(self, is_inside: Callable[[], bool]) -> Callable[[], object]:
        return defer_cancellation(self.task, is_inside)

    def cancellation_that_cut(self) -> BaseException | None:
        return CancelledError() if has_lost_a_child(self.task) else None

    def note_raised(self, stop: Cancelled) -> None:
        self.note_stop(stop.token)
        # An `Interrupted` serves as the interrupt only while it is handled, so cleanup can await.
        if isinstance(stop, Interrupted) and (requested := self._innermost()._requested()):
            self.loop.call_soon(partial(_interrupt_once_handled, requested[-1], _LOOKS))

    def _open(self) -> None:
        self._cancels_before = self.task.cancelling()

    def _close(self, error: BaseException | None) -> BaseException | None:
        if error is None and not self.count:
            return None
        task, token, before = self.task, self.token, self._cancels_before
        interrupts, self.count = self.count, 0
        for _ in range(interrupts):
            type(task).uncancel(task)  # past a deferral, which is for the cancels of others
        if error is None:
            return None
        if sys.version_info < (3, 13) and task.cancelling() > before:
            take_back_leaked_cancels(task, error, self._idle_cancels)
        if task.cancelling() > before and not anyio_will_cancel_again(task, error, token):
            # Somebody else has cancelled too, and goes first. They may be inside an outer block,
            # whose stop must then come again.
            error = hidden_cancellation(error, token) or error
            if self._outer is not None and (interrupts or isinstance(error, CancelledError)):
                self._outer.interrupt_again()
        elif interrupts and isinstance(error, CancelledError):
            return self._stop_in_place_of(error)
        elif interrupts and self._outer and _GROUPS_REPEAT and isinstance(error, ExceptionGroup):
            # A task group has dropped the interrupt for its children's errors, and repeated it.
            # That was called off above, but a block further out may still need it.
            self._outer.interrupt_again()
        return error

    def _interrupt(self) -> None:
        task = self.task
        if sys.version_info < (3, 13):
            others = task.cancelling() - self._cancels_before - (self.count - 1)
            self._idle_cancels = 0 if others <= 0 or cancel_is_on_its_way(task) else others
        type(task).cancel(task, OURS)

    def _has_result(self) -> bool:
        waiter = awaited_future(self.task)
        if waiter is None or not waiter.done():
            return False
        if not waiter.cancelled() and isinstance(stop := waiter.exception(), Cancelled):
            self.note_raised(stop)
        return True


def _interrupt_once_handled(interrupter: Interrupter, looks: int) -> None:
    if (task := interrupter.task) is None:
        return
    if looks and holds_an_exception(task.get_coro()):
        look_again = partial(_interrupt_once_handled, interrupter, looks - 1)
        interrupter.loop.call_later(SECOND // _LOOKS, look_again)
    else:
        interrupter.interrupt_again()


class AsyncioLoop(Loop):
    interrupter = AsyncioInterrupter

    native: asyncio.AbstractEventLoop

    def __init__(self, native: asyncio.AbstractEventLoop) -> None:
        super().__init__(native)
        self._context = Context()  # so that a callback is in no block, and keeps none alive
        self.task_if_running = partial(current_task, native)
        with suppress(AttributeError):  # so that it lasts as long as the loop, and no longer
            native._stopcard_adapter = self  # type: ignore[attr-defined]

    def current_task(self) -> asyncio.Task[object] | None:
        return current_task(self.native) if running() is self.native else None

    take_task_number = staticmethod(take_task_number)

    def task_number(self) -> int:
        return number_of(self.current_task())

    def call_soon(self, callback: Callable[[], object]) -> None:
        if self.current_task() is not None:
            self.native.call_soon(callback, context=self._context)
        else:  # another thread, or a signal handler while the loop is asleep
            with suppress(RuntimeError):
                self.native.call_soon_threadsafe(callback, context=self._context)

    def call_later(self, ns: int, callback: Callable[[], object]) -> asyncio.TimerHandle:
        return self.native.call_later(block_seconds(ns), callback, context=self._context)

    def parking(self) -> "_AsyncioParking":
        return _AsyncioParking(self.native)

    async def pause(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


class _AsyncioParking:
    __slots__ = ("_future", "_loop")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._future = loop.create_future()

    async def wait(self, seconds: float | None) -> None:
        timer = None if seconds is None else self._loop.call_later(seconds, self.wake)
        try:
            await self._future
        finally:
            if timer is not None:
                timer.cancel()
        self._future = self._loop.create_future()

    def wake(self) -> None:
        if not self._future.done():
            self._future.set_result(None)
