"""The parent's side of worker processes. One thread at a time drives a `Worker`.

That thread waits in slices, and looks at the job's token between them. So nothing else writes to
a worker or kills it, and a kill cannot strike the job after the one that it was meant for.
"""

from __future__ import annotations

import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import Context
from functools import partial
from itertools import repeat, takewhile
from multiprocessing.context import BaseContext
from multiprocessing.process import AuthenticationString  # type: ignore[attr-defined]
from multiprocessing.reduction import ForkingPickler
from multiprocessing.util import Finalize
from typing import Any

from ..._blocks.block import blocking_is_patched
from ..._tokens.clock import SYSTEM
from ..._tokens.durations import MILLISECOND, SECOND
from ..._tokens.lowlevel import ns_left, request_of
from ..._tokens.system import Countdown, monotonic_ns
from ..._tokens.token import NEVER, CancellationToken, Cancelled, portable
from . import worker
from .jobs import Job, Jobs
from .stopping import ctrl_c_deferred
from .worker import News, Setup, pause

if sys.platform == "win32":
    from .windows import HandedOver, JobObject

_SLICE = 0.01  # and so the most by which a cancel is late


class ChildTraceback(Exception):
    """The cause of an error from another process: its traceback there, as text."""


def default_context() -> BaseContext:
    # A fork would copy gevent's greenlets, and the child would carry on with their work.
    monkey = sys.modules.get("gevent.monkey")
    return multiprocessing.get_context("spawn" if monkey and monkey.is_anything_patched() else None)


def name_of(call: object) -> str:
    while isinstance(call, partial):
        call = call.func
    return getattr(call, "__qualname__", type(call).__qualname__) + "()"


def pack(call: Callable[[], object]) -> bytes:
    try:
        return bytes(ForkingPickler.dumps(call))
    except Exception as error:
        raise pickle.PicklingError(
            f"{name_of(call)} or an argument cannot be pickled, as another process needs it to be "
            f"({error}). {worker.WHERE_TO_DEFINE}"
        ) from error


