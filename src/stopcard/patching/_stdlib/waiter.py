"""A thread's wait for time or for another thread."""

import sys
from importlib import import_module
from typing import Any

from ..._tokens.system import acquire_in_slices, holds_up_signals
from .._calls import Calls, release


def _threading_now() -> Any:
    """The module that the program uses: ddtrace has it imported afresh."""
    return sys.modules.get("threading") or import_module("threading")


class Waiter:
    """Used once. It can stand among the locks that wait for a `Condition`."""

    __slots__ = ("_lock", "released")

    def __init__(self) -> None:
        # The lock that `Condition.wait` would take, which gevent and virtual time replace.
        self._lock = _threading_now()._allocate_lock()
        self._lock.acquire()
        self.released = False

    def release(self) -> None:
        self.released = True
        release(self._lock)

    def block(self, calls: Calls, timeout: float | None) -> bool:
        """Wait for `release`, a stop or `timeout`, and return whether there was a stop."""
        caller = sys._getframe(1)
        try:
            if calls.begin(caller, release, self._lock):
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
