"""The `grace` argument of `signals` and `subprocess`."""

from __future__ import annotations

import math
from datetime import timedelta

from stopcard import shield


def grace_seconds(grace: float | timedelta | None) -> float:
    """`grace` in seconds, where None is never. Raises `TypeError` or `ValueError` for a bad one."""
    shield(grace)  # which takes the same argument, and checks it
    if grace is None:
        return math.inf
    return max(0, grace.total_seconds() if isinstance(grace, timedelta) else min(grace, 1e300))
