"""`result_of` and `result_of_async`: who owns what is waited for, and results that race a stop."""

import asyncio
import concurrent.futures
import inspect
from concurrent.futures import Future
from contextlib import nullcontext, suppress

import anyio
import pytest
import trio

from stopcard import (
    CancellationSource,
    Cancelled,
    check,
    guard,
    result_of_async,
    scope,
)
from tests.tasks import (
    either,
    everywhere,
    forever,
    on_trio,
    once_blocked,
    requested,
    soon,
    task_group,
    tick,
    undisturbed,
)

asyncio_only = pytest.mark.only("asyncio")
each_way = pytest.mark.parametrize("way", ["explicit", "current", "nested"])


async def wait_for(awaitable, token, way):
    """Wait with `token` as an argument, as the current token, or as one of several."""
    with nullcontext() if way == "explicit" else scope(token):
        with scope(CancellationSource().token) if way == "nested" else nullcontext():
            return await result_of_async(awaitable, token if way == "explicit" else None)


@everywhere
async def test_result_or_error_of_a_thread_future_is_passed_on(clock):
    future, failing, error = Future(), Future(), KeyError()
    with once_blocked(clock, lambda: future.set_result(7)):
        assert await either.result_of(future) == 7
    assert await either.result_of(future) == 7
    with (
        pytest.raises(KeyError) as raised,
        once_blocked(clock, lambda: failing.set_exception(error)),
    ):
        await either.result_of(failing)
    assert raised.value is error


@everywhere
async def test_thread_future_that_is_cancelled_ends_the_wait_with_its_own_error(clock):
    future = Future()
    with pytest.raises(concurrent.futures.CancelledError), once_blocked(clock, future.cancel):
        await either.result_of(future)


@everywhere
async def test_wait_checks_before_it_starts_even_if_the_result_is_there():
    future = Future()
    future.set_result(7)
    with pytest.raises(Cancelled):
        await either.result_of(future, requested())


@everywhere
async def test_stop_leaves_a_thread_future_to_its_owner():
    future = Future()
    with pytest.raises(Cancelled):
        await either.result_of(future, CancellationSource(timeout=0.001).token)
    assert not future.done()
    future.set_result(7)


@everywhere
async def test_result_that_came_just_before_the_stop_is_returned(clock):
    future, source = Future(), CancellationSource()
    with scope(source.token), once_blocked(clock, lambda: future.set_result(7), source.cancel):
        assert await either.result_of(future) == 7


@asyncio_only
@each_way
async def test_stop_leaves_a_task_running(way):
    source, release = CancellationSource(), asyncio.Event()
    task = asyncio.create_task(release.wait())
    soon(source.cancel)
    with pytest.raises(Cancelled):
        await wait_for(task, source.token, way)
    release.set()
    assert await result_of_async(task) is True
    assert await result_of_async(task) is True


@asyncio_only
async def test_cancelling_the_waiter_leaves_a_future_to_its_owner():
    future = asyncio.get_running_loop().create_future()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await result_of_async(future)
    assert not future.done()


@each_way
async def test_stop_cancels_a_coroutine_and_waits_for_its_cleanup(way):
    source, seen = CancellationSource(), []

    async def work():
        try:
            soon(source.cancel)
            await forever()
        finally:
            with pytest.raises(Cancelled):
                check()
            seen.append("cleaned")

    with pytest.raises(Cancelled) as stop:
        await wait_for(work(), source.token, way)
    assert seen and stop.value.came_through(source.token)
    await undisturbed()


async def test_coroutine_that_never_starts_is_closed():
    coroutine = forever()
    with pytest.raises(Cancelled):
        await result_of_async(coroutine, requested())
    assert inspect.getcoroutinestate(coroutine) == inspect.CORO_CLOSED


async def test_any_awaitable_will_do():
    class Awaitable:
        def __await__(self):
            yield from tick().__await__()
            return 7

    assert await result_of_async(Awaitable()) == 7


@each_way
@pytest.mark.parametrize("order", [1, -1], ids=["result first", "stop first"])
@pytest.mark.parametrize("kind", ["thread future", "future", "coroutine"])
async def test_result_in_the_same_tick_as_the_stop_is_kept_and_so_is_the_stop(way, order, kind):
    source = CancellationSource()
    if kind == "thread future" or (on_trio() and kind == "future"):
        awaitable = future = Future()
        arrive = lambda: future.set_result(7)  # noqa: E731
    elif on_trio():
        send, receive = trio.open_memory_channel(0)
        awaitable, arrive = receive.receive(), lambda: send.send_nowait(7)
    else:
        future = asyncio.get_running_loop().create_future()

        async def coroutine():
            return await future

        awaitable, arrive = (
            future if kind == "future" else coroutine(),
            lambda: future.set_result(7),
        )

    value = None
    with pytest.raises(Cancelled), nullcontext() if way == "explicit" else scope(source.token):
        soon(*[arrive, source.cancel][::order], ticks=3)
        value = await wait_for(awaitable, source.token, way)
        source.token.check() if way == "explicit" else await forever()
    assert value == 7
    await undisturbed()


@pytest.mark.parametrize("through", ["result_of", "guard"])
@pytest.mark.parametrize("queue", ["own", "anyio"])
async def test_no_queue_item_is_lost_whenever_the_stop_lands(queue, through):
    for stop_at in range(8):
        source, taken = CancellationSource(), []
        send, receive = anyio.create_memory_object_stream(1)
        put, get, get_nowait = send.send_nowait, receive.receive, receive.receive_nowait
        if queue == "own" and not on_trio():
            own = asyncio.Queue()
            put, get, get_nowait = own.put_nowait, own.get, own.get_nowait

        class Items:
            __aiter__ = lambda self: self  # noqa: E731
            __anext__ = staticmethod(get)

        with send, receive:
            soon(source.cancel, ticks=stop_at)
            soon(lambda put=put: put("item"), ticks=4)
            with suppress(Cancelled), scope(source.token):
                taken.append(
                    await (anext(guard(Items())) if through == "guard" else result_of_async(get()))
                )
            await tick(20)
            assert (taken or [get_nowait()]) == ["item"], stop_at


async def test_many_tasks_wait_on_one_thread_future_and_stop_separately(clock):
    future, source, ended = Future(), CancellationSource(), []

    async def waiter(token):
        with suppress(Cancelled):
            ended.append(await result_of_async(future, token))

    async with task_group() as start:
        for token in (None, source.token, None):
            start(waiter, token)
        await clock.wait_for_sleepers_async(3)
        source.cancel()
        await tick(10)
        future.set_result(7)
    assert ended == [7, 7]
