"""pyOpenSSL, which waits in C on a socket without a timeout. With one, its caller polls."""

from socket import socket
from typing import Any

from ..._tokens.errors import broke_connection
from ..._tokens.token import Cancelled
from .._install import Function, Library, Patch
from .._stdlib.connections import abort_send
from .._stoppable import stoppable


def _transfer(original: Function) -> Function:
    def transfer(*args: Any, **kwargs: Any) -> Any:
        sock = args[0]._socket
        waits = isinstance(sock, socket) and sock.gettimeout() is None
        if not waits or (calls := stoppable()) is None:
            return original(*args, **kwargs)
        try:
            return calls.run(abort_send, sock, original, args, kwargs)
        except Cancelled as stop:
            broke_connection(stop)
            raise

    return transfer


_METHODS = ("do_handshake", "read", "recv", "recv_into", "send", "sendall", "write")

PATCHES = Library(
    "pyOpenSSL",
    oldest="23.2.0",
    otherwise="its calls on a socket without a timeout will not be stopped",
    needs=["OpenSSL.SSL:Connection._socket"],
).patches(*(Patch(f"OpenSSL.SSL:Connection.{name}", _transfer) for name in _METHODS))
