"""Inside a worker process: each job runs under a token that mirrors its submitter's.

The parent sends a call on the `line`, and gets one reply. Meanwhile it may send `News` on a second
pipe. It alone decides whether a job is stopped, since a deadline can be lifted after the job has
begun: its stage ends, say.
"""

from __future__ import annotations

import _thread
import logging
import os
import pickle
import select
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from inspect import iscoroutine
from multiprocessing import parent_process
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from ..._blocks.block import BORROWED, OUTSIDE, Block, blocking_is_patched
from ..._blocks.current import check
from ..._blocks.wrapped import stop_behind
from ..._tokens import changes
from ..._tokens.clock import SYSTEM, Clock, TimerHandle
from ..._tokens.errors import without_stops
from ..._tokens.lowlevel import ns_left
from ..._tokens.system import TICK, monotonic_ns
from ..._tokens.token import NEVER, CancellationToken, Cancelled
from ...patching import patch_blocking
from .stopping import STOP_SIGNALS

T = TypeVar("T")

WHERE_TO_DEFINE = "A function must be defined at the top level of a module that can be imported"


class Setup(NamedTuple):
    has_own_group: bool  # so that what a job starts can be killed with it
    initializer: Callable[[], object] | None = None
    inherited_call: Callable[[], object] | None = None  # which a fork need not pickle


class News(NamedTuple):
    """About the job with this number: its new deadline, or else its stop."""

    number: int
    due: int | None = None  # in `monotonic_ns`, which all processes share
    reason: bytes | None = None
    timed_out: bool = False
    is_expiry: bool = False


class NotLoaded(pickle.UnpicklingError, BrokenProcessPool):
    """The second base is what the standard pool raises, although this one goes on."""


def load(pickled: bytes, what: str, advice: str = "") -> object:
    try:
        return pickle.loads(pickled)
    except (Exception, SystemExit) as error:
        raise NotLoaded(f"{what} cannot be unpickled ({error}){advice}") from error


def checked(fn: Callable[..., T], /, *args: object) -> T:
    """One item of a `map`, whose chunks are otherwise checked only as a whole."""
    check()
    return fn(*args)


def is_readable(end: Connection, timeout: float) -> bool:
    """As `end.poll(timeout)`, which is slow to set up a selector for each wait."""
    if sys.platform == "win32":
        return end.poll(pause(timeout))
    poll = select.poll()
    poll.register(end, select.POLLIN)
    return bool(poll.poll(timeout * 1000))


def pause(timeout: float) -> float:
    """On Windows a wait for a pipe or a process blocks all greenlets, so let them run instead."""
    if sys.platform == "win32" and "gevent.monkey" in sys.modules:
        sys.modules["gevent"].sleep(0.002)
        return 0
    return timeout


def main(line: Connection, news: Connection, setup: Setup, patched: bool) -> None:
    """Say on the line that the worker is ready, or why not. Do jobs until the line closes."""
    keep_private(line, news)
    # A terminal or a supervisor signals the whole group, and the parent decides what that means.
    for number in STOP_SIGNALS:
        signal.signal(number, _ignore)  # not SIG_IGN, which a job's programs would inherit
    signal.set_wakeup_fd(-1)  # after a fork, that of the parent's event loop
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        if setup.has_own_group:
            os.setpgid(0, 0)
    mirror = _Mirror()
    threading.Thread(target=_listen, args=(news, mirror), name="stopcard-news", daemon=True).start()
    _have_patch(patched=patched)
    with suppress(EOFError, OSError):
        line.send(failure := _initialize(setup))
        while failure is None:
            number, due, patched, call = pickle.loads(line.recv_bytes())
            if number == 1:
                _die_with_parent(-os.getpid() if setup.has_own_group else os.getpid())
            _have_patch(patched=patched)
            reply = _do(call or setup.inherited_call, mirror.begin(number, due))
            mirror.end()
            for stream in (sys.stdout, sys.stderr):  # or a later job's kill would lose this output
                with suppress(Exception):
                    stream.flush()
            line.send_bytes(reply)
            del call, reply
    _die_with_parent(0)


def _have_patch(*, patched: bool) -> None:
    if patched and not blocking_is_patched():
        patch_blocking()


def _initialize(setup: Setup) -> str | None:
    """Return the initializer's traceback if it fails."""
    try:
        if setup.initializer is not None:
            setup.initializer()
    except BaseException:
        logging.getLogger("concurrent.futures").critical("Exception in initializer:", exc_info=True)
        return traceback.format_exc()
    return None


