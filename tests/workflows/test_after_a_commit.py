"""What applies again after a commit, several commits, and what goes on record."""

import sys
from contextlib import suppress

import pytest

from stopcard import (
    CancellationSource,
    Cancelled,
    DeadlineBudget,
    DeadlineExceeded,
    check,
    commit,
    current_token,
    scope,
    shield,
    sleep,
    stage,
    time_limit,
)
from tests.tasks import either, everywhere, forever, in_thread, outcomes, soon, tick, undisturbed


def pay(clock, seconds=0, name="pay", grace=5):
    with commit(name, grace=grace):
        clock.advance(seconds)


def commits(report):
    return [(record.name, record.outcome) for record in report.commits]


@everywhere
def test_commit_belongs_to_the_innermost_boundary(clock):
    with DeadlineBudget(1) as outer, DeadlineBudget(1) as inner:
        pay(clock, 2)
        assert outer.token.requested
    assert (outcomes(inner.report), outcomes(outer.report)) == ([("pay", "completed")], [])
    assert inner.report.commits == outer.report.commits == (("pay", 0, 5, 2, "completed"),)


@everywhere
def test_with_no_boundary_it_checks_and_then_shields(clock):
    button = CancellationSource()
    with scope(button.token):
        with commit(grace=5) as token:
            button.cancel()
            check()
            assert token.remaining == 5
        with pytest.raises(Cancelled), commit(grace=5):
            pytest.fail("entered")


@everywhere
@pytest.mark.parametrize("block", [lambda: time_limit(1), lambda: stage("step", limit=1)])
@pytest.mark.parametrize("boundary", [lambda: scope(None), lambda: DeadlineBudget(1)])
def test_every_block_around_skips_its_exit_check(clock, block, boundary):
    with block(), boundary(), block():
        pay(clock, 2)
        clock.advance(60)
    with pytest.raises(DeadlineExceeded), block():  # only those around
        clock.advance(1)


@everywhere
@pytest.mark.parametrize("stopper", ["deadline", "caller", "stage", "observe"])
async def test_what_was_put_off_applies_again_after_the_commit_ended(auto_clock, stopper):
    caller = CancellationSource()

    async def work(_):
        with stage("around", limit=1 if stopper == "stage" else None, optional=True):
            with commit("pay", grace=5):
                caller.cancel()
                await either.sleep(3)
            await either.sleep(600)

    if stopper == "observe":
        report = await either.observe(work, deadline=CancellationSource(timeout=1).token)
    else:
        token = caller.token if stopper == "caller" else None
        budget = DeadlineBudget(1 if stopper == "deadline" else 60, caller=token)
        report = await either.run(budget, work)
    kind = {"caller": "caller-requested", "stage": "success"}.get(stopper, "deadline-requested")
    ended = 3 + (1 if stopper == "caller" else 5)
    assert (report.kind, report.elapsed, auto_clock.pending) == (kind, ended, 0)


@pytest.mark.parametrize("stopper", ["deadline", "caller", "stage"])
async def test_it_then_interrupts_an_await_on_the_system_clock(stopper):
    async def workflow(_):
        with stage("around", limit=total if stopper == "stage" else None):
            with commit(grace=0.002):
                caller.cancel()
            await forever()

    total, began = 0.005, False
    while not began:  # a busy machine may be too late to begin
        total, caller = total * 2, CancellationSource()
        token = caller.token if stopper == "caller" else None
        budget = DeadlineBudget(total if stopper == "deadline" else 60, caller=token)
        with pytest.raises((DeadlineExceeded, Cancelled)):
            (await budget.run_async(workflow)).unwrap()
        began = bool(budget.report.commits)
    await undisturbed()


def test_a_commit_never_shortens_a_limit(clock):
    with DeadlineBudget(60) as budget, stage("around", limit=30) as token:
        pay(clock, 1)
        assert (budget.token.remaining, token.remaining) == (59, 29)


