"""A request's time limit: in HTTP headers, and as a middleware's arguments choose it."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from stopcard import current_token

from ..._tokens.arguments import require_plain_callable
from ..._tokens.durations import SECOND, Duration, least, positive_ns, to_ns

Timeout = Duration | Callable[[Any], Duration | None]

HEADER = "X-Request-Timeout"

_UNITS = {"n": 1, "u": 10**3, "m": 10**6, "S": SECOND, "M": 60 * SECOND, "H": 3600 * SECOND}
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

_ENVIRON_KEYS = [(name, "HTTP_" + name.upper().replace("-", "_")) for name in GRAMMARS]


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
    ns = max(1, numerator * SECOND // denominator)
    return next(f"{ns // size}{unit}" for unit, size in _UNITS.items() if ns // size <= _LARGEST)


def read_timeout(headers: Iterable[tuple[str, str]]) -> float:
    """The least valid limit among `headers`, in seconds, or infinity. Zero is not a valid one."""
    seconds = math.inf
    for name, value in headers:
        if (grammar := GRAMMARS.get(name.lower())) is not None:
            for item in value.split(","):  # a server or proxy may have joined repeated headers
                if (found := grammar.fullmatch(item.strip(" \t"))) and (count := int(found[1])):
                    seconds = min(seconds, count * _UNITS[found[2] or "m"] / SECOND)
    return seconds


def headers_in(environ: Mapping[str, Any]) -> Iterable[tuple[str, str]]:
    return ((name, environ[key]) for name, key in _ENVIRON_KEYS if key in environ)


class Limits:
    """Decides each request's limit, from `timeout` and the client's headers."""

    def __init__(self, timeout: Timeout, header_methods: Iterable[str], name: str) -> None:
        self._name = name
        self._header_methods = method_names(header_methods, "header_methods")
        self._choose = timeout if callable(timeout) else None
        self._fixed = None if callable(timeout) else positive_ns(timeout, name)
        if self._choose is not None:
            require_plain_callable(timeout, name)

    def of(
        self, request: Any, method: str, headers: Callable[[Any], Iterable[tuple[str, str]]]
    ) -> int | None:
        """In nanoseconds, or None. `request` is what `headers` and a `timeout` function take."""
        limit = self._fixed
        if self._choose is not None and (chosen := self._choose(request)) is not None:
            if (limit := to_ns(chosen, f"the result of {self._name}")) is None:
                raise ValueError(f"the result of {self._name} must be finite, or None for no limit")
            limit = max(0, limit)  # the request may have expired in a queue
        if method in self._header_methods:
            return least(limit, to_ns(read_timeout(headers(request)), "a header"))
        return limit


def method_names(methods: Iterable[str], name: str) -> frozenset[str]:
    if isinstance(methods, Iterable) and not isinstance(methods, str):
        names = list(methods)
        if all(isinstance(each, str) for each in names):
            return frozenset(each.upper() for each in names)
    raise TypeError(f"{name} must be a collection such as ['GET'], not {methods!r}")
