"""A connect that a stop ends. What `shutdown` does to one in progress depends on the system."""

import _socket
import errno
import os
import socket
from collections.abc import Callable
from typing import Any

from ..._tokens.token import Cancelled
from .._calls import Calls
from .lookups import is_name, look_up
from .readiness import wait_until_ready
from .threads import Waiter

_IN_PROGRESS = errno.EWOULDBLOCK if os.name == "nt" else errno.EINPROGRESS
_RETRY = 0.005


def connect(
    calls: Calls,
    sock: socket.socket,
    address: Any,
    start: Callable[[Any, Any], object] | None = None,
) -> None:
    """`sock.connect(address)` for a blocking stream socket, through `start` if that is given.

    A stop closes the socket, since those who make one tend to close it only after an `OSError`.
    """
    try:
        calls.check()
        _connect(calls, sock, _resolved(calls, sock, address), start or type(sock).connect)
    except Cancelled:
        sock.close()
        raise


def _resolved(calls: Calls, sock: socket.socket, address: Any) -> Any:
    """`address` with its name looked up, as `connect` would do it in C."""
    family = sock.family
    if family not in (socket.AF_INET, socket.AF_INET6) or not isinstance(address, tuple):
        return address
    if len(address) < 2 or not is_name(address[0]):
        return address
    host = bytes(address[0]) if isinstance(address[0], bytearray) else address[0]
    found = look_up(calls, lambda: _socket.getaddrinfo(host, None, family))
    return (found[0][4][0], *address[1:])


def _connect(
    calls: Calls, sock: socket.socket, address: Any, start: Callable[[Any, Any], object]
) -> None:
    timeout = sock.gettimeout()
    while True:
        sock.settimeout(0)
        try:
            start(sock, address)
            return
        except BlockingIOError as error:
            if error.errno == _IN_PROGRESS or (error.errno == errno.EALREADY and timeout is None):
                break
            if timeout is not None or sock.family != getattr(socket, "AF_UNIX", None):
                raise
        finally:
            sock.settimeout(timeout)
        # A Unix socket's backlog is full, and nothing tells when it has room again.
        Waiter().wait(calls, _RETRY)
    if not wait_until_ready(calls, sock.fileno(), timeout, writing=True):
        raise TimeoutError("timed out")
    if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise OSError(code, os.strerror(code))
