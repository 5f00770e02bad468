"""Waits for a descriptor that leave it as it was."""

import _socket
import math
import select
import socket
from collections.abc import Callable
from contextvars import Context
from typing import Any, Self, TypeVar

from .._calls import Calls

T = TypeVar("T")

_LONGEST_POLL_MS = 2**31 - 1
_socketpair: Any = getattr(_socket, "socketpair", socket.socketpair)


class Doorbell:
    """A socket to wait for beside others, which a stop makes readable."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        # Windows makes a pair by `connect` and `accept`, which must not find themselves in a block.
        pair: tuple[socket.socket, socket.socket] = Context().run(_socketpair)
        self._bell, self._button = pair

    def fileno(self) -> int:
        return self._bell.fileno()

    def during(self, wait: Callable[..., T], *args: Any) -> T:
        """Return `wait(*args)`, which includes this bell. Raises `Cancelled` if it rang."""
        return self._calls.run(self._button.shutdown, socket.SHUT_WR, wait, args)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._bell.close()
        self._button.close()


def is_ready(descriptor: int, *, writing: bool = False) -> bool:
    """Whether a call would return at once, if only with an error."""
    return _wait(descriptor, writing, None, 0)


def wait_until_ready(
    calls: Calls, descriptor: int, timeout: float | None, *, writing: bool = False
) -> bool:
    """Wait for `is_ready`, and return False after `timeout`. Raises `Cancelled` on a stop."""
    calls.check()
    if is_ready(descriptor, writing=writing):
        return True
    with Doorbell(calls) as bell:
        return bell.during(_wait, descriptor, writing, bell, timeout)


def _wait(descriptor: int, writing: bool, bell: Doorbell | None, timeout: float | None) -> bool:
    bells = [] if bell is None else [bell.fileno()]
    if not hasattr(select, "poll"):  # Windows, which reports a failed connect in the third list
        readers, writers = ([], [descriptor]) if writing else ([descriptor], [])
        return any(select.select(readers + bells, writers, writers, timeout))
    poll = select.poll()
    poll.register(descriptor, select.POLLOUT if writing else select.POLLIN)
    for each in bells:
        poll.register(each, select.POLLIN)
    if timeout is None:
        return bool(poll.poll())
    return bool(poll.poll(min(math.ceil(max(timeout, 0) * 1000), _LONGEST_POLL_MS)))
