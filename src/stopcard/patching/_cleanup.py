"""What the caller's stack says of a blocking call: whether it is cleanup, or must not be cut.

Only what began inside the block counts, so each function takes the `Place` where that was entered.
"""

import sys
from collections.abc import Iterator
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from types import CodeType, FrameType

from .._blocks.clauses import caught_kinds, is_in_finally
from .._tokens.token import Cancelled

CLEANUP_SECONDS = 1

# Nothing under these functions is stopped, since they would be left half done.
_NEVER_STOPPED = {
    ("importlib._bootstrap", "_call_with_frames_removed"),
    ("importlib._bootstrap", "_find_and_load"),
    ("logging", "Handler.handle"),
    ("logging", "Logger.handle"),
    ("multiprocessing.process", "BaseProcess.start"),
    ("threading", "Thread.start"),
    ("stopcard._tokens.registration", "run_callbacks"),
}
_EXITS = {"__exit__", "__aexit__"}
_ENTRIES = {"__enter__", "__aenter__", "enter_context", "enter_async_context"}
_GENERATORS = CO_GENERATOR | CO_ASYNC_GENERATOR

Place = tuple[tuple[int, CodeType, int], ...]
"""The frame that entered a block, after any generators that did so for it. Empty if unknown.

Each is an id, the code in case that id is used again, and the instruction. The frames themselves
would keep the block, and so themselves.
"""


def place_of(frame: FrameType) -> Place:
    place: Place = ()
    code = frame.f_code
    # Entry methods and generators are off the stack while the block is open.
    while (code.co_name in _ENTRIES or code.co_flags & _GENERATORS) and frame.f_back:
        if code.co_flags & _GENERATORS:
            place += ((id(frame), code, frame.f_lasti),)
        frame = frame.f_back
        code = frame.f_code
    return (*place, (id(frame), code, frame.f_lasti))


def is_cleanup(place: Place, handled_at_entry: int, *, sleeps: bool) -> bool:
    """Whether a call that the caller begins now, after the request, is cleanup.

    One that `sleeps` in a clause which plain `Cancelled` would not have entered is not: it is the
    pause before a retry.
    """
    handled = sys.exception()
    in_except = handled is not None and id(handled) != handled_at_entry
    if in_except and not (sleeps and isinstance(handled, Exception)):
        return True
    for frame, entered_at in _frames_inside(place, sys._getframe(1)):
        if entered_at is None and (frame.f_code.co_name in _EXITS or _is_finalizer(frame)):
            return True
        if is_in_finally(frame.f_code, frame.f_lasti, but_not_at=entered_at):
            return True
        if in_except and any(map(_takes_any_stop, caught_kinds(frame, but_not_at=entered_at))):
            return True
    return False


def _takes_any_stop(kind: object) -> bool:
    return kind is Cancelled or kind is BaseException


def is_in_finalizer(place: Place, caller: FrameType) -> bool:
    """A finalizer would swallow a stop, and leave a broken connection for others to find."""
    return any(map(_is_finalizer, _frames_begun_inside(place, caller)))


def is_never_stopped(place: Place, caller: FrameType) -> bool:
    return any(_name(frame) in _NEVER_STOPPED for frame in _frames_begun_inside(place, caller))


def _is_finalizer(frame: FrameType) -> bool:
    return frame.f_code.co_name == "__del__" or _name(frame) == ("weakref", "finalize.__call__")


def _name(frame: FrameType) -> tuple[object, str]:
    return frame.f_globals.get("__name__"), frame.f_code.co_qualname


def _frames_begun_inside(place: Place, caller: FrameType) -> Iterator[FrameType]:
    return (frame for frame, entered_at in _frames_inside(place, caller) if entered_at is None)


def _frames_inside(place: Place, frame: FrameType | None) -> list[tuple[FrameType, int | None]]:
    """`frame` and its callers, out to the block. One of `place` comes with its instruction then."""
    entered = {(identity, id(code)): instruction for identity, code, instruction in place}
    frames: list[tuple[FrameType, int | None]] = []
    in_the_task = None
    while frame is not None:
        key = id(frame), id(frame.f_code)
        frames.append((frame, entered.get(key)))
        if place and key == (place[-1][0], id(place[-1][1])):
            return frames
        if frame.f_code.co_flags & CO_COROUTINE:
            in_the_task = len(frames)
        frame = frame.f_back
    return frames[:in_the_task]  # a thread or task was handed the block: its loop is older
