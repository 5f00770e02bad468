"""Helpers that let one test run in plain code, on asyncio and on trio."""

import asyncio
import functools
import inspect
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import Context, copy_context

import pytest
import trio

import stopcard
from tests.frameworks import FRAMEWORKS

PATIENCE = 5  # real seconds, which pass only in a test that fails


def on_trio():
    return trio.lowlevel.in_trio_task()


def in_task():
    return on_trio() or asyncio._get_running_loop() is not None


def requested(reason="cancelled"):
    """A token that is requested already."""
    source = stopcard.CancellationSource()
    source.cancel(reason)
    return source.token


def outcomes(report):
    return [(record.name, record.outcome) for record in report.stages]


def leaves(error):
    """The errors in a group, or the one error."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for each in error.exceptions for leaf in leaves(each)]
    return [error]


# The framework's own operations, which know nothing of tokens.


async def tick(count=1):
    for _ in range(count):
        await (trio.sleep(0) if on_trio() else asyncio.sleep(0))


async def forever(_=None):
    await (trio.sleep(PATIENCE) if on_trio() else asyncio.sleep(PATIENCE))
    raise AssertionError("the await was never interrupted")


async def undisturbed():
    """Pass only if nothing cancels the task, and no cancel is left on its count."""
    await tick(10)
    assert on_trio() or asyncio.current_task().cancelling() == 0


def soon(*actions, ticks=0):
    """Call `actions` together from the event loop, once the task has suspended."""
    if on_trio():
        schedule = trio.lowlevel.current_trio_token().run_sync_soon
    else:
        schedule = functools.partial(asyncio.get_running_loop().call_soon, context=Context())

    def step(left):
        if left:
            with suppress(trio.RunFinishedError):
                schedule(step, left - 1)
        else:
            for action in actions:
                action()

    schedule(step, ticks)


def new_event():
    return trio.Event() if on_trio() else asyncio.Event()


@asynccontextmanager
async def task_group():
    """Gives `start(async_function, *args)`."""
    if on_trio():
        async with trio.open_nursery() as nursery:
            yield nursery.start_soon
    else:
        async with asyncio.TaskGroup() as group:
            yield lambda function, *args: group.create_task(_child(function, args))


async def _child(function, args):
    if sys.version_info < (3, 14) and asyncio.get_running_loop().get_task_factory():
        # Up to the first releases of 3.13, an eager child that fails at once breaks its group.
        await tick()
    await function(*args)


# Threads.


def in_thread(function, *args, inherit=False):
    """Call `function` in another thread, with or without the current scopes, and wait for it."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit((copy_context() if inherit else Context()).run, function, *args).result()


@contextmanager
def once_blocked(clock, *actions):
    """Call `actions` from another thread as soon as a wait in the block is blocked on `clock`."""

    def act():
        try:
            clock.wait_for_sleepers()
        finally:
            for action in actions:
                action()

    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(Context().run, act)
        try:
            yield
        finally:
            done.result()


# One body for the sync and the async forms.


def drive(coroutine):
    """Run a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        return finished.value
    raise AssertionError("the coroutine suspended outside an event loop")


def everywhere(test):
    """Run `test` in plain code and on each framework. An async one may await only `either`."""

    @functools.wraps(test)
    def run(*, where, **arguments):
        async def main():
            if inspect.iscoroutine(result := test(**arguments)):
                await result
            if in_task():
                await undisturbed()

        if where == "plain":
            drive(main())
        else:
            FRAMEWORKS[where](main)

    parameters = inspect.signature(test).parameters.values()
    where = inspect.Parameter("where", inspect.Parameter.KEYWORD_ONLY)
    run.__signature__ = inspect.Signature([*parameters, where])
    return pytest.mark.parametrize("where", ["plain", *FRAMEWORKS])(run)


def _in_form(operation):
    """`operation`, sync or async, as a function of the kind that the caller's form takes."""

    async def call(argument):
        result = operation(argument)
        return await result if inspect.iscoroutine(result) else result

    return call if in_task() else lambda argument: drive(call(argument))


class either:  # noqa: N801
    """stopcard's async forms in a task, and its sync forms in plain code."""

    @staticmethod
    async def call(owner, name, /, *args, **options):
        if in_task():
            return await getattr(owner, f"{name}_async")(*args, **options)
        return getattr(owner, name)(*args, **options)

    @staticmethod
    def observe(operation, **options):
        return either.call(stopcard, "observe", _in_form(operation), **options)

    @staticmethod
    def run(budget, workflow):
        return either.call(budget, "run", _in_form(workflow))

    @staticmethod
    def command(name, operation, timeout=None):
        return stopcard.Command(name, _in_form(operation), timeout)

    @staticmethod
    def invoke(invoker, command, **options):
        return either.call(invoker, "invoke", command, **options)

    @staticmethod
    def sleep(delay, token=None):
        return either.call(stopcard, "sleep", delay, token)

    @staticmethod
    def result_of(future, token=None):
        return either.call(stopcard, "result_of", future, token)
