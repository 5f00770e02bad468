"""The one primitive under every `with` of stopcard's, and the chain of those that are open.

A context variable holds the block that was entered last. Tasks and jobs copy it, and so may go on
holding a block that has ended.
"""

from __future__ import annotations

import _thread
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar, Token, copy_context
from enum import Enum, auto
from functools import wraps
from sys import exception
from traceback import walk_stack
from typing import Any

from .._tasks.interrupter import ARMED, QUIET, Interrupter
from .._tasks.running import is_newer_task, newest_task, running_loop
from .._tokens import changes, hooks
from .._tokens.errors import as_if_raised_in, exit_behind, only_ended_late, without_stops
from .._tokens.lowlevel import (
    CHECKPOINT,
    has_run_out,
    ns_left,
    request_of,
    stopped_parent,
    watch_targets,
)
from .._tokens.token import NEVER, CancellationToken, Cancelled, Interrupted
from .wrapped import as_stop


class Role:
    """What a block does with its token."""

    def __init__(
        self,
        *,
        owns_token: bool = True,  # the token was made for the block, which ends its limit
        only_limits: bool = False,  # the token adds nothing but a deadline to the one around
        owns_every_stop: bool = False,  # and not only that of its own deadline
        shields: bool = False,  # the token follows nothing
    ) -> None:
        self.owns_token, self.only_limits = owns_token, only_limits
        self.owns_every_stop, self.shields = owns_every_stop, shields


BORROWED = Role(owns_token=False)
JOINED = Role()
LIMIT = Role(only_limits=True)
BOUNDARY = Role(owns_every_stop=True)
SHIELD = Role(shields=True)


class State(Enum):
    """A block goes from `OPEN`, perhaps by way of `RELEASED`, to one of the last four."""

    OPEN = auto()
    RELEASED = auto()  # its code goes on, but it stops nothing
    COMPLETED = auto()
    RAN_OUT = auto()  # of its own limit, and nothing further out has stopped
    STOPPED = auto()  # by any other request that came through its token
    FAILED = auto()  # with anything else: an error, Ctrl-C, a cancellation from elsewhere


# A name in a module is read much faster than a member of an enum.
OPEN, RELEASED, COMPLETED, RAN_OUT, STOPPED, FAILED = State


