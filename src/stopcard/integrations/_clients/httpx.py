"""The clients for httpx and for httpx2, which have the same interfaces under different names.

The one use of a private part of their `Client` is `_transport_for_url`.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from types import AsyncGeneratorType
from typing import Any, Generic, TypeVar, cast

from stopcard import (
    NEVER,
    CancellationSource,
    Cancelled,
    as_cancellation,
    current_token,
    scope,
    shield,
)

from ..._tokens.arguments import require_bool
from ...patching._libraries import _repairs as repairs
from .._web.headers import HEADER, time_left
from .extending import parts_of, subclass
from .httpcore import adopt

Request = TypeVar("Request")
Response = TypeVar("Response")


class _Client:
    _httpx: Any  # the modules that the subclass is built on
    _httpcore: Any

    def __init__(self, *, propagate: bool = False, **options: Any) -> None:
        self._propagate = require_bool(propagate, "propagate")
        self._hops: dict[int, _Hop] = {}
        super().__init__(**options)

    def _transport_for_url(self, url: Any) -> Any:
        transport = cast(Any, super())._transport_for_url(url)
        if (hop := self._hops.get(id(transport))) is None:
            hop = _Hop(transport, self._httpx, self._httpcore, propagate=self._propagate)
            self._hops[id(transport)] = hop
        return hop


class Stopping(_Client, Generic[Request, Response]):
    def send(self, request: Request, **options: Any) -> Response:
        """Like the library's own `send`. Raises `Cancelled` on a stop."""
        with as_cancellation(self._httpx.TransportError):
            response: Response = cast(Any, super()).send(request, **options)
        return response


class AsyncStopping(_Client, Generic[Request, Response]):
    async def send(self, request: Request, **options: Any) -> Response:
        """Like the library's own `send`. Raises `Cancelled` on a stop."""
        # A child task inherits the token but not its interrupts, so it needs a scope of its own.
        with as_cancellation(self._httpx.TransportError), scope(NEVER):
            response: Response = await cast(Any, super()).send(request, **options)
        return response


class _Hop:
    """Stands in for a transport during one request, or one redirect."""

    def __init__(self, transport: Any, httpx: Any, httpcore: Any, *, propagate: bool) -> None:
        self._transport = transport
        self._httpx = httpx
        self._propagate = propagate
        pools = (httpcore.ConnectionPool, httpcore.AsyncConnectionPool)
        self._adopted = False
        for part in parts_of(transport, httpx.BaseTransport, httpx.AsyncBaseTransport, *pools):
            if isinstance(part, pools):
                adopt(part, httpcore)
                self._adopted = True

    def handle_request(self, request: Any) -> Any:
        response = self._transport.handle_request(self._prepare(request))
        body = subclass("Body", _Body, self._httpx.SyncByteStream)
        response.stream = body(response.stream, self._httpx.TransportError)
        return response

    async def handle_async_request(self, request: Any) -> Any:
        response = await self._transport.handle_async_request(self._prepare(request))
        body = subclass("AsyncBody", _AsyncBody, self._httpx.AsyncByteStream)
        response.stream = body(response.stream, self._httpx.TransportError, adopted=self._adopted)
        return response

    def _prepare(self, request: Any) -> Any:
        """What to send. It is a copy, so that a redirect or a resend carries no stale time."""
        token = current_token()
        token.check()
        if self._propagate:
            origin = request.url.scheme, request.url.host, request.url.port
            # A redirect inherits the extensions, also when the user follows it by hand.
            first = request.extensions.get("stopcard.origin", origin)
            request.extensions = {**request.extensions, "stopcard.origin": first}
            if origin == first and (value := time_left(request.headers.get(HEADER))):
                request = _copy(request, headers=request.headers.copy())
                request.headers[HEADER] = value
        if not self._adopted and token.remaining is not None:  # timeouts are all that it knows
            own = request.extensions.get("timeout", {})
            timeout = {name: token.as_timeout(limit) for name, limit in own.items()}
            request = _copy(request, extensions={**request.extensions, "timeout": timeout})
        return request


def _copy(request: Request, **changes: object) -> Request:
    twin = object.__new__(type(request))  # `copy.copy` would drop the body
    vars(twin).update(vars(request), **changes)
    return twin


class _Body:
    def __init__(self, inner: Any, error: type[Exception]) -> None:
        self._inner = inner
        self._error = error

    def __iter__(self) -> Iterator[bytes]:
        chunks = iter(self._inner)
        try:
            while True:
                with as_cancellation(self._error):
                    chunk = next(chunks, None)
                if chunk is None:
                    return
                yield chunk
        except Cancelled:
            self.close()
            raise

    def close(self) -> None:
        self._inner.close()


class _AsyncBody:
    def __init__(self, inner: Any, error: type[Exception], *, adopted: bool) -> None:
        self._inner = inner
        self._error = error
        self._adopted = adopted

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = aiter(self._inner)
        try:
            while True:
                with as_cancellation(self._error), scope(NEVER):
                    chunk = await anext(chunks, None)
                if chunk is None:
                    return
                yield chunk
        except Cancelled:
            with shield(None):
                if self._adopted:
                    await _unwind(chunks, self._error)
                elif isinstance(chunks, AsyncGeneratorType):
                    await chunks.aclose()
                await self._inner.aclose()
            raise

    @repairs.aclose
    async def aclose(self) -> None:
        await self._inner.aclose()


async def _unwind(chunks: AsyncIterator[bytes], error: type[Exception]) -> None:
    """End httpcore's nested generators by a stop in the innermost; `aclose` ends only the first."""
    source = CancellationSource()
    with suppress(Cancelled, error), scope(source.token):
        source.cancel()
        async for _ in chunks:
            pass
