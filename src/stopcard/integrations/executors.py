"""Work in other threads and processes, under the token of whoever has handed it over."""

from __future__ import annotations

import multiprocessing
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextvars import Context, copy_context
from functools import partial
from multiprocessing.context import BaseContext
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

from stopcard import CancellationToken, Cancelled, current_token

from ._processes import worker
from ._processes.ctrl_c import ctrl_c_deferred
from ._processes.job import Job
from ._processes.one_call import run_in_process
from ._processes.parent import Crew
from ._processes.roster import Roster, wait_out
from ._processes.to_thread import to_thread

__all__ = ["ProcessPoolExecutor", "ThreadPoolExecutor", "run_in_process", "to_thread"]

P = ParamSpec("P")
T = TypeVar("T")


class _Pool(futures.Executor):
    _roster: Roster

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As in the standard pool. Ctrl-C during the wait stops the jobs, and waits for them."""
        roster = self._roster
        roster.closed = True
        if cancel_futures:
            for job in roster.unfinished():
                job.cancel()
        try:
            # Not in `Thread.join`: before 3.13, Ctrl-C there makes it take the thread for dead.
            if wait and threading.current_thread() is threading.main_thread():
                wait_out([roster])
        except BaseException:
            wait = all(job.done() for job in roster.unfinished())
            raise
        finally:
            try:
                super().shutdown(wait, cancel_futures=cancel_futures)
                if wait:
                    roster.join()
            except KeyboardInterrupt:
                roster.give_up()
                raise

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None and _interrupts(error):
            self._roster.stop(type(error).__name__)
        self.shutdown()


def _interrupts(error: BaseException) -> bool:
    """Whether `error` is Ctrl-C or a framework's cancellation, which no job's token tells of."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(_interrupts, error.exceptions))
    if isinstance(error, Exception | Cancelled | SystemExit | GeneratorExit):
        return False
    return isinstance(error, KeyboardInterrupt) or not current_token().requested


class ThreadPoolExecutor(_Pool, futures.ThreadPoolExecutor):
    """The standard pool, whose jobs run under the token that was current at `submit`.

    After a stop, queued jobs do not start, and `result()` raises `Cancelled`. A job also sees the
    submitter's context variables, except those that `initializer` sets. Ctrl-C stops every job,
    when it leaves `with pool:`, `shutdown` or the program.

    Once `draining` is requested, `submit` and the queued jobs raise its `Cancelled`, while the jobs
    that are running go on.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        thread_name_prefix: str = "",
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] = (),
        *,
        draining: CancellationToken | None = None,
    ) -> None:
        super().__init__(max_workers, thread_name_prefix, initializer, initargs)
        self._roster = Roster(draining)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> futures.Future[T]:
        """Queue `fn(*args, **kwargs)`. Raises `Cancelled` if the current token is requested."""
        submit, context = super().submit, copy_context()
        # A new thread may inherit the context that starts it, and would keep these scopes for ever.
        return self._roster.submit(
            lambda _, job: Context().run(submit, _in_pool_thread, job, context, fn, args, kwargs)
        )


def _in_pool_thread(job: Job[T], context: Context, *call: Any) -> None:
    for variable, value in copy_context().items():  # what the initializer has set
        context.run(variable.set, value)
    job.run(context, *call)


class ProcessPoolExecutor(_Pool, futures.ProcessPoolExecutor):
    """The standard pool, whose jobs find the submitter's token with `current_token()`.

    After a stop, queued jobs do not start, and `result()` raises `Cancelled`. Workers survive a
    terminal's Ctrl-C, and end with their parent. Ctrl-C in the parent stops every job, when it
    leaves `with pool:`, `shutdown` or the program, and another one kills the workers.
    `draining` is as for the thread pool.
    """

    _roster: Crew

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: BaseContext | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] = (),
        *,
        max_tasks_per_child: int | None = None,
        draining: CancellationToken | None = None,
    ) -> None:
        default = None if max_tasks_per_child is None else "spawn"
        crew: Any = Crew(mp_context or multiprocessing.get_context(default), draining)
        self._roster = crew
        super().__init__(
            max_workers, crew, initializer, initargs, max_tasks_per_child=max_tasks_per_child
        )

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> futures.Future[T]:
        """Queue `fn(*args, **kwargs)`. Raises `Cancelled` if the current token is requested."""
        submit = super().submit
        with ctrl_c_deferred():
            try:
                return self._roster.submit(lambda n, _: submit(worker.run, n, fn, args, kwargs))
            finally:
                self._roster.serve_forked()

    def map(self, fn: Callable[..., T], *iterables: Iterable[Any], **options: Any) -> Iterator[T]:
        """As in the standard pool. A stop also takes effect between the items of a chunk."""
        return super().map(partial(worker.checked, fn), *iterables, **options)
