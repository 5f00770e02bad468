"""Queues, locks and events of `threading` and `multiprocessing`, under the current token.

None of them can be woken from outside, so each wait is made in short slices. An item or a lock
that a slice obtains is always handed over, even if the stop comes at the same moment.

Each function raises `TypeError` for an object that cannot be waited for in this way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from inspect import iscoroutinefunction
from queue import Empty, Full
from typing import Protocol, TypeVar

from stopcard import NEVER, CancellationSource, CancellationToken, current_token

from .._blocks.block import OUTSIDE, make_current
from .._tokens.clock import SYSTEM, hooks_of
from .._tokens.durations import SECOND
from .._tokens.system import SIGNAL_SLICE

__all__ = ["acquire", "get", "put", "wait"]

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
T_contra = TypeVar("T_contra", contravariant=True)

_SLICE = 0.02

# A second method tells the right kind of object from those whose timeout means something else. It
# breaks a `Barrier`, loses a `Condition`'s notification, and raises for a `Popen` or a pool's
# result. The `SimpleQueue` of `multiprocessing` has none.
_TELLTALES = {"get": "get_nowait", "put": "put_nowait", "acquire": "release", "wait": "is_set"}


class _Source(Protocol[T_co]):
    def get(self, *, timeout: float) -> T_co: ...


class _Sink(Protocol[T_contra]):
    def put(self, item: T_contra, /, *, timeout: float) -> object: ...


class _Acquirable(Protocol):
    def acquire(self, *, timeout: float) -> bool: ...


class _Event(Protocol):
    def wait(self, *, timeout: float) -> bool: ...


def get(queue: _Source[T], token: CancellationToken | None = None) -> T:
    """Remove and return an item. Raises `Cancelled` on a stop, having taken nothing."""
    slices = _slices(queue, "queue", "get", token)
    while True:
        try:
            return _unpatched(queue.get, timeout=next(slices))
        except Empty:
            pass


def put(queue: _Sink[T], item: T, token: CancellationToken | None = None) -> None:
    """Add `item` once there is room. Raises `Cancelled` on a stop, having added nothing."""
    for timeout in _slices(queue, "queue", "put", token):
        try:
            _unpatched(queue.put, item, timeout=timeout)
        except Full:
            continue
        return


def acquire(lock: _Acquirable, token: CancellationToken | None = None) -> None:
    """Acquire a lock or a semaphore. Raises `Cancelled` on a stop, without holding it."""
    for timeout in _slices(lock, "lock", "acquire", token):
        if _unpatched(lock.acquire, timeout=timeout):
            return


def wait(event: _Event, token: CancellationToken | None = None) -> None:
    """Block until `event` is set. Raises `Cancelled` on a stop."""
    for timeout in _slices(event, "event", "wait", token):
        if _unpatched(event.wait, timeout=timeout):
            return


def _unpatched(call: Callable[..., T], *args: object, timeout: float) -> T:
    """Outside every block, or `patch_blocking` would end the slice with `Interrupted`."""
    undo = make_current(OUTSIDE)
    try:
        return call(*args, timeout=timeout)
    finally:
        undo()


def _slices(
    target: object, name: str, method: str, token: CancellationToken | None
) -> Iterator[float]:
    """Timeouts for the calls of `target`'s `method`, without end, each after a check."""
    if (type(target), method) not in _accepted:
        _require_blocking(target, name, method)
    if token is None:
        token = current_token()
    elif isinstance(token, CancellationToken):
        token = CancellationSource(token, current_token()).token
    else:
        raise TypeError(f"token must be a CancellationToken or None, not {token!r}")
    if token.clock is not SYSTEM:  # a clock for tests must know of the wait
        between_processes = type(target).__module__.startswith("multiprocessing")
        for _ in hooks_of(token.clock).polls(token, _SLICE, io=between_processes):
            token.check()
            yield 0
    while True:
        yield SIGNAL_SLICE / SECOND if token is NEVER else token.as_timeout(_SLICE) or _SLICE


_accepted: set[tuple[type, str]] = set()  # `inspect` costs more than the call that it guards


def _require_blocking(target: object, name: str, method: str) -> None:
    function = getattr(target, method, None)
    if function is None:
        raise TypeError(f"{name} must have the method {method}(), which {target!r} lacks")
    if iscoroutinefunction(function):
        raise TypeError(f"{name} is async: await its {method}(), which a scope interrupts")
    if not hasattr(target, _TELLTALES[method]):
        raise TypeError(
            f"{name} must be like {name.title()}, with the method {_TELLTALES[method]}(): "
            f"{type(target).__name__}.{method}() cannot be called in short slices"
        )
    if len(_accepted) < 100:
        _accepted.add((type(target), method))