def _do(call: object, token: CancellationToken) -> bytes:
    """The reply: `(outcome, traceback, kind of stop behind it, whether a call was interrupted)`.

    The outcome is pickled apart, so that the rest arrives even if that cannot be loaded. It is
    None for a mere stop, which the parent makes anew for its own token.
    """
    block = Block(BORROWED, token, OUTSIDE, None, (token,))
    trace = stop = None
    try:
        check()
        if isinstance(call, bytes):
            call = load(call, "the function or an argument", f". {WHERE_TO_DEFINE}")
        if iscoroutine(outcome := call()):  # type: ignore[operator]
            outcome.close()
            raise TypeError("fn is async: pass a plain function that calls asyncio.run()")
    except BaseException as error:
        outcome, trace, stop = error, traceback.format_exc(), stop_behind(error, token)
    interrupted = block.interruption is not None
    block.leave(None)
    kind = None if stop is None else type(stop)
    if trace is not None and without_stops(outcome, token) is None:
        return pickle.dumps((None, trace, kind or Cancelled, interrupted))
    try:
        pickled = ForkingPickler.dumps(outcome)
    except BaseException as error:
        what = f"{'result' if trace is None else 'error'}, a {type(outcome).__qualname__},"
        failure = pickle.PicklingError(f"the function's {what} cannot be pickled ({error})")
        pickled = ForkingPickler.dumps(failure if isinstance(error, Exception) else error)
        trace = trace or traceback.format_exc()
    return pickle.dumps((bytes(pickled), trace, kind, interrupted))


def _die_with_parent(pid: int) -> None:
    """Have Linux kill `pid` when the parent's pipe closes, since a job may hold the GIL.

    A negative `pid` is a process group, and zero is nobody. A write to the pipe kills too, so this
    must wait for the first job: the parent starts a process through that pipe.
    """
    if sys.platform == "linux" and (parent := parent_process()) is not None:
        import fcntl

        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, pid)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)


def _listen(news: Connection, mirror: _Mirror) -> None:
    with suppress(EOFError, OSError):
        while True:
            if is_readable(news, 3600):  # which lets other greenlets run, as a read does not
                mirror.hear(news.recv())
    if sys.platform != "win32" and os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)  # the parent has gone


class _Mirror(Clock):
    """Makes each job's token, and is its clock. At the job's deadline, a reading waits for news."""

    _tick = TICK

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.Lock()  # guards the rest
        self._latest = News(0)  # which may be about a job that has yet to begin
        self._number: int | None = None
        self._token = self._source = NEVER
        self._hearing: int | None = None  # the thread for which time stands before the deadline
        self._gate: tuple[int, _thread.LockType] | None = None  # the deadline, and a held lock

    def now_ns(self) -> int:
        now = monotonic_ns()
        while (gate := self._gate) is not None and now >= gate[0] and os.getpid() == self._pid:
            if self._hearing == _thread.get_ident():
                return gate[0] - 1
            with gate[1]:
                now = monotonic_ns()
        return now

    def call_at(self, when_ns: int, callback: Callable[[], object]) -> TimerHandle:
        return SYSTEM.call_at(when_ns, callback)

    def begin(self, number: int, due: int | None) -> CancellationToken:
        with self._lock:
            self._number, self._source = number, CancellationToken((), SYSTEM, of_source=True)
            self._token = CancellationToken((self._source,), SYSTEM if due is None else self)
            self._apply(self._latest if self._latest.number == number else News(number, due))
            return self._token

    def hear(self, news: News) -> None:
        with self._lock:
            self._latest = news
            if news.number == self._number:
                self._apply(news)

    def end(self) -> None:
        with self._lock:
            self._number = None
            changes.retire(self._token, ())
            self._move_gate(None)

    def _apply(self, news: News) -> None:
        self._hearing = _thread.get_ident()
        if news.reason is None:
            changes.set_deadline(self._token, news.due)
        else:
            reason: object = "cancelled"
            with suppress(NotLoaded):  # its class is not to be had here
                reason = load(news.reason, "the reason")
            origin = self._token if news.is_expiry else self._source
            changes.cancel(origin, reason, timed_out=news.timed_out, aside=True)
            ns_left(self._token)  # which puts the stop on record before the deadline can be
        self._move_gate(news.due)
        self._hearing = None

    def _move_gate(self, due: int | None) -> None:
        before, lock = self._gate, _thread.allocate_lock()
        lock.acquire()
        self._gate = None if due is None else (due, lock)
        if before is not None:
            before[1].release()


def keep_private(*ends: Connection) -> None:
    """Keep these from any child, or the other side would not notice when this one has gone."""
    if sys.platform != "win32":
        for end in ends:
            os.set_inheritable(end.fileno(), False)
            os.set_blocking(end.fileno(), True)  # gevent's socket pairs never are
            _private[end] = os.fstat(end.fileno())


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


_private: WeakKeyDictionary[Connection, os.stat_result] = WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
