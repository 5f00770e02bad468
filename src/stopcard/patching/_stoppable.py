"""Which blocking calls a stop ends. Every patch begins by asking `stoppable`."""

import sys
from contextvars import ContextVar

from .._blocks.block import OUTSIDE, current_block, last_entered, mark_openings
from .._tokens.lowlevel import CHECKPOINT, ns_left
from .._tokens.token import NEVER
from ._calls import Calls, cleanup_token
from ._cleanup import is_cleanup, place_of


class _Opening:
    """Where a block was entered, and the `Calls` in it from the first of them on."""

    __slots__ = ("calls", "place")

    def __init__(self) -> None:
        # The frame is past `Block`, and past the function of stopcard's that makes one.
        self.place = place_of(sys._getframe(3))
        self.calls: Calls | None = None


def stoppable(*, sleeps: bool = False) -> Calls | None:
    """The `Calls` that a blocking call belongs to if it begins now. None if nothing stops it."""
    block = last_entered()
    if block is OUTSIDE or not (_everywhere or _in_own_call.get()):
        return None
    # This runs at every send and receive, so all but a block's first call take a short way.
    calls: Calls | None = block.opening and block.opening.calls
    if calls is None or block.skipped or ns_left(calls.token, None, CHECKPOINT) == 0:
        return _find_calls(sleeps=sleeps)
    return calls


def stoppable_throughout() -> Calls | None:
    """As `stoppable`, for a call that hands its token on, and so cannot be spared later."""
    calls = stoppable()
    return None if calls is None or calls.spares(sys._getframe(1)) else calls


def _find_calls(*, sleeps: bool) -> Calls | None:
    current = block = current_block()
    while block.skipped or not block.interrupts:
        block = block.outer
    token, opening = block.token, block.opening  # None if the block is older than the patch
    if token is NEVER:
        return None
    place = opening.place if opening else ()
    if opening is None or block is not current:
        calls = Calls(token, place, current.token)
    else:
        calls = opening.calls = opening.calls or Calls(token, place)
    if ns_left(token, None, CHECKPOINT) != 0:
        return calls
    if calls.spares(sys._getframe(1)):
        return None
    if is_cleanup(place, block.handling, sleeps=sleeps):
        return Calls(cleanup_token(token), place, current.token, is_cleanup=True)
    calls.wake()  # its timer may be late
    return calls


# The patches stop calls everywhere after `patch_blocking`. Without it they stop only the calls of
# stopcard's own clients.

_everywhere = _has_own_calls = False
_in_own_call = ContextVar("stopcard.own_call", default=False)


def stop_everywhere(*, on: bool) -> None:
    global _everywhere
    _everywhere = on
    mark_openings(_Opening if on or _has_own_calls else None, everywhere=on)


def expect_own_calls() -> None:
    """For a module that uses `OwnCalls`, at its import: blocks must note where they are entered."""
    global _has_own_calls
    _has_own_calls = True
    stop_everywhere(on=_everywhere)


def is_in_force() -> bool:
    """Whether the patches act on the caller's calls, in a block or not."""
    return _everywhere or _in_own_call.get()


class OwnCalls:
    """A `with` block in which `stoppable` answers as if `patch_blocking` had been called."""

    __slots__ = ("_before",)

    def __enter__(self) -> None:
        self._before = _in_own_call.get()
        _in_own_call.set(True)

    def __exit__(self, *exc_info: object) -> None:
        _in_own_call.set(self._before)
