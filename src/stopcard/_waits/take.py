"""The block around a piece of somebody else's code that a wait runs: one item, or a coroutine."""

from types import TracebackType
from weakref import ref

from .._blocks.block import LIMIT, RAN_OUT, Block, current_block
from .._blocks.scope import enter_scope
from .._tokens import changes
from .._tokens.clock import SYSTEM, hooks_of
from .._tokens.durations import SECOND, show
from .._tokens.errors import expiry
from .._tokens.lowlevel import descends_from, ns_left
from .._tokens.token import NEVER, CancellationToken, joined
from .._tokens.wait import Wait


class Trail:
    """Has the work that a stream's earlier items began follow the idle limit of the latest.

    A generator may resume in a copy of its first item's context, or wait for a thread whose call
    began during any item. Most do neither, and then nothing keeps those blocks and tokens alive.
    """

    _first: ref[Block] | None = None
    _last: ref[CancellationToken] | None = None
    _hub: CancellationToken | None = None  # an earlier token, through which the others follow

    def lead_to(self, block: Block) -> None:
        if self._first is None:
            self._first = ref(block)
        elif (first := self._first()) is not None:
            first.pass_on_to(block)
        if self._hub is not None and not _follow(self._hub, block.token):
            self._hub = None
        last = None if self._last is None else self._last()
        self._last = ref(block.token)
        if last is not None and _follow(last, self._hub or block.token):
            self._hub = self._hub or last


def _follow(token: CancellationToken, parent: CancellationToken) -> bool:
    if possible := ns_left(token) != 0 and not descends_from(parent, token):
        changes.set_parents(token, (parent,))
    return possible


class Take:
    """A block that checks on entry but not on exit, so that a result which has arrived is kept."""

    __slots__ = ("_block", "_given", "_idle", "_trail", "_wait")

    def __init__(
        self, token: CancellationToken, idle: int | None, trail: Trail | None = None
    ) -> None:
        self._trail = trail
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
            if self._trail is not None:
                self._trail.lead_to(block)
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
