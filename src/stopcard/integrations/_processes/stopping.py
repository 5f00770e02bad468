"""How a process is stopped: by which signals, after what grace, and when Ctrl-C must wait."""

import math
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from ..._tokens.durations import SECOND, Duration, optional_ns

STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM]
if sys.platform == "win32":  # where no other process can send SIGTERM
    STOP_SIGNALS.append(signal.SIGBREAK)


def grace_seconds(grace: Duration | None) -> float:
    """`grace` in seconds, where None is never. Raises `TypeError` or `ValueError` for a bad one."""
    ns = optional_ns(grace, "grace")
    return math.inf if ns is None else max(0, ns) / SECOND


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
