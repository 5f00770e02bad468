"""Hearing of an ASGI client's disconnect while the app is not listening.

A disconnect comes through `receive`, behind the request's body. So a task reads ahead, and the app
takes what that task has read. The task is the only caller of the server's `receive`, and is not
cancelled before the app has ended, since a cancelled `receive` can lose a message.
"""

from __future__ import annotations

import asyncio
import sys
from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping
from contextvars import copy_context
from typing import Any

from stopcard import Cancelled, check

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]

_READ_AHEAD = 64 * 1024  # bytes; the last message that is read may go beyond it
_PATIENCE = 0.01  # seconds; on asyncio, a request that ends sooner never pays for a task


class Inbox:
    """One request's `receive`, which calls `on_disconnect` as soon as it hears of one."""

    __slots__ = (
        "_changed",
        "_closed",
        "_context",
        "_end",  # the disconnect or the error that comes after all the messages
        "_held",
        "_messages",
        "_on_disconnect",
        "_reader",
        "_receive",
        "_timer",
        "_trio",
    )

    def __init__(self, receive: Receive, on_disconnect: Callable[[], object], ahead: bool) -> None:
        """Unless `ahead`, nothing is read before the app's own first read."""
        self._receive = receive
        self._on_disconnect = on_disconnect
        self._context = copy_context()  # the reader is outside the scopes of the app
        self._trio: Any = None if asyncio_task() else sys.modules["trio"]
        self._closed = False
        self._reader: asyncio.Task[None] | Any = None  # on trio, its cancel scope
        self._timer: asyncio.TimerHandle | None = None
        if ahead and self._trio:
            self._start()
        elif ahead:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(_PATIENCE, self._start, context=self._context)

    async def receive(self) -> Message:
        if self._reader is None:
            if self._closed:
                return await self._receive()
            self._start()
        while not self._messages:
            if isinstance(self._end, BaseException):
                raise self._end
            if self._end is not None:
                check()  # or the app could take the stop for a broken request
                return self._end
            await self._changed.wait()
        message = self._messages.popleft()
        self._held -= _weight(message)
        self._notify()
        return message

    def close(self) -> None:
        """Stop reading, now that the app has ended."""
        self._closed = True
        if self._timer is not None:
            self._timer.cancel()
        if self._reader is not None:
            self._reader.cancel()

    def _start(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._messages: deque[Message] = deque()
        self._held = 0
        self._end: Message | BaseException | None = None
        self._changed = (self._trio or asyncio).Event()
        context = self._context.copy()
        if self._trio:
            # Not in a nursery, which would wrap the app's errors in a group.
            self._reader = self._trio.CancelScope()
            self._trio.lowlevel.spawn_system_task(self._read_on_trio, context=context)
        else:
            self._reader = asyncio.create_task(self._read(), context=context)

    async def _read_on_trio(self) -> None:
        scope: Any = self._reader
        with scope:
            await self._read()

    async def _read(self) -> None:
        end: Message | BaseException = {"type": "http.disconnect"}
        try:
            while not self._closed:
                if self._held >= _READ_AHEAD:
                    await self._changed.wait()
                elif (message := await self._receive())["type"] == "http.disconnect":
                    end = message
                    self._on_disconnect()
                    break
                else:
                    self._messages.append(message)
                    self._held += _weight(message)
                    self._notify()
        except (Exception, Cancelled, BaseExceptionGroup) as error:
            end = error  # for the app, which would have met it by reading
        finally:
            self._end = end
            self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = type(self._changed)()  # trio's events cannot be cleared


def _weight(message: Message) -> int:
    return len(message.get("body", b"")) + 256  # an empty message takes memory too


def asyncio_task() -> asyncio.Task[Any] | None:
    """The calling task, or None on trio."""
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None
