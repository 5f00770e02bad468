"""Blocking socket calls that a stop ends."""

import os
import selectors
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from stopcard import as_cancellation, check


def aborting(fileno: Callable[[], int]) -> as_cancellation:
    """A block in which a stop shuts the socket down. Unlike `close`, that ends a blocked call."""

    def shut_down() -> None:
        # Not the socket's own method: a TLS socket's would switch it to plain text.
        with suppress(OSError, ValueError):  # it is closed or disconnected already
            borrowed = socket.socket(fileno=fileno())
            try:
                borrowed.shutdown(socket.SHUT_RDWR)
            finally:
                borrowed.detach()

    return as_cancellation(Exception, abort=shut_down)


@contextmanager
def aborting_handshake(sock: socket.socket) -> Iterator[None]:
    """Like `aborting`, for a block in which `ssl` takes the descriptor away from `sock`."""
    spare = socket.dup(sock.fileno())
    try:
        with aborting(lambda: spare):
            yield
    finally:
        socket.close(spare)


def is_writable(sock: Any) -> bool:
    """Whether `sock` is open, and has room for more."""
    with selectors.DefaultSelector() as selector, suppress(OSError, ValueError):
        selector.register(sock, selectors.EVENT_WRITE)
        return bool(selector.select(0))
    return False


def connect(
    address: tuple[str, int],
    timeout: float | None,
    source: tuple[str, int] | None,
    options: Iterable[Any] | None,
    family: int = socket.AF_UNSPEC,
) -> socket.socket:
    """`socket.create_connection`, which has no way to be woken. The DNS lookup still has none."""
    check()
    options = tuple(options or ())
    candidates = socket.getaddrinfo(*address, family, socket.SOCK_STREAM)
    for candidate in candidates:
        try:
            return _connect_to(candidate, timeout, source, options)
        except OSError:
            if candidate is candidates[-1]:
                raise
    raise OSError("getaddrinfo returns an empty list")


def _connect_to(
    candidate: Any, timeout: float | None, source: tuple[str, int] | None, options: Iterable[Any]
) -> socket.socket:
    check()
    family, kind, protocol, _, address = candidate
    sock = socket.socket(family, kind, protocol)
    try:
        for option in options:
            sock.setsockopt(*option)
        if source:
            sock.bind(source)
        sock.setblocking(False)
        try:
            sock.connect(address)
        except BlockingIOError:
            _wait_until_connected(sock, timeout)
        sock.settimeout(timeout)
    except BaseException:
        sock.close()
        raise
    return sock


def _wait_until_connected(sock: socket.socket, timeout: float | None) -> None:
    # What `shutdown` does to a connect in progress depends on the system, so ring a bell.
    bell, ringer = socket.socketpair()
    with bell, ringer, selectors.DefaultSelector() as selector:
        selector.register(sock, selectors.EVENT_WRITE)
        selector.register(bell, selectors.EVENT_READ)
        with as_cancellation(abort=lambda: ringer.send(b"!")):
            ready = selector.select(timeout and min(timeout, 86400))  # more can overflow
    if not ready:
        raise TimeoutError("timed out")
    if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise OSError(code, os.strerror(code))
