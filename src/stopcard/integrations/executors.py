"""Work in other threads and processes, under the token of whoever has handed it over."""

from __future__ import annotations

import math
import multiprocessing
import os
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
from ._processes.stopping import ctrl_c_deferred, grace_seconds
from ._processes.to_thread import to_thread
from ._processes.worker import Setup, checked

__all__ = ["ProcessPoolExecutor", "ThreadPoolExecutor", "run_in_process", "to_thread"]

P = ParamSpec("P")
T = TypeVar("T")


class _Pool(futures.Executor):
    _jobs: Jobs

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As in the standard pool. Ctrl-C during the wait stops the jobs, and waits for them."""
        jobs = self._jobs
        jobs.close()
        if cancel_futures:
            for job in jobs.unfinished():
                job.cancel()
        try:
            # Not in `Thread.join`: before 3.13, Ctrl-C there makes it take the thread for dead.
            if wait:
                wait_out([jobs])
        except Interrupted as stop:  # under `patch_blocking`
            raise Cancelled(stop.token) from stop
        finally:
            try:
                with shield(None):
                    self._end(wait=wait and all(job.done() for job in jobs.unfinished()))
            except KeyboardInterrupt:
                jobs.give_up()
                raise

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None and _interrupts(error):
            self._jobs.stop(type(error).__name__)
        with shield(None):  # so that no job outlives the statement
            self.shutdown()
        if error is None:
            self._jobs.check()

    def _end(self, *, wait: bool) -> None:
        """Have the pool's threads end after the last job."""
        raise NotImplementedError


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

    def _end(self, *, wait: bool) -> None:
        futures.ThreadPoolExecutor.shutdown(self, wait)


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
        # Not the standard `__init__`: its workers share one queue, which a kill would corrupt.
        _require_count(max_workers, "max_workers")
        _require_count(max_tasks_per_child, "max_tasks_per_child")
        if max_tasks_per_child is not None:
            mp_context = mp_context or multiprocessing.get_context("spawn")
            if mp_context.get_start_method() == "fork":
                raise ValueError("max_tasks_per_child is incompatible with the 'fork' start method")
        if initializer is not None:
            require_callable(initializer, "initializer")
            initializer = partial(initializer, *initargs)
        seconds = grace_seconds(grace)
        # Schedulers such as dask's read this name.
        self._max_workers = max_workers or getattr(os, "process_cpu_count", os.cpu_count)() or 1
        self._jobs = ProcessJobs(
            mp_context or default_context(),
            Setup(has_own_group=seconds < math.inf, initializer=initializer),
            grace=seconds,
            size=self._max_workers,
            jobs_per_process=max_tasks_per_child,
            draining=draining,
        )
        weakref.finalize(self, self._jobs.dismiss_workers)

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

    def _end(self, *, wait: bool) -> None:
        self._jobs.dismiss_workers()
        if wait:
            self._jobs.join()


def _require_count(count: object, name: str) -> None:
    if count is not None and not hasattr(count, "__index__"):
        raise TypeError(f"{name} must be an integer or None, not {count!r}")
    if count is not None and count.__index__() <= 0:
        raise ValueError(f"{name} must be greater than 0")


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
    worker = Worker(context, setup, jobs, grace_seconds(grace))
    job: Job[T] = jobs.submit(Job.queue)
    with shield(None):  # a stop reaches the child, and comes back from it
        try:
            with ctrl_c_deferred():
                worker.start()
            if worker.make_ready(lambda: not job.done()) and job.start():
                worker.do(job, packed, name_of(fn))
                worker.dismiss(job.token)
        except BaseException as error:
            jobs.stop(type(error).__name__)
            job.fail(error)
            if worker.jobs_begun:
                worker.dismiss(job.token)  # until the next Ctrl-C
            raise
        finally:
            worker.kill()
    return job.result()