@everywhere
async def test_a_stage_that_begins_later_has_its_limit(auto_clock):
    with DeadlineBudget(1) as budget:
        pay(auto_clock, 2)
        with stage("email", limit=2, optional=True):
            await either.sleep(600)
        with stage("audit", reserve=1, optional=True):
            await either.sleep(600)
    assert budget.report.ok
    assert budget.report.stages[1:] == (
        ("email", 2, 2, 2, "timed-out"),
        ("audit", 4, 2, 2, "timed-out"),
    )


async def test_a_time_limit_around_is_not_put_off(clock):
    with DeadlineBudget(60), pytest.raises(DeadlineExceeded, match="'pay' had completed"):
        with time_limit(1):
            pay(clock, 2)
            await forever()


@everywhere
@pytest.mark.parametrize("stopper", ["deadline", "caller", "stage"])
def test_each_commit_checks_as_if_nothing_had_been_put_off(clock, stopper):
    caller = CancellationSource()

    def workflow(_):
        with stage("around", limit=3 if stopper == "stage" else None, optional=True):
            pay(clock, 1, "first")
            with commit("second", grace=60):
                caller.cancel() if stopper == "caller" else clock.advance(2)
            check()
            pay(clock, 0, "third")

    budget = DeadlineBudget(3 if stopper == "deadline" else 600, caller=caller.token)
    report = budget.run(workflow)
    assert report.kind == ("success" if stopper == "stage" else f"{stopper}-requested")
    assert commits(report) == [("first", "completed"), ("second", "completed")]


@pytest.mark.parametrize("around", [lambda: scope(None), lambda: DeadlineBudget(60)])
def test_no_series_of_commits_holds_a_stop_off(clock, around):
    def workflow(_):
        for _ in range(99):
            with around():
                pay(clock, 1)

    report = DeadlineBudget(3).run(workflow)
    assert (report.kind, report.elapsed, len(report.commits)) == ("deadline-requested", 3, 3)


@everywhere
def test_a_commit_inside_another_answers_to_that_ones_grace_alone(clock):
    with DeadlineBudget(1) as budget, budget.commit("order", grace=60):
        clock.advance(2)
        pay(clock, 1, "inner")
        with budget.commit("named", grace=5):
            pass
        assert current_token().remaining == 57
    assert commits(budget.report) == [(name, "completed") for name in ("order", "inner", "named")]


def test_a_short_grace_does_not_cut_the_rest_of_a_longer_one(clock):
    with DeadlineBudget(1) as budget:
        pay(clock, grace=60)
        pay(clock, grace=2)
        assert budget.token.remaining == 60


async def test_a_commit_that_is_refused_does_not_cut_one_that_is_under_way(clock):
    with DeadlineBudget(1) as budget, budget.commit("first", grace=60):
        clock.advance(2)
        with pytest.raises(Cancelled):
            in_thread(lambda: budget.commit("second", grace=60).__enter__())
        await tick(10)
        check()
    assert (budget.report.kind, commits(budget.report)) == ("success", [("first", "completed")])


def test_work_that_outlives_a_budget_is_free_of_it_after_a_commit_too(clock):
    caller = CancellationSource()
    with DeadlineBudget(1, caller=caller.token) as budget, stage("around", limit=0.5) as token:
        pay(clock)
    assert clock.pending == 0
    caller.cancel()
    clock.advance(600)
    assert not budget.token.requested and not token.requested


@pytest.mark.parametrize("inherit", [True, False])
def test_the_report_has_every_commit_at_any_depth_on_its_own_times(auto_clock, inherit):
    def deep():
        with inner.stage("deep"), inner.commit("completes", grace=5):
            sleep(1)

    with DeadlineBudget(60) as outer:
        sleep(1)
        with time_limit(50), DeadlineBudget(40) as inner:
            in_thread(deep, inherit=inherit)
            with suppress(KeyError), commit("fails", grace=5):
                raise KeyError
        with suppress(DeadlineExceeded), commit("hangs", grace=2):
            sleep(600)
    assert outer.report.commits == (
        ("completes", 1, 5, 1, "completed"),
        ("fails", 2, 5, 0, "failed"),
        ("hangs", 2, 2, 2, "timed-out"),
    )
    assert [record.started for record in inner.report.commits] == [0, 1]


