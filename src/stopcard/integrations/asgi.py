"""A time limit around each HTTP request of an ASGI application, on asyncio or trio."""

import sys
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from contextlib import suppress
from typing import Any

from .._blocks.block import Block, last_entered, make_current
from .._tokens.arguments import require_callable
from .._tokens.token import Cancelled
from .._workflows.report import StopKind, StopReport
from ._web.frameworks import asgi_route, call_in_a_django_thread, meet_frameworks
from ._web.headers import Limits, Timeout, method_names
from ._web.inbox import Inbox, Message, Receive
from ._web.request import TIMEOUT_BODY, TIMEOUT_HEADERS, RequestBoundary, serving

__all__ = ["DeadlineMiddleware"]

Scope = MutableMapping[str, Any]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Any, Any, Any], Awaitable[None]]  # each framework has its own types for these


class DeadlineMiddleware:
    """Limit each HTTP request to `timeout` seconds, until its response starts.

        app.add_middleware(DeadlineMiddleware, timeout=5)

    `timeout` may be a function of the scope, which gives a duration or None for no limit. A request
    that it stops is logged, and answered with a 504 or by the ASGI app `on_timeout`. A response
    that is merely late is sent. For `header_methods`, a request's headers can shorten the limit.
    For `disconnect_methods`, a client that hangs up stops the request too.

    Raises `ValueError` unless `timeout` is positive and finite, and `TypeError` for an argument of
    the wrong type.
    """

    def __init__(
        self,
        app: App,
        timeout: Timeout,
        *,
        on_timeout: App | None = None,
        header_methods: Iterable[str] = (),
        disconnect_methods: Iterable[str] = (),
    ) -> None:
        self.app = app
        self._limits = Limits(timeout, header_methods, "timeout")
        self._on_timeout = _gateway_timeout if on_timeout is None else on_timeout
        self._disconnect_methods = method_names(disconnect_methods, "disconnect_methods")
        require_callable(app, "app")
        require_callable(self._on_timeout, "on_timeout")
        meet_frameworks(in_tasks=True)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        """Serve one connection. The app's own errors pass unchanged."""
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        method = scope["method"]
        limit = self._limits.of(scope, method, _headers_in)
        around, go_back = _leave_earlier_request()
        request = RequestBoundary(method, scope["path"], limit, around)
        exchange = _Exchange(request, scope, send)
        inbox = None
        if method in self._disconnect_methods:
            inbox = Inbox(receive, request.hang_up)
            receive = inbox.receive
            # A read would have the server send "100 Continue", and that is for the app to decide.
            if all(name.lower() != "expect" for name, _ in _headers_in(scope)):
                inbox.read_ahead()
        undo = serving.set(request)
        try:
            returned = False
            with request as in_time:
                try:
                    if in_time:
                        await self.app(scope, receive, exchange.send)
                        returned = True
                except BaseExceptionGroup as group:
                    raise _without_no_response(group) from group.__cause__
                finally:
                    if not exchange.started:
                        request.name_by(asgi_route(scope))
            if (stop := request.stop) is None:
                return
            if not exchange.started:
                await exchange.answer(stop, self._on_timeout, receive)
            elif not returned and stop.kind is StopKind.DEADLINE_REQUESTED:
                stop.unwrap()  # so that the server does not pass half a response off as whole
        finally:
            if inbox is not None:
                inbox.close()
            serving.reset(undo)
            if go_back is not None:
                go_back()
            if request.debt is not None:
                await call_in_a_django_thread(request.debt)


class _Exchange:
    """Sees to it that one request gets one response: the app's, or else the middleware's."""

    started = False  # the app's response has
    _taken_over = False  # from then on, whatever the app or a stray task sends is dropped

    def __init__(self, request: RequestBoundary, scope: Scope, send: Send) -> None:
        self._request, self._scope, self._send = request, scope, send

    async def send(self, message: Message) -> None:
        if self._taken_over:
            return
        if starts := message["type"] == "http.response.start":
            self._request.name_by(asgi_route(self._scope))
            if (error := sys.exception()) is not None and message["status"] == 500:
                self._request.take_stop(error)  # this is Starlette's error page
            if not self._request.begin_response():
                self._taken_over = True
                # End a stream, and background tasks. An error page's sender goes on, since
                # Starlette raises the error afterwards, and that may be no stop.
                if error is None:
                    self._request.check()
                return
        await self._send(message)
        self.started |= starts  # only now, since on trio an interrupt may land in that call

    async def answer(self, stop: StopReport[Any], on_timeout: App, receive: Receive) -> None:
        self._taken_over = True
        self._request.log_stop()
        if stop.kind is StopKind.DEADLINE_REQUESTED:
            await on_timeout(self._scope, receive, self._send)
        else:  # Nobody will read it, but middleware further out takes no response for an error.
            with suppress(OSError):
                await _respond(self._send, 499, (), b"")


def _headers_in(scope: Scope) -> list[tuple[str, str]]:
    if not isinstance(headers := scope["headers"], list):  # it may be good for one pass only
        headers = scope["headers"] = list(headers)
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]


def _without_no_response(group: BaseExceptionGroup[Any]) -> BaseExceptionGroup[Any]:
    """Drop the error that Starlette's `BaseHTTPMiddleware` adds when the app inside is stopped."""
    _, rest = group.split(lambda each: each.args == ("No response returned.",))
    return rest if rest is not None and group.subgroup(Cancelled) is not None else group


def _leave_earlier_request() -> tuple[Block, Callable[[], None] | None]:
    """Return the block around the server, and what undoes a move to it.

    A server may start a request in the context of the last one on its connection.
    """
    earlier, block = serving.get(), last_entered()
    if earlier is None:
        return block, None
    entered_here = block.interrupter is not None and block.interrupter.is_calling()
    if entered_here or not earlier.has_ended():  # a call from within that request
        return earlier.around_server, None
    return earlier.around_server, make_current(earlier.around_server)


async def _gateway_timeout(scope: Scope, receive: Receive, send: Send) -> None:
    with suppress(OSError):  # the client may have left, unnoticed
        await _respond(send, 504, TIMEOUT_HEADERS, TIMEOUT_BODY)


async def _respond(
    send: Send, status: int, headers: Iterable[tuple[str, str]], body: bytes
) -> None:
    encoded = [(name.encode(), value.encode()) for name, value in headers]
    await send({"type": "http.response.start", "status": status, "headers": encoded})
    await send({"type": "http.response.body", "body": body})
