"""`StopReport`: what a boundary observed."""

from __future__ import annotations

from enum import StrEnum

from .._core.durations import SECOND, show, to_ns
from .._core.errors import DeadlineExceeded, stop_for
from .._core.token import CancellationToken
from .._scopes.current import current_token
from .._typing import TYPE_CHECKING, Generic, TypeVar
from .records import read_journal

if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    from .._core.durations import Duration
    from .records import Journal, StageRecord

T_co = TypeVar("T_co", covariant=True)


class StopKind(StrEnum):
    """Which tokens were requested when the boundary looked. It is observed state, not a cause."""

    SUCCESS = "success"
    CALLER_REQUESTED = "caller-requested"
    DEADLINE_REQUESTED = "deadline-requested"
    BOTH_REQUESTED = "both-requested"
    LINKED_REQUESTED = "linked-requested"


SUCCESS = StopKind.SUCCESS


class StopReport(Generic[T_co]):
    """The immutable outcome of a boundary. It is true if, and only if, the work succeeded.

    A test can build one: `StopReport(StopKind.SUCCESS, 42)`. Raises `ValueError` for an unknown
    kind, or for a stop with a value.
    """

    __match_args__ = ("kind", "value")
    __slots__ = (
        "_allowance",  # nanoseconds, if the boundary had a limit of its own
        "_caller",
        "_ended",
        "_kind",
        "_name",
        "_reason",
        "_stages",  # the journal, until it is first read
        "_started",
        "_value",
    )

    _allowance: int | None
    _caller: CancellationToken | None

    def __init__(
        self,
        kind: StopKind | str,
        value: T_co | None = None,
        reason: object | None = None,
        name: str | None = None,
        elapsed: Duration = 0.0,
        stages: Iterable[StageRecord] = (),
    ) -> None:
        if kind not in list(StopKind):
            raise ValueError(f"kind must be one of {', '.join(StopKind)}, not {kind!r}")
        if kind != SUCCESS and value is not None:
            raise ValueError(f"value must be None in a {kind} report, not {value!r}")
        self._kind = StopKind(kind)
        self._value = value
        self._reason = reason
        self._name = name
        self._started, self._ended = 0, to_ns(elapsed, "elapsed") or 0
        self._stages: tuple[StageRecord, ...] | Journal = tuple(stages)
        self._allowance = self._caller = None

    @property
    def kind(self) -> StopKind:
        """What was observed at the boundary."""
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
        """On a stop, the reason of the earliest request on record."""
        return self._reason

    @property
    def name(self) -> str | None:
        """The name of the budget, command or `observe` call."""
        return self._name

    @property
    def elapsed(self) -> float:
        """Seconds from the boundary's start to its end, on its clock."""
        return (self._ended - self._started) / SECOND

    @property
    def stages(self) -> tuple[StageRecord, ...]:
        """A record for each stage that began, in order of start."""
        stages = self._stages
        if isinstance(stages, list):
            self._stages = stages = read_journal(stages, self._started, self._ended)
        return stages

    def unwrap(self) -> T_co:
        """Return the value, or carry the stop on as an exception.

        That is the current token's `Cancelled` if it is requested, else the caller's if the caller
        asked, else `DeadlineExceeded`.
        """
        if self._kind is SUCCESS:
            return self._value  # type: ignore[return-value]
        current_token().check()
        if self._kind in (StopKind.CALLER_REQUESTED, StopKind.BOTH_REQUESTED):
            raise stop_for(self._caller or CancellationToken._already_requested(self._reason))
        raise DeadlineExceeded(self._explain_expiry())

    def timeline(self) -> str:
        """Where the time went, as a few lines of plain text with a row for each stage."""
        from .timeline import draw

        return draw(self)

    def _explain_expiry(self) -> str:
        subject = "the budget" if self._allowance is not None else "the operation"
        text = f"{subject if self._name is None else repr(self._name)} ran out of time"
        text += f" after {show(self.elapsed)}"
        if self._allowance is not None:
            text += f" of {show(self._allowance / SECOND)}"
        unfinished = [stage for stage in self.stages if stage.outcome in ("stopped", "running")]
        if unfinished:
            stage = unfinished[-1]
            given = "" if stage.given is None else f"was given {show(stage.given)} and "
            text += f", in stage {stage.name!r}, which {given}spent {show(stage.elapsed)}"
        elif self.stages:
            text += f", after stage {self.stages[-1].name!r}"
        return text

    def _fields(self) -> tuple[Any, ...]:
        return self._kind, self._value, self._reason, self._name, self.elapsed, self.stages

    def __bool__(self) -> bool:
        return self._kind is SUCCESS

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, StopReport):
            return NotImplemented
        return self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(self._fields())

    def __reduce__(self) -> tuple[object, ...]:
        return StopReport, self._fields(), (None, {"_allowance": self._allowance})

    def __repr__(self) -> str:
        name = "" if self._name is None else f" {self._name!r}"
        detail = f"value={self._value!r}" if self else f"reason={self._reason!r}"
        return f"<StopReport{name} {self._kind} after {show(self.elapsed)}, {detail}>"
