"""Makes the connection pool behind an httpx transport stop on the current token.

Every use of the private parts of httpcore (1.0.9 to 1.0.x), and of httpx's transports (0.28 to
0.29), is in this file. test_http_clients_internals.py lists them.
"""

import math
import socket
from collections.abc import Iterable
from queue import Empty, SimpleQueue
from threading import Lock
from typing import Any

import httpcore
import httpx
from httpcore._backends.sync import SyncStream

from stopcard import as_cancellation, current_token, shield, sleep

from . import httpcore_http2 as http2
from .common import extend
from .httpcore_streams import AsyncBackend, Stream
from .sockets import connect

_TRANSPORTS = (httpx.BaseTransport, httpx.AsyncBaseTransport)
_adopting = Lock()


def adopt(transport: object, seen: tuple[object, ...] = ()) -> bool:
    """Change the pool of `transport`, or of those that it wraps. Return whether there was one."""
    seen += (transport,)
    found = False
    for part in list(getattr(transport, "__dict__", {}).values()):
        if isinstance(part, httpcore.ConnectionPool | httpcore.AsyncConnectionPool):
            _adopt_pool(part)
            found = True
        elif isinstance(part, _TRANSPORTS) and part not in seen:
            found |= adopt(part, seen)
    return found


def _adopt_pool(pool: Any) -> None:
    with _adopting, pool._optional_thread_lock:
        if isinstance(pool, _Tidy):
            return
        pool._inherited = list(pool._connections)
        if isinstance(pool, httpcore.ConnectionPool):
            pool._network_backend = _Backend(pool._network_backend)
            extend(pool, _Pool)
        else:
            pool._network_backend = AsyncBackend(pool._network_backend, pool._http2)
            extend(pool, _AsyncPool)


class _Tidy:
    """Takes back the slots that httpcore loses.

    A request that gives up just as it is handed a new connection, or while one is being set up,
    leaves it busy for ever. That is the usual case when one stop ends several requests.
    """

    _connections: list[Any]
    _requests: list[Any]
    _inherited: list[Any]  # opened before the pool was changed, so no stop would reach them

    def _take_orphans(self) -> list[Any]:
        held = {request.connection for request in self._requests}
        orphans = [
            each
            for each in self._connections
            if each not in held and (each in self._inherited or not each.is_idle())
        ]
        for orphan in orphans:
            self._connections.remove(orphan)
        return [orphan for orphan in orphans if not orphan.is_closed()]

    def _holders(self, connection: object) -> int:
        return sum(request.connection is connection for request in self._requests)


class _Pool(_Tidy, httpcore.ConnectionPool):
    def create_connection(self, origin: httpcore.Origin) -> Any:
        connection = super().create_connection(origin)
        return http2.Connection(connection, self._holders) if self._http2 else connection

    def _assign_requests_to_connections(self) -> list[Any]:
        closing = self._take_orphans() + super()._assign_requests_to_connections()
        # A request's own thread comes through here before each wait, so none is waiting on these.
        for request in self._requests:
            if request.connection is None and type(request._connection_acquired) is not _Turn:
                request._connection_acquired = _Turn()
        return closing


class _AsyncPool(_Tidy, httpcore.AsyncConnectionPool):
    def create_connection(self, origin: httpcore.Origin) -> Any:
        connection = super().create_connection(origin)
        return http2.AsyncConnection(connection, self._holders) if self._http2 else connection

    def _assign_requests_to_connections(self) -> list[Any]:
        return self._take_orphans() + super()._assign_requests_to_connections()

    async def _close_connections(self, closing: list[Any]) -> None:
        if closing:
            with shield(None):  # httpcore's own shield lets asyncio's cancel through
                await super()._close_connections(closing)


class _Turn:
    """The event that a request waits on for a connection."""

    def __init__(self) -> None:
        self._rings: SimpleQueue[None] = SimpleQueue()  # safe in a signal handler, unlike `Event`

    def set(self) -> None:
        self._rings.put(None)

    def wait(self, timeout: float | None = None) -> None:
        with as_cancellation(abort=self.set):
            try:
                self._rings.get(timeout=None if timeout in (None, math.inf) else max(0, timeout))
            except Empty:
                raise httpcore.PoolTimeout from None


class _Backend(httpcore.NetworkBackend):
    def __init__(self, inner: httpcore.NetworkBackend) -> None:
        self._inner = inner

    def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        local_address: str | None = None,
        socket_options: Iterable[httpcore.SOCKET_OPTION] | None = None,
    ) -> httpcore.NetworkStream:
        if type(self._inner) is not httpcore.SyncBackend:  # the user's may vet or reroute addresses
            timeout = current_token().as_timeout(timeout)
            stream = self._inner.connect_tcp(host, port, timeout, local_address, socket_options)
            return _stoppable(stream)
        source = None if local_address is None else (local_address, 0)
        options = [*(socket_options or ()), (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)]
        try:
            return Stream(SyncStream(connect((host, port), timeout, source, options)))
        except TimeoutError as error:
            raise httpcore.ConnectTimeout(error) from error
        except OSError as error:
            raise httpcore.ConnectError(error) from error

    def connect_unix_socket(
        self,
        path: str,
        timeout: float | None = None,
        socket_options: Iterable[httpcore.SOCKET_OPTION] | None = None,
    ) -> httpcore.NetworkStream:
        timeout = current_token().as_timeout(timeout)
        return _stoppable(self._inner.connect_unix_socket(path, timeout, socket_options))

    def sleep(self, seconds: float) -> None:
        sleep(seconds)


def _stoppable(stream: httpcore.NetworkStream) -> httpcore.NetworkStream:
    return stream if stream.get_extra_info("socket") is None else Stream(stream)