class Worker:
    """A process that does one job at a time, and after it has gone, the next such process.

    It is killed `grace` seconds after its job's stop, or when `jobs` are given up.
    """

    def __init__(self, jobs: Jobs, context: BaseContext, setup: Setup, grace: float) -> None:
        self._context, self._setup, self._jobs, self._grace = context, setup, jobs, grace
        self._process: Any = None  # a `Process` of any start method
        self._is_ready = False
        self.jobs_begun = 0  # by this process
        self._due: int | None = None  # the job's deadline, as the process knows it
        self._grace_left: Countdown | None = None  # once it knows of the job's stop

    def start(self) -> None:
        with _starting(self._context):
            self._line, line = multiprocessing.Pipe()
            news, self._news = multiprocessing.Pipe(duplex=False)
            worker.keep_private(self._line, self._news)
            with line, news:
                ends: Iterable[object] = line, news
                if sys.platform == "win32":
                    ends = map(HandedOver, ends)
                args = (*ends, self._setup, blocking_is_patched())
                process = self._context.Process(target=worker.main, args=args)  # type: ignore[attr-defined]
                Context().run(process.start)  # a forked worker is in none of the blocks here
        if sys.platform == "win32":
            self._tree = JobObject(descendants=self._setup.has_own_group, ends_with_us=True)
            with suppress(OSError):  # it has died
                self._tree.add(process.sentinel)
        self._process, self.jobs_begun = process, 0
        # If a daemon thread is still here at exit, `multiprocessing` would wait for the process.
        self._at_exit = Finalize(None, self._kill, exitpriority=0)

    def make_ready(self, is_wanted: Callable[[], bool]) -> bool:
        """Have a process that waits for a job. Return False if it is no longer wanted before then.

        Raises `BrokenProcessPool` if the initializer fails, or two processes die as they start.
        """
        if self._is_ready and self._process.exitcode is None:
            return True
        if self._is_ready:  # it died while idle, perhaps so long ago that its id is another's
            self._clear_away()
        for _ in range(2):
            if not is_wanted():
                return False
            if self._process is None:
                self.start()
            message = self._receive(takewhile(lambda _: is_wanted(), repeat(_SLICE)))
            if message is not None and (trace := pickle.loads(message)) is not None:
                raise BrokenProcessPool("a worker's initializer failed") from ChildTraceback(trace)
            if message is not None or not is_wanted():
                self._is_ready = message is not None
                return self._is_ready
            ending = self.kill()
        raise BrokenProcessPool(f"a worker process {ending} as it started")

    def do(self, job: Job[Any], call: bytes, name: str) -> None:
        """Give the started `job` its outcome. `call` is empty for the one in the setup."""
        self.jobs_begun += 1
        self._due, self._grace_left = _due(job.token), None
        with suppress(OSError):  # it has died
            message = self.jobs_begun, self._due, blocking_is_patched(), call
            self._line.send_bytes(pickle.dumps(message))
        # A test's clock jumps only to a deadline that somebody watches.
        with nullcontext() if job.token.clock is SYSTEM else job.token.register(lambda: None):
            reply = self._receive(self._pauses(job.token))
        if reply is not None:
            return _settle(job, name, *pickle.loads(reply))
        death = BrokenProcessPool(f"the process for {name} {self.kill()} before it had a result")
        return job.fail(Cancelled(job.token) if job.token.requested else death)

    def do_only(self, job: Job[Any], call: bytes, name: str) -> None:
        """Start a process for the queued `job`, and return once that process has gone."""
        try:
            with ctrl_c_deferred():
                self.start()
            if self.make_ready(lambda: not job.done()) and job.start():
                self.do(job, call, name)
                self.dismiss(job.token)
        except BaseException as error:
            self._jobs.stop(type(error).__name__)
            job.fail(error)
            if self.jobs_begun:
                self.dismiss(job.token)  # until the next Ctrl-C
            raise
        finally:
            self.kill()

    def dismiss(self, token: CancellationToken = NEVER) -> None:
        """Let the process exit, and wait. After a stop of its last job's `token`, kill the rest."""
        if (process := self._process) is None:
            return
        self._line.close()
        for seconds in self._pauses(token):
            process.join(pause(seconds))
            if process.exitcode is not None:
                break
        if process.exitcode is None or token.requested:
            self.kill()
        else:
            self._clear_away()

    def kill(self) -> str:
        """End the process and its group, and say how it ended."""
        if (process := self._process) is None:
            return "had gone"
        self._kill()
        while (code := process.exitcode) is None:
            process.join(pause(_SLICE))
        self._clear_away()
        if -code in list(signal.Signals):
            return f"was killed by {signal.Signals(-code).name}"
        return f"exited with status {code}"

    def _kill(self) -> None:
        self._process.kill()
        if sys.platform == "win32":
            self._tree.kill()
        elif self._setup.has_own_group:
            with suppress(ProcessLookupError, PermissionError):  # it has no group yet, or no more
                os.killpg(self._process.pid, signal.SIGKILL)

    def _clear_away(self) -> None:
        self._at_exit.cancel()
        self._process.join()  # after which `multiprocessing` lets go of its descriptors
        self._process, self._is_ready = None, False
        self._line.close()
        self._news.close()
        if sys.platform == "win32":
            self._tree.close()

    def _receive(self, pauses: Iterable[float]) -> bytes | None:
        """The next message, or None if the process has gone or the pauses are over."""
        with suppress(EOFError, OSError):
            for seconds in pauses:
                if worker.is_readable(self._line, seconds):
                    return self._line.recv_bytes()
                if self._process.exitcode is not None and not self._line.poll():
                    break  # somebody else's fork holds the line open
        return None

    def _pauses(self, token: CancellationToken) -> Iterator[float]:
        """Timeouts for waits, between which the process hears of `token`. It is killed after."""
        while (left := ns_left(token)) != 0 and not self._jobs.given_up:
            if self._due is not None and monotonic_ns() >= self._due:
                self._due = _due(token)
                self._tell(News(self.jobs_begun, self._due))
            yield _SLICE if left is None else min(max(left, MILLISECOND), _SLICE * SECOND) / SECOND
        if (request := request_of(token)) is None:
            return
        if self._grace_left is None:
            reason = pickle.dumps(portable(request.reason))
            self._tell(News(self.jobs_begun, None, reason, request.timed_out, request.is_expiry))
            self._grace_left = Countdown(self._grace)
        yield from takewhile(lambda _: not self._jobs.given_up, self._grace_left.slices(_SLICE))

    def _tell(self, news: News) -> None:
        with suppress(OSError):  # it has died
            self._news.send(news)


def _due(token: CancellationToken) -> int | None:
    left = ns_left(token)
    return None if left is None else monotonic_ns() + left


