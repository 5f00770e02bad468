"""The one boundary behind `observe`, budgets and commands: it turns its own stop into a report."""

from collections.abc import Awaitable, Callable, Iterable
from types import CoroutineType
from typing import Any, TypeVar

from .._blocks.block import (
    BOUNDARY,
    FAILED,
    OPEN,
    OUTSIDE,
    Block,
    current_block,
    last_entered,
    starting_block,
)
from .._blocks.wrapped import log_wrapping_error
from .._tokens import changes, hooks
from .._tokens.arguments import NOT_RUN_YET, require_bool, require_finished, require_name
from .._tokens.clock import Clock
from .._tokens.durations import SECOND
from .._tokens.errors import without_stops
from .._tokens.lowlevel import (
    CHECKPOINT,
    descends_from,
    has_run_out,
    ns_left,
    overrun_ns,
    request_of,
)
from .._tokens.token import NEVER, CancellationToken, Cancelled, require_token
from .delay import Delay, Parents, Tokens
from .listeners import begin_tracing, call_each, listeners, tracers
from .records import Entry, Outcome
from .report import SUCCESS, StopKind, StopReport
from .where import Place, stop_in, where_stopped

T = TypeVar("T")
A = TypeVar("A")

_KINDS = {  # by whether the caller, and the deadline, are requested
    (True, True): StopKind.BOTH_REQUESTED,
    (True, False): StopKind.CALLER_REQUESTED,
    (False, True): StopKind.DEADLINE_REQUESTED,
    (False, False): StopKind.LINKED_REQUESTED,
}
_RETURNED = (StopKind.CALLER_REQUESTED, StopKind.DEADLINE_REQUESTED, StopKind.BOTH_REQUESTED)


