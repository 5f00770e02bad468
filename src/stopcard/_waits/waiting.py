"""Waiting for time, a future or a coroutine."""

from collections.abc import Awaitable
from sys import modules
from typing import Any, Protocol, TypeVar

from .._blocks.block import note_raised, own_interrupter
from .._blocks.current import with_current
from .._tasks.running import require_loop
from .._tasks.wait import TaskWait
from .._tokens.arguments import close_unstarted
from .._tokens.changes import cancel
from .._tokens.durations import Duration, to_ns
from .._tokens.lowlevel import ns_left, raise_stop
from .._tokens.token import NEVER, CancellationToken, Cancelled, require_token
from .._tokens.wait import Wait
from .guard import Take

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


def sleep(delay: Duration, token: CancellationToken | None = None) -> None:
    """Like `time.sleep`, but a stop of the current token, or of `token`, raises `Cancelled`."""
    ns, token = to_ns(delay, "delay"), with_current(token)
    token.check()
    if ns is None or ns > 0:
        Wait(token, token.clock, ns).block()
        _finish(token)


async def sleep_async(delay: Duration, token: CancellationToken | None = None) -> None:
    """Like `sleep`, in an asyncio or trio task. Even with no delay, it lets other tasks run."""
    ns, token = to_ns(delay, "delay"), with_current(token)
    token.check()
    wait = TaskWait(token, token.clock, ns)
    await (require_loop().pause(0) if wait.patience() == 0 else wait.suspend(own_interrupter()))
    _finish(token)


def _finish(token: CancellationToken) -> None:
    if ns_left(token) == 0:  # not `check`, since the wait has been one checkpoint already
        raise_stop(token)


class Future(Protocol[T_co]):
    """A `concurrent.futures.Future`, whose own module would import `logging`."""

    def result(self, timeout: float | None = None) -> T_co: ...
    def done(self) -> bool: ...
    def add_done_callback(self, fn: Any, /) -> None: ...


def result_of(future: Future[T], token: CancellationToken | None = None) -> T:
    """Wait for a `concurrent.futures.Future`, and return its result or raise its error.

    Raises `Cancelled` if the token is requested before the start, or before the result arrives.
    The future is then left running: it has its own owner.
    """
    if not _is_thread_future(future):
        hint = ": await result_of_async() for that" if hasattr(future, "__await__") else ""
        close_unstarted(future)
        raise TypeError(f"future must be a concurrent.futures.Future, not {future!r}{hint}")
    token = with_current(token)
    token.check()
    if not future.done():
        Wait(token, token.clock, done=_done_token(future)).block()
        if not future.done():
            raise_stop(token)
    return _result(future)


async def result_of_async(
    awaitable: Awaitable[T] | Future[T], token: CancellationToken | None = None
) -> T:
    """Like `result_of`, in an asyncio or trio task, for a future of either kind or any awaitable.

    On a stop, a future or task is left running. A coroutine belongs to the wait, and is cancelled.
    """
    source: Any = awaitable
    if hasattr(source, "add_done_callback"):
        return await _future_result(source, with_current(token))  # type: ignore[no-any-return]
    if not hasattr(source, "__await__"):
        hint = ": call it, and pass what it returns" if callable(source) else ""
        raise TypeError(f"awaitable must be a future or a coroutine, not {source!r}{hint}")
    try:
        with Take(NEVER if token is None else require_token(token, "token"), None):
            return await source  # type: ignore[no-any-return]
    finally:
        close_unstarted(source)


async def _future_result(future: Any, token: CancellationToken) -> Any:
    token.check()
    if not future.done():
        if _is_thread_future(future):
            await TaskWait(token, token.clock, done=_done_token(future)).suspend(own_interrupter())
        else:
            wait = TaskWait(token, token.clock, done=NEVER)
            future.add_done_callback(wait.wake_in_loop)
            try:
                await wait.suspend(own_interrupter())
            finally:
                future.remove_done_callback(wait.wake_in_loop)
        if not future.done():
            raise_stop(token)
    return _result(future)


def _result(future: Future[T]) -> T:
    try:
        return future.result()
    except Cancelled as stop:  # the job was stopped first
        note_raised(stop)
        raise


def _is_thread_future(future: object) -> bool:
    futures = modules.get("concurrent.futures")  # without which there can be no such future
    return futures is not None and isinstance(future, futures.Future)


def _done_token(future: Future[Any]) -> CancellationToken:
    """A token that is requested when `future` is done.

    Such a future never lets go of a callback, so all the waits on it share this one.
    """
    fresh = CancellationToken(())
    done: CancellationToken = vars(future).setdefault("_stopcard_done", fresh)
    if done is fresh:
        future.add_done_callback(lambda _: cancel(done, "done"))
    return done