class Block:
    """Makes `token` current from construction until `leave`.

    `outer` is the current block. Unless this is a shield, `token` follows `outer`'s, and `kept`.
    """

    # Most blocks never set these. Without slots, CPython makes an instance faster.
    owner: object = None  # for the layer above, which tells its blocks apart by it
    opening: Any = None  # see `mark_openings`
    interruption: Interrupted | None = None  # the first whose stop came through it, while open
    handling = 0  # the id of the exception that was being handled at entry, so not raised inside
    _newest_task = 0  # when it ended with a stop that began in it: see `starting_block`

    def __init__(
        self,
        role: Role,
        token: CancellationToken,
        outer: Block,
        boundary: Any,
        kept: tuple[CancellationToken, ...] = (),
        interrupts: bool = True,
        owner: object = None,
    ) -> None:
        self.role = role
        self.token = token
        self.outer = outer
        self.boundary = boundary  # the innermost one that `token` follows, for the layer above
        self.kept = kept  # the tokens that work started inside it follows for good
        self.interrupts = interrupts
        if owner is not None:
            self.owner = owner
        self.state = OPEN
        self.skipped = False  # it has let go: whoever still holds it follows `outer`
        self.commit: object = None  # the last that began inside it, for the layer above
        self.interrupter: Interrupter | None = None  # only while it is open in a task
        self._stands_in: int | None = None  # the thread for which it does: see `stand_in`
        if _mark_opening is not None:
            adds_nothing = token is outer.token and interrupts is outer.interrupts
            self.opening = (adds_nothing and outer.opening) or _mark_opening()
        if outer is None:  # `OUTSIDE`, which is never entered
            return
        if exception() is not None:
            self.handling = id(exception())
        if _threads_inherit:
            _keep_from_new_threads()
        if (loop := running_loop()) is not None and (task := loop.task_if_running()) is not None:
            around = outer.interrupter
            if not interrupts:
                interrupter = loop.interrupter(loop, task, token, around, QUIET, ((), None))
            else:
                sources = watch_targets(token) if role.owns_token else ((token,), None)
                interrupter = loop.interrupter(loop, task, token, around, ARMED, sources)
            self.interrupter = interrupter
            if role.shields:
                interrupter.shield()
        self._undo: Token[Block] | None = _variable.set(self)

    def leave(self, error: BaseException | None, now: int | None = None) -> BaseException | None:
        """End the block, set its `state`, and return what is leaving it.

        That is `error`, or a `Cancelled` in place of the block's interrupt. Given `now`, a reading
        of the token's clock, it checks a normal exit too, unless a commit has begun in the block.
        After an `interruption` it always does.
        """
        if _variable.get() is not self or (self._stands_in and self._is_standing_in()):
            return self._leave_out_of_order(error)
        try:
            _variable.reset(self._undo)  # type: ignore[arg-type]
        except (TypeError, ValueError):  # left before, or not the context that it was entered in
            return self._leave_out_of_order(error)
        self._undo = None
        if (interrupter := self.interrupter) is not None:
            self.interrupter = None
            error = interrupter.leave(error)
        if error is not None or self.commit is not None or self.skipped:
            now = None
        if ns_left(self.token, now, now is not None) == 0:
            return self._leave_requested(error, check=now is not None)
        if error is None:
            self.state = COMPLETED
        else:
            self.state = FAILED
            if self._abandons(error):
                return error
        if self.outer.state is not OPEN:
            self._pass_ended_blocks()
        elif self.role.only_limits and not self.kept:
            self.skipped = True  # all that `_let_go` would do, at half its cost
            changes.set_deadline(self.token, None)
            return error
        self._let_go()
        return error

    def exit(self, error: BaseException | None) -> None:
        """`leave`, for an `__exit__` with no policy of its own. It raises what replaces `error`."""
        raise_in_place_of(error, self.leave(error))

    # A block that adds nothing to the one around costs as much as any. So the one around may stand
    # in for it, and the real block is made only if its exit has something to decide.

    def stand_in(self) -> bool:
        """Reuse this block, the last entered, for one inside it. Return False if that is unsafe."""
        if self._stands_in or self.state is not OPEN or self.commit is not None:
            return False
        interrupter = self.interrupter
        if running_loop() is None if interrupter is None else interrupter.can_stand_in():
            self._stands_in = _thread.get_ident()
            return True
        return False

    def end_stand_in(self, error: BaseException | None, now: int) -> Block | None:
        """Return the `real_block`, or None if to leave it with a check would do nothing."""
        self._stands_in = None
        if error is None and _variable.get() is self and self.commit is None:  # noqa: SIM102
            if ns_left(self.token, now, CHECKPOINT) != 0:
                return None
        return self.real_block()

    def _is_standing_in(self) -> bool:
        """Whether it stands in for the calling thread. Another thread may outlive this block."""
        return self._stands_in == _thread.get_ident()

    def real_block(self) -> Block:
        """Make the block that this one has stood in for, in the state it would have by now."""
        innermost = _variable.get()
        block = Block(BORROWED, self.token, self, self.boundary, (), self.interrupts)
        block.commit, block.interruption = self.commit, self.interruption
        if block.interrupter is not None:
            block.interrupter.take_over()
        if self.state is RELEASED:
            block.release()
        for inside in innermost.chain():
            if inside.outer is self and inside.state is OPEN:  # which `leave` will report
                inside.outer = block
                _variable.set(innermost)
                break
        return block

    def release(self) -> None:
        """Stop being current, and stop interrupting, although the block has not been left."""
        self.state, self.skipped = RELEASED, True
        if (interrupter := self.interrupter) is not None:
            interrupter.turn_off()
        if ns_left(self.token) != 0:
            self._let_go()

    def pass_on_to(self, block: Block) -> None:
        """Have whoever still holds this block, which has ended, follow `block` in its place."""
        if self not in block.chain():
            self.outer, self.skipped = block, True

    def note_commit(self, commit: object) -> None:
        """A commit has begun inside the block, which therefore skips its exit check."""
        self.commit = commit

    def chain(self) -> Iterator[Block]:
        """This block and those around it, innermost first."""
        block = self
        while block is not OUTSIDE:
            yield block
            block = block.outer

    def __repr__(self) -> str:
        return f"<Block {self.state.name} {self.token!r}>"

    def _leave_requested(self, error: BaseException | None, *, check: bool) -> BaseException | None:
        """Whose stop is it? This is the one place that decides."""
        token = self.token
        interruption, self.interruption = self.interruption, None
        if error is None and (check or (interruption is not None and not self.skipped)):
            error = Cancelled(token)
            if interruption is None:
                only_ended_late(error)
            else:
                error.__cause__ = interruption  # which the program has swallowed
        elif error is not None and not isinstance(error, Cancelled):
            error = as_stop(error, token)
        rest = None if error is None else without_stops(error, token)
        ran_out = self.role.owns_token and has_run_out(token)
        owns = ran_out or self.role.owns_every_stop
        if error is None:
            self.state = COMPLETED
        elif owns and rest is None and (ending := exit_behind(error, self.handling)):
            self.state, error = FAILED, ending
            hooks.stop_absorbed()
        elif rest is not None:
            self.state = FAILED
            if owns and rest is not error:
                hooks.stop_absorbed()
                error = rest
        else:
            # If a block further out has stopped too, its stop wins.
            may_yield = ran_out and not self.role.owns_every_stop
            outer_stop = stopped_parent(token) if may_yield else None
            self.state = RAN_OUT if ran_out and outer_stop is None else STOPPED
            if outer_stop is not None or (owns and not isinstance(error, Cancelled)):
                error = _stop_in_place_of(error, outer_stop or token)
            if isinstance(error, Cancelled):
                note_raised(error)
        self._end_stopped()
        return error

    def _abandons(self, error: BaseException) -> bool:
        """An error that leaves a boundary stops the workers who hold its token."""
        if not self.role.owns_every_stop or isinstance(error, GeneratorExit):
            return False
        changes.abandon(self.token, error)
        self._end_stopped()
        return True

    def _end_stopped(self) -> None:
        if self.outer.state is not OPEN:
            self._pass_ended_blocks()
        if not self.skipped and ns_left(self.outer.token) != 0:
            self._newest_task = newest_task()

    def _let_go(self) -> None:
        """End the block's own limit, for the sake of the work that outlives it."""
        kept, around = self.kept, self.outer.token
        if not kept:
            self.skipped = True
        if self.role.owns_token:
            if around is not NEVER and around is not self.token and not self.role.shields:
                kept += (around,)
            changes.retire(self.token, kept)

    def _pass_ended_blocks(self) -> None:
        """Take over what the ended blocks around stand for, so that no chain of them can grow."""
        outer, kept = self.outer, self.kept
        if self.role.shields or not (kept or ns_left(self.token) == 0):
            while outer.skipped and (self.role.shields or not outer.role.shields):
                outer = outer.outer
            if outer.state is not OPEN:  # behind an ended shield too
                outer._pass_ended_blocks()
                if not outer.skipped and ns_left(outer.token) != 0:
                    outer._let_go()
        else:
            while outer.state is not OPEN:
                kept += tuple(each for each in outer.kept if each not in (self.token, *kept))
                outer = OUTSIDE if outer.role.shields else outer.outer
        self.kept, self.outer = kept, outer

    def _leave_out_of_order(self, error: BaseException | None) -> BaseException | None:
        chain = list(_variable.get().chain())
        was_open_here = self in chain and self._undo is not None
        # Give up the blocks inside too, so that none of them stops anything later.
        for block in chain[: chain.index(self) + 1] if self in chain else [self]:
            interrupter, block.interrupter = block.interrupter, None
            block.release()
            block.state, block._undo = FAILED, None
            if interrupter is not None:
                interrupter.leave(None)
        if self in chain:
            _variable.set(self.outer)
        if isinstance(error, KeyboardInterrupt | SystemExit):
            return error  # it may have struck an inner block's `__exit__` before its first line
        if isinstance(error, GeneratorExit) and not was_open_here:
            return error  # an abandoned generator or coroutine is being collected
        misuse = RuntimeError(
            "blocks were left out of order. Usually a generator has yielded inside a time limit, "
            "scope, stage or budget (use guard() to stream), or a block was entered in one task or "
            "thread and left in another"
        )
        misuse.__context__ = error
        return misuse


