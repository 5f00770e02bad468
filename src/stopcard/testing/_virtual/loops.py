"""asyncio's own event loops: their clock is `time.monotonic`, and they wait in their selector."""

import io
import math
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

from ..._tokens.durations import SECOND
from ..._tokens.system import LONGEST_SLEEP
from ...patching._install import Patch
from .world import Inhabitant, LoopNap, own

_LOOP = "asyncio.base_events:BaseEventLoop"
_DAY = 86_400  # the longest that a loop waits at once


class _Select(LoopNap):
    """A loop's wait for its next timer, for a call from another thread, or for I/O."""

    def __init__(self, member: Inhabitant, loop: Any, select: Callable[[Any], list[Any]]) -> None:
        super().__init__(member.world, member, io=_has_io(loop))
        self.events: list[Any] = []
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
        text = io.StringIO()
        for task in sys.modules["asyncio"].all_tasks(self._loop):
            task.print_stack(file=text)
        return text.getvalue()

    def _block(self, ns: int | None) -> None:
        self._selecting = True
        if not self.rung:
            self.events = self._select(None)

    def _signal(self) -> None:
        self.member.ready = True
        if self._selecting:
            type(self._loop)._write_to_self(self._loop)


def _has_io(loop: Any) -> bool:
    """Whether it listens to anything but the socket through which other threads wake it."""
    if hasattr(loop._selector, "get_map"):
        return len(loop._selector.get_map()) > 1
    operations = (future for future, *_ in loop._selector._cache.values())  # a proactor's
    return any(not each.done() and each is not loop._self_reading_future for each in operations)


def _select(
    member: Inhabitant, loop: Any, real: Callable[[Any], list[Any]], timeout: float | None
) -> list[Any]:
    if (events := real(0)) or timeout == 0:
        return events
    if timeout == _DAY:  # day by day, a sleep for ever would never be seen for what it is
        timeout = loop._scheduled[0].when() - loop.time()
    nap = _Select(member, loop, real)
    if timeout is None or timeout > LONGEST_SLEEP:
        nap.wait_until(None)
    else:
        nap.wait_until(member.world.readings.after(timeout))
    return nap.events


def _run_once(real: Callable[[Any], None]) -> Callable[[Any], None]:
    def run_once(loop: Any) -> None:
        if (member := own.member()) is None:
            return real(loop)
        world, selector, resolution = member.world, loop._selector, loop._clock_resolution
        world.at_end[loop] = _return_to_real_time
        # A coarse system clock would have timers run early, and a fine one is lost in a large sum.
        loop._clock_resolution = max(1e-9, 2 * math.ulp(world.readings.seconds("monotonic") + _DAY))
        shadowed = vars(selector).get("select")
        selector.select = partial(_select, member, loop, selector.select)
        try:
            return real(loop)
        finally:
            del selector.select
            if shadowed is not None:
                selector.select = shadowed
            loop._clock_resolution = resolution

    return run_once


def _call_soon_threadsafe(real: Callable[..., object]) -> Callable[..., object]:
    def call_soon_threadsafe(loop: Any, /, *args: object, **kwargs: object) -> object:
        if (member := own.member()) is not None and loop not in member.world.at_end:
            member.world.expect_reply()
        return real(loop, *args, **kwargs)

    return call_soon_threadsafe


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


_refused: WeakSet[Any] = WeakSet()


def _set_asyncgen_hooks(real: Callable[..., None]) -> Callable[..., None]:
    # Any loop for asyncio calls this as it starts to run, also one that is written in C.
    def set_asyncgen_hooks(*args: object, **hooks: object) -> None:
        loop = getattr(hooks.get("firstiter"), "__self__", None)
        # Each loop is refused once, so that whoever made it can still run it to shut it down.
        if own.member() is not None and hasattr(loop, "run_forever") and loop not in _refused:
            try:
                require_drivable(loop)
            except RuntimeError:
                _refused.add(loop)
                raise
        real(*args, **hooks)

    return set_asyncgen_hooks


def _run_trio(real: Callable[..., object]) -> Callable[..., object]:
    def run(*args: object, **kwargs: object) -> object:
        if own.member() is not None:
            raise _refusal("trio")
        return real(*args, **kwargs)

    return run


PATCHES = [
    Patch(f"{_LOOP}._run_once", _run_once, beneath=True),
    Patch(f"{_LOOP}.call_soon_threadsafe", _call_soon_threadsafe, beneath=True),
    Patch("sys:set_asyncgen_hooks", _set_asyncgen_hooks, beneath=True, aliases=False),
    Patch("trio:run", _run_trio, beneath=True),
    Patch("trio.lowlevel:start_guest_run", _run_trio, beneath=True),
]
