"""Interrupts and waits on trio."""

import math
from collections.abc import Callable
from contextlib import suppress

import sniffio
import trio

from .._tokens.clock import SYSTEM, TimerHandle
from .._tokens.system import monotonic_ns
from .interrupter import Interrupter
from .loop import Loop


def _in_task_slowly() -> bool:
    """Before trio 0.29, the only way to ask whether a task is running is to fail."""
    try:
        trio.lowlevel.current_task()
    except RuntimeError:
        return False
    return True


_in_task: Callable[[], bool] = getattr(trio.lowlevel, "in_trio_task", _in_task_slowly)

# Every block asks, in any program that has imported trio, and sniffio says no five times as fast.
_thread = None if _in_task is _in_task_slowly else sniffio.thread_local


def running() -> trio.lowlevel.TrioToken | None:
    if _thread is not None and _thread.name != "trio":
        return None
    return trio.lowlevel.current_trio_token() if _in_task() else None


class TrioInterrupter(Interrupter):
    interrupts_once = False

    def shield(self) -> None:
        super().shield()
        if any(each.count for each in self._around()):
            self._scope.shield = True

    def defer_cancellation(self, is_inside: Callable[[], bool]) -> Callable[[], object]:
        if trio.current_effective_deadline() == -math.inf:
            raise trio.Cancelled._create()  # private: the public ways to raise it are all async
        self._scope.shield = True
        return lambda: None

    def _open(self) -> None:
        self._scope: trio.CancelScope = trio.CancelScope().__enter__()

    def _close(self, error: BaseException | None) -> BaseException | None:
        kind, traceback = (None, None) if error is None else (type(error), error.__traceback__)
        try:
            if self._scope.__exit__(kind, error, traceback) and error is not None:
                error = self._stop_in_place_of(error)
        except BaseException as rest:  # of a group
            error = rest
        if self.count and self._outer is not None:
            self._outer.interrupt_again()
        return error

    def _interrupt(self) -> None:
        self._scope.cancel()


class TrioLoop(Loop):
    interrupter = TrioInterrupter

    def current_task(self) -> trio.lowlevel.Task | None:
        return trio.lowlevel.current_task() if _in_task() else None

    task_if_running = staticmethod(trio.lowlevel.current_task)

    def call_soon(self, callback: Callable[[], object]) -> None:
        with suppress(trio.RunFinishedError):
            self.native.run_sync_soon(callback)

    def call_later(self, ns: int, callback: Callable[[], object]) -> TimerHandle:
        return SYSTEM.call_at(monotonic_ns() + ns, lambda: self.call_soon(callback))

    def parking(self) -> "_TrioParking":
        return _TrioParking()

    async def pause(self, seconds: float) -> None:
        await trio.sleep(seconds)


class _TrioParking:
    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event = trio.Event()

    async def wait(self, seconds: float | None) -> None:
        with trio.move_on_after(math.inf if seconds is None else seconds):
            await self._event.wait()

    def wake(self) -> None:
        self._event.set()