def _stop_in_place_of(earlier: BaseException, token: CancellationToken) -> Cancelled:
    """A failed call stays one if the stop that takes over is an expiry too."""
    request = request_of(token)
    stop = Cancelled(token)
    if isinstance(earlier, Interrupted) and request is not None and request.is_expiry:
        note_interruption(stop := Interrupted(token))
    stop.__context__ = earlier
    return stop


_mark_opening: Callable[[], object] | None = None
_patched_everywhere = False
_threads_inherit = getattr(sys.flags, "thread_inherit_context", False)

OUTSIDE = Block(BORROWED, NEVER, None, None)  # type: ignore[arg-type]
"""The block around all others. It is always open, and has no `outer`."""

_variable = ContextVar("stopcard.block", default=OUTSIDE)

last_entered = _variable.get
"""The block in the context variable, which unlike `current_block()` may be `skipped`."""


def current_block() -> Block:
    block = last_entered()
    while block.skipped:
        block = block.outer
    return block


def starting_block() -> Block:
    """The block around a new budget or time limit.

    A callback keeps the context that it was set up in. So a server may start a request's task
    inside the last request's stopped block. A task that is newer than that block's end is free.
    """
    start = block = last_entered()
    while block.state is not OPEN:
        passed = block._newest_task and is_newer_task(block._newest_task)
        if passed or (block.skipped and block is start):
            start = block.outer
        block = block.outer
    return start


