"""What a suspended task is in the middle of."""

import gc
from collections.abc import Iterator
from operator import attrgetter
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType

_LINKS = {  # from what is suspended to its frame, and to what it awaits
    CoroutineType: attrgetter("cr_frame", "cr_await"),
    GeneratorType: attrgetter("gi_frame", "gi_yieldfrom"),
    AsyncGeneratorType: attrgetter("ag_frame", "ag_await"),
}
# These have no attribute for what they drive: only the garbage collector can tell.
_WRAPPERS = ("async_generator_asend", "async_generator_athrow", "coroutine_wrapper")


def awaiting(awaited: object) -> Iterator[tuple[object, FrameType]]:
    """A suspended coroutine and those that it awaits, outermost first, each with its frame."""
    while awaited is not None:
        if type(awaited).__name__ in _WRAPPERS:
            inside = gc.get_referents(awaited)
            awaited = next((each for each in inside if type(each) in _LINKS), None)
        if (links := _LINKS.get(type(awaited))) is None:
            return
        frame, inner = links(awaited)
        if frame is not None:
            yield awaited, frame
        awaited = inner


def holds_an_exception(coroutine: object) -> bool:
    """Whether a suspended coroutine may be handling one. A local variable counts too."""
    held = gc.get_referents(*(each for each, _ in awaiting(coroutine)))
    return any(issubclass(type(each), BaseException) for each in held)
