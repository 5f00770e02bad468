"""What a group neither returns nor raises, but nobody should miss."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager
from typing import Any

from ..._blocks.shield import shield
from ..._blocks.time_limit import time_limit
from ..._tokens import log
from ..._tokens.errors import errors_in
from .call import Call

Discard = Callable[[Any], object]

_NAMED = 4
_DISCARD_SECONDS = 1  # as for any cleanup


def log_losses(title: str, calls: Sequence[Call], told: Sequence[Call] = ()) -> None:
    """Log each call's error and commit, except for the calls whose outcome the caller is `told`."""
    for call in calls:
        if call in told:
            continue
        if (error := errors_in(call.error)) is not None:
            log.warning(
                "call %r of %s failed, and its error is not raised", call.name, title, error=error
            )
        if call.commit is not None:
            log.warning(
                "the result of call %r of %s is not used, but %s",
                call.name,
                title,
                str(call.commit),
            )


def discard_all(discard: Discard, calls: Sequence[Call]) -> None:
    """Give `discard` the value of each call, whatever it raises for another."""

    def discard_one(call: Call) -> None:
        with _discarding(call):
            discard(call.value)

    with ExitStack() as stack:
        for call in reversed(calls):
            stack.callback(discard_one, call)


async def discard_all_async(discard: Discard, calls: Sequence[Call]) -> None:
    async def discard_one(call: Call) -> None:
        with _discarding(call):
            if hasattr(closing := discard(call.value), "__await__"):
                await closing

    async with AsyncExitStack() as stack:
        for call in reversed(calls):
            stack.push_async_callback(discard_one, call)


@contextmanager
def _discarding(call: Call) -> Iterator[None]:
    try:
        with shield(None), time_limit(_DISCARD_SECONDS):
            yield
    except Exception as error:
        log.warning("could not discard the result of call %r", call.name, error=error)


def name_some(calls: Sequence[Call]) -> str:
    """`'a', 'b' and 'c'`, cut short if there are many."""
    names = [repr(call.name) for call in calls[:_NAMED]]
    last = f"{len(calls) - _NAMED:,} more" if len(calls) > _NAMED else names.pop()
    return f"{', '.join(names)} and {last}" if names else last
