"""A time limit around each HTTP request of an ASGI application, on asyncio or trio."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

from stopcard import (
    NEVER,
    CancellationSource,
    CancellationToken,
    Cancelled,
    DeadlineBudget,
    StopKind,
)

from ._headers import GRAMMARS, read_timeout
from ._servers.common import (
    TIMEOUT_BODY,
    TIMEOUT_HEADERS,
    limit_in_seconds,
    request_name,
    require_app,
)
from ._servers.inbox import Inbox, Message, Receive, asyncio_task

__all__ = ["DeadlineMiddleware"]

Scope = MutableMapping[str, Any]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Any, Any, Any], Awaitable[None]]  # each framework has its own types for these

_WANTED = {name.encode(): name for name in (*GRAMMARS, "expect")}


class DeadlineMiddleware:
    """Run each HTTP request under a boundary, until its response starts.

        app.add_middleware(DeadlineMiddleware, timeout=5)

    A request's headers can shorten `timeout`. A request that it stops is answered with a 504, or
    by the ASGI app `on_timeout`. A response that is merely late is still sent. For
    `disconnect_methods`, a client that hangs up stops the request too.

    Raises `ValueError` unless `timeout` is positive and finite, and `TypeError` for an argument of
    the wrong type.
    """

    def __init__(
        self,
        app: App,
        timeout: float | timedelta,
        *,
        on_timeout: App | None = None,
        disconnect_methods: Iterable[str] = ("GET", "HEAD"),
    ) -> None:
        self.app = app
        self._timeout = limit_in_seconds(timeout)
        self._on_timeout = _gateway_timeout if on_timeout is None else on_timeout
        self._disconnect_methods = _method_names(disconnect_methods)
        require_app(app, "app")
        require_app(self._on_timeout, "on_timeout")

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        """Serve one connection. The app's own errors pass unchanged."""
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        limit, expects = self._timeout, False
        if headers := [
            (name, value.decode("latin-1"))
            for raw, value in scope["headers"]
            if (name := _WANTED.get(raw.lower()))
        ]:
            limit = min(limit, read_timeout(headers))
            expects = any(name == "expect" for name, _ in headers)
        if scope["method"] not in self._disconnect_methods:
            await self._serve(scope, receive, send, limit, NEVER)
            return
        client = CancellationSource()
        # A read would have the server send "100 Continue", and that is for the app to decide.
        inbox = Inbox(receive, lambda: client.cancel("client disconnected"), ahead=not expects)
        try:
            await self._serve(scope, inbox.receive, send, limit, client.token)
        finally:
            inbox.close()

    async def _serve(
        self, scope: Scope, receive: Receive, send: Send, limit: float, caller: CancellationToken
    ) -> None:
        name = request_name(scope["method"], scope["path"])
        budget = DeadlineBudget(limit, caller=caller, name=name)
        task = asyncio_task()
        started = returned = False

        async def send_and_end_limit(message: Message) -> None:
            nonlocal started
            if starts := message["type"] == "http.response.start":
                budget.release()
                if task and task.cancelling() and task is not asyncio_task():
                    # The interrupt is on its way to this child, and would cut its response short.
                    budget.token.check()
            await send(message)
            started |= starts  # only now, since on trio such an interrupt lands in `send`

        async def run(_: object) -> None:
            nonlocal returned
            try:
                await self.app(scope, receive, send_and_end_limit)
            except BaseExceptionGroup as group:
                raise _without_no_response(group) from group.__cause__
            returned = True

        report = await budget.run_async(run)
        if report:
            return
        if report.kind is not StopKind.DEADLINE_REQUESTED:
            if not started:
                # Nobody will read it, but middleware further out takes no response for an error.
                with suppress(OSError):
                    await _respond(send, 499, (), b"")
        elif not started:
            await self._on_timeout(scope, receive, send)
        elif not returned:
            report.unwrap()  # so that the server does not pass half a response off as whole


def _without_no_response(group: BaseExceptionGroup[Any]) -> BaseExceptionGroup[Any]:
    """Drop the error that Starlette's `BaseHTTPMiddleware` adds when the app inside is stopped."""
    if group.subgroup(Cancelled) is None:
        return group
    _, rest = group.split(
        lambda error: type(error) is RuntimeError and error.args == ("No response returned.",)
    )
    return rest or group


def _method_names(methods: Iterable[str]) -> frozenset[str]:
    if isinstance(methods, Iterable) and not isinstance(methods, str):
        names = list(methods)
        if all(isinstance(name, str) for name in names):
            return frozenset(name.upper() for name in names)
    raise TypeError(f"disconnect_methods must be a collection such as ['GET'], not {methods!r}")


async def _gateway_timeout(scope: Scope, receive: Receive, send: Send) -> None:
    with suppress(OSError):  # the client may have left, unnoticed
        await _respond(send, 504, TIMEOUT_HEADERS, TIMEOUT_BODY)


async def _respond(
    send: Send, status: int, headers: Iterable[tuple[str, str]], body: bytes
) -> None:
    encoded = [(name.encode(), value.encode()) for name, value in headers]
    await send({"type": "http.response.start", "status": status, "headers": encoded})
    await send({"type": "http.response.body", "body": body})
