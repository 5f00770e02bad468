"""What is known about a stream socket: whether it was accepted, and whether a stop broke it."""

import _socket
import errno
from contextlib import suppress
from typing import Any
from weakref import ref

from .streams import shut_down

# Sockets take no new attribute, and a `WeakSet` is too slow to ask at every receive.
broken: dict[int, object] = {}
_accepted: dict[int, object] = {}


def _add(sockets: dict[int, object], sock: object) -> None:
    key = id(sock)
    sockets[key] = ref(sock, lambda _: sockets.pop(key, None))


def note_accepted(sock: object) -> None:
    _add(_accepted, sock)


def abort_send(sock: Any) -> None:
    _add(broken, sock)
    shut_down(sock.fileno())


def abort_receive(sock: Any) -> None:
    """A server can still answer."""
    if not _is_serving(sock):
        return abort_send(sock)
    _add(broken, sock)
    # Not as `shut_down` does it, which makes a socket non-blocking if there is a default timeout.
    with suppress(OSError, TypeError):  # it is closed already
        _socket.socket.shutdown(getattr(sock, "_sock", sock), _socket.SHUT_RD)  # gevent wraps one


def _is_serving(sock: object) -> bool:
    return id(sock) in _accepted or getattr(sock, "server_side", False)


def cut_short(sock: object) -> OSError:
    """For a receive on a broken socket, which would find a stale reply, or an end that is none."""
    # A server takes a reset for its client's leaving, and logs any other error.
    code = errno.ECONNRESET if _is_serving(sock) else errno.ECONNABORTED
    return OSError(code, "the connection was shut down by a stop")
