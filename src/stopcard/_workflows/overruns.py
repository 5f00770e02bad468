"""`on_overrun`: find the code that ignores its stop."""

import gc
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from traceback import StackSummary, walk_stack
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import Any, NamedTuple

from .._blocks.block import last_entered
from .._tokens.arguments import require_plain_callable
from .._tokens.clock import TimerHandle
from .._tokens.durations import Duration, to_ns
from .._tokens.lowlevel import overrun_ns
from .._tokens.registration import Registration
from .boundary import Boundary
from .listeners import add_to, call_each, tracers
from .where import places, summarize

_LINKS = {  # from what is suspended to its frame, and to what it awaits
    CoroutineType: attrgetter("cr_frame", "cr_await"),
    GeneratorType: attrgetter("gi_frame", "gi_yieldfrom"),
    AsyncGeneratorType: attrgetter("ag_frame", "ag_await"),
}
# These have no attribute for what they drive: only the garbage collector can tell.
_WRAPPERS = ("async_generator_asend", "async_generator_athrow", "coroutine_wrapper")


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

    workers: dict[object, _Worker] = {}  # of each open boundary, stage and commit

    def look(boundary: Boundary) -> None:
        running = [each for each in boundary._stages.copy() if each._outcome == "running"]
        stage, name = (running[-1], running[-1]._name) if running else (None, None)
        if worker := workers.get(stage) or workers.get(boundary):
            where = summarize(places(worker.stack()))
            if boundary._ended is None and registration in tracers:
                call_each([listener], Overrun(boundary._name, name, where))

    def trace(subject: object) -> Callable[[], object]:
        workers[subject] = _Worker()
        lookout = _Lookout(subject, delay, look) if isinstance(subject, Boundary) else None

        def end() -> None:
            del workers[subject]
            if lookout is not None:
                lookout.end()

        return end

    registration = add_to(tracers, trace)
    return registration


class _Lookout:
    """Calls `look(boundary)` once `delay` has passed since its request."""

    def __init__(self, boundary: Boundary, delay: int, look: Callable[[Boundary], None]) -> None:
        self._boundary, self._delay, self._look = boundary, delay, look
        self._timer: TimerHandle | None = None
        self._registration = boundary._token.register(self._set_timer)

    def end(self) -> None:
        if not self._registration.unregister() and self._timer is not None:
            self._timer.cancel()

    def _set_timer(self) -> None:
        token, clock = self._boundary._token, self._boundary._clock
        now = clock.now_ns()
        due = now - overrun_ns(token, now) + self._delay
        self._timer = clock.call_at(due, partial(self._look, self._boundary))


class _Worker:
    """The thread, task or greenlet that has just entered a block."""

    def __init__(self) -> None:
        interrupter = last_entered().interrupter
        self._task: Any = interrupter and interrupter.task
        greenlet = sys.modules.get("greenlet")
        self._greenlet = greenlet and greenlet.getcurrent()
        self._thread = threading.get_ident()

    def stack(self) -> list[tuple[FrameType, int]]:
        if self._task is not None:
            coroutine = getattr(self._task, "coro", None) or self._task.get_coro()
            if not getattr(coroutine, "cr_running", False):
                return list(_awaiting(coroutine))
        frame = getattr(self._greenlet, "gr_frame", None)  # None while it is running
        frame = frame or sys._current_frames().get(self._thread)
        return [] if frame is None else list(walk_stack(frame))[::-1]


def _awaiting(awaited: Any) -> Iterator[tuple[FrameType, int]]:
    while awaited is not None:
        if type(awaited).__name__ in _WRAPPERS:
            inside = gc.get_referents(awaited)
            awaited = next((each for each in inside if type(each) in _LINKS), None)
        if (links := _LINKS.get(type(awaited))) is None:
            return
        frame, awaited = links(awaited)
        if frame is not None:
            yield frame, frame.f_lineno
