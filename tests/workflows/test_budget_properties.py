"""Random trees of stages, against a plain model that keeps whole milliseconds."""

import math
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stopcard import DeadlineBudget, DeadlineExceeded
from stopcard.testing import ManualClock
from tests.frameworks import FRAMEWORKS
from tests.tasks import drive, either

# Multiples of 100, so that limits often fall due together.
times = st.integers(0, 12).map(lambda count: count * 100)
# A step is a time to sleep, or a stage: its limit, reserve, whether it is optional, and its steps.
steps = st.recursive(
    times,
    lambda inner: st.tuples(
        st.none() | times, st.just(0) | times, st.booleans(), st.lists(inner, max_size=4)
    ),
    max_leaves=12,
)


class Stopped(Exception):
    pass


class Model:
    def __init__(self):
        self.now, self.records = 0, []

    def run(self, program, due):
        for step in program:
            if self.now >= due:
                raise Stopped
            if isinstance(step, int):
                self.now = min(self.now + step, due)
            else:
                self.stage(*step, due)
        if self.now >= due:
            raise Stopped

    def stage(self, limit, reserve, optional, program, due):
        share = max(0, min(due - self.now - reserve, math.inf if limit is None else limit))
        if not share and not optional:
            return
        started, outcome = self.now, "completed"
        self.records.append(record := [started, share])
        try:
            self.run(program, started + share)
        except Stopped:
            outcome = "stopped" if self.now >= due else "timed-out"
        record += [self.now - started, outcome]


async def perform(budget, program, around):
    for step in program:
        if isinstance(step, int):
            await either.sleep(step / 1000)
            continue
        limit, reserve, optional, inner = step
        left = around.remaining
        options = {"limit": None if limit is None else limit / 1000, "reserve": reserve / 1000}
        with suppress(() if optional else DeadlineExceeded):
            with budget.stage("step", optional=optional, **options) as token:
                assert token.remaining <= left <= budget.remaining
                assert token.remaining > 0 or optional
                await perform(budget, inner, token)


@pytest.mark.parametrize(
    "run",
    [lambda main: drive(main()), FRAMEWORKS["asyncio"], FRAMEWORKS["trio"]],
    ids=["plain", "asyncio", "trio"],
)
@given(total=st.integers(1, 30).map(lambda count: count * 100), program=st.lists(steps, max_size=5))
def test_stages_are_given_and_spend_what_the_model_says(run, total, program):
    model = Model()
    with suppress(Stopped):
        model.run(program, total)

    budget = DeadlineBudget(total / 1000, clock=ManualClock(auto_advance=True))

    async def main():
        return await either.run(budget, lambda _: perform(budget, program, budget.token))

    report = run(main)

    assert report.kind == ("success" if model.now < total else "deadline-requested")
    assert report.elapsed == model.now / 1000
    assert [
        [
            *(round(time * 1000, 6) for time in (each.started, each.given, each.elapsed)),
            each.outcome,
        ]
        for each in report.stages
    ] == model.records


seconds = st.floats(0, 1e12)


@given(total=st.floats(1e-9, 1e12), spent=seconds, limit=st.none() | seconds, reserve=seconds)
def test_what_a_stage_is_given_never_exceeds_what_is_left(total, spent, limit, reserve):
    clock = ManualClock()

    def workflow(budget):
        clock.advance(spent)
        assert 0 <= (left := budget.remaining) <= total + max(1e-9, math.ulp(total))
        with budget.stage("step", limit=limit, reserve=reserve, optional=True) as token:
            assert 0 <= token.remaining <= left
            assert limit is None or token.remaining <= limit + max(1e-9, math.ulp(limit))

    DeadlineBudget(total, clock=clock).run(workflow)
