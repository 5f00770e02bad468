"""Name lookups. Nothing can interrupt the resolver, so it runs in a thread that can be left."""

import _thread
import os
from collections.abc import Callable
from contextvars import copy_context
from copy import copy
from functools import partial
from typing import Any, Generic, TypeVar

from ..._blocks.scope import shield
from .._calls import Calls
from .._install import Function, Patch
from .._stoppable import stoppable
from .readiness import wait_in_slices

T = TypeVar("T")

_MOST_LEFT = 128  # with this many lookups left behind, only a name that has resolved gets a thread
_MOST_REMEMBERED = 256


class _Lookup(Generic[T]):
    """A call in a thread of its own, for which several callers can wait."""

    def __init__(self, resolve: Callable[[], T]) -> None:
        self.results: list[T] = []
        self.errors: list[BaseException] = []
        self._running = _thread.allocate_lock()
        self._running.acquire()
        try:
            _thread.start_new_thread(copy_context().run, (self._run, resolve))
        except RuntimeError:  # the interpreter is exiting, or out of threads
            self._run(resolve)

    def _run(self, resolve: Callable[[], T]) -> None:
        try:
            with shield(None):
                self.results.append(resolve())
        except BaseException as error:
            self.errors.append(error)
        self._running.release()

    def has_ended(self, timeout: float = 0) -> bool:
        if self._running.acquire(True, timeout):
            self._running.release()
            return True
        return bool(self.results or self.errors)

    def result(self, calls: Calls) -> T:
        wait_in_slices(calls, self.has_ended, None)
        if self.errors:
            raise self.errors.pop()
        return self.results[0]


def look_up(calls: Calls, resolve: Callable[[], T]) -> T:
    """Return `resolve()`. On a stop it raises `Cancelled`, and the call finishes unseen."""
    calls.check()
    return _Lookup(resolve).result(calls)


_left_behind: dict[_Lookup[Any], tuple[str, object]] = {}  # with the name and the whole question
_resolved: set[str] = set()  # the names whose latest lookup succeeded


def look_up_name(calls: Calls, host: object, resolve: partial[T]) -> T:
    """As `look_up`, but an outage leaves one thread for each name, and a bounded number in all."""
    calls.check()
    name, question = repr(host), (resolve.func, resolve.args, resolve.keywords)
    for earlier, (its_name, its_question) in _still_running().items():
        if its_name == name:
            wait_in_slices(calls, earlier.has_ended, None)
            if earlier.results and its_question == question:
                return copy(earlier.results[0])  # type: ignore[no-any-return]
            break
    if name not in _resolved and host != "localhost":
        wait_in_slices(calls, _has_room, None)
    lookup = _Lookup(resolve)
    try:
        result = lookup.result(calls)
    except BaseException:
        _resolved.discard(name)
        _left_behind[lookup] = name, question
        raise
    if len(_resolved) >= _MOST_REMEMBERED:
        _resolved.clear()
    _resolved.add(name)
    return result


def _still_running() -> dict[_Lookup[Any], tuple[str, object]]:
    for lookup in filter(_Lookup.has_ended, _left_behind.copy()):
        _left_behind.pop(lookup, None)
    return _left_behind.copy()


def _has_room(timeout: float) -> bool:
    if len(running := _still_running()) < _MOST_LEFT:
        return True
    return next(iter(running)).has_ended(timeout) and _has_room(0)


def is_name(host: object) -> bool:
    """Whether `host` needs the resolver, unlike an address or what no function takes."""
    if isinstance(host, bytes | bytearray):
        host = host.decode("latin-1")
    if not isinstance(host, str) or host in ("", "<broadcast>") or ":" in host or "\0" in host:
        return False
    return not host.replace(".", "").isdigit()


def _lookup(original: Function, *, of_addresses: bool) -> Function:
    def lookup(*args: Any, **kwargs: Any) -> Any:
        host = args[0] if args else kwargs.get("host")
        if (calls := stoppable() if of_addresses or is_name(host) else None) is None:
            return original(*args, **kwargs)
        return look_up_name(calls, host, partial(original, *args, **kwargs))

    return lookup


_OF_ADDRESSES = ["gethostbyname_ex", "gethostbyaddr", "getnameinfo"]  # which resolve those too
LOOKUPS = ["getaddrinfo", "gethostbyname", *_OF_ADDRESSES]

PATCHES = [
    Patch(f"socket:{name}", partial(_lookup, of_addresses=name in _OF_ADDRESSES))
    for name in LOOKUPS
]

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_left_behind.clear)
