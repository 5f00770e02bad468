"""Starts a group's calls and waits for them: in threads, or in asyncio or trio tasks."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from sys import modules
from threading import Thread

from ..._tasks.running import require_loop
from ..._tasks.wait import TaskWait
from ..._tokens.durations import SECOND
from ..._tokens.system import SIGNAL_SLICE
from ..._tokens.wait import Wait
from ..listeners import call_each
from .call import Call
from .policy import Group

at_thread_end: list[Callable[[], object]] = []
"""Each is called in a call's thread as that ends, to release what a library keeps for it."""


def run_in_threads(group: Group) -> None:
    threads: list[Thread] = []
    try:
        while not group.is_over():
            for call in group.due_calls():
                threads.append(Thread(None, _run_call, f"stopcard: {call.name}", (group, call)))
                threads[-1].start()
            group.next_wait(Wait).block()
    except BaseException as error:  # Ctrl-C, or no more threads can be started
        group.stop(error)
        raise
    finally:
        for thread in threads:
            # Ctrl-C may have struck in `start`. If that thread does come up, it finds the stop.
            while thread.is_alive():
                thread.join(SIGNAL_SLICE / SECOND)  # so that a second Ctrl-C ends the wait


def _run_call(group: Group, call: Call) -> None:
    try:
        group.context.copy().run(group.run, call)
    finally:
        call_each(at_thread_end)


def run_in_tasks(group: Group) -> Awaitable[None]:
    trio = modules.get("trio")
    on_trio = trio is not None and isinstance(require_loop().current_task(), trio.lowlevel.Task)
    return _run_on_trio(group) if on_trio else _run_on_asyncio(group)


async def _run_on_asyncio(group: Group) -> None:
    from asyncio import CancelledError, Task, get_running_loop, wait

    loop = get_running_loop()
    tasks: dict[Call, Task[None]] = {}

    def find_unstarted(calls: list[Call]) -> None:
        """A task that is cancelled before its first step runs nothing, so it cannot tell of it."""
        for call in calls:
            if tasks[call].cancelled():
                group.end_unless_ended(call, CancelledError())

    def start_due_calls() -> None:
        calls = []
        for call in group.due_calls():
            tasks[call] = loop.create_task(group.run_async(call))
            calls.append(call)
        loop.call_soon(find_unstarted, calls)  # after the first step of each

    try:
        while not group.is_over():
            group.context.run(start_due_calls)
            await group.next_wait(TaskWait).suspend(None)
    except GeneratorExit:  # the loop is gone
        raise
    except BaseException:
        group.close()
        running = [task for task in tasks.values() if task.cancel()]
        while not all(task.done() for task in running):
            with suppress(CancelledError):  # one is on its way out already
                await wait(running)
        raise


async def _run_on_trio(group: Group) -> None:
    import trio

    leaving = None
    async with trio.open_nursery() as nursery:
        try:
            while not group.is_over():
                for call in group.due_calls():
                    start = partial(nursery.start_soon, group.run_async, call, name=call.name)
                    group.context.run(start)
                await group.next_wait(TaskWait).suspend(None)
        except BaseException as error:
            leaving = error  # which the nursery would wrap in a group
            group.close()
            nursery.cancel_scope.cancel()
    if leaving is not None:
        raise leaving
