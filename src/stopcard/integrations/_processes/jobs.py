"""A future that knows its token, the unfinished ones of a pool, and what Ctrl-C does to those."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import process, thread  # noqa: F401  (their exit hooks must run after ours)
from contextlib import suppress
from contextvars import Context
from typing import Any, TypeVar
from weakref import WeakSet

from ..._blocks.block import JOINED, Block, current_block, make_current, note_interruption
from ..._blocks.current import check
from ..._tokens.clock import SYSTEM
from ..._tokens.durations import SECOND
from ..._tokens.lowlevel import ns_left
from ..._tokens.source import CancellationSource
from ..._tokens.system import SIGNAL_SLICE, Countdown, holds_up_signals
from ..._tokens.token import NEVER, CancellationToken, Cancelled, Interrupted, require_token
from ..._tokens.watch import unwatch, watch
from ...patching._stdlib.executors import logging_stops

T = TypeVar("T")


class Job(futures.Future[T]):
    """Fails as soon as its token is requested, unless it has started.

    So a stopped job does not have to wait for its turn behind other people's.
    """

    refused = False  # a request came before it had started
    was_stopped = False  # it was refused or interrupted, or has failed after a request

    def __init__(self, stop: CancellationToken, draining: CancellationToken = NEVER) -> None:
        """It follows the current block, and `stop`. `draining` only keeps it from starting."""
        super().__init__()
        self.outer, self._stop, self._draining = current_block(), stop, draining
        around = self.outer.token
        self.token = CancellationToken((stop,) if around is NEVER else (stop, around))
        self._turn = threading.Lock()
        self._queued = True
        self._watched: list[CancellationToken] = []

    def queue(self) -> None:
        """The job waits for a worker, and meanwhile watches its tokens."""
        with self._turn:
            for token in (self.outer.token, self._stop, self._draining):
                if token is not NEVER and self._queued:
                    self._watched.append(token)
                    watch(token, self)
        self._refuse_if_unwanted()

    def start(self) -> bool:
        """For the worker: whether to run the job."""
        self._refuse_if_unwanted()
        return self._dequeue()

    def run(self, context: Context, call: Callable[[], T]) -> None:
        """Do the job on this thread, in `context`: a copy of the submitter's that is used once."""
        if self.start():
            try:
                result = context.run(self._call_in_block, call)
            except BaseException as error:
                self.fail(error)
                del self  # the error's traceback holds this frame
            else:
                self.set_result(result)

    def fail(self, error: BaseException) -> None:
        """End with `error`, unless the job has ended already."""
        self._dequeue()
        self.was_stopped |= self.refused or ns_left(self.token) == 0
        with suppress(futures.InvalidStateError):
            self.set_exception(error)

    def note_interruption(self) -> None:
        """A call of the job was interrupted in another process, which may have swallowed that."""
        self.was_stopped, undo = True, make_current(self.outer)
        note_interruption(Interrupted(self.token))
        undo()

    def cancel(self) -> bool:
        if cancelled := super().cancel():
            self._dequeue()  # which tells `wait` and `as_completed`
        return cancelled

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        super().add_done_callback(logging_stops(fn))

    def result(self, timeout: float | None = None) -> T:
        try:
            if not self.done():
                self.exception(timeout)
            return super().result()
        finally:
            del self  # the error's traceback holds this frame

    def exception(self, timeout: float | None = None) -> BaseException | None:
        # The kind of lock that the wait takes. In virtual time, a signal ends that wait.
        if not holds_up_signals(vars(threading)["_allocate_lock"]()):
            return super().exception(timeout)
        for seconds in Countdown(timeout).slices(SIGNAL_SLICE / SECOND):
            try:
                return super().exception(seconds)
            except TimeoutError:
                pass
        raise TimeoutError

    def wake(self) -> None:
        # Not here: this may be a signal handler, on a thread that holds one of the future's locks.
        if self._queued:
            SYSTEM.call_at(0, self._refuse_if_unwanted)

    def _refuse_if_unwanted(self) -> None:
        if ns_left(self.token) != 0 and ns_left(self._draining) != 0:
            return
        with self._turn:
            if not self._queued:
                return
            self.refused = True
        self.fail(Cancelled(self.token if self.token.requested else self._draining))

    def _dequeue(self) -> bool:
        """End the job's wait. Return whether this call has done so, and the job may run."""
        with self._turn:
            if not self._queued:
                return False
            self._queued = False
            running = self.set_running_or_notify_cancel()
        while self._watched:
            unwatch(self._watched.pop(), self)
        return running and not self.refused

    def _call_in_block(self, call: Callable[[], T]) -> T:
        block = Block(JOINED, self.token, self.outer, self.outer.boundary, (self._stop,))
        try:
            return call()
        finally:
            self.was_stopped = block.interruption is not None
            block.leave(None)  # the future holds what the job gave, for the blocks around to judge


