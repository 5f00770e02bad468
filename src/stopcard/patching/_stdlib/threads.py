"""A thread's own waits: `sleep`, `join`, and the `Condition` under events, queues and futures."""

import sys
from _thread import TIMEOUT_MAX
from contextlib import suppress
from importlib import import_module
from inspect import isbuiltin, unwrap
from threading import Thread
from traceback import walk_tb
from typing import Any

from ..._tokens.system import (
    LONGEST_SLEEP,
    acquire_in_slices,
    holds_up_signals,
    release,
    release_for,
    waits,
)
from ..._tokens.token import Cancelled
from .._calls import Calls
from .._install import Function, Patch, install
from .._stoppable import stoppable
from .readiness import wait_in_slices

_FUTURES = "concurrent.futures._base"


class Waiter:
    """Used once. It can stand among the locks that wait for a `Condition`."""

    __slots__ = ("_lock", "released")

    def __init__(self) -> None:
        # The lock that `Condition.wait` would take, which gevent and virtual time replace.
        # ddtrace has `threading` imported afresh.
        self._lock = (sys.modules.get("threading") or import_module("threading"))._allocate_lock()
        self._lock.acquire()
        self.released = False

    def release(self) -> None:
        self.released = True
        release(self._lock)

    def block(self, calls: Calls, timeout: float | None) -> bool:
        """Wait for `release`, a stop or `timeout`, and return whether there was a stop."""
        caller = sys._getframe(1)
        try:
            if calls.begin(caller, release_for(self._lock), self._lock):
                if holds_up_signals(self._lock):
                    acquire_in_slices(self._lock, None if timeout is None else round(timeout * 1e9))
                else:
                    self._lock.acquire(True, -1 if timeout is None else timeout)
        finally:
            stopped = calls.end(caller)
        return stopped

    def wait(self, calls: Calls, timeout: float | None) -> bool:
        """Wait for `release`, and return False after `timeout`. Raises `Cancelled` on a stop."""
        if self.block(calls, timeout) and not self.released:
            raise calls.stop()
        return self.released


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


def _barrier_wait(original: Function) -> Function:
    def _wait(barrier: Any, timeout: Any) -> Any:
        try:
            return original(barrier, timeout)
        except Cancelled:
            barrier._break()  # as its timeout does, or two parties could get one index
            raise

    return _wait


def _futures_wait(original: Function) -> Function:
    """`concurrent.futures.wait` takes its waiter off the futures only if it returns."""

    def wait(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except Cancelled as stop:
            for frame, _ in walk_tb(stop.__traceback__):
                if frame.f_globals.get("__name__") == _FUTURES and "waiter" in frame.f_locals:
                    for future in frame.f_locals["fs"]:
                        with future._condition:
                            future._waiters.remove(frame.f_locals["waiter"])
            raise

    return wait


_joiners: dict[Waiter, Thread] = {}


def _join(original: Function) -> Function:
    def join(thread: Any, timeout: Any = None) -> Any:
        if not waits(timeout) or (calls := stoppable()) is None or not _can_wait_for(thread):
            return original(thread, timeout)
        if thread is _home(thread)["main_thread"]():  # which does not announce its end
            wait_in_slices(calls, lambda s: original(thread, s) or not thread.is_alive(), timeout)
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


def _sleep(original: Function) -> Function:
    replaced = not isbuiltin(unwrap(original))  # by a mock, say, which must still be called

    def sleep(seconds: Any, /) -> Any:
        if (
            seconds is None
            or not waits(seconds, LONGEST_SLEEP)
            or (calls := stoppable(sleeps=True)) is None
        ):
            return original(seconds)
        if replaced:
            calls.check()
            return original(seconds)
        while seconds > TIMEOUT_MAX:
            Waiter().wait(calls, TIMEOUT_MAX)
            seconds -= int(TIMEOUT_MAX)
        Waiter().wait(calls, seconds)
        return None

    return sleep


_ANNOUNCE_END = Patch("threading:Thread._delete", _announce_end)

PATCHES = [
    Patch("time:sleep", _sleep),
    Patch("threading:Condition.wait", _wait),
    Patch("threading:Barrier._wait", _barrier_wait),
    Patch(f"{_FUTURES}:wait", _futures_wait),
    Patch("threading:Thread.join", _join),
    _ANNOUNCE_END,
]
