"""A blocking call's own timeout."""

from _thread import TIMEOUT_MAX
from typing import Any

from ..._tokens.system import monotonic_ns

LONGEST_SLEEP = 2**63 // 10**9  # seconds. A lock's longest wait is only 49 days on Windows


def waits(timeout: Any, longest: float = TIMEOUT_MAX) -> bool:
    """Whether a call with this timeout may wait. For a bad one, the original has its own error."""
    try:
        return timeout is None or bool(0 < timeout <= longest)
    except TypeError:
        return False


class Countdown:
    """A timeout in real seconds, shared by several waits."""

    def __init__(self, timeout: float | None) -> None:
        self._end = None if timeout is None else monotonic_ns() / 1e9 + float(timeout)

    def left(self) -> float | None:
        return None if self._end is None else max(0, self._end - monotonic_ns() / 1e9)

    def at_most(self, seconds: float) -> float:
        left = self.left()
        return seconds if left is None else min(left, seconds)
