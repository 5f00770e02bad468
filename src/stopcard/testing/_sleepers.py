"""The waits that are blocked on a manual clock, and when `auto_advance` jumps for them."""

from __future__ import annotations

from threading import get_ident
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable

    from .._core.tasks.loop import Loop
    from .._core.wait import Wait

# Neither framework says when its loop is idle. Tasks get this many turns to reach their own sleeps.
_QUIET_TURNS = 32


class Sleepers:
    def __init__(self, jump: Callable[[], None]) -> None:
        self._jump = jump
        self._blocked: dict[Wait, object] = {}  # each wait's thread or task
        self._hurried: dict[int, dict[Wait, None]] = {}  # sleeping tasks, by their loop's thread
        self._changes = 0

    def add(self, wait: Wait) -> None:
        self._blocked[wait] = get_ident() if wait.task is None else wait.task
        self._changes += 1

    def remove(self, wait: Wait) -> None:
        if self._blocked.pop(wait, None) is not None:
            self._changes += 1
            sleeping = self._hurried.get(get_ident())
            if sleeping is not None:
                sleeping.pop(wait, None)
                if not sleeping:
                    del self._hurried[get_ident()]

    def count(self) -> int:
        # Of the nested waits in one task, the innermost is the one that blocks.
        innermost = {owner: wait for wait, owner in self._blocked.copy().items()}
        return sum(wait.patience() != 0 for wait in innermost.values())

    def hurry(self, wait: Wait) -> None:
        """Jump the clock for a sleep: at once in a thread, and once the loop is quiet in a task."""
        if wait.loop is None:
            while _ends_by_itself(wait):
                self._jump()
        elif _ends_by_itself(wait):
            sleeping = self._hurried.setdefault(get_ident(), {})
            sleeping[wait] = None
            if len(sleeping) == 1:
                self._drive(wait.loop, sleeping, 0, self._changes)

    def _drive(self, loop: Loop, sleeping: dict[Wait, None], quiet: int, changes: int) -> None:
        if quiet >= _QUIET_TURNS and changes == self._changes:
            quiet = 0
            if any(map(_ends_by_itself, sleeping)):
                self._jump()
        if sleeping:
            quiet = quiet + 1 if changes == self._changes else 0
            changes = self._changes
            loop.call_soon(lambda: self._drive(loop, sleeping, quiet, changes))


def _ends_by_itself(wait: Wait) -> bool:
    """Whether this is a sleep that is still blocked, and that its clock alone can end."""
    if wait.done is not None or wait.patience() == 0:
        return False
    return wait.until is not None or any(
        token._clock is wait.clock and token._deadline is not None
        for token in wait.token._lineage()
    )
