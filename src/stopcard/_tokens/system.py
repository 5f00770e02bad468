"""The system's time and locks, in a program that may have replaced either."""

import _thread
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from importlib.machinery import BuiltinImporter, ModuleSpec
from importlib.util import module_from_spec
from typing import Any

from .durations import MILLISECOND, SECOND, block_seconds

# A second copy of the module has functions of its own, which freezegun and mocks do not know.
_time = module_from_spec(ModuleSpec("time", BuiltinImporter))  # type: ignore[arg-type]
BuiltinImporter.exec_module(_time)

monotonic_ns: Callable[[], int] = _time.monotonic_ns
"""The only way in which stopcard reads the system's time."""

_WINDOWS = sys.platform == "win32"

TICK = 16 * MILLISECOND if _WINDOWS else 0
"""How much too early, by `monotonic_ns`, a timeout may end. Windows counts them in whole ticks."""

SIGNAL_SLICE = (50 if _WINDOWS else 500) * MILLISECOND
"""The longest that the main thread waits for a lock in one go.

On Windows no signal wakes it. Elsewhere nearly all do, but not one that comes just before it
blocks, or that the system gives to another thread.
"""

LONGEST_SLEEP = 2**63 // SECOND
"""The most seconds that `time.sleep` takes. A lock's longest wait is only 49 days on Windows."""

_last_stamp = 0


def _later_stamp() -> int:
    global _last_stamp
    _last_stamp = stamp = max(monotonic_ns(), _last_stamp + 1)
    return stamp


stamp_ns = _later_stamp if _WINDOWS else monotonic_ns
"""The system's time, for putting events in order: also those within one tick."""


def waits(timeout: Any, longest: float = _thread.TIMEOUT_MAX) -> bool:
    """Whether a call with this timeout may wait. The call has its own error for a bad timeout."""
    try:
        return timeout is None or bool(0 < timeout <= longest)
    except TypeError:
        return False


class Countdown:
    """A timeout in real seconds, which several waits share. A timeout of None never ends."""

    __slots__ = ("_end",)

    def __init__(self, timeout: float | None) -> None:
        self._end = None if timeout is None else monotonic_ns() / SECOND + float(timeout)

    def left(self) -> float | None:
        return None if self._end is None else max(0, self._end - monotonic_ns() / SECOND)

    def at_most(self, seconds: float) -> float:
        left = self.left()
        return seconds if left is None else min(left, seconds)

    def slices(self, longest: float) -> Iterator[float]:
        """Timeouts for one wait after another, until the time is up. There is always a first."""
        yield self.at_most(longest)
        while seconds := self.at_most(longest):
            yield seconds


def holds_up_signals(lock: object) -> bool:
    """Whether a wait for `lock` on this thread could keep a signal from being handled."""
    return type(lock) is _thread.LockType and _thread.get_ident() == threading.main_thread().ident


def acquire_in_slices(lock: _thread.LockType, ns: int | None) -> bool:
    """Wait at most `ns` for `lock`, and let signals be handled between the slices."""
    for seconds in Countdown(None if ns is None else ns / SECOND).slices(SIGNAL_SLICE / SECOND):
        if lock.acquire(True, seconds):
            return True
    return False


def release(lock: _thread.LockType) -> None:
    """End a wait for `lock`, which somebody else may have released already."""
    try:  # noqa: SIM105
        lock.release()
    except RuntimeError:
        pass


def release_for(lock: _thread.LockType) -> Callable[[_thread.LockType], object]:
    """The `release` with which any thread can end the caller's wait for `lock`."""
    if type(lock).__module__ != "gevent.thread":
        return release
    # Older versions of gevent lose a release that comes from another thread.
    return partial(sys.modules["gevent"].get_hub().loop.run_callback_threadsafe, release)


class Bell:
    """Wakes one blocked thread. Unlike `Event.set`, `ring` is safe in a signal handler."""

    __slots__ = ("_lock", "_release")

    def __init__(self, lock: _thread.LockType | None = None) -> None:
        self._lock = lock or _thread.allocate_lock()  # looked up now, since gevent replaces it
        self._lock.acquire()
        self._release: Callable[[_thread.LockType], object] = release

    def ring(self) -> None:
        self._release(self._lock)

    def wait(self, ns: int | None = None) -> bool:
        """Block for at most `ns`, and return whether the bell rang."""
        self._release = release_for(self._lock)
        if holds_up_signals(self._lock):
            return acquire_in_slices(self._lock, ns)
        return self._lock.acquire(True, -1 if ns is None else block_seconds(ns))
