"""`asyncio.run` and `run_until_complete`, which are blocking calls to their caller."""

import asyncio
import sys
from contextlib import closing, suppress

import pytest

from stopcard import (
    CancellationSource,
    Cancelled,
    DeadlineExceeded,
    Interrupted,
    commit,
    scope,
    time_limit,
)
from tests.patching.calls import LONG, after_a_request, stop

pytestmark = pytest.mark.usefixtures("patched")


@pytest.fixture(params=["asyncio", "uvloop"])
def loop(request):
    with closing(pytest.importorskip(request.param).new_event_loop()) as loop:
        yield loop


@pytest.fixture(params=["asyncio.run", "coroutine", "task"])
def run(request, loop):
    def as_a_task(coroutine):
        task = loop.create_task(coroutine)
        try:
            return loop.run_until_complete(task)
        finally:
            task.cancel()
            with suppress(BaseException):
                loop.run_until_complete(task)

    def in_a_runner(coroutine):
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(coroutine)

    ways = {"asyncio.run": in_a_runner, "coroutine": loop.run_until_complete, "task": as_a_task}
    return ways[request.param]


async def hang_after(request_a_stop):
    request_a_stop()
    await asyncio.sleep(LONG)


def test_a_deadline_is_an_ordinary_error_of_the_call(run, clock):
    with pytest.raises(DeadlineExceeded), time_limit(1), pytest.raises(Interrupted):
        run(hang_after(lambda: clock.advance(1)))


def test_a_cancel_is_no_ordinary_error(run):
    source = CancellationSource()
    with pytest.raises(Cancelled) as raised, scope(source.token):
        run(hang_after(source.cancel))
    assert not isinstance(raised.value, Exception)


def test_without_a_stop_the_call_gives_its_result(run):
    with time_limit(LONG):
        assert run(asyncio.sleep(0.001, "result")) == "result"


def test_without_a_stop_the_call_gives_its_error(run):
    with time_limit(LONG), pytest.raises(ZeroDivisionError):
        run(hang_after(lambda: 1 / 0))


def test_a_loop_that_swallows_errors_ends(loop, clock):
    errors = []
    with pytest.raises(DeadlineExceeded), time_limit(1):
        for _ in range(5):
            try:
                loop.run_until_complete(hang_after(lambda: clock.advance(1)))
            except Exception as error:
                errors.append(type(error))
    assert errors == [Interrupted]


def test_a_stopped_future_is_left_running_and_the_loop_goes_on(loop):
    future = loop.create_future()
    stop(lambda: loop.run_until_complete(future))
    loop.call_later(0.001, future.set_result, "result")
    assert loop.run_until_complete(future) == "result"
    with after_a_request():
        assert loop.run_until_complete(future) == "result"


def test_a_stop_that_comes_with_the_result_does_not_end_the_next_run(loop):
    source, future = CancellationSource(), loop.create_future()
    loop.call_soon(lambda: (source.cancel(), future.set_result(1)))
    with suppress(Cancelled), scope(source.token):
        loop.run_until_complete(future)
    assert loop.run_until_complete(asyncio.sleep(0.001, 2)) == 2


def test_cleanup_can_run_the_loop(loop):
    source, done = CancellationSource(), []
    with pytest.raises(Cancelled), scope(source.token):
        try:
            loop.run_until_complete(hang_after(source.cancel))
        finally:
            done.append(loop.run_until_complete(asyncio.sleep(0.001, "closed")))
    assert done == ["closed"]


def test_asyncio_run_waits_for_a_commit():
    source, done = CancellationSource(), []

    async def pay():
        with commit("pay", grace=LONG):
            source.cancel()
            done.append(await asyncio.sleep(0.02, "paid"))

    with suppress(Cancelled), scope(source.token):
        asyncio.run(pay())
    assert done == ["paid"]


class Awaitable:
    def __init__(self, request_a_stop):
        self.request_a_stop = request_a_stop

    def __await__(self):
        return hang_after(self.request_a_stop).__await__()


def first_item(request_a_stop):
    async def items():
        yield await hang_after(request_a_stop)

    return anext(items())


def generator(request_a_stop):
    yield from hang_after(request_a_stop).__await__()


@pytest.mark.parametrize(
    ("make", "is_accepted"),
    [
        (first_item, True),
        (generator, sys.version_info < (3, 12)),
        (Awaitable, sys.version_info >= (3, 14)),
    ],
)
def test_asyncio_run_stops_what_it_accepts_and_refuses_the_rest(make, is_accepted):
    source = CancellationSource()
    with pytest.raises(Cancelled if is_accepted else (ValueError, TypeError)), scope(source.token):
        asyncio.run(make(source.cancel))


def test_run_until_complete_stops_any_awaitable(loop):
    source = CancellationSource()
    with pytest.raises(Cancelled), scope(source.token):
        loop.run_until_complete(Awaitable(source.cancel))


def test_an_event_loops_own_wait_is_not_stopped(loop):
    loop.call_later(0.01, loop.stop)
    with after_a_request():
        loop.run_forever()
