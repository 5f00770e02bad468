"""Which block the work of the standard pools follows, and that a stop harms no pool."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from ..._blocks.block import BORROWED, OPEN, OUTSIDE, Block, current_block, make_current
from ..._blocks.current import check
from ..._blocks.scope import scope, shield
from ..._tokens import log
from ..._tokens.lowlevel import ns_left
from ..._tokens.token import Cancelled
from .._calls import Calls
from .._install import Function, Patch
from .._stoppable import stoppable, stoppable_throughout

T = TypeVar("T")

_KEY = "_stopcard_statement"  # in the pool's own dictionary, since a pool may be unhashable


class _WithPool:
    """A `with` statement of a thread pool, in the block around it."""

    def __init__(self) -> None:
        self.block = current_block()
        self._has_stopped_a_job = False

    def bind(self, job: Function) -> Function:
        """`job`, to follow the submitter's block if that is in the statement's, or else that."""
        submitter = current_block()
        if self.block not in submitter.chain():
            return partial(self._run, self.block, job)
        if (calls := stoppable()) is not None and calls.is_cleanup:
            return partial(self._run_as_cleanup, calls, job)
        return partial(self._run, submitter, job)

    def check(self) -> None:
        if self._has_stopped_a_job:
            check()

    def _run(self, outer: Block, job: Function, /, *args: Any, **kwargs: Any) -> Any:
        # A block of the job's own, so that it keeps a shield or a commit that ends before it.
        block = Block(BORROWED, outer.token, outer, outer.boundary, (), outer.interrupts)
        try:
            check()
            return job(*args, **kwargs)
        except BaseException:
            if ns_left(outer.token) == 0:
                self._has_stopped_a_job = True
            raise
        finally:
            if block.interruption is not None:  # which the job may have swallowed
                self._has_stopped_a_job = True
            block.leave(None)

    def _run_as_cleanup(self, calls: Calls, job: Function, /, *args: Any, **kwargs: Any) -> Any:
        """A job that cleanup submits shares cleanup's second."""
        try:
            with scope(calls.token):
                return job(*args, **kwargs)
        except Cancelled as stop:
            if not stop.came_through(calls.token):
                raise
            self._has_stopped_a_job = True
            raise calls.stop() from stop


def _open_statement(pool: object) -> _WithPool | None:
    statement: _WithPool | None = vars(pool).get(_KEY)
    return statement if statement is not None and statement.block.state is OPEN else None


def _enter(original: Function) -> Function:
    def __enter__(pool: Any) -> Any:  # noqa: N807
        if stoppable_throughout() is not None and not _has_its_own_rules(pool):
            vars(pool)[_KEY] = _WithPool()
        return original(pool)

    return __enter__


def _has_its_own_rules(pool: object) -> bool:
    """stopcard's pools follow each job's submitter, and a token cannot reach an interpreter."""
    return any(
        kind.__module__.startswith(("stopcard.", "concurrent.futures.interpreter"))
        for kind in type(pool).__mro__
    )


def _submit(original: Function) -> Function:
    def submit(pool: Any, job: Any, /, *args: Any, **kwargs: Any) -> Any:
        statement = _open_statement(pool)
        return original(pool, statement.bind(job) if statement else job, *args, **kwargs)

    return submit


def _exit(original: Function) -> Function:
    def __exit__(pool: Any, kind: Any, error: Any, traceback: Any) -> Any:  # noqa: N807
        if (statement := _open_statement(pool)) is None:
            return original(pool, kind, error, traceback)
        try:
            with shield(None):  # the jobs are stopped, so that none outlives the statement
                result = original(pool, kind, error, traceback)
        finally:
            vars(pool).pop(_KEY, None)
        if error is None:
            statement.check()
        return result

    return __exit__


def logging_stops(callback: Callable[[T], object]) -> Callable[[T], None]:
    """A future catches only a callback's `Exception`: any other would kill its pool's thread."""

    def call(future: T) -> None:
        try:
            callback(future)
        except (Cancelled, BaseExceptionGroup):
            log.exception("a stop has left the done-callback %r of %r", callback, future)

    return call


def _add_done_callback(original: Function) -> Function:
    return lambda future, fn: original(future, logging_stops(fn))


def _bootstrap(original: Function) -> Function:
    """A forked worker would stay in the block of the caller that first needed it."""

    def _bootstrap(*args: Any, **kwargs: Any) -> Any:
        make_current(OUTSIDE)  # for good: the process exits when this returns
        return original(*args, **kwargs)

    return _bootstrap


_POOL = "concurrent.futures.thread:ThreadPoolExecutor"

PATCHES = [
    Patch(f"{_POOL}.__enter__", _enter),
    Patch(f"{_POOL}.submit", _submit),
    Patch(f"{_POOL}.__exit__", _exit),
    Patch("concurrent.futures._base:Future.add_done_callback", _add_done_callback),
    Patch("multiprocessing.process:BaseProcess._bootstrap", _bootstrap),
]
