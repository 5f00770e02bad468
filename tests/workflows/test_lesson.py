"""Two stages on one budget: worked exercises, and the runs recorded from .NET in tests/oracle."""

import json
from collections import Counter
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path

import pytest

from stopcard import CancellationSource, Cancelled, DeadlineBudget, StopKind, on_report
from stopcard.testing import ManualClock
from tests.tasks import either, everywhere, once_blocked, outcomes, requested

CASES = (Path(__file__).parents[1] / "oracle/budget_cases.jsonl").read_text().splitlines()


def two_stages(budget, step):
    async def workflow(budget):
        with budget.stage("first") as token:
            first = await step(0, token)
        with budget.stage("second") as token:
            second = await step(1, token)
        return f"{first} | {second}"

    return either.run(budget, workflow)


async def spend(clock, *costs):
    given = []

    async def step(index, token):
        given.append(token.remaining)
        clock.advance(costs[index])
        return index

    return await two_stages(DeadlineBudget(2), step), given


def test_a_remaining_time_counts_down_to_zero(clock):
    budget, left = DeadlineBudget(2), []
    for step in (0, 1.5, 1):
        clock.advance(step)
        left.append(budget.remaining)
    assert left == [2, 0.5, 0]


@everywhere
async def test_a_second_stage_gets_what_the_first_left(clock):
    report, given = await spend(clock, 1.5, 0.4)
    assert (report.value, report.elapsed, given) == ("0 | 1", 1.9, [2, 0.5])


@everywhere
async def test_a_second_stage_never_starts_when_first_spends_the_budget(clock):
    report, given = await spend(clock, 2, 0)
    assert (report.kind, given) == ("deadline-requested", [2])


@everywhere
async def test_b_deadline_ends_the_wait_and_leaves_the_reply_unfinished(clock):
    reply = Future()

    async def step(index, token):
        return await either.result_of(reply, token) if index else clock.advance(1.5)

    with once_blocked(clock, lambda: clock.advance(0.5)):
        report = await two_stages(DeadlineBudget(2), step)
    assert report.kind == "deadline-requested"
    assert outcomes(report) == [("first", "completed"), ("second", "stopped")]
    assert not reply.done()


@everywhere
async def test_c_another_tokens_stop_is_not_relabelled_as_the_callers():
    caller, other = CancellationSource(), requested()

    async def step(index, token):
        caller.cancel()
        other.check()

    with pytest.raises(Cancelled) as stop:
        await two_stages(DeadlineBudget(60, caller=caller.token), step)
    assert stop.value.token is other


@everywhere
async def test_d_both_requested_is_a_category_of_its_own_with_no_value(clock):
    caller, metric = CancellationSource(), Counter()

    async def step(index, token):
        caller.cancel()
        clock.advance(2)
        return "ready"

    with on_report(lambda report: metric.update([report.kind])):
        report = await two_stages(DeadlineBudget(2, caller=caller.token), step)
    assert metric == {StopKind.BOTH_REQUESTED: 1}
    assert not report and report.value is None


@everywhere
async def test_every_recorded_case_matches():
    assert len(CASES) == 480
    for case in map(json.loads, CASES):
        assert await replay(case) == (case["kind"], case["given"]), case


async def replay(case):
    clock, caller, foreign, given = ManualClock(), CancellationSource(), requested(), []

    async def step(index, token):
        script = case["stages"][index]
        given.append(round(token.remaining * 1000, 6))
        clock.advance(timedelta(milliseconds=script["advance"]))
        if script["cancel_caller"]:
            caller.cancel()
        if script["foreign"]:
            foreign.check()
        if script["check"]:
            token.check()

    if case["pre"]:
        caller.cancel()
    budget = DeadlineBudget(timedelta(milliseconds=case["total"]), caller=caller.token, clock=clock)
    try:
        report = await two_stages(budget, step)
    except Cancelled as stop:
        assert stop.token is foreign
        return "raises-foreign", given
    assert [round(record.given * 1000, 6) for record in report.stages] == given
    return report.kind, given
