"""A test clock's timers, and the one rule for when it may jump: when none of its threads can run.

1. A thread is either in a `Pause`, which is a wait that the scheduler knows of, or it is running.
2. Whoever ends a pause makes its thread count as running, so that time cannot slip through before
   that thread has been scheduled.
3. A running thread may be blocked in a call that the scheduler cannot see. It stops holding the
   clock once its `Activity` has been still for the patience.
4. Whoever is last to begin a pause makes the jump. For the threads of rule 3 a watcher does.
5. Activity is read only under the lock, so a thread that waits for the lock never looks still.
"""

from __future__ import annotations

import sys
import threading
from _thread import RLock, start_new_thread
from bisect import bisect_left
from collections.abc import Callable, Iterable
from functools import partial
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Concatenate, ParamSpec, TypeVar

from .._tokens import log
from .._tokens.durations import MILLISECOND, SECOND
from .._tokens.system import Bell, monotonic_ns, stamp_ns
from .._tokens.wait import Wait
from ._activity import Activity, another_thread_is_runnable

P = ParamSpec("P")
T = TypeVar("T")
S = TypeVar("S", bound="Timetable")
Work = Callable[[], object]

# Of timers that are due together, deadlines fire first, then each thread's in the order that the
# threads were started, and last the test's, which so sees what the others did at that moment.
FIRST, LAST = 0, sys.maxsize

_HISTORY = 100_000  # moves of the clock
_LOOK_EVERY = 5 * MILLISECOND
_OUTSIDERS_GET = SECOND  # to serve a request, when they are busy and not merely slow


