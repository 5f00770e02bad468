"""The waits of stopcard's that are blocked on a manual clock."""

from _thread import get_ident
from collections.abc import Iterator
from typing import Any

from .._tokens.lowlevel import lineage, own_deadline
from .._tokens.wait import Wait


class Sleepers:
    def __init__(self) -> None:
        self._blocked: dict[Wait, object] = {}  # each wait's thread or task
        self._sleeps: dict[Wait, None] = {}  # those that wait for nothing but time and requests

    def add(self, wait: Wait) -> None:
        self._blocked[wait] = get_ident() if wait.task is None else wait.task
        if wait.done is None:
            self._sleeps[wait] = None

    def remove(self, wait: Wait) -> bool:
        self._sleeps.pop(wait, None)
        return self._blocked.pop(wait, None) is not None

    def blocked(self) -> set[object]:
        """The tasks, and the idents of the threads."""
        # Of the nested waits in one task, the innermost is the one that blocks.
        innermost = {owner: wait for wait, owner in self._blocked.copy().items()}
        return {owner for owner, wait in innermost.items() if wait.patience() != 0}

    def need_time(self) -> bool:
        """Whether some sleep is still blocked, and its clock alone can end it."""
        return any(map(_ends_by_itself, self._sleeps.copy()))


def _ends_by_itself(wait: Wait) -> bool:
    if wait.patience() == 0:
        return False
    tokens: Iterator[Any] = lineage(wait.token)
    limits = (each for each in tokens if own_deadline(each) is not None)
    return wait.until is not None or any(each.clock is wait.clock for each in limits)
