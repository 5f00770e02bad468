"""httpcore and httpcore2, which httpx and httpx2 are built on.

The patches of the standard library stop their blocking calls, and a block interrupts their awaits.
These patches keep the pool whole after that, and spare the other requests on an HTTP/2 connection.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import Context
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from typing import Any

from stopcard import CancellationSource, shield

from ..._blocks.block import OUTSIDE, last_entered, own_interrupter
from ..._blocks.current import check, current_token
from ..._tasks.interrupter import ARMED
from ..._tokens.clock import default_here
from ..._tokens.errors import errors_in
from .. import _cleanup
from .._calls import Calls
from .._install import Function, Library, Patch
from .._stdlib.connections import shut_down
from .._stdlib.readiness import wait_until_ready
from .._stoppable import is_in_force, stoppable

_SLICE = 0.01


def _is_stopping() -> bool:
    """Whether a stop, or the framework's cancellation, is leaving a block through the caller."""
    error = sys.exception()
    if error is None or isinstance(error, GeneratorExit) or last_entered() is OUTSIDE:
        return False
    return is_in_force() and errors_in(error) is None


def will_be_interrupted() -> bool:
    """Whether a request of the current token would interrupt the caller's awaits."""
    interrupter = own_interrupter()
    return interrupter is not None and interrupter.mode is ARMED and is_in_force()


def _before(step: Function, original: Function) -> Function:
    def method(connection: Any, *args: Any, **options: Any) -> Any:
        step(connection)
        return original(connection, *args, **options)

    return method


def _after_a_stop(repair: Function, original: Function) -> Function:
    def method(self: Any, *args: Any, **options: Any) -> Any:
        try:
            return original(self, *args, **options)
        except BaseException:
            if _is_stopping():
                repair(self)
            raise

    async def async_method(self: Any, *args: Any, **options: Any) -> Any:
        try:
            return await original(self, *args, **options)
        except BaseException:
            if _is_stopping() and isawaitable(repairing := repair(self)):
                await repairing
            raise

    return async_method if iscoroutinefunction(original) else method


# The pool


def _assign_requests(original: Function) -> Function:
    """A request that is stopped while it has a new connection leaves that busy for ever."""

    def take_back_lost_slots(pool: Any) -> Any:
        if not _is_stopping():
            return original(pool)
        used = {request.connection for request in pool._requests}
        unused = (each for each in pool._connections if each not in used)
        lost = [each for each in unused if not (each.is_idle() and each.is_available())]
        for each in lost:
            pool._connections.remove(each)
        return [each for each in lost if not each.is_closed()] + original(pool)

    return take_back_lost_slots


def _has_expired(original: Function) -> Function:
    """httpcore sees that a connection is idle, and then takes a readable socket for a hang-up.

    By then the socket may hold the answer to another thread's request, which would fail.
    """
    return lambda connection: original(connection) and connection.is_idle()


def _shield_cancellation(original: Function) -> Function:
    """httpcore's shield is anyio's, which lets an interrupt on asyncio through."""

    @contextmanager
    def both_shields() -> Iterator[None]:
        with original(), shield(None):
            yield

    return lambda: both_shields() if own_interrupter() and is_in_force() else original()


def _close_connections(original: Function) -> Function:
    async def close_connections(pool: Any, closing: list[Any]) -> None:
        if closing:  # seldom, and the shields are costly
            await original(pool, closing)

    return close_connections


def _connect_tcp(original: Function) -> Function:
    """anyio cancels itself to end a connect, and in 4.9 that can swallow the interrupt."""

    async def connect_tcp(*args: Any, **options: Any) -> Any:
        armed = will_be_interrupted()
        stream = await original(*args, **options)
        if armed and current_token().requested:
            with shield(None):
                await stream.aclose()
            check()
        return stream

    return connect_tcp


def _close(stream: Any) -> Any:
    """httpcore closes the socket of a failed handshake only after an `Exception`."""
    return stream.aclose()


