"""Stopping a handler on asyncio, where to cancel the request's task at once would do harm.

- A task that awaits a thread would drop that thread's result or error.
- If the handler is in a child task, Django 5.2 would leave that running. Starlette would cancel it
  again at each await, so that it could not even cancel its query.
- An app that hears of a hang-up may cancel its handler itself, and would be cut short in that.
- After a commit, the app's response must reach the client.

No framework tells where its handler is, so after a stop this reads the frames that the task awaits.
`frameworks.LIBRARIES` declares what it reads. An unexpected frame counts as an ordinary await.
"""

import asyncio
import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, Self

from ..._blocks.block import current_block
from ..._blocks.wrapped import stop_behind
from ..._tasks.asyncio_cancels import context_of
from ..._tasks.awaits import awaiting
from ..._tasks.interrupter import Interrupter
from ..._tokens.errors import as_if_raised_in
from ..._tokens.lowlevel import ns_left
from ..._tokens.system import Countdown
from ..._tokens.token import CancellationToken, Cancelled

MOMENT = 0.025
"""The seconds that an app has to pass on what its handler gave, or to act on a hang-up."""

PATIENCE = 1.0
"""The seconds to end a `COMMIT`, to respond after a commit, or to clean up after `Interrupted`."""

_ANYIO_THREAD = ("anyio._backends._asyncio", "run_sync_in_worker_thread")
_ASGIREF_THREAD = ("asgiref.sync", "__call__")
_STARLETTE_CHILD = ("starlette.middleware.base", "call_next")
_STARLETTE_SEND = ("starlette.middleware.base", "send_no_error")
_STARLETTE_CLOSER = "close_recv_stream_on_response_sent"  # a second child, in older versions
_DJANGO_CHILD = ("django.core.handlers.asgi", "handle")  # in Django 5
_WAIT_IN_EXCEPT = {"anyio", "asyncio", "stopcard"}  # so what these have caught is no news


@dataclass
class _Handler:
    task: asyncio.Task[Any]  # the one to cancel: the request's own, or a child that it waits for
    frames: list[FrameType] = field(default_factory=list, compare=False)
    is_unstarted: bool = False
    is_shielded: bool = False
    is_committing: bool = False  # to cancel it would lose the outcome of a SQL `COMMIT`
    is_answering: bool = False  # its response or error is on its way from one task to another
    is_stopping: bool = False  # it has met plain `Cancelled`, and what it awaits is cleanup
    error: Exception | None = None  # one that it is handling, or cleaning up after
    thread: asyncio.Future[Any] | None = None  # the outcome of the thread that it awaits
    streams: list[Any] = field(default_factory=list)  # to each `BaseHTTPMiddleware` on the way


class Stopper:
    """Ends the handler of a request, while the interrupt of the request's task is put off."""

    def __init__(
        self, interrupter: Interrupter, has_committed: Callable[[float], bool], *, told: bool
    ) -> None:
        self._interrupter, self._token = interrupter, interrupter.token
        self._has_committed = has_committed
        self._task: asyncio.Task[Any] = interrupter.task
        self._guarded = self._task  # see `_keep_streams_open`
        self.is_working = True
        self.cancelled: asyncio.Task[Any] | None = None  # the child task, if it came to that
        self.stop: BaseException | None = None  # shows where a child was, as the parent's cannot
        self._work = asyncio.Task(self._stop(told), loop=self._task.get_loop())  # never eager

    @classmethod
    def if_needed(
        cls, interrupter: Interrupter, has_committed: Callable[[float], bool], *, told: bool
    ) -> Self | None:
        """`told` is whether the app was listening when the client hung up."""
        handler = _find_handler(interrupter.task, interrupter.token)
        if told and handler.thread is not None:
            # If the app cancels its await just as the thread stops, asyncio would log the stop.
            handler.thread.add_done_callback(_was_stopped)
        if handler == _Handler(interrupter.task) and not told and not has_committed(PATIENCE):
            return None
        return cls(interrupter, has_committed, told=told)

    def give_up(self) -> None:
        self._work.cancel()
        self.is_working, self.stop = False, None

    def is_echo(self, error: BaseException | None) -> bool:
        """Whether `error` is only the child's cancellation, which the request's task passes on."""
        ours = self.cancelled is not None and not self._task.cancelling()
        return ours and isinstance(error, asyncio.CancelledError)

    async def _stop(self, told: bool) -> None:
        while told:
            await asyncio.sleep(MOMENT)
            told = (await self._find()).task.cancelling() > 0
        handler = await self._find_when_ready()
        if handler.task is not self._task:
            await self._stop_child(handler)
        elif handler.is_stopping:
            self._interrupter.note_stop(self._token)  # which is the task's one interrupt
        self.is_working = False
        self._interrupter.deliver(patient=False)

    async def _stop_child(self, handler: _Handler) -> None:
        child = handler.task
        if not (handler.is_stopping or child.cancelling() or child.done()):
            self.stop = as_if_raised_in(reversed(handler.frames), Cancelled(self._token))
            self.stop.__context__, self.cancelled = handler.error, child
            child.cancel()
        await asyncio.wait([child])
        if not _was_stopped(child):
            await asyncio.sleep(MOMENT)
        elif self.stop is None and not child.cancelled():
            self.stop = child.exception()

    async def _find_when_ready(self) -> _Handler:
        """Let the handler leave a shield, have the outcome of a thread, and pass its own on."""
        handler, threads = await self._find(), 0
        while not handler.is_stopping:
            # A second thread may serialise the result of the first. A series would never end.
            if (thread := handler.thread) is not None and threads < 2:
                if await _ends_within(MOMENT, thread):  # else look again: it may call an async view
                    threads += 1
                    if _was_stopped(thread):
                        return _Handler(handler.task, is_stopping=True)
                    if threads == 1:
                        await _ends_within(MOMENT, handler.task)
            elif handler.is_shielded:
                await _ends_within(MOMENT, handler.task)
            else:
                break
            handler = await self._find_again(handler.task)
        patience = Countdown(PATIENCE)
        while self._needs_patience(handler) and patience.left():
            await _ends_within(MOMENT, handler.task)
            handler = await self._find_again(handler.task)
        if not handler.is_stopping and (handler.is_answering or handler.error is not None):
            await _ends_within(MOMENT, handler.task)
            return await self._find_again(handler.task)
        return handler

    def _needs_patience(self, handler: _Handler) -> bool:
        if handler.is_stopping or handler.task.done():
            return False
        cleans_up = handler.error is not None and is_stop(handler.error, self._token)
        return cleans_up or handler.is_committing or self._has_committed(PATIENCE)

    async def _find_again(self, task: asyncio.Task[Any]) -> _Handler:
        return _Handler(task) if task.done() else await self._find()

    async def _find(self) -> _Handler:
        # If an unstarted child were cancelled, anyio's coroutine would never be closed.
        while (handler := _find_handler(self._task, self._token)).is_unstarted:
            await asyncio.sleep(0)
        self._keep_streams_open(handler)
        return handler

    def _keep_streams_open(self, handler: _Handler) -> None:
        """Until the child ends, so that no `dispatch` takes its stop for a missing response."""
        if handler.task is not self._guarded:
            self._guarded, clones = handler.task, ExitStack()
            for stream in handler.streams:
                with suppress(Exception):  # the stream is closed already
                    clones.enter_context(stream.clone())
            handler.task.add_done_callback(lambda _: clones.close())


