"""What each stage was given and what became of it."""

from __future__ import annotations

from collections import namedtuple

from .._core.durations import SECOND, least
from .._typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Literal, NamedTuple

    from .._core.node import Node

    Outcome = Literal["completed", "timed-out", "stopped", "failed", "running"]

    # A boundary's journal only grows, so threads share it and a report can be a view of its start.
    # A start is the name, the time, the inherited deadline, and the stage's own token and deadline.
    Began = tuple[str, int, int | None, Node | None, int | None]
    Ended = tuple[Began, int, Outcome]
    Journal = list[Began | Ended]

    class _Fields(NamedTuple):
        name: str
        started: float
        given: float | None
        elapsed: float
        outcome: Outcome

else:
    _Fields = namedtuple("StageRecord", "name started given elapsed outcome")


class StageRecord(_Fields):
    """One stage, in seconds. `started` counts from its boundary's start; no limit is `given=None`.

    `outcome` is `completed`, `timed-out` (its own share), `stopped`, `failed` or `running`.
    """

    __slots__ = ()


def read_journal(
    journal: Sequence[Began | Ended], started: int, ended: int
) -> tuple[StageRecord, ...]:
    endings = {id(entry[0]): entry for entry in journal if len(entry) == 3}
    records = []
    for entry in journal:
        if len(entry) == 5:
            name, began, inherited, _, own = entry
            _, until, outcome = endings.get(id(entry), (entry, ended, "running"))
            due = least(inherited, own)
            given = None if due is None else (due - began) / SECOND
            start, spent = (began - started) / SECOND, max(0, until - began) / SECOND
            records.append(StageRecord(name, start, given, spent, outcome))
    return tuple(records)
