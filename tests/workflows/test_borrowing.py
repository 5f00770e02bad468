"""A plain stage borrows the scope around it. It must end just as one with a scope of its own."""

import asyncio
import itertools
from contextlib import nullcontext, suppress

import pytest

from stopcard import CancellationSource, DeadlineBudget, shield
from tests.tasks import forever, outcomes, soon, tick


async def swallow():
    with suppress(asyncio.CancelledError):
        await forever()


async def fail():
    try:
        await forever()
    finally:
        raise KeyError


async def clean_up():
    try:
        await forever()
    finally:
        with shield(5):
            await tick(2)


async def wait_for_a_child():
    async with asyncio.TaskGroup() as group:
        group.create_task(forever())


async def story(limit, body, causes, already_cancelling, nested):
    """All that can be seen of a stage that `causes` stop, at each level that the stop passes."""
    seen, caller, task = [], CancellationSource(), asyncio.current_task()
    actions = {"stop": caller.cancel, "cancel": task.cancel}
    budget = DeadlineBudget(60, caller=caller.token)

    async def workflow(budget):
        if already_cancelling:
            task.cancel()
            await swallow()
        try:
            around = budget.stage("around", limit=limit) if nested else nullcontext()
            with around, budget.stage("work", limit=limit):
                soon(*(actions[cause] for cause in causes))
                await body()
        except BaseException as error:
            seen.append((type(error), task.cancelling()))
        try:
            await tick(5)
        except asyncio.CancelledError:
            seen.append("interrupted again")
            raise

    try:
        report = await budget.run_async(workflow)
        seen.append((report.kind, outcomes(report)))
    except asyncio.CancelledError:
        seen.append("cancelled")
    return seen, task.cancelling()


@pytest.mark.parametrize("body", [forever, swallow, fail, clean_up, wait_for_a_child])
@pytest.mark.parametrize("causes", ["stop", "cancel", "stop cancel", "cancel stop"])
def test_a_plain_stage_ends_as_one_with_a_distant_limit(body, causes):
    for setting in itertools.product((False, True), repeat=2):
        plain, limited = (
            asyncio.run(story(limit, body, causes.split(), *setting)) for limit in (None, 3600)
        )
        assert plain == limited, setting
