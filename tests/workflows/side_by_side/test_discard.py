"""`discard=` gets each result that a group does not return, exactly once."""

import asyncio

import pytest

import stopcard
from stopcard import DeadlineExceeded, time_limit
from tests.workflows.side_by_side.forms import (
    after,
    all_of,
    each_form,
    first_of,
    ignore_stops_for,
    in_forms,
    in_tasks,
    now,
    pause,
)


def stubborn(seconds, value):
    async def call():
        await ignore_stops_for(seconds)
        return value

    return call


@each_form
async def test_the_loser_of_a_hedge_that_returns_too_is_discarded():
    closed, calls = [], {"a": stubborn(1, "a"), "b": stubborn(2, "b"), "c": after(9, "c")}
    assert (await first_of(calls, discard=closed.append), closed) == ("a", ["b"])


@each_form
async def test_nothing_that_is_returned_is_discarded():
    closed, calls = [], {"a": after(1, "a"), "b": after(9, "b")}
    results = await all_of(calls, limit=2, optional=True, discard=closed.append)
    assert (results, closed) == ({"a": "a"}, [])


@each_form
@pytest.mark.parametrize("ending", ["error", "share", "limit around"])
async def test_every_result_is_discarded_when_the_group_raises(ending):
    closed, last = [], after(2, KeyError()) if ending == "error" else after(60, "never")
    calls = {"a": after(1, "a"), "b": stubborn(5, "b"), "c": last}
    with pytest.raises((KeyError, DeadlineExceeded)), time_limit(4):
        await all_of(calls, limit=3 if ending == "share" else None, discard=closed.append)
    assert closed == ["a", "b"]


@in_tasks
async def test_what_discard_returns_is_awaited_also_after_a_stop():
    async def close(value):
        await pause(0.1)
        closed.append(value)

    closed = []
    with pytest.raises(DeadlineExceeded), time_limit(2):
        await all_of({"a": after(1, "a"), "b": after(60, "b")}, discard=close)
    assert closed == ["a"]


@in_forms("asyncio")
async def test_a_cancel_during_a_discard_has_the_winner_discarded_too():
    async def close(value):
        closed.append(value)
        if value == "b":
            task.cancel()
        await pause(0.1)

    closed, calls = [], {name: stubborn(n, name) for n, name in enumerate("abc", 1)}
    task = asyncio.create_task(first_of(calls, discard=close))
    await asyncio.wait([task])
    assert (task.cancelled(), closed) == (True, ["b", "c", "a"])


@in_forms("threads")
@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: stopcard.sleep(60)])
async def test_a_discard_that_fails_or_hangs_is_logged_and_the_rest_go_on(fault, caplog):
    def close(value):
        closed.append(value)
        fault()

    closed, began = [], now()
    calls = {name: stubborn(n, name) for n, name in enumerate("abc", 1)}
    assert (await first_of(calls, discard=close), closed) == ("a", ["b", "c"])
    assert now() - began < 6
    assert caplog.text.count("could not discard") == 2


@each_form
async def test_a_discard_that_cannot_be_called_is_refused_before_any_call_starts():
    with pytest.raises(TypeError, match="discard"):
        await all_of({"a": lambda: pytest.fail("started")}, discard="close")
