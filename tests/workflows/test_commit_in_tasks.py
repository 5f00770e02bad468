"""The framework's own cancellation waits for a commit, and the tasks around get its outcome."""

import asyncio
import signal
from contextlib import asynccontextmanager

import anyio
import pytest
import trio

from stopcard import (
    CancellationSource,
    DeadlineBudget,
    DeadlineExceeded,
    commit,
    sleep,
    sleep_async,
    time_limit,
)
from tests.tasks import forever, leaves, new_event, on_trio, soon, task_group, tick, undisturbed

on_asyncio = pytest.mark.only("asyncio")
WHOLE = ["debit", "credit"]


@pytest.fixture
def ledger():
    return []


async def transfer(ledger, meanwhile=lambda: None):
    with commit("transfer", grace=60):
        ledger.append("debit")
        meanwhile()
        await tick(20)
        ledger.append("credit")


async def later(function):
    await tick()
    await function()


async def fail_after(ticks):
    await tick(ticks)
    raise KeyError


@pytest.mark.parametrize("who", ["parent", "child"])
async def test_a_task_group_waits_for_the_commit_and_then_cancels(ledger, who):
    async def pay():
        await transfer(ledger)
        await forever()

    with pytest.raises(ExceptionGroup) as caught:
        async with task_group() as start:
            start(fail_after, 5)
            start(pay) if who == "child" else await pay()
    assert (ledger, [type(each) for each in leaves(caught.value)]) == (WHOLE, [KeyError])
    await tick(5)


async def test_so_does_one_whose_failing_task_was_started_inside_a_childs_commit(ledger):
    with pytest.raises(ExceptionGroup):
        async with task_group() as start:
            start(transfer, ledger, lambda: start(fail_after, 2))
    assert ledger == WHOLE


async def test_so_does_one_whose_failing_task_was_started_inside_its_own_tasks_commit(ledger):
    with pytest.raises(ExceptionGroup):
        async with task_group() as start:
            await transfer(ledger, lambda: start(fail_after, 2))
            await forever()
    assert ledger == WHOLE


async def test_a_siblings_stop_does_not_cut_it(clock, ledger):
    async def pay():
        with DeadlineBudget(9):
            await transfer(ledger, lambda: soon(lambda: clock.advance(1), ticks=3))

    async def workflow(_):
        async with task_group() as start:
            start(sleep_async, 60)
            start(pay)

    report = await DeadlineBudget(1).run_async(workflow)
    assert (ledger, report.kind) == (WHOLE, "deadline-requested")
    assert "commit 'transfer' had completed" in report.timeline()
    await undisturbed()


@asynccontextmanager
async def native_timeout():
    """Gives a function that makes it run out."""
    if on_trio():
        with trio.CancelScope() as scope:
            yield scope.cancel
    else:
        try:
            async with asyncio.timeout(None) as timeout:
                yield lambda: timeout.reschedule(0)
        except TimeoutError as error:
            if isinstance(error, DeadlineExceeded):
                raise


@asynccontextmanager
async def anyio_timeout():
    with anyio.CancelScope() as scope:
        yield scope.cancel


each_timeout = pytest.mark.parametrize("timeout", [native_timeout, anyio_timeout])


@each_timeout
@pytest.mark.parametrize("then", [forever, None])
@pytest.mark.parametrize("expired_by", ["the loop", "the commit"])
async def test_a_timeout_around_waits_and_leaves_nothing_stray(ledger, timeout, then, expired_by):
    async with timeout() as expire:
        await transfer(ledger, expire if expired_by == "the commit" else lambda: soon(expire))
        then and await then()
    assert ledger == WHOLE
    await undisturbed()


@each_timeout
async def test_a_timeout_inside_works_as_usual_while_one_around_waits(ledger, timeout):
    async with timeout() as expire_outer:
        with commit(grace=60):
            soon(expire_outer)
            await tick(5)
            async with timeout() as expire:
                expire()
                await forever()
            await tick(5)
            ledger.append("finished")
        await forever()
    assert ledger == ["finished"]
    await undisturbed()


@each_timeout
async def test_a_timeout_inside_works_whoever_makes_it_run_out(timeout):
    with commit(grace=60):
        async with timeout() as expire:
            soon(expire)
            await forever()
    await undisturbed()


