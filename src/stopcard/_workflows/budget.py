"""`DeadlineBudget`: one allowance for a whole workflow."""

import time
from collections.abc import Awaitable, Callable
from datetime import datetime
from types import TracebackType
from typing import Any, Literal, Self, TypeVar, overload

from .._tokens.arguments import require_callable
from .._tokens.async_with import AsyncWith
from .._tokens.clock import Clock
from .._tokens.durations import SECOND, Duration, positive_ns, show, to_ns
from .._tokens.token import CancellationToken
from .boundary import Boundary
from .commit import Commit
from .report import SUCCESS, StopReport, draw
from .stage import OptionalStage, RequiredStage, Stage

T = TypeVar("T")


class DeadlineBudget(Boundary, AsyncWith):
    """One end-to-end allowance, counted from construction and shared by all the stages.

        with DeadlineBudget(2.0) as budget:
            with budget.stage("load"):
                data = load()
            with budget.stage("render", limit=0.5):
                page = render(data)

    It stops what `time_limit` does, and also for the token `caller`. The `with` block then raises
    `DeadlineExceeded`, or `Cancelled` if the caller asked, while `run` returns a report. With
    `interrupt=False`, neither it nor its stages interrupt awaits or blocking calls.

    Raises `ValueError` unless `total` is positive and finite, and `RuntimeError` if it is run or
    entered twice.
    """

    _function_name = "workflow"

    def __init__(
        self,
        total: Duration,
        *,
        caller: CancellationToken | None = None,
        clock: Clock | None = None,
        name: str | None = None,
        interrupt: bool = True,
    ) -> None:
        Boundary.__init__(self, positive_ns(total, "total"), caller, None, clock, name, interrupt)

    @classmethod
    def until(
        cls,
        when: datetime | float,
        *,
        caller: CancellationToken | None = None,
        clock: Clock | None = None,
        name: str | None = None,
        interrupt: bool = True,
    ) -> Self:
        """A budget that ends at `when`: an aware datetime, or seconds since the epoch.

        The wall clock is read once, now. A time in the past gives a budget that is already spent.
        Raises `ValueError` for a naive datetime.
        """
        budget = cls.__new__(cls)
        total = max(0, _epoch_ns(when) - time.time_ns())
        Boundary.__init__(budget, total, caller, None, clock, name, interrupt)
        return budget

    @property
    def token(self) -> CancellationToken:
        """Requested when the time is up, the caller asks, or a scope around the budget stops."""
        return self._token

    @property
    def elapsed(self) -> float:
        """Seconds since construction. It stands still once the budget has ended."""
        return self._spent() / SECOND

    @property
    def remaining(self) -> float:
        """Seconds left: never negative, and never more than the caller or the scope around has."""
        own = max(0, (self._allowance or 0) - self._spent())
        shared = self._token.remaining
        return own / SECOND if shared is None else min(own / SECOND, shared)

    @property
    def report(self) -> StopReport[Any] | None:
        """The report, once the budget has ended in any way. None before that."""
        return None if self._ended is None else self._get_report(None)

    def timeline(self) -> str:
        """Where the time has gone so far, as `StopReport.timeline` draws it."""
        if (report := self.report) is not None:
            return report.timeline()
        return draw(self._new_report(self._clock.now_ns(), SUCCESS, None), "running")

    def run(self, workflow: Callable[[Self], T]) -> StopReport[T]:
        """Call `workflow(budget)`, and return a report of its value or of this budget's stop.

        Any error is raised, an inner limit's `DeadlineExceeded` included. Raises `TypeError` for
        an async workflow: use `run_async`.
        """
        require_callable(workflow, "workflow")
        return self._run(workflow, self, None)

    async def run_async(self, workflow: Callable[[Self], Awaitable[T]]) -> StopReport[T]:
        """Like `run`, for an async workflow."""
        require_callable(workflow, "workflow")
        return await self._run_async(workflow, self, None)

    @overload
    def stage(  # type: ignore[overload-overlap]
        self,
        name: str,
        *,
        limit: Duration | None = None,
        reserve: Duration = 0,
        optional: Literal[False] = False,
    ) -> RequiredStage: ...
    @overload
    def stage(
        self, name: str, *, limit: Duration | None = None, reserve: Duration = 0, optional: bool
    ) -> OptionalStage: ...
    def stage(
        self,
        name: str,
        *,
        limit: Duration | None = None,
        reserve: Duration = 0,
        optional: bool = False,
    ) -> Any:
        """A block with what the budget, or the stage around, has: less `reserve`, up to `limit`.

        It checks on entry and on exit, and gives its token. If only its own share runs out, or it
        has none, it raises `DeadlineExceeded`; `optional=True` swallows that. If the budget has run
        out too, the budget's stop wins.
        """
        return Stage(self, name, limit, reserve, optional)

    def commit(self, name: str = "commit", *, grace: Duration | None) -> Commit:
        """The point of no return: a block that, once begun, no stop from outside can cut.

        It is `stopcard.commit`, for this budget even where another is the innermost.
        """
        return Commit(self, name, grace)

    def release(self) -> None:
        """End the budget now, although its block goes on, as a server's does to stream a response.

        The report is made now, and is a stop if the token is requested. Either way the budget's
        token is no longer current, and interrupts nothing. Call it from any task of the budget's
        event loop; later calls do nothing. Raises `RuntimeError` if the budget has not begun.
        """
        self._release()

    def __enter__(self) -> Self:
        if not self._open():
            self.__exit__(None, None, None)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._close(error) and self._report is not None and not self._report.ok:
            try:
                self._report._raise()
            except BaseException as outcome:
                raise outcome from error  # which shows where the work was

    def __repr__(self) -> str:
        name = "" if self._name is None else f" {self._name!r}"
        times = f"{show(self.remaining)} of {show((self._allowance or 0) / SECOND)} left"
        state = "" if self.report is None else f", {self.report.kind}"
        return f"<DeadlineBudget{name} {times}{state}>"

    def _spent(self) -> int:
        return (self._clock.now_ns() if self._ended is None else self._ended) - self._started


def _epoch_ns(when: datetime | float) -> int:
    if isinstance(when, datetime):
        if when.utcoffset() is None:
            raise ValueError(f"when must be an aware datetime, with a time zone, not {when!r}")
        when = when.timestamp()
    elif isinstance(when, bool) or not isinstance(when, int | float):
        raise TypeError(f"when must be an aware datetime or seconds since the epoch, not {when!r}")
    ns = to_ns(when, "when")
    if ns is None:
        raise ValueError(f"when must be finite, not {when!r}")
    return ns
