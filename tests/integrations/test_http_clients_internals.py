"""The private parts of httpx, httpcore and urllib3 that the clients rely on are where they were."""

import inspect

import httpcore
import httpx
import pytest
import urllib3
from httpcore._sync.connection_pool import PoolRequest
from urllib3.connection import HTTPConnection, HTTPSConnection

POOLS = httpcore.ConnectionPool, httpcore.AsyncConnectionPool


@pytest.mark.parametrize(
    ("caller", "use"),
    [
        (httpx.Client._send_single_request, "self._transport_for_url(request.url)"),
        (httpx.AsyncClient._send_single_request, "self._transport_for_url(request.url)"),
        (httpcore.ConnectionPool.handle_request, "self._assign_requests_to_connections()"),
        (POOLS[1].handle_async_request, "self._assign_requests_to_connections()"),
        (POOLS[1].handle_async_request, "await self._close_connections(closing)"),
        (PoolRequest.wait_for_connection, "self._connection_acquired.wait(timeout=timeout)"),
        (PoolRequest.assign_to_connection, "self._connection_acquired.set()"),
        (httpcore.SyncBackend.connect_tcp, "SyncStream(sock)"),
        *[(pool.create_connection, "network_backend=self._network_backend") for pool in POOLS],
        (urllib3.HTTPConnectionPool.urlopen, "self._get_conn(timeout=pool_timeout)"),
        (HTTPConnection.connect, "self._new_conn()"),
        (HTTPSConnection.connect, "self._new_conn()"),
        (HTTPConnection._new_conn, "(self._dns_host, self.port)"),
        (urllib3.Retry.sleep, "self._sleep_backoff()"),
        (urllib3.HTTPResponse.read, "self._raw_read("),
    ],
)
def test_library_still_calls_what_stopcard_replaces(caller, use):
    assert use in inspect.getsource(caller)


@pytest.mark.parametrize("kind", [httpx.HTTPTransport, httpx.AsyncHTTPTransport])
def test_transport_still_holds_a_pool_with_the_known_fields(kind):
    (pool,) = [part for part in vars(kind(verify=False)).values() if isinstance(part, POOLS)]
    fields = {"_connections", "_requests", "_network_backend", "_http2", "_optional_thread_lock"}
    assert fields <= vars(pool).keys()