async def test_a_group_and_a_limit_inside_work_as_usual(clock):
    with commit(grace=60):
        with pytest.raises(DeadlineExceeded, match="'inner'"), time_limit(1, "inner"):
            soon(lambda: clock.advance(1))
            await forever()
        with pytest.raises(ExceptionGroup) as caught:
            async with task_group() as start:
                start(fail_after, 2)
                start(forever)
                await forever()
    assert [type(each) for each in leaves(caught.value)] == [KeyError]
    await undisturbed()


@each_timeout
async def test_a_timeout_between_two_commits_waits_only_for_the_inner(ledger, timeout):
    with commit("outer", grace=60):
        async with timeout() as expire:
            await transfer(ledger, lambda: soon(expire))
            await forever()
        await tick(5)
    assert ledger == WHOLE
    await undisturbed()


@each_timeout
async def test_no_series_of_commits_holds_a_timeout_off(ledger, timeout):
    async with timeout() as expire:
        soon(expire, ticks=3)
        for _ in range(5):
            await transfer(ledger)
    assert ledger == WHOLE
    await undisturbed()


@each_timeout
async def test_the_grace_ends_a_commit_for_which_a_timeout_is_waiting(clock, timeout):
    with pytest.raises(DeadlineExceeded, match="effect is unknown"):
        async with timeout() as expire:
            with commit(grace=5):
                soon(expire)
                soon(lambda: clock.advance(5), ticks=5)
                await forever()
    await undisturbed()


@on_asyncio
@pytest.mark.parametrize("through", ["task", "parent", "gather"])
async def test_a_tasks_cancel_is_delivered_afterwards_with_its_message(ledger, through):
    async def pay():
        await transfer(ledger, began.set)
        try:
            await forever()
        except asyncio.CancelledError as error:
            ledger.append(error.args)
            raise

    async def parent():
        await (asyncio.gather if through == "gather" else asyncio.create_task)(pay())

    began = new_event()
    task = asyncio.create_task(pay() if through == "task" else parent())
    await began.wait()
    assert task.cancel("shutting down") and task.cancel("shutting down")
    await asyncio.wait([task])
    assert ledger == [*WHOLE, ("shutting down",)] and task.cancelled()


@on_asyncio
@pytest.mark.parametrize("ending", ["completes", "fails"])
async def test_a_cancel_is_not_lost_if_the_task_ends_with_its_commit_and_hides_no_error(ending):
    async def pay():
        with commit(grace=60):
            await tick(10)
            if ending == "fails":
                raise KeyError

    task = asyncio.create_task(pay())
    await tick(3)
    task.cancel()
    [result] = await asyncio.gather(task, return_exceptions=True)
    assert type(result) is (asyncio.CancelledError if ending == "completes" else KeyError)


@on_asyncio
async def test_the_task_is_left_as_it_was(ledger):
    def methods(task):
        return task.cancel, task.uncancel, task.cancelling

    before = methods(asyncio.current_task())
    await transfer(ledger)
    assert methods(asyncio.current_task()) == before


@on_asyncio
async def test_a_signal_handlers_cancel_waits_although_it_strikes_inside_the_commit(ledger):
    async def pay():
        await transfer(ledger, lambda: signal.raise_signal(signal.SIGTERM))
        await forever()

    task = asyncio.create_task(later(pay))
    previous = signal.signal(signal.SIGTERM, lambda *_: task.cancel())
    try:
        await asyncio.wait([task])
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert (ledger, task.cancelled()) == (WHOLE, True)


@on_asyncio
async def test_a_timeout_made_of_call_later_works_inside():
    with commit(grace=60):
        asyncio.get_running_loop().call_later(0, asyncio.current_task().cancel)
        with pytest.raises(asyncio.CancelledError):
            await forever()


@on_asyncio
async def test_cleanup_after_a_cancellation_can_commit(ledger):
    async def job():
        try:
            await forever()
        finally:
            await transfer(ledger)

    task = asyncio.create_task(job())
    await tick()
    task.cancel()
    await asyncio.wait([task])
    assert (ledger, task.cancelled()) == (WHOLE, True)


