"""The threads that share one virtual time, what its clocks read, and how it ends."""

from __future__ import annotations

import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, cast
from weakref import WeakKeyDictionary

from ..._tokens.clock import SYSTEM
from ..._tokens.durations import MILLISECOND, SECOND
from ..._tokens.system import Bell, monotonic_ns
from .._scheduler import LAST, Local, ManualTimer, Member, Pause, Scheduler, Work, are_still, locked

CLOCKS = ("monotonic", "perf_counter", "time")

_DEADLOCK_AFTER = 5 * SECOND  # of real time, as is the next
_SETTLING_TAKES = 100 * MILLISECOND

# Test runners time the test. The other two time processes, which live in real time.
_REAL = {"_pytest", "execnet", "hypothesis", "pytest_timeout", "xdist"}
_REAL |= {"multiprocessing", "subprocess"}
_THREAD_POOL = {"multiprocessing.dummy", "multiprocessing.pool"}

_NOISE = [f"{Path(__file__).parents[2]}{os.sep}"]  # in a deadlock's stacks
_NOISE += [f"{os.sep}{runner}{os.sep}" for runner in ("_pytest", "pluggy")]

_local = Local()
if hasattr(os, "register_at_fork"):  # the other threads are gone, and the watcher with them
    os.register_at_fork(after_in_child=lambda: setattr(_local, "member", None))


class VirtualThread(Member):
    scheduler: VirtualTime
    successor: VirtualThread | None = None  # the same thread, in a later `virtual_time` block
    # Its frames that were waiting when the block ended. They still read virtual time, or a
    # `Queue.get` would take its timeout for unspent, and wait again in real time.
    overtaken: frozenset[FrameType] = frozenset()


def virtual_thread() -> VirtualThread | None:
    """The calling thread, if it is in virtual time."""
    member = cast("VirtualThread | None", _local.member)
    while member is not None and member.scheduler.ended_at is not None:
        if (member := member.successor) is not None:
            _local.member = member
    return member


def virtual_caller(*, reading: bool = False) -> VirtualThread | None:
    """The calling thread, if the code that has called a patched function is in virtual time."""
    if not isinstance(member := _local.member, VirtualThread):
        return None
    frame = sys._getframe(1)
    module = package = "stopcard"
    while package == "stopcard" and frame.f_back is not None:
        frame = frame.f_back
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
    if package in _REAL and module not in _THREAD_POOL:
        return None
    return member if reading and frame in member.overtaken else virtual_thread()


def expect_reply() -> None:
    """The calling thread has given work to a thread or a process that keeps real time."""
    if (member := virtual_thread()) is not None:
        member.scheduler.expect_reply()


