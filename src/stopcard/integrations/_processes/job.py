"""A future that knows its token, in front of the one that a standard pool makes."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from ..._blocks.block import JOINED, Block, current_block
from ..._tokens.clock import SYSTEM
from ..._tokens.lowlevel import ns_left
from ..._tokens.token import NEVER, CancellationToken, Cancelled
from ..._tokens.watch import unwatch, watch
from .ctrl_c import wait_for_future

T = TypeVar("T")


class Stopped(BaseException):
    """Stands for the `Cancelled` of a job's own token, where that token is out of reach."""


class Job(Future[T]):
    """Fails as soon as its token is requested, unless it has started.

    A standard pool allows no outcome for a future that is still in its queue. With this one in
    front, a stopped job does not have to wait for its turn behind other people's.
    """

    refused = False  # a request came before it had started

    def __init__(self, stop: CancellationToken, draining: CancellationToken = NEVER) -> None:
        """It follows the current block, and `stop`. `draining` only keeps it from starting."""
        super().__init__()
        self._outer, self._stop, self._draining = current_block(), stop, draining
        around = self._outer.token
        self.token = CancellationToken((stop,) if around is NEVER else (stop, around))
        self._turn = threading.Lock()
        self._queued = True
        self._watched: list[CancellationToken] = []
        self._withdraw: Callable[[], object] | None = None

    def queue(self, withdraw: Callable[[], object]) -> None:
        """It waits for a worker. If it ends before one takes it, `withdraw` is called."""
        with self._turn:
            if queued := self._queued:
                self._withdraw = withdraw
                for token in (self._outer.token, self._stop, self._draining):
                    if token is not NEVER:
                        self._watched.append(token)
                        watch(token, self)
        if queued and self._is_unwanted():
            self.refuse()

    def follow(self, inner: Future[Any]) -> None:
        """Wait in a standard pool as `inner`, and take its outcome, unless this has one by then."""
        self.queue(partial(_cancel, inner))
        inner.add_done_callback(self._copy)

    def on_stop(self, callback: Callable[[], object]) -> None:
        """Call `callback` if the token is requested before the job ends."""
        registration = self.token.register(callback)
        self.add_done_callback(lambda _: registration.unregister())

    def start(self) -> bool:
        """For the worker: whether to run the job."""
        if self._is_unwanted():
            self.refuse()
        return self._dequeue(taken=True)

    def run(
        self, context: Context, fn: Callable[..., T], args: Any, kwargs: dict[str, Any]
    ) -> None:
        """Do the job on this thread, in `context`: a copy of the submitter's that is used once."""
        if self.start():
            try:
                result = context.run(self._call_in_block, fn, args, kwargs)
            except BaseException as error:
                self.fail(error)
                del self  # the error's traceback holds this frame
            else:
                self.set_result(result)

    def refuse(self) -> None:
        """Fail a stopped or drained job, unless it has started."""
        with self._turn:
            if not self._queued:
                return
            self.refused = True
        self.fail(Stopped() if self.token.requested else Cancelled(self._draining))

    def fail(self, error: BaseException) -> None:
        """End with `error`, unless the job has ended already."""
        self._dequeue(taken=False)
        if isinstance(error, Stopped):
            cause, error = error.__cause__, Cancelled(self.token)
            error.__cause__ = cause
        with suppress(InvalidStateError):
            self.set_exception(error)

    def cancel(self) -> bool:
        if cancelled := super().cancel():
            self._dequeue(taken=False)  # which tells `wait` and `as_completed`
        return cancelled

    def result(self, timeout: float | None = None) -> T:
        try:
            return wait_for_future(self, Future.result, timeout)  # type: ignore[no-any-return]
        finally:
            del self  # the error's traceback holds this frame

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return wait_for_future(self, Future.exception, timeout)

    def wake(self) -> None:
        # Not here: this may be a signal handler, on a thread that holds one of the future's locks.
        if self._queued:
            SYSTEM.call_at(0, self.refuse)

    def _is_unwanted(self) -> bool:
        return ns_left(self.token) == 0 or ns_left(self._draining) == 0

    def _dequeue(self, *, taken: bool) -> bool:
        """End the job's wait. Return whether this call has done so, and the job may run."""
        with self._turn:
            if not self._queued:
                return False
            self._queued = False
            withdraw, self._withdraw = self._withdraw, None
            running = self.set_running_or_notify_cancel()
        while self._watched:
            unwatch(self._watched.pop(), self)
        if withdraw is not None and not taken:
            withdraw()
        return running and not self.refused

    def _call_in_block(self, fn: Callable[..., T], args: Any, kwargs: dict[str, Any]) -> T:
        block = Block(JOINED, self.token, self._outer, self._outer.boundary, (self._stop,))
        try:
            result = fn(*args, **kwargs)
        except BaseException as error:
            if (leaving := block.leave(error)) is not error and leaving is not None:
                raise leaving from leaving.__cause__
            raise
        block.leave(None)
        return result

    def _copy(self, inner: Future[T]) -> None:
        if self.refused or self.done():
            return
        if inner.cancelled():
            self.cancel()
        elif (error := inner.exception()) is not None:
            self.fail(error)
        else:
            with suppress(InvalidStateError):
                self.set_result(inner.result())


def _cancel(inner: Future[Any]) -> None:
    if inner.cancel() and sys.version_info < (3, 12):
        # A process pool that breaks fails cancelled futures too, and dies of the error halfway.
        vars(inner)["set_exception"] = lambda _: None
