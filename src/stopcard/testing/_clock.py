"""A clock that moves only when it is told to, and how stopcard's waits reach its scheduler."""

import threading
from _thread import get_ident
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from typing import Self
from weakref import WeakSet

from .._tasks.loop import Loop
from .._tasks.running import require_loop
from .._tokens.arguments import require_bool
from .._tokens.clock import Clock, ClockHooks, TimerHandle, as_default, set_hooks
from .._tokens.durations import MILLISECOND, SECOND, show, to_ns
from .._tokens.lowlevel import lineage, own_deadline
from .._tokens.system import Bell, monotonic_ns
from .._tokens.token import CancellationToken
from .._tokens.wait import Wait
from .._tokens.watch import unwatch, watch
from ._scheduler import Member, Pause, Scheduler, Work

_GIVE_UP_AFTER = 5 * SECOND  # of real time, as is the next
_PATIENCE = 50 * MILLISECOND

# Neither framework says when its loop is idle. Tasks get this many turns to reach their own sleeps.
_QUIET_TURNS = 32


class InstallableClock(Clock):
    @contextmanager
    def install(self) -> Iterator[Self]:
        """Be the default clock, in every thread, for the tokens that are made inside the block."""
        with as_default(self):
            yield self


class ManualClock(InstallableClock):
    """A clock for tests. It starts at zero and moves on `advance`.

    With `auto_advance`, a stopcard sleep jumps the clock instead of waiting for it, once no other
    thread or task can run. So sleeps that are side by side overlap.
    """

    def __init__(self, auto_advance: bool = False) -> None:
        self._use(_AutoAdvance())
        self.auto_advance = auto_advance

    def now_ns(self) -> int:
        return self._scheduler.now

    def call_at(self, when_ns: int, callback: Work) -> TimerHandle:
        return self._scheduler.call_at(when_ns, callback)

    @property
    def auto_advance(self) -> bool:
        """Whether stopcard's sleeps jump the clock. It can be set."""
        return self._waits.auto_advance

    @auto_advance.setter
    def auto_advance(self, enabled: bool) -> None:
        self._waits.auto_advance = require_bool(enabled, "auto_advance")

    @property
    def elapsed(self) -> float:
        """Seconds since the start."""
        return self._scheduler.now / SECOND

    @property
    def pending(self) -> int:
        """The count of timers that have neither fired nor been cancelled."""
        return len(self._scheduler.pending)

    def advance(self, delay: float | timedelta) -> None:
        """Move on by `delay`, firing timers in due order on this thread, each at its own time.

        Raises `ValueError` if `delay` is negative or infinite.
        """
        ns = to_ns(delay, "delay")
        if ns is None or ns < 0:
            raise ValueError(f"delay must be finite and not negative, not {delay!r}")
        self._advance(ns)

    def wait_for_sleepers(self, count: int = 1) -> None:
        """Block until `count` threads or tasks are blocked in waits on this clock.

        Raises `TimeoutError` after 5 real seconds.
        """
        for _ in self._tries(count):
            Bell().wait(MILLISECOND // 5)

    async def wait_for_sleepers_async(self, count: int = 1) -> None:
        """Like `wait_for_sleepers`, in an asyncio or trio task."""
        for attempt in self._tries(count):
            await require_loop().pause(0)  # a longer pause could be on a virtual clock
            if attempt >= 100:
                Bell().wait(MILLISECOND // 5)

    def __repr__(self) -> str:
        return f"<ManualClock at {show(self.elapsed)}, {self.pending} pending>"

    def _advance(self, ns: int) -> None:
        self._scheduler.advance(ns)

    def _use(self, waits: "Waits") -> None:
        self._waits, self._scheduler = waits, waits.scheduler
        set_hooks(self, waits)

    def _tries(self, wanted: int) -> Iterator[int]:
        if isinstance(wanted, bool) or not isinstance(wanted, int):
            raise TypeError(f"count must be a whole number, not {wanted!r}")
        give_up = monotonic_ns() + _GIVE_UP_AFTER
        for attempt in count():
            if (blocked := len(self._waits.sleepers())) >= wanted:
                return
            if monotonic_ns() > give_up:
                raise TimeoutError(
                    f"after 5 real seconds, {blocked} of {wanted} waits were blocked on "
                    "this clock. Does the code under test use this clock, and stopcard's waits?"
                )
            yield attempt


class Waits(ClockHooks):
    """stopcard's own waits on one clock. Those of its members are pauses."""

    auto_advance = False

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._blocked: dict[Wait, object] = {}  # each wait's task, or the ident of its thread

    def member(self) -> Member | None:
        """The calling thread, if it counts."""
        raise NotImplementedError

    def sleepers(self) -> set[object]:
        # Of the nested waits in one task, the innermost is the one that blocks.
        innermost = {owner: wait for wait, owner in self._blocked.copy().items()}
        return {owner for owner, wait in innermost.items() if wait.patience() != 0}

    def system_time(self, when_ns: int) -> int:
        return self.scheduler.system_time(when_ns)

    def bell(self) -> Pause | Bell:
        return Bell() if (member := self.member()) is None else Pause(member)

    def blocked(self, wait: Wait) -> None:
        self._blocked[wait] = get_ident() if wait.task is None else wait.task

    def resumed(self, wait: Wait) -> None:
        self._blocked.pop(wait, None)

    def polls(self, token: CancellationToken, every: float, *, io: bool) -> Iterator[None]:
        wait = Wait(token, token.clock)
        self.scheduler.note_change()
        while (member := self.member()) is not None:
            pause = Pause(member, polls=True, io=io)
            yield
            try:
                watch(token, pause)
                self.blocked(wait)
                if wait.patience() != 0:
                    pause.wait(round(every * SECOND))
            finally:
                self.resumed(wait)
                unwatch(token, pause)


class _AutoAdvance(Waits):
    """Finds a `ManualClock`'s threads, and its idle event loops, with nothing patched.

    Its threads are the one that made it, those started since, and any that waits on it.
    """

    def __init__(self) -> None:
        super().__init__(Scheduler(_PATIENCE, self._needs_time, patched=False))
        self._sleeps: set[Wait] = set()  # the waits for nothing but time and requests
        self._loops: dict[Loop, _SleepingTasks] = {}
        self._members: dict[threading.Thread, Member] = {}
        self._older = WeakSet(each for each in threading.enumerate() if each.ident != get_ident())

    def member(self) -> Member:
        if (member := self.scheduler.local.member) is None:
            # `current_thread` would list a raw thread for ever.
            listed = [each for each in threading.enumerate() if each.ident == get_ident()]
            member = self._member_for(listed[0]) if listed else self.scheduler.admit()
            member.attach()
        return member

    def blocked(self, wait: Wait) -> None:
        super().blocked(wait)
        if wait.done is None:
            self._sleeps.add(wait)
            if wait.loop is not None and self.auto_advance and wait.loop not in self._loops:
                self._loops[wait.loop] = _SleepingTasks(self.member(), wait.loop)
        if (tasks := self._loops.get(wait.loop)) is not None:
            tasks.note(wait, asleep=wait.done is None)

    def resumed(self, wait: Wait) -> None:
        super().resumed(wait)
        self._sleeps.discard(wait)
        if (tasks := self._loops.get(wait.loop)) is not None:
            tasks.note(wait, asleep=False)
            if not tasks.sleeps:
                del self._loops[wait.loop]

    def _needs_time(self) -> bool:
        """Whether a sleep is blocked that the clock alone can end. If so, update the members."""
        if not (self.auto_advance and any(map(_ends_by_itself, self._sleeps.copy()))):
            return False
        threads = threading.enumerate()
        for thread in self._members.keys() - threads:
            self.scheduler.dismiss(self._members.pop(thread))
        for thread in threads:
            if thread not in self._older:
                member = self._member_for(thread)
                if not member.activity.ident and thread.native_id is not None:
                    member.attach(thread)
        return True

    def _member_for(self, thread: threading.Thread) -> Member:
        if thread not in self._members:
            new = self.scheduler.admit()
            if self._members.setdefault(thread, new) is not new:  # another thread was quicker
                self.scheduler.dismiss(new)
        return self._members[thread]


def _ends_by_itself(wait: Wait) -> bool:
    clocks = (each.clock for each in lineage(wait.token) if own_deadline(each) is not None)
    return wait.patience() != 0 and (wait.until is not None or any(c is wait.clock for c in clocks))


class _SleepingTasks(Pause):
    """The pause of an event loop's thread, from when its tasks are quiet. It does not block."""

    def __init__(self, member: Member, loop: Loop) -> None:
        super().__init__(member, polls=True)
        self.sleeps: set[Wait] = set()
        self._loop = loop
        self._turns = 0  # to go

    def note(self, wait: Wait, *, asleep: bool) -> None:
        """A task's wait has begun or ended."""
        (self.sleeps.add if asleep else self.sleeps.discard)(wait)
        self.scheduler.note_change()
        self.scheduler.resume(self)
        self._count_turns()

    def unblock(self) -> None:
        self._loop.call_soon(self._count_turns)

    def _count_turns(self) -> None:
        counting, self._turns = self._turns, _QUIET_TURNS
        if not counting:
            self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        self._turns = self._turns - 1 if self.sleeps else 0
        if self._turns:
            self._loop.call_soon(self._turn)
        elif self.sleeps:
            self.rung, self.changes = False, self.scheduler.changes
            self.scheduler.begin(self)
