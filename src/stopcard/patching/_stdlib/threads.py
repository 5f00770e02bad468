"""`Condition`, on which events, queues, semaphores and futures wait, and `Thread.join`."""

from contextlib import suppress
from threading import Thread
from typing import Any

from .._calls import Calls
from .._install import Function, Patch, install
from .._stoppable import stoppable
from .timeouts import Countdown, waits
from .waiter import Waiter

_SLICE = 0.01


def _wait(original: Function) -> Function:
    def wait(condition: Any, timeout: Any = None) -> Any:
        if not waits(timeout) or (calls := stoppable()) is None or not condition._is_owned():
            return original(condition, timeout)
        waiter = Waiter()
        condition._waiters.append(waiter)
        held = condition._release_save()
        try:
            stopped = waiter.block(calls, timeout)
        finally:
            condition._acquire_restore(held)
            if not waiter.released:
                with suppress(ValueError):  # a fork has cleared the list
                    condition._waiters.remove(waiter)
        # Only now is it settled. A notification wins, since no other waiter has had it.
        if stopped and not waiter.released:
            raise calls.stop()
        return waiter.released

    return wait


_joiners: dict[Waiter, Thread] = {}


def _join(original: Function) -> Function:
    def join(thread: Any, timeout: Any = None) -> Any:
        if not waits(timeout) or (calls := stoppable()) is None or not _can_wait_for(thread):
            return original(thread, timeout)
        if thread is _home(thread)["main_thread"]():  # which does not announce its end
            countdown = Countdown(timeout)
            while thread.is_alive() and countdown.left() != 0:
                calls.check()
                original(thread, countdown.at_most(_SLICE))
        elif _wait_for_end(calls, thread, timeout):
            original(thread, timeout)  # for its last few steps
        return None

    return join


def _home(thread: Thread) -> dict[str, Any]:
    """The names of its own `threading`. There are two, once ddtrace has had it imported afresh."""
    *_, base = (each for each in type(thread).__mro__ if each.__module__ == "threading")
    return base.__repr__.__globals__  # a method that nobody patches


def _can_wait_for(thread: Thread) -> bool:
    home = _home(thread)
    return (
        thread is not home["current_thread"]()
        and not isinstance(thread, home["_DummyThread"])
        and thread.is_alive()
    )


def _wait_for_end(calls: Calls, thread: Thread, timeout: float | None) -> bool:
    waiter = Waiter()
    with install([_ANNOUNCE_END]):  # which must outlast an `undo` meanwhile
        _joiners[waiter] = thread
        try:
            running = _home(thread)["_active"].get(thread.ident) is thread
            return not running or waiter.wait(calls, timeout)
        finally:
            del _joiners[waiter]


def _announce_end(original: Function) -> Function:
    def _delete(thread: Thread) -> None:
        original(thread)
        for waiter, awaited in _joiners.copy().items():
            if awaited is thread:
                waiter.release()

    return _delete


_ANNOUNCE_END = Patch("threading:Thread._delete", _announce_end)

PATCHES = [
    Patch("threading:Condition.wait", _wait),
    Patch("threading:Thread.join", _join),
    _ANNOUNCE_END,
]
