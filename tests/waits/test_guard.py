"""`guard`: streaming under a token."""

import itertools
import math
from contextlib import nullcontext
from contextvars import copy_context

import pytest

from stopcard import (
    NEVER,
    CancellationSource,
    Cancelled,
    DeadlineBudget,
    DeadlineExceeded,
    current_token,
    guard,
    scope,
    shield,
    sleep,
)
from tests.tasks import drive, either, everywhere, forever, in_task, soon, tick, undisturbed


class Stream:
    """Counts from zero, in a generator of the caller's kind. It sleeps before each item."""

    def __init__(self, delays=None, on_take=lambda: None):
        self.taken, self.closed = 0, False
        self.delays = itertools.repeat(None) if delays is None else delays
        self.on_take = on_take
        self.items = self._async() if in_task() else self._sync()

    async def _take(self, delay):
        if delay is not None:
            await either.sleep(delay)
        self.on_take()
        self.taken += 1
        return self.taken - 1

    def _sync(self):
        try:
            for delay in self.delays:
                yield drive(self._take(delay))
        finally:
            self.closed = True

    async def _async(self):
        try:
            for delay in self.delays:
                yield await self._take(delay)
        finally:
            self.closed = True


async def consume(items, each):
    if in_task():
        async for item in items:
            each(item)
    else:
        for item in items:
            each(item)


@everywhere
async def test_every_item_passes_and_no_scope_is_open_between_them(auto_clock):
    token, inside, between = CancellationSource(timeout=60).token, [], []
    stream = Stream([1, 1], lambda: inside.append(current_token().remaining))
    await consume(guard(stream.items, token), lambda item: between.append((item, current_token())))
    assert inside == [59, 58]
    assert between == [(0, NEVER), (1, NEVER)]


@everywhere
@pytest.mark.parametrize("given", [True, False], ids=["explicit", "current"])
@pytest.mark.parametrize("idle", [None, 60])
async def test_stream_that_is_always_ready_stops_before_its_next_item_and_is_closed(given, idle):
    source, stream = CancellationSource(), Stream([None] * 100)
    with pytest.raises(Cancelled) as stop, nullcontext() if given else scope(source.token):
        items = guard(stream.items, source.token if given else None, idle=idle)
        await consume(items, lambda item: item == 2 and source.cancel())
    assert stop.value.came_through(source.token)
    assert (stream.taken, stream.closed) == (3, True)


@everywhere
async def test_item_that_was_taken_as_the_stop_came_is_kept():
    source, seen = CancellationSource(), []
    with pytest.raises(Cancelled):
        await consume(guard(Stream(on_take=source.cancel).items, source.token), seen.append)
    assert seen == [0]


@everywhere
async def test_idle_limits_each_take_and_not_the_consumer(auto_clock):
    stream, seen = Stream([4, 4, 4, 6]), []

    def slow_consumer(item):
        seen.append(item)
        auto_clock.advance(100)

    with pytest.raises(DeadlineExceeded, match=r"idle.*5 s"):
        await consume(guard(stream.items, idle=5), slow_consumer)
    assert (seen, stream.closed, auto_clock.elapsed) == ([0, 1, 2], True, 317)


@everywhere
async def test_item_that_comes_late_without_a_check_is_kept(clock):
    seen = []
    await consume(guard(Stream([None] * 2, lambda: clock.advance(9)).items, idle=5), seen.append)
    assert seen == [0, 1]


@everywhere
@pytest.mark.parametrize(("total", "overrun"), [(3, 0), (5, 0), (6, 9)])
async def test_budget_that_has_run_out_wins_over_idle(auto_clock, total, overrun):
    def on_take():
        auto_clock.advance(overrun)
        current_token().check()

    stream = Stream([None if overrun else math.inf], on_take)
    report = await either.run(
        DeadlineBudget(total), lambda _: consume(guard(stream.items, idle=5), print)
    )
    assert report.kind == "deadline-requested"


def test_token_that_a_generator_kept_outlives_the_idle_limit_of_its_take(clock):
    def stream():
        token = current_token()
        for item in range(3):
            token.check()
            yield item

    for _ in guard(stream(), idle=5):
        clock.advance(100)
    assert clock.elapsed == 300


@everywhere
async def test_guards_nest_and_a_stop_closes_the_generator_behind_them():
    source, stream = CancellationSource(), Stream()
    with pytest.raises(Cancelled):
        await consume(guard(guard(stream.items, idle=60), source.token), lambda _: source.cancel())
    assert stream.closed


@everywhere
async def test_error_in_the_stream_is_unchanged_even_after_idle(clock):
    def fail():
        clock.advance(9)
        raise KeyError

    with pytest.raises(KeyError):
        await consume(guard(Stream(on_take=fail).items, idle=5), print)


@pytest.mark.parametrize("cause", ["request", "idle"])
async def test_blocked_take_is_interrupted(cause):
    source = CancellationSource()

    async def stream():
        yield await forever()

    with pytest.raises(Cancelled if cause == "request" else DeadlineExceeded):
        if cause == "request":
            soon(source.cancel)
        await anext(guard(stream(), source.token, idle=0.001 if cause == "idle" else None))
    await undisturbed()


async def test_consumer_is_not_interrupted_by_the_guards_token():
    source, finished = CancellationSource(), []
    with pytest.raises(Cancelled):
        async for item in guard(Stream().items, source.token):
            source.cancel()
            await undisturbed()
            finished.append(item)
    assert finished == [0]


@pytest.mark.parametrize("given", [True, False], ids=["explicit", "current"])
async def test_generator_can_clean_up_in_a_shield_when_it_is_closed(given):
    source, cleaned = CancellationSource(), []

    async def stream():
        try:
            while True:
                yield
        finally:
            with shield(60):
                await tick(5)
                cleaned.append(True)

    with pytest.raises(Cancelled), nullcontext() if given else scope(source.token):
        async for _ in guard(stream(), source.token if given else None):
            source.cancel()
    assert cleaned
    await undisturbed()


@everywhere
async def test_object_that_iterates_both_ways_follows_the_loop():
    class Both:
        def __iter__(self):
            yield "sync"

        async def __aiter__(self):
            yield "async"

    seen = []
    await consume(guard(Both()), seen.append)
    assert seen == ["async" if in_task() else "sync"]


def test_stop_does_not_close_a_file_that_belongs_to_the_caller(tmp_path):
    source = CancellationSource()
    (path := tmp_path / "lines").write_text("a\nb\n")
    with path.open() as file:
        with pytest.raises(Cancelled):
            for _ in guard(file, source.token):
                source.cancel()
        assert file.read() == "b\n"


@pytest.mark.parametrize("token", [None, CancellationSource().token])
def test_the_idle_limit_reaches_a_generator_that_keeps_its_first_context(auto_clock, token):
    def words():
        for word, pause in [("one", 0.9), ("two", 0.9), ("three", 0.9), ("late", 30)]:
            sleep(pause)
            yield word

    def stream():
        context, items = copy_context(), words()
        while word := context.run(next, items, None):
            yield word

    seen = []
    with pytest.raises(DeadlineExceeded, match="idle"):
        for word in guard(stream(), token, idle=1):
            seen.append(word)
    assert (seen, auto_clock.elapsed) == (["one", "two", "three"], 3.7)
