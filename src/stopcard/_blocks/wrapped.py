"""Which ordinary errors count as a stop, and whose code raised an error.

A library wraps the `Interrupted` of its call in an error of its own, and its cleanup fails on the
connection that the stop broke. Every other error stays an error.
"""

import dis
import errno
import os
from collections.abc import Iterator
from itertools import pairwise
from types import FrameType, TracebackType

from .._tokens import log
from .._tokens.errors import broke_connection, errors_in, has_broken_connection, without_stops
from .._tokens.token import CancellationToken, Cancelled, Interrupted
from .clauses import is_in_finally

_PACKAGE = __name__.partition(".")[0] + "."
_STANDARD = (os.path.dirname(os.__file__) + os.sep, "<frozen ")
_RAISE = dis.opmap["RAISE_VARARGS"]


def as_stop(error: BaseException, token: CancellationToken) -> BaseException:
    """`error`, with a stop in place of whatever in it counts as that of the requested `token`."""
    if isinstance(error, BaseExceptionGroup):
        members = tuple(as_stop(each, token) for each in error.exceptions)
        if members != error.exceptions:
            return error.derive(members).with_traceback(error.__traceback__)
        if error.subgroup(Cancelled) is not None:
            return error
    if isinstance(error, Cancelled) or (stop := stop_behind(error, token)) is None:
        return error
    if isinstance(stop, Interrupted) and not _failed_cleanups(_chain(error, token)):
        again = Interrupted(stop.token)  # a new one, or the chain would be a circle
        again.__cause__ = error
        return broke_connection(again) if has_broken_connection(stop) else again
    log.warning("cleanup failed on a connection that a stop had broken: %r", error)
    return stop


def stop_behind(error: BaseException, token: CancellationToken) -> Cancelled | None:
    """The stop of `token` that `error` is or counts as, or None. It logs nothing."""
    if not (chain := _chain(error, token)) or not isinstance(stop := chain[0], Cancelled):
        return None
    suspects = _failed_cleanups(chain) if isinstance(stop, Interrupted) else chain[1:]
    excused = has_broken_connection(stop) and not any(map(is_raised_by_program, suspects))
    return stop if excused or not suspects else None


def log_wrapping_error(title: str, stop: BaseException | None) -> None:
    """For a stop that is not raised: an error of the program's that counted as it may be a bug."""
    error = stop.__cause__ if isinstance(stop, Interrupted) else stop
    if error is not None and errors_in(error) is not None and is_raised_by_program(error):
        log.warning("%s ran out of time, and its error is not raised", title, error=error)


def _chain(error: BaseException, token: CancellationToken) -> list[BaseException]:
    """A stop of `token`, and the errors that lead from it to `error`. Empty if there is none."""
    found, later_than = [error], {id(error): error}
    for each in found:
        if isinstance(each, Cancelled) and without_stops(each, token) is None:
            chain: list[BaseException] = [each]
            while chain[-1] is not error:
                chain.append(later_than[id(chain[-1])])
            return chain
        if errors_in(each) is not None and not _is_raised_by_stopcard(each):
            for earlier in (each.__cause__, each.__context__):
                if earlier is not None and id(earlier) not in later_than:
                    later_than[id(earlier)] = each
                    found.append(earlier)
    return []


def _failed_cleanups(chain: list[BaseException]) -> list[BaseException]:
    return [
        later
        for earlier, later in pairwise(chain)
        if _is_under_finally(later, earlier) or _is_under_finally(later, chain[0])
    ]


def _is_under_finally(error: BaseException, earlier: BaseException) -> bool:
    """Whether `error` was raised under a `finally` that began after `earlier` was raised."""
    caught = earlier.__traceback__
    inside = False  # of the frame that was handling `earlier`
    for step in _steps(error):
        if caught is not None and step.tb_frame is caught.tb_frame:
            inside = True
            if is_in_finally(step.tb_frame.f_code, step.tb_lasti, but_not_at=caught.tb_lasti):
                return True
        elif inside and is_in_finally(step.tb_frame.f_code, step.tb_lasti):
            return True
    return False


def _steps(error: BaseException) -> Iterator[TracebackType]:
    step = error.__traceback__
    while step is not None:
        yield step
        step = step.tb_next


def _is_raised_by_stopcard(error: BaseException) -> bool:
    """The frames of `patching` do not count, since an original's own errors come out of them."""
    modules = [str(step.tb_frame.f_globals.get("__name__")) for step in _steps(error)]
    last = modules[-1] if modules else ""
    return last.startswith(_PACKAGE) and not last.startswith(_PACKAGE + "patching.")


def is_raised_by_program(error: BaseException) -> bool:
    """Whether the program's own code raised `error`, and not a library that it called."""
    if not (steps := list(_steps(error))) or not is_programs(frame := steps[-1].tb_frame):
        return False
    if frame.f_code.co_code[steps[-1].tb_lasti] == _RAISE:
        return True
    # A driver or a socket that is written in C has no frame of its own.
    of_socket = isinstance(error, ConnectionError) or getattr(error, "errno", 0) == errno.ENOTCONN
    return type(error).__module__ == "builtins" and not of_socket


def is_stopcards(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_PACKAGE)


def is_programs(frame: FrameType) -> bool:
    return not is_stopcards(frame) and not is_installed(frame.f_code.co_filename)


def is_installed(filename: str) -> bool:
    """Whether a file is the standard library's, or an installed package's."""
    folders = filename.replace(os.sep, "/").split("/")
    in_packages = "site-packages" in folders or "dist-packages" in folders
    return in_packages or filename.startswith(_STANDARD)
