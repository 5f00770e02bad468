"""The shared socket logic under the current token, as the client classes use it."""

import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from stopcard import NEVER, current_token

from ...patching._calls import Calls
from ...patching._stdlib import connecting, lookups
from ...patching._stdlib import connections as streams


def aborting(fileno: Callable[[], int]) -> AbstractContextManager[None]:
    """A block in which a stop shuts the socket down, and raises `Cancelled`."""
    token = current_token()
    return nullcontext() if token is NEVER else streams.aborting(Calls(token), fileno)


@contextmanager
def aborting_handshake(sock: socket.socket) -> Iterator[None]:
    """Like `aborting`, for a block in which `ssl` takes the descriptor away from `sock`."""
    spare = socket.dup(sock.fileno())
    try:
        with aborting(lambda: spare):
            yield
    finally:
        socket.close(spare)


def connect(
    address: tuple[str, int],
    timeout: float | None,
    source: tuple[str, int] | None,
    options: Iterable[Any] | None,
    family: int = socket.AF_UNSPEC,
) -> socket.socket:
    """`socket.create_connection`, which has no way to be woken."""
    calls, options = Calls(current_token()), tuple(options or ())
    candidates = lookups.getaddrinfo(calls, *address, family, socket.SOCK_STREAM)
    for candidate in candidates:
        try:
            return _connect_to(calls, candidate, timeout, source, options)
        except OSError:
            if candidate is candidates[-1]:
                raise
    raise OSError("getaddrinfo returns an empty list")


def _connect_to(
    calls: Calls,
    candidate: Any,
    timeout: float | None,
    source: tuple[str, int] | None,
    options: Iterable[Any],
) -> socket.socket:
    family, kind, protocol, _, address = candidate
    sock = socket.socket(family, kind, protocol)
    try:
        for option in options:
            sock.setsockopt(*option)
        if source:
            sock.bind(source)
        sock.settimeout(timeout)
        connecting.connect(calls, sock, address)
    except BaseException:
        sock.close()
        raise
    return sock
