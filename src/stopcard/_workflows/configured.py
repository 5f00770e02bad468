"""Timeouts as people write them in a file or the environment."""

from __future__ import annotations

import re
from functools import lru_cache

_UNITS = {
    name: seconds
    for names, seconds in {
        "ns nanosecond nanoseconds": 1e-9,
        "us \N{GREEK SMALL LETTER MU}s microsecond microseconds": 1e-6,
        "ms msec msecs millis millisecond milliseconds": 1e-3,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
    }.items()
    for name in names.split()
}
_PART = re.compile(r"\s*((?:\d[\d_]*(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?)\s*([^\W\d_]+)\s*")


@lru_cache(maxsize=256)
def parse_seconds(text: str) -> float:
    """Read `3`, `3000ms`, ` 1.5 S` or `1m 30s`. Raises `ValueError` for anything else."""
    try:
        return float(text)
    except ValueError:
        pass
    folded, position, seconds = text.casefold(), 0, 0.0
    while (part := _PART.match(folded, position)) and part[2] in _UNITS:
        seconds += float(part[1]) * _UNITS[part[2]]
        position = part.end()
        if position == len(folded):
            return seconds
    raise ValueError(f"timeout must be a duration such as '3', '1.5s' or '250ms', not {text!r}")
