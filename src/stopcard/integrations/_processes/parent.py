"""In the parent of a process pool: starting its workers, and answering their questions."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, nullcontext, suppress
from contextvars import Context
from multiprocessing import Pipe
from multiprocessing.context import get_spawning_popen
from typing import Any, cast

from stopcard import CancellationToken, Cancelled

from ..._tokens.system import monotonic_ns
from . import worker
from .job import Job, Stopped
from .roster import Roster
from .worker import Answer, Pipes

_LONGEST = 1e9  # seconds: a later deadline would overflow on its way to nanoseconds

if sys.platform == "win32":
    from .job_object import JobObject

    _all_workers = JobObject(descendants=False, ends_with_us=True)


class Crew(Roster):
    """A roster that is also the pool's `mp_context`, and so has a hand in each worker's start."""

    def __init__(
        self, context: Any, draining: CancellationToken | None = None, *, holds_up_exit: bool = True
    ) -> None:
        super().__init__(draining, holds_up_exit=holds_up_exit)
        self.context = context
        self.workers: dict[_Worker, None] = {}
        self.forked: list[_Worker] = []  # and not yet served

    def __getattr__(self, name: str) -> Any:
        return getattr(self.context, name)

    def Process(self, target: Callable[..., object], args: tuple[object, ...]) -> _Worker:  # noqa: N802
        return _Worker(self, target, args)

    def serve_forked(self) -> None:
        """Start the threads that were put off, since a process with threads should not fork."""
        with suppress(IndexError):
            while True:
                self.forked.pop().begin_serving()

    def give_up(self) -> None:
        super().give_up()
        for job in self.unfinished():
            job.fail(Stopped())
        for each in self.workers.copy():
            each.kill()

    def join(self) -> None:
        for each in self.workers.copy():
            if each.thread.is_alive():
                each.thread.join()


class _Worker:
    """A `multiprocessing.Process`, as the standard pool sees it, and the thread that serves it."""

    def __init__(self, crew: Crew, target: Callable[..., object], args: tuple[object, ...]) -> None:
        theirs, ours = zip(
            worker.two_way_pipe(), Pipe(duplex=False), Pipe(duplex=False), strict=True
        )
        worker.keep_private(*ours)
        self._crew = crew
        # Ours close with this object, which the pool keeps until the process has ended.
        self._ours, self._theirs = Pipes(*ours), Pipes(*theirs)
        given = Pipes(*map(for_child, theirs))
        self._process = crew.context.Process(target=worker.main, args=(given, target, args))
        self.thread = threading.Thread(target=self._serve, name="stopcard-worker", daemon=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._process, name)

    def start(self) -> None:
        method = self._crew.context.get_start_method()
        # A fork server would pass the blocked signal on to the children of other pools too.
        with nullcontext() if method == "forkserver" else _sigint_blocked():
            Context().run(self._process.start)  # a forked worker is in none of the scopes here
            if sys.platform == "win32":
                with suppress(OSError):  # it has died, which the pool notices by itself
                    _all_workers.add(self._process.sentinel)
            for end in self._theirs:
                end.close()
            self._crew.workers[self] = None
            if method == "fork":
                self._crew.forked.append(self)
            else:
                self.begin_serving()

    def begin_serving(self) -> None:
        try:
            self.thread.start()
        except RuntimeError as error:
            # Unanswered, the worker would wait for ever. Its death makes the pool clean up.
            del self._crew.workers[self]
            for job in self._crew.unfinished():
                failure = BrokenProcessPool(
                    f"cannot start the thread for a worker process: {error}"
                )
                job.fail(failure)
            self._process.kill()

    def close_pipes(self) -> None:
        for end in self._ours:
            end.close()

    def terminate(self) -> None:
        self._process.kill()  # since it ignores SIGTERM

    def _serve(self) -> None:
        line = self._ours.line
        try:
            while (question := worker.receive(line)) is not None:
                line.send(self._answer(*question))
        except (EOFError, OSError):
            pass  # the worker was killed, which the pool notices by itself
        finally:
            del self._crew.workers[self]

    def _answer(self, number: int, starting: bool) -> Answer:
        job = self._crew.jobs.get(number)
        if job is None or (starting and not self._start(job)):
            return Answer(wanted=False)
        left, now = job.token.remaining, monotonic_ns()
        if job.token.requested:
            return Answer(stop=Cancelled(job.token), wanted=False)
        return Answer(None if left is None else now + round(min(left, _LONGEST) * 1e9))

    def _start(self, job: Job[Any]) -> bool:
        if not job.start():
            return False
        job.on_stop(self._nudge)
        return True

    def _nudge(self) -> None:
        with suppress(OSError):
            self._ours.nudges.send(None)


def for_child(end: Any) -> Any:
    """A pipe's end, as an argument for a new process."""
    return _HandedOver(end) if sys.platform == "win32" else end


class _HandedOver:
    """Goes straight into the child's hands on Windows.

    `multiprocessing` keeps a copy for it to fetch. If it died first, the pipe would never close.
    """

    def __init__(self, end: Any) -> None:
        self._end = end

    def __reduce__(self) -> tuple[object, ...]:
        end, starting = self._end, cast(Any, get_spawning_popen())
        return type(end), (starting.duplicate_for_child(end.fileno()), end.readable, end.writable)


@contextmanager
def _sigint_blocked() -> Iterator[None]:
    """A child inherits this, so Ctrl-C cannot kill it before it has a handler."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
