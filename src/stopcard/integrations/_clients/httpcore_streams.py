"""The network backends of httpcore and httpcore2, and their streams, under the current token."""

import socket
import ssl
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from stopcard import (
    NEVER,
    CancellationSource,
    Cancelled,
    SystemClock,
    check,
    current_token,
    scope,
    shield,
    sleep,
)

from ...patching._stdlib.readiness import is_ready
from .extending import is_own
from .sockets import aborting, aborting_handshake, connect

_LOOK_EVERY_NS = 10_000_000
_LARGER_THAN_A_FRAME = 2 << 20


class Stream:
    """A stop shuts the socket down."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self._socket = inner.get_extra_info("socket")

    def read(self, max_bytes: int, timeout: float | None = None) -> Any:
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
    ) -> Any:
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


class Backend:
    def __init__(self, inner: Any, httpcore: Any) -> None:
        self._inner = inner
        self._httpcore = httpcore

    def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[Any] | None = None,
    ) -> Any:
        own = self._httpcore._backends.sync
        if current_token() is NEVER or not (
            is_own(getattr(self._inner.connect_tcp, "__func__", None), own.__name__)
            and is_own(socket.create_connection, "socket", "gevent.socket")
        ):  # the user's code may vet or reroute addresses
            timeout = current_token().as_timeout(timeout)
            stream = self._inner.connect_tcp(host, port, timeout, local_address, socket_options)
            return _stoppable(stream)
        source = None if local_address is None else (local_address, 0)
        options = [*(socket_options or ()), (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)]
        try:
            return Stream(own.SyncStream(connect((host, port), timeout, source, options)))
        except TimeoutError as error:
            raise self._httpcore.ConnectTimeout(error) from error
        except OSError as error:
            raise self._httpcore.ConnectError(error) from error

    def connect_unix_socket(
        self, path: str, timeout: float | None = None, socket_options: Iterable[Any] | None = None
    ) -> Any:
        timeout = current_token().as_timeout(timeout)
        return _stoppable(self._inner.connect_unix_socket(path, timeout, socket_options))

    def sleep(self, seconds: float) -> None:
        sleep(seconds)


def _stoppable(stream: Any) -> Any:
    return stream if stream.get_extra_info("socket") is None else Stream(stream)


class AsyncStream:
    """A scope interrupts its awaits. It checks too, since anyio can absorb asyncio's one cancel."""

    def __init__(self, inner: Any, httpcore: Any) -> None:
        self._inner = inner
        self._httpcore = httpcore

    async def read(self, max_bytes: int, timeout: float | None = None) -> Any:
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
    ) -> Any:
        try:
            check()
            stream = await self._inner.start_tls(ssl_context, server_hostname, timeout)
            return type(self)(stream, self._httpcore)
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
            if len(buffer) > _LARGER_THAN_A_FRAME or not _has_room(sock):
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
            raise self._httpcore.WriteError("a request was stopped in the middle of a write")
        check()


def _has_room(sock: Any) -> bool:
    with suppress(OSError, ValueError):  # it is closed
        return is_ready(sock.fileno(), writing=True)
    return False


class AsyncBackend:
    def __init__(self, inner: Any, httpcore: Any, *, http2: bool) -> None:
        self._inner = inner
        self._wrap = partial(SharedAsyncStream if http2 else AsyncStream, httpcore=httpcore)

    async def connect_tcp(self, *args: Any, **options: Any) -> Any:
        check()
        return self._wrap(await self._inner.connect_tcp(*args, **options))

    async def connect_unix_socket(self, *args: Any, **options: Any) -> Any:
        check()
        return self._wrap(await self._inner.connect_unix_socket(*args, **options))

    async def sleep(self, seconds: float) -> None:
        check()
        await self._inner.sleep(seconds)
