"""Blocking calls that a stop ends from another thread, each by an action of its own.

1. A call is claimed by taking it out of `_running`: by itself when it returns, or by the waker.
2. The waker claims and aborts under the lock, and a call that has lost its claim waits for that
   lock. So nothing is aborted after its call has returned, when a pool may have lent it out again,
   and the caller's frames stand still while the waker reads them.
"""

import os
import sys
import threading
from _thread import RLock
from collections.abc import Callable
from traceback import walk_stack
from types import FrameType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, ref

from .._blocks.block import note_interruption
from .._blocks.wrapped import is_programs, is_stopcards
from .._tasks.running import running_loop
from .._tokens import hooks, log
from .._tokens.clock import SYSTEM, default_here
from .._tokens.durations import SECOND
from .._tokens.errors import errors_in
from .._tokens.lowlevel import ns_left, request_of
from .._tokens.node import Request
from .._tokens.source import CancellationSource
from .._tokens.token import CancellationToken, Cancelled, Interrupted
from .._tokens.watch import unwatch, watch, watch_soon
from . import _cleanup
from ._cleanup import Place, is_in_finalizer, is_never_stopped

T = TypeVar("T")


class Calls:
    """The blocking calls under one token, in any number of threads.

    It watches the token for as long as it is kept, which makes each further call cheap. `place` is
    where the token's block was entered. A stop is raised for `reported`, if that is given. With
    `is_cleanup`, `token` is a grace period that follows the stop of `reported`.
    """

    _woken = False

    def __init__(
        self,
        token: CancellationToken,
        place: Place = (),
        reported: CancellationToken | None = None,
        is_cleanup: bool = False,
    ) -> None:
        self.token = token
        self.is_cleanup = is_cleanup
        self._place = place
        self._reported = reported or token
        self._running: dict[FrameType, tuple[Callable[[Any], object], object, int]] = {}
        self._aborted: set[FrameType] = set()
        self._locks: dict[int, RLock] = {}  # by process, since a fork may leave one held
        watch_soon(token, self)

    def stop(self) -> Cancelled:
        """The error for a call that was aborted. Ask once for each call, in its own thread."""
        if self.is_cleanup:
            return stop_for_cleanup(self._reported)
        return stop_for_call(self.token, self._reported)

    def spares(self, caller: FrameType) -> bool:
        """Whether the call that `caller` makes goes on after the request."""
        return is_never_stopped(self._place, caller)

    def check(self) -> None:
        """Raise the stop if a call that began now would be aborted."""
        if ns_left(self.token) == 0 and not self.spares(sys._getframe(1)):
            raise self.stop()

    def run(
        self,
        abort: Callable[[Any], object],
        target: object,
        call: Callable[..., T],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> T:
        """Make the call, which a stop ends by `abort(target)`. Raises `Cancelled` then."""
        caller = sys._getframe(1)
        try:
            # Every send and receive comes here, so `begin` and `end` are called only for a stop.
            self._running[caller] = (abort, target, _process)
            if not self._woken or self.begin(caller, abort, target):
                result = call(*args, **kwargs) if kwargs else call(*args)
        except BaseException as error:
            if not self.end(caller) or errors_in(error) is None:
                raise
        else:
            if self._running.pop(caller, None) or not self.end(caller):
                return result
        raise self.stop()

    def begin(self, caller: FrameType, abort: Callable[[Any], object], target: object) -> bool:
        """Note a call that `caller` is about to make. Return False if it is aborted already."""
        self._running[caller] = (abort, target, _process)
        if self._woken:
            self.wake()
            return caller not in self._aborted
        return True

    def end(self, caller: FrameType) -> bool:
        """Note that the call is over, and return whether it was aborted."""
        if self._running.pop(caller, None) is not None:
            return False
        with self._lock():
            self._running.pop(caller, None)  # the waker may have put it back
            aborted = caller in self._aborted
            self._aborted.discard(caller)
        return aborted

    def wake(self, *, patient: bool = True) -> None:
        """Abort the calls. The token has been requested."""
        self._woken = True
        with self._lock():
            for caller in self._running.copy():
                if (call := self._running.pop(caller, None)) is None:
                    continue
                abort, target, process = call
                # After a fork, the call is the parent's, and so is the connection.
                if process != _process or self.spares(caller):
                    continue
                if patient and not self.is_cleanup and is_in_finalizer(self._place, caller):
                    self._running[caller] = call
                    due = SYSTEM.now_ns() + round(_cleanup.CLEANUP_SECONDS * SECOND)
                    SYSTEM.call_at(due, lambda: self.wake(patient=False))
                else:
                    self._aborted.add(caller)
                    abort(target)

    def begin_watching(self) -> None:
        watch(self.token, _CallsWaker(self))
        if ns_left(self.token) == 0:
            self.wake()

    def _lock(self) -> RLock:
        """Reentrant, since a signal handler may cancel in a thread that holds it."""
        return self._locks.setdefault(_process, RLock())


class _CallsWaker:
    """What the token holds in place of the `Calls`, for as long as somebody else keeps that."""

    __slots__ = ("_calls", "_token")

    def __init__(self, calls: Calls) -> None:
        self._token = calls.token
        self._calls: ref[Calls] | None = ref(calls, self._retire)

    def wake(self) -> None:
        if (weak := self._calls) is not None and (calls := weak()) is not None:
            calls.wake()

    def _retire(self, _: object, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        self._calls = None
        if not is_finalizing():  # by when this module's names may have gone
            unwatch(self._token, self)


def _note_fork() -> None:
    global _process
    _process = os.getpid()


_process = os.getpid()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


class _Unwinding:
    """One thread's or task's way out of one stop."""

    def __init__(self) -> None:
        self.interrupted: set[object] = set()  # the stacks of lines that have had `Interrupted`
        self.cleanup: CancellationToken | None = None


_unwindings: WeakKeyDictionary[Request, WeakKeyDictionary[object, _Unwinding]] = WeakKeyDictionary()


def _unwinding(request: Request | None) -> _Unwinding:
    assert request is not None
    loop = running_loop()
    worker = (loop and loop.current_task()) or threading.current_thread()
    return _unwindings.setdefault(request, WeakKeyDictionary()).setdefault(worker, _Unwinding())


def cleanup_token(stopped: CancellationToken) -> CancellationToken:
    """The token of the second that began with this thread's or task's first cleanup."""
    unwinding = _unwinding(request_of(stopped))
    if unwinding.cleanup is None:
        clock = default_here(for_sleep=True)  # real time, unless a test has made that virtual
        unwinding.cleanup = CancellationSource(timeout=_cleanup.CLEANUP_SECONDS, clock=clock).token
    return unwinding.cleanup


def stop_for_call(stopped: CancellationToken, reported: CancellationToken) -> Cancelled:
    """The error for the caller's call, which the request of `stopped` has ended.

    Each stack of lines gets `Interrupted` once, so a loop that swallows errors ends when it comes
    round. stopcard's own lines do not count: they differ between an aborted and a refused call.
    """
    request = request_of(stopped)
    if request is not None and request.is_expiry:
        frames = walk_stack(sys._getframe())
        lines = tuple((each.f_code, line) for each, line in frames if not is_stopcards(each))
        if lines not in (interrupted := _unwinding(request).interrupted):
            interrupted.add(lines)
            note_interruption(stop := Interrupted(reported))
            return stop
    hooks.stop_raised(reported)
    return Cancelled(reported)


def stop_for_cleanup(reported: CancellationToken) -> Cancelled:
    """The error for the caller's cleanup, whose second is over. It logs the line."""
    frames = [frame for frame, _ in walk_stack(sys._getframe()) if not is_stopcards(frame)]
    if frame := next(filter(is_programs, frames), frames[0] if frames else None):
        log.warning(
            "cleanup was cut short %s s after it began, at %s:%s in %s: give it a shield(grace)",
            _cleanup.CLEANUP_SECONDS,
            frame.f_code.co_filename,
            frame.f_lineno,
            frame.f_code.co_name,
        )
    hooks.stop_raised(reported)
    return Cancelled(reported)
