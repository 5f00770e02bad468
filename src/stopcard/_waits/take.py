"""The block around a piece of somebody else's code that a wait runs: one item, or a coroutine."""

from types import TracebackType

from .._blocks.block import LIMIT, RAN_OUT, Block, current_block
from .._blocks.scope import enter_scope
from .._tokens.clock import SYSTEM, hooks_of
from .._tokens.durations import SECOND, show
from .._tokens.errors import expiry
from .._tokens.token import NEVER, CancellationToken, joined
from .._tokens.wait import Wait


class Take:
    """A block that checks on entry but not on exit, so that a result which has arrived is kept."""

    __slots__ = ("_block", "_first", "_given", "_idle", "_wait")

    def __init__(self, token: CancellationToken, idle: int | None, first: list[Block]) -> None:
        """`first` keeps the block of a stream's first item, for the later ones."""
        self._first = first
        self._given = token
        self._idle = idle

    def __enter__(self) -> None:
        if self._idle is None:
            block = enter_scope(self._given)
        else:
            outer, given = current_block(), self._given
            (base := joined(given, outer.token)).check()
            token = CancellationToken(() if base is NEVER else (base,), None, self._idle)
            kept = () if given is NEVER else (given,)
            block = Block(LIMIT, token, outer, outer.boundary, kept, owner=Take)
            if self._first:  # a generator may resume in a copy of the context that it began in
                self._first[0].pass_on_to(block)
            else:
                self._first.append(block)
        self._block, self._wait = block, None
        if (interrupter := block.interrupter) and (clock := block.token.clock) is not SYSTEM:
            self._wait = Wait(block.token, clock, done=NEVER)  # only so that the clock can count it
            self._wait.loop, self._wait.task = interrupter.loop, interrupter.task
            hooks_of(clock).blocked(self._wait)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._wait is not None:
            hooks_of(self._wait.clock).resumed(self._wait)
        if self._block.interruption and isinstance(error, StopIteration | StopAsyncIteration):
            error = None  # a generator that has swallowed its stop has not come to its end
        if (leaving := self._block.leave(error)) is None:
            return
        if self._block.state is RAN_OUT:
            idle = max(0, self._idle or 0) / SECOND
            message = f"no item came within the idle limit of {show(idle)}"
            raise expiry(message, "idle", idle) from leaving
        if leaving is not error:
            raise leaving
