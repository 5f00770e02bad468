"""`StopReport`: what a boundary observed."""

from collections.abc import Iterable
from enum import StrEnum
from traceback import FrameSummary, StackSummary
from typing import Any, Generic, NoReturn, TypeVar

from .._blocks.current import current_token
from .._blocks.time_limit import explain_overrun
from .._tokens.durations import SECOND, Duration, show, to_ns
from .._tokens.errors import expiry
from .._tokens.lowlevel import raise_stop
from .._tokens.token import CancellationToken, Cancelled, portable, requested_token
from .records import Entry, StageRecord
from .timeline import draw, explain_commits
from .where import Place, summarize

T_co = TypeVar("T_co", covariant=True)


class StopKind(StrEnum):
    """How a budget, command or request ended: which tokens were requested then, not a cause."""

    SUCCESS = "success"
    CALLER_REQUESTED = "caller-requested"
    DEADLINE_REQUESTED = "deadline-requested"
    BOTH_REQUESTED = "both-requested"
    LINKED_REQUESTED = "linked-requested"
    FAILED = "failed"


SUCCESS = StopKind.SUCCESS


class StopReport(Generic[T_co]):
    """How a budget, a command or an `observe` call ended. It is true only if the work succeeded.

    It is immutable. A test can build one: `StopReport(StopKind.SUCCESS, 42)`. Raises `ValueError`
    for an unknown kind, or for a stop with a value.
    """

    __match_args__ = ("kind", "value")
    __slots__ = (
        "_caller",
        "_commits",
        "_elapsed",
        "_kind",
        "_limit",
        "_name",
        "_overrun",
        "_reason",
        "_stages",
        "_value",
        "_where",
    )

    def __init__(
        self,
        kind: StopKind | str,
        value: T_co | None = None,
        reason: object | None = None,
        name: str | None = None,
        elapsed: Duration = 0.0,
        stages: Iterable[StageRecord | Entry] = (),
        limit: float | None = None,
        commits: Iterable[StageRecord | Entry] = (),
        where: Iterable[Place | FrameSummary] = (),
        overrun: float = 0.0,
        caller: CancellationToken | None = None,
    ) -> None:
        self._kind = kind if kind is SUCCESS else _stop_kind(kind, value)
        if type(elapsed) is not float or elapsed != elapsed:
            elapsed = (to_ns(elapsed, "elapsed") or 0) / SECOND
        self._value, self._reason, self._name = value, reason, name
        self._elapsed, self._limit, self._overrun = elapsed, limit, overrun
        # Entries become records when they are first read, which for most reports is never.
        self._stages: tuple[Any, ...] = tuple(stages)
        self._commits: tuple[Any, ...] = tuple(commits)
        self._where, self._caller = tuple(where), caller

    @property
    def kind(self) -> StopKind:
        """How the work ended."""
        return self._kind

    @property
    def value(self) -> T_co | None:
        """The operation's result, or None on a stop."""
        return self._value

    @property
    def ok(self) -> bool:
        """Whether the work succeeded."""
        return self._kind is SUCCESS

    @property
    def reason(self) -> object | None:
        """On a stop, the reason of the earliest request. If it `failed`, the error's type name."""
        return self._reason

    @property
    def name(self) -> str | None:
        """The name of the budget, command or `observe` call."""
        return self._name

    @property
    def elapsed(self) -> float:
        """Seconds from the start to the end. A budget starts when it is made."""
        return self._elapsed

    @property
    def limit(self) -> float | None:
        """The seconds that the work was allowed, if it had a limit of its own."""
        return self._limit

    @property
    def overrun(self) -> float:
        """Seconds from the request to stop until the work ended, or 0."""
        return self._overrun

    @property
    def stages(self) -> tuple[StageRecord, ...]:
        """A record for each stage that began, in order of start."""
        self._stages = stages = self._records(self._stages)
        return stages

    @property
    def commits(self) -> tuple[StageRecord, ...]:
        """A record for each commit that began during the work, at any depth."""
        self._commits = commits = self._records(self._commits)
        return commits

    @property
    def where(self) -> StackSummary:
        """The stack where the stop was raised. It is empty if the work only ended late."""
        return summarize(self._where)

    def unwrap(self) -> T_co:
        """Return the value, or carry the stop on as an exception that shows where the work was.

        That is the current token's `Cancelled` if it is requested, else the caller's if the caller
        asked, else `DeadlineExceeded`. For a report that `failed`, it is a `RuntimeError`.
        """
        if self._kind is SUCCESS:
            return self._value  # type: ignore[return-value]
        try:
            self._raise()
        except BaseException as error:
            if self._where:
                error.add_note("The work was here:\n" + "".join(self.where.format()).rstrip())
            raise

    def timeline(self) -> str:
        """Where the time went, as a few lines of plain text with a row for each stage."""
        return draw(self, self._kind)

    def as_dict(self) -> dict[str, Any]:
        """All but the value, ready for `json.dumps`. The reason is text."""
        return {
            "name": self._name,
            "kind": self._kind.value,
            "reason": None if self._reason is None else str(self._reason),
            "elapsed": self._elapsed,
            "limit": self._limit,
            "overrun": self._overrun,
            "stages": [each._asdict() for each in self.stages],
            "commits": [each._asdict() for each in self.commits],
            "where": [{"file": at[0], "line": at[1], "function": at[2]} for at in self._where],
        }

    def _raise(self) -> NoReturn:
        if self._kind is StopKind.FAILED:
            raise RuntimeError(f"the work has no result: it failed with {self._reason}")
        try:
            current_token().check()
            if self._kind in (StopKind.CALLER_REQUESTED, StopKind.BOTH_REQUESTED):
                raise_stop(self._caller or requested_token(self._reason))
        except Cancelled as stop:
            if self._commits:
                stop.add_note(self._explain_commits())
            raise
        raise expiry(self._explain_expiry(), self._name, self._limit)

    def _records(self, rows: tuple[Any, ...]) -> tuple[StageRecord, ...]:
        if not rows or not isinstance(rows[0], Entry):
            return rows
        return tuple(each._record(self._elapsed) for each in rows)

    def _explain_expiry(self) -> str:
        subject = "the budget" if self._limit is not None else "the operation"
        text = f"{subject if self._name is None else repr(self._name)} ran out of time"
        text += f" after {show(self._elapsed)}"
        if self._limit is not None:
            text += f" of {show(self._limit)}"
        unfinished = [stage for stage in self.stages if stage.outcome in ("stopped", "running")]
        if unfinished:
            stage = unfinished[-1]
            given = "" if stage.given is None else f"was given {show(stage.given)} and "
            text += f", in stage {stage.name!r}, which {given}spent {show(stage.elapsed)}"
        elif self.stages:
            text += f", after stage {self.stages[-1].name!r}"
        if self._commits:
            return f"{text}; {self._explain_commits()}"
        return text + explain_overrun(round(self._overrun * SECOND))

    def _explain_commits(self) -> str:
        return ", ".join(explain_commits(self.commits))

    def _fields(self) -> tuple[Any, ...]:
        where = tuple((each[0], each[1], each[2]) for each in self._where)
        times = self._elapsed, self.stages, self._limit, self.commits, where, self._overrun
        return self._kind, self._value, self._reason, self._name, *times

    def __bool__(self) -> bool:
        return self._kind is SUCCESS

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, StopReport):
            return NotImplemented
        return self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(self._fields())

    def __reduce__(self) -> tuple[object, ...]:
        kind, value, reason, *rest = self._fields()
        return StopReport, (kind, value, portable(reason), *rest)

    def __repr__(self) -> str:
        name = "" if self._name is None else f" {self._name!r}"
        detail = f"value={self._value!r}" if self else f"reason={self._reason!r}"
        return f"<StopReport{name} {self._kind} after {show(self._elapsed)}, {detail}>"


def _stop_kind(kind: StopKind | str, value: object) -> StopKind:
    if type(kind) is not StopKind:
        if kind not in list(StopKind):
            raise ValueError(f"kind must be one of {', '.join(StopKind)}, not {kind!r}")
        kind = StopKind(kind)
    if kind is not SUCCESS and value is not None:
        raise ValueError(f"value must be None in a {kind} report, not {value!r}")
    return kind
