"""`run_in_process`: a worker of its own for one call, which can therefore be killed."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, suppress
from datetime import timedelta
from multiprocessing.util import Finalize
from typing import Any, TypeVar

from stopcard import shield

from ..._tokens.arguments import require_callable
from ..._tokens.clock import SYSTEM, TimerHandle
from ..._tokens.durations import optional_ns
from ..._tokens.system import monotonic_ns
from . import messages, worker
from .ctrl_c import ctrl_c_deferred
from .job import Job, Stopped
from .parent import Crew, for_child

if sys.platform == "win32":
    from .job_object import JobObject

T = TypeVar("T")

# A pipe tells at once that the child has gone, unless a process that it started holds it too.
_LOOK_EVERY = 0.1


def run_in_process(fn: Callable[..., T], /, *args: Any, grace: float | timedelta | None = 1) -> T:
    """Call `fn(*args)` in a new process, for work that never checks, and return its result.

        with time_limit(1):
            words = run_in_process(re.findall, pattern, text, grace=0)

    The child sees the current token. `grace` real seconds after a stop or Ctrl-C, it is killed,
    with the processes that it has started. Raises `Cancelled` then, whatever `fn` raises,
    `BrokenProcessPool` if the child dies, and `pickle.PickleError` for what cannot cross over.
    """
    require_callable(fn, "fn")
    child = _Child(fn, args, optional_ns(grace, "grace"))
    with ExitStack() as cleanup:
        with ctrl_c_deferred():
            cleanup.callback(child.clear_away)
            job = child.start()
            cleanup.enter_context(shield(None))  # a stop reaches the child, and comes back from it
            cleanup.enter_context(job.token.register(child.kill_after_grace))
            cleanup.push(child.stop_after_error)
        child.wait(job)
    return job.result()  # type: ignore[no-any-return]


class _Child:
    def __init__(self, fn: Callable[..., object], args: tuple[Any, ...], grace: int | None) -> None:
        self._name = messages.name_of(fn)
        self._grace = grace
        self._parent = os.getpid()
        # A fork would copy gevent's greenlets, and the child would carry on with their work.
        context = multiprocessing.get_context("spawn" if "gevent.monkey" in sys.modules else None)
        self._forks = context.get_start_method() == "fork"
        self._call = (fn, args) if self._forks else messages.pack_call(fn, args)
        self._crew = Crew(context, holds_up_exit=not threading.current_thread().daemon)
        self._outcome: Future[Any] = Future()
        self._process: Any = None
        self._timer: TimerHandle | None = None
        self._ended_well = False
        if sys.platform == "win32":
            self._tree = JobObject(ends_with_us=True)

    def start(self) -> Job[Any]:
        try:
            job = self._crew.submit(self._start_process)
        finally:
            self._crew.serve_forked()
        job.add_done_callback(lambda _: self._kill())  # stopped or broken before it began
        return job

    def wait(self, job: Job[Any]) -> None:
        """Until the child has gone. The job then has its outcome."""
        reply = self._exchange()
        self._wait_for_exit()
        self._ended_well = reply is not None and not job.token.requested
        if not self._outcome.set_running_or_notify_cancel():
            return
        try:
            if reply is None:
                raise Stopped if job.token.requested else self._explain_death()
            result = messages.unpack_reply(reply, self._name)
        except BaseException as error:
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(result)

    def stop_after_error(self, kind: type[BaseException] | None, *_: object) -> None:
        """An `__exit__`. On Ctrl-C, stop the child and wait for it, until the next Ctrl-C."""
        if kind is not None:
            self._crew.stop(kind.__name__)
            self._pipe.close()  # nobody will read the reply
            self._wait_for_exit()

    def kill_after_grace(self) -> None:
        if self._grace is not None:
            self._timer = SYSTEM.call_at(monotonic_ns() + self._grace, self._kill)

    def clear_away(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if (process := self._process) is not None:
            self._kill()
            self._process = None
            self._at_exit.cancel()
            self._pipe.close()
            with shield(None):
                process.join()
                self._crew.give_up()
                self._crew.join()
            process.close_pipes()
        if sys.platform == "win32":
            self._tree.close()

    def _start_process(self, number: int, _: Job[Any]) -> Future[Any]:
        # A sibling that was forked in between would hold these pipes open for as long as it ran.
        with worker.start_lock():
            self._pipe, theirs = worker.two_way_pipe()
            worker.keep_private(self._pipe)
            with theirs:
                call = self._call if self._forks else None
                process = self._crew.Process(worker.run_alone, (number, for_child(theirs), call))
                process.start()
        if sys.platform == "win32":  # it starts nothing before `_exchange` has sent the call
            with suppress(OSError):  # it has died
                self._tree.add(process.sentinel)
        # If a daemon thread is still here at exit, `multiprocessing` would wait for the child.
        self._process, self._at_exit = process, Finalize(None, self._kill, exitpriority=0)
        return self._outcome

    def _exchange(self) -> bytes | None:
        """The child's reply, or None if it has ended without one."""
        with suppress(EOFError, OSError):
            if isinstance(self._call, bytes):  # not with the process, whose start no stop can end
                self._pipe.send_bytes(self._call)
            while self._process.exitcode is None and not self._pipe.poll(worker.pause(_LOOK_EVERY)):
                pass
            if self._pipe.poll():
                return self._pipe.recv_bytes()
        return None

    def _wait_for_exit(self) -> None:
        while self._process.exitcode is None:
            self._process.join(worker.pause(_LOOK_EVERY))

    def _kill(self) -> None:
        # A process that is forked meanwhile inherits the callbacks and timers that lead here.
        process = self._process
        if process is not None and not self._ended_well and os.getpid() == self._parent:
            process.kill()
            if sys.platform == "win32":
                self._tree.kill()
            else:
                with suppress(ProcessLookupError, PermissionError):  # it has no group, or no more
                    os.killpg(process.pid, signal.SIGKILL)

    def _explain_death(self) -> BrokenProcessPool:
        code = self._process.exitcode
        ending = f"exited with status {code}"
        if -code in list(signal.Signals):
            ending = f"was killed by {signal.Signals(-code).name}"
        return BrokenProcessPool(f"the process for {self._name} {ending} before it had a result")
