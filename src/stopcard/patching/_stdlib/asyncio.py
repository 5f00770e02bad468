"""Calls that run an event loop: `asyncio.run`, `Runner.run` and `run_until_complete`."""

import sys
import types
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from inspect import isawaitable
from traceback import walk_stack
from typing import Any, TypeVar

from ..._blocks.block import BORROWED, Block, current_block, make_current, raise_in_place_of
from ..._blocks.scope import scope, shield
from ..._tasks.running import running_loop
from ..._tokens.arguments import close_unstarted
from ..._tokens.lowlevel import request_of
from ..._tokens.token import Cancelled, Interrupted
from .._calls import Calls
from .._install import Function, Library, Patch
from .._stoppable import stoppable_throughout

T = TypeVar("T")


def _run(original: Function) -> Function:
    def run(runner: Any, coro: Any, **options: Any) -> Any:
        # A runner keeps the context of its first use, and so would stay in that block.
        if runner._context is not None and running_loop() is None:
            runner._context.run(make_current, current_block())
        is_accepted = _is_coroutine(coro) or (sys.version_info >= (3, 14) and isawaitable(coro))
        if not is_accepted or (calls := stoppable_throughout()) is None:
            return original(runner, coro, **options)
        return _run_interrupted(calls, partial(original, runner, **options), coro)

    return run


def _run_until_complete(original: Function) -> Function:
    def run_until_complete(loop: Any, future: Any) -> Any:
        if (calls := stoppable_throughout()) is None or running_loop() or _is_under_a_runner():
            return original(loop, future)
        if sys.modules["asyncio"].isfuture(future):
            if not future.done() and future.get_loop() is loop and not loop.is_closed():
                return _wait_for_future(calls, partial(original, loop), future)
        elif _is_coroutine(future) or isawaitable(future):
            return _run_interrupted(calls, partial(original, loop), future)
        return original(loop, future)

    return run_until_complete


def _is_coroutine(value: object) -> bool:
    """By asyncio's test, which is wider than that of `inspect`."""
    return bool(sys.modules["asyncio"].iscoroutine(value))


def _is_under_a_runner() -> bool:
    """A `Runner` must see its interrupted task to the end, and then the other tasks."""
    frames = walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "asyncio.runners" for frame, _ in frames)


def _wait_for_future(calls: Calls, run: Function, future: Any) -> Any:
    """A stop leaves `future` running. `loop.stop` could come late, and end the loop's next run."""
    loop = future.get_loop()
    over = loop.create_future()

    def end(_: object = None) -> None:
        if not over.done():
            over.set_result(None)

    future.add_done_callback(end)
    try:
        calls.run(loop.call_soon_threadsafe, end, run, (over,))
    finally:
        future.remove_done_callback(end)
    return future.result()


def _run_interrupted(calls: Calls, run: Function, awaitable: Awaitable[T]) -> Any:
    main = interrupted(calls, awaitable)
    try:
        return as_blocking_call(calls, partial(run, main))
    except RuntimeError:
        if not main.cr_suspended:  # type: ignore[attr-defined]
            main.close()  # the loop has refused it, and only `awaitable` is the user's to await
        raise


def as_blocking_call(calls: Calls, wait: Callable[[], T]) -> T:
    """Return `wait()`, which blocks until an `interrupted` task ends.

    The task's awaits raise plain `Cancelled`. To its caller, an expiry is a failed call.
    """
    try:
        return wait()
    except Cancelled as stop:
        request = request_of(calls.token)
        is_own_expiry = request and request.is_expiry and stop.came_through(calls.token)
        if is_own_expiry and not isinstance(stop, Interrupted):
            raise calls.stop() from stop
        raise


async def interrupted(calls: Calls, awaitable: Awaitable[T]) -> T:
    """Await `awaitable` in a new task, on behalf of a thread's call that belongs to `calls`."""
    try:
        with _block_for(calls):
            # Python 3.11 takes a plain generator for a coroutine, although `await` does not.
            return await types.coroutine(lambda: awaitable)()
    finally:
        close_unstarted(awaitable)


def _block_for(calls: Calls) -> AbstractContextManager[object]:
    if calls.is_cleanup:
        return _cleaning_up(calls)
    return scope(calls.token) if current_block().interrupts else _past_a_quiet_block(calls)


@contextmanager
def _cleaning_up(calls: Calls) -> Iterator[None]:
    try:
        with shield(None), scope(calls.token):
            yield
    except Cancelled as stop:
        if stop.came_through(calls.token):
            raise calls.stop() from None
        raise


@contextmanager
def _past_a_quiet_block(calls: Calls) -> Iterator[None]:
    """Not a `scope`, which would interrupt for the block with `interrupt=False` too."""
    calls.check()
    around = current_block()
    outer = Block(BORROWED, calls.token, around, around.boundary)
    inner = Block(BORROWED, around.token, outer, around.boundary, interrupts=False)
    try:
        yield
    except BaseException as error:
        raise_in_place_of(error, outer.leave(inner.leave(error)))
        raise
    raise_in_place_of(None, outer.leave(inner.leave(None)))


_UVLOOP = Library("uvloop", oldest="0.17", otherwise="run_until_complete will not be stopped")

PATCHES = [
    Patch("asyncio.runners:Runner.run", _run),
    Patch("asyncio.base_events:BaseEventLoop.run_until_complete", _run_until_complete),
    *_UVLOOP.patches(Patch("uvloop:Loop.run_until_complete", _run_until_complete)),
]
