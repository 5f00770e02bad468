"""Where time comes from."""

from __future__ import annotations

from _thread import RLock
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, Protocol, Self

from .system import TICK, Bell, monotonic_ns
from .timers import TimerThread


class TimerHandle(Protocol):
    def cancel(self) -> object: ...


class Alarm(Protocol):
    def ring(self) -> None: ...
    def wait(self, ns: int | None) -> bool: ...


class ClockHooks:
    """What a clock is asked and told, beyond its public methods. A clock for tests has its own."""

    def system_time(self, when_ns: int) -> int:
        """When the clock reached `when_ns`, in system time: it orders requests across clocks."""
        return monotonic_ns()

    def bell(self) -> Alarm:
        """What the calling thread is to block on, in a `Wait` on the clock."""
        return Bell()

    def blocked(self, wait: Any) -> None:
        """Hear that a `Wait` on the clock is about to block."""

    def resumed(self, wait: Any) -> None:
        """Hear that the `Wait` is over."""

    def polls(self, token: Any, every: float, *, io: bool) -> Iterable[None]:
        """Take over the waits between the tries of a call that cannot be woken, or give nothing.

        Each lasts `every` real seconds at most. With `io`, the call waits for another process.
        """
        return ()


class _SystemHooks(ClockHooks):
    def system_time(self, when_ns: int) -> int:
        return when_ns


class Clock(ABC):
    """A source of time. A subclass writes `now_ns` and `call_at`, both safe from any thread."""

    __slots__ = ()

    _hooks = ClockHooks()
    _tick = 0  # how much too early, by this clock, another API's timeout may end

    @abstractmethod
    def now_ns(self) -> int:
        """The time in nanoseconds, from any origin. It never goes back."""

    @abstractmethod
    def call_at(self, when_ns: int, callback: Callable[[], object]) -> TimerHandle:
        """Call `callback()` once `now_ns()` reaches `when_ns`. Return a handle with `cancel()`."""


hooks_of: Callable[[Clock], ClockHooks] = attrgetter("_hooks")


def set_hooks(clock: Clock, hooks: ClockHooks) -> None:
    clock._hooks = hooks  # type: ignore[misc]


class SystemClock(Clock):
    """`time.monotonic_ns`, with timers on a daemon thread that starts with the first of them.

    Each due callback gets a thread of its own if it needs one, so a slow one delays no other.
    Every `SystemClock()` is the same object.
    """

    __slots__ = ()

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        return SYSTEM if cls is SystemClock else super().__new__(cls)  # type: ignore[return-value]

    _hooks = _SystemHooks()
    _tick = TICK
    now_ns = staticmethod(monotonic_ns)  # no Python frame between a check and the clock

    def call_at(self, when_ns: int, callback: Callable[[], object]) -> TimerHandle:
        return _timers.call_at(when_ns, callback)

    def __repr__(self) -> str:
        return "SystemClock()"


SYSTEM: Clock = object.__new__(SystemClock)
_timers = TimerThread()

default: Clock | None = SYSTEM
"""The clock of a token that was given none. None if the slower `default_here` must say."""

# What tests have installed, oldest first: a clock, or a function that gives the calling thread's.
_installed: dict[object, Clock | Callable[[], Clock | None]] = {}
_updating = RLock()


def default_here(*, for_sleep: bool = False) -> Clock:
    """With `for_sleep`, the clock that `time.sleep` keeps, which only virtual time changes."""
    for choice in reversed(_installed.copy().values()):
        if isinstance(choice, Clock):
            if not for_sleep:
                return choice
        elif (clock := choice()) is not None:
            return clock
    return SYSTEM


@contextmanager
def as_default(choice: Clock | Callable[[], Clock | None]) -> Iterator[None]:
    key = object()
    _installed[key] = choice
    _update_default()
    try:
        yield
    finally:
        del _installed[key]
        _update_default()


def _update_default() -> None:
    global default
    with _updating:
        *_, newest = SYSTEM, *_installed.copy().values()
        default = newest if isinstance(newest, Clock) else None


def require_clock(clock: object) -> Clock:
    if not isinstance(clock, Clock):
        raise TypeError(f"clock must be an instance of stopcard.Clock or None, not {clock!r}")
    return clock
