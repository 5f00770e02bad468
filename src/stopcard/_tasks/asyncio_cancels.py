"""What asyncio does not say in public: whose cancellation it is, and which task is older.

These are the core's reads of asyncio's private state. They hold for CPython 3.11 to 3.15, and each
has a default, since third-party tasks may lack the attribute.
"""

import gc
import sys
from asyncio import CancelledError, Future, Task, TaskGroup
from contextvars import Context
from traceback import walk_tb
from types import FrameType
from typing import Any

from .._tokens.errors import without_stops
from .._tokens.token import CancellationToken

OURS = "interrupted by stopcard"


def awaited_future(task: Task[object]) -> Future[object] | None:
    return getattr(task, "_fut_waiter", None)


def context_of(task: Task[object]) -> Context:
    if sys.version_info >= (3, 12):
        return task.get_context()
    held = gc.get_referents(task)  # the task's own comes before those of its callbacks
    return next((each for each in held if type(each) is Context), Context())


def hidden_cancellation(error: BaseException, token: CancellationToken) -> CancelledError | None:
    """The cancellation from elsewhere that `error` has replaced, if it is only `token`'s stops."""
    if without_stops(error, token) is not None:
        return None
    if isinstance(error, BaseExceptionGroup):
        # A task group drops it for its children's errors. From 3.13 it cancels again by itself.
        return CancelledError() if sys.version_info < (3, 13) else None
    return _cancellation_before(error)  # a check in a `finally`, say


def anyio_is_cancelling() -> bool:
    anyio = sys.modules.get("anyio")
    return anyio is not None and anyio.current_effective_deadline() == float("-inf")


def is_anyio_scope_of(task: Task[object], caller: FrameType) -> bool:
    """Whether `caller` is an anyio scope that is cancelling `task` itself, and not its parent."""
    in_anyio = caller.f_globals.get("__name__") == "anyio._backends._asyncio"
    return in_anyio and caller.f_locals.get("task") is task


def is_block_of(task: Task[object], caller: FrameType) -> bool:
    """Whether `caller` is a method of a `Timeout` or a `TaskGroup` that `task` has entered."""
    block = caller.f_locals.get("self")
    entered_by = getattr(block, "_task", None) or getattr(block, "_parent_task", None)
    return entered_by is task and hasattr(block, "__aexit__")


def must_cancel(task: Task[object]) -> bool:
    """Whether the running task's next await will be cancelled."""
    return getattr(task, "_must_cancel", False)


def anyio_will_cancel_again(
    task: Task[object], error: BaseException, token: CancellationToken
) -> bool:
    """Whether `error` is all ours, inside a cancelled anyio scope.

    That scope catches only the errors that it made, so it would let any other out. It loses nothing
    by waiting, since it cancels at every await.
    """
    if not anyio_is_cancelling():
        return False
    if isinstance(error, BaseExceptionGroup) and without_stops(error, token) is None:
        call_off_repeated_cancel(task)
        return True
    return _is_ours(error)


def call_off_repeated_cancel(task: Task[object]) -> None:
    """From 3.13, a task group that raises errors repeats the cancel it swallowed, as its own."""
    if sys.version_info >= (3, 13) and cancel_is_on_its_way(task):
        while task.uncancel():  # only the last one calls it off
            pass


def _is_ours(error: BaseException) -> bool:
    return isinstance(error, CancelledError) and error.args == (OURS,)


def _cancellation_before(error: BaseException) -> CancelledError | None:
    context = error.__context__
    while context is not None and (not isinstance(context, CancelledError) or _is_ours(context)):
        context = context.__context__
    return context


# Before Python 3.13, a task group whose child fails while it waits at the end of its block cancels
# its task and never takes that back. A child that is stopped is such a failure, and each block
# around would then take the count for a cancellation from elsewhere.


def take_back_leaked_cancels(task: Task[object], error: BaseException, idle: int) -> None:
    """Uncancel for the groups that `error` has left, and for `idle` cancels that were handled."""
    if _is_ours(error) and _cancellation_before(error) is None:
        for _ in range(idle):  # the group's failure was handled earlier
            task.uncancel()
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:  # that of a group further in
            take_back_leaked_cancels(task, member, 0)
    for frame, _ in walk_tb(error.__traceback__):
        if frame.f_code is TaskGroup.__aexit__.__code__ and frame.f_locals.get("et") is None:
            group = frame.f_locals.get("self")
            ours = getattr(group, "_parent_task", None) in (task, None)
            if ours and getattr(group, "_parent_cancel_requested", False):
                group._parent_cancel_requested = False  # type: ignore[union-attr]
                task.uncancel()


def cancel_is_on_its_way(task: Task[object]) -> bool:
    """Whether a `cancel` has been made that the task has not received yet."""
    waiter = awaited_future(task)
    return getattr(task, "_must_cancel", True) or (
        waiter is not None
        and (
            waiter.cancelled()
            or getattr(waiter, "cancelling", int)() > 0  # passed on to a task
            or getattr(waiter, "_cancel_requested", False)  # or to `gather`
        )
    )


# Only the default names of tasks tell the order in which they were created.


class _NoLoop:
    """Lets a task be made, for the sake of its number, that never runs and is never missed."""

    def get_debug(self) -> bool:
        return False

    def call_soon(self, *args: object, context: object = None) -> None:
        pass

    # A finalizer calls it, and would lose a Ctrl-C that struck in Python code.
    call_exception_handler = staticmethod(bool)


async def _nothing() -> None:
    pass


_NO_LOOP: Any = _NoLoop()
_NOTHING = _nothing()
_NOTHING.close()


def take_task_number() -> int:
    """A number that is higher than that of every task so far, and lower than any later one's."""
    return number_of(Task(_NOTHING, loop=_NO_LOOP))


def number_of(task: Task[Any] | None) -> int:
    """The number in the default name of `task`, or 0 if it has been given another."""
    prefix, _, digits = ("" if task is None else task.get_name()).partition("-")
    return int(digits) if prefix == "Task" and digits.isdecimal() else 0
