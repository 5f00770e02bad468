"""What stopcard needs of an event loop, and the one timer that its scopes share."""

from __future__ import annotations

from time import monotonic_ns

from ..._typing import TYPE_CHECKING
from ..durations import SECOND

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, ClassVar, Protocol

    from ..clock import TimerHandle
    from .hold import Hold

    class Parking(Protocol):
        """Where a task waits."""

        async def wait(self, seconds: float | None) -> None: ...

        def wake(self) -> None:
            """End the wait, from the framework's own thread."""

        def wake_soon(self) -> None:
            """End the wait, from any thread."""


class Loop:
    """An adapter for one event loop. Only `call_soon` may be called from another thread."""

    interrupts_once: ClassVar[bool]

    def __init__(self, native: Any) -> None:
        self.native = native
        self.deadlines: dict[Hold, int] = {}  # most leave before the alarm, and need no other timer
        self.alarm: int | None = None  # when it rings, which is no later than any of them

    def set_alarm(self, due: int) -> None:
        now = monotonic_ns()
        self.alarm = min(due, now + SECOND)  # soon enough that later scopes can share it
        self.call_later(self.alarm - now, self._ring)

    def _ring(self) -> None:
        self.alarm = None
        while self.deadlines:
            hold, due = self.deadlines.popitem()
            hold.deliver_at(due)

    # What each framework provides.

    def current_task(self) -> Any:
        """Its own object for the calling task, or None in a callback."""
        raise NotImplementedError

    def open(self, hold: Hold) -> Any:
        """Get ready to interrupt the calling task for `hold`. Return `current_task()`."""
        raise NotImplementedError

    def close(
        self, hold: Hold, error: BaseException | None, around: Hold | None
    ) -> BaseException | None:
        """Return `error`, with the interrupt of `hold`, which is inside `around`, as its stop."""
        raise NotImplementedError

    def interrupt(self, hold: Hold) -> None:
        raise NotImplementedError

    def call_soon(self, callback: Callable[[], object]) -> None:
        """It does nothing once the event loop has shut down."""
        raise NotImplementedError

    def call_later(self, ns: int, callback: Callable[[], object]) -> TimerHandle:
        """In real time."""
        raise NotImplementedError

    def parking(self) -> Parking:
        raise NotImplementedError

    async def pause(self, seconds: float) -> None:
        """The framework's own sleep."""
        raise NotImplementedError

    def hold_off(self, hold: Hold) -> None:
        """Keep an interrupt that an outer scope has already made out of this one."""
        raise NotImplementedError

    def can_lend(self, hold: Hold) -> bool:
        """Whether `hold` can also serve a block that begins now."""
        return False

    def close_loan(self, hold: Hold, error: BaseException | None) -> BaseException | None:
        """As `close`, for such a block. `hold` stays open."""
        return error

    def has_result(self, hold: Hold) -> bool:
        """Whether an interrupt now would replace something that the task is about to receive."""
        return False
