"""`ManualClock`: advancing, installing, waiting for sleepers, and jumping for them."""

import math
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from itertools import count

import pytest

from stopcard import (
    CancellationSource,
    Cancelled,
    DeadlineBudget,
    SystemClock,
    guard,
    result_of,
    result_of_async,
    sleep,
    sleep_async,
)
from stopcard.testing import ManualClock, virtual_time
from tests.programs import run_program
from tests.tasks import either, everywhere, in_thread, soon, task_group, tick

SECOND = 10**9


def test_ten_advances_of_a_tenth_reach_one_second(clock):
    token = CancellationSource(timeout=1.0).token
    for _ in range(9):
        clock.advance(0.1)
    assert not token.requested
    clock.advance(timedelta(milliseconds=100))
    assert token.requested and clock.elapsed == 1.0


def test_timers_fire_in_due_order_on_the_calling_thread_each_at_its_own_time(clock):
    fired = []

    def timer(name, due, then=lambda: None):
        def fire():
            fired.append((name, clock.elapsed, threading.current_thread()))
            then()

        return clock.call_at(due * SECOND, fire)

    timer("c", 3)
    timer("a", 1, lambda: (timer("b", 2), timer("later", 6), dropped.cancel()))
    timer("d", 3)
    dropped = timer("dropped", 4)
    assert clock.pending == 4
    clock.advance(5)
    here = threading.current_thread()
    assert fired == [("a", 1, here), ("b", 2, here), ("c", 3, here), ("d", 3, here)]
    assert (clock.elapsed, clock.pending) == (5, 1)
    assert repr(clock) == "<ManualClock at 5 s, 1 pending>"


def test_timer_in_the_past_fires_at_the_next_advance_and_time_never_goes_back(clock):
    fired = []
    clock.advance(5)
    clock.call_at(SECOND, lambda: fired.append(clock.elapsed))
    clock.advance(0)
    assert fired == [5]


def test_advance_inside_a_timer_adds_to_the_one_under_way(clock):
    clock.call_at(SECOND, lambda: clock.advance(10))
    clock.advance(2)
    assert clock.elapsed == 12


def test_cancelled_timers_do_not_disturb_the_rest(clock):
    fired = []
    clock.call_at(2 * SECOND, lambda: fired.append("kept"))
    for _ in range(500):
        clock.call_at(SECOND, lambda: fired.append("cancelled")).cancel()
    assert clock.pending == 1
    clock.advance(2)
    assert fired == ["kept"]


@pytest.mark.parametrize("block", [ManualClock().install, virtual_time], ids=["manual", "virtual"])
def test_error_of_a_signal_handler_never_leaves_the_clock_locked(block):
    def interrupt(frame, event, function):
        of_lock = event == "c_return" and getattr(function, "__self__", None) is lock
        if of_lock and next(calls) == target:
            raise KeyboardInterrupt

    with block() as clock:
        lock = clock._scheduler.lock
        for target in count():  # noqa: B007
            calls = count()
            sys.setprofile(interrupt)
            try:
                clock.call_at(0, int).cancel()
                break
            except KeyboardInterrupt:
                assert not lock._is_owned()
            finally:
                sys.setprofile(None)
    assert target >= 3


def test_install_sets_the_default_for_every_thread_and_puts_the_old_one_back():
    def default():
        return CancellationSource(timeout=1).token.clock

    with ManualClock().install() as outer:
        with suppress(KeyError), ManualClock().install() as inner:
            assert in_thread(default) is inner
            raise KeyError
        assert default() is outer
    assert isinstance(default(), SystemClock)


def test_wait_for_sleepers_counts_every_kind_of_blocked_wait(clock):
    future, source = Future(), CancellationSource()
    with ThreadPoolExecutor(3) as pool:
        jobs = [
            pool.submit(sleep, 5),
            pool.submit(source.token.wait, 5),
            pool.submit(result_of, future),
        ]
        clock.wait_for_sleepers(3)
        assert clock.pending == 2
        clock.advance(5)
        future.set_result(7)
    assert [job.result() for job in jobs] == [None, False, 7]


