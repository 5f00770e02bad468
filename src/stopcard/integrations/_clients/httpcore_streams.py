"""httpcore's network streams under the current token. Only its public interfaces are used here."""

import ssl
from contextlib import suppress
from typing import Any

import httpcore

from stopcard import (
    CancellationSource,
    Cancelled,
    SystemClock,
    check,
    current_token,
    scope,
    shield,
)

from .sockets import aborting, aborting_handshake, is_writable

_LOOK_EVERY_NS = 10_000_000
_LARGER_THAN_A_FRAME = 2 << 20


class Stream(httpcore.NetworkStream):
    """A stop shuts the socket down."""

    def __init__(self, inner: httpcore.NetworkStream) -> None:
        self._inner = inner
        self._socket = inner.get_extra_info("socket")

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        with aborting(self._socket.fileno):
            return self._inner.read(max_bytes, timeout)

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if buffer:
            with aborting(self._socket.fileno):
                self._inner.write(buffer, timeout)

    def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore.NetworkStream:
        stream = self._inner
        try:
            with aborting_handshake(self._socket):
                stream = stream.start_tls(ssl_context, server_hostname, timeout)
        except BaseException:
            stream.close()
            raise
        return Stream(stream)

    def close(self) -> None:
        self._inner.close()

    def get_extra_info(self, info: str) -> Any:
        return self._inner.get_extra_info(info)


class AsyncStream(httpcore.AsyncNetworkStream):
    """A scope interrupts its awaits. It checks too, since anyio can absorb asyncio's one cancel."""

    def __init__(self, inner: httpcore.AsyncNetworkStream) -> None:
        self._inner = inner

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        check()
        return await self._inner.read(max_bytes, timeout)

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if buffer:
            check()
            await self._inner.write(buffer, timeout)

    async def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore.AsyncNetworkStream:
        try:
            check()
            return type(self)(await self._inner.start_tls(ssl_context, server_hostname, timeout))
        except BaseException:  # httpcore closes it only after an `Exception`
            await self.aclose()
            raise

    async def aclose(self) -> None:
        await self._inner.aclose()

    def get_extra_info(self, info: str) -> Any:
        return self._inner.get_extra_info(info)


class SharedAsyncStream(AsyncStream):
    """For HTTP/2, where half a write ruins the other requests: only a blocked one is cut off."""

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        if not buffer:
            return
        cut, clock = CancellationSource(), SystemClock()

        def look_later() -> None:
            clock.call_at(clock.now_ns() + _LOOK_EVERY_NS, look)

        def look() -> None:  # time alone would not tell a blocked write from a busy event loop
            if len(buffer) > _LARGER_THAN_A_FRAME or not is_writable(sock):
                cut.cancel()
            elif not cut.token.requested:
                look_later()

        sock = self.get_extra_info("socket")
        try:
            with current_token().register(look_later), shield(None):
                with suppress(Cancelled), scope(cut.token):
                    await self._inner.write(buffer, timeout)
                    buffer = b""
        finally:
            cut.cancel()
        if buffer:  # an ordinary error, so that httpcore marks the connection as broken
            raise httpcore.WriteError("a request was stopped in the middle of a write")
        check()


class AsyncBackend(httpcore.AsyncNetworkBackend):
    def __init__(self, inner: httpcore.AsyncNetworkBackend, http2: bool) -> None:
        self._inner = inner
        self._wrap = SharedAsyncStream if http2 else AsyncStream

    async def connect_tcp(self, *args: Any, **options: Any) -> httpcore.AsyncNetworkStream:
        check()
        return self._wrap(await self._inner.connect_tcp(*args, **options))

    async def connect_unix_socket(self, *args: Any, **options: Any) -> httpcore.AsyncNetworkStream:
        check()
        return self._wrap(await self._inner.connect_unix_socket(*args, **options))

    async def sleep(self, seconds: float) -> None:
        check()
        await self._inner.sleep(seconds)
