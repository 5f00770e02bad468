"""Waits for the world outside: those of asyncio's own loops, of sockets, and for signals."""

import _signal  # type: ignore[import-not-found]
import errno
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from io import StringIO
from typing import Any
from weakref import WeakSet

from ..._tokens.durations import SECOND
from ..._tokens.system import LONGEST_SLEEP
from ...patching._install import Function
from ...patching._stdlib import readiness
from .._scheduler import Pause
from .world import VirtualThread, expect_reply, virtual_caller, virtual_thread

_DAY = 86_400  # the longest that a loop waits at once
_SLICE = 0.002  # real seconds, and so the most by which a wait for a socket misses its ring

_refused: WeakSet[object] = WeakSet()


# An event loop's clock is `time.monotonic`, and it waits in its selector.


class _Select(Pause):
    """A loop's wait for its next timer, for a call from another thread, or for I/O."""

    of_loop = True

    def __init__(self, member: VirtualThread, loop: Any, select: Function) -> None:
        super().__init__(member, io=_has_io(loop))
        self.events: list[object] = []
        self._loop = loop
        self._select = select
        self._selecting = False

    def wait_until(self, when: int | None) -> None:
        self._loop._write_to_self = self.ring  # through which `call_soon_threadsafe` wakes it
        try:
            if not self._loop._ready:  # from a call that came just before
                super().wait_until(when)
        finally:
            del self._loop._write_to_self

    def describe_tasks(self) -> str:
        text = StringIO()
        for task in sys.modules["asyncio"].all_tasks(self._loop):
            task.print_stack(file=text)
        return text.getvalue()

    def _block(self, ns: int | None) -> None:
        self._selecting = True
        if not self.rung:
            self.events = self._select(None)
            self.rung = True

    def unblock(self) -> None:
        self.member.ready = True
        if self._selecting:
            type(self._loop)._write_to_self(self._loop)


def _has_io(loop: Any) -> bool:
    """Whether it listens to anything but the socket through which other threads wake it."""
    if hasattr(loop._selector, "get_map"):
        return len(loop._selector.get_map()) > 1
    operations = (future for future, *_ in loop._selector._cache.values())  # a proactor's
    return any(not each.done() and each is not loop._self_reading_future for each in operations)


def _select(member: VirtualThread, loop: Any, real: Function, timeout: float | None) -> object:
    if (events := real(0)) or timeout == 0:
        return events
    if timeout == _DAY:  # day by day, a sleep for ever would never be seen for what it is
        timeout = loop._scheduled[0].when() - loop.time()
    pause = _Select(member, loop, real)
    if timeout is None or timeout > LONGEST_SLEEP:
        pause.wait_until(None)
    else:
        pause.wait_until(member.scheduler.after(timeout))
    return pause.events


def _run_once(real: Function, loop: Any) -> None:
    if (member := virtual_thread()) is None:
        real(loop)
        return
    scheduler, selector, resolution = member.scheduler, loop._selector, loop._clock_resolution
    scheduler.loops[loop] = _return_to_real_time
    # A coarse system clock would have timers run early, and a fine one is lost in a large sum.
    loop._clock_resolution = max(1e-9, 2 * math.ulp(scheduler.seconds("monotonic") + _DAY))
    shadowed = vars(selector).get("select")
    selector.select = partial(_select, member, loop, selector.select)
    try:
        real(loop)
    finally:
        del selector.select
        if shadowed is not None:
            selector.select = shadowed
        loop._clock_resolution = resolution


def _call_soon_threadsafe(real: Function, loop: object, /, *args: object, **kwargs: object) -> Any:
    if (member := virtual_thread()) is not None and loop not in member.scheduler.loops:
        expect_reply()
    return real(loop, *args, **kwargs)


def _return_to_real_time(loop: Any, ahead: int) -> None:
    """Leave each timer with the time that it has still to run."""
    for timer in tuple(loop._scheduled):
        timer._when -= ahead / SECOND
    if loop.is_running():
        loop._write_to_self()


def require_drivable(loop: Any) -> None:
    """Call it in virtual time."""
    base = getattr(sys.modules.get("asyncio"), "BaseEventLoop", ())
    if not isinstance(loop, base) or loop.time() != time.monotonic():
        raise _refusal(type(loop).__module__.partition(".")[0])


def _refusal(kind: str) -> RuntimeError:
    return RuntimeError(
        f"virtual_time cannot drive the event loop of {kind}. Run the test on asyncio's own loop, "
        "or give this loop a mock clock and follow that with LoopClock"
    )


def _set_asyncgen_hooks(real: Function, *args: object, **hooks: object) -> None:
    """Any loop for asyncio calls this as it starts to run, also one that is written in C."""
    loop = getattr(hooks.get("firstiter"), "__self__", None)
    # Each loop is refused once, so that whoever made it can still run it to shut it down.
    if virtual_thread() is not None and hasattr(loop, "run_forever") and loop not in _refused:
        _refused.add(loop)
        require_drivable(loop)
        _refused.remove(loop)
    real(*args, **hooks)


def _set_up_trio(real: Function, *args: object, **kwargs: object) -> object:
    if virtual_thread() is not None:
        raise _refusal("trio")
    return real(*args, **kwargs)


# A socket's own timeout is a timer. The call is made once it would not block.


class _SocketPause(Pause):
    def __init__(self, member: VirtualThread, is_ready: Callable[[float], bool]) -> None:
        super().__init__(member, polls=True, io=True)
        self._is_ready = is_ready

    def _block(self, ns: int | None) -> None:
        while not (self.rung or self._is_ready(_SLICE)):
            pass
        self.rung = True


