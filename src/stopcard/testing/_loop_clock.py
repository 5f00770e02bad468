"""A clock that follows an event loop's own."""

import sys
from _thread import get_ident
from collections.abc import Callable
from contextvars import Context

from .._tasks.loop import Loop
from .._tasks.running import running_loop
from .._tokens import log
from .._tokens.clock import ClockHooks, TimerHandle, set_hooks
from .._tokens.system import Bell
from ._clock import InstallableClock
from ._scheduler import Work


class LoopClock(InstallableClock):
    """The clock of the running event loop, such as trio's `MockClock`, or looptime's.

        with LoopClock().install():
            ...

    Its timers run on that loop. Raises `RuntimeError` outside an asyncio or trio task.
    """

    def __init__(self) -> None:
        if (loop := running_loop()) is None:
            raise RuntimeError("LoopClock() follows the running event loop: make it in a task")
        self._loop, native = loop, loop.native
        set_hooks(self, _LoopHooks())
        self._reached = 0  # a loop may run a timer a rounding error before its time
        self._read: Callable[[], float]
        self._schedule: Callable[[float, Work], TimerHandle]
        if hasattr(native, "call_at"):
            self._read = native.time
            self._schedule = lambda when, work: native.call_at(when, work, context=Context())
        else:
            self._read = sys.modules["trio"].lowlevel.current_clock().current_time
            self._schedule = _schedule_on_trio
        self._origin = self._read()

    def now_ns(self) -> int:
        return max(self._reached, round((self._read() - self._origin) * 1e9))

    def call_at(self, when_ns: int, callback: Work) -> TimerHandle:
        def fire() -> None:
            self._reached = max(self._reached, when_ns)
            try:
                callback()
            except Exception:  # which would end a run of trio's
                log.exception("error in the timer callback %r", callback)

        # Mock clocks count in microseconds, and would never reach a time between two.
        when = self._origin + -(-when_ns // 1000) / 1e6
        return _LoopTimer(self._loop, lambda work: self._schedule(when, work), fire)

    def __repr__(self) -> str:
        return f"<LoopClock of {self._loop.native!r}>"


class _LoopHooks(ClockHooks):
    def __init__(self) -> None:
        self._thread = get_ident()

    def bell(self) -> Bell:
        if get_ident() == self._thread:
            raise RuntimeError(
                "this wait would block the event loop that moves its LoopClock: "
                "await its async form, or make it in another thread"
            )
        return Bell()


class _LoopTimer:
    """Any thread may set or cancel it. Both take effect on the loop, in that order."""

    def __init__(self, loop: Loop, schedule: Callable[[Work], TimerHandle], fire: Work) -> None:
        self._loop = loop
        self._fire: Work | None = fire
        self._handle: TimerHandle | None = None
        loop.call_soon(lambda: self._set(schedule))

    def cancel(self) -> None:
        self._fire = None
        self._loop.call_soon(self._unset)

    def _set(self, schedule: Callable[[Work], TimerHandle]) -> None:
        if self._fire is not None:
            self._handle = schedule(self._ring)

    def _unset(self) -> None:
        if self._handle is not None:
            self._handle.cancel()
            self._handle = None

    def _ring(self) -> None:
        if (fire := self._fire) is not None:
            fire()


def _schedule_on_trio(when: float, work: Work) -> TimerHandle:
    trio = sys.modules["trio"]
    scope = trio.CancelScope()

    async def timer() -> None:
        with scope:
            await trio.sleep_until(when)
            work()

    trio.lowlevel.spawn_system_task(timer)
    return scope  # type: ignore[no-any-return]
