"""`budget.commit`: the point of no return."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio
import pytest
import trio

from stopcard import (
    CancellationSource,
    Cancelled,
    DeadlineBudget,
    DeadlineExceeded,
    Invoker,
    check,
    current_token,
    observe_async,
    result_of,
    result_of_async,
    scope,
    shield,
    sleep_async,
    stage,
)
from tests.tasks import (
    PATIENCE,
    drive,
    either,
    everywhere,
    forever,
    in_task,
    in_thread,
    on_trio,
    outcomes,
    task_group,
    tick,
    undisturbed,
)


async def carry_on():
    """Pass only if neither a check nor an interrupt stops the work."""
    check()
    if in_task():
        await tick(10)


@everywhere
@pytest.mark.parametrize("kind", ["deadline", "caller"])
async def test_commit_checks_on_entry(clock, kind):
    caller = CancellationSource()

    def workflow(budget):
        clock.advance(1) if kind == "deadline" else caller.cancel()
        with budget.commit(grace=5):
            pytest.fail("entered")

    report = await either.run(DeadlineBudget(1, caller=caller.token), workflow)
    assert (report.kind, report.stages) == (f"{kind}-requested", ())


@everywhere
async def test_within_its_grace_no_deadline_of_the_budget_or_the_stages_around_stops_work(clock):
    async def workflow(budget):
        with budget.stage("around", limit=0.5) as around:
            with budget.commit("pay", grace=60) as token:
                assert current_token() is token and token.remaining == 60
                clock.advance(10)
                with budget.stage("inside"):
                    clock.advance(10)
                    await carry_on()
            await carry_on()
        with budget.stage("after"):
            clock.advance(10)
            await carry_on()
        assert not around.requested and not budget.token.requested
        return "paid"

    report = await either.run(DeadlineBudget(1), workflow)
    assert (report.value, report.elapsed) == ("paid", 30)
    assert outcomes(report) == [
        (name, "completed") for name in ("around", "pay", "inside", "after")
    ]
    assert report.stages[1].given == 60


async def test_deadlines_on_the_system_clock_do_not_interrupt_a_commit_or_what_follows():
    began = []

    async def workflow(budget):
        with budget.stage("around", limit=budget.remaining / 2, optional=True):
            with budget.commit(grace=None):
                began.append(True)
                await anyio.sleep(total * 1.5)
            await undisturbed()
            return "paid"

    total = 0.002
    while not began:  # a busy machine may be too late to begin
        total *= 2
        report = await DeadlineBudget(total).run_async(workflow)
    assert report.value == "paid"


@everywhere
def test_commit_that_completes_after_its_grace_is_a_success(clock):
    with DeadlineBudget(1) as budget, budget.commit(grace=2):
        clock.advance(9)
    assert budget.report.ok
    assert budget.report.stages == (("commit", 0, 2, 9, "completed"),)


@everywhere
@pytest.mark.parametrize("optional", [False, True])
async def test_grace_stops_the_block_with_an_error_and_never_a_stop_report(auto_clock, optional):
    async def workflow(budget):
        with budget.stage("around", limit=0.5, optional=optional), budget.commit("pay", grace=5):
            await either.sleep(60)

    with pytest.raises(DeadlineExceeded, match=r"'pay'.*5 s"):
        await either.run(DeadlineBudget(1), workflow)
    assert auto_clock.elapsed == 5


async def test_grace_interrupts_an_await():
    with DeadlineBudget(60) as budget:
        with pytest.raises(DeadlineExceeded), budget.commit(grace=0.001):
            await forever()
        await undisturbed()
    assert outcomes(budget.report) == [("commit", "timed-out")]


@everywhere
def test_error_in_a_commit_is_unchanged(clock):
    with pytest.raises(KeyError), DeadlineBudget(1) as budget, budget.commit(grace=2):
        clock.advance(9)
        raise KeyError
    assert (budget.report.kind, budget.report.commits[0].outcome) == ("failed", "failed")


def test_commit_that_never_began_does_not_count_and_disarms_nothing(clock):
    with DeadlineBudget(10) as budget:
        with budget.stage("first try", limit=1, optional=True):
            clock.advance(1)
            with budget.commit(grace=5):
                pytest.fail("entered")
        assert budget.token.remaining == 9
        with budget.commit(grace=5):
            pass
    assert outcomes(budget.report) == [("first try", "timed-out"), ("commit", "completed")]


def test_threads_may_commit_at_once():
    gate = threading.Barrier(4, timeout=PATIENCE)

    def attempt(_):
        gate.wait()
        with budget.commit(grace=60):
            gate.wait()

    with DeadlineBudget(60) as budget, ThreadPoolExecutor(4) as pool:
        list(pool.map(attempt, range(4)))
        assert 59 < budget.token.remaining <= 60
    assert [each.outcome for each in budget.report.commits] == ["completed"] * 4


async def pay(clock):
    """A budget whose commit takes 10 s, which is more than anything around it has."""
    with DeadlineBudget(5) as budget, budget.commit(grace=60):
        clock.advance(10)
        await carry_on()
    return "paid"


@everywhere
async def test_boundaries_and_stages_further_out_skip_their_exit_check(clock):
    async def operation(_):
        with stage("payment", limit=1):
            return await pay(clock)

    async def workflow(budget):
        with budget.stage("call", limit=3, optional=True):
            return (await either.invoke(Invoker(), either.command("pay", operation))).unwrap()

    report = await either.run(DeadlineBudget(4), workflow)
    assert (report.value, outcomes(report)) == ("paid", [("call", "completed")])


@everywhere
async def test_boundaries_further_out_still_stop_later_work(clock):
    paid = []

    async def workflow(budget):
        paid.append(await pay(clock))
        await forever() if in_task() else check()

    assert (await either.run(DeadlineBudget(4), workflow)).kind == "deadline-requested"
    assert paid == ["paid"]


@everywhere
async def test_scope_around_still_stops_later_work_inside_the_budget(reports):
    around = CancellationSource()
    with pytest.raises(Cancelled) as stop, scope(around.token), DeadlineBudget(60) as budget:
        with budget.commit(grace=60):
            around.cancel()
            await carry_on()
        await forever() if in_task() else check()
    assert stop.value.came_through(around.token)
    assert (budget.report.kind, outcomes(budget.report)) == (
        "linked-requested",
        [("commit", "completed")],
    )


@everywhere
def test_failed_commit_also_skips_the_exit_check_further_out(clock):
    def workflow(_):
        with suppress(KeyError), DeadlineBudget(5) as inner, inner.commit(grace=60):
            clock.advance(10)
            raise KeyError

    report = DeadlineBudget(4).run(workflow)
    assert (report.kind, report.commits[0].outcome) == ("success", "failed")


@everywhere
def test_commit_in_a_shield_still_checks_its_budget(clock):
    with pytest.raises(DeadlineExceeded), DeadlineBudget(1) as budget:
        clock.advance(1)
        with shield(None), budget.commit(grace=5):
            pytest.fail("entered")


@pytest.mark.parametrize("inherit", [True, False])
def test_commit_in_a_thread_is_a_success_for_every_boundary(clock, inherit):
    def worker():
        with inner.commit(grace=60):
            clock.advance(10)
            check()

    with DeadlineBudget(4) as outer, outer.stage("call", limit=3), DeadlineBudget(2) as inner:
        with inner.stage("hand over", limit=1):
            in_thread(worker, inherit=inherit)
    assert outer.report.ok and inner.report.ok


def test_wait_for_a_commit_in_a_thread_is_not_stopped_by_the_budget(clock):
    def worker():
        clock.wait_for_sleepers()
        with budget.commit(grace=60):
            clock.advance(10)
        return "paid"

    with ThreadPoolExecutor(1) as pool, DeadlineBudget(2) as budget, budget.stage("wait", limit=1):
        assert result_of(pool.submit(worker)) == "paid"


@pytest.mark.parametrize("stopper", ["budget", "stage", "caller", "outer boundary"])
async def test_commit_in_a_child_task_is_not_cancelled_through_its_parent(clock, stopper):
    caller, outer, paid = CancellationSource(), CancellationSource(), []
    stop = {
        "budget": lambda: clock.advance(5),
        "stage": lambda: clock.advance(2),
        "caller": caller.cancel,
        "outer boundary": outer.cancel,
    }[stopper]

    async def child(budget):
        with budget.commit(grace=60):
            stop()
            await carry_on()
            paid.append(True)

    async def operation(_):
        with DeadlineBudget(5, caller=caller.token) as budget, budget.stage("fan-out", limit=2):
            async with task_group() as start:
                start(child, budget)

    report = await observe_async(operation, caller=outer.token)
    assert paid and report.ok
    await undisturbed()


async def test_scope_inside_the_budget_does_not_cancel_a_commit_in_a_child_task(clock):
    source, paid = CancellationSource(), []

    async def child():
        with budget.commit(grace=60):
            source.cancel()
            await carry_on()
            paid.append(True)

    with suppress(Cancelled), DeadlineBudget(5) as budget, scope(source.token):
        async with task_group() as start:
            start(child)
    assert paid


async def test_outer_boundary_does_not_cancel_a_child_task_whose_own_budget_is_committing(clock):
    paid = []

    async def child():
        paid.append(await pay(clock))

    async def workflow(_):
        async with task_group() as start:
            start(child)

    assert await DeadlineBudget(4).run_async(workflow)
    assert paid == ["paid"]


async def test_outer_boundary_gets_the_result_of_a_late_commit_in_a_thread(clock):
    to_thread = trio.to_thread.run_sync if on_trio() else asyncio.to_thread
    report = await DeadlineBudget(4).run_async(lambda _: to_thread(drive, pay(clock)))
    assert report.value == "paid"


async def test_a_commit_in_a_child_task_does_not_put_its_parents_interrupt_off_for_ever(clock):
    async def workflow(_):
        async with task_group() as start:
            start(pay, clock)
            await forever()

    report = await DeadlineBudget(4).run_async(workflow)
    assert report.kind == "deadline-requested"


async def test_stage_beside_the_commit_keeps_its_limit(auto_clock):
    async def beside():
        with stage("beside", limit=2, optional=True):
            await sleep_async(9)

    with DeadlineBudget(5) as budget:
        async with task_group() as start:
            start(beside)
            await sleep_async(1)
            with budget.commit(grace=60):
                await sleep_async(1)
    assert (budget.report.elapsed, outcomes(budget.report)[0]) == (2, ("beside", "timed-out"))


async def test_commit_inside_a_wait_on_a_coroutine_keeps_its_result(clock):
    with DeadlineBudget(4) as outer:
        assert await result_of_async(pay(clock), CancellationSource(timeout=1).token) == "paid"
    assert outer.report.ok


@everywhere
@pytest.mark.parametrize("limit", [None, 100])
def test_a_stage_that_begins_after_an_inner_commit_still_checks_on_exit(clock, limit):
    with pytest.raises(DeadlineExceeded), DeadlineBudget(1) as outer:
        with DeadlineBudget(1) as inner, inner.commit(grace=1):
            pass
        with outer.stage("later", limit=limit):
            clock.advance(1)
    assert outcomes(outer.report) == [("later", "stopped")]
