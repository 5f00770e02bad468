"""Tells a thread that computes from one that is blocked in a call that no clock can see."""

import os
import sys
import time
from _thread import get_ident, get_native_id
from threading import Thread

from .._tokens.durations import MILLISECOND

_HAS_PROC = sys.platform == "linux" and os.path.isdir("/proc/self/task")

_IDLE_SHARE = 10  # a thread that only polls uses less than one part in so many of a core
_STIRS_AT = 2 * MILLISECOND  # of CPU time beyond that share
_COMPUTES_AT = 25 * MILLISECOND
_POLLING_AFTER = 40  # times the patience


class Activity:
    """What one thread has been seen to do, over a series of looks."""

    def __init__(self) -> None:
        self.ident = self._native_id = 0
        self._looked = 0  # real times, all three
        self._stirred = 0
        self._polling_since = 0
        self._cpu = 0
        self._position: object = None
        self._excess = 0  # CPU time beyond the idle share
        self.sliced_wait: object = None  # the one wait that the thread is making in slices

    def attach(self, thread: Thread | None = None) -> None:
        """Follow `thread`, which has begun, or else the calling one."""
        if thread is None:
            self.ident, self._native_id = get_ident(), get_native_id()
        else:
            self.ident, self._native_id = thread.ident or 0, thread.native_id or 0

    def forget(self) -> None:
        """The thread is known to have run."""
        self._looked = 0

    def is_still(self, now: int, patience: int) -> bool:
        """Whether it has not run for `patience`, or has for long done nothing but poll."""
        runnable, cpu, position = self._read()
        passed = now - self._looked
        # On a busy machine a thread gets little of the CPU time that it asks for.
        beyond = (passed if runnable else cpu - self._cpu) - passed // _IDLE_SHARE
        self._excess = max(0, min(self._excess + beyond, _COMPUTES_AT)) if self._looked else 0
        working = runnable or not self._looked or (beyond > 0 and self._excess > _STIRS_AT)
        if working or position != self._position:
            rested = not self._looked or self._looked - self._stirred > patience
            if rested or self._excess == _COMPUTES_AT:
                self._polling_since = now
            self._stirred = now
        self._looked, self._cpu, self._position = now, cpu, position
        polling = now - self._polling_since > _POLLING_AFTER * patience
        return not working and (polling or now - self._stirred > patience)

    def _read(self) -> tuple[bool, int, object]:
        """Whether it wants a core now, its CPU time, and something that changes when it runs."""
        if (wait := self.sliced_wait) is not None:
            return False, self._cpu, wait
        runnable = _HAS_PROC and _is_runnable(self._native_id)  # first: it may be about to block
        cpu = _cpu_time(self._native_id)
        if _HAS_PROC:
            return runnable, cpu or 0, cpu
        # Elsewhere CPU time is coarse, or not known by thread, so the thread's place helps out.
        frame = sys._current_frames().get(self.ident)
        place = frame and (frame.f_code, frame.f_lasti)
        return False, time.process_time_ns() if cpu is None else cpu, (place, cpu)


if sys.platform == "win32":
    import ctypes

    _kernel = ctypes.WinDLL("kernel32")
    _kernel.OpenThread.restype = ctypes.c_void_p
    _MAY_QUERY = 0x0800  # THREAD_QUERY_LIMITED_INFORMATION

    def _cpu_time(native_id: int) -> int | None:
        thread = ctypes.c_void_p(_kernel.OpenThread(_MAY_QUERY, False, native_id))
        _, _, kernel, user = times = [ctypes.c_uint64() for _ in range(4)]
        if thread:  # or else it has ended
            _kernel.GetThreadTimes(thread, *map(ctypes.byref, times))
            _kernel.CloseHandle(thread)
        return 100 * (kernel.value + user.value)

else:

    def _cpu_time(native_id: int) -> int | None:
        """None where the system does not tell."""
        try:
            # `pthread_getcpuclockid` makes this number too, but crashes on a thread that has ended.
            return time.clock_gettime_ns(~native_id << 3 | 6) if _HAS_PROC else None
        except OSError:
            return 0


def another_thread_is_runnable() -> bool:
    """Whether any other thread of the process wants a core now, where the system tells."""
    if not _HAS_PROC:
        return False
    others = set(map(int, os.listdir("/proc/self/task"))) - {get_native_id()}
    return any(map(_is_runnable, others))


def _is_runnable(native_id: int) -> bool:
    try:
        stat = os.open(f"/proc/self/task/{native_id}/stat", os.O_RDONLY)
        try:
            return os.read(stat, 256).rpartition(b") ")[2].startswith((b"R", b"D"))
        finally:
            os.close(stat)
    except OSError:  # it has ended
        return False
