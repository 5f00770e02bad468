"""`sleep` and `sleep_async`."""

import math
import sys
from contextlib import nullcontext
from datetime import timedelta

import pytest

from stopcard import CancellationSource, Cancelled, scope, sleep_async
from stopcard.testing import ManualClock
from tests.tasks import either, everywhere, in_thread, once_blocked, requested, soon, tick


@everywhere
@pytest.mark.parametrize(("delay", "slept"), [(2, 2), (timedelta(hours=1), 3600), (0, 0), (-1, 0)])
async def test_sleep_takes_its_delay_on_the_tokens_clock(delay, slept):
    clock = ManualClock(auto_advance=True)
    await either.sleep(delay, CancellationSource(clock=clock).token)
    assert clock.elapsed == slept


@everywhere
@pytest.mark.parametrize("delay", [0, 60])
async def test_sleep_checks_before_it_starts(delay):
    token = requested()
    with pytest.raises(Cancelled) as stop:
        await either.sleep(delay, token)
    assert stop.value.token is token


@everywhere
@pytest.mark.parametrize("which", [0, 1], ids=["current", "explicit"])
async def test_explicit_token_adds_to_the_current_one(clock, which):
    sources = CancellationSource(), CancellationSource()
    with pytest.raises(Cancelled) as stop, scope(sources[0].token):
        with once_blocked(clock, sources[which].cancel):
            await either.sleep(60, sources[1].token)
    assert stop.value.came_through(sources[which].token)
    assert not stop.value.token.timed_out
    assert clock.pending == 0


@everywhere
@pytest.mark.parametrize("given", [True, False], ids=["explicit", "current"])
async def test_deadline_ends_a_longer_sleep(auto_clock, given):
    token = CancellationSource(timeout=2).token
    with pytest.raises(Cancelled) as stop, nullcontext() if given else scope(token):
        await either.sleep(60, token if given else None)
    assert stop.value.token.timed_out
    assert auto_clock.elapsed == 2


@everywhere
@pytest.mark.parametrize("delay", [math.inf, sys.float_info.max, 10**400, timedelta.max], ids=type)
async def test_no_delay_overflows_a_sleep_on_the_system_clock(delay):
    with pytest.raises(Cancelled):
        await either.sleep(delay, CancellationSource(timeout=0.001).token)


@everywhere
async def test_sleep_on_the_system_clock_is_never_short():
    stopwatch = CancellationSource(timeout=0.002)
    await either.sleep(0.002)
    assert stopwatch.token.requested


async def test_request_from_a_thread_ends_a_sleep_on_the_system_clock():
    source = CancellationSource()
    soon(lambda: in_thread(source.cancel))
    with pytest.raises(Cancelled):
        await sleep_async(math.inf, source.token)


async def test_sleep_of_zero_lets_other_tasks_run():
    ran = []
    soon(lambda: ran.append(True))
    for _ in range(10):
        await sleep_async(0)
    assert ran


async def test_blocked_sleep_does_not_poll_the_clock():
    class Counting(ManualClock):
        reads = 0

        def now_ns(self):
            self.reads += 1
            return super().now_ns()

    clock, reads = Counting(), []
    source = CancellationSource(timeout=60, clock=clock)
    soon(lambda: reads.append(clock.reads), ticks=5)
    soon(lambda: reads.append(clock.reads), source.cancel, ticks=50)
    with pytest.raises(Cancelled):
        await sleep_async(30, source.token)
    await tick()
    assert reads[0] == reads[1]
