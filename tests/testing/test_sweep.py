"""`sweep`: stopping an operation at each of its checkpoints in turn."""

from concurrent.futures import Future

import pytest

from stopcard import (
    CancellationSource,
    DeadlineBudget,
    check,
    guard,
    result_of,
    shield,
    sleep,
    sleep_async,
    stage,
)
from stopcard.testing import sweep, sweep_async
from tests.tasks import in_thread, task_group, tick, undisturbed

DONE = Future()
DONE.set_result(None)


def stop_if_requested(token):
    if token.requested:
        token.check()


def in_stage(token):
    with stage("step", limit=60):
        pass


CHECKPOINTS = {
    "token.check": lambda token: token.check(),
    "check": lambda token: check(),
    "requested": stop_if_requested,
    "as_timeout": lambda token: token.as_timeout(),
    "sleep": lambda token: sleep(1),
    "wait": lambda token: token.wait(1) and token.check(),
    "result_of": lambda token: result_of(DONE),
    "guard": lambda token: next(guard([1])),
    "descendant": lambda token: CancellationSource(CancellationSource(token).token).token.check(),
    "thread": lambda token: in_thread(token.check),
}


@pytest.mark.parametrize("checkpoint", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_each_run_stops_one_checkpoint_later_and_the_last_finishes(auto_clock, checkpoint):
    passed, runs = [], []

    def operation(token):
        passed.clear()
        for step in range(3):
            checkpoint(token)
            passed.append(step)
        return "done"

    for report in sweep(operation):
        runs.append((len(passed), report.value))
    assert runs == [(0, None), (1, None), (2, None), (3, "done")]


def test_other_tokens_and_shielded_checks_are_not_checkpoints():
    def operation(token):
        CancellationSource().token.check()
        with shield(None):
            check()

    assert [report.ok for report in sweep(operation)] == [True]


def test_stage_can_be_stopped_on_entry_and_on_exit():
    assert [[s.outcome for s in report.stages] for report in sweep(in_stage)] == [
        [],
        ["stopped"],
        ["completed"],
    ]


@pytest.mark.parametrize("safe", [False, True])
def test_sweep_finds_a_transfer_that_can_be_cut_in_half_unless_it_commits(safe):
    accounts = {}

    def transfer(token):
        accounts.update(checking=100, savings=0)
        with DeadlineBudget(60) as budget:
            with budget.commit(grace=60) if safe else budget.stage("move"):
                accounts["checking"] -= 10
                check()
                accounts["savings"] += 10

    runs = [(report.ok, *accounts.values()) for report in sweep(transfer)]
    assert set(runs) == {(False, 100, 0), (True, 90, 10)} | (
        set() if safe else {(False, 90, 0), (False, 90, 10)}
    )


def test_error_in_a_stopped_run_is_raised_and_ends_the_counting():
    tokens = []

    def operation(token):
        tokens.append(token)
        if token.requested:
            raise KeyError

    with pytest.raises(KeyError):
        list(sweep(operation))
    assert len(tokens) == 1


async def test_every_suspension_is_a_checkpoint_of_an_async_sweep():
    passed, runs = [], []

    async def operation(token):
        passed.clear()
        for step in (tick, tick, lambda: sleep_async(0), tick):
            await step()
            passed.append(step)
        return "done"

    async for report in sweep_async(operation):
        runs.append((len(passed), report.value))
    assert runs == sorted(runs, key=lambda run: run[0])
    assert set(runs) == {(0, None), (1, None), (2, None), (3, None), (4, "done")}
    await undisturbed()


async def test_async_sweep_reaches_checks_in_child_tasks_and_lets_shields_finish(auto_clock):
    state, runs = {}, set()

    async def child():
        for step in range(2):
            await sleep_async(1)
            state["child"] = step + 1

    async def operation(token):
        state.update(child=0, open=True)
        try:
            async with task_group() as start:
                start(child)
        finally:
            with shield(5):
                await sleep_async(1)
                state["open"] = False

    async for report in sweep_async(operation):
        assert not state["open"]
        runs.add((state["child"], report.ok))
    assert runs >= {(0, False), (1, False), (2, True)}
