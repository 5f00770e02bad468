"""Stopping a handler on asyncio, where to cancel the request's task at once would do harm.

- A task that awaits a thread would drop that thread's result or error.
- If the handler is in a child task, Django 5.2 would leave that running. Starlette would cancel it
  again at each await, so that it could not even cancel its query.
- An app that hears of a hang-up may cancel its handler itself, and would be cut short in that.
"""

import asyncio
from contextlib import ExitStack, suppress
from types import TracebackType
from typing import Any

from ..._tasks.interrupter import Interrupter
from ..._tokens.token import Cancelled
from .awaits import Handler, find_handler

MOMENT = 0.025
"""The seconds that an app has to pass on what its handler gave, or to act on a hang-up."""


class Stopper:
    """Ends the handler of a request, while the interrupt of the request's task is put off."""

    def __init__(self, interrupter: Interrupter, *, told: bool) -> None:
        """`told` is whether the app was listening when the client hung up."""
        self._interrupter, self._token = interrupter, interrupter.token
        self._task: asyncio.Task[Any] = interrupter.task
        self._guarded = self._task  # see `_keep_streams_open`
        self.is_working = True
        self.cancelled: asyncio.Task[Any] | None = None  # the child task, if it came to that
        self.stop: BaseException | None = None  # shows where a child was, as the parent's cannot
        self.error: Exception | None = None  # the one that the handler had in hand
        self._work = asyncio.Task(self._stop(told), loop=self._task.get_loop())  # never eager

    @staticmethod
    def is_needed(interrupter: Interrupter) -> bool:
        """Whether the handler is anywhere but at an ordinary await of the request's task."""
        return find_handler(interrupter.task, interrupter.token) != Handler(interrupter.task)

    def give_up(self) -> None:
        self._work.cancel()
        self.is_working, self.stop = False, None

    def is_echo(self, error: BaseException) -> bool:
        """Whether `error` is only the child's cancellation, which the request's task passes on."""
        ours = self.cancelled is not None and not self._task.cancelling()
        return ours and isinstance(error, asyncio.CancelledError)

    async def _stop(self, told: bool) -> None:
        while told:
            await asyncio.sleep(MOMENT)
            told = (await self._find()).task.cancelling() > 0
        handler = await self._find_when_ready()
        self.error = handler.error
        if handler.task is not self._task:
            await self._stop_child(handler)
        elif handler.is_stopping:
            self._interrupter.note_stop(self._token)  # which is the task's one interrupt
        self.is_working = False
        self._interrupter.deliver(patient=False)

    async def _stop_child(self, handler: Handler) -> None:
        child = handler.task
        if not (handler.is_stopping or child.cancelling() or child.done()):
            self.stop, self.cancelled = self._stop_at(handler), child
            child.cancel()
        await asyncio.wait([child])
        if not _was_stopped(child):
            await asyncio.sleep(MOMENT)
        elif self.stop is None and not child.cancelled():
            self.stop = child.exception()

    async def _find_when_ready(self) -> Handler:
        """Let the handler leave a shield, have the outcome of a thread, and pass its own on."""
        handler, threads = await self._find(), 0
        while not handler.is_stopping:
            # A second thread may serialise the result of the first. A series would never end.
            if (thread := handler.thread) is not None and threads < 2:
                if await _ends_in_a_moment(thread):  # else look again: it may call an async view
                    threads += 1
                    if _was_stopped(thread):
                        return Handler(handler.task, is_stopping=True)
                    if threads == 1:
                        await _ends_in_a_moment(handler.task)
            elif handler.is_shielded:
                await _ends_in_a_moment(handler.task)
            else:
                break
            handler = await self._find_again(handler.task)
        if not handler.is_stopping and (handler.is_answering or handler.error is not None):
            await _ends_in_a_moment(handler.task)
            return await self._find_again(handler.task)
        return handler

    async def _find_again(self, task: asyncio.Task[Any]) -> Handler:
        return Handler(task) if task.done() else await self._find()

    async def _find(self) -> Handler:
        handler = find_handler(self._task, self._token)
        while handler.is_unstarted:  # if it were cancelled, anyio's coroutine would never be closed
            await asyncio.sleep(0)
            handler = find_handler(self._task, self._token)
        self._keep_streams_open(handler)
        return handler

    def _keep_streams_open(self, handler: Handler) -> None:
        """Until the child ends, so that no `dispatch` takes its stop for a missing response."""
        if handler.task is not self._guarded:
            self._guarded, clones = handler.task, ExitStack()
            for stream in handler.streams:
                with suppress(Exception):  # it is closed already
                    clones.enter_context(stream.clone())
            handler.task.add_done_callback(lambda _: clones.close())

    def _stop_at(self, handler: Handler) -> Cancelled:
        """The stop as if it had been raised in the handler."""
        stop = Cancelled(self._token)
        for frame in reversed(handler.frames):
            place = frame, frame.f_lasti, frame.f_lineno
            stop.__traceback__ = TracebackType(stop.__traceback__, *place)
        return stop


async def _ends_in_a_moment(work: asyncio.Future[Any]) -> bool:
    await asyncio.wait([work], timeout=MOMENT)
    if ended := work.done():
        await asyncio.sleep(0)  # so that whoever awaits it hears first
    return ended


def _was_stopped(work: asyncio.Future[Any]) -> bool:
    error = asyncio.CancelledError() if work.cancelled() else work.exception()
    stops = Cancelled, asyncio.CancelledError
    return error is not None and BaseExceptionGroup("", [error]).subgroup(stops) is not None
