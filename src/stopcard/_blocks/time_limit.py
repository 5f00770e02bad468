"""`time_limit`: a limit on one block or, as a decorator, on each call. Stages decorate so too."""

import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial, wraps
from types import CoroutineType, TracebackType
from typing import Any, ParamSpec, TypeVar

from .._tokens.arguments import NOT_RUN_YET, require_callable, require_name
from .._tokens.async_with import AsyncWith
from .._tokens.durations import MILLISECOND, SECOND, Duration, show, to_ns
from .._tokens.errors import DeadlineExceeded, expiry
from .._tokens.lowlevel import overrun_ns
from .._tokens.token import NEVER, CancellationToken
from .block import (
    BORROWED,
    LIMIT,
    OPEN,
    RAN_OUT,
    Block,
    blocking_is_patched,
    last_entered,
    starting_block,
)

P = ParamSpec("P")
T = TypeVar("T")

_INTERRUPTS = True  # CPython makes an instance faster if every argument is given by position


class time_limit(AsyncWith):  # noqa: N801
    """Stop a block, or each call of a function, after `limit` seconds. None is no limit.

        with time_limit(5):
            await fetch()

        @time_limit(5)
        def load(): ...

    It stops any await, `check()` and stopcard's waits and, after `patch_blocking()`, blocking calls
    too. It raises `DeadlineExceeded` then, or if the block merely ends late. A limit further out
    still applies, and raises at its own block. Entry gives the block's token. As a decorator it
    raises `TypeError` for a generator.
    """

    __slots__ = ("_block", "_given", "_limit", "_name")

    def __init__(self, limit: Duration | None, name: str | None = None) -> None:
        self._given = limit
        self._limit = None if limit is None else to_ns(limit, "limit")
        self._name = name if name is None else require_name(name)
        self._block: Block | None = None

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        """Decorate a function or a method, sync or async. Each call has the limit afresh."""
        return decorate(function, partial(time_limit, self._given, self._name))  # type: ignore[no-any-return]

    def __enter__(self) -> CancellationToken:
        if self._block is not None:
            raise RuntimeError("this limit is open already: call time_limit() for each block")
        if (outer := last_entered()).state is not OPEN:
            outer = starting_block()
        token, limit = outer.token, self._limit
        if token is not NEVER:
            token.check()
        if limit is None:
            self._block = Block(BORROWED, token, outer, outer.boundary)
            return token
        if limit <= 0:
            raise self._expiry("")
        token = CancellationToken(() if token is NEVER else (token,), None, limit)
        self._block = Block(LIMIT, token, outer, outer.boundary, (), _INTERRUPTS)
        return token

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        block, self._block = self._block, None
        if block is None:
            raise RuntimeError("this limit is not open")
        if (leaving := block.leave(error, block.token._clock.now_ns())) is not None:
            if block.state is RAN_OUT:
                raise self._expiry(explain_ending(block)) from leaving
            if leaving is not error:
                raise leaving

    def _expiry(self, more: str) -> DeadlineExceeded:
        limit = max(0, self._limit or 0) / SECOND
        name = "" if self._name is None else f" {self._name!r}"
        return expiry(f"the time limit{name} of {show(limit)} ran out{more}", self._name, limit)


def explain_ending(block: Block) -> str:
    """What to add to the message of a block that has just run out."""
    if block.commit is not None:
        return f"; {block.commit}"
    return explain_overrun(overrun_ns(block.token, block.token.clock.now_ns()))


def explain_overrun(overrun: int) -> str:
    if overrun < 250 * MILLISECOND:
        return ""
    text = f"; the work went on for {show(overrun / SECOND)} past the limit"
    if not blocking_is_patched():
        text += " (to stop blocking calls too, call stopcard.patching.patch_blocking() at start-up)"
    return text


_LAZY = (*NOT_RUN_YET, AbstractContextManager, AbstractAsyncContextManager)


def decorate(function: Any, new_block: Callable[[], AbstractContextManager[object, Any]]) -> Any:
    """`function`, sync or async, with each call inside a `new_block()`."""
    if isinstance(function, staticmethod | classmethod):
        return type(function)(decorate(function.__func__, new_block))
    require_callable(function, "the decorated function")
    if isinstance(function, type):
        raise TypeError(f"{function!r} is a class: decorate its methods")
    if _is_generator(function):
        raise _generator_error(function)
    # Another decorator may have hidden what kind of function this is.
    hides_generator = _is_generator(inspect.unwrap(function))

    async def in_a_task(*args: Any, **kwargs: Any) -> Any:
        with new_block():
            return await function(*args, **kwargs)

    def plainly(*args: Any, **kwargs: Any) -> Any:
        with new_block():
            result = function(*args, **kwargs)
            if type(result) is CoroutineType:
                result.close()
                raise _coroutine_error(function)
            if hides_generator and isinstance(result, _LAZY):
                raise _generator_error(function)
            return result

    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    return wraps(function)(in_a_task if is_async else plainly)


def _is_generator(function: object) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def _coroutine_error(function: object) -> TypeError:
    return TypeError(
        f"{function!r} returned a coroutine, which would run with no limit: put this decorator "
        "directly on the async function"
    )


def _generator_error(function: object) -> TypeError:
    return TypeError(
        f"{function!r} is a generator, which would run with no limit: iterate it inside a "
        "`with` block, or with guard()"
    )
