"""What each stage and commit was given, and what became of it."""

from typing import Literal, NamedTuple

from .._blocks.block import COMPLETED, FAILED, RAN_OUT, Block
from .._tokens.durations import SECOND
from .._tokens.errors import errors_in

Outcome = Literal["completed", "timed-out", "stopped", "failed", "running"]


class StageRecord(NamedTuple):
    """One stage, in seconds. `started` counts from its budget's start; no limit is `given=None`.

    `outcome` is `completed`, `timed-out` (its own share), `stopped`, `failed` or `running`.
    """

    name: str
    started: float
    given: float | None
    elapsed: float
    outcome: Outcome


class Entry:
    """A stage or a commit in a boundary's journal, in nanoseconds on the boundary's clock.

    Its owner fills it in as it begins and, unless the boundary has ended by then, as it ends.
    """

    _name: str
    _origin: int  # the boundary's start
    _started: int
    _given: int | None
    _ended: int
    _outcome: Outcome
    _block: Block | None  # while it is open

    def _record(self, elapsed: float) -> StageRecord:
        """As it stands `elapsed` seconds after the boundary's start."""
        outcome, started = self._outcome, self._started - self._origin
        ended = round(elapsed * SECOND) if outcome == "running" else self._ended - self._origin
        given = None if self._given is None else self._given / SECOND
        spent = max(0, ended - started) / SECOND
        return StageRecord(self._name, started / SECOND, given, spent, outcome)


def outcome_of(block: Block, leaving: BaseException | None) -> Outcome:
    """How a block that has just been left goes on record."""
    if block.state is COMPLETED:
        return "completed"
    if block.state is RAN_OUT:
        return "timed-out"
    return "failed" if block.state is FAILED and errors_in(leaving) is not None else "stopped"


def explain_commit(name: str, outcome: Outcome) -> str:
    endings = {"completed": "had completed", "failed": "had failed"}
    return f"commit {name!r} {endings.get(outcome, 'had begun, and its effect is unknown')}"
