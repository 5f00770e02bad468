"""Interrupts and waits on trio."""

from __future__ import annotations

from contextlib import suppress
from time import monotonic_ns

import trio

from ..._typing import TYPE_CHECKING
from ..clock import SYSTEM
from ..errors import stop_for
from .loop import Loop

if TYPE_CHECKING:
    from collections.abc import Callable

    from ..clock import TimerHandle
    from .hold import Hold

current_loop = trio.lowlevel.current_trio_token


def _in_task_slowly() -> bool:
    """Before 0.29 the only way to ask is to fail."""
    try:
        trio.lowlevel.current_task()
    except RuntimeError:
        return False
    return True


in_task: Callable[[], bool] = getattr(trio.lowlevel, "in_trio_task", _in_task_slowly)


class TrioLoop(Loop):
    """A hold's `grip` is its cancel scope."""

    interrupts_once = False

    def current_task(self) -> trio.lowlevel.Task:
        return trio.lowlevel.current_task()

    def open(self, hold: Hold) -> trio.lowlevel.Task:
        hold.grip = trio.CancelScope().__enter__()
        return trio.lowlevel.current_task()

    def close(
        self, hold: Hold, error: BaseException | None, around: Hold | None
    ) -> BaseException | None:
        kind, traceback = (None, None) if error is None else (type(error), error.__traceback__)
        try:
            hold.grip.__exit__(kind, error, traceback)
        except BaseException as rest:  # of a group
            return rest
        return stop_for(hold.token) if hold.grip.cancelled_caught else error

    def interrupt(self, hold: Hold) -> None:
        hold.grip.cancel()

    def hold_off(self, hold: Hold) -> None:
        hold.grip.shield = True

    def call_soon(self, callback: Callable[[], object]) -> None:
        with suppress(trio.RunFinishedError):
            self.native.run_sync_soon(callback)

    def call_later(self, ns: int, callback: Callable[[], object]) -> TimerHandle:
        return SYSTEM.call_at(monotonic_ns() + ns, lambda: self.call_soon(callback))

    def parking(self) -> _Parking:
        return _Parking(self)

    async def pause(self, seconds: float) -> None:
        await trio.sleep(seconds)


class _Parking:
    __slots__ = ("event", "loop")

    def __init__(self, loop: TrioLoop) -> None:
        self.loop = loop
        self.event = trio.Event()

    async def wait(self, seconds: float | None) -> None:
        with trio.move_on_after(float("inf") if seconds is None else seconds):
            await self.event.wait()

    def wake(self) -> None:
        self.event.set()

    def wake_soon(self) -> None:
        self.loop.call_soon(self.wake)