class Boundary:
    """A block that keeps a journal of its stages and commits, and makes a report. Entered once."""

    _function_name = "operation"  # in the error for one of the wrong kind

    # Most boundaries never change these, and defaults cost nothing to set up.
    _caller = _deadline = NEVER
    _interrupt = True
    _stopped_before_entry = False
    _tracing: list[Callable[[], object]] | None = None
    _commits: list[Entry] | None = None
    _delays: dict[CancellationToken, Delay] | None = None

    def __init__(
        self,
        allowance: int | None,
        caller: CancellationToken | None,
        deadline: CancellationToken | None,
        clock: Clock | None,
        name: str | None,
        interrupt: bool,
    ) -> None:
        if interrupt is not True:
            self._interrupt = require_bool(interrupt, "interrupt")
        self._name = name if name is None or type(name) is str else require_name(name)
        parents: Tokens = ()
        if last_entered() is not OUTSIDE and (around := starting_block().token) is not NEVER:
            parents = (around,)
        self._around = parents  # the tokens of the blocks that it was made and entered in
        if deadline is not None:
            self._deadline = require_token(deadline, "deadline")
            parents = (deadline, *parents)
        if caller is not None:
            self._caller = require_token(caller, "caller")
            parents = (caller, *parents)
        self._token = token = CancellationToken(parents, clock, allowance)
        self._clock = clock = token._clock
        # With an allowance, the very reading that the deadline was counted from.
        due = token._deadline
        self._started = clock.now_ns() if due is None or allowance is None else due - allowance
        self._allowance = allowance
        self._stages: list[Entry] = []
        self._block: Block | None = None  # from entry until exit
        self._ended: int | None = None
        self._report: StopReport[Any] | None = None  # a success has none until somebody wants it

    def _run(self, operation: Callable[[A], T], argument: A, now: int | None) -> StopReport[T]:
        value = None
        in_time = self._open(now)
        try:
            if in_time and type(value := operation(argument)) in NOT_RUN_YET:
                require_finished(operation, value, self._function_name)
        except BaseException as error:
            if not self._close(error):
                raise
            log_wrapping_error(f"the {self._function_name}", error)
        else:
            self._close(None, value)
        return self._get_report(value)

    async def _run_async(
        self, operation: Callable[[A], Awaitable[T]], argument: A, now: int | None
    ) -> StopReport[T]:
        value = None
        in_time = self._open(now)
        try:
            if in_time:
                awaitable = operation(argument)
                if type(awaitable) is not CoroutineType and not hasattr(awaitable, "__await__"):
                    require_finished(operation, awaitable, self._function_name)
                    raise TypeError(
                        f"{self._function_name} must be async here, but it returned "
                        f"{type(awaitable).__name__}: use the form of this call without _async"
                    )
                value = await awaitable
        except BaseException as error:
            if not self._close(error):
                raise
            log_wrapping_error(f"the {self._function_name}", error)
        else:
            self._close(None, value)
        return self._get_report(value)

    def _open(self, now: int | None = None) -> bool:
        """Enter, and return whether the work may start. `now` is the start, if just made."""
        if self._block is not None or self._ended is not None:
            raise RuntimeError("a budget is spent once: make a new one for each run")
        token, outer = self._token, last_entered()
        kept: Tokens = ()
        if outer is not OUTSIDE or self._around:
            outer = starting_block()
            if self._around != (outer.token,):
                kept = self._enter_elsewhere(outer.token)
        self._block = block = Block(BOUNDARY, token, outer, self, kept, self._interrupt)
        if self._delays and block.interrupter is not None:
            block.interrupter.watch_token()
        if tracers:
            self._tracing = begin_tracing(self)
        if ns_left(token, now, CHECKPOINT) != 0:
            return True
        self._stopped_before_entry = True
        return False

    def _enter_elsewhere(self, around: CancellationToken) -> Tokens:
        """Follow the block that it is entered in too. Return the token that it was made under."""
        token, made_in = self._token, self._around
        if around is not token and around is not NEVER:
            if descends_from(around, token):
                raise RuntimeError(
                    "a budget cannot be entered inside one of its own stages or scopes"
                )
            self._around += (around,)
            if ns_left(token) != 0:
                changes.set_parents(token, self._parents().together())
        return made_in

    def _close(self, error: BaseException | None, value: object = None) -> bool:
        """Leave. Return True if the report is the outcome, and False to let `error` go on."""
        block: Block = self._block  # type: ignore[assignment]
        now = self._clock.now_ns()
        leaving = block.leave(error, now)
        if self._ended is not None:
            leaving = self._close_released(leaving, value)
        elif leaving is None:
            self._ended = now
            if self._delays or listeners:
                self._conclude(value)
        else:
            self._report = self._stop_report(now, leaving, failed=block.state is FAILED)
            self._ended = now
            self._conclude(None, publish=not isinstance(leaving, GeneratorExit))  # nobody is left
        self._block = None
        if self._tracing:
            call_each(self._tracing)
        if leaving is None:
            return True
        if block.state is not FAILED and self._get_report(None).kind in _RETURNED:
            hooks.stop_absorbed()
            return True
        if leaving is error:
            return False
        raise leaving

    def _close_released(self, leaving: BaseException | None, value: object) -> BaseException | None:
        if (report := self._report) is None:
            return leaving
        if value is not None and report.ok:
            self._report = None  # the one that was published has no value
        if leaving is None and report.kind is StopKind.LINKED_REQUESTED:
            return Cancelled(self._token)  # a stop from further out is never returned
        return leaving

    def _release(self) -> None:
        if self._ended is not None:
            return
        block, token = self._block, self._token
        if block is None:
            raise RuntimeError("a budget can be released only while it is running")
        now = self._clock.now_ns()
        if requested := ns_left(token, now) == 0:
            inside = list(current_block().chain())
            for inner in inside[: inside.index(block)] if block in inside else ():
                if ns_left(inner.token) == 0 and request_of(inner.token) is request_of(token):
                    inner.release()  # it would go on raising the same stop
        block.release()
        if requested and block.commit is None:
            self._report = self._stop_report(now, None)
        self._ended = now
        self._conclude(None)

    def _rename(self, name: str) -> None:
        self._name = name

    def _conclude(self, value: object, *, publish: bool = True) -> None:
        if self._delays:
            for delay in self._delays.copy().values():
                delay.apply()  # which ends its timer
            self._delays.clear()
        if listeners and publish:
            call_each(listeners.copy().values(), self._get_report(value))

    def _get_report(self, value: object) -> StopReport[Any]:
        """The report of a boundary that has ended, with `value` if it is made only now."""
        if (report := self._report) is None:
            report = self._report = self._new_report(self._ended, SUCCESS, value)  # type: ignore[arg-type]
        return report

    def _new_report(
        self,
        now: int,
        kind: StopKind,
        value: object,
        reason: object = None,
        where: Iterable[Place] = (),
        overrun: float = 0.0,
    ) -> StopReport[Any]:
        return StopReport(
            kind,
            value,
            reason,
            self._name,
            (now - self._started) / SECOND,
            self._stages,
            None if self._allowance is None else self._allowance / SECOND,
            self._commits or (),
            where,
            overrun,
            None if kind is SUCCESS else self._caller,
        )

    def _stop_report(
        self, now: int, leaving: BaseException | None, *, failed: bool = False
    ) -> StopReport[Any]:
        stop = None if leaving is None else stop_in(leaving)
        where = () if leaving is None or stop is None else where_stopped(leaving)
        overrun = 0 if self._stopped_before_entry else overrun_ns(self._token, now)
        if not failed:
            kind, reason = self._observe(now), self._token.reason
        else:
            kind, reason = StopKind.FAILED, type(leaving).__name__
            if stop is not None:
                overrun = overrun_ns(stop.token, stop.token.clock.now_ns())
        return self._new_report(now, kind, None, reason, where, overrun / SECOND)

    def _observe(self, now: int) -> StopKind:
        expired = self._allowance is not None and now - self._started >= self._allowance
        # `now` was read a moment before the token was, so the token may know better.
        expired = expired or has_run_out(self._token) or ns_left(self._deadline) == 0
        called_off = ns_left(self._caller) == 0
        delay = self._delays and self._delays.get(self._token)
        if delay and any(ns_left(each) == 0 for each in self._around):
            # The stop from further out must go on, and not pass for one that is put off.
            return _KINDS[
                called_off and not delay.holds_caller(), expired and not delay.holds_deadline()
            ]
        return _KINDS[called_off, expired]

    # For its stages and commits.

    def _admit(self) -> None:
        if self._ended is not None and ns_left(self._token) != 0:
            raise RuntimeError("this budget has ended, so nothing more can begin in it")

    def _raise_if_unentered(self, stop: BaseException) -> None:
        """Nobody has entered this budget, so no owner further out would take its own expiry."""
        unentered = self._block is None and self._ended is None
        if unentered and has_run_out(self._token) and without_stops(stop, self._token) is None:
            try:
                self._stop_report(self._clock.now_ns(), stop)._raise()
            except BaseException as outcome:
                raise outcome from stop

    def _add_commit(self, entry: Entry) -> None:
        vars(self).setdefault("_commits", []).append(entry)  # in one step, for other threads

    def _delay(self, stage: Block | None) -> Delay:
        """The delay of one of its stages or, given None, of the boundary itself."""
        delays: dict[CancellationToken, Delay] = vars(self).setdefault("_delays", {})
        if stage is not None:
            return delays.setdefault(stage.token, Delay(stage.token, lambda: stage.state is OPEN))
        return delays.setdefault(self._token, Delay(self._token, self._is_open, self._parents))

    def _end_overdue_delays(self, blocks: list[Block]) -> None:
        """For a new commit: what has been put off, here or in these blocks, counts again."""
        delays = self._delays or {}
        tokens = {self._token, *(block.token for block in blocks)}
        for token, delay in delays.copy().items():
            if not delay.is_open():
                delays.pop(token, None)
            elif token in tokens:
                delay.end_if_overdue()

    def _is_open(self) -> bool:
        block = self._block
        return self._ended is None and (block is None or block.state is OPEN)

    def _parents(self) -> Parents:
        callers = () if self._caller is NEVER else (self._caller,)
        return Parents(callers, () if self._deadline is NEVER else (self._deadline,), self._around)


# For tracers, which are handed a boundary or an `Entry`.


def name_of(subject: Boundary | Entry) -> str | None:
    return subject._name


def outcome_on_record(entry: Entry) -> Outcome:
    return entry._outcome


def final_report(boundary: Boundary) -> StopReport[object]:
    """The report of a boundary that has ended. That of a success may lack its value."""
    report = boundary._report
    return boundary._new_report(boundary._ended or 0, SUCCESS, None) if report is None else report