@pytest.mark.parametrize("place", ["task", "thread"])
@pytest.mark.parametrize("around", [time_limit, DeadlineBudget])
@pytest.mark.parametrize("ending", ["completes", "fails", "runs out"])
async def test_the_tasks_around_get_the_outcome(clock, place, around, ending):
    outcome = []

    def end():
        if ending == "fails":
            raise KeyError
        clock.advance(60 if ending == "runs out" else 0)
        sleep(0)

    def in_a_thread():
        with DeadlineBudget(9), commit(grace=60):
            clock.advance(2)
            anyio.from_thread.run(tick, 10)
            end()

    async def in_a_task():
        with DeadlineBudget(9), commit(grace=60):
            clock.advance(2)
            await tick(10)
            end()

    async def child():
        await (anyio.to_thread.run_sync(in_a_thread) if place == "thread" else in_a_task())

    try:
        with around(1):
            async with task_group() as start:
                start(child)
    except Exception as error:
        outcome = [(type(each), "unknown" in str(each)) for each in leaves(error)]
    expected = {"completes": [], "fails": [(KeyError, False)]}
    assert outcome == expected.get(ending, [(DeadlineExceeded, True)])
    await undisturbed()


@on_asyncio
async def test_a_boundary_that_a_cancellation_leaves_still_reports_its_commit(ledger):
    async def pay():
        with budget:
            await transfer(ledger, lambda: soon(asyncio.current_task().cancel))
            await forever()

    budget = DeadlineBudget(60, caller=CancellationSource().token)
    await asyncio.wait([asyncio.create_task(pay())])
    assert (budget.report.kind, budget.report.commits[0].outcome) == ("failed", "completed")


@on_asyncio
async def test_wait_for_waits_for_a_commit_and_then_times_out(ledger):
    async def pay():
        with commit(grace=60):
            ledger.append("debit")
            await asyncio.sleep(timeout * 2)
            ledger.append("credit")
        await forever()

    timeout = 0.002
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(pay(), timeout)
    assert ledger == WHOLE
    await undisturbed()


@pytest.mark.parametrize("around", [time_limit, DeadlineBudget])
async def test_no_series_of_commits_in_a_child_holds_its_parents_stop_off(clock, ledger, around):
    async def child():
        for _ in range(9):
            with DeadlineBudget(60):
                await transfer(ledger, lambda: clock.advance(1))

    with pytest.raises(DeadlineExceeded, match="'transfer' had completed"), around(2):
        async with task_group() as start:
            start(child)
            await forever()
    assert ledger == WHOLE * 2
    await undisturbed()


async def in_a_group(work):
    async with asyncio.TaskGroup() as group:
        group.create_task(work())


AWAITS_A_CHILD = {
    "group": in_a_group,
    "gather": lambda work: asyncio.gather(work(), return_exceptions=True),
    "wait": lambda work: asyncio.wait([asyncio.create_task(work())]),
    "task": lambda work: asyncio.create_task(work()),
}


@on_asyncio
@pytest.mark.parametrize("await_child", AWAITS_A_CHILD.values(), ids=AWAITS_A_CHILD)
@pytest.mark.parametrize("cancelled", ["every task", "every task, last first", "its own task"])
async def test_a_commit_is_completed_only_if_its_child_was_left_alone(
    await_child, cancelled, ledger, caplog
):
    async def charge():
        await tick(20)
        ledger.append("charged")

    async def pay():
        with budget, commit("charge", grace=60):
            await await_child(charge)

    budget, before = DeadlineBudget(60), asyncio.all_tasks()
    task = asyncio.create_task(pay())
    await tick(5)
    children = [] if cancelled == "its own task" else asyncio.all_tasks() - before - {task}
    for each in [task, *children][:: -1 if "last first" in cancelled else 1]:
        each.cancel()
    await asyncio.wait([task])
    found = ledger, budget.report.commits[0].outcome, [each.levelname for each in caplog.records]
    assert found == (([], "stopped", ["ERROR"]) if children else (["charged"], "completed", []))
    assert budget.report.ok is not bool(children)


@on_asyncio
async def test_a_cancel_that_was_looked_up_earlier_cuts_a_commit_and_is_logged(ledger, caplog):
    cancel = asyncio.current_task().cancel
    with pytest.raises(asyncio.CancelledError), DeadlineBudget(60) as budget:
        await transfer(ledger, lambda: soon(cancel))
    asyncio.current_task().uncancel()
    assert (ledger, budget.report.commits[0].outcome) == (["debit"], "stopped")
    assert "commit 'transfer' was cut short" in caplog.text