# HTTP/2, where requests share a connection
#
# 1. httpcore never resets a stream that is given up, so the server would go on with it. A stop
#    therefore retires the connection: it takes no new request, and closes after its last one.
# 2. A request that has sent nothing when its connection is retired moves to another.
# 3. A stop strikes where a request waits. Half a read or write would ruin the other requests.


def _retire(connection: Any) -> None:
    connection._used_all_stream_ids = True  # httpcore's own reason to retire one


def _retire_if_stopping(connection: Any) -> None:
    if _is_stopping():
        _retire(connection)


def _keep_for_others(connection: Any) -> None:
    """The pool would forget a "failed" connection that another request goes on to set up."""
    connection._connect_failed = False


def _refuse_if_retired(package: str, connection: Any) -> None:
    if connection._used_all_stream_ids:
        raise sys.modules[package].ConnectionNotAvailable


def _refuse_if_stopped(connection: Any) -> None:
    """Headers that have been queued would go out with the next write of any thread."""
    if calls := stoppable():
        calls.check()


class _StoppableLock:
    """In place of a lock that another thread may hold while it waits for the network."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        if (calls := stoppable()) is None:
            self._lock.acquire()
        else:
            while not self._lock.acquire(timeout=_SLICE):
                calls.check()

    def __exit__(self, *exc_info: object) -> None:
        self._lock.release()


def _with_stoppable_locks(names: list[str], original: Function) -> Function:
    def init(connection: Any, *args: Any, **options: Any) -> None:
        original(connection, *args, **options)
        if getattr(connection, "_http2", True):  # which is false if it will never be shared
            vars(connection).update({name: _StoppableLock() for name in names})

    return init


class _Cutter(ExitStack):
    """Around a read or write that nothing else stops. It swallows the error that it causes."""

    def __init__(self, connection: Any) -> None:
        super().__init__()
        self._connection, self._clock = connection, default_here(for_sleep=True)

    def cut_soon(self) -> None:
        """Shut the socket down: now, or after cleanup's second if there are other requests."""
        _retire(self._connection)  # first, so that no request joins after the count
        grace = _cleanup.CLEANUP_SECONDS if len(self._connection._events) > 1 else 0
        over = CancellationSource(timeout=grace, clock=self._clock).token
        self.enter_context(suppress(Exception))
        self.enter_context(over.register(lambda: shut_down(_socket_of(self._connection).fileno())))


def _socket_of(connection: Any) -> Any:
    """None for a network backend of the program's that has none."""
    return connection._network_stream.get_extra_info("socket")


def _transfer(calls: Calls, method: Function, connection: Any, request: Any) -> Any:
    """Unlike `calls.run`, it returns what a stop has overtaken: that may be for other requests."""
    with _Cutter(connection) as cutter:
        try:
            calls.begin(sys._getframe(), _Cutter.cut_soon, cutter)
            return Context().run(method, connection, request)  # outside any block
        finally:
            calls.end(sys._getframe())
    raise calls.stop()


def _read(package: str, original: Function) -> Function:
    def read(connection: Any, request: Any) -> Any:
        if (calls := stoppable()) is None or not (sock := _socket_of(connection)):
            return original(connection, request)
        timeout = request.extensions.get("timeout", {}).get("read")
        if _needs_data(package, connection) and not wait_until_ready(calls, sock.fileno(), timeout):
            connection._read_exception = sys.modules[package].ReadTimeout("timed out")
            connection._connection_error = True
        return _transfer(calls, original, connection, request)

    return read


def _needs_data(package: str, connection: Any) -> bool:
    """Whether a read is sure to wait for the socket. A tunnel's TLS has buffers of its own."""
    sock, plain = _socket_of(connection), sys.modules[f"{package}._backends.sync"].SyncStream
    if type(connection._network_stream) is not plain or connection._read_exception:
        return False
    return sock.fileno() >= 0 and not (hasattr(sock, "pending") and sock.pending())


