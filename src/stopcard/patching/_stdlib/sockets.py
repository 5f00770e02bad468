"""`socket.socket` and `ssl.SSLSocket`.

Most calls are made as they are, and a stop shuts the connection down. Where that would do harm, the
call's waiting is done for it first. Its result and its errors are still left to the original.
"""

import _socket
import errno
import os
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from importlib import import_module
from typing import Any

from ..._tokens.errors import broke_connection
from ..._tokens.system import Countdown
from ..._tokens.token import Cancelled
from .._calls import Calls
from .._install import Function, Patch
from .._stoppable import stoppable
from . import connections, readiness
from .connections import abort_receive, abort_send, broken, cut_short
from .lookups import is_name, look_up_name
from .threads import Waiter

_WINDOWS, _LINUX = sys.platform == "win32", sys.platform == "linux"
_SHUTDOWN_ENDS_A_RECEIVE = not _WINDOWS
_IN_PROGRESS = errno.EWOULDBLOCK if _WINDOWS else errno.EINPROGRESS
_HURRIED = getattr(socket, "MSG_DONTWAIT", 0) | getattr(socket, "MSG_ERRQUEUE", 0)
_STREAMS = {int(socket.SOCK_STREAM), int(getattr(socket, "SOCK_SEQPACKET", socket.SOCK_STREAM))}
_UNOPENED = _socket.socket.__new__(_socket.socket)
_type_of = vars(_socket.socket)["type"].__get__  # `sock.type` makes an enum, ten times slower


def _transfer(original: Function, *, name: str, flags_at: int = sys.maxsize) -> Function:
    """The send or receive `name`, whose flags are at `flags_at`, counting the socket."""
    tls_read = name == "read"
    receives = tls_read or name.startswith("recv")
    abort = abort_receive if receives else abort_send

    def transfer(*args: Any, **kwargs: Any) -> Any:
        sock = args[0]
        calls = stoppable() if sock.getblocking() else None
        if calls is None or (
            (kwargs or len(args) > flags_at) and _is_hurried(sock, args[flags_at:], kwargs)
        ):
            result = original(*args, **kwargs)
        elif _type_of(sock) not in _STREAMS:
            call = partial(original, *args, **kwargs)
            if receives and not _needs_no_data(name, *args, **kwargs):
                return _take_when_ready(calls, sock, call)
            return call()
        else:
            try:
                # OpenSSL takes the end of the input for an attack, and lets no server answer then.
                if tls_read and (sock.server_side or not _SHUTDOWN_ENDS_A_RECEIVE):
                    _wait_for_record(calls, *args, **kwargs)
                elif receives and not _SHUTDOWN_ENDS_A_RECEIVE:
                    _wait_for_data(calls, name, *args, **kwargs)
                result = calls.run(abort, sock, original, args, kwargs)
            except Cancelled as stop:
                abort(sock)  # a call within this one may have been stopped first
                broke_connection(stop)
                raise
        if receives and broken and id(sock) in broken:
            raise cut_short(sock)
        if tls_read and not result and _wants_data(*args, **kwargs):
            connections.note_ended(sock)
        return result

    return transfer


