"""Work in other threads and processes, under the token of whoever has handed it over."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextvars import Context, copy_context
from datetime import timedelta
from functools import partial
from multiprocessing.context import BaseContext
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

from stopcard import CancellationToken, Cancelled, Interrupted, current_token, shield

from .._tokens.arguments import require_callable
from ._processes.jobs import Job, Jobs, wait_out
from ._processes.parent import ProcessJobs, Worker, default_context, name_of, pack
from ._processes.stopping import grace_seconds
from ._processes.to_thread import to_thread
from ._processes.worker import Setup, checked

__all__ = ["ProcessPoolExecutor", "ThreadPoolExecutor", "run_in_process", "to_thread"]

P = ParamSpec("P")
T = TypeVar("T")


class _Pool(futures.Executor):
    _jobs: Jobs

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As in the standard pool. Ctrl-C during the wait stops the jobs, and waits for them."""
        super().shutdown(wait=False)
        self._jobs.close()
        if cancel_futures:
            for job in self._jobs.unfinished()[self._jobs.size :]:
                job.cancel()
        try:
            # Not in `Thread.join`: before 3.13, Ctrl-C there makes it take the thread for dead.
            if wait and threading.current_thread() is threading.main_thread():
                wait_out([self._jobs])
            if wait:
                super().shutdown()
                self._jobs.join()
        except Interrupted as stop:  # under `patch_blocking`
            raise Cancelled(stop.token) from stop

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None and _interrupts(error):
            self._jobs.stop(type(error).__name__)
        try:
            with shield(None):  # so that no job outlives the statement
                self.shutdown()
        except KeyboardInterrupt:  # it may have come before the wait for the jobs began
            self._jobs.stop("KeyboardInterrupt")
            raise
        if error is None:
            self._jobs.check()


def _interrupts(error: BaseException) -> bool:
    """Whether `error` is Ctrl-C or a framework's cancellation, which no job's token tells of."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(_interrupts, error.exceptions))
    if isinstance(error, Exception | Cancelled | SystemExit | GeneratorExit):
        return False
    return isinstance(error, KeyboardInterrupt) or not current_token().requested


class ThreadPoolExecutor(_Pool, futures.ThreadPoolExecutor):
    """The standard pool, whose jobs run under the token that was current at `submit`.

    After a stop, queued jobs do not start, and `result()` raises `Cancelled`. `with pool:` then
    ends with a check. A job also sees the submitter's context variables, except those that
    `initializer` sets. Ctrl-C stops every job, when it leaves `with pool:`, `shutdown` or the
    program.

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
        self._jobs = Jobs(draining)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> futures.Future[T]:
        """Queue `fn(*args, **kwargs)`. Raises `Cancelled` if the current token is requested."""
        return self._jobs.submit(partial(self._enqueue, partial(fn, *args, **kwargs)))

    def _enqueue(self, call: Callable[[], T], job: Job[T]) -> None:
        # A new thread may inherit the context that starts it, and would keep these scopes for ever.
        inner = Context().run(super().submit, _in_pool_thread, job, copy_context(), call)
        job.queue()
        inner.add_done_callback(partial(_fail_if_broken, job))


def _in_pool_thread(job: Job[T], context: Context, call: Callable[[], T]) -> None:
    for variable, value in copy_context().items():  # what the initializer has set
        context.run(variable.set, value)
    job.run(context, call)


def _fail_if_broken(job: Job[T], inner: futures.Future[None]) -> None:
    if (error := inner.exception()) is not None:
        job.fail(error)


class ProcessPoolExecutor(_Pool, futures.ProcessPoolExecutor):
    """A pool like the standard one, whose jobs find the submitter's token with `current_token()`.

    After a stop, queued jobs do not start, and `result()` raises `Cancelled`. A job that still runs
    `grace` real seconds after its stop (None: never) has its worker killed, with the processes that
    it has started. A worker that is killed or crashes is replaced, and fails only its own job.

    Workers survive a terminal's Ctrl-C, and end with their parent. Ctrl-C in the parent stops every
    job, when it leaves `with pool:`, `shutdown` or the program, and another one kills the workers.
    `draining` is as for the thread pool. Raises `TypeError` or `ValueError` for a bad argument.
    """

    _jobs: ProcessJobs

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: BaseContext | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] = (),
        *,
        max_tasks_per_child: int | None = None,
        draining: CancellationToken | None = None,
        grace: float | timedelta | None = None,
    ) -> None:
        seconds = grace_seconds(grace)
        if mp_context is None and max_tasks_per_child is None:
            mp_context = default_context()
        super().__init__(
            max_workers, mp_context, initializer, initargs, max_tasks_per_child=max_tasks_per_child
        )
        # That has checked the arguments. Its workers would share one queue, which a kill corrupts.
        super(_Pool, self).shutdown()
        initialize = initializer and partial(initializer, *initargs)
        setup = Setup(has_own_group=seconds < math.inf, initializer=initialize)
        self._jobs = ProcessJobs(
            vars(self)["_mp_context"],
            setup,
            grace=seconds,
            size=vars(self)["_max_workers"],
            jobs_per_process=max_tasks_per_child,
            draining=draining,
        )
        weakref.finalize(self, self._jobs.close)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> futures.Future[T]:
        """Queue `fn(*args, **kwargs)`. Raises `Cancelled` if the current token is requested."""
        return self._jobs.submit(partial(self._jobs.enqueue, partial(fn, *args, **kwargs)))

    def map(self, fn: Callable[..., T], *iterables: Iterable[Any], **options: Any) -> Iterator[T]:
        """As in the standard pool. A stop also takes effect between the items of a chunk."""
        return super().map(partial(checked, fn), *iterables, **options)

    def kill_workers(self) -> None:
        """Shut down without waiting: cancel the queued jobs, and kill the workers."""
        self.shutdown(wait=False, cancel_futures=True)
        self._jobs.give_up()

    terminate_workers = kill_workers  # since they ignore SIGTERM


def run_in_process(fn: Callable[..., T], /, *args: Any, grace: float | timedelta | None = 1) -> T:
    """Call `fn(*args)` in a new process, for work that never checks, and return its result.

        with time_limit(1):
            words = run_in_process(re.findall, pattern, text, grace=0)

    The child sees the current token. `grace` real seconds after a stop or Ctrl-C, it is killed,
    with the processes that it has started. Raises `Cancelled` then, whatever `fn` raises,
    `BrokenProcessPool` if the child dies, and `pickle.PickleError` for what cannot cross over.
    """
    require_callable(fn, "fn")
    context, call = default_context(), partial(fn, *args)
    forks = context.get_start_method() == "fork"
    packed = b"" if forks else pack(call)
    jobs = Jobs(holds_up_exit=not threading.current_thread().daemon)
    setup = Setup(has_own_group=True, inherited_call=call if forks else None)
    worker = Worker(jobs, context, setup, grace_seconds(grace))
    job: Job[T] = jobs.submit(Job.queue)
    Context().run(worker.do_only, job, packed, name_of(fn))  # a stop comes back from the child
    return job.result()
