"""`virtual_time`: one clock for the standard library, asyncio and stopcard, in a test's threads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Self, TypeVar, cast

from ..._blocks.time_limit import decorate
from ..._tasks.running import running_loop
from ..._tokens.clock import as_default
from ..._tokens.durations import SECOND, positive_ns
from ...patching._install import Patch, install
from .._clock import ManualClock, Waits
from .._scheduler import Pause
from . import io, threads, times
from .stand_ins import StandIns
from .world import VirtualThread, VirtualTime, virtual_thread

F = TypeVar("F", bound=Callable[..., Any])

# A stand-in is given the real function as its first argument.
_STAND_INS = StandIns(times.FUNCTIONS | io.FUNCTIONS, threads.CLASSES)
_PATCHES = [
    Patch(target, partial(partial, stand_in), beneath=True, aliases=False, optional=True)
    for target, stand_in in (threads.TARGETS | io.TARGETS).items()
]


class virtual_time:  # noqa: N801
    """Run timed code without waiting for it.

        with virtual_time() as clock:
            time.sleep(3600)
        assert clock.elapsed == 3600

    For this thread and those started inside, time stands still while any can run, and jumps to the
    next timer when all wait. While one waits for real I/O, or in a call that the clock cannot see,
    a jump first waits for `patience` quiet real seconds.

    `time.time` and `datetime.now` begin at `start`, an aware datetime, or else at the real time.
    `@virtual_time()` decorates a sync or async function.

    Raises `AssertionError` if all wait for each other for five real seconds, and `RuntimeError`
    inside another `virtual_time`, or for an event loop other than asyncio's own. Raises
    `ValueError` for a naive `start`.
    """

    def __init__(
        self, *, start: datetime | None = None, patience: float | timedelta = 0.05
    ) -> None:
        self._start = None if start is None else _epoch_ns(start)
        self._patience = positive_ns(patience, "patience")

    def __enter__(self) -> ManualClock:
        self._entered = self._block()
        return self._entered.__enter__()

    def __exit__(self, *exc_info: Any) -> None:
        self._entered.__exit__(*exc_info)

    def __call__(self, function: F) -> F:
        return cast(F, decorate(function, self._block))

    @contextmanager
    def _block(self) -> Iterator[ManualClock]:
        if virtual_thread() is not None:
            raise RuntimeError("this thread is in virtual_time already: use the clock that it has")
        clock = _VirtualClock(scheduler := VirtualTime(self._patience, self._start))
        with install(_PATCHES), _STAND_INS, as_default(clock.if_it_applies), scheduler:
            if (loop := running_loop()) is not None:
                io.require_drivable(loop.native)
            yield clock


def _epoch_ns(start: datetime) -> int:
    if not isinstance(start, datetime):
        raise TypeError(f"start must be an aware datetime, not {start!r}")
    if start.utcoffset() is None:
        raise ValueError(f"start must be an aware datetime, as with tzinfo=UTC, not {start!r}")
    return round(start.timestamp() * 1e6) * 1000


class _VirtualWaits(Waits):
    scheduler: VirtualTime

    def member(self) -> VirtualThread | None:
        return self.scheduler.member()

    def sleepers(self) -> set[object]:
        pauses = (each for each in self.scheduler.pauses() if not (each.spare or each.of_loop))
        return super().sleepers() | {pause.member.activity.ident for pause in pauses}


class _VirtualClock(ManualClock):
    """The face that virtual time shows to stopcard and to the test."""

    _scheduler: VirtualTime

    def __init__(self, scheduler: VirtualTime) -> None:
        self._use(_VirtualWaits(scheduler))

    def if_it_applies(self) -> Self | None:
        """This clock, if the calling thread keeps it."""
        return None if self._scheduler.member() is None else self

    def now_ns(self) -> int:
        return self._scheduler.now_ns()

    @property
    def elapsed(self) -> float:
        ended_at = self._scheduler.ended_at
        return super().elapsed if ended_at is None else ended_at / SECOND

    def _advance(self, ns: int) -> None:
        if (member := self._scheduler.member()) is None:
            super()._advance(ns)
        else:  # so that the other threads do what falls due, each at its own time
            Pause(member).wait_until(self.now_ns() + ns)
