"""Puts off watching a token, since most blocks end within moments.

To watch a token links it to its ancestors and starts their timers, which costs more than a quick
call does. So young watchers share one timer, and only those that are still alive then begin.
"""

import os
from collections import deque
from contextlib import suppress
from typing import Protocol
from weakref import ref

from .clock import SYSTEM
from .durations import MILLISECOND
from .node import Node

_YOUTH = 4 * MILLISECOND  # and so the most by which a cancel can reach such a watcher late


class Watcher(Protocol):
    def begin_watching(self) -> None:
        """Watch the token, and then read it. It may be called from another thread."""


_young: deque[ref[Watcher]] = deque()
_timer_is_set = False


def watch_soon(token: Node, watcher: Watcher) -> None:
    """Have `watcher` begin before the deadline of `token`, unless it has been freed by then."""
    global _timer_is_set
    # Without a deadline, watching needs no timer thread, so this must not start one.
    if token._clock is not SYSTEM or (token._time_left() or 0) <= _YOUTH:
        watcher.begin_watching()
        return
    _young.append(ref(watcher))
    if not _timer_is_set:
        try:
            _timer_is_set = True
            SYSTEM.call_at(SYSTEM.now_ns() + _YOUTH, _begin_all)
        except BaseException:  # Ctrl-C
            _forget_timer()
            raise


def _begin_all() -> None:
    _forget_timer()
    with suppress(IndexError):  # the next timer's thread has taken the rest
        for _ in range(len(_young)):  # whoever comes later sets a timer anew
            if (watcher := _young.popleft()()) is not None:
                watcher.begin_watching()


def _forget_timer() -> None:
    global _timer_is_set
    _timer_is_set = False


if hasattr(os, "register_at_fork"):  # the timer may have been on its way to a runner
    os.register_at_fork(after_in_child=_forget_timer)
