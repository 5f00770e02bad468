"""Stages: what each is given when it begins, and what happens when it ends."""

from collections.abc import Callable, Coroutine
from types import TracebackType
from typing import Any, Literal, ParamSpec, Protocol, TypeVar, overload

from .._blocks.block import (
    BORROWED,
    LIMIT,
    OPEN,
    OUTSIDE,
    RAN_OUT,
    STOPPED,
    Block,
    current_block,
    last_entered,
)
from .._blocks.time_limit import decorate, explain_ending
from .._blocks.wrapped import log_wrapping_error
from .._tokens.arguments import require_bool, require_name
from .._tokens.async_with import AsyncWith
from .._tokens.durations import SECOND, Duration, least, show, to_ns
from .._tokens.errors import DeadlineExceeded, expiry
from .._tokens.lowlevel import CHECKPOINT, child_clock, ns_left, raise_stop
from .._tokens.token import NEVER, CancellationToken, Cancelled, joined
from .boundary import Boundary
from .delay import Tokens
from .listeners import begin_tracing, call_each, tracers
from .records import Entry, outcome_of

P = ParamSpec("P")
T = TypeVar("T")

NO_RESERVE = 0  # the very object that the default is, which needs no checking


class RequiredStage(Protocol):
    """A block or a decorator, which raises `DeadlineExceeded` if its share runs out."""

    def __enter__(self) -> CancellationToken: ...
    def __exit__(self, *exc_info: object) -> None: ...
    async def __aenter__(self) -> CancellationToken: ...
    async def __aexit__(self, *exc_info: object) -> None: ...
    def __call__(self, function: Callable[P, T]) -> Callable[P, T]: ...


class OptionalStage(Protocol):
    """A block that is left early if its share runs out. A decorated function then returns None."""

    def __enter__(self) -> CancellationToken: ...
    def __exit__(self, *exc_info: object) -> bool: ...
    async def __aenter__(self) -> CancellationToken: ...
    async def __aexit__(self, *exc_info: object) -> bool: ...
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, T]]
    ) -> Callable[P, Coroutine[Any, Any, T | None]]: ...
    @overload
    def __call__(self, function: Callable[P, T]) -> Callable[P, T | None]: ...


