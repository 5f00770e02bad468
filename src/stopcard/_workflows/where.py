"""Where the work was when it stopped. Nothing here keeps a frame alive."""

import sys
from collections.abc import Iterable
from traceback import FrameSummary, StackSummary, walk_stack, walk_tb
from types import FrameType

from .._blocks.wrapped import is_installed, is_stopcards, stop_behind
from .._tokens.errors import DeadlineExceeded, has_only_ended_late
from .._tokens.token import Cancelled, Interrupted

Place = tuple[str, int | None, str]  # file, line and function

_GENERATED = (".pyx", ".pxi", "<string>")  # by Cython or `exec`: no folder tells whose they are


def stop_in(error: BaseException) -> Cancelled | None:
    """The stop that `error` is, or that a limit further in has turned into it."""
    cause = error.__cause__ if isinstance(error, DeadlineExceeded) else error
    return cause if isinstance(cause, Cancelled) else None


def where_stopped(error: BaseException) -> list[Place]:
    """Each block on the way has raised anew, so this joins the tracebacks, back to the first."""
    frames: list[tuple[FrameType, int]] = []
    running = {frame for frame, _ in walk_stack(sys._getframe(1))}
    each: BaseException | None = error
    seen: set[int] = set()  # causes can be made to form a circle
    while each is not None and id(each) not in seen:
        seen.add(id(each))
        if has_only_ended_late(each):
            return []
        own = list(walk_tb(each.__traceback__))
        # A swallowed stop has its whole stack, which begins outside the block.
        while len(own) > 1 and own[1][0] in running and own[1][0].f_back is own[0][0]:
            del own[0]
        shared = (index for index, (frame, _) in enumerate(frames) if own and frame is own[0][0])
        frames[next(shared, len(frames)) :] = own
        each = _earlier(each)
    return places(frames)


def _earlier(error: BaseException) -> BaseException | None:
    """The error that stood for the same stop as `error`, further in."""
    if isinstance(error, BaseExceptionGroup):
        return error.exceptions[0]
    if not isinstance(error, Cancelled | DeadlineExceeded):
        return None
    if isinstance(error, Interrupted) and error.__cause__ is not None:
        return stop_behind(error.__cause__, error.token) or error.__cause__  # past a wrapping error
    if error.__suppress_context__:
        return error.__cause__
    context = error.__context__
    if isinstance(context, BaseExceptionGroup) and _holds(context, error):
        return None  # it was taken out of that group, and has its whole traceback
    is_error = isinstance(context, Exception) and not isinstance(context, Interrupted)
    return None if is_error else context


def _holds(group: BaseExceptionGroup[BaseException], error: BaseException) -> bool:
    return group.subgroup(lambda each: each is error) is not None


def places(frames: Iterable[tuple[FrameType, int]]) -> list[Place]:
    """The place of each of `frames` that is not stopcard's own."""
    return [
        (frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in frames
        if not is_stopcards(frame)
    ]


def summarize(stack: Iterable[Place | FrameSummary]) -> StackSummary:
    return StackSummary(
        FrameSummary(each[0], each[1], each[2], lookup_line=False) for each in stack
    )


def users_frame(stack: StackSummary) -> FrameSummary | None:
    """The innermost frame outside the standard library and installed packages, or else the last."""
    own = [frame for frame in stack if not is_installed(frame.filename)]
    written = [frame for frame in own if not frame.filename.endswith(_GENERATED)]
    return (written or own or stack)[-1] if stack else None
