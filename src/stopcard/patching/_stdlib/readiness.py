"""Waits for descriptors. Such a wait takes nothing, so it can be cut into slices.

Nothing has to wake a sliced wait, so it needs no second descriptor. Hundreds of idle threads would
be costly in slices, so those rest, and one thread, the lookout, polls for them all.
"""

import _thread
import errno
import os
import select
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from ..._tokens.durations import MILLISECOND, SECOND
from ..._tokens.lowlevel import ns_left
from ..._tokens.system import Countdown, holds_up_signals, release
from .._calls import Calls

T = TypeVar("T")
Events = dict[int, int]
"""What a wait is for: the flags of `poll`, by descriptor."""

_SLICE = 10 * MILLISECOND  # and so the most by which a cancel is late
_IDLE_AFTER = 0.2  # seconds, beside which one slice for the lookout to take over is little
_CROWD = 8  # more idle waits than this rest


def wait_in_slices(
    calls: Calls,
    wait: Callable[[float], T],
    timeout: float | None,
    events: Callable[[], Events] | None = None,
) -> T:
    """Repeat `wait(seconds)` until its result is true or `timeout` is over, and return the result.

    Raises the stop of `calls`. A wait for descriptors passes their `events`, so that it can rest.
    """
    countdown, busy = Countdown(timeout), Countdown(_IDLE_AFTER)
    found = one_slice(calls, wait, countdown)
    try:
        while not found and countdown.left() != 0:
            if events is not None and busy.left() == 0 and hasattr(select, "poll"):
                _lookout.rest(calls, events(), countdown)
            found = one_slice(calls, wait, countdown)
    except (ValueError, OSError) as error:
        # Another thread has closed a file, for which one long wait would have had no error.
        if events is None or getattr(error, "errno", errno.EBADF) != errno.EBADF:
            raise
    finally:
        _lookout.idle.discard(countdown)
    return found


def one_slice(calls: Calls, wait: Callable[[float], T], countdown: Countdown) -> T:
    """Virtual time patches this function, and `wait_for_socket`."""
    if (left := ns_left(calls.token)) == 0:
        calls.wake()  # sooner than a timer would
    ns = min(max(left or _SLICE, MILLISECOND), _SLICE)  # a test's clock may stand still
    return calls.run(_let_it_end, None, wait, (countdown.at_most(ns / SECOND),))


def _let_it_end(_: None) -> None:
    """The abort of a call that lasts one slice."""


def wait_until_ready(
    calls: Calls, descriptor: int, timeout: float | None, *, writing: bool = False
) -> bool:
    """Wait for `is_ready`, and return False after `timeout`. Raises the stop of `calls`."""
    calls.check()
    if is_ready(descriptor, writing=writing):  # as it mostly is, and slices take longer to set up
        return True
    wait = partial(is_ready, descriptor, writing=writing)
    return wait_in_slices(calls, wait, timeout, lambda: {descriptor: _flag(writing=writing)})


def wait_for_socket(
    calls: Calls, descriptor: int, timeout: float | None, *, writing: bool = False
) -> bool:
    """As `wait_until_ready`, where `timeout` is a socket's own."""
    return wait_until_ready(calls, descriptor, timeout, writing=writing)


def is_ready(descriptor: int, timeout: float = 0, *, writing: bool = False) -> bool:
    """Whether a call would return at once, if only with an error."""
    if hasattr(select, "poll"):
        return bool(_poll({descriptor: _flag(writing=writing)}, timeout))
    readers, writers = ([], [descriptor]) if writing else ([descriptor], [])
    return any(_select(readers, writers, writers, timeout))  # a failed connect is in the third


def _flag(*, writing: bool) -> int:
    return select.POLLOUT if writing else select.POLLIN


def _poll(events: Events, timeout: float) -> Events:
    poll = _new_poll()
    for descriptor, flags in events.items():
        poll.register(descriptor, flags)
    return dict(poll.poll(timeout * 1000))


class _Lookout:
    """Polls for the waits that rest, in a thread that lasts for as long as any does."""

    def __init__(self) -> None:
        self.idle: set[Countdown] = set()  # one for each idle wait
        self._resting: dict[_thread.LockType, Events] = {}
        self._on_duty = _thread.allocate_lock()

    def rest(self, calls: Calls, events: Events, countdown: Countdown) -> None:
        """In a crowd, block until one of `events` may have come, or `countdown` is over."""
        self.idle.add(countdown)
        if len(self.idle) <= _CROWD or holds_up_signals(lock := _thread.allocate_lock()):
            return
        lock.acquire()
        self._resting[lock] = events
        try:
            if self._start():
                calls.run(release, lock, lock.acquire, (True, countdown.at_most(3600)))
        finally:
            self._resting.pop(lock, None)

    def _start(self) -> bool:
        try:
            if self._on_duty.acquire(False):
                _thread.start_new_thread(self._run, ())
        except RuntimeError:  # the interpreter is exiting, or out of threads
            self._hand_back()
            return False
        return True

    def _run(self) -> None:
        try:
            while resting := self._resting.copy():
                wanted: Events = {}
                for events in resting.values():
                    for descriptor, flags in events.items():
                        wanted[descriptor] = wanted.get(descriptor, 0) | flags
                if ready := _poll(wanted, _SLICE / SECOND).keys():
                    for lock, events in resting.items():
                        if not ready.isdisjoint(events):
                            self._wake(lock)
        finally:
            self._hand_back()

    def _hand_back(self) -> None:
        self._on_duty.release()
        for lock in self._resting.copy():  # which came too late
            self._wake(lock)

    def _wake(self, lock: _thread.LockType) -> None:
        self._resting.pop(lock, None)
        release(lock)


# Never the patched ones, which would ask again whether the call is stoppable.
_select = select.select
_new_poll: Any = getattr(select, "poll", None)
_lookout = _Lookout()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_lookout.__init__)  # type: ignore[misc]
