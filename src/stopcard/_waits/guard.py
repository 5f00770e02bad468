"""`guard`: iterate under a token, with a block around each item and none open between items."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from types import AsyncGeneratorType, GeneratorType, TracebackType
from typing import Any, Generic, Self, TypeVar, overload
from weakref import ref

from .._blocks.block import LIMIT, RAN_OUT, Block, current_block, last_entered
from .._blocks.scope import enter_scope
from .._tokens import changes
from .._tokens.clock import SYSTEM, hooks_of
from .._tokens.durations import SECOND, Duration, optional_ns, show
from .._tokens.errors import DeadlineExceeded, expiry
from .._tokens.lowlevel import descends_from, ns_left
from .._tokens.token import NEVER, CancellationToken, Cancelled, joined, require_token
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


T = TypeVar("T")


class _Guard(Generic[T]):
    """What the two kinds of guarded iterator keep. `T` is the kind of iterator inside."""

    __slots__ = ("_idle", "_items", "_plain", "_token", "_trail")

    def __init__(self, items: T, token: CancellationToken, idle: int | None) -> None:
        self._items = items
        self._token = token
        self._idle = idle
        self._trail = None if idle is None else Trail()
        self._plain = token is NEVER and idle is None  # a scope would add nothing


class Guarded(_Guard[Iterator[T]]):
    __slots__ = ()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            if self._plain:
                block = last_entered()
                (current_block() if block.skipped else block).token.check()
                return next(self._items)
            with Take(self._token, self._idle, self._trail):
                return next(self._items)
        except (Cancelled, DeadlineExceeded):
            self.close()
            raise

    def close(self) -> None:
        """Close the generator behind this iterator, if it is one."""
        if isinstance(self._items, GeneratorType | Guarded):
            self._items.close()


class GuardedAsync(_Guard[AsyncIterator[T]]):
    __slots__ = ()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            block = last_entered()
            token, interrupter = block.token, block.interrupter
            if not (
                self._plain
                and interrupter
                and interrupter.can_stand_in()
                and token._clock is SYSTEM
            ):
                with Take(self._token, self._idle, self._trail):
                    return await self._items.__anext__()
            token.check()
            try:  # the block around stands in for the take's
                item = await self._items.__anext__()
            except BaseException as error:
                block.real_block().exit(error)
                raise
            if last_entered() is not block:
                block.real_block().exit(None)
            return item
        except (Cancelled, DeadlineExceeded):
            await self.aclose()
            raise

    async def aclose(self) -> None:
        """Close the generator behind this iterator, if it is one."""
        if isinstance(self._items, AsyncGeneratorType | GuardedAsync):
            await self._items.aclose()


@overload
def guard(
    iterable: AsyncIterable[T],
    token: CancellationToken | None = None,
    *,
    idle: Duration | None = None,
) -> GuardedAsync[T]: ...
@overload
def guard(
    iterable: Iterable[T], token: CancellationToken | None = None, *, idle: Duration | None = None
) -> Guarded[T]: ...
def guard(
    iterable: Any, token: CancellationToken | None = None, *, idle: Duration | None = None
) -> object:
    """Iterate, sync or async, until the current token or `token` stops, or the items go quiet.

        async for chunk in guard(stream, idle=5):
            show(chunk)

    Raises `Cancelled` on a stop, and `DeadlineExceeded` if the wait for one item lasts `idle`; the
    time spent on an item does not count. Either closes a generator. An item that arrives is kept.
    """
    token = NEVER if token is None else require_token(token, "token")
    limit = optional_ns(idle, "idle")
    if not hasattr(iterable, "__aiter__"):
        return _guard_sync(iterable, token, limit)
    if hasattr(iterable, "__iter__"):
        return _Either(iterable, token, limit)
    return GuardedAsync(aiter(iterable), token, limit)


def _guard_sync(iterable: Iterable[T], token: CancellationToken, idle: int | None) -> Guarded[T]:
    if not (hasattr(iterable, "__iter__") or hasattr(iterable, "__getitem__")):
        raise TypeError(f"iterable must be an iterable or an async iterable, not {iterable!r}")
    return Guarded(iter(iterable), token, idle)


class _Either:
    """For an object that can be iterated both ways: the loop decides."""

    def __init__(self, iterable: Any, token: CancellationToken, idle: int | None) -> None:
        self._iterable, self._limits = iterable, (token, idle)

    def __iter__(self) -> Guarded[Any]:
        return _guard_sync(self._iterable, *self._limits)

    def __aiter__(self) -> GuardedAsync[Any]:
        return GuardedAsync(aiter(self._iterable), *self._limits)
