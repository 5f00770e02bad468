"""Telling an app's own errors from those that only come with a stop."""

from typing import Any

from ..._tokens.token import Cancelled

_WAIT_IN_EXCEPT = {"anyio", "asyncio", "trio", "stopcard"}  # so what they have caught is no news


def apps_error(error: BaseException | None) -> Exception | None:
    """`error` or, if that is a stop, an error that the app was handling when it struck."""
    seen = set()  # a framework that raises a group's only member makes a circle
    while error is not None and id(error) not in seen and not _is_no_response(error):
        if isinstance(error, Exception) and (caught := error.__traceback__) is not None:
            package = caught.tb_frame.f_globals.get("__name__", "").partition(".")[0]
            if package not in _WAIT_IN_EXCEPT:
                return error
        seen.add(id(error))
        if isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        else:  # an error that it was raised from is only a driver's word for it
            error = None if error.__suppress_context__ else error.__context__
    return None


def without_no_response(group: BaseExceptionGroup[Any]) -> BaseExceptionGroup[Any]:
    stopped, (_, rest) = group.subgroup(Cancelled) is not None, group.split(_is_no_response)
    return rest if stopped and rest is not None else group


def _is_no_response(error: BaseException) -> bool:
    """Whether it is what Starlette's `BaseHTTPMiddleware` adds when the app inside is stopped."""
    return type(error) is RuntimeError and error.args == ("No response returned.",)