class Stage(Entry, AsyncWith):
    """One `with` block, which is its own entry in the journal, since that spares an object.

    Without a `budget` it belongs to the innermost boundary, if there is one.
    """

    _is_guest = False  # it is outside its budget's blocks

    def __init__(
        self,
        budget: Boundary | None,
        name: str,
        limit: Duration | None,
        reserve: Duration,
        optional: bool,
    ) -> None:
        self._boundary = budget
        self._name = name if type(name) is str else require_name(name)
        self._stood_in: bool | None = None  # `_block` is that around it; None until it is entered
        self._terms: tuple[int | None, int, bool] | None = None  # unless all are the default
        if limit is not None or reserve is not NO_RESERVE or optional is not False:
            self._terms = (
                None if limit is None else to_ns(limit, "limit"),
                0 if reserve is NO_RESERVE else reserve_ns(reserve),
                optional is not False and require_bool(optional, "optional"),
            )

    def __call__(self, function: Any) -> Any:
        budget, name, terms = self._boundary, self._name, self._terms

        def new_stage() -> Stage:
            fresh = Stage(budget, name, None, NO_RESERVE, optional=False)
            fresh._terms = terms
            return fresh

        return decorate(function, new_stage)

    def __enter__(self) -> CancellationToken:
        if self._stood_in is not None:
            raise RuntimeError(f"{self._title()} was entered before: call stage() for each block")
        self._stood_in = False
        kept: Tokens
        outer = last_entered()
        boundary = self._boundary or outer.boundary
        if at_home := boundary is not None and outer is boundary._block and not outer.skipped:
            self._boundary = follows = boundary
            token, kept, interrupts = outer.token, (), outer.interrupts
        else:
            token, follows, kept = self._find_place(outer := current_block())
            boundary = self._boundary
            interrupts = boundary is None or boundary._interrupt
        self._started = now = token._clock.now_ns()
        self._given = left = ns_left(token, now, CHECKPOINT)
        if left == 0:
            self._refuse(token)
        if self._terms is not None and (share := self._share(left, self._terms)) is not None:
            if left is None or share < left:
                self._given = share
            token = CancellationToken(() if token is NEVER else (token,), None, share, now)
            self._block = Block(LIMIT, token, outer, follows, kept, interrupts, self)
        elif at_home and outer.stand_in():
            self._block, self._stood_in = outer, True
        else:
            self._block = Block(BORROWED, token, outer, follows, kept, interrupts)
        self._outcome = "running"
        if boundary is not None:
            self._origin = boundary._started
            boundary._stages.append(self)
        self._tracing = begin_tracing(self) if tracers else None
        return token

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        block: Any = self._block
        boundary = self._boundary
        now = block.token._clock.now_ns()
        if self._stood_in:
            block = block.end_stand_in(error, now)
        leaving = None if block is None else block.leave(error, now)
        if boundary is None or boundary._ended is None:
            self._ended = now
            self._outcome = "completed" if leaving is None else outcome_of(block, leaving)
        try:
            return leaving is not None and self._end_early(block, error, leaving, now)
        finally:
            self._block = self._boundary = None  # a report keeps its entries
            if self._tracing:
                call_each(self._tracing)
                self._tracing = None

    def _find_place(self, outer: Block) -> tuple[CancellationToken, Boundary | None, Tokens]:
        """The base token, the boundary that it follows, and what it follows besides `outer`."""
        base, follows, budget = outer.token, outer.boundary, self._boundary
        kept: Tokens = ()
        if budget is None:
            self._boundary = budget = innermost_boundary(outer)
        elif budget is not follows or budget._ended is not None:
            budget._admit()
            if budget is not follows and not in_a_commit(outer):  # which only its grace may stop
                base, follows, kept = joined(budget._token, base), budget, (budget._token,)
                self._is_guest = True
        clock = child_clock(base) if budget is None else budget._clock
        if base._clock is not clock:  # one reading must serve the check, share and record
            base = CancellationToken((base,), clock)
        return base, follows, kept

    def _refuse(self, base: CancellationToken) -> None:
        if self._is_guest and self._boundary is not None:
            self._boundary._raise_if_unentered(Cancelled(base))
        raise_stop(base)

    def _share(self, left: int | None, terms: tuple[int | None, int, bool]) -> int | None:
        """The stage's own limit, or None if nothing sets it apart from the block around."""
        share, reserve, optional = terms
        if reserve and left is not None:
            share = least(share, left - reserve)
        if share is None or share > 0:
            return share
        if optional:
            return 0
        if left is None or left > reserve:
            raise self._expiry("cannot start: its limit is not positive", 0)
        times = f"{show(left / SECOND)} is left, and it must leave {show(reserve / SECOND)}"
        raise self._expiry(f"cannot start: {times}", 0)

    def _end_early(
        self, block: Block, error: BaseException | None, leaving: BaseException, now: int
    ) -> bool:
        if block.state is RAN_OUT:
            if self._is_optional():
                log_wrapping_error(self._title(), leaving)
                return True
            given, spent = (self._given or 0) / SECOND, (now - self._started) / SECOND
            times = f"it was given {show(given)} and spent {show(spent)}"
            raise self._expiry(
                f"ran out of time: {times}{explain_ending(block)}", given
            ) from leaving
        if block.state is STOPPED and self._is_guest and self._boundary is not None:
            self._boundary._raise_if_unentered(leaving)
        if leaving is not error:
            raise leaving
        return False

    def _is_optional(self) -> bool:
        return self._terms is not None and self._terms[2]

    def _title(self) -> str:
        budget = self._boundary and self._boundary._name
        return f"stage {self._name!r}" + ("" if budget is None else f" of {budget!r}")

    def _expiry(self, problem: str, limit: float) -> DeadlineExceeded:
        return expiry(f"{self._title()} {problem}", self._name, limit)


def reserve_ns(reserve: Duration) -> int:
    ns = to_ns(reserve, "reserve")
    if ns is None or ns < 0:
        raise ValueError(f"reserve must be finite and not negative, not {reserve!r}")
    return ns


def innermost_boundary(block: Block) -> Boundary | None:
    """The innermost running boundary. Beyond a shield, one that has ended hides the rest."""
    shielded = False
    while block is not OUTSIDE:
        boundary: Boundary | None = block.boundary
        if boundary is not None and (boundary._ended is None or shielded):
            return boundary if boundary._ended is None else None
        shielded, block = shielded or is_shield(block), block.outer
    return None


def optional_tokens() -> list[CancellationToken]:
    """The tokens of the optional stages around the caller, which drop their own stops unseen."""
    blocks = current_block().chain()
    return [
        each.token for each in blocks if type(each.owner) is Stage and each.owner._is_optional()
    ]


def is_commit(block: Block) -> bool:
    return block.role.shields and block.owner is not None


def is_shield(block: Block) -> bool:
    return block.role.shields and block.owner is None


def in_a_commit(block: Block) -> bool:
    return any(is_commit(each) and each.state is OPEN for each in block.chain())


@overload
def stage(  # type: ignore[overload-overlap]
    name: str,
    *,
    limit: Duration | None = None,
    reserve: Duration = 0,
    optional: Literal[False] = False,
) -> RequiredStage: ...
@overload
def stage(
    name: str, *, limit: Duration | None = None, reserve: Duration = 0, optional: bool
) -> OptionalStage: ...
def stage(
    name: str, *, limit: Duration | None = None, reserve: Duration = 0, optional: bool = False
) -> Any:
    """A named step of the innermost budget, command or request, as a block or a decorator.

        with stage("lookup", limit=0.5):
            await lookup()

    It has what is left, less `reserve` and at most `limit`, and goes into the report. If only its
    own share runs out, it raises `DeadlineExceeded`; `optional=True` goes on after the block
    instead. Outside any budget it is a plain time limit.
    """
    return Stage(None, name, limit, reserve, optional)
