"""Inside a worker process: a token for each job that mirrors the submitter's.

The parent alone decides whether a job is stopped, since a deadline can be lifted after the job has
begun (its stage ends, say). The worker asks before it starts a job, when the parent nudges it, and
when the deadline that it knows of comes.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from stopcard import CancellationSource, Cancelled, Clock, SystemClock, check, scope

from ..._tokens.errors import without_stops
from ..._tokens.system import TICK, monotonic_ns
from . import messages
from .ctrl_c import STOP_SIGNALS
from .job import Stopped

T = TypeVar("T")


class Pipes(NamedTuple):
    """One side's ends of the pipes between a worker and its parent."""

    line: Connection[Any, Any]  # the worker asks about a job, and sends None as it exits
    nudges: Connection[Any, Any]
    lifeline: Connection[Any, Any]  # never written: it closes when the parent ends


def two_way_pipe() -> tuple[Connection[Any, Any], Connection[Any, Any]]:
    ends: Any = Pipe()
    if sys.platform != "win32":
        for end in ends:
            os.set_blocking(end.fileno(), True)  # gevent's socket pairs never are
    return ends  # type: ignore[no-any-return]


def receive(end: Connection[Any, Any]) -> Any:
    while not end.poll(pause(None)):  # which lets other greenlets run, as a read does not
        pass
    return end.recv()


def pause(timeout: float | None) -> float | None:
    """The timeout for one of a series of waits for a pipe or a process.

    On Windows such a wait would block all of gevent's greenlets, so this lets them run instead.
    """
    if sys.platform == "win32" and "gevent.monkey" in sys.modules:
        sys.modules["gevent"].sleep(0.002)
        return 0
    return timeout


class Answer(NamedTuple):
    due: int | None = None  # in `monotonic_ns`, which all processes share
    stop: Cancelled | None = None
    wanted: bool = True


_private: WeakKeyDictionary[Connection[Any, Any], os.stat_result] = WeakKeyDictionary()


def keep_private(*ends: Connection[Any, Any]) -> None:
    """Close these in a forked child, or the other side would not notice when this one has gone."""
    if sys.platform != "win32":
        _private.update({end: os.fstat(end.fileno()) for end in ends})


_start_locks: dict[int, threading.Lock] = {}  # by process, since it is held at each fork


def start_lock() -> threading.Lock:
    return _start_locks.setdefault(os.getpid(), threading.Lock())


def _ignore(*_: object) -> None:
    pass


def _after_fork() -> None:
    for end, file in list(_private.items()):
        # If another thread was half-way through closing it, its number may be another file's.
        with suppress(OSError):
            if os.path.samestat(file, os.fstat(end.fileno())):
                end.close()
    if signal.getsignal(signal.SIGTERM) is _ignore:  # so that a job can terminate its own children
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

_pipes: Pipes
_line_lock = threading.RLock()
_running: _Mirror | None = None


def main(pipes: Pipes, target: Callable[..., object], args: tuple[object, ...]) -> None:
    """Set the process up, and run the standard worker loop `target`."""
    global _pipes, _line_lock, _running
    _pipes, _line_lock, _running = pipes, threading.RLock(), None  # a worker may fork workers
    keep_private(*pipes)
    # A terminal or a supervisor signals the whole group, and the parent decides what that means.
    for number in STOP_SIGNALS:
        signal.signal(number, _ignore)  # not SIG_IGN, which a job's programs would inherit
    signal.set_wakeup_fd(-1)  # after a fork, that of the parent's event loop
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    _die_with_parent(os.getpid())
    threading.Thread(target=_listen, name="stopcard-listener", daemon=True).start()
    try:
        target(*args)
    finally:
        with _line_lock, suppress(OSError):
            pipes.line.send(None)


