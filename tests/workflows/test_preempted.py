"""A request, or a commit, before each line of a block that is beginning."""

from contextlib import suppress
from itertools import count

from stopcard import CancellationSource, Cancelled, DeadlineBudget, as_cancellation
from tests.core.preemption import preempt


def each_interleaving(attempt):
    """`attempt()` gives the two operations, and a function that reads the outcome."""
    for line in count(1):
        first, second, outcome = attempt()
        outer, inner = preempt(first, second, line, first_in_thread=False, second_in_thread=True)
        outer.finish()
        if inner is None:
            return
        inner.finish()
        yield outcome()


def test_a_call_never_starts_after_its_abort_has_run():
    def attempt():
        source, events = CancellationSource(), []

        def call():
            block = as_cancellation(abort=lambda: events.append("abort"), token=source.token)
            with suppress(Cancelled):
                with block:
                    events.append("call")
                events.append("result")

        return call, source.cancel, lambda: tuple(events)

    outcomes = set(each_interleaving(attempt))
    assert ("abort",) in outcomes
    assert not any("abort" in outcome and "result" in outcome for outcome in outcomes)


def test_no_limit_survives_a_commit_that_begins_beside_its_stage(clock):
    def attempt():
        budget, left = DeadlineBudget(10), []

        def enter_stage():
            with budget.stage("beside", limit=1) as token:
                left.append((bool(committed), token.remaining))

        def commit():
            with budget.commit(grace=5):
                committed.append(True)

        committed = []
        return enter_stage, commit, lambda: left[0]

    assert {left for committed, left in each_interleaving(attempt) if committed} == {None}
