"""`select.select` and `selectors`. `SelectSelector` goes through the first."""

import os
import selectors
import sys
from typing import Any

from .._calls import Calls
from .._install import Function, Patch
from .._stoppable import stoppable
from .readiness import Doorbell
from .timeouts import Countdown, waits

_FD_SETSIZE = 512 if os.name == "nt" else 1024
_SLICE = 0.01


def stoppable_select(timeout: object) -> Calls | None:
    """As `stoppable`, but an event loop's own wait is left alone: its tasks are interrupted."""
    if not waits(timeout):
        return None
    asyncio: Any = sys.modules.get("asyncio")
    running_loop = getattr(asyncio, "_get_running_loop", None)
    if running_loop and running_loop() is not None and asyncio.current_task() is None:
        return None
    return stoppable()


def _select(original: Function) -> Function:
    def select(readers: Any, writers: Any, others: Any, timeout: Any = None, /) -> Any:
        if (calls := stoppable_select(timeout)) is None:
            return original(readers, writers, others, timeout)
        calls.check()
        readers, writers, others = _kept(readers), _kept(writers), _kept(others)
        if any(ready := original(readers, writers, others, 0)):
            return ready
        with Doorbell(calls) as bell:
            if (len(readers) if os.name == "nt" else bell.fileno()) < _FD_SETSIZE:
                return bell.during(original, [*readers, bell], writers, others, timeout)
        countdown = Countdown(timeout)  # `select` has no room for the bell
        while not any(ready) and countdown.left() != 0:
            calls.check()
            ready = original(readers, writers, others, countdown.at_most(_SLICE))
        return ready

    return select


def _kept(files: Any) -> Any:
    """`files`, in a form that can be gone through twice."""
    return list(files) if hasattr(files, "__next__") else files


def _selector_select(original: Function) -> Function:
    def select(selector: Any, timeout: Any = None) -> Any:
        if (calls := stoppable_select(timeout)) is None:
            return original(selector, timeout)
        calls.check()
        if ready := original(selector, 0):
            return ready
        with Doorbell(calls) as bell:
            selector.register(bell, selectors.EVENT_READ)
            try:
                return bell.during(original, selector, timeout)
            finally:
                if selector.get_map() is not None:  # else another thread has closed it
                    selector.unregister(bell)

    return select


PATCHES = [
    Patch("select:select", _select),
    *(
        Patch(f"selectors:{name}.select", _selector_select)
        for name in ("PollSelector", "EpollSelector", "DevpollSelector", "KqueueSelector")
        if hasattr(selectors, name)
    ),
]
