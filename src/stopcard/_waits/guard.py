"""`guard`: iterate under a token, with no scope open between items."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from types import AsyncGeneratorType, GeneratorType
from typing import Any, Generic, Self, TypeVar, overload

from .._blocks.block import current_block, last_entered
from .._tokens.clock import SYSTEM
from .._tokens.durations import Duration, optional_ns
from .._tokens.errors import DeadlineExceeded
from .._tokens.token import NEVER, CancellationToken, Cancelled, require_token
from .take import Take, Trail

T = TypeVar("T")


class Guarded(Generic[T]):
    __slots__ = ("_idle", "_items", "_plain", "_token", "_trail")

    def __init__(self, items: Iterator[T], token: CancellationToken, idle: int | None) -> None:
        self._items = items
        self._token = token
        self._idle = idle
        self._trail = None if idle is None else Trail()
        self._plain = token is NEVER and idle is None  # a scope would add nothing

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


class GuardedAsync(Generic[T]):
    __slots__ = ("_idle", "_items", "_plain", "_token", "_trail")

    def __init__(self, items: AsyncIterator[T], token: CancellationToken, idle: int | None) -> None:
        self._items = items
        self._token = token
        self._idle = idle
        self._trail = None if idle is None else Trail()
        self._plain = token is NEVER and idle is None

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
