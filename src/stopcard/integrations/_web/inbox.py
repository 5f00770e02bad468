"""Hearing of an ASGI client's disconnect while the app is not listening.

A disconnect comes through `receive`, behind the request's body. So a task reads ahead, and the app
takes what that task has read. The task is the only caller of the server's `receive`, and is not
cancelled before the app has ended, since a cancelled `receive` can lose a message.
"""

import asyncio
import sys
from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping
from contextvars import copy_context
from typing import Any

from stopcard import Cancelled, check

from ..._tasks.running import running_loop

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]

_READ_AHEAD = 64 * 1024  # bytes; the last message that is read may go beyond it


class Inbox:
    """One request's `receive`, which calls `on_disconnect` as soon as it hears of one.

    Its argument `told` says whether the app is listening, and so hears of it too.
    """

    # Most requests never change these.
    _closed = False
    _reader: Any = None  # a task or, on trio, its cancel scope
    _in_body = False  # the app has taken some of the body, but not all
    _listeners = 0  # calls of `receive` that are waiting

    def __init__(self, receive: Receive, on_disconnect: Callable[..., object]) -> None:
        self._receive = receive
        self._on_disconnect = on_disconnect
        self._context = copy_context()  # the reader is outside the blocks of the app

    def read_ahead(self) -> None:
        """Begin to read. Otherwise nothing is read before the app's own first read."""
        self._messages: deque[Message] = deque()
        self._held = 0
        self._end: Message | BaseException | None = None  # what comes after all the messages
        if (loop := running_loop()) and not isinstance(loop.native, asyncio.AbstractEventLoop):
            trio = sys.modules["trio"]
            self._changed = trio.Event()
            # Not in a nursery, which would wrap the app's errors in a group.
            self._reader = trio.CancelScope()
            trio.lowlevel.spawn_system_task(self._read_on_trio, context=self._context)
        else:
            self._changed = asyncio.Event()
            self._reader = asyncio.Task(self._read(), context=self._context)  # never eager

    async def receive(self) -> Message:
        if self._reader is None:
            if self._closed:
                return await self._receive()
            self.read_ahead()
        while not self._messages:
            if isinstance(self._end, BaseException):
                raise self._end
            if self._end is not None:
                if self._in_body:
                    check()  # or the app would take the stop for a broken request
                return self._end
            self._listeners += 1
            try:
                await self._changed.wait()
            finally:
                self._listeners -= 1
        message = self._messages.popleft()
        self._in_body = message.get("more_body", False)
        self._held -= _weight(message)
        self._notify()
        return message

    def close(self) -> None:
        """Stop reading, now that the app has ended."""
        self._closed = True
        if self._reader is not None:
            self._reader.cancel()

    async def _read_on_trio(self) -> None:
        with self._reader:
            await self._read()

    async def _read(self) -> None:
        end: Message | BaseException = {"type": "http.disconnect"}
        try:
            while not self._closed:
                if self._held >= _READ_AHEAD:
                    await self._changed.wait()
                elif (message := await self._receive())["type"] == "http.disconnect":
                    end = message
                    self._on_disconnect(told=self._listeners > 0 and not self._in_body)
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
