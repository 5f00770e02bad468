"""What stopcard needs of an event loop, and the one timer that its blocks share."""

from collections.abc import Callable
from typing import Any, Protocol

from .._tokens.clock import TimerHandle
from .._tokens.durations import SECOND
from .._tokens.system import monotonic_ns


class Parking(Protocol):
    """Where a task waits."""

    async def wait(self, seconds: float | None) -> None: ...

    def wake(self) -> None:
        """End the wait, from the framework's own thread."""


class Timed(Protocol):
    def deliver_at(self, due: int) -> None: ...


class Loop:
    """An adapter for one event loop. Only `call_soon` may be called from another thread."""

    interrupter: Callable[..., Any]
    """The framework's subclass of `Interrupter`."""

    def __init__(self, native: Any) -> None:
        self.native = native
        self._deadlines: dict[Timed, int] = {}  # most leave before the alarm, and need no timer
        self._alarm: int | None = None  # when it rings, which is no later than any of them
        self._timer: TimerHandle | None = None
        self.forget_deadline = self._deadlines.pop

    def add_deadline(self, timed: Timed, due: int) -> None:
        """Call `timed.deliver_at(due)`, at that system time or before."""
        self._deadlines[timed] = due
        if self._alarm is None or self._alarm > due:
            now = monotonic_ns()
            self._alarm = min(due, now + SECOND)  # soon enough that later blocks can share it
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self.call_later(self._alarm - now, self._ring)

    def _ring(self) -> None:
        self._alarm = self._timer = None
        while self._deadlines:
            timed, due = self._deadlines.popitem()
            timed.deliver_at(due)

    # What each framework provides.

    task_if_running: Callable[[], Any]
    """As `current_task`, but quicker, for a caller that knows this loop to be the running one."""

    def current_task(self) -> Any:
        """The framework's object for the calling task. None in a callback, or outside this loop."""
        raise NotImplementedError

    @staticmethod
    def take_task_number() -> int:
        return 0

    def task_number(self) -> int:
        """The calling task's place in the order of creation, or 0 if that is unknown."""
        return 0

    def call_soon(self, callback: Callable[[], object]) -> None:
        """Run `callback` on the event loop, unless that has shut down."""
        raise NotImplementedError

    def call_later(self, ns: int, callback: Callable[[], object]) -> TimerHandle:
        raise NotImplementedError

    def parking(self) -> Parking:
        raise NotImplementedError

    async def pause(self, seconds: float) -> None:
        """The framework's own sleep."""
        raise NotImplementedError
