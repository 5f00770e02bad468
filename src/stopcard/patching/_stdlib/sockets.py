"""`socket.socket` and `ssl.SSLSocket`."""

import _socket
import errno
import os
import socket
import sys
from collections.abc import Callable
from contextvars import Context
from functools import partial
from typing import Any

from ..._tokens.errors import broke_connection
from ..._tokens.system import Countdown
from ..._tokens.token import Cancelled
from .._calls import Calls
from .._install import Function, Patch
from .._stoppable import stoppable
from .connecting import connect
from .connections import abort_receive, abort_send, broken, cut_short, note_accepted
from .readiness import is_ready, wait_until_ready

_SHUTDOWN_ENDS_A_RECEIVE = os.name != "nt"
_DONT_WAIT = getattr(socket, "MSG_DONTWAIT", 0)
_type_of = vars(_socket.socket)["type"].__get__  # `sock.type` makes an enum, ten times slower
_STREAMS = {int(socket.SOCK_STREAM), int(getattr(socket, "SOCK_SEQPACKET", socket.SOCK_STREAM))}


def _transfer(
    original: Function, *, receives: bool, tls: bool = False, flags_at: int = sys.maxsize
) -> Function:
    """A send or a receive, whose flags are the argument at `flags_at`, counting the socket."""
    abort = abort_receive if receives else abort_send

    def transfer(*args: Any, **kwargs: Any) -> Any:
        sock = args[0]
        calls = stoppable() if sock.getblocking() else None
        if calls is None or (
            (kwargs or len(args) > flags_at) and _hurried(args[flags_at:], kwargs)
        ):
            result = original(*args, **kwargs)
        elif _type_of(sock) not in _STREAMS:
            call = partial(original, *args, **kwargs)
            return _take_when_ready(calls, sock, call) if receives else call()
        else:
            try:
                # OpenSSL takes the end of the input for an attack, and lets no server answer then.
                if receives and (not _SHUTDOWN_ENDS_A_RECEIVE or (tls and sock.server_side)):
                    _wait_for_data(calls, *args)
                result = calls.run(abort, sock, original, args, kwargs)
            except Cancelled as stop:
                abort(sock)  # a call within this one may have been stopped first
                broke_connection(stop)
                raise
        if receives and broken and id(sock) in broken:
            raise cut_short(sock)
        return result

    return transfer


def _hurried(rest: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    flags = rest[0] if rest else kwargs.get("flags")
    return isinstance(flags, int) and bool(flags & _DONT_WAIT)


def _wait_for_data(calls: Calls, sock: Any, *args: Any) -> None:
    """Do a receive's waiting for it, where a shutdown is not the way to end that."""
    tls = hasattr(sock, "pending")
    wants_nothing = len(args) == 1 and isinstance(args[0], int) and args[0] == 0
    if wants_nothing or sock.fileno() < 0 or (tls and sock.pending()):
        return
    if not wait_until_ready(calls, sock.fileno(), sock.gettimeout()):
        raise TimeoutError("The read operation timed out" if tls else "timed out")


_taking: dict[int, object] = {}


def _take_when_ready(calls: Calls, sock: Any, take: Callable[[], Any]) -> Any:
    """Take a connection or a datagram once there is one. A stop leaves the socket as it is."""
    descriptor, countdown, turn = sock.fileno(), Countdown(sock.gettimeout()), object()
    while descriptor >= 0:
        if not wait_until_ready(calls, descriptor, countdown.left()):
            raise TimeoutError("timed out")
        # Every waiting thread has woken, and all but one would block in `take`, out of reach.
        if _taking.setdefault(descriptor, turn) is turn:
            try:
                if is_ready(descriptor):
                    return take()
            finally:
                _taking.pop(descriptor, None)
        descriptor = sock.fileno()
    return take()  # which says that the socket is closed


def _accept(original: Function) -> Function:
    def accept(sock: Any) -> Any:
        if not sock.getblocking() or (calls := stoppable()) is None or not _is_listening(sock):
            pair = original(sock)
        else:
            pair = _take_when_ready(calls, sock, partial(original, sock))
        note_accepted(pair[0])
        return pair

    return accept


def _is_listening(sock: Any) -> bool:
    try:
        return bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    except OSError:  # macOS does not tell
        return True


def _connecting(sock: Any) -> Calls | None:
    return stoppable() if sock.getblocking() and _type_of(sock) in _STREAMS else None


def _connect(original: Function) -> Function:
    def stoppable_connect(sock: Any, address: Any, /) -> None:
        if calls := _connecting(sock):
            connect(calls, sock, address, original)
        else:
            original(sock, address)

    return stoppable_connect


def _connect_ex(original: Function) -> Function:
    def start(sock: Any, address: Any) -> None:
        if code := original(sock, address):
            raise OSError(code, os.strerror(code))

    def connect_ex(sock: Any, address: Any, /) -> Any:
        if (calls := _connecting(sock)) is None:
            return original(sock, address)
        try:
            connect(calls, sock, address, start)
        except socket.gaierror:
            raise
        except OSError as error:
            return error.errno or errno.EWOULDBLOCK  # which stands for its timeout
        return 0

    return connect_ex


def _outside_any_block(original: Function) -> Function:
    """For `socketpair`, which never waits. Windows makes it by `connect` and `accept`."""
    return lambda *args, **kwargs: Context().run(original, *args, **kwargs)


def closing_on_a_stop(original: Function) -> Function:
    """For a handshake: those who make a socket tend to close it only after an `OSError`."""

    def closing(sock: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(sock, *args, **kwargs)
        except Cancelled:
            sock.close()
            raise

    return closing


_send = partial(_transfer, receives=False)
_receive = partial(_transfer, receives=True)

_PLAIN: dict[str, Callable[[Function], Function]] = {
    "accept": _accept,
    "connect": _connect,
    "connect_ex": _connect_ex,
    "recv": partial(_receive, flags_at=2),
    "recv_into": partial(_receive, flags_at=3),
    "recvfrom": partial(_receive, flags_at=2),
    "recvfrom_into": partial(_receive, flags_at=3),
    "recvmsg": partial(_receive, flags_at=3),
    "recvmsg_into": partial(_receive, flags_at=3),
    "send": partial(_send, flags_at=2),
    "sendall": partial(_send, flags_at=2),
    "sendfile": _send,
    "sendmsg": partial(_send, flags_at=3),
    "sendto": partial(_send, flags_at=2),
}

PATCHES = [
    *(
        Patch(f"socket:socket.{name}", wrap)
        for name, wrap in _PLAIN.items()
        if hasattr(socket.socket, name)
    ),
    Patch("ssl:SSLSocket.do_handshake", lambda original: closing_on_a_stop(_send(original))),
    Patch("ssl:SSLSocket.read", partial(_receive, tls=True)),
    Patch("ssl:SSLSocket.send", _send),
    Patch("ssl:SSLSocket.unwrap", _send),
    Patch("ssl:SSLSocket.write", _send),
]
if os.name == "nt":
    PATCHES.append(Patch("socket:socketpair", _outside_any_block))

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_taking.clear)
