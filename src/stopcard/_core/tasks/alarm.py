"""One timer for the deadlines of many scopes. Most leave before it rings, and need no other."""

from __future__ import annotations

from _thread import _local
from _weakref import ref
from time import monotonic_ns

from ..._typing import TYPE_CHECKING
from ..durations import SECOND

if TYPE_CHECKING:
    from collections.abc import Callable

    from .task import Task


class Alarm:
    """It rings on its event loop, and then each scope that is still there times itself."""

    __slots__ = ("__weakref__", "due", "loop", "tasks")

    def __init__(self, first: Task, due: int) -> None:
        now = monotonic_ns()
        self.loop = first.loop
        self.due = min(due, now + SECOND)  # soon enough that later scopes can join it
        self.tasks: dict[Task, int] = {}
        first.call_later(self.due - now, self._ring)
        latest.alarm = ref(self)  # weakly, so that a closed loop can go

    def _ring(self) -> None:
        self.loop = None
        while self.tasks:
            task, due = self.tasks.popitem()
            task.deliver_at(due)


class _Latest(_local):
    def __init__(self) -> None:
        self.alarm: Callable[[], Alarm | None] = lambda: None


latest = _Latest()
"""The alarm that this thread made last."""