def _is_hurried(sock: Any, rest: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whatever the flags, a socket with a timeout waits."""
    flags = rest[0] if rest else kwargs.get("flags")
    return isinstance(flags, int) and bool(flags & _HURRIED) and sock.gettimeout() is None


def _needs_no_data(name: str, sock: Any, /, *args: Any, **kwargs: Any) -> bool:
    """Whether the receive `name` never asks the system. It raises the error for a bad argument."""
    with suppress(OSError):
        if name != "recvmsg_into":  # which would use up an iterator of buffers
            getattr(_UNOPENED, name)(*args, **kwargs)
            return True
    return False


def _wants_data(sock: Any, len: Any = 1024, buffer: Any = None) -> bool:
    """For the arguments of `SSLSocket.read`."""
    if buffer is None:
        return isinstance(len, int) and len > 0
    with memoryview(buffer) as view:
        return view.nbytes > 0 and not view.readonly


def _wait_for_record(calls: Calls, sock: Any, /, *args: Any, **kwargs: Any) -> None:
    """Do the waiting of a TLS read, unless OpenSSL has data, the end or an error for it already."""
    # There is no version before the handshake, and none after an error.
    if not sock.version() or sock.pending() or connections.has_ended(sock):
        return
    if _wants_data(sock, *args, **kwargs) and sock.fileno() >= 0:  # noqa: SIM102
        if not readiness.wait_for_socket(calls, sock.fileno(), sock.gettimeout()):
            raise TimeoutError("The read operation timed out")


def _wait_for_data(calls: Calls, name: str, sock: Any, /, *args: Any, **kwargs: Any) -> None:
    try:
        sock.getpeername()
    except OSError:
        return  # it is not connected, as the receive will say
    if not _needs_no_data(name, sock, *args, **kwargs):
        _wait_to_receive(calls, sock, _own_timeout(sock, socket.SO_RCVTIMEO))


def _wait_to_receive(calls: Calls, sock: Any, timeout: float | None) -> None:
    if not readiness.wait_for_socket(calls, sock.fileno(), timeout):
        if sock.gettimeout() is not None:
            raise TimeoutError("timed out")
        raise _system_error(errno.ETIMEDOUT if _WINDOWS else errno.EAGAIN)


def _own_timeout(sock: Any, option: int) -> float | None:
    """The socket's timeout in Python, or else the one that it has in the system as `option`."""
    timeout: float | None = sock.gettimeout()
    if timeout is not None:
        return timeout
    if _WINDOWS:
        return sock.getsockopt(socket.SOL_SOCKET, option) / 1000 or None
    if not os.get_blocking(sock.fileno()):
        return 0
    value = sock.getsockopt(socket.SOL_SOCKET, option, struct.calcsize("ll"))
    seconds, microseconds = struct.unpack("ll", value)
    return seconds + microseconds / 1e6 or None


def _system_error(code: int) -> OSError:
    if _WINDOWS:
        return OSError(0, import_module("ctypes").FormatError(code).rstrip("."), None, code)
    return OSError(code, os.strerror(code))


_takers: dict[int, list[Countdown]] = {}  # by descriptor: the calls that want it, first come first


def _take_when_ready(calls: Calls, sock: Any, take: Callable[[], Any]) -> Any:
    """Take a connection or a datagram once there is one. A stop leaves the socket as it is."""
    timeout = _own_timeout(sock, socket.SO_RCVTIMEO) if sock.fileno() >= 0 else None
    countdown = Countdown(timeout)
    while (descriptor := sock.fileno()) >= 0:
        _wait_to_receive(calls, sock, timeout)
        # Every waiting thread has woken, and all but one would block in `take`, out of reach.
        takers = _takers.setdefault(descriptor, [])
        try:
            takers.append(countdown)
            if takers[0] is countdown and readiness.is_ready(descriptor):
                return take()
        finally:
            takers.remove(countdown)  # in one step, which Ctrl-C cannot come before
        timeout = countdown.left()
    return take()  # which says that the socket is closed


def _accept(original: Function) -> Function:
    def accept(sock: Any) -> Any:
        if not sock.getblocking() or (calls := stoppable()) is None or not _is_listening(sock):
            pair = original(sock)
        else:
            pair = _take_when_ready(calls, sock, partial(original, sock))
        connections.note_accepted(pair[0])
        return pair

    return accept


def _is_listening(sock: Any) -> bool:
    try:
        return bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    except OSError:  # macOS does not tell
        return True


def _connect(original: Function, *, returns_code: bool = False) -> Function:
    """What `shutdown` does to a connect depends on the system, so a connect is made in steps."""

    def attempt(sock: Any, address: Any) -> int:
        try:
            return original(sock, address) or 0
        except BlockingIOError as error:
            return error.errno or 0

    def connect(sock: Any, address: Any, /) -> Any:
        is_stream = sock.getblocking() and sock.fileno() >= 0 and _type_of(sock) in _STREAMS
        if not is_stream or (calls := stoppable()) is None:
            return original(sock, address)
        try:
            calls.check()
            address = _resolved(calls, sock.family, address)
            code = _connect_in_steps(calls, sock, partial(attempt, sock, address))
        except Cancelled:
            sock.close()  # those who make a socket tend to close it only after an `OSError`
            raise
        if returns_code:
            return errno.EWOULDBLOCK if code is None else code
        if code != 0:
            raise TimeoutError("timed out") if code is None else _system_error(code)
        return None

    return connect


def _resolved(calls: Calls, family: int, address: Any) -> Any:
    """`address` with its name looked up, as `connect` would do it in C."""
    if family not in (socket.AF_INET, socket.AF_INET6) or not isinstance(address, tuple):
        return address
    if len(address) < 2 or not is_name(address[0]):
        return address
    host = bytes(address[0]) if isinstance(address[0], bytearray) else address[0]
    try:
        found = look_up_name(calls, host, partial(_socket.getaddrinfo, host, None, family))
    except UnicodeError:
        return address  # for which `connect` has an error of its own
    return (found[0][4][0], *address[1:])


def _connect_in_steps(calls: Calls, sock: Any, attempt: Callable[[], int]) -> int | None:
    """Return the system's code for the connect, or None at the socket's timeout in Python."""
    timeout = sock.gettimeout()
    if (longest := _own_timeout(sock, socket.SO_SNDTIMEO) if _LINUX else timeout) == 0:
        return attempt()
    countdown = Countdown(longest)
    while True:
        try:
            sock.settimeout(0)
            code = attempt()
        finally:
            sock.settimeout(timeout)
        if code == _IN_PROGRESS or (code == errno.EALREADY and timeout is None):
            break
        is_full = code == errno.EAGAIN and sock.family == getattr(socket, "AF_UNIX", None)
        if not is_full or timeout is not None or countdown.left() == 0:
            return code
        Waiter().wait(calls, 0.005)  # nothing tells when a Unix socket's backlog has room again
    if not readiness.wait_for_socket(calls, sock.fileno(), longest, writing=True):
        return code if timeout is None else None
    if timeout is None and _LINUX:
        return attempt()  # which takes the outcome, and leaves the socket as one call would
    return int(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))


