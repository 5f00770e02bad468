"""Name lookups. Nothing can interrupt the resolver, so it runs in a thread that can be left."""

import _thread
import socket
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from ..._blocks.shield import shield
from .._calls import Calls, release
from .._install import Function, Patch
from .._stoppable import stoppable

T = TypeVar("T")


def look_up(calls: Calls, resolve: Callable[[], T]) -> T:
    """Return `resolve()`. On a stop it raises `Cancelled`, and the lookup finishes unseen."""
    calls.check()
    results: list[T] = []
    errors: list[BaseException] = []
    done = _thread.allocate_lock()
    done.acquire()

    def work() -> None:
        try:
            with shield(None):
                results.append(resolve())
        except BaseException as error:
            errors.append(error)
        release(done)

    try:
        _thread.start_new_thread(copy_context().run, (work,))
    except RuntimeError:  # the interpreter is exiting, or out of threads
        return resolve()
    calls.run(release, done, done.acquire)
    if errors:
        raise errors.pop()
    return results[0]


def getaddrinfo(calls: Calls, host: Any, *args: Any) -> Any:
    """`socket.getaddrinfo`, which a stop ends."""
    if not is_name(host):
        return socket.getaddrinfo(host, *args)
    return look_up(calls, lambda: socket.getaddrinfo(host, *args))


def is_name(host: object) -> bool:
    """Whether `host` needs the resolver, unlike an address."""
    if isinstance(host, bytes | bytearray):
        host = host.decode("latin-1")
    if not isinstance(host, str) or host in ("", "<broadcast>") or ":" in host:
        return False
    return not host.replace(".", "").isdigit()


def _by_name(original: Function) -> Function:
    by_anything = _by_anything(original)

    def lookup(*args: Any, **kwargs: Any) -> Any:
        host = args[0] if args else kwargs.get("host")
        return (by_anything if is_name(host) else original)(*args, **kwargs)

    return lookup


def _by_anything(original: Function) -> Function:
    def lookup(*args: Any, **kwargs: Any) -> Any:
        if (calls := stoppable()) is None:
            return original(*args, **kwargs)
        return look_up(calls, partial(original, *args, **kwargs))

    return lookup


PATCHES = [
    Patch("socket:getaddrinfo", _by_name),
    Patch("socket:gethostbyname", _by_name),
    Patch("socket:gethostbyname_ex", _by_anything),
    Patch("socket:gethostbyaddr", _by_anything),
    Patch("socket:getnameinfo", _by_anything),
]
