"""On the system clock, a wait in a task leaves it to its scope to hear of a stop."""

from contextlib import nullcontext

import pytest

from stopcard import (
    CancellationSource,
    Cancelled,
    DeadlineBudget,
    scope,
    shield,
    sleep_async,
    stage,
)
from tests.tasks import PATIENCE, new_event, soon, task_group, tick


@pytest.mark.parametrize("interrupt", [True, False])
@pytest.mark.parametrize("limit", [None, 60])
@pytest.mark.parametrize("cause", ["caller", "deadline", "caller's deadline"])
async def test_the_wait_itself_raises_the_stop(cause, limit, interrupt):
    caller, raised = CancellationSource(), []
    actions = {"caller": caller.cancel, "caller's deadline": lambda: caller.cancel_after(0.001)}

    async def workflow(budget):
        with budget.stage("wait", limit=limit):
            soon(actions.get(cause, int))
            try:
                await sleep_async(PATIENCE)
            except BaseException as error:
                raised.append(type(error))
                raise

    total = 0.2 if cause == "deadline" else 60
    budget = DeadlineBudget(total, caller=caller.token, interrupt=interrupt)
    report = await budget.run_async(workflow)
    assert not report and report.elapsed < PATIENCE
    assert raised == [Cancelled] * len(report.stages)


@pytest.mark.parametrize("limit", [None, 60])
async def test_a_wait_that_outlasts_its_budget_still_hears_of_a_scope_in_another_task(limit):
    outer, finished = CancellationSource(), new_event()
    raised = []

    async def child():
        try:
            with DeadlineBudget(60) as budget:
                with nullcontext() if limit is None else budget.stage("wait", limit=limit):
                    soon(budget.release, outer.cancel)
                    await sleep_async(PATIENCE)
        except Cancelled:
            raised.append(budget.report.ok)
        finished.set()

    async with task_group() as start:
        with scope(outer.token):
            start(child)
            with shield(PATIENCE / 2):
                await finished.wait()
    assert raised == [True]


async def test_stages_in_a_child_task_leave_nothing_on_a_long_lived_caller():
    caller = CancellationSource()

    async def child():
        for _ in range(2):
            with stage("step", limit=60):
                await tick()

    async def request():
        with DeadlineBudget(60, caller=caller.token) as budget:
            async with task_group() as start:
                start(child)
        return budget.token

    token = await request()
    assert not caller.token._watch and not token._watch.timers


async def test_a_wait_hears_of_a_stop_that_came_during_a_commit_as_soon_as_that_ends():
    outer, stopped = CancellationSource(), []

    async def child(budget):
        await tick()
        with budget.commit(grace=60):
            outer.cancel()
            await tick(10)
            assert not stopped
        with shield(None):
            await tick(20)
        assert stopped

    with pytest.raises(Cancelled), scope(outer.token), DeadlineBudget(60) as budget:
        async with task_group() as start:
            start(child, budget)
            try:
                await sleep_async(PATIENCE)
            except Cancelled:
                stopped.append(True)
        budget.token.check()