def test_wait_for_sleepers_does_not_count_one_that_has_been_woken(clock):
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(lambda: [sleep(1) or clock.elapsed for _ in range(20)])
        for _ in range(20):
            clock.wait_for_sleepers()
            clock.advance(1)
    assert job.result() == list(range(1, 21))


async def test_wait_for_sleepers_async_steps_tasks_through_their_sleeps(clock):
    woke = []

    async def worker():
        for _ in range(3):
            await tick(3)
            await sleep_async(1)
            woke.append(clock.elapsed)

    async with task_group() as start:
        start(worker)
        start(worker)
        for _ in range(3):
            await clock.wait_for_sleepers_async(2)
            clock.advance(1)
    assert woke == [1, 1, 2, 2, 3, 3]


@everywhere
async def test_wait_for_sleepers_fails_after_five_real_seconds(clock, monkeypatch):
    seconds = count()
    with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="0 of 2"):
        patch.setattr("stopcard.testing._clock.monotonic_ns", lambda: next(seconds) * SECOND // 2)
        await either.call(clock, "wait_for_sleepers", 2)


@everywhere
async def test_auto_advance_runs_an_hour_of_backoff_and_fires_the_timers_on_the_way(auto_clock):
    fired = []
    CancellationSource(timeout=100).token.register(lambda: fired.append(auto_clock.elapsed))
    for attempt in range(12):
        await either.sleep(2**attempt)
    assert (auto_clock.elapsed, fired) == (4095, [100])


async def test_tasks_that_sleep_side_by_side_overlap(auto_clock):
    woke = []

    async def worker(name, *delays):
        for delay in delays:
            await tick(3)
            await sleep_async(delay)
            woke.append((auto_clock.elapsed, name))

    async with task_group() as start:
        start(worker, "slow", 10)
        start(worker, "quick", 3, 3, 3, 3)
    assert woke == [(3, "quick"), (6, "quick"), (9, "quick"), (10, "slow"), (12, "quick")]


async def test_auto_advance_does_not_jump_for_anything_but_a_sleep_that_time_can_end(auto_clock):
    future, source = Future(), CancellationSource()
    with DeadlineBudget(60):
        soon(lambda: future.set_result(7), ticks=200)
        await result_of_async(future)
    with suppress(Cancelled):
        soon(source.cancel, ticks=200)
        await sleep_async(math.inf, source.token)
    assert auto_clock.elapsed == 0


async def test_sleep_that_was_stopped_does_not_move_the_clock_later(auto_clock):
    source = CancellationSource()
    with suppress(Cancelled):
        soon(source.cancel)
        await sleep_async(60, source.token)
    await tick(200)
    assert (auto_clock.elapsed, auto_clock.pending) == (0, 0)


async def test_a_take_in_a_thread_does_not_count_its_task_as_a_sleeper(clock, monkeypatch):
    def items():
        seconds = count()
        with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="0 of 1"):
            patch.setattr("stopcard.testing._clock.monotonic_ns", lambda: next(seconds) * SECOND)
            clock.wait_for_sleepers()
        yield "item"

    with DeadlineBudget(5) as budget:
        assert in_thread(list, guard(items(), budget.token), inherit=True) == ["item"]


def test_freezing_the_time_neither_stops_nor_moves_the_system_clock():
    pytest.importorskip("freezegun")
    pytest.importorskip("time_machine")
    program = """
        import asyncio, datetime, freezegun, time_machine
        from stopcard import CancellationSource, DeadlineBudget

        day = datetime.datetime(2099, 1, 1)
        distant = CancellationSource(timeout=3600).token
        for frozen in freezegun.freeze_time(day, real_asyncio=True), time_machine.travel(day):
            with frozen:
                print(distant.requested, CancellationSource(timeout=0.01).token.wait(20))
                print(asyncio.run(DeadlineBudget(0.01).run_async(lambda _: asyncio.sleep(20))).kind)
    """
    assert run_program(program).split() == ["False", "True", "deadline-requested"] * 2
