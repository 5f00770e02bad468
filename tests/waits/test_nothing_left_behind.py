"""However a wait or a scope ends, it leaves no task, thread, timer or callback behind."""

import asyncio
import gc
import math
from concurrent.futures import Future
from contextlib import suppress
from types import FunctionType

import anyio
import pytest
import trio

from stopcard import (
    CancellationSource,
    CancellationToken,
    Cancelled,
    DeadlineBudget,
    DeadlineExceeded,
    guard,
    observe_async,
    result_of_async,
    scope,
    shield,
    sleep_async,
)
from tests.tasks import new_event, on_trio, soon, tick


async def stream(step):
    yield await step()


async def in_scope(token, step):
    with scope(token), shield(3600), scope(token):
        await step()


async def in_budget(token, step):
    with DeadlineBudget(3600, caller=token) as budget, budget.stage("step", limit=1800):
        await step()


async def in_guard(token, step):
    async for _ in guard(stream(step), token, idle=3600):
        pass


def task_count():
    return (
        trio.lowlevel.current_statistics().tasks_living if on_trio() else len(asyncio.all_tasks())
    )


def live_objects():
    kinds = CancellationToken | asyncio.Future | trio.CancelScope | FunctionType
    return sum(isinstance(each, kinds) for each in gc.get_objects())


async def never():
    await new_event().wait()


@pytest.mark.parametrize("on_manual_clock", [False, True], ids=["system", "manual"])
async def test_waits_under_a_long_lived_token_leave_nothing_behind(on_manual_clock, request):
    clock = request.getfixturevalue("clock") if on_manual_clock else None
    server, thread_future = CancellationSource(timeout=7200), Future()
    future = thread_future if on_trio() else asyncio.get_running_loop().create_future()
    blocks = [
        in_scope,
        in_budget,
        in_guard,
        lambda token, step: observe_async(lambda _: step(), caller=token),
        lambda token, step: result_of_async(step(), token),
    ]
    waits = [
        lambda token: sleep_async(3600, token),
        lambda token: sleep_async(math.inf, token),
        lambda token: result_of_async(future, token),
        lambda token: result_of_async(thread_future, token),
        *(lambda token, block=block: block(token, never) for block in blocks),
    ]

    async def one_round():
        for block in blocks:
            await block(server.token, tick)
        for wait in waits:
            source = CancellationSource(server.token)
            with suppress(Cancelled, DeadlineExceeded):
                soon(source.cancel)
                await wait(source.token)
            with anyio.CancelScope() as foreign:
                soon(foreign.cancel)
                await wait(server.token)
        await tick(5)

    await one_round()
    gc.collect()
    gc.freeze()  # keeps what exists already out of the count, and the collections quick
    try:
        tasks, rounds = task_count(), 30
        for _ in range(rounds):
            await one_round()
        gc.collect()
        assert live_objects() < rounds / 2
    finally:
        gc.unfreeze()
    assert task_count() == tasks
    assert clock is None or clock.pending == 0
