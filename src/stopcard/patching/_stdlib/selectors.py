"""`select.select`, `select.poll` and `selectors`. `SelectSelector` goes through the first."""

import select
import selectors
import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

from ..._tokens.system import waits
from .._calls import Calls
from .._install import Function, Patch
from .._stoppable import stoppable
from .readiness import Events, wait_in_slices

_LONGEST_POLL = 2**31 - 1  # milliseconds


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
    def sliced(readers: Any, writers: Any, others: Any, timeout: Any = None, /) -> Any:
        if (calls := stoppable_select(timeout)) is None:
            return original(readers, writers, others, timeout)
        lists = [list(x) if isinstance(x, Iterable) else x for x in (readers, writers, others)]

        def wait(seconds: float) -> Any:
            return ready if any(ready := original(*lists, seconds)) else None

        return wait_in_slices(calls, wait, timeout, partial(_events_of, *lists)) or ([], [], [])

    return sliced


def _events_of(*lists: Iterable[Any]) -> Events:
    """For the three lists that `select.select` takes."""
    events: Events = {}
    for files, flag in zip(lists, (select.POLLIN, select.POLLOUT, select.POLLPRI), strict=False):
        for descriptor in map(_descriptor_of, files):
            events[descriptor] = events.get(descriptor, 0) | flag
    return events


def _descriptor_of(file: Any) -> int:
    descriptor: int = file if isinstance(file, int) else file.fileno()
    if descriptor < 0:
        raise ValueError("the file is closed")
    return descriptor


def _selector_select(original: Function) -> Function:
    def sliced(selector: Any, timeout: Any = None) -> Any:
        if (calls := stoppable_select(timeout)) is None:
            return original(selector, timeout)
        return wait_in_slices(
            calls, partial(original, selector), timeout, partial(_events_in, selector)
        )

    return sliced


def _events_in(selector: Any) -> Events:
    if hasattr(selector, "fileno"):  # which is ready when any of its files is
        return _events_of([selector])
    keys = list((selector.get_map() or {}).values())
    kinds = selectors.EVENT_READ, selectors.EVENT_WRITE
    return _events_of(*([key.fd for key in keys if key.events & kind] for kind in kinds))


class _Poll:
    """Stands in for the result of `select.poll()`, whose class takes no patch and no subclass."""

    __slots__ = ("_events", "_poll")

    def __init__(self, make_poll: Function) -> None:
        self._poll = make_poll()
        self._events: Events = {}

    def register(self, file: Any, flags: int = 7, /) -> None:  # POLLIN | POLLPRI | POLLOUT
        self._poll.register(file, flags)
        self._events[_descriptor_of(file)] = flags

    def modify(self, file: Any, flags: int, /) -> None:
        self._poll.modify(file, flags)
        self._events[_descriptor_of(file)] = flags

    def unregister(self, file: Any, /) -> None:
        self._poll.unregister(file)
        self._events.pop(_descriptor_of(file), None)

    def poll(self, milliseconds: Any = None, /) -> Any:
        if milliseconds == 0:  # as a pool asks of each connection that it lends
            return self._poll.poll(milliseconds)
        for_ever = milliseconds is None or (
            isinstance(milliseconds, int | float) and -_LONGEST_POLL <= milliseconds < 0
        )
        if for_ever or waits(milliseconds, _LONGEST_POLL):
            timeout = None if for_ever else milliseconds / 1000
            if calls := stoppable_select(timeout):
                return wait_in_slices(calls, self._wait, timeout, self._events.copy)
        return self._poll.poll(milliseconds)

    def _wait(self, seconds: float) -> Any:
        return self._poll.poll(seconds * 1000)


PATCHES = [
    Patch("select:select", _select),
    Patch("select:poll", lambda original: partial(_Poll, original), optional=True),
    *(
        Patch(f"selectors:{name}.select", _selector_select)
        for name in ("PollSelector", "EpollSelector", "DevpollSelector", "KqueueSelector")
        if hasattr(selectors, name)
    ),
]
