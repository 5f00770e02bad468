"""What a stop does to a connection: it shuts it down. Unlike `close`, that ends a blocked call."""

import _socket
import errno
import socket
import sys
from contextlib import suppress
from typing import Any
from weakref import ref

from ..._tokens.clock import SYSTEM
from ..._tokens.durations import MILLISECOND, SECOND


def shut_down(descriptor: int, *, loop: object = None) -> None:
    """Not by the socket's own method, which switches a TLS socket to plain text.

    `loop` is the asyncio loop that waits for the socket, if it is not a thread that does.
    """
    with suppress(OSError, ValueError):  # it is closed or disconnected already
        borrowed = _socket.socket(fileno=descriptor)
        try:
            borrowed.shutdown(socket.SHUT_RDWR)
        finally:
            borrowed.detach()
        if sys.platform == "win32":
            if loop is None:
                _cancel_calls(descriptor)
            else:
                _wake_loop(loop, descriptor)


# Sockets take no new attribute, and a `WeakSet` is too slow to ask at every receive.
broken: dict[int, object] = {}
_accepted: dict[int, object] = {}
_ended: dict[int, object] = {}


def _add(sockets: dict[int, object], sock: object) -> None:
    key = id(sock)
    sockets[key] = ref(sock, lambda _: sockets.pop(key, None))


def note_accepted(sock: object) -> None:
    _add(_accepted, sock)


def note_ended(sock: object) -> None:
    """One side has ended TLS, so a read may return although nothing more arrives."""
    _add(_ended, sock)


def has_ended(sock: object) -> bool:
    return id(sock) in _ended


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


if sys.platform == "win32":  # where a shutdown does not end the calls that are blocked on a socket
    import ctypes
    from ctypes.wintypes import HANDLE

    _kernel32 = ctypes.WinDLL("kernel32")

    def _cancel_calls(descriptor: int) -> None:
        """Fail the calls on a socket that has been shut down, now and for the next second.

        A call with a timeout begins with a `select`, which blocks even if it follows the shutdown.
        """
        _cancel(socket.dup(descriptor), MILLISECOND)  # its own number may soon be another's

    def _cancel(descriptor: int, pause: int) -> None:
        _kernel32.CancelIoEx(HANDLE(descriptor), None)
        if pause < SECOND:
            SYSTEM.call_at(SYSTEM.now_ns() + pause, lambda: _cancel(descriptor, 2 * pause))
        else:
            socket.close(descriptor)

    def _wake_loop(loop: Any, descriptor: int) -> None:
        """Tell a selector loop, now and for the next second, that a socket is ready.

        To cancel the `select` would crash the loop. A false alarm, once the number is another
        socket's, is one that a reader must be ready for anyway.
        """

        def wake(pause: float) -> None:
            if key := loop._selector.get_map().get(descriptor):
                loop._process_events([(key, key.events)])
            if pause < 1:
                loop.call_later(pause, wake, 2 * pause)

        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(wake, 0.02)
