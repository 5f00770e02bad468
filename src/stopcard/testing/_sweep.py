"""Stop an operation at each of its checkpoints in turn."""

from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import contextmanager
from itertools import count
from types import coroutine
from typing import Any, Generic, Self, TypeVar

from .. import CancellationSource, CancellationToken, StopReport, observe, observe_async
from .._blocks.block import current_block, own_interrupter
from .._tokens import changes, hooks
from .._tokens.arguments import require_bool, require_callable
from .._tokens.lowlevel import descends_from, lineage, own_deadline
from .._tokens.node import TIMED_OUT, invalidate_views

T = TypeVar("T")


class _Run:
    """One run, which is stopped at checkpoint number `target`."""

    def __init__(self, target: int, *, expire: bool) -> None:
        self.caller = CancellationSource()
        self.stopped = False
        self._target = target
        self._expire = expire
        self._passed = count(1)

    def pass_checkpoint(self, checked: CancellationToken) -> None:
        if next(self._passed) != self._target:
            return
        self.stopped = True
        if not self._expire:
            self.caller.cancel(f"sweep: checkpoint {self._target}")
            return
        limited = self._nearest_limit(checked)
        changes.cancel(limited, TIMED_OUT, timed_out=True)
        # A task does not watch the token of its own limit: it has set an alarm for the deadline.
        for block in current_block().chain():
            if block.token is limited and (interrupter := block.interrupter) is not None:
                interrupter.wake()

    def _nearest_limit(self, checked: CancellationToken) -> CancellationToken:
        """Of those inside the run, the token that is due first. The outer one wins a tie."""
        left = {
            token: due - token.clock.now_ns()
            for token in lineage(checked)
            if (due := own_deadline(token)) is not None and descends_from(token, self.caller.token)
        }
        return min(reversed(left), key=left.__getitem__, default=self.caller.token)

    @contextmanager
    def counting(self, token: CancellationToken) -> Iterator[None]:
        def probe(checked: CancellationToken) -> None:
            if not self.stopped and descends_from(checked, token):
                self.pass_checkpoint(checked)

        hooks.checkpoint.append(probe)
        invalidate_views()
        try:
            yield
        finally:
            hooks.checkpoint.remove(probe)

    def call(self, operation: Callable[[CancellationToken], T]) -> StopReport[T]:
        def counted(token: CancellationToken) -> T:
            with self.counting(token):
                return operation(token)

        return observe(counted, caller=self.caller.token)

    async def call_async(
        self, operation: Callable[[CancellationToken], Awaitable[T]]
    ) -> StopReport[T]:
        async def counted(token: CancellationToken) -> T:
            with self.counting(token):
                awaitable = operation(token)
                if not hasattr(awaitable, "__await__"):
                    raise TypeError("operation must be async here: use sweep() for a sync one")
                return await self._counting_suspensions(awaitable.__await__())

        return await observe_async(counted, caller=self.caller.token)

    @coroutine
    def _counting_suspensions(self, steps: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
        resume: Callable[[Any], Any] = steps.send
        received = None
        while True:
            try:
                suspension = resume(received)
            except StopIteration as finished:
                return finished.value  # type: ignore[no-any-return]
            self.pass_checkpoint(current_block().token)
            if self.stopped and (interrupter := own_interrupter()) is not None:
                interrupter.recheck()  # so that the stop lands on this suspension, not a later one
            try:
                resume, received = steps.send, (yield suspension)
            except BaseException as error:
                resume, received = steps.throw, error


def _runs(*, expire: bool) -> Iterator[_Run]:
    for target in count(1):
        yield (run := _Run(target, expire=expire))
        if not run.stopped:
            return


def sweep(
    operation: Callable[[CancellationToken], T], *, expire: bool = False
) -> Iterator[StopReport[T]]:
    """Run `operation(token)` again and again, stopping it one checkpoint later each time.

        for report in sweep(transfer):
            assert checking + savings == 100

    The last run finishes. Checkpoints are checks, `requested` reads and waits, on the token and on
    its descendants. An error in the operation is raised.

    With `expire`, the limit that is due first at that checkpoint runs out, in place of a cancel. So
    an optional stage reaches its fallback. Where there is no limit, `token` itself times out.
    """
    require_callable(operation, "operation")
    return (run.call(operation) for run in _runs(expire=require_bool(expire, "expire")))


class _AsyncSweep(Generic[T]):
    """Not a generator, so a failed assertion leaves nothing for the event loop to finalize."""

    def __init__(
        self, operation: Callable[[CancellationToken], Awaitable[T]], runs: Iterator[_Run]
    ) -> None:
        self._operation = operation
        self._runs = runs

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> StopReport[T]:
        run = next(self._runs, None)
        if run is None:
            raise StopAsyncIteration
        return await run.call_async(self._operation)


def sweep_async(
    operation: Callable[[CancellationToken], Awaitable[T]], *, expire: bool = False
) -> _AsyncSweep[T]:
    """Like `sweep`, for `async for`. Each suspension of its task is a checkpoint too."""
    require_callable(operation, "operation")
    return _AsyncSweep(operation, _runs(expire=require_bool(expire, "expire")))