def locked(method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """Call `method` under the lock. From 3.14, a signal's error can make `with` leave one held."""

    def call(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if self.lock._is_owned():  # type: ignore[attr-defined]
            return method(self, *args, **kwargs)
        try:
            self.lock.acquire()
            return method(self, *args, **kwargs)
        finally:
            try:  # noqa: SIM105 (a signal could come inside `suppress`)
                self.lock.release()
            except RuntimeError:
                pass  # the signal came before the lock was taken

    return call


class ManualTimer:
    __slots__ = ("_pending", "when")

    def __init__(self, pending: dict[ManualTimer, Work], when: int) -> None:
        self._pending = pending
        self.when = when

    def cancel(self) -> None:
        self._pending.pop(self, None)


class Timetable:
    """The time and the timers. Those that are due together fire by rank, then oldest first."""

    def __init__(self) -> None:
        self.now = 0
        self.lock = RLock()
        self.pending: dict[ManualTimer, Work] = {}
        self._goal = 0  # where the clock stands once every advance under way has finished
        self._heap: list[tuple[int, int, int, ManualTimer]] = []
        self._serial = count()
        self._moves: list[tuple[int, int]] = []  # the time moved to, and the system time then

    def advance(self, ns: int) -> None:
        """Move on, firing timers in due order on this thread, each at its own time."""
        self._move_goal(ns)
        while (callback := self._take_before_goal()) is not None:
            callback()

    @locked
    def system_time(self, when: int) -> int:
        """The system's time when this clock reached `when`."""
        index = bisect_left(self._moves, (when,))
        return self._moves[index][1] if index < len(self._moves) else stamp_ns()

    @locked
    def _add_timer(self, when: int, rank: int, callback: Work) -> ManualTimer:
        timer = ManualTimer(self.pending, when)
        self.pending[timer] = callback
        heappush(self._heap, (when, rank, next(self._serial), timer))
        if len(self._heap) > 2 * len(self.pending) + 64:
            self._heap[:] = [entry for entry in self._heap if entry[-1] in self.pending]
            heapify(self._heap)
        return timer

    def _next_due(self) -> tuple[int, int] | None:
        """The time and the rank of the next timer. Call it under the lock."""
        while self._heap and self._heap[0][-1] not in self.pending:
            heappop(self._heap)
        return self._heap[0][:2] if self._heap else None

    def _fire(self, latest: tuple[int, int]) -> None:
        while (callback := self._take(latest)) is not None:
            callback()

    @locked
    def _take(self, latest: tuple[int, int]) -> Work | None:
        """Move to the next timer and return its callback, unless it comes after `latest`."""
        while (due := self._next_due()) is not None and due <= latest:
            if (callback := self.pending.pop(heappop(self._heap)[-1], None)) is not None:
                self._move_to(due[0])
                return callback
        return None

    @locked
    def _move_goal(self, ns: int) -> None:
        self._goal += ns

    @locked
    def _take_before_goal(self) -> Work | None:
        if (callback := self._take((self._goal, LAST))) is None:
            self._move_to(self._goal)
        return callback

    def _move_to(self, when: int) -> None:
        if when > self.now:
            self._moves.append((when, stamp_ns()))
            if len(self._moves) > 2 * _HISTORY:
                del self._moves[:_HISTORY]
            self.now = when
            self._goal = max(self._goal, when)


class Member:
    """One of a clock's threads."""

    def __init__(self, scheduler: Scheduler, rank: int) -> None:
        self.scheduler = scheduler
        self.rank = rank
        self.activity = Activity()
        self.ready = True  # certain to be about to run, whatever its activity shows

    def attach(self, thread: threading.Thread | None = None) -> None:
        """From now on go by the activity of `thread`, which has begun, or of the calling one."""
        self.activity.attach(thread)
        self.ready = False
        if thread is None:
            self.scheduler.local.member = self


class Local(threading.local):
    member: Member | None = None


class Pause:
    """One wait of a thread, which lasts until it is rung.

    One that `polls` waits for something that cannot ring it, so it is rung before a jump if a
    thread has run since it was made. With `io`, something outside the clock's threads may end it.
    """

    spare = False  # that of a pool's worker without a job, which is no part of a deadlock
    of_loop = False  # that of a thread whose event loop is idle

    def __init__(self, member: Member, *, polls: bool = False, io: bool = False) -> None:
        self.member = member
        self.scheduler = member.scheduler
        self.changes = self.scheduler.changes if polls else None
        self.io = io
        self.rung = False
        self._error: BaseException | None = None
        self._bell = Bell()

    def ring(self) -> None:
        """End the pause, from any thread."""
        self.rung = True
        self.scheduler.disturb(self)

    wake = ring  # as a token's watcher

    def fail(self, error: BaseException) -> None:
        self._error = error
        self.ring()

    def wait(self, ns: int | None = None) -> bool:
        """Block for at most `ns` of real time, and return whether the pause was rung."""
        try:
            self.scheduler.begin(self)
            if not self.rung:
                self._block(ns)
        finally:
            self.scheduler.resume(self)
        if self._error is not None:
            raise self._error
        return self.rung

    def wait_until(self, when: int | None) -> None:
        """Block until the pause is rung, or until the clock reaches `when`."""
        timer = None if when is None else self.scheduler.call_at(when, self.ring)
        try:
            while not self.wait():
                pass  # it was only disturbed
        finally:
            if timer is not None:
                timer.cancel()

    def unblock(self) -> None:
        self.member.ready = True
        self._bell.ring()

    def describe_tasks(self) -> str:
        """The stacks of the tasks that wait with the thread."""
        return ""

    def _block(self, ns: int | None) -> None:
        self._bell.wait(ns)


class Scheduler(Timetable):
    """Applies the rule, for as long as `wants_jumps()`.

    With `patched`, waits for time and for locks are all pauses. A thread of rule 3 is then likely
    to wait for a reply, so every jump needs the patience afresh. And a deadline's callbacks get a
    thread of their own, where they can sleep, or wait for a lock that a sleeper holds.
    """

    def __init__(self, patience: int, wants_jumps: Callable[[], bool], *, patched: bool) -> None:
        super().__init__()
        self.local = Local()
        self.changes = 0  # counts the times that a thread may have changed what another waits for
        self._patience = patience
        self._wants_jumps = wants_jumps
        self._patched = patched
        self._ranks = count(FIRST + 1)
        self._running: set[Member] = set()
        self._pauses: dict[Pause, None] = {}
        self._unsure: dict[Pause, None] = {}  # those that poll, or have `io`
        self._changed_at = monotonic_ns()
        self._reply_due = False
        self._watcher: Bell | None = None

    def call_at(self, when: int, callback: Work) -> ManualTimer:
        if not isinstance(getattr(callback, "__self__", None), Pause | Wait):
            return self._add_timer(when, FIRST, callback)
        member = self.local.member
        return self._add_timer(when, LAST if member is None else member.rank, callback)

    @locked
    def admit(self, rank: int | None = None) -> Member:
        """Count one more thread, which holds the clock until it is attached."""
        self._running.add(member := self._new_member(next(self._ranks) if rank is None else rank))
        return member

    @locked
    def dismiss(self, member: Member) -> None:
        self._running.discard(member)
        self.note_change()

    @locked
    def leave(self, member: Member) -> None:
        """Dismiss the calling thread, which may have been the last to run."""
        self.local.member = None
        self.dismiss(member)
        self._jump_apart()

    def note_change(self) -> None:
        self.changes += 1
        self._changed_at = monotonic_ns()

    def expect_reply(self) -> None:
        """A thread or process in real time has been given work, so the next jump is patient."""
        self._reply_due = True
        self._changed_at = monotonic_ns()

    def begin(self, pause: Pause) -> None:
        """Count the calling thread as waiting, and jump for as long as the clock may."""
        while (work := self._add(pause)) is not None:
            work()

    @locked
    def disturb(self, pause: Pause) -> None:
        """Have the pause's `wait` return, rung or not."""
        if self._remove(pause):  # rule 2
            pause.unblock()

    @locked
    def resume(self, pause: Pause) -> None:
        """Count the calling thread as running again."""
        self._remove(pause)
        pause.member.ready = False

    def _new_member(self, rank: int) -> Member:
        return Member(self, rank)

    @locked
    def _add(self, pause: Pause) -> Work | None:
        if pause.rung:
            return None
        self._pauses[pause] = None
        self._running.discard(pause.member)
        if pause.changes is None:
            self.note_change()
        if pause.changes is not None or pause.io:
            self._unsure[pause] = None
        if (work := self._jump()) is not None:
            self._remove(pause)
        return work

    def _remove(self, pause: Pause) -> bool:
        if pause not in self._pauses:
            return False
        del self._pauses[pause]
        self._unsure.pop(pause, None)
        self._running.add(pause.member)
        pause.member.activity.forget()
        return True

    def _jump(self) -> Work | None:
        """Jump while the clock may. Return the firing of timers that must not hold the lock."""
        while self._wants_jumps():
            if (due := self._next_due()) is None or not self._all_wait(due[0]):
                self._watch()
            elif behind := [p for p in self._unsure if p.changes not in (None, self.changes)]:
                for pause in behind:
                    pause.ring()
            else:
                self.note_change()
                self._reply_due &= due[0] <= self.now
                if not self._patched:
                    return partial(self._fire, (due[0], LAST))
                if due[1] == FIRST:
                    self._start(partial(self._fire, due))
                else:  # one thread's only, so that threads which are due together do not race
                    self._fire(due)
                    continue
            break
        return None

    def _jump_apart(self) -> None:
        if (work := self._jump()) is not None:
            self._start(work)

    def _all_wait(self, due: int) -> bool:
        if due <= self.now:  # no reply can be outrun, since no time will pass
            return not self._running or self._is_quiet(MILLISECOND)
        unsure = self._running or self._reply_due or self._expects_io()
        return not unsure or self._is_quiet(self._patience)

    def _expects_io(self) -> bool:
        return any(pause.io for pause in self._unsure)

    def _is_quiet(self, patience: int) -> bool:
        if self._patched:
            quiet = monotonic_ns() - self._changed_at
            # A server in this process may be waiting for a core. Its reply shows at the next look.
            if quiet <= patience or (quiet < _OUTSIDERS_GET and another_thread_is_runnable()):
                return False
        return are_still(self._unseen(), patience)

    def _unseen(self) -> list[Member]:
        """The threads that may be blocked, and may resume unannounced."""
        return [*self._running, *(pause.member for pause in self._unsure if pause.of_loop)]

    def _start(self, work: Work) -> None:
        def run() -> None:
            member.attach()
            try:
                work()
            except Exception:
                log.exception("error in a timer's callback")
            finally:
                self.leave(member)

        member = self.admit(FIRST)
        start_new_thread(run, ())

    def _watch(self) -> None:
        """Have a watcher, for as long as jumps are wanted. Call it under the lock."""
        if self._watcher is None:
            self._watcher = Bell()
            start_new_thread(self._keep_watch, (self._watcher,))

    def _keep_watch(self, bell: Bell) -> None:
        while self._watcher is bell:
            bell.wait(_LOOK_EVERY)
            self._look_around()

    @locked
    def _look_around(self) -> None:
        if not self._wants_jumps():
            self._watcher = None
        elif self.pending:
            for member in self._unseen():  # a jump reads only as far as the first that is not still
                are_still([member], self._patience)
            self._jump_apart()


def are_still(members: Iterable[Member], patience: int) -> bool:
    now = monotonic_ns()
    return all(not each.ready and each.activity.is_still(now, patience) for each in members)
