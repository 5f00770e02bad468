"""`to_thread`, on the thread pool of whichever framework is running."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from types import CoroutineType
from typing import Any, ParamSpec, TypeVar

from ..._blocks.block import note_interruption, own_interrupter
from ..._blocks.current import current_token, note_stop
from ..._blocks.scope import shield
from ..._blocks.wrapped import stop_behind
from ..._tasks.loop import Loop
from ..._tasks.running import require_loop
from ..._tokens.errors import errors_in
from ..._tokens.source import CancellationSource
from ..._tokens.token import CancellationToken, Interrupted
from .jobs import Job

P = ParamSpec("P")
T = TypeVar("T")


async def to_thread(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `fn` on a thread of asyncio's or trio's own pool, under the current token.

    The token that `fn` sees is also requested if the framework cancels the task. Either way this
    waits until `fn` has ended, and a call that is still queued never starts. Raises `Cancelled`
    then, whatever `fn` raises, and `TypeError` if `fn` is async.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {fn!r}")
    token, loop = current_token(), require_loop()
    token.check()
    if (interrupter := own_interrupter()) is not None:
        interrupter.watch_token()  # or each call would make the token's links and timer anew
    source = CancellationSource()
    job: Job[T] = Job(source.token)
    work = partial(job.run, copy_context(), partial(fn, *args, **kwargs))
    run, outwait = _ASYNCIO if hasattr(loop.native, "call_soon") else _TRIO
    with shield(None):  # a stop comes back through the worker, so a result is never dropped
        try:
            await run(loop, job, work)
        except BaseException as error:
            cancelled = job.cancel()
            source.cancel(f"abandoned after {type(error).__name__}")
            if not cancelled and not isinstance(error, GeneratorExit):
                finished = CancellationSource()
                job.add_done_callback(finished.cancel)
                await outwait(finished.token)
                if (failure := errors_in(job.exception())) is not None:
                    raise error from failure
            raise
    try:
        result = job.result()
    except BaseException as error:
        # The thread's stop counts as the block's interrupt, as if a call in the task had raised it.
        if isinstance(stop := stop_behind(error, token), Interrupted):
            note_interruption(stop)
        elif stop is not None:
            note_stop(token)
        raise
    if isinstance(result, CoroutineType):
        result.close()
        raise TypeError("fn is async: await it, in place of passing it to to_thread")
    return result


def _queue(job: Job[Any], *, withdraw: Callable[[], object]) -> None:
    job.add_done_callback(lambda _: job.refused and withdraw())
    job.queue()


async def _run_on_asyncio(loop: Loop, job: Job[Any], work: Callable[[], None]) -> None:
    task = loop.current_task()
    cancels = task.cancelling()
    queued = loop.native.run_in_executor(None, work)
    _queue(job, withdraw=lambda: loop.call_soon(queued.cancel))
    try:
        await queued
    except BaseException:
        if not (queued.cancelled() and job.refused and task.cancelling() == cancels):
            raise


async def _outwait_asyncio(done: CancellationToken) -> None:
    import asyncio

    try:
        await done.wait_async()
    except asyncio.CancelledError as error:
        latest = error  # anyio knows its own by the message, and sends it again and again
        while not done.requested:
            try:
                await done.wait_async()
            except asyncio.CancelledError as again:
                latest = again
        raise latest from None


async def _run_on_trio(loop: Loop, job: Job[Any], work: Callable[[], None]) -> None:
    import trio

    with trio.CancelScope() as waiting:
        _queue(job, withdraw=lambda: loop.call_soon(waiting.cancel))
        await trio.to_thread.run_sync(work, abandon_on_cancel=True)


async def _outwait_trio(done: CancellationToken) -> None:
    import trio

    with trio.CancelScope(shield=True):
        await done.wait_async()


_ASYNCIO = (_run_on_asyncio, _outwait_asyncio)
_TRIO = (_run_on_trio, _outwait_trio)
