"""PostgreSQL's cancel request, which travels on a connection of its own.

The drivers' own `cancel()` keeps the GIL until the server answers, so a frozen server would freeze
the whole process. Each function here takes what it needs from the connection at once, which may
then be closed. It returns a `Send`, to be called on a thread that may block.
"""

import _thread
import re
import selectors
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

Send = Callable[[Callable[[], object]], object]
"""Sends the request, and calls its argument once the server has answered or has refused."""

_PATIENCE = 30  # seconds for which a request waits, where libpq lets it give up


def for_psycopg(connection: Any) -> Send:
    psycopg, pgconn = sys.modules["psycopg"], connection.pgconn
    if hasattr(psycopg, "capabilities") and psycopg.capabilities.has_cancel_safe():
        return partial(_poll, pgconn.cancel_conn())
    if psycopg.pq.__impl__ == "python":  # on ctypes, which releases the GIL
        return partial(_in_native_thread, pgconn.get_cancel().cancel)
    return _through_libpq(type(pgconn).__module__, pgconn.pgconn_ptr)


def for_psycopg2(connection: Any) -> Send:
    if _library_of("psycopg2._psycopg") is None:
        return partial(_in_native_thread, connection.cancel)
    return _through_libpq("psycopg2._psycopg", connection.pgconn_ptr)


def _poll(request: Any, done: Callable[[], object]) -> None:
    """libpq 17's way, which never blocks, and is encrypted if the connection is."""
    psycopg = sys.modules["psycopg"]
    status = psycopg.pq.PollingStatus
    events = {status.READING: selectors.EVENT_READ, status.WRITING: selectors.EVENT_WRITE}
    try:
        with suppress(psycopg.Error):
            request.start()
            wanted = status.WRITING
            while wanted in events:
                with selectors.DefaultSelector() as selector:
                    selector.register(request.socket, events[wanted])
                    if not selector.select(_PATIENCE):
                        break
                wanted = request.poll()
    finally:
        request.finish()
        done()


def _through_libpq(extension: str, pgconn: int) -> Send:
    from ctypes import create_string_buffer

    libpq = _libpq(extension)
    request = libpq.PQgetCancel(pgconn)

    def cancel() -> None:
        error = create_string_buffer(256)
        libpq.PQcancel(request, error, len(error))
        libpq.PQfreeCancel(request)

    return partial(_in_native_thread, cancel)


@cache
def _library_of(extension: str) -> str | None:
    """The library in which to find libpq's functions, or None if the extension hides them."""
    path = sys.modules[extension].__file__
    if sys.platform == "win32":  # where an extension does not lead to the libraries that it uses
        # It has the name of the one that it has loaded, which a wheel makes longer with a hash.
        names = re.findall(rb"(?i)libpq[\w-]*\.dll", Path(path or "").read_bytes())
        return max(map(bytes.decode, names), key=len, default=None)
    return path


@cache
def _libpq(extension: str) -> Any:
    """The very copy of libpq that this extension module uses."""
    from ctypes import CDLL, c_char_p, c_int, c_void_p

    libpq = CDLL(_library_of(extension))
    libpq.PQgetCancel.restype = c_void_p
    libpq.PQgetCancel.argtypes = libpq.PQfreeCancel.argtypes = [c_void_p]
    libpq.PQcancel.argtypes = [c_void_p, c_char_p, c_int]
    return libpq


def _in_native_thread(cancel: Callable[[], object], done: Callable[[], object]) -> None:
    """Under gevent an ordinary thread is a greenlet, in which C code would block all the others."""

    def run() -> None:
        with suppress(Exception):  # the request is repeated if the statement runs on
            cancel()
        done()

    start = _thread.start_new_thread
    if monkey := sys.modules.get("gevent.monkey"):
        start = monkey.get_original("_thread", "start_new_thread")
    start(run, ())