def _write(original: Function) -> Function:
    def write(connection: Any, request: Any) -> None:
        if (calls := stoppable()) is None or not _socket_of(connection):
            original(connection, request)
        elif _has_output(connection):
            calls.check()
            _transfer(calls, original, connection, request)

    return write


def _write_async(original: Function) -> Function:
    async def write(connection: Any, request: Any) -> None:
        if not will_be_interrupted() or not _socket_of(connection):
            await original(connection, request)
        elif _has_output(connection):
            with _Cutter(connection) as cutter, current_token().register(cutter.cut_soon):
                with shield(None):
                    await original(connection, request)
            check()  # an upload may have no other await

    return write


def _has_output(connection: Any) -> bool:
    """Most of httpcore's writes are empty, and to guard one costs more than to make it."""
    return bool(connection._h2_state._data_to_send or connection._write_exception)


def _patches(package: str, *others: Patch, oldest: str) -> list[Patch]:
    pool, async_pool = f"{package}:ConnectionPool", f"{package}:AsyncConnectionPool"
    new, async_new = f"{package}:HTTPConnection", f"{package}:AsyncHTTPConnection"
    http2 = f"{package}._sync.http2:HTTP2Connection"
    async_http2 = f"{package}._async.http2:AsyncHTTP2Connection"
    locks = ["_init_lock", "_read_lock", "_write_lock"]
    state = ["_events", "_h2_state", "_network_stream", "_used_all_stream_ids"]
    errors = ["_connection_error", "_read_exception", "_write_exception"]
    moving = partial(_before, partial(_refuse_if_retired, package))
    wraps: dict[str, Function] = {
        f"{package}._backends.anyio:AnyIOBackend.connect_tcp": _connect_tcp,
        f"{package}._backends.anyio:AnyIOStream.start_tls": partial(_after_a_stop, _close),
        f"{package}._backends.trio:TrioStream.start_tls": partial(_after_a_stop, _close),
        f"{async_pool}._close_connections": _close_connections,
        f"{new}.__init__": partial(_with_stoppable_locks, ["_request_lock"]),
        f"{new}.handle_request": partial(_after_a_stop, _keep_for_others),
        f"{async_new}.handle_async_request": partial(_after_a_stop, _keep_for_others),
        f"{http2}.__init__": partial(_with_stoppable_locks, locks),
        f"{http2}.handle_request": partial(_before, _refuse_if_stopped),
        f"{http2}._read_incoming_data": partial(_read, package),
        f"{http2}._write_outgoing_data": _write,
        f"{async_http2}.handle_async_request": partial(_after_a_stop, _retire),
        f"{async_http2}._write_outgoing_data": _write_async,
    }
    for module in ("connection_pool", "http11", "http2"):
        wraps[f"{package}._async.{module}:AsyncShieldCancellation"] = _shield_cancellation
    for each in (pool, async_pool):
        wraps[f"{each}._assign_requests_to_connections"] = _assign_requests
    for each in (http2, async_http2):
        wraps[f"{each}._send_connection_init"] = wraps[f"{each}._send_request_headers"] = moving
        wraps[f"{each}._response_closed"] = partial(_before, _retire_if_stopping)
    return Library(
        package,
        oldest=oldest,
        otherwise="a stop may lose a slot of its pool, and fail other requests on HTTP/2",
        needs=[
            *(f"{pool}.{name}" for name in ("_connections", "_requests")),
            *(f"{new}.{name}" for name in ("_connect_failed", "_http2", "_request_lock")),
            *(f"{http2}.{name}" for name in (*locks, *state, *errors)),
            f"{package}._backends.sync:SyncStream",
            "h2.connection:H2Connection._data_to_send",
        ],
    ).patches(*(Patch(target, wrap, aliases=False) for target, wrap in wraps.items()), *others)


PATCHES = [
    *_patches(
        "httpcore", Patch("httpcore:HTTP11Connection.has_expired", _has_expired), oldest="1.0.3"
    ),
    *_patches("httpcore2", oldest="2.18.0"),
]
