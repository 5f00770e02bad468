"""What each stage was given and what became of it."""

from __future__ import annotations

from collections import namedtuple

from .._core.durations import SECOND
from .._typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Literal, NamedTuple

    from .._core.node import Node

    Outcome = Literal["completed", "timed-out", "stopped", "failed", "running"]

    # A boundary's journal only grows, so threads share it and a report can be a view of its start.
    Began = tuple[str, int, int | None, Node | None]  # name, time, deadline, its own token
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
    endings = {id(entry[0]): entry for entry in journal if type(entry[0]) is tuple}
    records = []
    for entry in journal:
        name, began, due = entry[:3]
        if isinstance(name, str):
            _, until, outcome = endings.get(id(entry), (None, ended, "running"))
            start, spent = (began - started) / SECOND, max(0, until - began) / SECOND
            given = None if due is None else (due - began) / SECOND  # type: ignore[operator]
            records.append(StageRecord(name, start, given, spent, outcome))  # type: ignore[arg-type]
    return tuple(records)
