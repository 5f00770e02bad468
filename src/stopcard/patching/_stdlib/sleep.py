"""`time.sleep`."""

from _thread import TIMEOUT_MAX
from inspect import isbuiltin, unwrap
from typing import Any

from ..._tokens.system import LONGEST_SLEEP, waits
from .._install import Function, Patch
from .._stoppable import stoppable
from .threads import Waiter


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


PATCHES = [Patch("time:sleep", _sleep)]
