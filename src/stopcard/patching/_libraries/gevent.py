"""gevent's versions of the blocking calls, which its patch puts in place of the standard ones.

They all wait in the hub, so a stop is thrown into the greenlet, as `gevent.Timeout` is.
"""

import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ..._tokens.errors import broke_connection
from ..._tokens.system import LONGEST_SLEEP, waits
from ..._tokens.token import Cancelled
from .._calls import Calls
from .._install import Function, Library, Patch
from .._stdlib import subprocess as _subprocess
from .._stdlib.connections import abort_receive, abort_send, broken, cut_short, note_accepted
from .._stdlib.lookups import LOOKUPS
from .._stdlib.selectors import stoppable_select
from .._stdlib.sockets import closing_on_a_stop
from .._stoppable import stoppable


class _Thrown(BaseException):
    """Unwinds gevent's own code, up to the call that turns it into `Cancelled`."""


@contextmanager
def _bell() -> Iterator[Any]:
    """A watcher that any thread may ring, which ends the `with` block if that waits in the hub."""
    gevent = sys.modules["gevent"]
    loop, own = gevent.get_hub().loop, _Thrown()
    bell = loop.async_(priority=loop.MINPRI)  # after a timeout of zero
    bell.start(gevent.getcurrent().throw, own)
    try:
        yield bell
    except _Thrown as thrown:
        if thrown is not own:
            raise
        own.__traceback__ = None  # which leads back here
    finally:
        bell.stop()
        bell.close()


def _in_hub(calls: Calls | None, call: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Make a call that waits in gevent's hub. Raises the stop of `calls`, if there are any."""
    if calls is None:
        return call(*args, **kwargs)
    with _bell() as bell:
        return calls.run(type(bell).send, bell, call, args, kwargs)
    raise calls.stop()


def _switch(original: Function) -> Function:
    """Events and queues are compiled, and take no patch. They are met as they enter the hub.

    Having no frame, they seem to be their caller. Locks have one, and so do waits for a socket.
    """

    def switch(hub: Any) -> Any:
        caller = sys._getframe(1).f_back  # past the stand-in
        package = caller and caller.f_globals.get("__name__", "").partition(".")[0]
        if caller is None or package in ("gevent", "stopcard") or (calls := stoppable()) is None:
            return original(hub)
        with _bell() as bell:
            try:  # an item that comes with the stop is delivered
                calls.begin(caller, type(bell).send, bell)
                return original(hub)
            finally:
                calls.end(caller)
        raise calls.stop()

    return switch


def _waiting(original: Function, *, timeout_at: int = sys.maxsize) -> Function:
    """For a call whose timeout, if it has one, is the argument at `timeout_at`."""

    def wait(*args: Any, **kwargs: Any) -> Any:
        timeout = args[timeout_at] if len(args) > timeout_at else kwargs.get("timeout")
        return _in_hub(stoppable_select(timeout), original, *args, **kwargs)

    return wait


def _sleep(original: Function) -> Function:
    def sleep(seconds: Any = 0, ref: Any = True) -> Any:
        calls = stoppable(sleeps=True) if waits(seconds, LONGEST_SLEEP) else None
        return _in_hub(calls, original, seconds, ref)

    return sleep


def _poll(original: Function) -> Function:
    def poll(self: Any, timeout: Any = None) -> Any:
        calls = None if timeout == 0 else stoppable_select(None)  # a negative timeout is for ever
        return _in_hub(calls, original, self, timeout)

    return poll


def _child(original: Function, *, timeout_at: int) -> Function:
    waiting = _waiting(original, timeout_at=timeout_at)

    def wait(process: Any, *args: Any, **kwargs: Any) -> Any:
        return (waiting if process.returncode is None else original)(process, *args, **kwargs)

    return wait


def _on_socket(original: Function) -> Function:
    def call(sock: Any, /, *args: Any, **kwargs: Any) -> Any:
        calls = stoppable() if waits(sock.gettimeout()) else None
        return _in_hub(calls, original, sock, *args, **kwargs)

    return call


def _accept(original: Function) -> Function:
    waiting = _on_socket(original)

    def accept(sock: Any) -> Any:
        pair = waiting(sock)
        note_accepted(pair[0])
        return pair

    return accept


def _server_accept(original: Function) -> Function:
    def do_read(server: Any) -> Any:
        if (pair := original(server)) is not None:
            note_accepted(pair[0])
        return pair

    return do_read


def _transfer(original: Function, *, receives: bool) -> Function:
    waiting = _on_socket(original)

    def transfer(sock: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (receives or _is_stream(sock)):
            return original(sock, *args, **kwargs)
        try:
            result = waiting(sock, *args, **kwargs)
        except Cancelled as stop:
            if _is_stream(sock):
                (abort_receive if receives else abort_send)(sock)
                broke_connection(stop)
            raise
        if receives and id(sock) in broken:
            raise cut_short(sock)
        return result

    return transfer


def _is_stream(sock: Any) -> bool:
    return bool(sock._sock.type != socket.SOCK_DGRAM)


def _connect(original: Function) -> Function:
    waiting = closing_on_a_stop(_on_socket(original))
    return lambda sock, address: (waiting if _is_stream(sock) else original)(sock, address)


_send = partial(_transfer, receives=False)
_receive = partial(_transfer, receives=True)
_SOCKET = "gevent._socket3:socket"
_TLS = "gevent.ssl:SSLSocket"
_GEVENT = Library(
    "gevent",
    oldest="23.9.1",
    otherwise="calls that wait in gevent will not be stopped",
    needs=[f"{_SOCKET}._sock"],
)

PATCHES = _GEVENT.patches(
    Patch("gevent.hub:Hub.switch", _switch),
    Patch("gevent.hub:Hub.wait", lambda original: original),  # only for its frame: see `_switch`
    Patch("gevent.hub:sleep", _sleep),
    Patch("gevent.select:select", partial(_waiting, timeout_at=3)),
    Patch("gevent.select:poll.poll", _poll),
    Patch("gevent.selectors:GeventSelector.select", partial(_waiting, timeout_at=1)),
    *(Patch(f"gevent._socketcommon:{name}", _waiting) for name in LOOKUPS),
    Patch(f"{_SOCKET}.accept", _accept),
    Patch("gevent.server:StreamServer.do_read", _server_accept),
    Patch(f"{_SOCKET}.connect", _connect),
    Patch(f"{_SOCKET}.connect_ex", _connect),
    *(
        Patch(f"{_SOCKET}.{name}", _receive)
        for name in ("recv", "recv_into", "recvfrom", "recvfrom_into")
    ),
    Patch(f"{_SOCKET}.send", _send),  # which `sendall` and `sendfile` call
    Patch(f"{_TLS}.do_handshake", lambda original: closing_on_a_stop(_send(original))),
    Patch(f"{_TLS}.read", _receive),
    Patch(f"{_TLS}.send", _send),
    Patch(f"{_TLS}.write", _send),
    Patch("gevent.subprocess:Popen.wait", partial(_child, timeout_at=1)),
    Patch("gevent.subprocess:Popen.communicate", partial(_waiting, timeout_at=2)),
    Patch("gevent.subprocess:Popen.__exit__", _subprocess.killing_on_a_stop),
)