def _wait(member: VirtualThread, is_ready: Callable[[float], bool], until: int) -> bool:
    """Wait for `is_ready(real_seconds)`. Return False if virtual time reaches `until` first."""
    if is_ready(0):
        return True
    member.scheduler.note_change()
    while member.scheduler.now_ns() < until:
        _SocketPause(member, is_ready).wait_until(until)
        if is_ready(0):
            return True
    return False


def _timeout_of(sock: socket.socket) -> Callable[..., None] | None:
    """A `wait(writing=...)` that raises once the timeout is over. None if that is not virtual."""
    if not (timeout := sock.gettimeout()) or (member := virtual_caller()) is None:
        return None
    until = member.scheduler.after(timeout)

    def wait(*, writing: bool, message: str = "timed out") -> None:
        is_ready = partial(readiness.is_ready, sock.fileno(), writing=writing)
        if sock.fileno() >= 0 and not _wait(member, is_ready, until):
            raise TimeoutError(message)

    return wait


def _receive(real: Function, sock: socket.socket, /, *args: object, **kwargs: object) -> object:
    wants_nothing = args and isinstance(args[0], int) and args[0] == 0
    if not wants_nothing and (wait := _timeout_of(sock)):
        wait(writing=False)
    return real(sock, *args, **kwargs)


def _send(real: Function, sock: socket.socket, /, *args: object) -> object:
    if wait := _timeout_of(sock):
        wait(writing=True)
    return real(sock, *args)


def _sendall(real: Function, sock: socket.socket, data: Any, /, *flags: int) -> None:
    if (wait := _timeout_of(sock)) is None or not memoryview(data).nbytes:
        real(sock, data, *flags)
        return
    rest = memoryview(data).cast("B")
    while rest:
        wait(writing=True)
        rest = rest[socket.SocketType.send(sock, rest, *flags) :]


def _connect(real: Function, sock: socket.socket, address: object, /) -> None:
    if (wait := _timeout_of(sock)) is None:
        real(sock, address)
        return
    try:
        _without_blocking(real, sock, address)
    except BlockingIOError as error:
        if error.errno != (errno.EWOULDBLOCK if os.name == "nt" else errno.EINPROGRESS):
            raise
    else:
        return
    wait(writing=True)
    if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise OSError(code, os.strerror(code))


def _over_tls(operation: str, real: Function, sock: Any, /, *args: object, **kwargs: object) -> Any:
    """What arrives may be no data for the program, so only an attempt tells whether it blocks."""
    ssl, wait = sys.modules["ssl"], _timeout_of(sock)
    while wait is not None:
        try:
            return _without_blocking(real, sock, *args, **kwargs)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
            writing = isinstance(error, ssl.SSLWantWriteError)
        wait(writing=writing, message=f"The {operation} operation timed out")
    return real(sock, *args, **kwargs)


def _without_blocking(real: Function, sock: socket.socket, *args: object, **kwargs: object) -> Any:
    timeout = sock.gettimeout()
    sock.settimeout(0)
    try:
        return real(sock, *args, **kwargs)
    finally:
        sock.settimeout(timeout)


def _wait_for_socket(
    real: Function, calls: object, descriptor: int, timeout: float | None, **direction: bool
) -> object:
    """Where `patch_blocking` does a socket's waiting for it."""
    is_ready = partial(real, calls, descriptor, **direction)
    if not timeout or (member := virtual_caller()) is None:
        return is_ready(timeout)
    return _wait(member, is_ready, member.scheduler.after(timeout))


def _one_slice(real: Function, calls: object, wait: object, countdown: object) -> object:
    """`patch_blocking` makes some waits in slices, which must not look like work."""
    if (member := virtual_thread()) is None:
        return real(calls, wait, countdown)
    member.activity.sliced_wait = countdown
    try:
        return real(calls, wait, countdown)
    finally:
        member.activity.sliced_wait = None


def _send_signal(real: Function, *args: object) -> None:
    """The main thread runs the handler before the clock jumps. It may hand work to any thread."""
    real(*args)
    if (member := virtual_thread()) is not None:
        expect_reply()
        for pause in member.scheduler.pauses():
            if pause.member.activity.ident == threading.main_thread().ident:
                member.scheduler.disturb(pause)


FUNCTIONS: dict[tuple[object, str], Function] = {
    (sys, "set_asyncgen_hooks"): _set_asyncgen_hooks,
    (sys.modules[os.name], "kill"): _send_signal,
    (_signal, "raise_signal"): _send_signal,
}
if hasattr(_signal, "pthread_kill"):
    FUNCTIONS[_signal, "pthread_kill"] = _send_signal

_RECEIVES = ("accept", "recv", "recv_into", "recvfrom", "recvfrom_into", "recvmsg", "recvmsg_into")

TARGETS: dict[str, Function] = {
    "asyncio.base_events:BaseEventLoop._run_once": _run_once,
    "asyncio.base_events:BaseEventLoop.call_soon_threadsafe": _call_soon_threadsafe,
    "trio._core._run:setup_runner": _set_up_trio,
    **{f"socket:socket.{name}": _receive for name in _RECEIVES},
    **{f"socket:socket.{name}": _send for name in ("send", "sendmsg")},
    "socket:socket.sendall": _sendall,
    "socket:socket.connect": _connect,
    "ssl:SSLSocket.do_handshake": partial(_over_tls, "handshake"),
    "ssl:SSLSocket.read": partial(_over_tls, "read"),
    "ssl:SSLSocket.send": partial(_over_tls, "write"),
    "ssl:SSLSocket.write": partial(_over_tls, "write"),
    f"{readiness.__name__}:wait_for_socket": _wait_for_socket,
    f"{readiness.__name__}:one_slice": _one_slice,
}
