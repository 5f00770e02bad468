"""Keeps a cancellation from outside a commit until the commit has ended.

Task groups, `gather`, `asyncio.timeout` and an awaiting parent all look `cancel` up on the task, so
an attribute of that name stands in their way. Groups and timeouts inside the commit must still
work, and nothing public tells where one was opened, so from the first commit on they say so.
"""

import sys
from asyncio import (
    AbstractEventLoop,
    CancelledError,
    Task,
    TaskGroup,
    Timeout,
    all_tasks,
    current_task,
)
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import Context, ContextVar
from functools import cache, wraps
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet, ref

from .asyncio_cancels import (
    anyio_is_cancelling,
    context_of,
    is_anyio_scope_of,
    is_block_of,
    must_cancel,
)


def defer_cancellation(task: Task[Any], is_inside: Callable[[], bool]) -> Callable[[], object]:
    """See `Interrupter.defer_cancellation`."""
    _note_entries(Timeout)
    _note_entries(TaskGroup)
    deferral = _deferral_of(task) or _Deferral(task)
    if must_cancel(task) or deferral.is_due():
        raise CancelledError
    with ExitStack() as ending:
        if "anyio._backends._asyncio" in sys.modules:  # its scopes would cancel at every turn
            if anyio_is_cancelling():
                raise CancelledError("Cancelled via cancel scope before a commit")  # its own words
            ending.enter_context(sys.modules["anyio"].CancelScope(shield=True))
        deferral.begin(is_inside)
        ending.callback(deferral.end)
        return ending.pop_all().close


def has_lost_a_child(task: Task[Any]) -> bool:
    """Whether whoever cancelled `task` during its commit has cancelled a task inside it too."""
    deferral = _deferral_of(task)
    return deferral is not None and deferral.has_lost_a_child


def _deferral_of(task: Task[Any] | None) -> "_Deferral | None":
    deferral = getattr(getattr(task, "cancel", None), "__self__", None)
    return deferral if isinstance(deferral, _Deferral) else None


@cache
def _note_entries(kind: Any) -> None:
    enter = kind.__aenter__

    @wraps(enter)
    async def note_and_enter(block: Any) -> Any:
        if (deferral := _deferral_of(current_task())) is not None:
            deferral.note_entry(block)
        return await enter(block)

    kind.__aenter__ = note_and_enter


class _Cancel(NamedTuple):
    message: object
    depth: int  # how many of the task's commits the canceller is inside
    from_block: bool  # a timeout or group in this very task, which takes it back as it ends


class _Deferral:
    def __init__(self, task: Task[Any]) -> None:
        self._task = task
        self._commits: list[Callable[[], bool]] = []  # the `is_inside` of each, outermost first
        self._depths: WeakKeyDictionary[Timeout | TaskGroup, int] = WeakKeyDictionary()
        self.has_lost_a_child = False
        self._kept: list[_Cancel] = []
        self._due: list[_Cancel] = []  # to be made once the task suspends

    def is_due(self) -> bool:
        return bool(self._due)

    def begin(self, is_inside: Callable[[], bool]) -> None:
        if not self._commits:
            self.has_lost_a_child = False
            around = (each for each in _deferrals.get() if (it := each()) and it._commits)
            _deferrals.set((*around, ref(self)))
        self._commits.append(is_inside)
        task: Any = self._task
        task.cancel, task.uncancel = self.cancel, self.uncancel

    def cancel(self, msg: object = None) -> bool:
        task, caller = self._task, sys._getframe(1)
        if (depth := self._depth_of(caller)) >= len(self._commits):
            return type(task).cancel(task, msg)
        from_block = is_block_of(task, caller)
        if from_block or all(each.from_block for each in self._kept):  # a parent may keep at it
            self._kept.append(_Cancel(msg, depth, from_block))
            if not from_block:
                _look_for_lost_children(task.get_loop())
        return True

    def uncancel(self) -> int:
        if not self._due:
            return type(self._task).uncancel(self._task)
        self._due.pop()
        return self._task.cancelling() + len(self._due)

    def note_cancelled(self, task: Task[Any]) -> None:
        if task is not self._task and not all(each.from_block for each in self._kept):
            self.has_lost_a_child = True

    def note_entry(self, block: Timeout | TaskGroup) -> None:
        self._depths[block] = len(self._commits)

    def end(self) -> None:
        self._commits.pop()
        if not self._commits:
            _deferrals.set(tuple(each for each in _deferrals.get() if each() is not self))
        kept, self._kept = self._kept, []
        for each in kept:
            if each.depth < len(self._commits):
                self._kept.append(each)
            elif each.from_block:
                # Its block may end with no further await. Before 3.13, a cancel that was made now
                # could not be taken back, and would strike after that block.
                self._due.append(each)
            else:
                type(self._task).cancel(self._task, each.message)
        if self._due:
            self._task.get_loop().call_soon(self._deliver)
        else:
            self._deliver()

    def _depth_of(self, caller: FrameType) -> int:
        """A canceller's context tells where it is, unless it has borrowed that from elsewhere."""
        task, owner = self._task, caller.f_locals.get("self")
        if is_anyio_scope_of(task, caller):
            return len(self._commits)  # one around cannot get past the shield
        if isinstance(owner, Timeout | TaskGroup):
            return self._depths.get(owner, 0)  # its context is that of a child or a `reschedule`
        is_scope = hasattr(type(owner), "__exit__") or hasattr(type(owner), "__aexit__")
        if not is_scope and current_task(task.get_loop()) is task:
            return 0  # a signal handler runs in the context that it strikes
        return sum(is_inside() for is_inside in self._commits)

    def _deliver(self) -> None:
        due, self._due = self._due, []
        for each in due:
            type(self._task).cancel(self._task, each.message)
        if not self._commits and self._task.cancel == self.cancel:
            del self._task.cancel, self._task.uncancel


# The deferrals of the commits around a task's start. Weak, or tasks would form a chain.
_deferrals: ContextVar[tuple[ref[_Deferral], ...]] = ContextVar("stopcard.deferrals", default=())
_looking: WeakSet[AbstractEventLoop] = WeakSet()


def _look_for_lost_children(loop: AbstractEventLoop) -> None:
    """Whoever cancels every task reaches a commit's children, whose group then ends in silence.

    One look serves all the commits that are cancelled in a turn of the loop. It comes before any of
    them can end, since a child's end takes one turn more to reach its parent.
    """

    def look(tasks: set[Task[Any]]) -> None:
        _looking.discard(loop)
        for task in tasks:
            if task.cancelling():
                for weak in context_of(task).get(_deferrals, ()):
                    if (deferral := weak()) is not None:
                        deferral.note_cancelled(task)

    if loop not in _looking and not loop.is_closed():
        _looking.add(loop)
        loop.call_soon(look, all_tasks(loop), context=Context())