def _unwrap(original: Function) -> Function:
    transfer = _transfer(original, name="unwrap")

    def unwrap(sock: Any) -> Any:
        connections.note_ended(sock)
        return transfer(sock)

    return unwrap


def _outside_any_block(original: Function) -> Function:
    """For `socketpair`, which never waits. Windows makes it by `connect` and `accept`."""
    return lambda *args, **kwargs: Context().run(original, *args, **kwargs)


def closing_on_a_stop(original: Function) -> Function:
    """For a handshake or a client's command, whose caller closes it only after an `Exception`."""

    def closing(sock: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(sock, *args, **kwargs)
        except Cancelled:
            sock.close()
            raise

    return closing


_FLAGS_AT = {
    **dict.fromkeys(["recv", "recvfrom", "send", "sendall", "sendto"], 2),
    **dict.fromkeys(["recv_into", "recvfrom_into", "recvmsg", "recvmsg_into", "sendmsg"], 3),
    "sendfile": sys.maxsize,
}
_handshake = partial(_transfer, name="do_handshake")

PATCHES = [
    Patch("socket:socket.accept", _accept),
    Patch("socket:socket.connect", _connect),
    Patch("socket:socket.connect_ex", partial(_connect, returns_code=True)),
    *(
        Patch(f"socket:socket.{name}", partial(_transfer, name=name, flags_at=flags_at))
        for name, flags_at in _FLAGS_AT.items()
        if hasattr(socket.socket, name)
    ),
    Patch("ssl:SSLSocket.do_handshake", lambda original: closing_on_a_stop(_handshake(original))),
    *(
        Patch(f"ssl:SSLSocket.{name}", partial(_transfer, name=name))
        for name in ("read", "send", "write")
    ),
    Patch("ssl:SSLSocket.unwrap", _unwrap),
]
if _WINDOWS:
    PATCHES.append(Patch("socket:socketpair", _outside_any_block))

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_takers.clear)
