"""`asyncio.run`, and whatever else runs its main task with an `asyncio.Runner`."""

from collections.abc import Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager
from inspect import iscoroutine
from typing import Any

from ..._blocks.block import BORROWED, Block, current_block, make_current
from ..._blocks.scope import scope
from ..._blocks.shield import shield
from ..._tasks.running import running_loop
from ..._tokens.token import Cancelled
from .._calls import Calls
from .._install import Function, Patch
from .._stoppable import stoppable_throughout


def _run(original: Function) -> Function:
    def run(runner: Any, coro: Any, **options: Any) -> Any:
        # A runner keeps the context of its first use, and so would stay in that block.
        if runner._context is not None and running_loop() is None:
            runner._context.run(make_current, current_block())
        if not iscoroutine(coro) or (calls := stoppable_throughout()) is None:
            return original(runner, coro, **options)
        main = interrupted(calls, coro)
        try:
            return original(runner, main, **options)
        except RuntimeError:
            if not main.cr_suspended:  # type: ignore[attr-defined]
                main.close()  # the runner has refused it, and only `coro` is the user's to await
            raise

    return run


async def interrupted(calls: Calls, coro: Coroutine[Any, Any, Any]) -> Any:
    """Await `coro` in a new task, on behalf of a thread's call that belongs to `calls`."""
    try:
        with _block_for(calls):
            return await coro
    finally:
        coro.close()  # in case it never began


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
        if (leaving := outer.leave(inner.leave(error))) is not error and leaving is not None:
            raise leaving  # noqa: B904 (`from None` would hide the await that was interrupted)
        raise
    outer.leave(inner.leave(None))


PATCHES = [Patch("asyncio.runners:Runner.run", _run)]
