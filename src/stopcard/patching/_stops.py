"""Which error a stopped call raises, and what each thread or task has had of a stop so far."""

import sys
import threading
from traceback import walk_stack
from weakref import WeakKeyDictionary

from .._blocks.block import note_interruption
from .._blocks.wrapped import is_programs, is_stopcards
from .._tasks.running import running_loop
from .._tokens import hooks, log
from .._tokens.clock import default_here
from .._tokens.lowlevel import request_of
from .._tokens.request import Request
from .._tokens.source import CancellationSource
from .._tokens.token import CancellationToken, Cancelled, Interrupted
from . import _cleanup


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
