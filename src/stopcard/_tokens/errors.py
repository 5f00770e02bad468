"""`DeadlineExceeded`, and how an owner tells its own stops from other errors."""

from collections.abc import Iterable
from types import FrameType, TracebackType
from typing import TypeVar

from .token import CancellationToken, Cancelled

Stop = TypeVar("Stop", bound=Cancelled)


class DeadlineExceeded(TimeoutError):
    """A limit ran out. It is raised at the end of the block that set the limit.

    `name` is that of the budget, stage, commit or time limit (`"idle"` for `guard`), and `limit` is
    its length in seconds. Either is None if there was none.
    """

    name: str | None = None
    limit: float | None = None


def expiry(message: str, name: str | None, limit: float | None) -> DeadlineExceeded:
    error = DeadlineExceeded(message)
    error.name, error.limit = name, limit
    return error


def without_stops(error: BaseException, token: CancellationToken) -> BaseException | None:
    """What remains of `error` without the stops that came through the requested `token`.

    That is `error` itself if it has none of them, and None if it has nothing else.
    """
    if isinstance(error, Cancelled):
        return None if token._request() is not None and error.came_through(token) else error
    if isinstance(error, BaseExceptionGroup):
        stops, rest = error.split(
            lambda each: isinstance(each, Cancelled) and without_stops(each, token) is None
        )
        return error if stops is None else rest
    return error


def errors_in(leaving: BaseException | None) -> BaseException | None:
    """The ordinary errors in `leaving`: all of it, a part of a group, or None. No stop is one."""
    if isinstance(leaving, BaseExceptionGroup):
        return leaving.subgroup(
            lambda each: not isinstance(each, BaseExceptionGroup) and errors_in(each) is not None
        )
    return (
        leaving if isinstance(leaving, Exception) and not isinstance(leaving, Cancelled) else None
    )


def exit_behind(stop: BaseException, handling: int) -> BaseException | None:
    """The Ctrl-C or exit whose cleanup `stop` has cut, if newer than that with id `handling`."""
    earlier = stop.__context__
    while earlier is not None and id(earlier) != handling:
        if isinstance(earlier, KeyboardInterrupt | SystemExit):
            return earlier
        earlier = earlier.__context__
    return None


def as_if_raised_in(frames: Iterable[FrameType], stop: Stop) -> Stop:
    """Give `stop` a traceback through `frames`, innermost first, as they stand now."""
    traceback = None
    for frame in frames:
        traceback = TracebackType(traceback, frame, frame.f_lasti, frame.f_lineno or 0)
    return stop.with_traceback(traceback)


def broke_connection(stop: Stop) -> Stop:
    """Mark `stop`, so that blocks take a failed cleanup on its connection for the stop itself."""
    stop._broke_connection = True
    return stop


def has_broken_connection(stop: Cancelled) -> bool:
    return stop._broke_connection


def only_ended_late(stop: Cancelled) -> None:
    """Mark `stop` as that of a block's exit check, whose traceback does not show the work."""
    stop._at_exit = True


def has_only_ended_late(error: BaseException) -> bool:
    return isinstance(error, Cancelled) and error._at_exit
