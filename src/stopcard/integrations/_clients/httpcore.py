"""Makes a connection pool of httpcore or httpcore2 stop on the current token.

test_http_clients_internals.py lists the private parts of theirs that this uses.
"""

import math
from queue import Empty, SimpleQueue
from threading import Lock
from typing import Any, cast

from stopcard import as_cancellation

from ...patching._libraries import _repairs as repairs
from . import httpcore_http2 as http2
from .extending import extend
from .httpcore_streams import AsyncBackend, Backend

_adopting = Lock()


def adopt(pool: Any, httpcore: Any) -> None:
    """Change `pool`, which is from the module `httpcore`, in place."""
    with _adopting, pool._optional_thread_lock:
        if isinstance(pool, _AnyPool):
            return
        pool._httpcore = httpcore
        pool._inherited = list(pool._connections)
        if isinstance(pool, httpcore.ConnectionPool):
            pool._network_backend = Backend(pool._network_backend, httpcore)
            extend(pool, _Pool)
        else:
            pool._network_backend = AsyncBackend(pool._network_backend, httpcore, http2=pool._http2)
            extend(pool, _AsyncPool)


class _AnyPool:
    _http2: bool
    _requests: list[Any]
    _httpcore: Any
    _inherited: list[Any]  # opened before the pool was changed, so no stop would reach them
    _http2_connection: type[http2.Connection | http2.AsyncConnection]

    def create_connection(self, origin: Any) -> Any:
        connection = cast(Any, super()).create_connection(origin)
        extend(connection, _Connection)
        if self._http2:
            return self._http2_connection(connection, self._holders, self._httpcore)
        return connection

    def _holders(self, connection: object) -> int:
        return sum(request.connection is connection for request in self._requests)

    @repairs.assign_requests_to_connections
    def _assign_requests_to_connections(self) -> Any:
        closing = repairs.take_unused(self, self._inherited.__contains__) if self._inherited else []
        return closing + cast(Any, super())._assign_requests_to_connections()


class _Pool(_AnyPool):
    _http2_connection = http2.Connection

    def _assign_requests_to_connections(self) -> Any:
        closing = super()._assign_requests_to_connections()
        # A request's own thread comes through here before each wait, so none is waiting on these.
        for request in self._requests:
            if request.connection is None and type(request._connection_acquired) is not _Turn:
                request._connection_acquired = _Turn(self._httpcore.PoolTimeout)
        return closing


class _AsyncPool(_AnyPool):
    _http2_connection = http2.AsyncConnection

    async def _close_connections(self, closing: list[Any]) -> None:
        if closing:
            await repairs.aclose(cast(Any, super())._close_connections)(closing)


class _Connection:
    @repairs.has_expired
    def has_expired(self) -> Any:
        return cast(Any, super()).has_expired()


class _Turn:
    """The event that a request waits on for a connection."""

    def __init__(self, timeout_error: type[Exception]) -> None:
        self._timeout_error = timeout_error
        self._rings: SimpleQueue[None] = SimpleQueue()  # safe in a signal handler, unlike `Event`

    def set(self) -> None:
        self._rings.put(None)

    def wait(self, timeout: float | None = None) -> None:
        with as_cancellation(abort=self.set):
            try:
                self._rings.get(timeout=None if timeout in (None, math.inf) else max(0, timeout))
            except Empty:
                raise self._timeout_error from None