def is_stop(error: BaseException, token: CancellationToken) -> bool:
    """Whether `error` is nothing but the stop of `token`, however it is wrapped or grouped."""
    if isinstance(error, BaseExceptionGroup):
        return all(is_stop(each, token) for each in error.exceptions)
    return stop_behind(error, token) is not None


async def _ends_within(seconds: float, work: asyncio.Future[Any]) -> bool:
    await asyncio.wait([work], timeout=seconds)
    if ended := work.done():
        await asyncio.sleep(0)  # so that whoever awaits the work hears first
    return ended


def _was_stopped(work: asyncio.Future[Any]) -> bool:
    """Whether `work` has ended with a stop that `except Exception` cannot swallow."""
    return work.cancelled() or not isinstance(work.exception(), Exception | None)


def _find_handler(task: asyncio.Task[Any], token: CancellationToken) -> _Handler:
    is_unstarted = not task.done() and not getattr(task.get_coro(), "cr_suspended", True)
    is_shielded = ns_left(context_of(task).copy().run(current_block).token) != 0
    handler = _Handler(task, is_unstarted=is_unstarted, is_shielded=is_shielded)
    for coroutine, frame in awaiting(task.get_coro()):
        held = gc.get_referents(coroutine)  # an exception in hand comes last
        handler.frames.append(frame)
        handler.is_stopping |= any(type(x) is Cancelled and x.came_through(token) for x in held)
        module, names = frame.f_globals.get("__name__", ""), frame.f_locals
        if isinstance(held[-1], Exception) and module.partition(".")[0] not in _WAIT_IN_EXCEPT:
            handler.error = held[-1]
        place = module, frame.f_code.co_name
        handler.is_committing |= module.startswith("stopcard.patching.") and "commit" in place[1]
        if place == _ANYIO_THREAD and not names.get("abandon_on_cancel", names.get("cancellable")):
            handler.thread = names.get("future")
        elif place == _ASGIREF_THREAD and getattr(names.get("self"), "_thread_sensitive", False):
            if inner := names.get("task_context"):  # to which asgiref passes a cancellation on
                return replace(_find_handler(inner[0], token), task=task)
            handler.thread = next((x for x in held if asyncio.isfuture(x) and x is not task), None)
        elif place == _DJANGO_CHILD and len(names.get("tasks", ())) == 2:
            _listener, view = names["tasks"]
            return _find_handler(view, token)  # even if it has ended, until Django has heard so
        elif place == _STARLETTE_CHILD and "send_stream" in names:
            children = [each for each in _app_tasks(names.get("task_group")) if each is not task]
            if len(children) == 1 and not children[0].done():
                handler = _find_handler(children[0], token)
                handler.streams.append(names["send_stream"])
                return handler
            handler.is_answering = all(child.done() for child in children)
        elif place == _STARLETTE_SEND:
            handler.is_answering = True
    return handler


def _app_tasks(group: Any) -> Iterator[asyncio.Task[Any]]:
    """The tasks of a `BaseHTTPMiddleware`'s group. Before anyio 4.1, its cancel scope has them."""
    owner = group if hasattr(group, "_tasks") else getattr(group, "cancel_scope", None)
    for task in getattr(owner, "_tasks", ()):
        if all(frame.f_code.co_name != _STARLETTE_CLOSER for _, frame in awaiting(task.get_coro())):
            yield task
