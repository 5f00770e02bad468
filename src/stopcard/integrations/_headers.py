"""A request's time limit in HTTP headers."""

import math
import re
from collections.abc import Iterable

HEADER = "X-Request-Timeout"

_UNITS = {"n": 1, "u": 10**3, "m": 10**6, "S": 10**9, "M": 60 * 10**9, "H": 3600 * 10**9}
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


def write_timeout(seconds: float) -> str:
    """`seconds` in `grpc-timeout`'s grammar, rounded down. The least that it can say is 1 ns."""
    numerator, denominator = min(seconds, _LARGEST * 3600.0).as_integer_ratio()
    ns = max(1, numerator * 10**9 // denominator)
    return next(f"{ns // size}{unit}" for unit, size in _UNITS.items() if ns // size <= _LARGEST)


def read_timeout(headers: Iterable[tuple[str, str]]) -> float:
    """The least valid limit among `headers`, in seconds, or infinity. Zero is not a valid one."""
    least = math.inf
    for name, value in headers:
        if (grammar := GRAMMARS.get(name.lower())) is not None:
            for item in value.split(","):  # a server or proxy may have joined repeated headers
                if (found := grammar.fullmatch(item.strip(" \t"))) and int(found[1]):
                    least = min(least, int(found[1]) * _UNITS[found[2] or "m"] / 10**9)
    return least
