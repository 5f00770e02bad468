"""A pool's unfinished jobs, and what Ctrl-C does to them."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import process, thread  # noqa: F401  (their exit hooks must run after ours)
from contextlib import suppress
from itertools import count
from typing import Any, TypeVar
from weakref import WeakSet

from stopcard import NEVER, CancellationSource, CancellationToken, check

from ..._tokens.token import require_token
from .job import Job

T = TypeVar("T")


class Roster:
    """It holds no reference to its pool, which shuts down when it is collected."""

    def __init__(
        self, draining: CancellationToken | None = None, *, holds_up_exit: bool = True
    ) -> None:
        self._draining = NEVER if draining is None else require_token(draining, "draining")
        self.jobs: dict[int, Job[Any]] = {}
        self.closed = False
        self.given_up = False
        self._numbers = count()
        self._stop = CancellationSource()
        if holds_up_exit:
            with _rosters_lock:
                _rosters.add(self)

    def submit(self, enqueue: Callable[[int, Job[T]], futures.Future[Any]]) -> Job[T]:
        """Make a job under the current token, which `enqueue` hands to the standard pool."""
        if self.closed:
            raise RuntimeError("cannot schedule new futures after shutdown")
        check()
        self._draining.check()
        job: Job[T] = Job(self._stop.token, self._draining)
        number = next(self._numbers)
        try:
            job.add_done_callback(lambda _: self.jobs.pop(number, None))
            self.jobs[number] = job
            job.follow(enqueue(number, job))
        except BaseException as error:
            job.fail(error)
            raise
        return job

    def unfinished(self) -> list[Job[Any]]:
        return list(self.jobs.copy().values())

    def stop(self, reason: str) -> None:
        self._stop.cancel(reason)

    def join(self) -> None:
        """Wait for whatever of a pool that is shutting down the standard one does not know of."""

    def give_up(self) -> None:
        """Stop waiting for jobs that do not heed their token."""
        self.given_up = True


def wait_out(rosters: Sequence[Roster]) -> None:
    """Wait for the jobs. Ctrl-C stops them and waits again or, if they were stopped, gives up."""
    try:
        jobs = [job for roster in rosters for job in roster.unfinished()]
        for job in jobs:
            with suppress(futures.CancelledError):
                job.exception()
        futures.wait(jobs)
    except KeyboardInterrupt:
        if all(job.token.requested for roster in rosters for job in roster.unfinished()):
            for roster in rosters:
                roster.give_up()
        else:
            for roster in rosters:
                roster.stop("KeyboardInterrupt")
            wait_out(rosters)
        raise


def _at_exit() -> None:
    """Do for a pool that was never shut down what `with pool:` does."""
    with _rosters_lock:
        rosters = [roster for roster in _rosters if not roster.given_up]
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1"):
        for roster in rosters:
            roster.stop("KeyboardInterrupt")
    with suppress(KeyboardInterrupt):  # which would skip the hooks that dismiss the workers
        wait_out(rosters)


def _forget_all() -> None:
    global _rosters, _rosters_lock
    _rosters, _rosters_lock = WeakSet(), threading.Lock()


_rosters: WeakSet[Roster] = WeakSet()
_rosters_lock = threading.Lock()

# Private, in CPython 3.9 to 3.15. It is the only hook that runs before threads are joined, and
# the one that the standard pools use.
threading._register_atexit(_at_exit)  # type: ignore[attr-defined]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
