"""Durations: seconds or a `timedelta` outside, whole nanoseconds inside."""

import sys
from datetime import timedelta
from decimal import Decimal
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