class Jobs:
    """A pool's unfinished jobs. It does not refer to the pool, which ends when it is collected."""

    exiting = False  # the program has waited for its last jobs
    size = 0  # the oldest so many have a worker process, or one that starts for them

    def __init__(
        self, draining: CancellationToken | None = None, *, holds_up_exit: bool = True
    ) -> None:
        self._draining = NEVER if draining is None else require_token(draining, "draining")
        self._jobs: dict[Job[Any], None] = {}  # in order
        self._stop = CancellationSource()
        self._has_stopped_a_job = False
        self.given_up = False
        if holds_up_exit:
            with _pools_lock:
                _pools.add(self)

    def submit(self, enqueue: Callable[[Job[T]], object]) -> Job[T]:
        """Make a job under the current token, which `enqueue` hands to the workers."""
        check()
        self._draining.check()
        job: Job[T] = Job(self._stop.token, self._draining)
        try:
            job.add_done_callback(self._forget)
            self._jobs[job] = None
            enqueue(job)
        except BaseException as error:
            job.fail(error)
            raise
        return job

    def unfinished(self) -> list[Job[Any]]:
        return list(self._jobs.copy())

    def check(self) -> None:
        """If a job was stopped or dropped, raise a stop that the caller or the drain has had."""
        if any(job.was_stopped for job in self.unfinished()) or self._has_stopped_a_job:
            check()
            self._draining.check()

    def stop(self, reason: str) -> None:
        self._stop.cancel(reason)

    def close(self) -> None:
        """Have the workers end after the last job. The standard thread pool sees to its own."""

    def join(self) -> None:
        """Wait until those workers have ended."""

    def give_up(self) -> None:
        """Stop waiting for jobs that do not heed their token."""
        self.given_up = True

    def _forget(self, job: Job[Any]) -> None:
        if job.was_stopped:
            self._has_stopped_a_job = True
        self._jobs.pop(job, None)


def wait_out(pools: Sequence[Jobs]) -> None:
    """Wait for the jobs. Ctrl-C stops them and waits again or, if they were stopped, gives up."""
    try:
        for job in [job for pool in pools for job in pool.unfinished()]:
            with suppress(futures.CancelledError):
                job.exception()
    except KeyboardInterrupt:
        if all(job.token.requested for pool in pools for job in pool.unfinished()):
            for pool in pools:
                pool.give_up()
        else:
            for pool in pools:
                pool.stop("KeyboardInterrupt")
            wait_out(pools)
        raise


def _at_exit() -> None:
    """Do for a pool that was never shut down what `with pool:` does."""
    with _pools_lock:
        pools = [pool for pool in _pools if not pool.given_up]
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1"):
        for pool in pools:
            pool.stop("KeyboardInterrupt")
    with suppress(KeyboardInterrupt):  # which would leave the workers waiting for more
        wait_out(pools)
    with _pools_lock:
        Jobs.exiting = True
        for pool in _pools:
            pool.close()


def _forget_all() -> None:
    global _pools, _pools_lock
    _pools, _pools_lock, Jobs.exiting = WeakSet(), threading.Lock(), False


_pools: WeakSet[Jobs] = WeakSet()
_pools_lock = threading.Lock()

# Private, in CPython 3.9 to 3.15. It is the only hook that runs before threads are joined, and
# the one that the standard pools use.
threading._register_atexit(_at_exit)  # type: ignore[attr-defined]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
