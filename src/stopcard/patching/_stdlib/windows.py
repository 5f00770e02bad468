"""Ending the calls that are blocked on a socket, which a shutdown does not do on Windows."""

import ctypes
import socket
import sys
from contextlib import suppress
from ctypes.wintypes import HANDLE
from typing import Any

from ..._tokens.clock import SYSTEM
from ..._tokens.durations import MILLISECOND, SECOND

assert sys.platform == "win32"

_kernel32 = ctypes.WinDLL("kernel32")


def cancel_calls(descriptor: int) -> None:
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


def wake_loop(loop: Any, descriptor: int) -> None:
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