def _settle(
    job: Job[Any],
    name: str,
    pickled: bytes | None,
    trace: str | None,
    stop: type[Cancelled] | None,
    interrupted: bool,
) -> None:
    """Give `job` the outcome in a worker's reply."""
    if interrupted:
        job.note_interruption()
    error: Any
    try:
        what = f"the {'result' if trace is None else 'error'} of {name}"
        error = outcome = worker.load(pickled, what) if pickled else (stop or Cancelled)(job.token)
    except worker.NotLoaded as failure:
        error = failure
    else:
        if trace is None:
            return job.set_result(outcome)
    if trace is not None:
        error.__cause__ = ChildTraceback(f"\n{trace.rstrip()}")
        if pickled and stop:  # the error wraps a stop, and pickle has dropped its chain
            error.__cause__.__cause__ = stop(job.token)
    return job.fail(error)


_start_locks: dict[int, threading.Lock] = {}  # by process, since it is held at each fork


@contextmanager
def _starting(context: BaseContext) -> Iterator[None]:
    """One start at a time, or a sibling would be forked with another's ends of the pipes."""
    with _start_locks.setdefault(os.getpid(), threading.Lock()), ExitStack() as restore:
        # A daemonic process, as Celery's are, may have no children, lest they be orphaned. These
        # end with their parent. And Celery's key is of a class that `multiprocessing` cannot send.
        config = vars(multiprocessing.current_process())["_config"]
        key = config["authkey"]
        restore.callback(config.update, daemon=config.get("daemon", False), authkey=key)
        config.update(daemon=False, authkey=AuthenticationString(key))
        # The child inherits this, so Ctrl-C cannot kill it before it has a handler. A fork server
        # would pass it on to the children of other pools too.
        if sys.platform != "win32" and context.get_start_method() != "forkserver":
            before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
            restore.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        yield


class ProcessJobs(Jobs):
    """A process pool's jobs, their queue, and a thread for each worker."""

    def __init__(
        self,
        context: BaseContext,
        setup: Setup,
        *,
        grace: float,
        size: int,
        jobs_per_process: int | None,
        draining: CancellationToken | None,
    ) -> None:
        super().__init__(draining)
        self._worker_args = context, setup, grace
        self._forks = context.get_start_method() == "fork"
        self.size, self._jobs_per_process = size, jobs_per_process
        self._queue: queue.SimpleQueue[tuple[Job[Any], Callable[[], object]] | None]
        self._queue = queue.SimpleQueue()
        self._lock = threading.RLock()  # so that no job is queued behind the None that ends it
        self._closed = False
        self._threads: list[threading.Thread] = []
        self._broken: BrokenProcessPool | None = None

    def enqueue(self, call: Callable[[], object], job: Job[Any]) -> None:
        with self._lock:
            if self._closed or self.exiting:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._require_whole()
            if len(self._threads) < self.size:
                busy = sum(not each.done() for each in self.unfinished())
                self._add_workers((self.size if self._forks else busy) - len(self._threads))
            job.queue()
            self._queue.put((job, call))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._queue.put(None)

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _add_workers(self, count: int) -> None:
        # The threads start last, since a process with threads should not fork.
        with ctrl_c_deferred(), ExitStack() as later:
            for _ in range(min(count, self.size - len(self._threads))):
                each = Worker(self, *self._worker_args)
                each.start()
                later.callback(self._start_thread, each)

    def _start_thread(self, served: Worker) -> None:
        thread = threading.Thread(None, self._serve, "stopcard-worker", (served,), daemon=False)
        try:
            Context().run(thread.start)
        except RuntimeError as error:
            served.kill()
            raise BrokenProcessPool(f"cannot start the thread for a worker: {error}") from error
        self._threads.append(thread)

    def _serve(self, served: Worker) -> None:
        while True:
            # A start is slow, and should use up no job's time. A fork is quick, and best put off.
            if not self._forks and (self._jobs or not self._closed):
                with suppress(Exception):  # it is tried again for the next job
                    self._make_ready(served)
            if (item := self._queue.get()) is None:
                break
            self._do(served, *item)
            del item
            if served.jobs_begun == self._jobs_per_process:
                served.dismiss()
        self._queue.put(None)  # for the next thread
        served.dismiss()

    def _do(self, served: Worker, job: Job[Any], call: Callable[[], object]) -> None:
        try:
            if not job.done() and self._make_ready(served) and job.start():
                served.do(job, pack(call), name_of(call))
            elif self.given_up:
                job.cancel()
        except BaseException as error:
            job.fail(error)

    def _make_ready(self, served: Worker) -> bool:
        self._require_whole()
        try:
            return served.make_ready(lambda: not self.given_up)
        except BrokenProcessPool as error:
            self._broken = error
            raise

    def _require_whole(self) -> None:
        if self._broken is not None:
            raise BrokenProcessPool(*self._broken.args) from self._broken.__cause__
