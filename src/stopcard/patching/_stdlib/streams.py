"""What a stop does to a connection: it shuts it down. Unlike `close`, that ends a blocked call."""

import _socket
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType

from ..._tokens.errors import broke_connection
from .._calls import Calls

if sys.platform == "win32":
    from .windows import cancel_calls, wake_loop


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
                cancel_calls(descriptor)
            else:
                wake_loop(loop, descriptor)


class aborting:  # noqa: N801
    """A block of calls on the socket `fileno()`. A stop shuts that down, and raises `Cancelled`."""

    def __init__(self, calls: Calls, fileno: Callable[[], int]) -> None:
        self._calls = calls
        self._fileno = fileno

    def __enter__(self) -> None:
        self._frame = sys._getframe()  # one of its own, since a function may nest several blocks
        if not self._calls.begin(self._frame, _shut_down_by, self._fileno):
            self.__exit__(None, None, None)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        aborted = self._calls.end(self._frame)
        del self._frame
        if aborted and isinstance(error, Exception | None):
            raise broke_connection(self._calls.stop()) from None


def _shut_down_by(fileno: Callable[[], int]) -> None:
    with suppress(OSError, ValueError, AttributeError):  # its owner has let go of it
        shut_down(fileno())
