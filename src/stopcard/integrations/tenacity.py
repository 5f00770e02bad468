"""tenacity's retry loops, within the current token's time.

A stage gives each attempt a limit of its own:

    for attempt in retrying(wait=wait_exponential()):
        with attempt, stage("attempt", limit=1):
            reply = call()
"""

from collections.abc import Callable
from functools import partial
from inspect import isawaitable
from typing import Any, TypeVar

try:
    from tenacity import AsyncRetrying, BaseRetrying, RetryCallState, RetryError, Retrying
except ModuleNotFoundError as error:
    raise ImportError(
        f"{__name__} needs the tenacity extra: pip install 'stopcard[tenacity]'", name=error.name
    ) from error

from stopcard import Cancelled, check, current_token, sleep, sleep_async

from .._blocks.wrapped import stop_behind

__all__ = ["retrying", "retrying_async"]

_Hook = Callable[[RetryCallState], Any]
_Loop = TypeVar("_Loop", bound=BaseRetrying)


def retrying(**options: Any) -> Retrying:
    """A `tenacity.Retrying` with these options, that follows the token current at each use.

    It never retries a stop, nor an error that wraps one, and sleeps on the token's clock. It raises
    the last attempt's own error if the next backoff would not end before the deadline.
    """
    loop = Retrying(**{"sleep": sleep, **options})
    return _hooked(loop, {"before": _before, "retry": _retry, "stop": _stop})


def retrying_async(**options: Any) -> AsyncRetrying:
    """Like `retrying`, as a `tenacity.AsyncRetrying` for asyncio and trio."""
    loop = AsyncRetrying(**{"sleep": sleep_async, **options})
    hooks = {"before": _awaiting(_before), "retry": _awaiting(_retry), "stop": _stop_async}
    return _hooked(loop, hooks)


def _hooked(loop: _Loop, hooks: dict[str, Callable[..., Any]]) -> _Loop:
    """Put each hook around the option of its name, in `loop` and in its copies.

    `retry_with` makes a copy with other options, and so does each call of a decorated function.
    """
    for name, hook in hooks.items():
        option = getattr(loop, name)
        if not (isinstance(option, partial) and option.func is hook):
            setattr(loop, name, partial(hook, option))
    vars(loop)["copy"] = lambda *args, **new: _hooked(type(loop).copy(loop, *args, **new), hooks)
    return loop


def _before(before: _Hook | None, state: RetryCallState) -> Any:
    check()
    return None if before is None else before(state)


def _retry(retry: _Hook, state: RetryCallState) -> Any:
    return not _is_stop(_error(state)) and retry(state)


def _is_stop(error: BaseException | None) -> bool:
    """Whether `error` is, holds or wraps a stop, or is Ctrl-C or the framework's cancellation."""
    if not isinstance(error, Exception) or isinstance(error, Cancelled):
        return error is not None
    if isinstance(error, ExceptionGroup):
        return any(map(_is_stop, error.exceptions))
    return stop_behind(error, current_token()) is not None


def _stop(stop: _Hook, state: RetryCallState) -> bool:
    return stop(state) or _out_of_time(state)


async def _stop_async(stop: _Hook, state: RetryCallState) -> bool:
    return await _awaiting(stop)(state) or _out_of_time(state)


def _awaiting(hook: Callable[..., Any]) -> Callable[..., Any]:
    async def run(*args: Any) -> Any:
        return await result if isawaitable(result := hook(*args)) else result

    return run


def _out_of_time(state: RetryCallState) -> bool:
    """Whether the backoff cannot fit. Raises the last error then, unless it has a callback."""
    token = current_token()
    remaining = token.remaining  # before the check, so that a deadline between the two is a stop
    try:
        token.check()
    except Cancelled as stop:
        raise stop from _error(state)
    if remaining is None or state.upcoming_sleep < remaining:
        return False
    if state.outcome and state.outcome.failed and not state.retry_object.retry_error_callback:
        RetryError(state.outcome).reraise()
    return True


def _error(state: RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None