def make_current(block: Block) -> Callable[[], None]:
    """Go on as if directly inside `block`, until the function returned is called."""
    undo = _variable.set(block)
    return lambda: _variable.reset(undo)


def raise_in_place_of(error: BaseException | None, leaving: BaseException | None) -> None:
    """For an `__exit__`: raise what `Block.leave` has returned, unless that is `error` itself."""
    if leaving is not error and leaving is not None:
        raise leaving


def note_interruption(stop: Interrupted) -> None:
    """Have each block that `stop` comes through check on exit, whoever swallows it."""
    # The traceback of `stop` will reach only as far as the frame that catches it.
    frames = (frame for frame, _ in walk_stack(sys._getframe(1)))
    with_whole_stack = as_if_raised_in(frames, Interrupted(stop.token))
    with_whole_stack.__context__ = exception()
    for block in last_entered().chain():
        came_through = block.state is OPEN and request_of(block.token) is request_of(stop.token)
        if came_through and block.interruption is None:
            block.interruption = with_whole_stack
    note_raised(stop)


def note_raised(stop: Cancelled) -> None:
    """Tell the calling task that `stop` is on its way through it."""
    if (interrupter := own_interrupter()) is not None:
        interrupter.note_raised(stop)


def own_interrupter() -> Interrupter | None:
    """The current block's interrupter, if the block was entered in the calling task."""
    interrupter = current_block().interrupter
    return interrupter if interrupter is not None and interrupter.is_calling() else None


def mark_openings(mark: Callable[[], object] | None, *, everywhere: bool) -> None:
    """Keep what `mark()` returns as each later block's `opening`. It is for `patching`."""
    global _mark_opening, _patched_everywhere
    _mark_opening, _patched_everywhere = mark, everywhere


def blocking_is_patched() -> bool:
    return _patched_everywhere


def _keep_from_new_threads() -> None:
    """Have a new thread follow no block, in a Python whose threads inherit their starter's context.

    There a pool's thread would keep the stop of the first job's submitter for ever. From inside a
    thread, a context that it inherited cannot be told from one that it was handed, so the block is
    taken out as the thread starts. The first block calls this, since an import patches nothing.
    """
    global _threads_inherit
    start, _threads_inherit = threading.Thread.start, False

    @wraps(start)
    def start_outside(thread: threading.Thread) -> None:
        context = copy_context()
        context.run(_variable.set, OUTSIDE)
        context.run(start, thread)

    threading.Thread.start = start_outside  # type: ignore[method-assign, assignment]
