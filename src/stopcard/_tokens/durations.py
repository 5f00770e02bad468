"""Durations: seconds, a `timedelta` or text outside, and whole nanoseconds inside."""

import math
import re
import sys
from datetime import timedelta
from decimal import Decimal
from functools import lru_cache
from numbers import Rational, Real

Duration = float | timedelta

SECOND = 1_000_000_000
MILLISECOND = 1_000_000

_INFINITY = float("inf")
_LARGEST = int(sys.float_info.max)


def to_ns(duration: object, name: str) -> int | None:
    """Convert the argument called `name` to nanoseconds, or to None if it is infinite."""
    if type(duration) is int and duration < 1_000_000_000:
        return duration * SECOND
    if type(duration) is float and -1e290 < duration < 1e290:
        return (duration * 1e9).__round__()
    return _unusual_to_ns(duration, name)


def _unusual_to_ns(duration: object, name: str) -> int | None:
    if isinstance(duration, timedelta):
        return duration // timedelta.resolution * 1000
    if isinstance(duration, bool) or not isinstance(duration, Real | Decimal):
        hint = ": parse_duration() reads text" if isinstance(duration, str) else ""
        raise TypeError(
            f"{name} must be a number of seconds or a timedelta, "
            f"not {type(duration).__name__} ({duration!r}){hint}"
        )
    number = duration if isinstance(duration, Rational) else float(duration)
    if number == _INFINITY:
        return None
    if number != number:
        raise ValueError(f"{name} must be a number of seconds, not NaN")
    seconds = float(max(-_LARGEST, min(number, _LARGEST)))
    whole, fraction = divmod(seconds, 1)
    return int(whole) * SECOND + round(fraction * 1e9)


def optional_ns(duration: object, name: str) -> int | None:
    """Like `to_ns`, where None also means never."""
    return None if duration is None else to_ns(duration, name)


def positive_ns(duration: object, name: str) -> int:
    """Like `to_ns`, for a duration that must be positive and finite."""
    if (ns := to_ns(duration, name)) is None or ns <= 0:
        raise ValueError(f"{name} must be positive and finite, not {duration!r}")
    return ns


def block_seconds(ns: int) -> float:
    """A timeout that no lock or event loop overflows on. A longer wait blocks more than once."""
    return max(0, min(ns, 86_400 * SECOND)) / SECOND


def least(a: int | None, b: int | None) -> int | None:
    """The smaller of two times, where None is never."""
    return a if b is None or (a is not None and a < b) else b


def show(seconds: float) -> str:
    """A duration as a person would write it: `250 ms`, `1.5 s`."""
    if 0 < seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms" if seconds >= 1e-5 else "<0.01 ms"
    return f"{round(seconds, 3):.10g} s"


_UNITS = {
    name: ns
    for names, ns in {
        "ns nanosecond nanoseconds": 1,
        "us \N{GREEK SMALL LETTER MU}s microsecond microseconds": 1000,
        "ms msec msecs millis millisecond milliseconds": MILLISECOND,
        "s sec secs second seconds": SECOND,
        "m min mins minute minutes": 60 * SECOND,
        "h hr hrs hour hours": 3600 * SECOND,
        "d day days": 86_400 * SECOND,
    }.items()
    for name in names.split()
}
_PART = re.compile(r"\s*((?:\d(?:_?\d)*(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?)\s*([^\W\d_]+)\s*")


def parse_duration(text: str | Duration) -> float:
    """The seconds in a duration as a person types it: `"3"`, `"250ms"`, `" 1.5 S"`, `"1m 30s"`.

    The units are `ns`, `us`, `ms`, `s`, `m`, `h` and `d`, or those spelled out. A number or a
    `timedelta` is passed through, in seconds. Raises `ValueError` for any other text, and for a
    negative or infinite number.
    """
    if isinstance(text, str):
        seconds = _read(text)
    elif isinstance(text, timedelta):
        seconds = text.total_seconds()
    elif isinstance(text, int | float) and not isinstance(text, bool):
        seconds = float(text)
    else:
        raise TypeError(f"text must be a string such as '1m 30s', or a duration, not {text!r}")
    if not 0 <= seconds < math.inf:
        raise ValueError(f"expected a duration such as '3', '250ms' or '1m 30s', not {text!r}")
    return abs(seconds)  # not -0.0


@lru_cache(maxsize=256)
def _read(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        pass
    folded, position, ns = text.casefold(), 0, 0.0
    while (part := _PART.match(folded, position)) and part[2] in _UNITS:
        ns += round(float(part[1]) * _UNITS[part[2]], 0)  # whole, so that "700ms" is exactly 0.7
        position = part.end()
        if position == len(folded):
            return ns / SECOND
    return math.nan
