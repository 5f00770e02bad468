"""Durations as people write them in a file or the environment."""

import math
import re
from datetime import timedelta
from functools import lru_cache

from .durations import MILLISECOND, SECOND, Duration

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