class VirtualTime(Scheduler):
    """The scheduler of one `virtual_time` block. Its owner is the thread that entered the block.

    `start` is what `time.time_ns` reads at first. Otherwise each clock goes on from its next whole
    second, so that equal runs round their sums alike.
    """

    def __init__(self, patience: int, start: int | None) -> None:
        super().__init__(patience, lambda: self.ended_at is None, patched=True)
        self.local = _local
        self.ended_at: int | None = None
        # The event loops that it has run, and how to tell each by how much it ends up ahead.
        self.loops: WeakKeyDictionary[object, Callable[[Any, int], None]] = WeakKeyDictionary()
        # The pools that it has given jobs to, and whether each has a worker in real time.
        self.pools: WeakKeyDictionary[object, bool] = WeakKeyDictionary()
        self._origins: dict[str, int] = {
            name: -(-getattr(time, f"{name}_ns")() // SECOND) * SECOND for name in CLOCKS
        }
        if start is not None:
            self._origins["time"] = start
        self._slack = (0, 0.0)  # a time, and the seconds by which floats are ahead of it
        self._owner = self.admit(LAST)
        self._deadlock: AssertionError | None = None
        self._lag: int | None = None  # behind the system's time, once this one runs on by itself

    def __enter__(self) -> None:
        self._owner.attach()

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        _settle(self._others_are_still)  # a thread on its way to a sleep counts as asleep
        sleepers, last = self._end()
        if sleepers:  # or else the timers run out in real time
            self.advance(last - self.now)
            # They must read the time that they have woken at before the patches go.
            while any(each.ready for each in sleepers):
                Bell().wait(MILLISECOND)
            _settle(lambda: self._running.isdisjoint(sleepers))
        for member in sleepers:
            member.overtaken = frozenset()
        for timer in self.pending.copy():
            self._run_on(timer)
        while (watcher := self._watcher) is not None:
            watcher.ring()
            Bell().wait(MILLISECOND // 10)
        if self._deadlock is not None and error is None:  # the code under test has swallowed it
            raise self._deadlock

    def now_ns(self) -> int:
        return self.now if self._lag is None else monotonic_ns() - self._lag

    def nanoseconds(self, clock: str) -> int:
        return self._origins[clock] + self.now

    def seconds(self, clock: str) -> float:
        return self.nanoseconds(clock) / SECOND + self._ahead()

    def after(self, timeout: float) -> int:
        """The time at which a timeout ends that begins now, and is not negative.

        Code that waits for `deadline - monotonic()` is off by a rounding error, and may come back
        to wait for that error too. Neither must show in the clock's nanoseconds.
        """
        timeout = float(timeout)
        error = 2 * math.ulp(self.seconds("monotonic") + timeout)
        if abs(timeout - (rounded := round(timeout, 6))) <= error:
            ns = round(rounded * 1e6) * 1000
        else:
            ns = round(timeout * 1e9)
        if timeout and not ns:
            self._slack = (self.now, self._ahead() + max(timeout, error / 2))
        return self.now + ns

    @locked
    def call_at(self, when: int, callback: Work) -> ManualTimer:
        timer = super().call_at(when, callback)
        if self.ended_at is None:
            self._watch()
        else:
            self._run_on(timer)
        return timer

    def member(self) -> VirtualThread | None:
        """The calling thread, if it is one of this block's."""
        member = virtual_thread()
        return member if member is not None and member.scheduler is self else None

    @locked
    def readmit(self, earlier: VirtualThread, thread: threading.Thread) -> VirtualThread:
        """Take in a thread that has outlived another block."""
        if earlier.successor is None:
            earlier.successor = cast(VirtualThread, self.admit())
            earlier.successor.attach(thread)
        return earlier.successor

    @locked
    def pauses(self) -> list[Pause]:
        return list(self._pauses)

    def _new_member(self, rank: int) -> VirtualThread:
        return VirtualThread(self, rank)

    def _ahead(self) -> float:
        when, seconds = self._slack
        return seconds if when == self.now else 0

    @locked
    def _look_around(self) -> None:
        super()._look_around()
        can_go_on = self.pending or self._running or self._expects_io()
        if not can_go_on and monotonic_ns() - self._changed_at > _DEADLOCK_AFTER:
            self._break_deadlock()

    def _break_deadlock(self) -> None:
        stuck = [pause for pause in self._pauses if pause.member is self._owner or not pause.spare]
        frames, threads = (
            sys._current_frames(),
            {each.ident: each for each in threading.enumerate()},
        )
        lines = ["deadlock in virtual time: for 5 real seconds every thread has waited, untimed\n"]
        for pause in stuck:
            ident = pause.member.activity.ident
            lines.append(f"\nThread {threads[ident].name if ident in threads else ident}:\n")
            stack = traceback.extract_stack(frames[ident])
            shown = [each for each in stack if not any(part in each.filename for part in _NOISE)]
            lines += [*traceback.format_list(shown), pause.describe_tasks()]
        lines.append("\nThreads that were started outside virtual_time are not waited for.")
        self._deadlock = AssertionError("".join(lines))
        self.note_change()
        for pause in stuck:
            thread = threads.get(pause.member.activity.ident)
            if pause.member is self._owner:
                pause.fail(self._deadlock)
            elif thread is not None and not thread.daemon:  # it would keep the process from ending
                vars(thread)["_invoke_excepthook"] = lambda _: None
                pause.fail(SystemExit("ended after a deadlock in virtual time"))

    @locked
    def _others_are_still(self) -> bool:
        return are_still(self._running - {self._owner}, MILLISECOND)

    @locked
    def _end(self) -> tuple[list[VirtualThread], int]:
        """Return the threads that are still asleep, and the time at which the clock is left."""
        self.ended_at = last = self.now
        _local.member = None
        sleepers = [cast(VirtualThread, pause.member) for pause in self._pauses]
        if sleepers:
            last = max([last, *(timer.when for timer in self.pending.copy())])
            frames = sys._current_frames()
            for member in sleepers:
                stack = traceback.walk_stack(frames[member.activity.ident])
                member.overtaken = frozenset(frame for frame, _ in stack)
        for loop, put_right in list(self.loops.items()):
            put_right(loop, self._origins["monotonic"] + last - monotonic_ns())
        return sleepers, last

    @locked
    def _run_on(self, timer: ManualTimer) -> None:
        """Fire `timer` in real time, which this clock keeps from now on."""
        if self._lag is None:
            self._lag = monotonic_ns() - self.now
        SYSTEM.call_at(timer.when + self._lag, lambda: self.pending.pop(timer, lambda: None)())


def _settle(is_settled: Callable[[], bool]) -> None:
    give_up = monotonic_ns() + _SETTLING_TAKES
    while not is_settled() and monotonic_ns() < give_up:
        Bell().wait(MILLISECOND)
