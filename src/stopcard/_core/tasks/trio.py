"""Interrupts and waits on trio."""

from __future__ import annotations

from contextlib import suppress
from time import monotonic_ns

import trio

from ..._typing import TYPE_CHECKING
from ..clock import SYSTEM
from ..errors import stop_for
from .task import Task

if TYPE_CHECKING:
    from collections.abc import Callable

    from ..clock import TimerHandle
    from ..node import Node

current_task = trio.lowlevel.current_task


def _in_task_slowly() -> bool:
    """Before 0.29 the only way to ask is to fail."""
    try:
        current_task()
    except RuntimeError:
        return False
    return True


in_task: Callable[[], bool] = getattr(trio.lowlevel, "in_trio_task", _in_task_slowly)


class TrioTask(Task):
    interrupts_once = False

    def __init__(self, native: object) -> None:
        self.native = native
        self.loop = trio.lowlevel.current_trio_token()

    def enter(self, token: Node, outer: Task | None, private: bool, armed: bool) -> None:
        self.cancel_scope = trio.CancelScope().__enter__()
        Task.enter(self, token, outer, private, armed)

    def close(self, token: Node, error: BaseException | None) -> BaseException | None:
        kind, traceback = (None, None) if error is None else (type(error), error.__traceback__)
        try:
            self.cancel_scope.__exit__(kind, error, traceback)
        except BaseException as rest:  # of a group
            return rest
        return stop_for(token) if self.cancel_scope.cancelled_caught else error

    def interrupt(self) -> None:
        self.cancel_scope.cancel()

    def hold_off(self) -> None:
        self.cancel_scope.shield = True

    def call_soon(self, callback: Callable[[], object]) -> None:
        with suppress(trio.RunFinishedError):
            self.loop.run_sync_soon(callback)

    def call_later(self, ns: int, callback: Callable[[], object]) -> TimerHandle:
        return SYSTEM.call_at(monotonic_ns() + ns, lambda: self.call_soon(callback))

    def parking(self) -> _Parking:
        return _Parking(self)

    async def pause(self, seconds: float) -> None:
        await trio.sleep(seconds)


class _Parking:
    __slots__ = ("event", "task")

    def __init__(self, task: TrioTask) -> None:
        self.task = task
        self.event = trio.Event()

    async def wait(self, seconds: float | None) -> None:
        with trio.move_on_after(float("inf") if seconds is None else seconds):
            await self.event.wait()

    def wake(self) -> None:
        self.event.set()

    def wake_soon(self) -> None:
        self.task.call_soon(self.wake)
