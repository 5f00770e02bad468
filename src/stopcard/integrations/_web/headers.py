"""A request's time limit in HTTP headers."""

import math
import re
from collections.abc import Iterable

from stopcard import current_token

HEADER = "X-Request-Timeout"

_SECOND = 10**9
_UNITS = {"n": 1, "u": 10**3, "m": 10**6, "S": _SECOND, "M": 60 * _SECOND, "H": 3600 * _SECOND}
_LARGEST = 99_999_999
_GRPC = re.compile(r"([0-9]{1,8})([HMSmun])")
_MILLISECONDS = re.compile(r"([0-9]{1,10})()")

GRAMMARS = {
    HEADER.lower(): _GRPC,
    "grpc-timeout": _GRPC,
    "connect-timeout-ms": _MILLISECONDS,
    "x-envoy-expected-rq-timeout-ms": _MILLISECONDS,
}
"""By lower-case header name."""


def deadline_headers() -> dict[str, str]:
    """The header that tells a server the time left now. Empty if there is no deadline.

        urlopen(Request(url, headers=deadline_headers()))

    Call it afresh for each request. `DeadlineMiddleware` reads it.
    """
    return {HEADER: str(value)} if (value := time_left()) else {}


class TimeLeft(str):
    """A value of `HEADER` that stopcard wrote, unlike one that the user gave."""

    __slots__ = ()


def time_left(given: str | bytes | None = None) -> TimeLeft | None:
    """The value to send now. None if there is no deadline, or the user has `given` a lesser one."""
    remaining = current_token().remaining
    if remaining is None:
        return None
    if isinstance(given, bytes):
        given = given.decode("latin-1")
    if given and not isinstance(given, TimeLeft) and read_timeout([(HEADER, given)]) <= remaining:
        return None
    return TimeLeft(write_timeout(remaining))


def write_timeout(seconds: float) -> str:
    """`seconds` in `grpc-timeout`'s grammar, rounded down. The least that it can say is 1 ns."""
    # In integers, since a float product can round up.
    numerator, denominator = min(max(seconds, 0.0), _LARGEST * 3600.0).as_integer_ratio()
    ns = max(1, numerator * _SECOND // denominator)
    return next(f"{ns // size}{unit}" for unit, size in _UNITS.items() if ns // size <= _LARGEST)


def read_timeout(headers: Iterable[tuple[str, str]]) -> float:
    """The least valid limit among `headers`, in seconds, or infinity. Zero is not a valid one."""
    least = math.inf
    for name, value in headers:
        if (grammar := GRAMMARS.get(name.lower())) is not None:
            for item in value.split(","):  # a server or proxy may have joined repeated headers
                if (found := grammar.fullmatch(item.strip(" \t"))) and (count := int(found[1])):
                    least = min(least, count * _UNITS[found[2] or "m"] / _SECOND)
    return least
