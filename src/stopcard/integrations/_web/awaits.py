"""Where a request's handler is, found by following what its asyncio task awaits.

No framework tells, so this reads the frames of five of their functions. It runs only after a stop,
and takes a frame that is not as expected for an ordinary await.
"""

import gc
from asyncio import Future, Task
from collections.abc import Iterator
from contextvars import Context
from dataclasses import dataclass, field, replace
from types import AsyncGeneratorType, CoroutineType, FrameType
from typing import Any

from ..._blocks.block import current_block
from ..._tokens.lowlevel import ns_left
from ..._tokens.token import CancellationToken, Cancelled
from .errors import apps_error

_ANYIO_THREAD = ("anyio._backends._asyncio", "run_sync_in_worker_thread")
_ASGIREF_THREAD = ("asgiref.sync", "__call__")
_STARLETTE_CHILD = ("starlette.middleware.base", "call_next")
_STARLETTE_SEND = ("starlette.middleware.base", "send_no_error")
_DJANGO_CHILD = ("django.core.handlers.asgi", "handle")  # before Django 6


@dataclass
class Handler:
    task: Task[Any]
    """The one to cancel: the request's own, or a child that it only waits for."""

    frames: list[FrameType] = field(default_factory=list, compare=False)

    is_unstarted: bool = False

    is_shielded: bool = False

    is_answering: bool = False
    """Its response or error is on its way from one task to another."""

    is_stopping: bool = False
    """It has met the stop by itself, and what it awaits is cleanup."""

    error: Exception | None = None
    """One that it is handling, or cleaning up after."""

    thread: Future[Any] | None = None
    """The outcome of the thread that it awaits."""

    streams: list[Any] = field(default_factory=list)
    """Those through which each `BaseHTTPMiddleware` on the way expects the response."""


def find_handler(task: Task[Any], token: CancellationToken) -> Handler:
    is_unstarted = not task.done() and not getattr(task.get_coro(), "cr_suspended", True)
    handler = Handler(task, is_unstarted=is_unstarted, is_shielded=_is_shielded(task))
    for frame, held in _suspended(task):
        handler.frames.append(frame)
        handler.is_stopping |= any(type(x) is Cancelled and x.came_through(token) for x in held)
        if isinstance(held[-1], Exception):
            handler.error = apps_error(held[-1]) or handler.error
        place, names = (frame.f_globals.get("__name__"), frame.f_code.co_name), frame.f_locals
        if place == _ANYIO_THREAD and not names.get("abandon_on_cancel", True):
            handler.thread = names.get("future")
        elif place == _ASGIREF_THREAD and getattr(names.get("self"), "_thread_sensitive", False):
            if inner := names.get("task_context"):  # to which asgiref passes a cancellation on
                return replace(find_handler(inner[0], token), task=task)
            handler.thread = names.get("exec_coro")
        elif place == _DJANGO_CHILD and len(names.get("tasks", ())) == 2:
            _listener, view = names["tasks"]
            return find_handler(view, token)  # even if it has ended, until Django has heard of that
        elif place == _STARLETTE_CHILD and "send_stream" in names:
            children = [*getattr(names.get("task_group"), "_tasks", ())]
            if len(children) == 1 and not children[0].done():
                handler = find_handler(children[0], token)
                handler.streams.append(names["send_stream"])
                return handler
            handler.is_answering = all(child.done() for child in children)
        elif place == _STARLETTE_SEND:
            handler.is_answering = True
    return handler


def _is_shielded(task: Task[Any]) -> bool:
    """Whether the request's stop does not reach the block that `task` is in."""
    # Before Python 3.12, a task has no `get_context`.
    context = next((x for x in gc.get_referents(task) if type(x) is Context), None)
    return context is not None and ns_left(context.copy().run(current_block).token) != 0


def _suspended(task: Task[Any]) -> Iterator[tuple[FrameType, list[object]]]:
    """Each frame from the outermost, with what it holds. An exception in hand comes last."""
    awaited: Any = task.get_coro()
    while awaited is not None:
        held = gc.get_referents(awaited)
        if type(awaited) is CoroutineType:
            frame, awaited = awaited.cr_frame, awaited.cr_await
        elif type(awaited) is AsyncGeneratorType:
            frame, awaited = awaited.ag_frame, awaited.ag_await
        else:  # a step of an async generator, such as a dependency, has no attribute for it
            frame, awaited = None, next((x for x in held if type(x) is AsyncGeneratorType), None)
        if frame is not None:
            yield frame, held
