"""What the HTTP clients share. httpx and httpx2 have the same interfaces under different names.

The one private name of theirs in use is the client's `_transport_for_url`, for `propagate`.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from typing import Any, Generic, TypeVar, cast

from stopcard import check, current_token

from .._tokens.arguments import require_bool
from ..patching._catalog import install_for_own_calls
from ..patching._libraries.httpcore import will_be_interrupted
from ..patching._stoppable import OwnCalls, expect_own_calls, stoppable
from ._web.headers import HEADER, TimeLeft, time_left

HTTPRequest = TypeVar("HTTPRequest")
Response = TypeVar("Response")

_WAITS = ("lookups", "selectors", "sockets", "threads")


def install_patches(*libraries: str) -> None:
    """Put in place what stops the calls of `libraries`, for stopcard's own clients only."""
    expect_own_calls()
    install_for_own_calls(*(f"_stdlib.{each}" for each in _WAITS), "_libraries.gevent")
    install_for_own_calls(*(f"_libraries.{each}" for each in libraries))


def send_as_own_call(send: Callable[..., Response], request: Any, /, **options: Any) -> Response:
    with OwnCalls():
        if calls := stoppable():  # a transport may make no call that a patch sees
            calls.check()
        return send(request, **options)


def time_to_tell(given: str | bytes | None = None) -> TimeLeft | None:
    """As `time_left`, but None for cleanup, which the server would refuse as expired."""
    return None if current_token().requested else time_left(given)


class _AnyClient:
    _body: type["Body | AsyncBody"]  # a subclass that the library takes for a stream

    def __init__(self, *, propagate: bool = False, **options: Any) -> None:
        self._propagate = require_bool(propagate, "propagate")
        super().__init__(**options)

    def _transport_for_url(self, url: Any) -> Any:
        transport = cast(Any, super())._transport_for_url(url)
        return _Propagating(transport) if self._propagate else transport


class Stopping(_AnyClient, Generic[HTTPRequest, Response]):
    def send(self, request: HTTPRequest, **options: Any) -> Response:
        """Like the library's own `send`. Raises `Interrupted` or `Cancelled` on a stop."""
        response = send_as_own_call(cast(Any, super()).send, request, **options)
        if not response.is_closed:
            response.stream = self._body(response.stream)
        return cast(Response, response)


class AsyncStopping(_AnyClient, Generic[HTTPRequest, Response]):
    async def send(self, request: HTTPRequest, **options: Any) -> Response:
        """Like the library's own `send`. A block that this task has entered interrupts it."""
        with OwnCalls():
            if will_be_interrupted():
                check()
            response = await cast(Any, super()).send(request, **options)
        if not response.is_closed:
            response.stream = self._body(response.stream)
        return cast(Response, response)


class Body:
    """A streamed body. The code that runs between two chunks is not the client's own."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __iter__(self) -> Iterator[bytes]:
        chunks = iter(self._stream)
        while True:
            with OwnCalls():
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk

    def close(self) -> None:
        with OwnCalls():
            self._stream.close()


class AsyncBody:
    """Like `Body`."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = aiter(self._stream)
        try:
            while True:
                with OwnCalls():
                    chunk = await anext(chunks, None)
                if chunk is None:
                    return
                yield chunk
        finally:
            if isinstance(chunks, AsyncGenerator):
                await chunks.aclose()

    async def aclose(self) -> None:
        with OwnCalls():
            await self._stream.aclose()


class _Propagating:
    """Stands in for a transport during one request, or one redirect."""

    def __init__(self, transport: Any) -> None:
        self._transport = transport

    def handle_request(self, request: Any) -> Any:
        return self._transport.handle_request(_with_time_left(request))

    async def handle_async_request(self, request: Any) -> Any:
        return await self._transport.handle_async_request(_with_time_left(request))


def _with_time_left(request: Any) -> Any:
    """What to send. It is a copy, so that a redirect or a resend carries no stale time."""
    origin = request.url.scheme, request.url.host, request.url.port
    # A redirect inherits the extensions, also when the user follows it by hand.
    first = request.extensions.get("stopcard.origin", origin)
    request.extensions = {**request.extensions, "stopcard.origin": first}
    if origin != first or not (value := time_to_tell(request.headers.get(HEADER))):
        return request
    twin = object.__new__(type(request))  # `copy.copy` would drop the body
    vars(twin).update(vars(request), headers=request.headers.copy())
    twin.headers[HEADER] = value
    return twin
