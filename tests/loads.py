"""Large workloads that check their own results. The suite runs them small, a benchmark large."""

import asyncio
from concurrent.futures import Future

from stopcard import (
    CancellationSource,
    Cancelled,
    DeadlineBudget,
    StopKind,
    current_token,
    result_of,
    result_of_async,
)
from stopcard.testing import ManualClock


def deep_chain(size):
    root, ran = CancellationSource(timeout=3600), []
    watched = unwatched = root.token
    for _ in range(size):
        watched, unwatched = CancellationSource(watched).token, CancellationSource(unwatched).token
    watched.register(lambda: ran.append(1)).unregister()
    watched.register(lambda: ran.append(2))
    assert unwatched.remaining > 0
    root.cancel("stop")
    assert (ran, unwatched.reason) == ([2], "stop")
    assert Cancelled(unwatched).came_through(root.token)


def watched_children(size):
    parent, ran = CancellationSource(), []
    for _ in range(size):
        CancellationSource(parent.token, timeout=3600).token.register(lambda: ran.append(1))
    parent.cancel()
    assert len(ran) == size


def lattice_of_diamonds(size):
    clock, ran = ManualClock(), []
    root = CancellationSource(timeout=1, clock=clock)
    pair = (root.token,)
    for _ in range(size // 2):
        pair = CancellationSource(*pair).token, CancellationSource(*pair).token
    pair[0].register(lambda: ran.append(1))
    assert pair[1].remaining == 1
    clock.advance(1)
    assert ran == [1]
    assert Cancelled(pair[1]).came_through(root.token)


def finished_children(size):
    parent = CancellationSource()
    for number in range(size):
        child = CancellationSource(parent.token, timeout=3600)
        if number % 2:  # the others are just dropped
            child.token.register(int)
            child.close()
    assert not parent.token._watch


def rearms(size):
    source, ran = CancellationSource(timeout=3600), []
    source.token.register(lambda: ran.append(1))
    for _ in range(size):
        source.cancel_after(3600)
    assert not ran
    source.cancel_after(0)
    assert ran == [1]


def stopped_waits_on_one_future(size):
    clock, future, stops = _StopsEachWait(), Future(), 0
    for _ in range(size):
        try:
            result_of(future, CancellationSource(timeout=1, clock=clock).token)
        except Cancelled:
            stops += 1
    assert (stops, clock.pending, future.done()) == (size, 0, False)


class _StopsEachWait(ManualClock):
    def __init__(self):
        super().__init__()
        self._waits.blocked = self._stop

    def _stop(self, wait):
        self.advance(1)
        self._scheduler._moves.clear()  # so that the clock's own history does not count as a leak


def stopped_waits_on_one_asyncio_future(size):
    async def main():
        loop, stops = asyncio.get_running_loop(), 0
        future = loop.create_future()
        for _ in range(size):
            source = CancellationSource()
            loop.call_soon(source.cancel)
            try:
                await result_of_async(future, source.token)
            except Cancelled:
                stops += 1
        assert (stops, future.done()) == (size, False)

    asyncio.run(main())


def budgets_at_once(size):
    caller, entered = CancellationSource(), []

    async def workflow(budget):
        with budget.stage("wait", limit=1800):
            entered.append(current_token())
            await asyncio.Event().wait()

    async def main():
        runs = [DeadlineBudget(3600, caller=caller.token).run_async(workflow) for _ in range(size)]
        everything = asyncio.gather(*runs)
        while len(entered) < size:
            await asyncio.sleep(0)
        caller.cancel()
        assert {report.kind for report in await everything} == {StopKind.CALLER_REQUESTED}

    asyncio.run(main())


def many_stages(size):
    with DeadlineBudget(3600) as budget:
        for number in range(size):
            with budget.stage(f"item {number}", limit=60):
                pass
    assert len(budget.report.stages) == size
    assert len(budget.report.timeline().splitlines()) < 40


# Each with its full size.
LOADS = {
    deep_chain: 100_000,
    watched_children: 100_000,
    lattice_of_diamonds: 100_000,
    finished_children: 1_000_000,
    rearms: 1_000_000,
    stopped_waits_on_one_future: 1_000_000,
    stopped_waits_on_one_asyncio_future: 1_000_000,
    budgets_at_once: 10_000,
    many_stages: 100_000,
}
