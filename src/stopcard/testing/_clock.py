"""A clock that moves only when it is told to."""

from __future__ import annotations

import time
from bisect import bisect_left
from contextlib import contextmanager
from heapq import heapify, heappop, heappush
from itertools import count
from threading import RLock
from typing import TYPE_CHECKING, Self

from .._core import clock as clocks
from .._core.durations import SECOND, show, to_ns
from .._core.wait import require_loop
from .._workflows.arguments import require_bool
from ._sleepers import Sleepers

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from .._core.durations import Duration
    from .._core.wait import Wait

_PATIENCE = 5  # real seconds
_HISTORY = 100_000  # moves of the clock


class _Timer:
    __slots__ = ("_pending",)

    def __init__(self, pending: dict[_Timer, Callable[[], object]]) -> None:
        self._pending = pending

    def cancel(self) -> None:
        self._pending.pop(self, None)


class ManualClock(clocks.Clock):
    """A clock for tests. It starts at zero and moves on `advance`.

    With `auto_advance`, a stopcard sleep jumps the clock instead of waiting for it. Tasks that
    sleep side by side overlap.
    """

    def __init__(self, auto_advance: bool = False) -> None:
        self.auto_advance = require_bool(auto_advance, "auto_advance")
        self._now = 0
        self._goal = 0  # where the clock stands once every advance under way has finished
        self._lock = RLock()
        self._heap: list[tuple[int, int, _Timer]] = []
        self._serial = count()
        self._pending: dict[_Timer, Callable[[], object]] = {}
        self._moves: list[tuple[int, int]] = []  # the time moved to, and the system time then
        self._sleepers = Sleepers(self._jump)

    def now_ns(self) -> int:
        return self._now

    def call_at(self, when_ns: int, callback: Callable[[], object]) -> _Timer:
        timer = _Timer(self._pending)
        with self._lock:
            self._pending[timer] = callback
            heappush(self._heap, (when_ns, next(self._serial), timer))
            if len(self._heap) > 2 * len(self._pending) + 64:
                self._heap[:] = [entry for entry in self._heap if entry[2] in self._pending]
                heapify(self._heap)
        return timer

    @property
    def elapsed(self) -> float:
        """Seconds since the start."""
        return self._now / SECOND

    @property
    def pending(self) -> int:
        """The count of timers that have neither fired nor been cancelled."""
        return len(self._pending)

    def advance(self, delay: Duration) -> None:
        """Move on by `delay`, firing timers in due order on this thread, each at its own time.

        Raises `ValueError` if `delay` is negative or infinite.
        """
        ns = to_ns(delay, "delay")
        if ns is None or ns < 0:
            raise ValueError(f"delay must be finite and not negative, not {delay!r}")
        with self._lock:
            self._goal += ns
        self._catch_up()

    def wait_for_sleepers(self, count: int = 1) -> None:
        """Block until `count` threads or tasks are blocked in waits on this clock.

        Raises `TimeoutError` after 5 real seconds.
        """
        for pause in self._pauses_until(count):
            time.sleep(pause)

    async def wait_for_sleepers_async(self, count: int = 1) -> None:
        """Like `wait_for_sleepers`, in an asyncio or trio task."""
        for pause in self._pauses_until(count):
            await require_loop().pause(pause)

    @contextmanager
    def install(self) -> Iterator[Self]:
        """Be the default clock, in every thread, for the tokens that are made inside the block."""
        previous, clocks.default = clocks.default, self
        try:
            yield self
        finally:
            clocks.default = previous

    def __repr__(self) -> str:
        return f"<ManualClock at {show(self.elapsed)}, {self.pending} pending>"

    def _pauses_until(self, wanted: int) -> Iterator[float]:
        if isinstance(wanted, bool) or not isinstance(wanted, int):
            raise TypeError(f"count must be a whole number, not {wanted!r}")
        give_up = time.monotonic() + _PATIENCE
        for attempt in count():
            if (blocked := self._sleepers.count()) >= wanted:
                return
            if time.monotonic() > give_up:
                raise TimeoutError(
                    f"after {_PATIENCE} real seconds, {blocked} of {wanted} waits were blocked on "
                    "this clock. Does the code under test use this clock, and stopcard's waits?"
                )
            yield 0 if attempt < 100 else 0.001

    def _next_due(self) -> int | None:
        while self._heap and self._heap[0][2] not in self._pending:
            heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def _catch_up(self) -> None:
        while True:
            with self._lock:
                due = self._next_due()
                if due is None or due > self._goal:
                    self._move_to(self._goal)
                    return
                callback = self._pending.pop(heappop(self._heap)[2], None)
                self._move_to(due)
            if callback is not None:
                callback()

    def _move_to(self, when: int) -> None:
        if when > self._now:
            self._moves.append((when, time.monotonic_ns()))
            if len(self._moves) > 2 * _HISTORY:
                del self._moves[:_HISTORY]
            self._now = when

    def _jump(self) -> None:
        """Advance to the next timer."""
        with self._lock:
            self._goal = max(self._goal, self._next_due() or 0)
        self._catch_up()

    def _system_time(self, when_ns: int) -> int:
        with self._lock:
            index = bisect_left(self._moves, (when_ns,))
            return self._moves[index][1] if index < len(self._moves) else time.monotonic_ns()

    def _blocked(self, wait: Wait) -> None:
        self._sleepers.add(wait)
        if self.auto_advance:
            self._sleepers.hurry(wait)

    def _resumed(self, wait: Wait) -> None:
        self._sleepers.remove(wait)