def run(number: int, fn: Callable[..., T], args: Any, kwargs: dict[str, Any]) -> T:
    """Run one job under the mirror of its token."""
    global _running
    with _line_lock:  # so that a nudge which follows the answer finds the mirror
        answer = _ask(number, starting=True)
        if not answer.wanted:
            raise Stopped
        _running = mirror = _Mirror(number, answer.due)
    token = mirror.source.token
    try:
        with scope(token):
            return fn(*args, **kwargs)
    except (Cancelled, BaseExceptionGroup) as error:
        if without_stops(error, token) is None:
            raise Stopped from error
        raise
    finally:
        _running = None
        mirror.close()


def run_alone(number: int, pipe: Connection[Any, Any], call: Any) -> None:
    """Be the process of one job, and reply on `pipe`. A `call` of None is to be read from it."""
    keep_private(pipe)
    if sys.platform != "win32":
        os.setpgid(0, 0)  # so that what the job starts can be killed with it
    _die_with_parent(-os.getpid())

    def work() -> object:
        fn, args = call or messages.unpack_call(pipe.recv_bytes())
        return run(number, fn, args, {})

    reply = messages.pack_reply(work)
    with suppress(OSError):  # the parent has lost interest
        pipe.send_bytes(reply)


def checked(fn: Callable[..., T], /, *args: Any) -> T:
    """One item of a `map`, whose chunks are otherwise checked only as a whole."""
    check()
    return fn(*args)


def _die_with_parent(pid: int) -> None:
    """A negative `pid` is a process group."""
    if sys.platform == "linux":
        import fcntl

        # The kernel ends even a job that holds the GIL, and so keeps `_listen` from running.
        fcntl.fcntl(_pipes.lifeline, fcntl.F_SETOWN, pid)
        fcntl.fcntl(_pipes.lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(_pipes.lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _ask(number: int, starting: bool = False) -> Answer:
    with _line_lock:
        try:
            _pipes.line.send((number, starting))
            answer: Answer = _pipes.line.recv()
        except Exception:  # no parent, or a reason of a class that this process lacks
            return Answer(wanted=False)
        return answer


def _listen() -> None:
    with suppress(EOFError, OSError):
        while True:
            receive(_pipes.nudges)
            with _line_lock:
                mirror = _running
            if mirror is not None:
                mirror.stop_if_told()
    os._exit(1)


class _Mirror(Clock):
    """A job's source, and a clock that passes its deadline only once the parent's has passed."""

    _tick = TICK

    def __init__(self, number: int, due: int | None) -> None:
        self._number = number
        self._due: int | None = None  # None once the clock is free to run
        self._held_at: int | None = None
        self.source = CancellationSource(clock=SystemClock() if due is None else self)
        if due is not None:
            self._move_deadline(min(monotonic_ns(), due - 1), due)

    def now_ns(self) -> int:
        now, due = monotonic_ns(), self._due
        if self._held_at is None and (due is None or now < due):
            return now
        with _line_lock:
            if self._held_at is not None:  # by this very thread, since it has the lock
                return self._held_at
            while (due := self._due) is not None and (now := monotonic_ns()) >= due:
                self._held_at = due - 1
                answer = _ask(self._number)
                if answer.wanted:
                    self._move_deadline(due - 1, answer.due)
                else:
                    self._due = self._held_at = None
            return now

    def call_at(self, when_ns: int, callback: Callable[[], object]) -> Any:
        return SystemClock().call_at(when_ns, callback)

    def stop_if_told(self) -> None:
        answer = _ask(self._number)
        if answer.wanted:
            return
        if answer.stop is None:
            self.source.cancel()
        elif answer.stop.token.timed_out:
            self.source.cancel_after(0)
        else:
            self.source.cancel(answer.stop.reason)

    def close(self) -> None:
        self.source.close()
        with _line_lock:
            self._due = None

    def _move_deadline(self, now: int, due: int | None) -> None:
        self._held_at = now
        self.source.cancel_after(None if due is None else (due - now) / 1e9)
        self._due, self._held_at = due, None
