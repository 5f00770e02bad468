"""`StopReport`: what a boundary observed, and its drawing as a timeline."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from heapq import nlargest
from traceback import FrameSummary, StackSummary
from typing import Any, Generic, NoReturn, TypeVar, cast
from unicodedata import combining, east_asian_width

from .._blocks.current import current_token
from .._blocks.time_limit import explain_overrun
from .._tokens.durations import SECOND, Duration, show, to_ns
from .._tokens.errors import expiry
from .._tokens.lowlevel import raise_stop
from .._tokens.token import CancellationToken, Cancelled, portable, requested_token
from .records import Entry, StageRecord, explain_commit
from .where import Place, summarize, users_frame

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
        self._stages: tuple[StageRecord | Entry, ...] = tuple(stages)
        self._commits: tuple[StageRecord | Entry, ...] = tuple(commits)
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

    def _records(self, rows: tuple[StageRecord | Entry, ...]) -> tuple[StageRecord, ...]:
        if not rows or not isinstance(rows[0], Entry):
            return cast(tuple[StageRecord, ...], rows)
        return tuple(each._record(self._elapsed) for each in cast(tuple[Entry, ...], rows))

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


# The timeline.

_BAR = 30  # columns
_NAME = 24
_KEPT = 4  # of too many stages: the first, last, slowest and unfinished ones, this many of each
_ALL_UP_TO = 24


def draw(report: StopReport[object], state: str) -> str:
    """The timeline, in ASCII for any terminal or log. `state` is what to call the outcome."""
    title = f"{state} after {show(report.elapsed)}"
    if report.name is not None:
        title = f"{_printable(report.name)}: {title}"
    if report.limit is not None:
        title += f" of {show(report.limit)}"
    if report.reason is not None:
        title += f" ({_printable(str(report.reason))})"
    lines = [title]
    if stages := report.stages:
        lines += _table(stages, max(report.limit or 0, report.elapsed))
    if not report:
        lines += [f"  {each}" for each in explain_commits(report.commits)]
    if frame := users_frame(report.where):
        lines.append(_printable(f"  stopped at {frame.filename}:{frame.lineno} in {frame.name}"))
    return "\n".join(lines)


def explain_commits(commits: Sequence[StageRecord]) -> list[str]:
    """A phrase for each or, if there are too many, for the telling ones."""
    return [_commit(group) for group in _groups(commits)]


def _commit(group: Sequence[StageRecord]) -> str:
    if len(group) > 1:
        return f"{len(group):,} more commits had begun"
    return _printable(explain_commit(group[0].name, group[0].outcome))


def _table(stages: Sequence[StageRecord], span: float) -> Iterator[str]:
    span = max(span, *(stage.started + stage.elapsed for stage in stages))
    rows = [("stage", " # spent  . unused", "given", "spent", "outcome")]
    rows += [_row(group, span or 1) for group in _groups(stages)]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    for name, bar, given, spent, outcome in rows:
        padding = " " * (widths[0] - _width(name))
        times = f"{given:>{widths[2]}}  {spent:>{widths[3]}}"
        yield f"  {name}{padding}  {bar:<{widths[1]}}  {times}  {outcome}"


def _groups(stages: Sequence[StageRecord]) -> Iterator[Sequence[StageRecord]]:
    """The stages one by one or, if there are too many, the telling ones and the runs between."""
    every = range(len(stages))
    kept = set(every[:_ALL_UP_TO])
    if len(stages) > _ALL_UP_TO:
        unfinished = [index for index in every if stages[index].outcome != "completed"]
        # Side by side, the one that failed may stand among thousands that it has stopped.
        first_of_its_kind = {stages[index].outcome: index for index in reversed(unfinished)}
        slowest = nlargest(_KEPT, every, key=lambda index: stages[index].elapsed)
        kept = {*every[:_KEPT], *every[-_KEPT:], *slowest, *unfinished[:_KEPT]}
        kept.update(first_of_its_kind.values())
    start = 0
    for index in sorted(kept):
        if start < index:
            yield stages[start:index]
        yield stages[index : index + 1]
        start = index + 1


def _row(group: Sequence[StageRecord], span: float) -> tuple[str, str, str, str, str]:
    first = group[0]
    end = max(stage.started + stage.elapsed for stage in group)
    spent = show(_time_covered(group))
    if len(group) > 1:
        counts = Counter(stage.outcome for stage in group)
        outcome = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.most_common())
        outcome = first.outcome if len(counts) == 1 else outcome
        return f"({len(group):,} more)", _bar(first.started, end, end, span), "", spent, outcome
    name = _printable(first.name)
    if len(name) > _NAME:
        name = name[: _NAME - 3] + "..."
    if first.given is None:
        given, due = "no limit", span
    else:
        given, due = show(first.given), first.started + first.given
    return name, _bar(first.started, end, due, span), given, spent, first.outcome


def _time_covered(group: Sequence[StageRecord]) -> float:
    """For how long any of them was running, so that stages side by side count once."""
    covered, reached = 0.0, float("-inf")
    for start, elapsed in sorted((stage.started, stage.elapsed) for stage in group):
        covered += max(0, elapsed - max(0, reached - start))
        reached = max(reached, start + elapsed)
    return covered


def _bar(start: float, end: float, due: float, span: float) -> str:
    left, right, limit = (round(min(time / span, 1) * _BAR) for time in (start, end, due))
    left = min(left, _BAR - 1)
    right = max(right, left + 1)  # even the shortest stage shows
    return "|" + (" " * left + "#" * (right - left)).ljust(limit, ".").ljust(_BAR) + "|"


def _printable(text: str) -> str:
    """`text` with line breaks and terminal escapes spelled out, so that it stays on its row."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _width(text: str) -> int:
    return sum(0 if combining(each) else 1 + (east_asian_width(each) in "WF") for each in text)
