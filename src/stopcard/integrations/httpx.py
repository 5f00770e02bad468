"""httpx clients whose requests stop on the current token.

    with Client() as client, DeadlineBudget(2):
        client.get(url)  # the pool, the connect, redirects and the body, all within 2 s

Their one use of a private part of `httpx.Client` (0.28 to 0.29) is `_transport_for_url`.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from types import AsyncGeneratorType
from typing import Any

try:
    import httpx

    from ._clients.httpcore import adopt
except ModuleNotFoundError as error:
    raise ImportError(
        f"{__name__} needs the httpx extra: pip install 'stopcard[httpx]'", name=error.name
    ) from error

from stopcard import (
    NEVER,
    CancellationSource,
    Cancelled,
    as_cancellation,
    current_token,
    scope,
    shield,
)

from ._clients.common import require_flag, time_left
from ._headers import HEADER

__all__ = ["AsyncClient", "Client"]


class _Stopping:
    def __init__(self, *, propagate: bool = False, **options: Any) -> None:
        self._propagate = require_flag(propagate, "propagate")
        self._hops: dict[int, _Hop] = {}
        super().__init__(**options)

    def _transport_for_url(self, url: httpx.URL) -> Any:
        transport = super()._transport_for_url(url)  # type: ignore[misc]
        if (hop := self._hops.get(id(transport))) is None:
            hop = self._hops[id(transport)] = _Hop(transport, self._propagate)
        return hop


class Client(_Stopping, httpx.Client):
    """An `httpx.Client`, with the same options, that raises `Cancelled` on a stop.

    A stop ends a wait for the pool, a connect, a handshake, a write or a read, and closes that
    connection. A streamed body follows the token that is current when it is read. With
    `propagate=True`, each request to the first origin has the time left in `X-Request-Timeout`.
    """

    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        """Like `httpx.Client.send`. Raises `Cancelled` on a stop."""
        with as_cancellation(httpx.TransportError):
            return super().send(request, **options)


class AsyncClient(_Stopping, httpx.AsyncClient):
    """Like `Client`, for asyncio and trio. It also raises `Cancelled` in a scope's child tasks."""

    async def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        """Like `httpx.AsyncClient.send`. Raises `Cancelled` on a stop."""
        # A child task inherits the token but not its interrupts, so it needs a scope of its own.
        with as_cancellation(httpx.TransportError), scope(NEVER):
            return await super().send(request, **options)


class _Hop:
    """Stands in for a transport during one request, or one redirect."""

    def __init__(self, transport: Any, propagate: bool) -> None:
        self._transport = transport
        self._propagate = propagate
        self._adopted = adopt(transport)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        response: httpx.Response = self._transport.handle_request(self._prepare(request))
        response.stream = _Body(response.stream)
        return response

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        request = self._prepare(request)
        response: httpx.Response = await self._transport.handle_async_request(request)
        response.stream = _AsyncBody(response.stream, self._adopted)
        return response

    def _prepare(self, request: httpx.Request) -> httpx.Request:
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


def _copy(request: httpx.Request, **changes: object) -> httpx.Request:
    twin = object.__new__(type(request))  # `copy.copy` would drop the body
    vars(twin).update(vars(request), **changes)
    return twin


class _Body(httpx.SyncByteStream):
    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __iter__(self) -> Iterator[bytes]:
        chunks = iter(self._inner)
        try:
            while True:
                with as_cancellation(httpx.TransportError):
                    chunk = next(chunks, None)
                if chunk is None:
                    return
                yield chunk
        except Cancelled:
            self.close()
            raise

    def close(self) -> None:
        self._inner.close()


class _AsyncBody(httpx.AsyncByteStream):
    def __init__(self, inner: Any, adopted: bool) -> None:
        self._inner = inner
        self._adopted = adopted

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = aiter(self._inner)
        try:
            while True:
                with as_cancellation(httpx.TransportError), scope(NEVER):
                    chunk = await anext(chunks, None)
                if chunk is None:
                    return
                yield chunk
        except Cancelled:
            with shield(None):
                if self._adopted:
                    await _unwind(chunks)
                elif isinstance(chunks, AsyncGeneratorType):
                    await chunks.aclose()
                await self._inner.aclose()
            raise

    async def aclose(self) -> None:
        with shield(None):  # httpcore's own shield lets asyncio's cancel through, and loses a slot
            await self._inner.aclose()


async def _unwind(chunks: AsyncIterator[bytes]) -> None:
    """End httpcore's nested generators by a stop in the innermost; `aclose` ends only the first."""
    source = CancellationSource()
    with suppress(Cancelled, httpx.TransportError), scope(source.token):
        source.cancel()
        async for _ in chunks:
            pass