@pytest.mark.parametrize("stopper", ["deadline", "caller"])
def test_a_stops_timeline_and_error_name_the_commits(auto_clock, stopper):
    caller = CancellationSource(timeout=3 if stopper == "caller" else None)
    with pytest.raises((DeadlineExceeded, Cancelled)) as caught:
        with DeadlineBudget(60, caller=caller.token) as budget:
            with DeadlineBudget(9):
                pay(auto_clock, name="charge")
            with suppress(DeadlineExceeded), commit("ship", grace=1):
                sleep(600)
            sleep(600)
    said = "\n".join([str(caught.value), *getattr(caught.value, "__notes__", [])])
    for text in said, budget.timeline():
        assert "commit 'charge' had completed" in text
        assert "commit 'ship' had begun, and its effect is unknown" in text


def test_a_limit_that_runs_out_names_its_last_commit_and_one_whose_effect_is_unknown(auto_clock):
    with pytest.raises(DeadlineExceeded, match=r"'first'.*unknown.*'second' had completed"):
        with time_limit(9):
            with suppress(DeadlineExceeded), commit("first", grace=1):
                sleep(600)
            pay(auto_clock, name="second")
            sleep(600)


def test_thousands_of_commits_give_a_short_message_that_hides_no_unknown_effect(auto_clock):
    with pytest.raises(DeadlineExceeded) as caught, DeadlineBudget(9) as budget:
        for number in range(300):
            with suppress(DeadlineExceeded), commit(f"row {number}", grace=1):
                number == 150 and sleep(600)
        sleep(600)
    assert len(budget.report.commits) == 300
    for text in str(caught.value), budget.timeline():
        assert len(text) < 3000 and "'row 150' had begun, and its effect is unknown" in text


async def test_a_commit_in_a_shield_for_cleanup_goes_through(clock):
    refunded = []
    with pytest.raises(DeadlineExceeded), DeadlineBudget(1):
        try:
            soon(lambda: clock.advance(1))
            await forever()
        finally:
            with shield(5), commit("refund", grace=5):
                await tick(5)
                refunded.append(True)
    assert refunded


def test_a_commit_that_is_never_entered_is_logged(caplog):
    commit("charge", grace=5)
    assert "`with commit(...):`" in caplog.text


@pytest.mark.parametrize("inherit", [True, False])
def test_a_commit_takes_no_more_steps_for_those_before_it(inherit):
    def steps_of_a_commit_after(count):
        for _ in range(count):
            with budget.commit(grace=60):
                pass
        steps = []
        sys.setprofile(lambda *_: steps.append(None))
        try:
            with budget.commit(grace=60):
                return len(steps)
        finally:
            sys.setprofile(None)

    with DeadlineBudget(60) as budget, stage("waiting", limit=30):
        early, late = (in_thread(steps_of_a_commit_after, n, inherit=inherit) for n in (3, 300))
    assert late < early + 300


@everywhere
@pytest.mark.parametrize("grace", [0.1, 30, None])
async def test_a_stop_button_works_again_one_second_after_a_commit(auto_clock, grace):
    button = CancellationSource()

    async def work(_):
        with commit("pay", grace=grace):
            button.cancel()
            await either.sleep(0.05)
        await either.sleep(3600)

    report = await either.run(DeadlineBudget(7200, caller=button.token), work)
    assert (report.kind, report.elapsed) == ("caller-requested", 1.05)


def test_a_series_of_commits_leaves_a_watched_token_no_more_links_than_one_does(clock):
    with DeadlineBudget(3600) as budget, budget.token.register(print):
        pay(clock)
        links = len(budget.token._watch.links)
        for _ in range(50):
            pay(clock)
        assert len(budget.token._watch.links) == links
