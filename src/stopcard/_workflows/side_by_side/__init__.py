"""`all_of` and `first_of`: stages that run at the same time.

`policy` decides when each `call` starts and what the group gives, within one share of the time.
The `runners` only start calls and wait.
"""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from ..._tokens.arguments import require_callable, require_plain_callable
from ..._tokens.durations import Duration
from .call import Discard, Share, discard_all, discard_all_async, read_calls
from .policy import AllOf, FirstOf, Group
from .runners import run_in_tasks, run_in_threads

T = TypeVar("T")

_THREADS_AT_ONCE = 32


def all_of(
    calls: Mapping[str, Callable[[], T]],
    *,
    limit: Duration | None = None,
    reserve: Duration = 0,
    optional: bool = False,
    at_once: int | None = None,
    discard: Callable[[T], object] | None = None,
) -> dict[str, T]:
    """Run each of `calls` as a stage in a thread, and return the results by name, in that order.

        extras = all_of({"ads": load_ads, "news": load_news}, limit=0.3, optional=True)

    They share what is left, less `reserve` and at most `limit`. If that runs out, it raises
    `DeadlineExceeded` or, with `optional`, returns those that finished. The first error stops the
    others and is raised; later ones are logged. Either way it first waits for every call to end.
    No more than `at_once` run at a time, which is 32 by default. `discard` is given each result
    that is not returned, so that it can close it.
    """
    at_once = _THREADS_AT_ONCE if at_once is None else at_once
    group = AllOf(read_calls(calls, plain=True), Share(limit, reserve), optional, at_once)
    return _run(group, discard)  # type: ignore[no-any-return]


def first_of(
    calls: Mapping[str, Callable[[], T]],
    *,
    limit: Duration | None = None,
    reserve: Duration = 0,
    stagger: Duration = 0,
    discard: Callable[[T], object] | None = None,
) -> T:
    """Run `calls` as stages in threads, and return the first result. The others are stopped.

        reply = first_of({"primary": ask_primary, "backup": ask_backup}, stagger=0.2)

    Each starts `stagger` after the last, or as soon as one fails. It raises an `ExceptionGroup` if
    all fail, and `DeadlineExceeded` if their share, as in `all_of`, runs out. Either way it first
    waits for every call to end. `discard` is given each result that is not returned, such as that
    of a tie. Raises `ValueError` if there are no calls.
    """
    group = FirstOf(read_calls(calls, plain=True), Share(limit, reserve), stagger)
    return _run(group, discard)  # type: ignore[no-any-return]


async def all_of_async(
    calls: Mapping[str, Callable[[], Awaitable[T]]],
    *,
    limit: Duration | None = None,
    reserve: Duration = 0,
    optional: bool = False,
    at_once: int | None = None,
    discard: Callable[[T], object] | None = None,
) -> dict[str, T]:
    """Like `all_of`, for async functions, in asyncio or trio tasks. By default all run at once."""
    group = AllOf(read_calls(calls, plain=False), Share(limit, reserve), optional, at_once)
    return await _run_async(group, discard)  # type: ignore[no-any-return]


async def first_of_async(
    calls: Mapping[str, Callable[[], Awaitable[T]]],
    *,
    limit: Duration | None = None,
    reserve: Duration = 0,
    stagger: Duration = 0,
    discard: Callable[[T], object] | None = None,
) -> T:
    """Like `first_of`, for async functions, in asyncio or trio tasks."""
    group = FirstOf(read_calls(calls, plain=False), Share(limit, reserve), stagger)
    return await _run_async(group, discard)  # type: ignore[no-any-return]


def _run(group: Group, discard: Discard | None) -> Any:
    if discard is not None:
        require_plain_callable(discard, "discard")
    try:
        with group.scope():
            with group.running():
                run_in_threads(group)
            outcome = group.outcome()
        if discard is not None:
            discard_all(discard, group.take_results(returning=True))
    except BaseException:
        if discard is not None:
            discard_all(discard, group.take_results(returning=False))
        raise
    return outcome


async def _run_async(group: Group, discard: Discard | None) -> Any:
    if discard is not None:
        require_callable(discard, "discard")
    try:
        with group.scope():
            with group.running():
                await run_in_tasks(group)
            outcome = group.outcome()
        if discard is not None:
            await discard_all_async(discard, group.take_results(returning=True))
    except BaseException as error:
        if discard is not None and not isinstance(error, GeneratorExit):  # which cannot await
            await discard_all_async(discard, group.take_results(returning=False))
        raise
    return outcome
