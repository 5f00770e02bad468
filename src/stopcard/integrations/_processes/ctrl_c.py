"""Which signals ask a program to stop, and when Ctrl-C may strike."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

from ..._tokens.durations import SECOND
from ..._tokens.system import SIGNAL_SLICE, holds_up_signals, monotonic_ns

T = TypeVar("T")

_SLICE = SIGNAL_SLICE / SECOND

STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM]
if sys.platform == "win32":  # where no other process can send SIGTERM
    STOP_SIGNALS.append(signal.SIGBREAK)


@contextmanager
def ctrl_c_deferred() -> Iterator[None]:
    """Handle a SIGINT that comes during the block at its end.

    While a process starts, Ctrl-C would leave one that nobody knows of.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    frames: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for frame in frames:
            handler(signal.SIGINT, frame)


def wait_for_future(
    future: futures.Future[Any], wait: Callable[..., T], timeout: float | None
) -> T:
    """Return `wait(future, timeout)`, in slices where one long wait could hold up a signal.

    `wait` is the standard `Future.result` or `Future.exception`.
    """
    try:
        # The kind of lock that its `Condition` takes. In virtual time, a signal ends that wait.
        sliced = holds_up_signals(vars(threading)["_allocate_lock"]())
        while sliced and (timeout is None or timeout > _SLICE):
            began = monotonic_ns()
            try:
                return wait(future, _SLICE)
            except TimeoutError as error:
                if future.done() and error is futures.Future.exception(future):
                    raise
            if timeout is not None:
                timeout -= (monotonic_ns() - began) / SECOND
        return wait(future, timeout)
    finally:
        del future  # the traceback of the future's own error holds this frame
