"""The clocks of `time` and `datetime`, and `time.sleep`. Each stand-in is given the real one."""

import datetime
import sys
import time
import warnings
from functools import partial
from typing import Any

from ..._tokens.system import LONGEST_SLEEP
from ...patching._install import Function
from .._scheduler import Pause
from .world import CLOCKS, VirtualTime, virtual_caller

_CONVERSION = "__float__" if sys.version_info >= (3, 15) else "__index__"  # that timeouts may have
_UTCNOW_IS_DEPRECATED = (  # in Python's own words, which programs have filters for
    "datetime.datetime.utcnow() is deprecated and scheduled for removal in a future version. Use "
    "timezone-aware objects to represent datetimes in UTC: datetime.datetime.now(datetime.UTC)."
)


def is_timeout(seconds: Any) -> bool:
    """Whether a call would wait for so long. If not, the real one returns at once, or raises."""
    is_number = isinstance(seconds, float) or hasattr(seconds, _CONVERSION)
    return is_number and 0 < float(seconds) <= LONGEST_SLEEP


def _source(clock: str) -> VirtualTime | None:
    """The virtual time that the caller reads. time-machine wins, as a mock of the function does."""
    if (member := virtual_caller(reading=True)) is None:
        return None
    hatch = getattr(sys.modules.get("time_machine"), "escape_hatch", None)
    return None if clock == "time" and hatch and hatch.is_travelling() else member.scheduler


def _seconds(clock: str, real: Function) -> object:
    return real() if (source := _source(clock)) is None else source.seconds(clock)


def _nanoseconds(clock: str, real: Function) -> object:
    return real() if (source := _source(clock)) is None else source.nanoseconds(clock)


def _sleep(real: Function, seconds: Any, /) -> None:
    if (member := virtual_caller()) is None or not is_timeout(seconds):
        real(seconds)
    else:
        Pause(member).wait_until(member.scheduler.after(seconds))


def _of_seconds(real: Function, seconds: float | None = None, /) -> object:
    if seconds is None and (source := _source("time")) is not None:
        seconds = source.seconds("time")
    return real(seconds)


def _asctime(real: Function, *when: object) -> object:
    return real(*when or [time.localtime()])


def _strftime(real: Function, form: str, /, *when: object) -> object:
    return real(form, *when or [time.localtime()])


def _now(real: Any, tz: datetime.tzinfo | None = None) -> Any:
    if (source := _source("time")) is None:
        return real(tz)
    return real.__self__.fromtimestamp(source.seconds("time"), tz)


def _utcnow(real: Any) -> object:
    if sys.version_info >= (3, 12):  # the real one would blame this module
        warnings.warn(_UTCNOW_IS_DEPRECATED, DeprecationWarning, stacklevel=2)
    return real.__self__.now(datetime.UTC).replace(tzinfo=None)


def _today(real: Any) -> object:
    source = _source("time")
    return real() if source is None else real.__self__.fromtimestamp(source.seconds("time"))


# freezegun may have put a subclass under the name.
_datetime, _date = (each for each in datetime.datetime.__mro__ if each.__module__ == "datetime")

FUNCTIONS: dict[tuple[object, str], Function] = {
    **{(time, name): partial(_seconds, name) for name in CLOCKS},
    **{(time, f"{name}_ns"): partial(_nanoseconds, name) for name in CLOCKS},
    **{(time, name): _of_seconds for name in ("ctime", "gmtime", "localtime")},
    (time, "asctime"): _asctime,
    (time, "sleep"): _sleep,
    (time, "strftime"): _strftime,
    (_date, "today"): _today,
    (_datetime, "now"): _now,
    (_datetime, "utcnow"): _utcnow,
}
