"""The pools of urllib3, httpcore and httpcore2, which a stop would otherwise leave wrong."""

from typing import Any

from stopcard import Cancelled

from .._install import Patch
from . import _repairs as repairs


def _spoiling_http2(method: repairs.Method) -> repairs.Method:
    """httpcore would give the broken connection to the next request, as it minds only errors."""

    def note_a_stop(connection: Any, *args: Any, **options: Any) -> Any:
        try:
            return method(connection, *args, **options)
        except Cancelled:
            connection._connection_error = True
            raise

    return note_a_stop


def _httpcore(name: str) -> list[Patch]:
    assign = repairs.assign_requests_to_connections
    return [
        Patch(f"{name}:ConnectionPool._assign_requests_to_connections", assign),
        Patch(f"{name}:AsyncConnectionPool._assign_requests_to_connections", assign),
        Patch(f"{name}:AsyncConnectionPool._close_connections", repairs.aclose),
        Patch(f"{name}._async.connection_pool:PoolByteStream.aclose", repairs.aclose),
        Patch(f"{name}._sync.http2:HTTP2Connection._read_incoming_data", _spoiling_http2),
        Patch(f"{name}._sync.http2:HTTP2Connection._write_outgoing_data", _spoiling_http2),
    ]


PATCHES = [
    Patch("urllib3.connectionpool:HTTPConnectionPool._get_conn", repairs.get_conn),
    Patch("urllib3.connectionpool:HTTPConnectionPool.urlopen", repairs.urlopen),
    Patch("urllib3.response:HTTPResponse._error_catcher", repairs.error_catcher),
    Patch("urllib3.response:HTTPResponse.stream", repairs.stream),
    Patch("httpcore:HTTP11Connection.has_expired", repairs.has_expired),
    *_httpcore("httpcore"),
    *_httpcore("httpcore2"),
]
