"""The `time` module's clocks, and its sleep."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from inspect import unwrap
from typing import Any

from ..._tokens.system import LONGEST_SLEEP
from ...patching._install import Patch
from .callers import virtual_caller
from .readings import CLOCKS

_CONVERSION = "__float__" if sys.version_info >= (3, 15) else "__index__"  # that timeouts may have


def _seconds(clock: str, real: Callable[[], float]) -> Callable[[], float]:
    def read() -> float:
        member = virtual_caller(reading=True)
        return real() if member is None else member.world.readings.seconds(clock)

    return read


def _nanoseconds(clock: str, real: Callable[[], int]) -> Callable[[], int]:
    def read() -> int:
        member = virtual_caller(reading=True)
        return real() if member is None else member.world.readings.nanoseconds(clock)

    return read


def _sleep(real: Callable[[float], None]) -> Callable[[float], None]:
    def sleep(seconds: float, /) -> None:
        member = virtual_caller()
        if member is None or not is_timeout(seconds):
            real(seconds)
        else:
            member.nap().wait_until(member.world.readings.after(seconds))

    return sleep


def is_timeout(seconds: Any) -> bool:
    """Whether a call would wait for so long. If not, the real one returns at once, or raises."""
    is_number = isinstance(seconds, float) or hasattr(seconds, _CONVERSION)
    return is_number and 0 < float(seconds) <= LONGEST_SLEEP


# time-machine takes what it finds in `time` for C functions, and crashes on anything else.
# Version 3 looks as it loads, and version 2 at each start and stop.


def preload_time_machine() -> None:
    with suppress(ImportError):
        import_module("_time_machine")


def _with_the_built_ins(real: Callable[..., object]) -> Callable[..., object]:
    def call(*args: object, **kwargs: object) -> object:
        patched = {name: each for name, each in vars(time).items() if hasattr(each, "__wrapped__")}
        vars(time).update({name: unwrap(each) for name, each in patched.items()})
        try:
            return real(*args, **kwargs)
        finally:
            vars(time).update(patched)

    return call


PATCHES = [
    Patch("time_machine:travel.start", _with_the_built_ins),
    Patch("time_machine:travel.stop", _with_the_built_ins),
    *(Patch(f"time:{name}", partial(_seconds, name), beneath=True) for name in CLOCKS),
    *(Patch(f"time:{name}_ns", partial(_nanoseconds, name), beneath=True) for name in CLOCKS),
    Patch("time:sleep", _sleep, beneath=True),
]
