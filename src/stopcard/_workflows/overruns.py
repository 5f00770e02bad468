"""`on_overrun`: find the code that ignores its stop."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import partial
from traceback import StackSummary, walk_stack
from types import FrameType
from typing import Any, NamedTuple

from .._blocks.block import last_entered
from .._tasks.awaits import awaiting
from .._tokens.arguments import require_plain_callable
from .._tokens.clock import TimerHandle
from .._tokens.durations import Duration, to_ns
from .._tokens.lowlevel import overrun_ns
from .._tokens.registration import Registration
from .._tokens.watch import watch_soon
from .boundary import Boundary
from .listeners import add_to, call_each, tracers
from .where import places, summarize


class Overrun(NamedTuple):
    """A boundary that runs on after its stop: its name, its open stage, and its stack now."""

    name: str | None
    stage: str | None
    where: StackSummary


def on_overrun(listener: Callable[[Overrun], object], *, after: Duration = 1) -> Registration:
    """Call `listener` for each budget or command that is still running `after` its stop.

        on_overrun(lambda late: log.warning("%s is stuck at %s", late.name, late.where[-1]))

    It is called once for each, from another thread, with `.name`, `.stage` and `.where`. It covers
    those that begin from now until it is unregistered. Raises `TypeError` for an async function,
    and `ValueError` if `after` is negative or infinite.
    """
    require_plain_callable(listener, "listener")
    if (delay := to_ns(after, "after")) is None or delay < 0:
        raise ValueError(f"after must be finite and not negative, not {after!r}")
    return _OverrunListener(listener, delay).registration


class _OverrunListener:
    """One listener, and each boundary, stage and commit that is open."""

    def __init__(self, listener: Callable[[Overrun], object], delay: int) -> None:
        self._listener, self.delay = listener, delay
        self.blocks: dict[object, _TracedBlock] = {}
        self.registration = add_to(tracers, self._trace)

    def _trace(self, subject: object) -> Callable[[], object]:
        self.blocks[subject] = block = _TracedBlock(self, subject)
        if isinstance(subject, Boundary):
            watch_soon(subject._token, block)
        return block.end

    def look(self, boundary: Boundary) -> None:
        running = [each for each in boundary._stages.copy() if each._outcome == "running"]
        stage, name = (running[-1], running[-1]._name) if running else (None, None)
        if block := self.blocks.get(stage) or self.blocks.get(boundary):
            where = summarize(places(block.stack()))
            if boundary._ended is None and self.registration in tracers:
                call_each([self._listener], Overrun(boundary._name, name, where))


class _TracedBlock:
    """Knows who has entered `subject`: a thread, task or greenlet. It times an overrun too."""

    def __init__(self, listening: _OverrunListener, subject: Any) -> None:
        self._listening, self._subject = listening, subject
        self._interrupter = last_entered().interrupter
        self._greenlet = (greenlet := sys.modules.get("greenlet")) and greenlet.getcurrent()
        self._thread = threading.get_ident()
        self._registration: Registration | None = None
        self._timer: TimerHandle | None = None

    def begin_watching(self) -> None:
        self._registration = self._subject._token.register(self._set_timer)
        if self._subject not in self._listening.blocks:  # it has ended meanwhile
            self.end()

    def end(self) -> None:
        self._listening.blocks.pop(self._subject, None)
        if self._registration and not self._registration.unregister() and self._timer:
            self._timer.cancel()

    def _set_timer(self) -> None:
        boundary = self._subject
        now = boundary._clock.now_ns()
        due = now - overrun_ns(boundary._token, now) + self._listening.delay
        self._timer = boundary._clock.call_at(due, partial(self._listening.look, boundary))

    def stack(self) -> list[tuple[FrameType, int]]:
        if self._interrupter is not None and (task := self._interrupter.task) is not None:
            coroutine = getattr(task, "coro", None) or task.get_coro()
            if not getattr(coroutine, "cr_running", False):
                return [(frame, frame.f_lineno) for _, frame in awaiting(coroutine)]
        frame = getattr(self._greenlet, "gr_frame", None)  # None while it is running
        frame = frame or sys._current_frames().get(self._thread)
        return [] if frame is None else list(walk_stack(frame))[::-1]
